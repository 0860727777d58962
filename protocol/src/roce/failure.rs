//! What can go wrong: at once in a call ([`Error`]), or later on a queue pair ([`Failure`]).

use super::{State, Status};
use crate::memory::{Denied, Fault};
use crate::wire::roce::{Mtu, Nak, Service};

/// Why a call was refused. It changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// More was asked for than is allowed.
    #[error("{what}: {asked} asked for, but the limit is {limit}")]
    #[allow(missing_docs)]
    Limit { what: &'static str, asked: u64, limit: u32 },
    /// The work queue is full. Retrying after a completion helps.
    #[error("the work queue is full; poll for completions first, or make it deeper")]
    QueueFull,
    /// The queue pair's state does not allow this.
    #[error("the queue pair is in state {0:?}, which does not allow this")]
    State(State),
    /// The service lacks the operation.
    #[error("a {0} queue pair does not have this operation")]
    Unsupported(Service),
    /// The arguments contradict each other, or the queue pair.
    #[error("{0}")]
    Argument(&'static str),
    /// The object does not exist.
    #[error("no such {0}")]
    Unknown(&'static str),
    /// A queue pair still uses the queue.
    #[error("a queue pair still uses the queue; destroy that first")]
    InUse,
    /// A window is still bound to the region.
    #[error("a memory window is still bound to the region; unbind or free that first")]
    Bound,
    /// The policy works only between two ends that have agreed on an extension.
    #[error(
        "the {0} needs the extension between anyrdma ends, which is off here; turn it on, or choose another"
    )]
    NeedsExtension(&'static str),
    /// Completions were lost, and the queue is of no further use.
    #[error("the completion queue overflowed; make it as deep as the work queues that feed it")]
    Overrun,
}

impl Error {
    #[inline]
    pub(super) fn check_limit(
        what: &'static str,
        asked: impl TryInto<u64>,
        limit: u32,
    ) -> Result<(), Self> {
        match asked.try_into().unwrap_or(u64::MAX) {
            asked if asked > limit.into() => Err(Self::Limit { what, asked, limit }),
            _ => Ok(()),
        }
    }
}

/// Why a queue pair failed. Posting again cannot help: it needs a new connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Failure {
    /// Every retry went unacknowledged.
    #[error("the peer does not answer")]
    NoAnswer {
        /// Whether it ever answered on this connection.
        heard: bool,
        /// The payload of the packet that it does not acknowledge.
        bytes: u32,
    },
    /// The peer kept having no receive posted.
    #[error("the peer has no receive posted; post more there, or allow more RNR retries here")]
    PeerNotReady,
    /// The peer sent an invalid-request NAK.
    #[error(
        "the peer found the request invalid; check that both ends have the same path MTU, that its \
         receive buffer is large enough, that an atomic is 8-byte aligned, and that its queue pair \
         allows the operation"
    )]
    PeerFoundInvalid,
    /// The peer sent a remote-access NAK.
    #[error("the peer refused access; check the remote key, the range and the region's rights")]
    PeerDenied,
    /// The peer sent a remote-operation NAK.
    #[error("the peer could not use its own buffer; its completion has the cause")]
    PeerFailed,
    /// A response has the wrong kind or length for its request.
    #[error("a response does not match its request; check that both ends have the same path MTU")]
    BadResponse,
    /// A posted request names memory that it may not use.
    #[error("a local buffer cannot be used: {0}")]
    LocalBuffer(Denied),
    /// Memory was deregistered or unmapped while a request used it.
    #[error(
        "registered memory was deregistered or unmapped while in use; keep it for as long as requests or peers need it"
    )]
    LocalBufferGone,
    /// A posted request has a length that its operation does not allow.
    #[error(
        "wrong length: a message holds at most 2 GiB, a datagram one path MTU, and an atomic exactly 8 bytes"
    )]
    RequestLength,
    /// A READ or atomic was posted, but none may be outstanding.
    #[error("READs and atomics are off, because max_reads is 0")]
    ReadsDisabled,
    /// The peer asked for memory that it may not use.
    #[error("the peer was refused access: {0}")]
    Denied(Denied),
    /// The peer sent more than the receive buffer holds.
    #[error("a message did not fit its {0}-byte receive buffer; post larger ones")]
    ReceiveTooSmall(u32),
    /// The peer cuts its messages to another size.
    #[error(
        "the peer sent a {bytes}-byte packet where the path MTU here is {mtu}; give both ends the same path MTU"
    )]
    #[allow(missing_docs)]
    MtuMismatch { bytes: u32, mtu: Mtu },
    /// The peer broke a rule of the protocol.
    #[error("the peer sent an invalid request: {0}")]
    InvalidRequest(Invalid),
    /// One of its completion queues overflowed.
    #[error("{}", Error::Overrun)]
    Overrun,
    /// A posted bind or invalidation was refused.
    #[error("a memory window cannot be bound or invalidated: {0}")]
    Window(Denied),
    /// The congestion algorithm needs the extension, and the peer has not taken that up.
    #[error(
        "the congestion algorithm needs an anyrdma peer with the extension on, and this one speaks only standard RoCE; choose swift or dcqcn"
    )]
    StandardPeer,
    /// The peer has refused the congestion algorithm.
    #[error("the peer lacks the congestion algorithm; build it in there too, or choose another")]
    PeerLacksAlgorithm,
}

/// The rule that a request broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Invalid {
    #[error("its opcode does not follow from the one before")]
    OpcodeOrder,
    #[error("its packets do not add up to its length")]
    Length,
    #[error("an atomic's address must be a multiple of 8")]
    Misaligned,
    #[error("this queue pair does not allow the operation")]
    NotAllowed,
    #[error("it has more READs and atomics outstanding than max_reads allows here")]
    TooManyReads,
    #[error("the operation is not supported")]
    Unsupported,
}

impl Failure {
    /// The status of the local request that this failure belongs to.
    pub(super) fn status(self) -> Status {
        match self {
            Self::NoAnswer { .. } => Status::RetryExceeded,
            Self::PeerNotReady => Status::RnrRetryExceeded,
            Self::PeerFoundInvalid => Status::RemoteInvalidRequest,
            Self::PeerDenied => Status::RemoteAccess,
            Self::PeerFailed => Status::RemoteOperation,
            Self::BadResponse => Status::BadResponse,
            Self::LocalBuffer(_) | Self::LocalBufferGone => Status::LocalProtection,
            Self::RequestLength | Self::ReceiveTooSmall(_) => Status::LocalLength,
            Self::ReadsDisabled | Self::StandardPeer | Self::PeerLacksAlgorithm => {
                Status::LocalOperation
            }
            Self::Denied(_) | Self::InvalidRequest(Invalid::NotAllowed) => Status::LocalAccess,
            Self::Window(_) => Status::Window,
            Self::MtuMismatch { .. } | Self::InvalidRequest(_) | Self::Overrun => Status::Flushed,
        }
    }

    /// What a responder that fails like this tells the requester.
    pub(super) fn nak(self) -> Nak {
        match self {
            Self::Denied(_) => Nak::RemoteAccess,
            Self::ReceiveTooSmall(_) | Self::MtuMismatch { .. } | Self::InvalidRequest(_) => {
                Nak::InvalidRequest
            }
            _ => Nak::RemoteOperation,
        }
    }
}

impl From<Fault> for Failure {
    fn from(_: Fault) -> Self {
        Self::LocalBufferGone
    }
}

impl From<Invalid> for Failure {
    fn from(rule: Invalid) -> Self {
        Self::InvalidRequest(rule)
    }
}
