//! RoCEv2 packets: `BTH | extension headers | payload | pad | ICRC` in UDP.

mod aeth;
mod header;
mod numbers;
mod opcode;
mod packet;
mod run;
mod train;

pub use aeth::{Aeth, Nak, RnrDelay, Syndrome};
pub use header::{Bth, Deth, Header, Operation, Reth};

pub use super::reframe::Reframer;
pub use numbers::{Mtu, Psn, Qpn};
pub use opcode::{Opcode, Position, Service};
pub use packet::{Outgoing, Packet, PlainSend, has_valid_icrc, trimmed};
pub use run::Run;
pub use train::Train;

/// The UDP destination port, in both directions.
pub const PORT: u16 = 4791;
