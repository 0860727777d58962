//! Whole packets, from and to frames.

use super::{Bth, Header, Psn};
use crate::wire::ip::Datagram;
use crate::wire::seal::{self, ICRC_LEN, Seal, Sealed};
use crate::wire::{Chunks, Malformed};

/// A received packet.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The transport headers.
    pub header: Header,
    /// The payload, without padding.
    pub payload: Chunks<'a>,
}

impl<'a> Packet<'a> {
    /// Parses a UDP payload. This skips the ICRC: see [`has_valid_icrc`].
    #[inline(always)]
    pub fn parse(datagram: &Datagram<'a>) -> Result<Self, Malformed> {
        datagram.check_length()?;
        let bytes = &datagram.payload;
        let (header, header_len, pad) = Header::parse(bytes.head())?;
        let padded = bytes.len().checked_sub(header_len + ICRC_LEN);
        let padded = padded.ok_or(Malformed::Truncated)?;
        if padded % 4 != 0 || padded < pad || (padded > 0 && !header.operation.carries_payload()) {
            return Err(Malformed::Payload);
        }
        let payload = bytes.slice(header_len..header_len + padded - pad);
        Ok(Self { header, payload })
    }
}

/// Whether the datagram is whole and ends in the right ICRC, whatever its opcode.
#[inline(always)]
pub fn has_valid_icrc(datagram: &Datagram<'_>) -> bool {
    Seal::ROCE.holds(datagram)
}

/// The base header of a [trimmed](Datagram::is_trimmed) packet.
pub fn trimmed(datagram: &Datagram<'_>) -> Option<Bth> {
    datagram.payload.head().first_chunk().filter(|_| datagram.is_trimmed()).map(Bth::parse)
}

/// A packet on its way into a frame.
pub type Outgoing<'a> = seal::Outgoing<'a, Header>;

impl Sealed for Header {
    const SEAL: Seal = Seal::ROCE;

    #[inline(always)]
    fn header_len(&self) -> usize {
        self.wire_len()
    }

    #[inline(always)]
    fn write(&self, place: &mut [u8], pad: usize) {
        self.emit(place, pad);
    }

    #[inline(always)]
    fn leads_run(&self) -> bool {
        self.bth.opcode.is_rc_middle()
    }

    #[inline(always)]
    fn advance(&mut self, _: usize) {
        (self.bth.psn, self.bth.ack_request) = (Psn::new(self.bth.psn.get() + 1), false);
    }
}
