//! Any mix of operations, in both directions and under any faults, does what running them one by
//! one on plain vectors does: the right bytes, each executed once, one completion each, in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use anyrdma_protocol::memory::{Atomic, Segment};
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::roce::{Mtu, Psn, RnrDelay};
use proptest::prelude::*;

use crate::host::{Buffer, DOMAIN, Host, Options};
use crate::network::{Faults, Network, Side};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap { hits: bool },
}

#[derive(Clone, Copy, Debug)]
struct Op {
    kind: Kind,
    len: u32,
    /// Where in the peer's arena. The range is small, so that operations overlap.
    place: u32,
    operand: u64,
    immediate: Option<u32>,
    pieces: u32,
    inline: bool,
    flags: Flags,
}

#[derive(Clone, Debug)]
struct Case {
    mtu: Mtu,
    programs: [Vec<Op>; 2],
    first_psns: [u32; 2],
    faults: Faults,
    cc: &'static str,
    paths: &'static str,
    chunk: u16,
    /// By side.
    extension: [bool; 2],
    depth: u32,
    max_reads: u8,
    shared_receives: bool,
    /// The chance per step that a missing receive gets posted. Less than 1 brings RNR NAKs.
    eagerness: f64,
    ipv6: bool,
    seed: u64,
}

const PLACES: u32 = 10_000;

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

/// A message's buffer, cut into segments that lie in reverse order.
struct Scattered {
    buffer: Buffer,
    ranges: Vec<Range<u32>>,
}

impl Scattered {
    fn new(host: &mut Host, len: u32, pieces: u32) -> Self {
        let cut = |nth: u32| (u64::from(len) * u64::from(nth) / u64::from(pieces)) as u32;
        Self {
            buffer: host.buffer(len),
            ranges: (0..pieces).rev().map(|nth| cut(nth)..cut(nth + 1)).collect(),
        }
    }

    fn segments(&self) -> Vec<Segment> {
        self.ranges
            .iter()
            .map(|range| self.buffer.part(range.start, range.end - range.start))
            .collect()
    }

    fn bytes(&self, host: &Host) -> Vec<u8> {
        let bytes = host.bytes(self.buffer);
        self.ranges
            .iter()
            .map(|range| &bytes[range.start as usize..range.end as usize])
            .collect::<Vec<_>>()
            .concat()
    }
}

/// A request's ID, verb, flags and segments, and its bytes if it is inline.
type Planned = (u64, Verb, Flags, Vec<Segment>, Option<Vec<u8>>);

/// One direction's work, and what the model says must come of it.
#[derive(Default)]
struct Script {
    requests: VecDeque<Planned>,
    receives: VecDeque<(u64, Vec<Segment>)>,
    /// ID, kind, length and immediate, in order.
    send_completions: VecDeque<(u64, CompletionKind, u32, Option<u32>)>,
    receive_completions: VecDeque<(u64, CompletionKind, u32, Option<u32>)>,
    /// The buffers of each end that must hold these bytes by the time an ID completes there.
    fetched: VecDeque<(u64, Scattered, Vec<u8>)>,
    received: VecDeque<(u64, Scattered, Vec<u8>)>,
    arena: Vec<u8>,
    written_here: u64,
    written_there: u64,
    atomics: u64,
}

fn plan(ops: &[Op], here: &mut Host, there: &mut Host) -> (Script, Buffer) {
    let arena = there.buffer(PLACES + ops.iter().map(|op| op.len).max().unwrap_or(0));
    let mut script = Script { arena: there.bytes(arena).to_vec(), ..Script::default() };
    let mut unfenced_reads: Vec<Range<usize>> = Vec::new();
    for (id, op) in (0..).zip(ops) {
        let local = Scattered::new(here, op.len, op.pieces);
        let (payload, segments, remote) = (local.bytes(here), local.segments(), arena.at(op.place));
        let range = op.place as usize..(op.place + op.len) as usize;
        let before = script.arena[range.clone()].to_vec();
        let word = before.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));

        // Without a fence, a READ may see a later change, and no one outcome would be right.
        let mut flags = op.flags;
        if !matches!(op.kind, Kind::Send | Kind::Read)
            && unfenced_reads.iter().any(|read| read.start < range.end && range.start < read.end)
        {
            flags |= Flags::FENCE;
        }
        if flags.contains(Flags::FENCE) {
            unfenced_reads.clear();
        }
        let (verb, kind, after) = match op.kind {
            Kind::Send => {
                (Verb::Send { immediate: op.immediate }, CompletionKind::Send, before.clone())
            }
            Kind::Write => (
                Verb::Write { to: remote, immediate: op.immediate },
                CompletionKind::Write,
                payload.clone(),
            ),
            Kind::Read => (Verb::Read(remote), CompletionKind::Read, before.clone()),
            Kind::FetchAdd => (
                Verb::Atomic(remote, Atomic::FetchAdd(op.operand)),
                CompletionKind::FetchAdd,
                word.wrapping_add(op.operand).to_ne_bytes().to_vec(),
            ),
            Kind::CompareSwap { hits } => {
                let atomic = Atomic::CompareSwap {
                    expected: if hits { word } else { !word },
                    new: op.operand,
                };
                (
                    Verb::Atomic(remote, atomic),
                    CompletionKind::CompareSwap,
                    if hits { op.operand } else { word }.to_ne_bytes().to_vec(),
                )
            }
        };
        script.arena[range.clone()].copy_from_slice(&after);

        let pushes = matches!(op.kind, Kind::Send | Kind::Write);
        if pushes {
            script.written_there += u64::from(op.len);
        } else {
            script.written_here += u64::from(op.len);
            script.atomics += u64::from(op.kind != Kind::Read);
            script.fetched.push_back((id, local, before));
            unfenced_reads.extend((op.kind == Kind::Read).then_some(range));
        }
        if op.kind == Kind::Send {
            let receive = Scattered::new(there, op.len + op.place % 3, 1 + op.place % 4);
            script.receives.push_back((id, receive.segments()));
            script.receive_completions.push_back((
                id,
                CompletionKind::Receive,
                op.len,
                op.immediate,
            ));
            script.received.push_back((id, receive, payload.clone()));
        } else if op.kind == Kind::Write && op.immediate.is_some() {
            script.receives.push_back((id, Vec::new()));
            script.receive_completions.push_back((
                id,
                CompletionKind::ReceiveWrite,
                op.len,
                op.immediate,
            ));
        }
        if flags.contains(Flags::SIGNALLED) {
            script.send_completions.push_back((id, kind, op.len, None));
        }
        let inline = (pushes && op.inline && op.len <= 300).then_some(payload);
        script.requests.push_back((id, verb, flags, segments, inline));
    }
    (script, arena)
}

/// Checks the buffers of every operation up to `id`.
fn check_buffers(host: &Host, buffers: &mut VecDeque<(u64, Scattered, Vec<u8>)>, id: u64) {
    while let Some((id, buffer, expected)) = buffers.pop_front_if(|entry| entry.0 <= id) {
        assert!(buffer.bytes(host).starts_with(&expected), "operation {id} left the wrong bytes");
    }
}

/// Acts as the application on `host`, which sends `outgoing` and is the target of `incoming`.
fn act(
    host: &mut Host,
    srq: Option<SrqId>,
    outgoing: &mut Script,
    incoming: &mut Script,
    posts_receives: bool,
) {
    for done in host.completions() {
        assert_eq!(done.status, Status::Success, "{done:?} because of {:?}", host.status().failure);
        let (expected, buffers) = match done.kind {
            CompletionKind::Receive | CompletionKind::ReceiveWrite => {
                (&mut incoming.receive_completions, &mut incoming.received)
            }
            _ => (&mut outgoing.send_completions, &mut outgoing.fetched),
        };
        assert_eq!(Some((done.id, done.kind, done.len, done.immediate)), expected.pop_front());
        check_buffers(host, buffers, done.id);
    }
    let is_posted = |outcome| match outcome {
        Ok(()) => true,
        Err(Error::QueueFull) => false,
        Err(error) => panic!("{error}"),
    };
    let (device, qpn) = (&mut host.device, host.qpn);
    while let Some(_posted) =
        outgoing.requests.pop_front_if(|(id, verb, flags, segments, inline)| {
            let data = inline.as_deref().map_or(Data::Segments(segments), Data::Inline);
            is_posted(
                device
                    .post_send(qpn, &SendRequest { id: *id, verb: *verb, data, flags: *flags })
                    .map(drop),
            )
        })
    {}
    while let Some(_posted) = incoming.receives.pop_front_if(|(id, segments)| {
        posts_receives
            && is_posted(match srq {
                Some(srq) => device.post_shared_receive(srq, *id, segments),
                None => device.post_receive(qpn, *id, segments),
            })
    }) {}
}

fn check(case: &Case) {
    let mut net = Network::new(case.ipv6);
    (net.faults, net.random) = (case.faults, fastrand::Rng::with_seed(case.seed));
    // The standard seven retries must be enough for 1% of every fault at once.
    let Faults { loss, duplication, reordering, corruption, trimming, .. } = case.faults;
    let is_harsh =
        [loss + trimming, duplication, reordering, corruption].iter().any(|&chance| chance > 0.01);
    let [at_a, at_b] = [Side::A, Side::B].map(|side| {
        let capacity = Capacity { depth: case.depth, segments: 4 };
        Options::rc().with(|options| {
            options.srq = case
                .shared_receives
                .then(|| net.host(side).device.create_srq(DOMAIN, capacity).unwrap());
            (options.cc, options.depth) = (case.cc.to_owned(), case.depth);
            (options.paths, options.extension) = (case.paths, case.extension[side as usize]);
            (options.send.psn, options.receive.psn) = (
                Psn::new(case.first_psns[side as usize]),
                Psn::new(case.first_psns[1 - side as usize]),
            );
            (options.receive.mtu, options.receive.max_reads, options.send.max_reads) =
                (case.mtu, case.max_reads, case.max_reads);
            // The timeout is close enough to the worst lateness to fire needlessly now and then.
            (options.send.timeout, options.send.retries) =
                (Some(Duration::from_micros(150)), if is_harsh { 60 } else { 7 });
            options.receive.rnr_delay = RnrDelay::from_code(3);
            options.receive.spread.chunk = case.chunk;
        })
    });
    net.connect(&at_a, &at_b);
    net.joins_runs = case.chunk > 1;
    let (mut from_a, arena_at_b) = plan(&case.programs[0], &mut net.a, &mut net.b);
    let (mut from_b, arena_at_a) = plan(&case.programs[1], &mut net.b, &mut net.a);

    let mut steps = 0..20_000_000;
    loop {
        act(&mut net.a, at_a.srq, &mut from_a, &mut from_b, net.random.f64() < case.eagerness);
        act(&mut net.b, at_b.srq, &mut from_b, &mut from_a, net.random.f64() < case.eagerness);
        if !net.step()
            && net.a.device.peek_cq(net.a.cq).chain(net.b.device.peek_cq(net.b.cq)).count() == 0
        {
            break;
        }
        net.log.clear();
        assert!(steps.next().is_some(), "the transfer never ends");
    }

    for (script, other, here, there, arena) in [
        (&from_a, &from_b, &net.a, &net.b, arena_at_b),
        (&from_b, &from_a, &net.b, &net.a, arena_at_a),
    ] {
        assert!(
            script.requests.is_empty() && !here.device.has_outstanding_work(),
            "work is left undone"
        );
        assert!(
            script.send_completions.is_empty() && script.receive_completions.is_empty(),
            "completions are missing"
        );
        assert!(script.fetched.iter().all(|(_, buffer, expected)| buffer.bytes(here) == *expected));
        assert!(there.bytes(arena) == script.arena, "the arena differs from the model's");
        assert_eq!(
            here.ram.written,
            script.written_here + other.written_there,
            "bytes were placed twice, or not at all"
        );
        assert_eq!(there.ram.atomics, script.atomics);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn mixed_operations_match_the_model(case in case(0..40, 0..100_000, 0.1)) {
        check(&case);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: crate::seeded().cases / 16, ..crate::seeded() })]

    #[test]
    fn messages_of_many_mib_match_the_model(case in case(4..10, 3 << 20..12 << 20, 0.02)) {
        check(&case);
    }
}
