//! What a device reports back.

use std::fmt;

use super::Eid;

/// Names a jetty or a jetty group, here and on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JettyId(pub u32);

/// Names a completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct JfcId(pub(super) u64);

/// Names a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct JfrId(pub(super) u64);

/// The outcome of one request or receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// The ID that it was posted with.
    pub id: u64,
    /// The jetty that served it. For a message to a group, the member that was chosen.
    pub jetty: JettyId,
    /// What kind of work it was.
    pub kind: CompletionKind,
    /// Whether it worked.
    pub status: Status,
    /// The message's length.
    pub len: u32,
    /// The immediate that came with a received message.
    pub immediate: Option<u64>,
    /// The endpoint and the jetty that a received message says it is from.
    pub source: Option<(Eid, JettyId)>,
}

/// The kind of work that completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum CompletionKind {
    #[default]
    Send,
    Write,
    Read,
    Atomic,
    /// A receive that a Send filled.
    Receive,
    /// A receive that a Write with an immediate used up, without touching its buffer.
    ReceiveWrite,
}

/// Whether a request worked. Its `Display` names the cause and the fix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It did.
    #[default]
    Success,
    /// The message did not fit this receive.
    LocalLength,
    /// The local buffer was deregistered or unmapped.
    LocalAccess,
    /// The response does not match the request.
    BadResponse,
    /// The target lacks the operation, or the atomic is misaligned.
    RemoteUnsupported,
    /// The target refused the token, range, right or length.
    RemoteAbort,
    /// The peer did not answer. The request may or may not have been executed.
    AckTimeout,
    /// The peer kept having no receive posted.
    RnrRetryExceeded,
    /// It was given up because an earlier request failed. A part of it may have been executed.
    Flushed,
    /// The peer no longer knows the channel. The request may or may not have been executed.
    ChannelReset,
    /// The endpoint has gone, and another has its place. Nothing was executed.
    PeerRestarted,
    /// One end has no room for another channel. Nothing was executed.
    NoChannel,
    /// One end cannot serve the other's congestion algorithm. Nothing was executed.
    AlgorithmMismatch,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Success => "it worked",
            Self::LocalLength => "the message is longer than the receive buffer; post larger ones",
            Self::LocalAccess => "its memory was deregistered or unmapped while in use",
            Self::BadResponse => "the peer's response does not match the request",
            Self::RemoteUnsupported => {
                "the peer does not support the request; check that an atomic or a notify is aligned to its size"
            }
            Self::RemoteAbort => {
                "the peer refused the request; check the token, the range and the rights, that the \
                 segment or jetty still exists, and that the receive buffer is large enough"
            }
            Self::AckTimeout => {
                "the peer does not answer; check that it is running and, on a network, that UDP port 4792 is open \
                 both ways and that the path carries the MTU"
            }
            Self::RnrRetryExceeded => {
                "the peer has no receive posted; post more there, or allow more RNR retries here"
            }
            Self::Flushed => "an earlier request failed; its completion has the cause",
            Self::ChannelReset => {
                "the peer has restarted or given up the channel; the next request sets up another"
            }
            Self::PeerRestarted => "the peer has restarted; import its new jetties and segments",
            Self::AlgorithmMismatch => "one end cannot serve the other's congestion algorithm; check that both have it and the extension, and for caqm, the xdp link and one tag_type",
            Self::NoChannel => "one end has too many channels, or is flooded with requests for them; try again later",
        })
    }
}
