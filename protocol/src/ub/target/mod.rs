//! The transaction layer's receiving half: checking, placing and answering requests.
//!
//! Payload is placed as it comes, but all else happens in the order of a channel's PSNs.

mod receives;
mod segments;
mod sequence;

use super::shared::Context;
use super::{Atomic, CompletionKind, Eid, JettyId, Mode, limits};
use crate::memory::{Access, Memory, Payloads, Span, scatter, scatter_run};
use crate::wire::Chunks;
use crate::wire::ub::{Answer, Initiator, Opcode, Range, Request, Verdict};

pub(super) use receives::{Claim, Group, Inbox, Jfr, Receives};
pub use segments::Export;
pub(super) use segments::Segments;
pub(super) use sequence::Sequence;

/// The bytes of a packet, or their number if they were placed when they came.
#[derive(Clone, Copy, Debug)]
pub(super) enum Payload<'a> {
    Here(&'a Chunks<'a>),
    Placed(u32),
}

impl Payload<'_> {
    #[inline]
    pub(super) fn len(&self) -> u32 {
        match self {
            Self::Here(bytes) => bytes.len() as u32,
            Self::Placed(len) => *len,
        }
    }
}

/// A request's packet whose turn has come.
pub(super) struct Arrival<'a> {
    pub(super) from: Eid,
    pub(super) request: &'a Request,
    pub(super) payload: Payload<'a>,
    pub(super) is_first: bool,
    pub(super) is_last: bool,
    /// The payload of the operation's earlier packets.
    pub(super) offset: u32,
}

/// What a target sends back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub(super) answer: Answer,
    pub(super) len: u32,
    pub(super) body: Body,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Body {
    Empty,
    /// Read as each packet leaves.
    Memory {
        address: u64,
        token_id: u32,
        token: Option<u32>,
    },
    Value([u8; 8]),
}

impl Reply {
    pub(super) fn taack(answer: Answer) -> Self {
        Self { answer, len: 0, body: Body::Empty }
    }
}

#[derive(Debug, Default)]
pub(super) struct Targets {
    pub(super) segments: Segments,
    pub(super) receives: Receives,
}

impl Targets {
    /// Takes one packet. After a refusal, the caller drops the rest of the operation.
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        cx: &mut Context<'_>,
        memory: &mut impl Memory,
        arrival: &Arrival<'_>,
        claim: &mut Option<Claim>,
    ) -> Option<Reply> {
        let Arrival { from, request, is_first, is_last, .. } = *arrival;
        let is_sequenced = matches!(request.initiator, Initiator::Context(_));
        let outcome = match (is_first && is_sequenced).then(|| self.admit(from, request)) {
            Some(Err(verdict)) => Err(verdict),
            _ => self.apply(cx, memory, arrival, claim),
        };
        if outcome.is_ok() && !is_last {
            return None;
        }
        let verdict = outcome.err().unwrap_or(Verdict::Success { more: 0 });
        let counters = &mut cx.shared.counters;
        match verdict {
            Verdict::Success { .. } => {}
            Verdict::NotReady(_) => counters.ub_not_ready += 1,
            Verdict::Early => counters.ub_too_early += 1,
            _ => counters.ub_refused += 1,
        }
        let is_fused = is_sequenced && outcome.is_ok() && self.on_executed(from, request);
        let (opcode, len, body) = match outcome {
            Ok(Some((len, body @ Body::Memory { .. }))) => (Opcode::READ_RESPONSE, len, body),
            Ok(Some((len, body))) => (Opcode::ATOMIC_RESPONSE, len, body),
            Ok(None) if is_fused => return None,
            _ => (Opcode::TAACK, 0, Body::Empty),
        };
        let offset = request.offset.filter(|_| opcode == Opcode::READ_RESPONSE);
        let answer =
            Answer { opcode, tassn: request.tassn, initiator: sender(request).0, verdict, offset };
        Some(Reply { answer, len, body })
    }

    /// Whether the request's turn has come, as far as this end is the one to tell.
    #[inline]
    fn admit(&mut self, from: Eid, request: &Request) -> Result<(), Verdict> {
        self.receives
            .sequence(from, request.initiator)?
            .map_or(Ok(()), |sequence| sequence.admit(request))
    }

    /// Moves the request's sequence on. Returns whether the transport's acknowledgement is its answer.
    #[inline]
    fn on_executed(&mut self, from: Eid, request: &Request) -> bool {
        let Ok(Some(sequence)) = self.receives.sequence(from, request.initiator) else {
            return false;
        };
        sequence.on_executed(request.tassn);
        sequence.mode == Mode::Rol
    }

    /// Returns the length and the body of a response.
    #[inline(always)]
    fn apply(
        &mut self,
        cx: &mut Context<'_>,
        memory: &mut impl Memory,
        arrival: &Arrival<'_>,
        claim: &mut Option<Claim>,
    ) -> Result<Option<(u32, Body)>, Verdict> {
        let Arrival { request, is_first, is_last, .. } = *arrival;
        match (request.opcode, request.memory) {
            (opcode, _) if opcode.is_send() => {
                self.receives.take_send(cx, memory, arrival, claim).map(|()| None)
            }
            (opcode, Some(range)) if opcode.is_write() => {
                self.write(cx, memory, arrival, range, claim).map(|()| None)
            }
            _ if !(is_first && is_last) => Err(Verdict::Unsupported),
            (Opcode::READ, Some(range @ Range { address, token_id, len }))
                if len <= limits::TRANSACTION =>
            {
                self.segments.locate(cx.regions, range, request.token, Access::REMOTE_READ)?;
                Ok(Some((len, Body::Memory { address, token_id, token: request.token })))
            }
            (opcode, Some(range)) if opcode.is_atomic() => {
                Ok(Some((range.len, Body::Value(self.atomic(cx, memory, arrival, range)?))))
            }
            _ => Err(Verdict::Unsupported),
        }
    }

    /// All checks come before the first change.
    #[inline]
    fn write(
        &mut self,
        cx: &mut Context<'_>,
        memory: &mut impl Memory,
        arrival: &Arrival<'_>,
        range: Range,
        claim: &mut Option<Claim>,
    ) -> Result<(), Verdict> {
        let Arrival { from, request, payload, is_first, is_last, offset } = *arrival;
        let end = offset.saturating_add(payload.len());
        if end > range.len
            || (is_last && end < range.len)
            || (!is_last && request.opcode != Opcode::WRITE)
        {
            return Err(Verdict::Unsupported);
        }
        // Only the first packet has the address that the length counts from.
        let checked = Range { len: if is_first { range.len } else { payload.len() }, ..range };
        let span =
            self.segments.locate(cx.regions, checked, request.token, Access::REMOTE_WRITE)?;
        let flag = request.notify.map(|notify| {
            let range = Range { address: notify.address, token_id: notify.token_id, len: 8 };
            let span = self.segments.locate(
                cx.regions,
                range,
                Some(notify.token),
                Access::REMOTE_WRITE,
            )?;
            aligned(span, range).map(|address| (address, notify.value))
        });
        let flag = flag.transpose()?;
        if request.immediate.is_some() && claim.is_none() {
            *claim = Some(self.receives.claim(request, true)?);
        }
        if let Payload::Here(bytes) = payload {
            scatter(memory, &[span], 0, *bytes).map_err(|_| Verdict::Abort)?;
        }
        if let Some((address, value)) = flag {
            memory.store(address, value.to_ne_bytes()).map_err(|_| Verdict::Abort)?;
        }
        if let Some(immediate) = request.immediate
            && let Some(claim) = claim.take()
        {
            claim.deliver(cx, (from, request), CompletionKind::ReceiveWrite, Ok(immediate.len));
        }
        Ok(())
    }

    /// Places packets of `mtu` bytes from `offset` of a Write, short of its last. `request` is the first
    /// one's. Returns how many: any other is for [`execute`](Self::execute) to judge.
    #[inline]
    pub(super) fn write_run(
        &self,
        cx: &Context<'_>,
        memory: &mut impl Memory,
        (request, offset): (&Request, u32),
        (mtu, payloads): (u32, impl Payloads),
    ) -> u32 {
        let Some(range) = request.memory else { return 0 };
        let rest = Range { len: range.len.saturating_sub(offset).saturating_sub(1), ..range };
        let span = self.segments.locate(cx.regions, rest, request.token, Access::REMOTE_WRITE);
        span.map_or(0, |span| scatter_run(memory, (&[span], 0..span.len), mtu, payloads))
    }

    /// Returns the old value, big-endian. Nothing else touches a segment in between, because every
    /// access to one goes through its device's driver.
    #[inline(never)]
    fn atomic(
        &self,
        cx: &Context<'_>,
        memory: &mut impl Memory,
        arrival: &Arrival<'_>,
        range: Range,
    ) -> Result<[u8; 8], Verdict> {
        let (request, width) = (arrival.request, range.len as usize);
        let Payload::Here(bytes) = arrival.payload else { return Err(Verdict::Unsupported) };
        if !matches!(width, 1 | 2 | 4 | 8) || bytes.len() != 2 * width {
            return Err(Verdict::Unsupported);
        }
        let mut operands = [[0; 8]; 2];
        for (nth, &byte) in bytes.parts().flatten().enumerate() {
            operands[nth / width][nth % width] = byte;
        }
        let atomic = Atomic::from_wire(request.opcode, operands.map(u64::from_le_bytes));
        let atomic = atomic.ok_or(Verdict::Unsupported)?;
        let span = self.segments.locate(cx.regions, range, request.token, Access::REMOTE_ATOMIC)?;
        let address = aligned(span, range)?;
        let narrow = if cfg!(target_endian = "little") { 0..width } else { 8 - width..8 };
        let mut word = [0; 8];
        memory.read(address, &mut word[narrow.clone()]).map_err(|_| Verdict::Abort)?;
        let old = u64::from_ne_bytes(word);
        memory
            .write(address, &atomic.apply(old).to_ne_bytes()[narrow])
            .map_err(|_| Verdict::Abort)?;
        Ok((old << (64 - 8 * width)).to_be_bytes())
    }

    /// Places a packet that lies beyond a hole, if nothing speaks against that. Its operation is
    /// still judged when its turn comes.
    pub(super) fn place_early(
        &mut self,
        cx: &mut Context<'_>,
        memory: &mut impl Memory,
        (from, request): (Eid, &Request),
        bytes: Chunks<'_>,
        claim: &mut Option<Claim>,
    ) -> Result<(), Verdict> {
        self.admit(from, request)?;
        match request.memory {
            _ if request.opcode.is_send() => {
                if claim.is_none() {
                    *claim = Some(self.receives.claim(request, true)?);
                }
                let offset = u64::from(request.offset.unwrap_or(0)) << 10;
                let placed = claim
                    .as_ref()
                    .filter(|claim| self.receives.honours(claim))
                    .map(|claim| claim.place(cx.regions, memory, offset, bytes));
                if placed == Some(Ok(())) { Ok(()) } else { Err(Verdict::Abort) }
            }
            Some(range) if request.opcode == Opcode::WRITE => {
                let range = Range { len: bytes.len() as u32, ..range };
                let span =
                    self.segments.locate(cx.regions, range, request.token, Access::REMOTE_WRITE)?;
                scatter(memory, &[span], 0, bytes).map_err(|_| Verdict::Abort)
            }
            _ => Err(Verdict::Early),
        }
    }
}

fn aligned(span: Span, range: Range) -> Result<u64, Verdict> {
    let is_aligned = (span.host_address | range.address).is_multiple_of(range.len.into());
    if is_aligned { Ok(span.host_address) } else { Err(Verdict::Unsupported) }
}

/// The jetty that sent a request. One that names a context says so in the vendor word.
#[inline]
fn sender(request: &Request) -> JettyId {
    JettyId(match request.initiator {
        Initiator::Jetty(id) => id,
        Initiator::Context(id) => request.vendor.map_or(id, |word| word & 0xF_FFFF),
    })
}
