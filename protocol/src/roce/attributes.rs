//! How a queue pair is created, and taken through its states.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::{CqId, Failure, RouteId, SrqId};
use crate::delivery::Spread;
use crate::memory::{Access, DomainId};
use crate::wire::roce::{Mtu, Psn, Qpn, RnrDelay, Service};
use crate::{congestion, multipath};

/// What one device allows. Asking for more gives [`Error::Limit`](super::Error::Limit).
pub mod limits {
    /// Queue pairs.
    pub const QUEUE_PAIRS: u32 = 1 << 16;
    /// Completion queues, and also shared receive queues.
    pub const QUEUES: u32 = 1 << 17;
    /// Requests in one send or receive queue.
    pub const QUEUE_DEPTH: u32 = 1 << 16;
    /// Entries in one completion queue.
    pub const COMPLETIONS: u32 = 1 << 22;
    /// Segments in one request.
    pub const SEGMENTS: u32 = 32;
    /// Bytes in one inline request.
    pub const INLINE: u32 = 1024;
    /// Bytes in one message.
    pub const MESSAGE: u32 = 1 << 31;
    /// READs and atomics outstanding on one queue pair, in each direction.
    pub const READS: u32 = 128;
    /// Early packets that all connections together keep. Those that need any get equal shares.
    pub const EARLY_PACKETS: u32 = 8192;
    /// Events that wait to be polled. Later ones are dropped and counted.
    pub const EVENTS: u32 = 1 << 17;
}

/// The size of a work queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Requests that may be posted and not yet finished.
    pub depth: u32,
    /// Segments per request.
    pub segments: u32,
}

/// Where a queue pair finds its receive buffers.
#[derive(Clone, Copy, Debug)]
pub enum Receives {
    /// In a queue of its own.
    Own(Capacity),
    /// In a shared receive queue.
    Shared(SrqId),
}

/// What is fixed when a queue pair is created.
#[derive(Clone, Debug)]
pub struct QpSpec {
    /// RC, UC or UD.
    pub service: Service,
    /// Whose regions it reaches.
    pub domain: DomainId,
    /// Where sends complete.
    pub send_cq: CqId,
    /// Where receives complete.
    pub receive_cq: CqId,
    /// The send queue's size.
    pub sends: Capacity,
    /// Bytes per inline request.
    pub max_inline: u32,
    /// The receive queue.
    pub receives: Receives,
    /// Congestion control. Only RC has the acknowledgements to run it.
    pub congestion: Arc<dyn congestion::Algorithm>,
    /// Path choice.
    pub paths: Arc<dyn multipath::Policy>,
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Empty and deaf.
    Reset,
    /// Receives may be posted.
    Init,
    /// Requests from the peer are executed.
    ReadyToReceive,
    /// Requests are sent too.
    ReadyToSend,
    /// Requests that have started will finish; the others wait.
    SendDrain,
    /// A UC or UD send has failed. Sends are flushed, but receives go on.
    SendError,
    /// All work is flushed. Only a reset leads out.
    Error,
}

/// A change of state, with what the new state needs to know.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Transition {
    /// From any state. Posted work vanishes without completions.
    Reset,
    /// From `Reset` or `Init`.
    Init {
        /// What the peer may ask for, on top of each region's own rights.
        access: Access,
        /// What a datagram must carry to be accepted.
        q_key: u32,
    },
    /// From `Init`.
    ReadyToReceive(ReceiveSettings),
    /// From `ReadyToReceive`.
    ReadyToSend(SendSettings),
    /// From `ReadyToSend` to `SendDrain`.
    Drain,
    /// From `SendDrain` or `SendError` back to `ReadyToSend`.
    Resume,
    /// From any state.
    Error,
    /// No change of state, once past `Init`.
    Adjust(Adjustment),
}

/// Changes to a queue pair that is connected. What is `None` stays.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Adjustment {
    /// What the peer may ask for.
    pub access: Option<Access>,
    /// What a datagram must carry to be accepted.
    pub q_key: Option<u32>,
    /// How long the peer waits when no receive is posted.
    pub rnr_delay: Option<RnrDelay>,
    /// READs and atomics that the peer may have outstanding. It can only rise.
    pub max_reads: Option<u8>,
    /// All of these but the PSN. The send queue must be drained.
    pub send: Option<SendSettings>,
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// How to reach it.
    pub route: RouteId,
    /// Packets from any other address are dropped.
    pub ip: IpAddr,
    /// Its queue pair.
    pub qpn: Qpn,
}

/// What the receiving side needs to know.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ReceiveSettings {
    /// Required for RC and UC, and unused for UD.
    pub peer: Option<Peer>,
    /// Must be the same at both ends.
    pub mtu: Mtu,
    /// The PSN of the peer's first request.
    pub psn: Psn,
    /// READs and atomics that the peer may have outstanding.
    pub max_reads: u8,
    /// How long the peer waits when no receive is posted.
    pub rnr_delay: RnrDelay,
    /// DSCP in the upper six bits. The congestion algorithm decides the ECN bits.
    pub traffic_class: u8,
    /// The most packets in flight, where the route allows another number than the device's.
    pub max_window: Option<u32>,
    /// How finely the route's link spreads packets.
    pub spread: Spread,
    /// Whether a short packet takes only its own size in the route's buffer. Five of them then count
    /// as one in the window of requests.
    pub packs_short: bool,
}

impl ReceiveSettings {
    /// Settings that allow 16 READs, and an RNR wait of 640 us.
    pub fn new(peer: Option<Peer>, mtu: Mtu, psn: Psn) -> Self {
        Self {
            peer,
            mtu,
            psn,
            max_reads: 16,
            rnr_delay: RnrDelay::from_code(12),
            traffic_class: 0,
            max_window: None,
            spread: Spread::default(),
            packs_short: false,
        }
    }
}

/// What the sending side needs to know. UC and UD use only the PSN.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SendSettings {
    /// The PSN of our first request.
    pub psn: Psn,
    /// How long to wait for an acknowledgement, or for ever. Retries wait up to four times as long.
    pub timeout: Option<Duration>,
    /// Resends without progress before the peer is given up.
    pub retries: u8,
    /// Resends to a peer that has no receive posted, or any number.
    pub rnr_retries: Option<u8>,
    /// READs and atomics to keep outstanding. It must not exceed what the peer allows.
    pub max_reads: u8,
}

impl SendSettings {
    /// Settings that give up on a silent peer after 1.8 s, and never on one that is not ready.
    pub fn new(psn: Psn) -> Self {
        Self {
            psn,
            timeout: Some(Duration::from_nanos(4096 << 14)),
            retries: 7,
            rnr_retries: None,
            max_reads: 16,
        }
    }
}

/// A snapshot of a queue pair.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its state.
    pub state: State,
    /// What put it in an error state, unless that was asked for.
    pub failure: Option<Failure>,
    /// The other end, once connected.
    pub peer: Option<Peer>,
    /// The path MTU, once it is ready to receive.
    pub mtu: Option<Mtu>,
    /// The congestion window in packets, once an RC queue pair is ready to send.
    pub window: Option<u32>,
    /// The PSN that the next posted request will get, once it is ready to send.
    pub send_psn: Option<Psn>,
    /// The PSN that an RC or UC queue pair expects next, once it is ready to receive.
    pub receive_psn: Option<Psn>,
    /// Whether it is in `SendDrain`, with a request still in progress.
    pub is_draining: bool,
    /// How many more requests its send queue takes.
    pub send_room: u32,
    /// Whether the peer has agreed to the extension between anyrdma ends.
    pub is_extended: bool,
}
