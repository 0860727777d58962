//! The invariant CRC (ICRC): CRC-32 over everything from the IP header on that routers leave alone.

use std::ops::Range;

use crc32fast::Hasher;

use super::ip::{Datagram, Envelope, Marking, Tag};
use super::{Chunks, ChunksMut, envelope, roce, ub};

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
        self.before_last(datagram, 0) == Some(RESIDUE)
    }

    /// The CRC of a whole datagram, ICRC included, without its last `unread` bytes.
    #[inline(always)]
    fn before_last(self, datagram: &Datagram<'_>, unread: usize) -> Option<u32> {
        let (packet, len) = (datagram.payload, datagram.payload.len());
        let start = packet.head().first_chunk::<TRANSPORT_START>()?;
        if datagram.check_length().is_err() || len < TRANSPORT_START + ICRC_LEN.max(unread) {
            return None;
        }
        let mut crc = Hasher::new_with_initial(self.initial);
        match datagram.ip_header.len() {
            20 => crc.update(&self.masked::<{ 20 + 8 + TRANSPORT_START }>(datagram, start)),
            _ => crc.update(&self.masked::<{ 40 + 8 + TRANSPORT_START }>(datagram, start)),
        }
        packet.slice(TRANSPORT_START..len - unread).parts().for_each(|part| crc.update(part));
        Some(crc.finalize())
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

/// Checks the ICRC of an Ethernet frame of either protocol, whose last `unread` bytes are yet to be
/// fetched. `fetch` gets their place and the CRC-32 so far, and returns that continued over them.
///
/// It is not called, and this gives `None`, unless those bytes end a whole datagram, and all that
/// its ICRC masks comes before them.
#[inline]
pub fn check_icrc_while(
    frame: &mut [u8],
    unread: usize,
    fetch: impl FnOnce(&mut [u8], u32) -> u32,
) -> Option<bool> {
    let datagram = &Datagram::parse_ethernet(Chunks::from(&*frame)).ok()?;
    let seal = if datagram.destination_port == roce::PORT { Seal::ROCE } else { Seal::UB };
    let is_at_end = datagram.payload.head().as_ptr_range().end == frame.as_ptr_range().end;
    let crc = seal.before_last(datagram, unread).filter(|_| is_at_end)?;
    let read = frame.len() - unread;
    Some(fetch(&mut frame[read..], crc) == RESIDUE)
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
        self.frame_len + self.tag_len()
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
        let ((payload, pad), trailer) = (self.payload, self.frame_len - ICRC_LEN);
        self.emit_tagged(
            frame,
            marking,
            #[inline(always)]
            |frame| {
                frame.fill(payload..pad, read_payload)?;
                Ok(H::SEAL.compute(frame.as_chunks().slice(envelope::IP..trailer).parts()))
            },
        )
    }

    /// Does the same but for a `hole` in the frame, which its caller takes straight to where the frame
    /// is going. `read_payload` fills a slice from an offset in the payload. `carry` gets the hole's
    /// offset there and the CRC-32 so far, and returns that continued over the hole.
    ///
    /// # Panics
    /// If `frame` is shorter than [`frame_len`](Self::frame_len), or `hole` not within the payload.
    #[inline(always)]
    pub fn emit_around<E>(
        &self,
        (frame, hole): (&mut [u8], Range<usize>),
        marking: Marking,
        mut read_payload: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
        carry: impl FnOnce(usize, u32) -> Result<u32, E>,
    ) -> Result<(), E> {
        let ((payload, pad), trailer) = (self.payload, self.frame_len - ICRC_LEN);
        let (start, end) = (hole.start - self.tag_len(), hole.end - self.tag_len());
        self.emit_tagged(
            &mut frame.into(),
            marking,
            #[inline(always)]
            |frame| {
                let frame = frame.head();
                read_payload(0, &mut frame[payload..start])?;
                read_payload(end - payload, &mut frame[end..pad])?;
                let initial =
                    carry(start - payload, H::SEAL.after(&frame[envelope::IP..start]).initial)?;
                Ok(Seal { initial, ..H::SEAL }.compute(std::iter::once(&frame[end..trailer])))
            },
        )
    }

    #[inline(always)]
    fn tag_len(&self) -> usize {
        self.tag.map_or(0, |_| Tag::LEN)
    }

    /// `seal` gets the frame without its tag, with masked headers and padding, and gives the ICRC.
    #[inline(always)]
    fn emit_tagged<E>(
        &self,
        frame: &mut ChunksMut<'_>,
        marking: Marking,
        seal: impl FnOnce(&mut ChunksMut<'_>) -> Result<[u8; ICRC_LEN], E>,
    ) -> Result<(), E> {
        self.emit_untagged(&mut frame.skip(self.tag_len()), marking, seal)?;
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
        seal: impl FnOnce(&mut ChunksMut<'_>) -> Result<[u8; ICRC_LEN], E>,
    ) -> Result<(), E> {
        let Self { envelope, header, payload: (payload, pad), frame_len, ip_id, .. } = *self;
        let (transport, trailer) = (envelope.header_len(), frame_len - ICRC_LEN);
        assert!(frame.as_chunks().len() >= frame_len, "the frame is too short");
        let head = frame.head();
        envelope.emit_masked(head, frame_len, marking.source_port, H::SEAL.port);
        envelope.set_id(head, ip_id);
        header.write(&mut head[transport..payload], trailer - pad);
        let variant = H::SEAL.swap_variant(&mut head[transport..], 0xFF);
        if pad < trailer {
            frame.write(pad, &[0; 3][..trailer - pad]);
        }
        let icrc = seal(frame)?;
        frame.write(trailer, &icrc);
        H::SEAL.swap_variant(&mut frame.head()[transport..], variant);
        envelope.unmask(frame.head(), frame_len, marking.traffic_class);
        Ok(())
    }
}
