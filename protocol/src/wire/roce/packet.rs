//! Whole packets, from and to frames.

use super::{Bth, Header, PORT, icrc};
use crate::wire::ip::{Datagram, Envelope, Marking};
use crate::wire::{Chunks, ChunksMut, Malformed, envelope};

/// A received packet.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// The transport headers.
    pub header: Header,
    /// The payload, without padding.
    pub payload: Chunks<'a>,
}

impl<'a> Packet<'a> {
    /// Parses a UDP payload. This skips the ICRC: see [`has_valid_icrc`](super::has_valid_icrc).
    #[inline]
    pub fn parse(datagram: &Datagram<'a>) -> Result<Self, Malformed> {
        datagram.check_length()?;
        let bytes = datagram.payload;
        let (header, header_len, pad) = Header::parse(bytes.head())?;
        let padded = bytes.len().checked_sub(header_len + icrc::LEN);
        let padded = padded.ok_or(Malformed::Truncated)?;
        if padded % 4 != 0 || padded < pad || (padded > 0 && !header.operation.carries_payload()) {
            return Err(Malformed::Payload);
        }
        let payload = bytes.slice(header_len..header_len + padded - pad);
        Ok(Self { header, payload })
    }
}

/// A packet on its way into a frame, with everything known but its payload's bytes.
#[derive(Debug)]
pub struct Outgoing<'a> {
    envelope: &'a Envelope,
    header: &'a Header,
    /// Where the payload starts and ends in the frame.
    payload: (usize, usize),
    frame_len: usize,
    ip_id: u16,
}

impl<'a> Outgoing<'a> {
    /// Lays out a packet with `payload_len` bytes of payload.
    #[inline]
    pub fn new(envelope: &'a Envelope, header: &'a Header, payload_len: usize) -> Self {
        let start = envelope.header_len() + header.wire_len();
        let frame_len = start + payload_len.next_multiple_of(4) + icrc::LEN;
        Self { envelope, header, payload: (start, start + payload_len), frame_len, ip_id: 0 }
    }

    /// Seals it for this IPv4 ID in place of 0. The kernel numbers the segments of one send.
    #[inline]
    pub fn with_ip_id(self, ip_id: u16) -> Self {
        Self { ip_id, ..self }
    }

    /// The length of the Ethernet frame.
    #[inline]
    pub fn frame_len(&self) -> usize {
        self.frame_len
    }

    /// Writes and seals the frame. `read_payload` fills each slice with the next payload bytes.
    ///
    /// # Panics
    /// If `frame` is shorter than [`frame_len`](Self::frame_len).
    #[inline]
    pub fn emit<E>(
        &self,
        frame: &mut ChunksMut<'_>,
        marking: Marking,
        read_payload: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Self { envelope, header, payload: (payload, pad), frame_len, ip_id } = *self;
        let (bth, trailer) = (envelope.header_len(), frame_len - icrc::LEN);
        assert!(frame.as_chunks().len() >= frame_len, "the frame is too short");
        let head = frame.head();
        envelope.emit_masked(head, frame_len, marking.source_port, PORT);
        envelope.set_id(head, ip_id);
        header.emit(&mut head[bth..payload], trailer - pad);
        let variant = std::mem::replace(&mut head[bth + Bth::VARIANT_BYTE], 0xFF);
        frame.fill(payload..pad, read_payload)?;
        if pad < trailer {
            frame.write(pad, &[0; 3][..trailer - pad]);
        }
        let icrc = icrc::compute(frame.as_chunks().slice(envelope::IP..trailer).parts());
        frame.write(trailer, &icrc);
        frame.head()[bth + Bth::VARIANT_BYTE] = variant;
        envelope.unmask(frame.head(), frame_len, marking.traffic_class);
        Ok(())
    }
}
