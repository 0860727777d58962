//! What can be posted to a jetty, and the headers that follow from it.

use std::ops::Range;

use super::{CompletionKind, Data, Error, JettyId, Mode, Order, PeerId, Status, limits};
use crate::wire::ub::{self as wire, Immediate, Notify, Opcode, Target};

/// One piece of work for a jetty.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// The endpoint that the verb's places and recipients belong to.
    pub peer: PeerId,
    /// What to do.
    pub verb: Verb,
    /// The bytes to send, or the place for those that come back.
    pub data: Data<'a>,
    /// Its execution order.
    pub order: Order,
    /// Its fence and its completion order.
    pub flags: Flags,
}

bitflags::bitflags! {
    /// Options of one request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// Complete on success too, not only on failure.
        const SIGNALLED = 1;
        /// Start only when all earlier Reads and atomics have finished. Later requests wait behind it.
        const FENCE = 2;
        /// Complete here only after all earlier requests.
        const IN_ORDER_HERE = 4;
        /// If it uses a receive, complete that only after those of all earlier requests.
        const IN_ORDER_THERE = 8;
    }
}

/// An operation, with what it needs to know of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verb {
    /// Fills one of the recipient's receive buffers, with an immediate for its completion.
    Send(Recipient, Option<u64>),
    /// Copies to the peer's memory.
    Write(Place, Then),
    /// Copies from the peer's memory.
    Read(Place),
    /// Changes 1, 2, 4 or 8 aligned bytes, as many as the data has, and returns their old value.
    Atomic(Place, Atomic),
}

/// What a Write does once all of its data has landed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    /// Nothing.
    Nothing,
    /// Uses up one of the recipient's receives, and puts the value in its completion.
    Immediate(Recipient, u64),
    /// Stores the value in eight aligned bytes.
    Notify(Place, u64),
}

/// A jetty or a jetty group of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipient {
    /// Its ID.
    pub id: JettyId,
    /// Its secret.
    pub token: u32,
    /// Its service mode, or that of its members.
    pub mode: Mode,
    /// Whether it is a group.
    pub is_group: bool,
    /// What a group may choose its member by.
    pub hint: u8,
}

/// A place in a segment of the peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The first byte.
    pub address: u64,
    /// The bytes from there to the segment's end.
    pub room: u64,
    /// Names the segment.
    pub token_id: u32,
    /// Its secret.
    pub token: u32,
}

/// An atomic operation on an unsigned integer in the target's byte order. Arithmetic wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Atomic {
    CompareSwap { expected: u64, new: u64 },
    Swap(u64),
    Add(u64),
    Sub(u64),
    And(u64),
    Or(u64),
    Xor(u64),
}

impl Atomic {
    /// The value that it leaves where it found `old`.
    pub(super) fn apply(self, old: u64) -> u64 {
        match self {
            Self::CompareSwap { expected, .. } if expected != old => old,
            Self::CompareSwap { new, .. } | Self::Swap(new) => new,
            Self::Add(operand) => old.wrapping_add(operand),
            Self::Sub(operand) => old.wrapping_sub(operand),
            Self::And(operand) => old & operand,
            Self::Or(operand) => old | operand,
            Self::Xor(operand) => old ^ operand,
        }
    }

    fn to_wire(self) -> (Opcode, [u64; 2]) {
        match self {
            Self::CompareSwap { expected, new } => (Opcode::COMPARE_SWAP, [new, expected]),
            Self::Swap(operand) => (Opcode::SWAP, [operand, 0]),
            Self::Add(operand) => (Opcode::FETCH_ADD, [operand, 0]),
            Self::Sub(operand) => (Opcode::FETCH_SUB, [operand, 0]),
            Self::And(operand) => (Opcode::FETCH_AND, [operand, 0]),
            Self::Or(operand) => (Opcode::FETCH_OR, [operand, 0]),
            Self::Xor(operand) => (Opcode::FETCH_XOR, [operand, 0]),
        }
    }

    pub(super) fn from_wire(opcode: Opcode, [operand, expected]: [u64; 2]) -> Option<Self> {
        let kinds = [Self::Swap, Self::Add, Self::Sub, Self::And, Self::Or, Self::Xor];
        let mut all = kinds.map(|kind| kind(operand)).into_iter();
        let swap = Self::CompareSwap { expected, new: operand };
        all.find(|atomic| atomic.to_wire().0 == opcode)
            .or((opcode == Opcode::COMPARE_SWAP).then_some(swap))
    }

    /// Writes both operands, each `width` bytes and little-endian.
    pub(super) fn operands(self, width: usize, out: &mut [u8; 16]) -> &[u8] {
        for (place, operand) in out.chunks_exact_mut(width).zip(self.to_wire().1) {
            place.copy_from_slice(&operand.to_le_bytes()[..width]);
        }
        &out[..2 * width]
    }
}

impl Verb {
    /// Whether a response answers it, in place of a TAACK.
    #[inline]
    pub(super) fn fetches(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }

    /// Whose receive it uses.
    #[inline]
    pub(super) fn recipient(&self) -> Option<&Recipient> {
        match self {
            Self::Send(to, _) | Self::Write(_, Then::Immediate(to, _)) => Some(to),
            _ => None,
        }
    }

    /// Whether its last transaction does something that all of its data must precede.
    #[inline]
    pub(super) fn has_sequel(&self) -> bool {
        matches!(self, Self::Write(_, Then::Immediate(..) | Then::Notify(..)))
    }

    pub(super) fn kind(&self) -> CompletionKind {
        match self {
            Self::Send(..) => CompletionKind::Send,
            Self::Write(..) => CompletionKind::Write,
            Self::Read(_) => CompletionKind::Read,
            Self::Atomic(..) => CompletionKind::Atomic,
        }
    }

    #[inline]
    pub(super) fn check_len(&self, len: u32) -> Result<(), Error> {
        if matches!(self, Self::Atomic(..)) && !matches!(len, 1 | 2 | 4 | 8) {
            return Err(Error::Argument("an atomic takes a buffer of 1, 2, 4 or 8 bytes"));
        }
        Error::check_limit("bytes per request", len, limits::MESSAGE)
    }

    /// How the target would refuse it, as far as can be told here. The target learns of its end and
    /// its notify only with its last packet, when the others have landed.
    #[inline]
    pub(super) fn flaw(&self, len: u32) -> Option<Status> {
        match self {
            Self::Write(place, _) | Self::Read(place) | Self::Atomic(place, _)
                if place.room < len.into() =>
            {
                Some(Status::RemoteAbort)
            }
            Self::Write(_, Then::Notify(flag, _)) if flag.room < 8 => Some(Status::RemoteAbort),
            Self::Write(_, Then::Notify(flag, _)) if flag.address % 8 != 0 => {
                Some(Status::RemoteUnsupported)
            }
            _ => None,
        }
    }

    /// How many transactions a request of `len` bytes takes.
    #[inline]
    pub(super) fn transactions(&self, len: u32) -> u32 {
        if let Self::Send(..) = self { 1 } else { len.div_ceil(limits::TRANSACTION).max(1) }
    }

    /// The bytes of the request that its `nth` transaction moves.
    #[inline]
    pub(super) fn extent(&self, len: u32, nth: u32) -> Range<u32> {
        let start = nth * limits::TRANSACTION;
        if let Self::Send(..) = self { 0..len } else { start..len.min(start + limits::TRANSACTION) }
    }

    /// The payload of that transaction's packets.
    #[inline]
    pub(super) fn payload(&self, len: u32, nth: u32) -> u32 {
        match self {
            Self::Read(_) => 0,
            Self::Atomic(..) => 2 * len,
            _ => self.extent(len, nth).len() as u32,
        }
    }

    /// The headers of the packet `offset` bytes into the `nth` transaction, but for its sender's.
    #[inline(always)]
    pub(super) fn header(&self, len: u32, nth: u32, offset: u32, is_last: bool) -> wire::Request {
        let extent = self.extent(len, nth);
        let (start, ends_request) = (extent.start + offset, is_last && extent.end == len);
        let target =
            |to: &Recipient| Some(Target { id: to.id.0, is_group: to.is_group, hint: to.hint });
        let at = |opcode, place: &Place| wire::Request {
            opcode,
            memory: Some(wire::Range {
                address: place.address.wrapping_add(start.into()),
                token_id: place.token_id,
                len: extent.len() as u32,
            }),
            token: Some(place.token),
            ..wire::Request::default()
        };
        match *self {
            Self::Send(to, value) => {
                let value = value.filter(|_| ends_request);
                wire::Request {
                    opcode: value.map_or(Opcode::SEND, |_| Opcode::SEND_WITH_IMMEDIATE),
                    target: target(&to),
                    offset: Some(start >> 10),
                    immediate: value.map(|value| Immediate { value, ..Immediate::default() }),
                    token: Some(to.token),
                    ..wire::Request::default()
                }
            }
            Self::Write(place, Then::Immediate(to, value)) if ends_request => wire::Request {
                target: target(&to),
                immediate: Some(Immediate { value, token: to.token, len }),
                ..at(Opcode::WRITE_WITH_IMMEDIATE, &place)
            },
            Self::Write(place, Then::Notify(flag, value)) if ends_request => {
                let Place { address, token_id, token, .. } = flag;
                let notify = Some(Notify { address, token_id, token, value });
                wire::Request { notify, ..at(Opcode::WRITE_WITH_NOTIFY, &place) }
            }
            Self::Write(place, _) => at(Opcode::WRITE, &place),
            Self::Read(place) => {
                wire::Request { offset: Some(start >> 10), ..at(Opcode::READ, &place) }
            }
            Self::Atomic(place, atomic) => at(atomic.to_wire().0, &place),
        }
    }
}
