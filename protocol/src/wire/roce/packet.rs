//! Whole packets, from and to frames.

use std::net::IpAddr;

use etherparse::UdpHeader;

use super::opcode::code;
use super::{Bth, Header, PORT, Position, Psn};
use crate::wire::envelope::IPV4_END;
use crate::wire::ip::{Datagram, ECN_MARKED};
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

/// An unmarked packet of an RC SEND that has no immediate and closes no window.
#[derive(Clone, Copy, Debug)]
pub struct PlainSend<'a> {
    pub(crate) source: IpAddr,
    pub(crate) bth: Bth,
    pub(crate) position: Position,
    pub(crate) payload: &'a [u8],
}

impl<'a> PlainSend<'a> {
    /// A quick guess at whether an Ethernet frame has one, if it is a [usual](Datagram::parse_usual) one.
    #[inline(always)]
    pub fn may_be(frame: &[u8]) -> bool {
        const PORT_AT: usize = IPV4_END - UdpHeader::LEN + 2;
        frame.get(IPV4_END).is_some_and(|&opcode| opcode <= code::SEND_ONLY)
            && frame[PORT_AT..].starts_with(&PORT.to_be_bytes())
    }

    /// Like [`Packet::parse`], for only such a packet in one buffer.
    #[inline(always)]
    pub fn parse(datagram: &Datagram<'a>) -> Option<Self> {
        let (raw, rest) = datagram.payload.head().split_first_chunk()?;
        let (bth, pad) = Bth::parse_checked(raw).ok()?;
        let position = bth.opcode.plain_send_position()?;
        let is_sound = datagram.destination_port == PORT
            && datagram.check_length().is_ok()
            && datagram.payload.head().len() == datagram.payload.len()
            && rest.len() % 4 == 0
            && datagram.traffic_class & ECN_MARKED != ECN_MARKED;
        let payload = &rest[..rest.len().checked_sub(pad + ICRC_LEN)?];
        is_sound.then_some(Self { source: datagram.source, bth, position, payload })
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
