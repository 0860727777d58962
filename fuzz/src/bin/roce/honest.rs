//! Honest RC peers on a faulty network, held against the tests' model: the right bytes, each
//! operation executed once, and one completion each, in order.

use anyrdma_fuzz::{EXTENDED, Input, POLICIES, STANDARD};
use anyrdma_protocol::roce::Flags;
use anyrdma_protocol::wire::roce::Mtu;

use crate::model::{Case, Kind, Op, PLACES};
use crate::network::Faults;

fn op(input: &mut Input<'_>, mtu: u32) -> Op {
    let swap = |hits| Kind::CompareSwap { hits };
    let kind =
        input.pick(&[Kind::Send, Kind::Write, Kind::Read, Kind::FetchAdd, swap(true), swap(false)]);
    let (len, place) = if matches!(kind, Kind::Send | Kind::Write | Kind::Read) {
        let len = mtu * input.pick(&[0, 0, 0, 1, 1, 2, 5, 64]) + input.pick(&[0, 1, 100, mtu - 1]);
        (len, input.pick(&[0, 1, 2, 59, PLACES - 1]))
    } else {
        (8, input.pick(&[0, 8]))
    };
    let bits: u8 = input.any();
    Op {
        kind,
        len,
        place,
        operand: bits.into(),
        immediate: (bits & 8 != 0).then_some(len),
        pieces: 1 + u32::from(bits >> 6),
        inline: bits & 16 != 0,
        flags: Flags::from_bits_truncate(bits),
    }
}

pub(crate) fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let [loss, duplication, reordering, corruption, marking, trimming] =
        [(); 6].map(|()| input.pick(&[0.0, 0.0, 0.005, 0.1]));
    let (extension, mtu) =
        (input.pick(&[[true; 2], [true; 2], [true, false], [false; 2]]), input.pick(&[256, 1024]));
    let mut case = Case {
        mtu: Mtu::new(mtu).unwrap(),
        programs: [Vec::new(), Vec::new()],
        first_psns: [(); 2].map(|()| 0xFF_FFFF - u32::from(input.any::<u8>())),
        faults: Faults { loss, duplication, reordering, corruption, marking, trimming },
        cc: input.pick(if extension[1] { EXTENDED } else { STANDARD }),
        paths: input.pick(POLICIES),
        chunk: input.pick(&[1, 2, 16, 64]),
        extension,
        depth: input.pick(&[64, 1, 3]),
        max_reads: input.pick(&[16, 1, 3]),
        shared_receives: input.any(),
        eagerness: input.pick(&[1.0, 0.02]),
        ipv6: input.any(),
        seed: input.any::<u16>().into(),
    };
    // Few enough to leave the chance faults some of the seven retries.
    let (lost, mut count) = (input.any::<[u8; 3]>().map(u32::from), 1..);
    for _ in 0..60 {
        if !input.is_empty() {
            case.programs[input.below(2)].push(op(input, mtu));
        }
    }
    crate::model::check(&case, move |_| count.next().is_some_and(|nth| lost.contains(&nth)));
}
