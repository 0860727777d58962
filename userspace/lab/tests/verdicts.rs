//! How often a verdict is wrong, on simulated runs whose truth is known.

mod common;

use anyrdma_lab::{Metric, Verdict};
use common::simulate;

/// Each has a spread of its own kind: from losses, from hash collisions, and from the workload.
const CASES: [(&str, &str); 3] = [
    ("incast", "nscc fabric.hosts=16 workload.senders=4 workload.flow_bytes=200kB fabric.loss=1%"),
    ("permutation", "single fabric.hosts=8 workload.flow_bytes=200kB"),
    (
        "poisson",
        "default fabric.hosts=4 workload.duration=100us workload.sizes=none workload.flow_bytes=50kB",
    ),
];

fn verdict((scenario, case): (&str, &str), seeds: [u32; 2], change: &str) -> Verdict {
    let [old, new] = [(seeds[0], ""), (seeds[1], change)]
        .map(|(seed, change)| simulate(scenario, &format!("seeds=5 {case} seed={seed} {change}")));
    new.since(&old, Metric::FctUsMax)[0].verdict
}

fn check_false_alarms(case: (&str, &str)) {
    let verdicts = (0..200).map(|trial| verdict(case, [10 * trial, 10 * trial + 5], ""));
    let alarms = verdicts.filter(|&verdict| verdict != Verdict::NoDifferenceShown).count();
    println!("{}: {alarms} of 200", case.0);
    assert!(alarms <= 16);
}

#[test]
fn an_algorithm_on_other_seeds_is_seldom_taken_for_another() {
    check_false_alarms(CASES[0]);
}

#[test]
#[ignore = "for make test-long"]
fn nor_is_it_where_the_spread_has_another_cause() {
    CASES[1..].iter().copied().for_each(check_false_alarms);
}

#[test]
fn a_slowdown_of_a_tenth_is_found_on_the_same_seeds_and_on_others() {
    let case = (
        "incast",
        "nscc fabric.hosts=16 workload.senders=4 workload.flow_bytes=1MB fabric.loss=0.1% seeds=10",
    );
    for trial in 0..10 {
        for offset in [0, 10] {
            let seeds = [20 * trial, 20 * trial + offset];
            assert_eq!(verdict(case, seeds, "fabric.rate=90.9G"), Verdict::Worse, "{seeds:?}");
        }
    }
    assert_eq!(verdict(case, [1, 1], "fabric.rate=110G"), Verdict::Better);
    assert_eq!(verdict(case, [1, 1], ""), Verdict::NoDifferenceShown);
}
