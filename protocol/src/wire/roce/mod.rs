//! RoCEv2 packets: `BTH | extension headers | payload | pad | ICRC` in UDP.

mod aeth;
mod header;
mod icrc;
mod numbers;
mod opcode;
mod packet;
mod reframe;

pub use aeth::{Aeth, Nak, RnrDelay, Syndrome};
pub use header::{Bth, Deth, Header, Operation, Reth};
pub use icrc::has_valid_icrc;
pub use numbers::{Mtu, Psn, Qpn};
pub use opcode::{Opcode, Position, Service};
pub use packet::{Outgoing, Packet};
pub use reframe::Reframer;

/// The UDP destination port, in both directions.
pub const PORT: u16 = 4791;
