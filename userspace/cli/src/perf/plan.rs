//! What a run does, and the buffers and queues that follow from it.

use std::fmt;
use std::time::Duration;

use anyrdma::{limits, ub};
use serde::{Deserialize, Serialize};

use super::staged::{self, Stage};
use super::unified_bus::{Axes, Mode};
use crate::Usage;

/// The most data in flight, and in one verified round, unless a single message is larger.
const WORKING_SET: u32 = 4 << 20;
pub(super) const MAX_DEPTH: u32 = 256;
const MAX_SLOTS: u32 = 4096;
/// Far more receives than the sender has in flight, so that it never finds none.
pub(super) const RECEIVES: u32 = 4 * MAX_DEPTH;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Operation {
    Write,
    Read,
    Send,
    Atomic,
    Load,
    Store,
}

impl Operation {
    /// Whether it is one of Unified Bus's two that block.
    pub(super) fn is_access(self) -> bool {
        matches!(self, Self::Load | Self::Store)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Plan {
    pub(super) operation: Operation,
    pub(super) size: u32,
    pub(super) latency: bool,
    pub(super) verify: bool,
    /// Without them it runs over RoCE.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) ub: Option<Axes>,
    /// With one, the writes are reflected.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) stage: Option<Stage>,
}

impl Plan {
    pub(crate) fn new(
        operation: Operation,
        size: u32,
        latency: bool,
        verify: bool,
        ub: Option<Axes>,
    ) -> Result<Self, Usage> {
        let plan = Self {
            operation,
            size,
            latency: latency || operation.is_access(),
            verify,
            ub,
            stage: None,
        };
        plan.check().map(|()| plan)
    }

    pub(super) fn until(self, stage: Option<Stage>) -> Result<Self, Usage> {
        let plan = Self { stage, ..self };
        plan.check().map(|()| plan)
    }

    pub(super) fn check(&self) -> Result<(), Usage> {
        if let Some(problem) = self.stage.and_then(|_| staged::problem(self)) {
            return Err(Usage(problem.to_owned()));
        }
        match (self.operation, self.size) {
            (Operation::Atomic, size) if size != 8 => {
                Err(Usage("an atomic is always 8 bytes; leave out --size".to_owned()))
            }
            (_, size) if size > limits::MESSAGE => {
                Err(Usage("a message holds at most 2 GiB; lower --size".to_owned()))
            }
            (operation, _) if operation.is_access() && self.ub.is_none() => {
                Err(Usage(format!("only Unified Bus has {operation}; leave out --protocol")))
            }
            (operation, size) if operation.is_access() && size > ub::limits::ACCESS => Err(Usage(
                format!("a {operation} moves at most {} bytes; lower --size", ub::limits::ACCESS),
            )),
            _ => self
                .ub
                .and_then(|axes| axes.problem(self))
                .map_or(Ok(()), |problem| Err(Usage(problem.to_owned()))),
        }
    }

    pub(super) fn may_lose(&self) -> bool {
        self.ub.is_some_and(|axes| axes.mode == Mode::Uno)
    }

    pub(super) fn is_ping_pong(&self) -> bool {
        self.operation == Operation::Send && self.latency
    }

    /// Messages in flight.
    pub(super) fn depth(&self) -> u32 {
        if self.latency { 1 } else { self.fitting(MAX_DEPTH) }
    }

    /// Message buffers at each end. A verified run checks them all after each round of that many.
    pub(super) fn slots(&self) -> u32 {
        if self.verify { self.fitting(MAX_SLOTS) } else { 1 }
    }

    fn fitting(&self, most: u32) -> u32 {
        (WORKING_SET / self.size.max(1)).clamp(1, most)
    }

    pub(super) fn bytes(&self, messages: u32) -> usize {
        messages as usize * self.size as usize
    }

    /// Where the `nth` message of the run lives.
    pub(super) fn slot(&self, nth: u64) -> std::ops::Range<usize> {
        let index = if self.verify { (nth % u64::from(self.slots())) as u32 } else { 0 };
        self.bytes(index)..self.bytes(index + 1)
    }

    /// How long the messages in flight may take. Even a slow link moves a megabyte a second.
    pub(super) fn patience_in_flight(&self) -> Duration {
        self.patience() + Duration::from_micros(self.bytes(self.depth()) as u64)
    }

    /// How long the other end may stay silent, given that it may be filling or checking a message.
    pub(super) fn patience(&self) -> Duration {
        Duration::from_secs(5 + u64::from(self.size >> 25))
    }
}
