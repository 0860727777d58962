//! What can be posted to a send queue.

use super::RouteId;
use crate::memory::{Atomic, Binding, Key, Segment};
use crate::wire::roce::Qpn;

/// One piece of work for a send queue.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub verb: Verb,
    /// The bytes to send, or the place for those that come back.
    pub data: Data<'a>,
    /// How to do it.
    pub flags: Flags,
}

/// An operation, with what it needs to know of the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verb {
    /// Fills the peer's next receive buffer. For RC and UC.
    Send {
        /// Appears in the peer's completion.
        immediate: Option<u32>,
    },
    /// Fills the next receive buffer of any queue pair. For UD.
    SendTo {
        /// The recipient.
        to: Destination,
        /// Appears in the recipient's completion.
        immediate: Option<u32>,
    },
    /// Copies to the peer's memory. For RC and UC.
    Write {
        /// Where to.
        to: Remote,
        /// Uses up one of the peer's receives, and appears in its completion.
        immediate: Option<u32>,
    },
    /// Copies from the peer's memory. For RC.
    Read(Remote),
    /// Changes eight bytes of the peer's memory, and returns their old value. For RC.
    Atomic(Remote, Atomic),
    /// Like `Send`, and closes the peer's window with this key. For RC.
    SendInvalidate(Key),
    /// Stores eight aligned bytes in the peer's memory in one step. For RC.
    AtomicWrite(Remote),
    /// Opens or moves one of our windows, once all earlier requests have finished. For RC and UC.
    Bind(Binding),
    /// Closes one of our windows, once all earlier requests have finished. For RC and UC.
    Invalidate(Key),
}

impl Verb {
    /// Whether only its own response completes it.
    #[inline]
    pub(super) fn fetches(&self) -> bool {
        self.returns_data() || matches!(self, Self::AtomicWrite(_))
    }

    #[inline]
    pub(super) fn returns_data(&self) -> bool {
        matches!(self, Self::Read(_) | Self::Atomic(..))
    }

    /// Whether it sends nothing, and so has no sequence number.
    #[inline]
    pub(super) fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Invalidate(_))
    }
}

/// The local side of a request.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    /// Registered memory, which is in use until the request has finished.
    Segments(&'a [Segment]),
    /// Bytes that are copied when posted. For SEND and WRITE.
    Inline(&'a [u8]),
}

/// A place in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The first byte.
    pub address: u64,
    /// The key of the region that holds it.
    pub key: Key,
}

/// The recipient of a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// How to reach its host.
    pub route: RouteId,
    /// Its queue pair.
    pub qpn: Qpn,
    /// Its Q_Key. With the top bit set, the sender's own is used.
    pub q_key: u32,
}

bitflags::bitflags! {
    /// Options of one request.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// Complete on success too, not only on failure.
        const SIGNALLED = 1;
        /// Start only when all earlier READs and atomics have finished.
        const FENCE = 2;
        /// Mark the peer's receive completion as solicited.
        const SOLICITED = 4;
    }
}
