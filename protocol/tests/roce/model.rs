//! Any mix of operations, in both directions and under any faults, does what running them one by
//! one on plain vectors does: the right bytes, each executed once, one completion each, in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use anyrdma_protocol::memory::{Atomic, Segment};
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::roce::{Mtu, Psn, RnrDelay};

use crate::host::{Buffer, DOMAIN, Host, Options};
use crate::network::{Faults, Network, Sent, Side};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap { hits: bool },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub(crate) kind: Kind,
    pub(crate) len: u32,
    /// Where in the peer's arena. The range is small, so that operations overlap.
    pub(crate) place: u32,
    pub(crate) operand: u64,
    pub(crate) immediate: Option<u32>,
    pub(crate) pieces: u32,
    pub(crate) inline: bool,
    pub(crate) flags: Flags,
}

#[derive(Clone, Debug)]
pub(crate) struct Case {
    pub(crate) mtu: Mtu,
    pub(crate) programs: [Vec<Op>; 2],
    pub(crate) first_psns: [u32; 2],
    pub(crate) faults: Faults,
    pub(crate) cc: &'static str,
    pub(crate) paths: &'static str,
    pub(crate) chunk: u16,
    /// By side.
    pub(crate) extension: [bool; 2],
    pub(crate) depth: u32,
    pub(crate) max_reads: u8,
    pub(crate) shared_receives: bool,
    /// The chance per step that a missing receive gets posted. Less than 1 brings RNR NAKs.
    pub(crate) eagerness: f64,
    pub(crate) ipv6: bool,
    pub(crate) seed: u64,
}

pub(crate) const PLACES: u32 = 10_000;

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

/// Runs `case`, in which the packets that `drops` picks are lost too.
pub(crate) fn check(case: &Case, drops: impl FnMut(&Sent) -> bool + 'static) {
    let mut net = Network::new(case.ipv6);
    net.drop_when(drops);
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
            options.receive.packs_short = case.chunk > 1 && side == Side::A;
        })
    });
    net.connect(&at_a, &at_b);
    (net.joins_runs, net.takes_plain_sends) = (case.chunk > 1, case.chunk == 1);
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
