//! Bytes and their meaning: headers, and the invariant CRC (ICRC) that seals them.

mod chunks;
pub mod cm;
mod envelope;
pub mod extension;
mod fields;
pub mod ip;
mod reframe;
pub mod roce;
mod seal;
pub mod sounding;
pub mod ub;

pub use anyrdma_crc::crc32;
pub use chunks::{Chunks, ChunksMut, MAX_CHUNKS};
pub use reframe::Reframer;
pub use seal::{Outgoing, Sealed, check_icrc_while, restamp};

/// The UDP destination port of Unified Bus.
pub const UB_PORT: u16 = 4792;

/// Why some bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// The bytes end before the headers or the length that they announce.
    #[error("shorter than its headers announce")]
    Truncated,
    /// Some other protocol, an IP fragment, or IP with options.
    #[error("not a plain, whole UDP datagram")]
    NotUdp,
    /// The IP and UDP lengths contradict each other.
    #[error("the IP and UDP lengths disagree")]
    Length,
    /// A transport version other than 0.
    #[error("unknown transport version")]
    Version,
    /// An opcode that is reserved, or belongs to a service that we lack.
    #[error("unknown opcode")]
    Opcode,
    /// Payload where the opcode allows none, or padding that misses a multiple of four.
    #[error("payload or padding does not fit the opcode")]
    Payload,
}
