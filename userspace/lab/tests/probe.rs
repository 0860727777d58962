//! The probe on simulated fabrics, in each of which one cause has been planted.

use anyrdma_lab::probe::{Cause, Phase, Probe, ProbeOptions, Standing};
use anyrdma_lab::{Choices, Plugins, Scenario};

const PLANTED: [(&str, Option<Cause>); 6] = [
    ("healthy", None),
    ("slow-host", Some(Cause::BadHost)),
    ("lossy-path", Some(Cause::BadPath)),
    ("black-hole", Some(Cause::Mtu)),
    ("oversubscribed", Some(Cause::Oversubscription)),
    ("stall", Some(Cause::Stall)),
];

fn probe(variant: &str, changes: &str) -> Probe {
    let (file, mut choices) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../configs/scenarios/probe.toml"),
        Choices::default(),
    );
    (choices.variants, choices.set) =
        (vec![variant.to_owned()], changes.split_whitespace().map(str::to_owned).collect());
    let scenario = Scenario::load(file.as_ref(), &choices, &Plugins::default()).unwrap();
    scenario.probe(&ProbeOptions::default(), drop).unwrap()
}

/// On 64 hosts, with the faulty host and the stall's moment chosen by the seed.
fn is_right((variant, cause): (&str, Option<Cause>), seed: u32) -> bool {
    let host = seed * 29 % 64;
    let fault = match cause {
        Some(Cause::BadHost) => format!("fabric.slow_host={host}"),
        Some(Cause::Stall) => {
            format!("fabric.stalled_host={host} fabric.stall_after={}", 1_000_000 + 431_000 * seed)
        }
        _ => String::new(),
    };
    let found = probe(variant, &format!("fabric.hosts=64 seed={seed} {fault}"));
    let names_host = fault.is_empty() || found.evidence[0].hosts.contains(&host);
    let is_only_weakened = || {
        found.retested[0].standing == Standing::Weakened
            && found.retested.iter().all(|it| it.standing != Standing::Bad)
    };
    let is_right = found.blamed.first().copied() == cause
        && names_host
        && (cause != Some(Cause::Stall) || is_only_weakened());
    if !is_right {
        eprintln!("{variant} with seed {seed}: {:#?} {:#?}", &found.evidence[..2], found.retested);
    }
    is_right
}

#[test]
fn each_planted_cause_ranks_first_on_64_hosts() {
    assert_eq!(PLANTED.map(|planted| is_right(planted, 1)), [true; 6]);
}

#[test]
#[ignore = "part of make test-long"]
fn at_least_nine_in_ten_are_right_over_20_seeds() {
    let count = |planted| (1..=20).filter(|&seed| is_right(planted, seed)).count();
    let right = std::thread::scope(|scope| {
        PLANTED.map(|it| scope.spawn(move || count(it))).map(|it| it.join().unwrap())
    });
    eprintln!("right of 20: {right:?}");
    assert!(right.iter().all(|&count| count >= 18), "{right:?}");
}

#[test]
fn a_lossy_port_that_is_lucky_in_the_sweep_does_not_make_the_loss_random() {
    for seed in [19, 23, 70, 81] {
        let found = probe("lossy-path", &format!("seed={seed}"));
        assert_eq!(found.blamed.first(), Some(&Cause::BadPath), "{seed}: {:#?}", found.evidence);
    }
}

#[test]
fn causes_that_look_alike_are_told_apart() {
    for (changes, cause) in [
        ("fabric.loss=1%", Some(Cause::RandomLoss)),
        ("fabric.narrow_links=1", Some(Cause::Mtu)),
        ("fabric.failed_links=1", Some(Cause::BadPath)),
        ("fabric.slow_links=1", Some(Cause::BadPath)),
        ("paths=single", Some(Cause::Oversubscription)),
        ("fabric.topology=fat-tree fabric.hosts=16", None),
        ("fabric.hosts=2", None),
        ("fabric.hosts=3", None),
        ("fabric.rate=100G fabric.delay=1us", None),
    ] {
        let found = probe("healthy", &format!("fabric.hosts=16 {changes}"));
        assert_eq!(
            found.blamed.first().copied(),
            cause,
            "{changes}: {:#?} {:#?}",
            &found.evidence[..2],
            found.retested
        );
    }
}

#[test]
fn its_time_grows_no_faster_than_the_hosts() {
    let [small, large] =
        [16, 32].map(|hosts| probe("healthy", &format!("fabric.hosts={hosts}")).measurements);
    assert_eq!([&small, &large].map(|all| all.of(Phase::Matrix).count()), [16 * 15, 32 * 31]);
    let [small, large] = [small, large].map(|all| all.windows.last().unwrap().end);
    assert!(large < 2.0 * small, "{small} s and {large} s");
}
