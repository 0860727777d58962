//! The invariant CRC (ICRC): CRC-32 over everything from the IP header on that routers leave alone.

use crc32fast::Hasher;

use super::ip::{Datagram, Envelope, Marking, Tag};
use super::{ChunksMut, envelope, roce, ub};

pub(super) const ICRC_LEN: usize = 4;
/// Both protocols' first header is at least this long.
const TRANSPORT_START: usize = 12;
/// The CRC of any bytes that end in their own.
const RESIDUE: u32 = 0x2144_DF1C;

/// What tells one protocol's ICRC from the other's.
#[derive(Clone, Copy, Debug)]
pub struct Seal {
    pub(super) port: u16,
    /// The CRC of what counts as coming before the IP header.
    initial: u32,
    /// The byte of the transport header that counts as ones.
    variant: Option<usize>,
}

impl Seal {
    /// Eight bytes of ones stand in for InfiniBand's local route header.
    pub(super) const ROCE: Self =
        Self { port: roce::PORT, initial: 0x2144_DF1C, variant: Some(roce::Bth::VARIANT_BYTE) };
    pub(super) const UB: Self = Self { port: ub::PORT, initial: 0, variant: None };

    /// The ICRC, in wire order, of a packet whose variant fields are masked.
    #[inline(always)]
    pub(super) fn compute<'a>(self, parts: impl Iterator<Item = &'a [u8]>) -> [u8; ICRC_LEN] {
        let mut crc = Hasher::new_with_initial(self.initial);
        parts.for_each(|part| crc.update(part));
        crc.finalize().to_le_bytes()
    }

    /// The seal for what follows the masked `headers`.
    #[inline]
    pub(super) fn after(self, headers: &[u8]) -> Self {
        Self { initial: u32::from_le_bytes(self.compute(std::iter::once(headers))), ..self }
    }

    /// The same for headers that differ from those by this [effect](super::crc::Effect).
    #[inline]
    pub(super) fn changed_by(self, effect: u32) -> Self {
        Self { initial: self.initial ^ effect, ..self }
    }

    /// Puts `byte` in the variant place of a transport header, and returns what was there.
    #[inline]
    pub(super) fn swap_variant(self, header: &mut [u8], byte: u8) -> u8 {
        let place = self.variant.and_then(|offset| header.get_mut(offset));
        place.map_or(byte, |place| std::mem::replace(place, byte))
    }

    /// Whether the datagram is whole and ends in the right ICRC.
    #[inline(always)]
    pub(super) fn holds(self, datagram: &Datagram<'_>) -> bool {
        let (packet, len) = (datagram.payload, datagram.payload.len());
        let Some(start) = packet.head().first_chunk::<TRANSPORT_START>() else { return false };
        if datagram.check_length().is_err() || len < TRANSPORT_START + ICRC_LEN {
            return false;
        }
        let mut crc = Hasher::new_with_initial(self.initial);
        match datagram.ip_header.len() {
            20 => crc.update(&self.masked::<{ 20 + 8 + TRANSPORT_START }>(datagram, start)),
            _ => crc.update(&self.masked::<{ 40 + 8 + TRANSPORT_START }>(datagram, start)),
        }
        packet.slice(TRANSPORT_START..len).parts().for_each(|part| crc.update(part));
        crc.finalize() == RESIDUE
    }

    /// A packet's first `LEN` bytes, which end with `start`, as its ICRC counts them.
    #[inline(always)]
    fn masked<const LEN: usize>(
        self,
        datagram: &Datagram<'_>,
        start: &[u8; TRANSPORT_START],
    ) -> [u8; LEN] {
        let mut headers = [0; LEN];
        let (outer, transport) = headers.split_at_mut(LEN - TRANSPORT_START);
        let (ip, udp) = outer.split_at_mut(outer.len() - 8);
        ip.copy_from_slice(datagram.ip_header);
        udp.copy_from_slice(datagram.udp_header);
        envelope::mask(outer);
        transport.copy_from_slice(start);
        self.swap_variant(transport, 0xFF);
        headers
    }
}

/// The headers of either protocol.
pub trait Sealed {
    const SEAL: Seal;

    fn header_len(&self) -> usize;

    /// `pad` is the number of bytes between payload and ICRC.
    fn write(&self, place: &mut [u8], pad: usize);
}

/// A packet on its way into a frame, with everything known but its payload's bytes.
#[derive(Debug)]
pub struct Outgoing<'a, H> {
    envelope: &'a Envelope,
    header: &'a H,
    /// Where the payload starts and ends in the frame.
    payload: (usize, usize),
    frame_len: usize,
    ip_id: u16,
    tag: Option<Tag>,
}

impl<'a, H: Sealed> Outgoing<'a, H> {
    /// Lays out a packet with `payload_len` bytes of payload.
    #[inline(always)]
    pub fn new(envelope: &'a Envelope, header: &'a H, payload_len: usize) -> Self {
        let start = envelope.header_len() + header.header_len();
        let frame_len = start + payload_len.next_multiple_of(4) + ICRC_LEN;
        Self {
            envelope,
            header,
            payload: (start, start + payload_len),
            frame_len,
            ip_id: 0,
            tag: None,
        }
    }

    /// Seals it for this IPv4 ID in place of 0. The kernel numbers the segments of one send.
    #[inline]
    pub fn with_ip_id(self, ip_id: u16) -> Self {
        Self { ip_id, ..self }
    }

    /// Puts a tag before its IP header.
    #[inline]
    pub fn with_tag(self, tag: Option<Tag>) -> Self {
        Self { tag, ..self }
    }

    /// The length of the Ethernet frame.
    #[inline]
    pub fn frame_len(&self) -> usize {
        self.frame_len + self.tag.map_or(0, |_| Tag::LEN)
    }

    /// Writes and seals the frame. `read_payload` fills each slice with the next payload bytes.
    ///
    /// # Panics
    /// If `frame` is shorter than [`frame_len`](Self::frame_len).
    #[inline(always)]
    pub fn emit<E>(
        &self,
        frame: &mut ChunksMut<'_>,
        marking: Marking,
        read_payload: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let skipped = self.frame_len() - self.frame_len;
        self.emit_untagged(&mut frame.skip(skipped), marking, read_payload)?;
        if let Some(tag) = self.tag {
            frame.head().copy_within(Tag::LEN..Tag::LEN + Tag::OFFSET, 0);
            frame.write(Tag::OFFSET, &tag.to_bytes());
        }
        Ok(())
    }

    #[inline(always)]
    fn emit_untagged<E>(
        &self,
        frame: &mut ChunksMut<'_>,
        marking: Marking,
        read_payload: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Self { envelope, header, payload: (payload, pad), frame_len, ip_id, .. } = *self;
        let (transport, trailer) = (envelope.header_len(), frame_len - ICRC_LEN);
        assert!(frame.as_chunks().len() >= frame_len, "the frame is too short");
        let head = frame.head();
        envelope.emit_masked(head, frame_len, marking.source_port, H::SEAL.port);
        envelope.set_id(head, ip_id);
        header.write(&mut head[transport..payload], trailer - pad);
        let variant = H::SEAL.swap_variant(&mut head[transport..], 0xFF);
        frame.fill(payload..pad, read_payload)?;
        if pad < trailer {
            frame.write(pad, &[0; 3][..trailer - pad]);
        }
        let icrc = H::SEAL.compute(frame.as_chunks().slice(envelope::IP..trailer).parts());
        frame.write(trailer, &icrc);
        H::SEAL.swap_variant(&mut frame.head()[transport..], variant);
        envelope.unmask(frame.head(), frame_len, marking.traffic_class);
        Ok(())
    }
}
