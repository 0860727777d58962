//! Unified Bus packets: `RTPH or UTPH | [UPIH, EIDH] | BTAH or ATAH | extensions | payload | pad |
//! ICRC` in UDP. Sections are those of the UB Base Specification 2.0.

mod opcode;
mod packet;
pub mod setup;
mod transaction;
mod transport;

pub use opcode::Opcode;
pub use packet::{Outgoing, Packet, has_valid_icrc, trimmed};
pub use transaction::{
    Answer, Immediate, Initiator, Notify, Order, Range, Request, Target, Transaction, Verdict,
};
pub use transport::{Ack, Bitmap, Eid, Header, Rtph, Tpn};

/// The UDP destination port, in both directions.
pub const PORT: u16 = super::UB_PORT;

/// The most that a packet adds to its payload: IPv6, UDP, UTPH, the EIDs, the headers of a Send
/// with an immediate and a token, and the ICRC.
pub const OVERHEAD: u32 = 40 + 8 + 16 + 36 + 36 + 4;
