//! Stages, verdicts, and outcomes that are unknown.

use std::io::{BufRead, BufReader, Write};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyrdma::reflect::Stage::{Committed, Delivered, Visible};
use anyrdma::reflect::{
    Doubt, Effect, Initiator, InitiatorOptions, Operation, Outcome, Outcomes, Schema, Target,
    TargetOptions, Transport, limits,
};
use anyrdma::{Access, Error, LinkChoice, Region, RemoteRegion, Request};
use anyrdma_netns_tests::{End, PATIENCE, Process, anyrdma, built, pair, perf, random_bytes};

use crate::{RELIABLE, Rig};

const MOMENT: Duration = Duration::from_millis(20);
const COMMITTED: Outcome = Outcome::Reached(Committed);

fn memory(rig: &Rig, len: usize) -> Arc<Region> {
    Arc::new(rig.domains[1].region(len, Access::REMOTE_WRITE).unwrap())
}

fn accept(target: &mut Target) -> Vec<u8> {
    let delivery = target.receive(PATIENCE).unwrap().unwrap();
    let bytes = delivery.bytes().to_vec();
    delivery.accept();
    bytes
}

#[test]
fn the_example_shows_four_false_successes_of_a_plain_write() {
    for transport in ["rc", "ub"] {
        let table = Process::run(
            pair().a.namespace.command(built("examples/false_success")).arg(transport),
        )
        .success();
        let rows: Vec<_> = table
            .lines()
            .skip(1)
            .map(|row| [&row[..17], &row[17..30], &row[30..47], &row[47..]].map(str::trim))
            .collect();
        assert_eq!(
            rows[..4],
            [
                ["none", "success", "\"pay 100\"", "committed"],
                ["bit flip", "success", "\"pay 900\"", "corrupt in the target's memory"],
                [
                    "schema mismatch",
                    "success",
                    "\"pay 100\"",
                    "rejected: this is version 1, and I read 2"
                ],
                ["never reads", "success", "\"pay 100\"", "unknown: no answer came in time"],
            ]
        );
        assert_eq!(rows[4][..2], ["killed", "success"]);
        assert!(rows[4][3].starts_with("unknown: the connection"), "{table}");
    }
}

#[test]
fn each_stage_waits_for_its_own_event_and_only_a_commit_changes_memory() {
    for (link, transport) in [LinkChoice::Xdp, LinkChoice::Udp]
        .into_iter()
        .flat_map(|link| RELIABLE.map(|transport| (link, transport)))
    {
        let rig = Rig::new(link);
        let (memory, schema) = (memory(&rig, 8), Schema { tag: 7, version: 2 });
        let (mut initiator, mut target) =
            rig.connect(transport, |options| options.memory = Some(memory.clone()));
        let first = initiator.post(Operation::write(b"yes", 1).schema(schema)).unwrap();
        let second = initiator.post(Operation::write(b"no", 5)).unwrap();
        for stage in [Delivered, Visible] {
            assert_eq!(initiator.wait(second, stage, PATIENCE), Outcome::Reached(stage));
        }
        let delivery = target.receive(PATIENCE).unwrap().unwrap();
        assert_eq!(
            (delivery.id(), delivery.schema(), delivery.effect(), delivery.bytes()),
            (first, schema, Effect::Write(1), &b"yes"[..])
        );
        assert_eq!(initiator.wait(first, Committed, MOMENT), Outcome::Unknown(Doubt::Deadline));
        assert_eq!(memory.to_vec(), [0; 8]);
        // The application now stays away, although another operation waits.
        delivery.accept();
        assert_eq!(initiator.wait(first, Committed, PATIENCE), COMMITTED);
        assert!(initiator.timeline(first).unwrap().decision >= MOMENT);

        target.receive(PATIENCE).unwrap().unwrap().reject("not today");
        assert_eq!(
            initiator.wait(second, Committed, PATIENCE),
            Outcome::Rejected("not today".into())
        );
        assert_eq!(memory.to_vec(), b"\0yes\0\0\0\0");

        let third = initiator.post(Operation::send(b"")).unwrap();
        drop(target.receive(PATIENCE).unwrap());
        assert_eq!(initiator.wait(third, Committed, PATIENCE), Outcome::Unknown(Doubt::Abandoned));
        drop(initiator);
        assert!(target.receive(PATIENCE).unwrap().is_none());
    }
}

#[test]
fn damage_before_or_after_the_check_reaches_no_application_and_a_repeat_mends_it() {
    let rig = Rig::new(LinkChoice::Udp);
    for (transport, is_checked) in
        RELIABLE.into_iter().flat_map(|transport| [(transport, false), (transport, true)])
    {
        let (mut initiator, mut target) =
            rig.connect(transport, |options| options.attended = is_checked);
        let bytes = random_bytes(100_000, 1);
        let id = initiator.post(Operation::send(&bytes)).unwrap();
        let (before, after) = if is_checked { (Visible, Committed) } else { (Delivered, Visible) };
        assert_eq!(initiator.wait(id, before, PATIENCE), Outcome::Reached(before));
        target.staging().write(limits::HEADER + 99_999, &[bytes[99_999] ^ 1]);
        assert!(matches!(target.receive(MOMENT), Err(Error::Timeout(_))));
        assert_eq!(initiator.wait(id, after, PATIENCE), Outcome::Corrupt);

        assert_eq!(initiator.post(Operation::send(&bytes).repeating(id)).unwrap(), id);
        assert_eq!(accept(&mut target), bytes);
        assert_eq!(initiator.wait(id, Committed, PATIENCE), COMMITTED);
    }
}

#[test]
fn after_a_broken_connection_asking_gives_the_real_outcome_and_nothing_is_applied_twice() {
    for transport in RELIABLE {
        let rig = Rig::new(LinkChoice::Udp);
        let (mut initiator, mut old) = rig.connect(transport, |_| {});
        let ids = [b"1", b"2", b"3"].map(|bytes| initiator.post(Operation::send(bytes)).unwrap());
        assert_eq!(initiator.wait(ids[2], Visible, PATIENCE), Outcome::Reached(Visible));
        rig.switch.drop_where("");
        assert_eq!(accept(&mut old), b"1");
        old.receive(PATIENCE).unwrap().unwrap().reject("no");
        let lost = initiator.post(Operation::send(b"4")).unwrap();
        for id in ids.into_iter().chain([lost]) {
            assert!(matches!(
                initiator.wait(id, Committed, PATIENCE),
                Outcome::Unknown(Doubt::Disconnected(_))
            ));
        }
        assert!(matches!(initiator.post(Operation::send(b"5")), Err(Error::Ended(_))));
        rig.switch.heal();

        let (mut initiator, mut new) = rig.connect(transport, |_| {});
        let asked = [ids[0], ids[1], ids[2], lost]
            .map(|id| initiator.wait(id.to_string().parse().unwrap(), Committed, PATIENCE));
        assert_eq!(
            asked,
            [COMMITTED, Outcome::Rejected("no".into()), Outcome::NotApplied, Outcome::NotApplied]
        );
        // The third still lies in the old connection's memory, and must now stay there.
        assert!(!matches!(old.receive(MOMENT), Ok(Some(_))));

        let repeated = [ids[0], ids[1], ids[2], ids[2]]
            .map(|id| initiator.post(Operation::send(b"again").repeating(id)).unwrap());
        initiator.post(Operation::send(b"last")).unwrap();
        assert_eq!([accept(&mut new), accept(&mut new)], [&b"again"[..], b"last"]);
        let outcomes = repeated.map(|id| initiator.wait(id, Committed, PATIENCE));
        assert_eq!(outcomes, [COMMITTED, Outcome::Rejected("no".into()), COMMITTED, COMMITTED]);

        let restarted = Rig { outcomes: Outcomes::new(), ..rig };
        let (mut initiator, _target) = restarted.connect(transport, |_| {});
        assert_eq!(initiator.wait(ids[0], Committed, PATIENCE), Outcome::Unknown(Doubt::Forgotten));
    }
}

#[test]
fn a_waiting_target_learns_that_its_initiator_is_gone() {
    for transport in RELIABLE {
        let rig = Rig::new(LinkChoice::Udp);
        let (_initiator, mut target) = rig.connect(transport, |_| {});
        rig.switch.drop_where("");
        assert!(matches!(target.receive(PATIENCE), Err(Error::Ended(_))));
    }
}

#[test]
fn where_reflection_is_mandatory_there_is_no_plain_write_and_no_early_success() {
    let rig = Rig::new(LinkChoice::Udp);
    for (by_initiator, by_target) in [(false, false), (true, false), (false, true)] {
        let (memory, mut ours, mut theirs) =
            (memory(&rig, 2), InitiatorOptions::default(), TargetOptions::default());
        (ours.mandatory, theirs.mandatory, theirs.memory) =
            (by_initiator, by_target, Some(memory.clone()));
        let (mut initiator, mut target) = rig.meet(
            |stream| Initiator::connect(&rig.domains[0], stream, ours).unwrap(),
            |stream| Target::accept(&rig.domains[1], stream, &rig.outcomes, theirs).unwrap(),
        );
        let is_mandatory = by_initiator || by_target;
        assert_eq!(initiator.write_plain(b"p", 0).is_err(), is_mandatory);
        let id = initiator.post(Operation::write(b"r", 1)).unwrap();
        let delivery = target.receive(PATIENCE).unwrap().unwrap();
        let early = initiator.wait(id, Delivered, if is_mandatory { MOMENT } else { PATIENCE });
        assert_eq!(
            early,
            if is_mandatory {
                Outcome::Unknown(Doubt::Deadline)
            } else {
                Outcome::Reached(Delivered)
            }
        );
        delivery.accept();
        assert_eq!(memory.to_vec(), if is_mandatory { b"\0r" } else { b"pr" });
    }
}

#[test]
fn a_pipeline_under_loss_keeps_order_and_content_through_a_small_ring() {
    let content = |nth: u64| {
        random_bytes(
            fastrand::Rng::with_seed(nth)
                .usize(..=[64, 99_952][usize::from(nth.is_multiple_of(8))]),
            nth,
        )
    };
    let verdict =
        |nth: u64| if nth % 7 == 3 { Outcome::Rejected(format!("{nth:0200}")) } else { COMMITTED };
    for transport in RELIABLE {
        let rig = Rig::new(LinkChoice::Xdp);
        let (mut initiator, mut target) =
            rig.connect(transport, |options| options.staging = 100_000);
        rig.switch.lose_one_percent();
        thread::scope(|scope| {
            scope.spawn(|| {
                for nth in 0..3000 {
                    let delivery = target.receive(PATIENCE).unwrap().unwrap();
                    assert!(delivery.bytes() == content(nth), "operation {nth}");
                    match verdict(nth) {
                        Outcome::Rejected(reason) => delivery.reject(&reason),
                        _ => delivery.accept(),
                    }
                }
            });
            let ids: Vec<_> = (0..3000)
                .map(|nth| initiator.post(Operation::send(&content(nth))).unwrap())
                .collect();
            for (nth, id) in (0..).zip(ids) {
                assert_eq!(initiator.wait(id, Committed, PATIENCE), verdict(nth));
            }
        });
        assert!(rig.switch.heal() > 0);
    }
}

#[test]
fn a_full_pipeline_refuses_more_and_its_verdicts_share_packets() {
    let rig = Rig::new(LinkChoice::Udp);
    let mut options = InitiatorOptions::default();
    options.patience = MOMENT;
    let (mut initiator, mut target) = rig.meet(
        |stream| Initiator::connect(&rig.domains[0], stream, options).unwrap(),
        |stream| {
            Target::accept(&rig.domains[1], stream, &rig.outcomes, TargetOptions::default())
                .unwrap()
        },
    );
    let ids: Vec<_> =
        (0..limits::DEPTH).map(|_| initiator.post(Operation::send(b"x")).unwrap()).collect();
    let last = ids[limits::DEPTH - 1];
    assert!(matches!(initiator.post(Operation::send(b"x")), Err(Error::Timeout(_))));
    assert_eq!(initiator.wait(last, Visible, PATIENCE), Outcome::Reached(Visible));
    let before = rig.endpoints[1].counters().transport.tx_packets;
    ids.iter().for_each(|_| drop(accept(&mut target)));
    assert_eq!(initiator.wait(last, Committed, PATIENCE), COMMITTED);
    let packets = rig.endpoints[1].counters().transport.tx_packets - before;
    assert!(packets < limits::DEPTH as u64 / 2, "{packets}");
}

#[test]
fn mistakes_are_refused_with_their_cause_at_both_ends() {
    let rig = Rig::new(LinkChoice::Udp);
    let (mut initiator, _target) = rig.connect(Transport::Rc, |options| {
        (options.staging, options.memory) = (100, Some(memory(&rig, 4)))
    });
    for (operation, cause) in [
        (Operation::send(&[0; 53]), "the limit is 52"),
        (Operation::write(b"12", 3), "does not fit"),
        (Operation::write(b"12", u64::MAX), "does not fit"),
        (Operation::update(b"12", 0), "no such record"),
    ] {
        assert!(initiator.post(operation).unwrap_err().to_string().contains(cause), "{cause}");
    }
    let stored = initiator.next_id();
    assert!(initiator.post(Operation::send(&[0; 53])).is_err());
    assert_eq!(initiator.wait(stored, Committed, PATIENCE), Outcome::NotApplied);
    assert_ne!(initiator.post(Operation::send(b"another")).unwrap(), stored);

    let mut options = InitiatorOptions::default();
    options.transport = Transport::Uc;
    let (ours, theirs) = rig.meet(
        |stream| Initiator::connect(&rig.domains[0], stream, options).unwrap_err(),
        |stream| {
            Target::accept(&rig.domains[1], stream, &rig.outcomes, TargetOptions::default())
                .unwrap_err()
        },
    );
    assert!([ours, theirs].iter().all(|error| error.to_string().contains("use RC or UB")));
}

#[test]
fn a_peer_that_breaks_the_rules_gets_no_key_and_no_delivery() {
    let rig = Rig::new(LinkChoice::Udp);
    for (lengths, cause) in [
        (vec![47], "no operation"),
        (vec![u32::MAX], "no operation"),
        (vec![48; 300], "more operations"),
    ] {
        let (end, mut options) = (
            End::new(&rig.endpoints[0], |options| options.send_depth = 512),
            TargetOptions::default(),
        );
        (options.attended, options.mandatory, options.memory) =
            (false, true, Some(memory(&rig, 8)));
        let ours = [
            "role=initiator transport=rc mandatory=false",
            &end.qp.address().to_string(),
            "address=0 len=1 key=1",
            "",
            "",
            "",
        ];
        let (theirs, mut target) = rig.meet(
            |mut stream| {
                writeln!(stream, "{}", ours.join("\n")).unwrap();
                BufReader::new(stream).lines().take(6).map(Result::unwrap).collect::<Vec<_>>()
            },
            |stream| Target::accept(&rig.domains[1], stream, &rig.outcomes, options).unwrap(),
        );
        assert_eq!(theirs[4], "", "the key to the memory");
        end.qp.connect(&theirs[1].parse().unwrap()).unwrap();
        let staging: RemoteRegion = theirs[3].parse().unwrap();
        lengths
            .iter()
            .for_each(|&len| end.qp.post(Request::write(b"junk", staging).immediate(len)).unwrap());
        lengths.iter().for_each(|_| _ = end.wait());
        assert!(target.receive(PATIENCE).unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn perf_times_each_stage_and_has_their_histograms() {
    let pair = pair();
    let runs = [
        "delivered --size 1",
        "visible --lat --link udp",
        "committed",
        "committed --protocol ub --size 1M",
        "committed --lat --size 0",
    ];
    for run in runs {
        let report = perf(&pair, "", &format!("write {} --stage {run}", pair.b.ipv4));
        assert!(run.starts_with(report["stage"].as_str().unwrap()));
        for step in ["posted_to_delivered", "delivered_to_visible", "visible_to_committed"] {
            let buckets = report["stage_us"][step]["buckets"].as_array().unwrap();
            assert_eq!(
                report["messages"],
                buckets.iter().map(|count| count.as_u64().unwrap()).sum::<u64>()
            );
        }
    }
    let read = format!("perf read {} --stage visible", pair.b.ipv4);
    Process::run(&mut anyrdma(&pair.a, &read)).assert_failed(2, &["only write"]);
}
