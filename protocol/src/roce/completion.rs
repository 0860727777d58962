//! What a device reports back: completions and events.

use super::{Failure, SrqId};
use crate::memory::Key;
use crate::wire::roce::Qpn;

/// Names a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(super) usize);

/// The outcome of one request. After a failure, only `id`, `qpn`, `kind` and `status` are valid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The ID that the request was posted with.
    pub id: u64,
    /// The queue pair that served it.
    pub qpn: Qpn,
    /// What kind of request it was.
    pub kind: CompletionKind,
    /// Whether it worked.
    pub status: Status,
    /// The message's length. For a received datagram it includes [`GRH_LEN`](super::GRH_LEN).
    pub len: u32,
    /// The immediate that came with a received message.
    pub immediate: Option<u32>,
    /// The queue pair that sent a received datagram.
    pub source_qp: Option<Qpn>,
    /// Whether a received datagram came over IPv4, whose header fills only half of the GRH.
    pub is_ipv4: bool,
    /// Whether the sender marked a received message as solicited.
    pub solicited: bool,
    /// The key of the window that a received message closed.
    pub invalidated: Option<Key>,
}

/// The kind of request that completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum CompletionKind {
    #[default]
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    /// A receive that a SEND filled.
    Receive,
    /// A receive that a WRITE with an immediate used up, without touching its buffer.
    ReceiveWrite,
    AtomicWrite,
    Bind,
    Invalidate,
}

/// Whether a request worked. These are the verbs statuses; [`Failure`] gives the cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It did.
    #[default]
    Success,
    /// The request's length is not allowed, or a message did not fit this receive.
    LocalLength,
    /// The queue pair is not set up for this operation.
    LocalOperation,
    /// A local key, range or right is wrong.
    LocalProtection,
    /// The queue pair was already in an error state.
    Flushed,
    /// The response does not match the request.
    BadResponse,
    /// The WRITE with an immediate that used this receive was refused.
    LocalAccess,
    /// The peer found the request invalid.
    RemoteInvalidRequest,
    /// The peer refused the key, range or right.
    RemoteAccess,
    /// The peer failed for a reason of its own.
    RemoteOperation,
    /// The peer did not acknowledge it. It may or may not have been executed.
    RetryExceeded,
    /// The peer kept having no receive posted.
    RnrRetryExceeded,
    /// A window could not be bound or invalidated.
    Window,
}

/// Which completion makes an armed queue raise [`Event::Completed`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trigger {
    /// The next that is solicited, or a failure.
    Solicited,
    /// The next.
    Any,
}

/// Something that happened outside any one request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A queue pair went to an error state by itself.
    Failed(Qpn, Failure),
    /// A queue pair in the error state will take nothing more from its shared receive queue.
    LastReceiveTaken(Qpn),
    /// A draining queue pair has no request in progress.
    Drained(Qpn),
    /// A completion found its queue full. The queue's users fail.
    Overrun(CqId),
    /// A completion has reached an armed queue, which is armed no longer.
    Completed(CqId),
    /// A shared receive queue has fallen below its low-water mark, which is now off.
    LowOnReceives(SrqId),
    /// A queue pair that cannot send yet has had its first packet.
    Established(Qpn),
}
