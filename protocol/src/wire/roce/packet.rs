//! Whole packets, from and to frames.

use super::icrc::{self, Pseudoheader};
use super::{Bth, Header, PORT};
use crate::wire::ip::{Datagram, Envelope, Marking};
use crate::wire::{Chunks, ChunksMut, Malformed};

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
    header: [u8; Header::MAX_LEN],
    header_len: usize,
    payload_len: usize,
}

impl<'a> Outgoing<'a> {
    /// Lays out a packet with `payload_len` bytes of payload.
    #[inline]
    pub fn new(envelope: &'a Envelope, header: &Header, payload_len: usize) -> Self {
        let (header, header_len) = header.emit(payload_len.next_multiple_of(4) - payload_len);
        Self { envelope, header, header_len, payload_len }
    }

    /// The length of the Ethernet frame.
    #[inline]
    pub fn frame_len(&self) -> usize {
        self.envelope.header_len()
            + self.header_len
            + self.payload_len.next_multiple_of(4)
            + icrc::LEN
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
        let (start, end) = (self.envelope.header_len(), self.frame_len());
        assert!(frame.as_chunks().len() >= end, "the frame is too short");
        let (ip, udp) = self.envelope.emit(frame.head(), marking, PORT, end - start);
        let pseudoheader = Pseudoheader::new(ip, udp, &self.header);
        let payload = start + self.header_len;
        frame.head()[start..payload].copy_from_slice(&self.header[..self.header_len]);
        let (pad, trailer) = (payload + self.payload_len, end - icrc::LEN);
        frame.fill(payload..pad, read_payload)?;
        if pad < trailer {
            frame.write(pad, &[0; 3][..trailer - pad]);
        }
        let icrc = pseudoheader.seal(frame.as_chunks().slice(start + Bth::LEN..trailer));
        frame.write(trailer, &icrc);
        Ok(())
    }
}
