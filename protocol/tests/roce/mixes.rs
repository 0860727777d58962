//! Random mixes of operations, settings and faults, each held against the model.

use std::ops::Range;

use anyrdma_protocol::roce::Flags;
use anyrdma_protocol::wire::roce::Mtu;
use proptest::prelude::*;

use crate::model::{Case, Kind, Op, PLACES, check};
use crate::network::Faults;

fn op(mtu: u32, large: Range<u32>) -> impl Strategy<Value = Op> {
    let kind = prop_oneof![
        2 => Just(Kind::Send),
        2 => Just(Kind::Write),
        2 => Just(Kind::Read),
        1 => Just(Kind::FetchAdd),
        1 => any::<bool>().prop_map(|hits| Kind::CompareSwap { hits }),
    ];
    let edges = vec![0, 1, mtu - 1, mtu, mtu + 1, 2 * mtu, 64 * mtu, 64 * mtu + 1];
    let len = prop_oneof![3 => prop::sample::select(edges), 2 => 0..4 * mtu, 1 => large];
    (kind, len, 0..PLACES, any::<(u64, Option<u32>, bool)>(), 1..=4u32, 0..8u8).prop_map(
        |(kind, len, place, (operand, immediate, inline), pieces, flags)| {
            let is_atomic = matches!(kind, Kind::FetchAdd | Kind::CompareSwap { .. });
            let (len, place) = if is_atomic { (8, place % 64 / 8 * 8) } else { (len, place) };
            Op {
                kind,
                len,
                place,
                operand,
                immediate,
                pieces,
                inline,
                flags: Flags::from_bits_truncate(flags),
            }
        },
    )
}

fn case(ops: Range<usize>, large: Range<u32>, worst: f64) -> impl Strategy<Value = Case> {
    let chance = || prop_oneof![Just(0.0), 0.0..worst / 10.0, 0.0..worst];
    let faults = [chance(), chance(), chance(), chance(), chance(), chance()].prop_map(
        |[loss, duplication, reordering, corruption, marking, trimming]| Faults {
            loss,
            duplication,
            reordering,
            corruption,
            marking,
            trimming,
        },
    );
    let first_psn = || prop_oneof![0xFF_FF00..=0xFF_FFFFu32, 0..=0xFF_FFFFu32];
    let standard = [
        "swift",
        "swift:delay=0us,range=0us,min_window=0.2",
        "none:window=1",
        "none:window=48",
        "dcqcn",
    ];
    let extended = [&standard[..], &["eqds", "eqds:speculative=0", "nscc", "ldcp"]].concat();
    let cc = prop_oneof![
        1 => (prop::sample::select(standard.to_vec()), any::<bool>().prop_map(|at_a| [at_a, false])),
        2 => (prop::sample::select(extended), Just([true; 2])),
    ];
    let cc = (cc, prop::sample::select(vec!["single", "spray", "two-choice", "reps"]));
    let settings = (
        cc,
        prop_oneof![1..4u32, Just(64)],
        prop_oneof![1..4u8, Just(16)],
        prop_oneof![Just(1.0), Just(0.02)],
        prop_oneof![Just(1), 2..=64u16],
    );
    let rest = ([first_psn(), first_psn()], faults, settings, any::<(bool, bool, u64)>());
    let programs = (8..=12u32).prop_flat_map(move |bits| {
        let program = || prop::collection::vec(op(1 << bits, large.clone()), ops.clone());
        (Just(Mtu::new(1 << bits).unwrap()), [program(), program()])
    });
    (programs, rest).prop_map(
        |(
            (mtu, programs),
            (
                first_psns,
                faults,
                (((cc, extension), paths), depth, max_reads, eagerness, chunk),
                (shared_receives, ipv6, seed),
            ),
        )| Case {
            mtu,
            programs,
            first_psns,
            faults,
            chunk,
            cc,
            paths,
            extension,
            depth,
            max_reads,
            shared_receives,
            eagerness,
            ipv6,
            seed,
        },
    )
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn mixed_operations_match_the_model(case in case(0..40, 0..100_000, 0.1)) {
        check(&case, |_| false);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: crate::seeded().cases / 16, ..crate::seeded() })]

    #[test]
    fn messages_of_many_mib_match_the_model(case in case(4..10, 3 << 20..12 << 20, 0.02)) {
        check(&case, |_| false);
    }
}
