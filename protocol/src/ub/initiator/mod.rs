//! The transaction layer's sending half: send queues, and the loads and stores that bypass them.
//!
//! A channel carries transactions by [`Ticket`], and comes back here for every packet's content.

mod access;
mod gates;
mod progress;
mod queue;
mod table;
mod transactions;

use rustc_hash::FxHashMap;

use super::shared::Context;
use super::{JettyId, Status};
use crate::memory::{Fault, Memory, Regions, Source};
use crate::wire::Chunks;
use crate::wire::ub::{Answer, Opcode, Transaction, Verdict};

pub use access::AccessId;
pub(super) use access::Accesses;
pub use queue::JettyState;
pub(super) use queue::SendQueue;

/// Names a transaction, as its answer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    pub(super) jetty: JettyId,
    pub(super) tassn: u16,
}

impl Ticket {
    #[inline]
    pub(super) fn of(answer: &Answer) -> Self {
        Self { jetty: JettyId(answer.initiator), tassn: answer.tassn }
    }
}

/// Names one sending of a transaction, by its channel and its TPMSN there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attempt {
    pub(super) ticket: Ticket,
    pub(super) channel: u32,
    /// An answer does not say, but only the latest attempt can get one.
    pub(super) msn: Option<u32>,
}

impl Attempt {
    #[inline]
    fn is(&self, channel: u32, msn: Option<u32>) -> bool {
        channel == self.channel && msn.is_some() && self.msn.is_none_or(|own| Some(own) == msn)
    }
}

/// A transaction whose turn has come.
#[derive(Clone, Copy, Debug)]
pub(super) struct Started {
    pub(super) ticket: Ticket,
    pub(super) payload: u32,
    /// Whether the channel's acknowledgement reports its success.
    pub(super) is_fused: bool,
}

/// A packet's part of its transaction's payload.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub(super) offset: u32,
    pub(super) len: u32,
    pub(super) is_last: bool,
}

/// A packet's payload, unless its memory is gone.
pub(super) type Content<'a> = Result<Source<'a>, Fault>;

/// How an attempt has ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum Outcome {
    /// It was executed, and a response with so many bytes has been placed, or none came.
    Executed(Option<u32>),
    /// It may be sent again, after the wait with this code.
    NotReady(u8),
    /// It may be sent again, once its predecessors have finished.
    Early,
    Failed(Status),
}

impl From<Verdict> for Outcome {
    #[inline]
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Success { .. } => Self::Executed(None),
            Verdict::NotReady(code) => Self::NotReady(code),
            Verdict::Early => Self::Early,
            Verdict::Unsupported => Self::Failed(Status::RemoteUnsupported),
            Verdict::Abort => Self::Failed(Status::RemoteAbort),
            Verdict::Other(..) => Self::Failed(Status::BadResponse),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Initiators {
    pub(super) queues: FxHashMap<JettyId, Box<SendQueue>>,
    pub(super) accesses: Accesses,
}

impl Initiators {
    /// Sets a packet's `headers`, unless the attempt is over. `scratch` is for operands.
    #[inline(always)]
    pub(super) fn content<'a>(
        &'a self,
        regions: &Regions,
        attempt: Attempt,
        cut: Cut,
        headers: &mut Option<Transaction>,
        scratch: &'a mut [u8; 16],
    ) -> Option<Content<'a>> {
        match attempt.ticket.jetty {
            Accesses::JETTY => self.accesses.content(attempt, headers, scratch),
            jetty => self.queues.get(&jetty)?.content(regions, attempt, cut, headers, scratch),
        }
    }

    /// Stores one packet of a response that came on `channel`.
    #[inline(always)]
    pub(super) fn place(
        &mut self,
        regions: &Regions,
        memory: &mut impl Memory,
        (channel, answer): (u32, &Answer),
        payload: &Chunks<'_>,
    ) -> Result<(), Status> {
        let attempt = Attempt { ticket: Ticket::of(answer), channel, msn: None };
        let offset = u64::from(answer.offset.unwrap_or(0)) << 10;
        let (mut value, mut bytes, swapped);
        (value, bytes) = ([0; 8], payload);
        if answer.opcode == Opcode::ATOMIC_RESPONSE {
            let value = value.get_mut(..bytes.len()).ok_or(Status::BadResponse)?;
            value.iter_mut().zip(bytes.parts().flatten()).for_each(|(to, from)| *to = *from);
            if cfg!(target_endian = "little") {
                value.reverse();
            }
            swapped = Chunks::from(&*value);
            bytes = &swapped;
        }
        match attempt.ticket.jetty {
            Accesses::JETTY => self.accesses.place(attempt, offset, bytes),
            jetty => {
                let queue = self.queues.get(&jetty).ok_or(Status::BadResponse)?;
                queue.place(regions, memory, attempt, offset, *bytes)
            }
        }
    }

    /// Returns whether the attempt was under way.
    #[inline(always)]
    pub(super) fn conclude(
        &mut self,
        cx: &mut Context<'_>,
        attempt: Attempt,
        outcome: Outcome,
    ) -> bool {
        match attempt.ticket.jetty {
            Accesses::JETTY => self.accesses.conclude(attempt, outcome),
            jetty => self
                .queues
                .get_mut(&jetty)
                .is_some_and(|queue| queue.conclude(cx, attempt, outcome)),
        }
    }

    /// Fails every transaction that a channel was given.
    pub(super) fn on_channel_failure(
        &mut self,
        cx: &mut Context<'_>,
        channel: u32,
        status: Status,
    ) {
        self.accesses.on_channel_failure(channel, status);
        self.queues.values_mut().for_each(|queue| queue.on_channel_failure(cx, channel, status));
    }
}
