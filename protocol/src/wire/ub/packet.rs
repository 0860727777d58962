//! Whole packets, from and to frames.

use super::{Header, Opcode, Request, Rtph, Transaction};
use crate::wire::fields::Reader;
use crate::wire::ip::Datagram;
use crate::wire::roce::Psn;
use crate::wire::seal::{self, ICRC_LEN, Seal, Sealed};
use crate::wire::{Chunks, Malformed};

/// A received packet.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The transport and transaction headers.
    pub header: Header,
    /// The payload, without padding.
    pub payload: Chunks<'a>,
}

/// A dummy, for [`Packet::read`] to overwrite.
impl Default for Packet<'_> {
    #[inline]
    fn default() -> Self {
        Self { header: Header::dummy(), payload: Chunks::default() }
    }
}

impl<'a> Packet<'a> {
    /// Parses a UDP payload. This skips the ICRC: see [`has_valid_icrc`].
    pub fn parse(datagram: &Datagram<'a>) -> Result<Self, Malformed> {
        let mut packet = Self::default();
        packet.read(datagram).map(|()| packet)
    }

    /// Does that in place, since moving headers that have only just been written stalls the CPU.
    #[inline(always)]
    pub fn read(&mut self, datagram: &Datagram<'a>) -> Result<(), Malformed> {
        datagram.check_length()?;
        let (bytes, mut reader) = (&datagram.payload, Reader(datagram.payload.head()));
        let pad = self.header.read(&mut reader)?;
        let header_len = bytes.head().len() - reader.0.len();
        let padded = bytes.len().checked_sub(header_len + ICRC_LEN).ok_or(Malformed::Truncated)?;
        let is_bare = matches!(
            self.header,
            Header::Reliable { transaction: None, .. } | Header::Notification { .. }
        );
        if padded % 4 != 0 || padded < pad || (padded > 0 && is_bare) {
            return Err(Malformed::Payload);
        }
        self.payload = bytes.slice(header_len..header_len + padded - pad);
        Ok(())
    }
}

/// Whether the datagram is whole and ends in the right ICRC, whatever its opcode.
#[inline(always)]
pub fn has_valid_icrc(datagram: &Datagram<'_>) -> bool {
    Seal::UB.holds(datagram)
}

/// The RTPH of a [trimmed](Datagram::is_trimmed) data packet.
pub fn trimmed(datagram: &Datagram<'_>) -> Option<Rtph> {
    Rtph::of_data(&mut Reader(datagram.payload.head())).filter(|_| datagram.is_trimmed())
}

/// A packet on its way into a frame.
pub type Outgoing<'a> = seal::Outgoing<'a, Header>;

impl Sealed for Header {
    const SEAL: Seal = Seal::UB;

    #[inline(always)]
    fn header_len(&self) -> usize {
        self.wire_len()
    }

    #[inline(always)]
    fn write(&self, mut place: &mut [u8], pad: usize) {
        self.emit(&mut place, pad);
    }

    /// Only a Write has runs.
    #[inline(always)]
    fn leads_run(&self) -> bool {
        matches!(
            self,
            Self::Reliable { is_last: false, transaction: Some(Transaction::Request(request)), .. }
                if request.opcode == Opcode::WRITE
        )
    }

    #[inline(always)]
    fn advance(&mut self, payload_len: usize) {
        let Self::Reliable { rtph, wants_ack, transaction, .. } = self else { return };
        (rtph.psn, *wants_ack) = (Psn::new(rtph.psn.get() + 1), false);
        if let Some(Transaction::Request(Request { memory: Some(range), .. })) = transaction {
            range.address = range.address.wrapping_add(payload_len as u64);
        }
    }
}
