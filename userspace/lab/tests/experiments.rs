//! The scenarios that we ship, against published figures and against what each algorithm promises.
//!
//! Time is virtual, so every figure here is the same on every run and every machine.

mod common;

use anyrdma_lab::{Figures, VariantResult};

fn results(scenario: &str, arguments: &str) -> Vec<VariantResult> {
    common::simulate(scenario, arguments).variants
}

/// Every flow must finish, and none faster than its wires allow.
fn run(scenario: &str, arguments: &str) -> Vec<Figures> {
    let checked = |variant: &VariantResult| {
        let figures = variant.typical().figures.clone();
        assert!(
            variant.flaw().is_none() && last(&figures) >= figures.ideal_us,
            "{}: {:?}, {figures:?}",
            variant.variant,
            variant.flaw()
        );
        figures
    };
    results(scenario, arguments).iter().map(checked).collect()
}

fn last(figures: &Figures) -> f64 {
    figures.fct_us_max.unwrap()
}

/// The published times are those of Ultra Ethernet's simulator, uet-htsim.
#[track_caller]
fn assert_near(rows: &[Figures], published: [f64; 2], share: f64) {
    for (figures, published) in rows.iter().zip(published) {
        assert!((last(figures) / published - 1.0).abs() <= share, "{published}: {figures:?}");
    }
}

#[test]
fn an_incast_of_15_takes_the_published_time_by_either_operation_and_protocol() {
    for change in ["", "workload.operation=read", "protocol=ub"] {
        let rows = run("incast", &format!("eqds nscc {change}"));
        assert_near(&rows, [2464.0, 2479.0], 0.05);
        // 489 packets a flow, each with 82 bytes of headers, at 12,500 bytes per us.
        assert!(rows[0].ideal_us > 15.0 * (2e6 + 489.0 * 82.0) / 12_500.0);
    }
}

#[test]
fn an_incast_of_127_does_too_and_only_a_fixed_window_floods_it() {
    let rows = run("incast", "workload.senders=127");
    assert_near(&rows, [20_891.0, 21_029.0], 0.05);
    assert_eq!(rows[0].data_packets, 127 * 489);
    assert!(rows[0].retransmits <= 12_500 && rows[2].retransmits > 12_500);
}

fn check_permutation(change: &str, published: [f64; 2]) {
    let rows = run("permutation", change);
    assert_near(&rows, published, 0.1);
    assert!(last(&rows[2]) >= 2.0 * last(&rows[0]).max(last(&rows[1])));
}

#[test]
fn a_permutation_of_16_takes_the_published_time_and_twice_that_on_single_paths() {
    check_permutation("", [196.0, 194.0]);
    check_permutation("seeds=9", [196.0, 194.0]);
}

#[test]
#[ignore = "for make test-long"]
fn so_does_one_of_1024() {
    check_permutation("fabric.hosts=1024", [203.0, 201.0]);
}

#[test]
fn random_loss_costs_little_more_than_itself_unless_a_sender_goes_back() {
    let [none, little, much] =
        ["0", "0.1%", "1%"].map(|loss| run("loss", &format!("fabric.loss={loss}")));
    let kept = |rows: &[Figures], nth: usize| rows[nth].gbit_per_s / none[nth].gbit_per_s;
    assert!((0..3).all(|nth| kept(&little, nth) >= 0.95 && kept(&much, nth) >= 0.85));
    assert!(kept(&much, 3) < 0.85 && much[3].retransmits > 10 * much[0].retransmits);
}

#[test]
fn unequal_paths_are_not_taken_for_loss_and_two_choices_avoid_the_slow_one() {
    for change in ["", "workload.operation=read", "protocol=ub", "cc=none:window=256"] {
        let rows = run("unequal-paths", change);
        assert!(
            rows.iter().all(|row| row.drops == Some(0) && 200 * row.retransmits < row.data_packets),
            "{change}: {rows:?}"
        );
        assert!(last(&rows[0]) < last(&rows[1]) / 2.0);
    }
}

#[test]
fn most_of_the_rate_is_back_within_20_round_trips_of_a_paths_death() {
    // The idle round trip over four hops, in us.
    const RTT: f64 = 4.0 * (2.0 + 4260.0 / 12_500.0);
    for seed in 1..=5 {
        for variant in results("dead-path", &format!("two-choice spray reps eqds seed={seed}")) {
            let (run, delivered) =
                (&variant.runs[0], &variant.runs[0].trace.as_ref().unwrap().delivered);
            let after = |round_trips: i32| delivered.at(500.0 + f64::from(round_trips) * RTT);
            // Data lands in bursts as holes fill, so each figure is over ten round trips.
            let rate = |from: i32| after(from + 10) - after(from);
            let worst = (15..100).step_by(10).map(rate).fold(f64::MAX, f64::min) / rate(-10);
            assert!(
                run.problem.is_none() && run.figures.drops > Some(0) && worst >= 0.7,
                "{}: {worst}",
                variant.variant
            );
        }
    }
}

#[test]
fn a_single_path_that_dies_is_left_and_a_repaired_one_is_used_again() {
    for change in ["", "protocol=ub", "workload.operation=read"] {
        let variant = &results(
            "dead-path",
            &format!("spray paths=single seeds=8 fabric.failed_links=2 {change}"),
        )[0];
        assert!(
            variant.flaw().is_none() && variant.runs.iter().any(|run| run.figures.drops > Some(0))
        );
    }
    // With half the links gone, the others are too few for two flows.
    let change = "spray fabric.spines=2 fabric.rate=25G workload.kind=permutation fabric.hosts_per_leaf=2 fabric.hosts=4 workload.flow_bytes=400MB seed=3";
    let [dead, repaired] = ["", "fabric.repair_at=1ms"]
        .map(|repair| last(&run("dead-path", &format!("{change} {repair}"))[0]));
    assert!(repaired < 0.75 * dead, "{repaired}, {dead}");
}

#[test]
fn corruption_reordering_and_flaps_cost_only_time() {
    for protocol in ["protocol=roce", "protocol=ub"] {
        let with =
            |faults: &str| run("four-paths", &format!("single {protocol} {faults}")).remove(0);
        let sound = with("");
        assert_eq!((sound.drops, sound.retransmits), (Some(0), 0));
        let corrupted = with("fabric.corruption=1%");
        assert!(corrupted.drops > Some(0) && corrupted.retransmits > 0, "{corrupted:?}");
        // On one path, a packet that is overtaken is at first taken for lost.
        let reordered = with("fabric.reordering=5% fabric.reorder_delay=5ms");
        assert!(reordered.drops == Some(0) && reordered.retransmits > 0, "{reordered:?}");
        let outage = "fabric.failed_links=4 fabric.fail_at=50ms fabric.repair_at=55ms";
        let (once, often) = (with(outage), with(&format!("{outage} fabric.flap_every=100ms")));
        assert!(
            once.drops > Some(0) && often.drops > once.drops.map(|drops| 3 * drops),
            "{often:?}"
        );
    }
}

#[test]
fn a_sender_that_is_paced_for_longer_than_its_timeout_still_gets_all_its_retries() {
    let change = "single mtu=1024 fabric.loss=10% timeout=5ms workload.flow_bytes=20000 limit=60s seeds=20 cc=swift:min_window=0.005,initial_window=0.005,ai=0.001";
    for protocol in ["roce", "ub"] {
        for extension in [false, true] {
            let change = format!("{change} protocol={protocol} extension={extension}");
            let variant = &results("four-paths", &change)[0];
            assert_eq!(variant.flaw(), None, "{change}");
            assert!(variant.runs.iter().any(|run| run.figures.retransmits > 0));
        }
    }
}

#[test]
fn each_algorithm_fills_a_link_and_shares_it_fairly() {
    for variant in results("fairness", "") {
        let Figures { utilisation, jain, queue_bytes_mean, .. } = variant.typical().figures;
        assert!(
            utilisation >= 0.9 && jain >= Some(0.95),
            "{}: {utilisation}, {jain:?}",
            variant.variant
        );
        // With no ECN and no loss, only the switch's vetoes can have kept the queue short.
        assert!(variant.variant != "caqm" || queue_bytes_mean < Some(50_000.0));
    }
}

#[test]
fn the_defaults_fill_a_cloud_link_that_caps_each_flow() {
    for change in ["", "protocol=ub", "workload.operation=read"] {
        let rows = run("cloud", &format!("default swift-single {change}"));
        assert!(
            rows[0].gbit_per_s >= 0.85 * 25.0 && rows[1].gbit_per_s < 5.0,
            "{change}: {rows:?}"
        );
    }
}

#[test]
fn every_policy_still_spreads_when_it_decides_per_chunk() {
    assert!(
        run("cloud", "default swift-spray swift-reps chunk=32")
            .iter()
            .all(|row| row.gbit_per_s > 0.75 * 25.0)
    );
}

#[test]
fn pfc_loses_nothing_and_an_oversubscribed_tree_halves_a_permutation() {
    let paused = &run("incast", "none fabric.trimming=false fabric.pfc=true")[0];
    assert!(paused.pauses > Some(0) && paused.drops == Some(0) && paused.utilisation > 0.99);
    let thin = &run(
        "permutation",
        "nscc fabric.topology=leaf-spine fabric.hosts=64 fabric.oversubscription=2",
    )[0];
    assert!((1.8..2.5).contains(&(last(thin) / thin.ideal_us)), "{thin:?}");
}

#[test]
fn every_workload_delivers_all_its_bytes_and_a_run_depends_only_on_its_seed() {
    for (scenario, change) in [
        (
            "victims",
            "fabric.hosts=16 workload.senders=4 workload.flow_bytes=500kB workload.victim_bytes=200kB",
        ),
        ("collectives", "fabric.hosts=8 workload.flow_bytes=1MB"),
        (
            "collectives",
            "fabric.hosts=8 workload.flow_bytes=100kB workload.kind=all-to-all protocol=ub",
        ),
        ("poisson", "workload.duration=200us fabric.loss=1% chunk=4"),
    ] {
        let [first, again, other] =
            ["", "", "seed=2"].map(|seed| results(scenario, &format!("{change} {seed}")));
        assert!(first == again && first[0].runs[0].per_flow != other[0].runs[0].per_flow);
        for run in first.iter().flat_map(|variant| &variant.runs) {
            let bytes: u64 = run.per_flow.iter().map(|flow| flow.bytes).sum();
            assert_eq!(
                (&run.problem, run.trace.as_ref().unwrap().delivered.total()),
                (&None, bytes)
            );
        }
    }
}

#[test]
fn the_figures_are_the_workloads_and_the_fabric_is_the_same_whatever_the_hosts_assume() {
    let small = "workload.senders=3 workload.flow_bytes=200kB";
    let [usual, told] = ["", "rtt=100us"]
        .map(|change| run("incast", &format!("none {small} cc=none:window=40 {change}")).remove(0));
    assert_eq!(usual.queue_bytes_max, told.queue_bytes_max);
    let lossy = run(
        "incast",
        &format!(
            "eqds {small} protocol=ub workload.operation=read fabric.loss=10% cc=eqds:speculative=0"
        ),
    );
    assert_eq!(lossy[0].data_packets, 3 * 49);
    let idle = run("poisson", "default workload.load=0.0001 workload.duration=200ms");
    assert!(idle[0].queue_bytes_max < Some(10_000));
}

#[test]
fn flows_of_one_run_may_differ_in_their_algorithm() {
    for protocol in ["roce", "ub"] {
        let run =
            &results("incast", &format!("none cc=eqds;nscc;swift protocol={protocol}"))[0].runs[0];
        assert!(
            run.problem.is_none()
                && run.per_flow[..4]
                    .iter()
                    .map(|flow| &flow.cc)
                    .eq(["eqds", "nscc", "swift", "eqds"])
        );
    }
}

#[test]
fn a_trace_ends_at_the_runs_figures_and_follows_windows_and_paths() {
    for protocol in ["roce", "ub"] {
        let run = &results("live-incast", &format!("eqds cc=nscc seeds=1 protocol={protocol}"))[0]
            .runs[0];
        let (trace, figures) = (run.trace.as_ref().unwrap(), &run.figures);
        let totals = [&trace.marks, &trace.trims, &trace.retransmits].map(|series| series.total());
        assert!(
            totals == [figures.marks, figures.trims, figures.retransmits] && !totals.contains(&0)
        );
        assert_eq!(trace.queue_bytes.0.iter().map(|point| point.1).max(), figures.queue_bytes_max);
        for flow in &trace.flows {
            // Four share the link, so each must have left its first window far behind.
            assert!(
                flow.delivered.total() == 4_000_000
                    && flow.window.at(400e3) < 0.6 * flow.window.0[0].1 as f64
            );
        }
        assert!(
            trace.paths.len() == 4
                && trace.paths.iter().all(|link| link.leaf == 1 && link.bytes > 3_000_000)
        );
    }
}
