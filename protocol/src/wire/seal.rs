//! The invariant CRC (ICRC): CRC-32 over everything from the IP header on that routers leave alone.

use std::ops::Range;

use anyrdma_crc::{Effect, crc32};
use etherparse::{EtherType, Ipv4Header, Ipv6Header, UdpHeader};

use super::envelope::{IP, IPV4_VARIANT, IPV6_VARIANT};
use super::ip::{Datagram, Envelope, Marking, Tag};
use super::{ChunksMut, roce, ub};

pub(super) const ICRC_LEN: usize = 4;
/// Both protocols' first header is at least this long.
const TRANSPORT_START: usize = 12;
/// The CRC of any bytes that end in their own.
pub(super) const RESIDUE: u32 = 0x2144_DF1C;

static IPV4_EFFECTS: [Effect; 6] = effects_of(IPV4_VARIANT);
static IPV6_EFFECTS: [Effect; 7] = effects_of(IPV6_VARIANT);
/// For the BTH's variant byte, behind each version of IP.
static BTH_EFFECTS: [Effect; 2] = [
    Effect::after(Ipv4Header::MIN_LEN + UdpHeader::LEN + roce::Bth::VARIANT_BYTE),
    Effect::after(Ipv6Header::LEN + UdpHeader::LEN + roce::Bth::VARIANT_BYTE),
];

/// What tells one protocol's ICRC from the other's.
#[derive(Clone, Copy, Debug)]
pub struct Seal {
    pub(super) port: u16,
    /// The CRC of what counts as coming before the IP header.
    pub(super) initial: u32,
    /// The byte of the transport header that counts as ones.
    variant: Option<usize>,
}

impl Seal {
    /// Eight bytes of ones stand in for InfiniBand's local route header.
    pub(super) const ROCE: Self =
        Self { port: roce::PORT, initial: 0x2144_DF1C, variant: Some(roce::Bth::VARIANT_BYTE) };
    pub(super) const UB: Self = Self { port: ub::PORT, initial: 0, variant: None };

    /// The seal for what follows the masked `headers`.
    #[inline]
    pub(super) fn after(self, headers: &[u8]) -> Self {
        Self { initial: crc32(self.initial, headers), ..self }
    }

    /// The same for headers that differ from those by this [`Effect`].
    #[inline]
    pub(super) fn changed_by(self, effect: u32) -> Self {
        Self { initial: self.initial ^ effect, ..self }
    }

    /// Puts `byte` in the variant place of a transport header, and returns what was there.
    #[inline(always)]
    pub(super) fn swap_variant(self, header: &mut [u8], byte: u8) -> u8 {
        let place = self.variant.and_then(|offset| header.get_mut(offset));
        place.map_or(byte, |place| std::mem::replace(place, byte))
    }

    /// Whether the datagram is whole and ends in the right ICRC.
    #[inline(always)]
    pub(super) fn holds(self, datagram: &Datagram<'_>) -> bool {
        let Datagram { ip_header, payload, start, .. } = datagram;
        if datagram.check_length().is_err()
            || payload.head().len() < TRANSPORT_START
            || payload.len() < TRANSPORT_START + ICRC_LEN
        {
            return false;
        }
        let crc = crc32(self.for_unmasked(start, ip_header.len()), start);
        let is_whole = payload.head().len() == payload.len();
        RESIDUE == if is_whole { crc } else { payload.later_parts().fold(crc, crc32) }
    }

    /// The initial value that gives an IP packet, just as it is, the CRC of its masked self. A masked
    /// copy of its headers would cost a stall and a CRC of its own.
    #[inline(always)]
    pub(super) fn for_unmasked(self, packet: &[u8], ip_len: usize) -> u32 {
        let (outer, transport) = match ip_len {
            Ipv4Header::MIN_LEN => (masking(packet, &IPV4_VARIANT, &IPV4_EFFECTS), &BTH_EFFECTS[0]),
            _ => (masking(packet, &IPV6_VARIANT, &IPV6_EFFECTS), &BTH_EFFECTS[1]),
        };
        match self.variant {
            Some(offset) => {
                self.initial ^ outer ^ transport.at(!packet[ip_len + UdpHeader::LEN + offset])
            }
            None => self.initial ^ outer,
        }
    }
}

/// The effect of setting the bits at these `places` of a packet.
#[inline(always)]
fn masking<const N: usize>(packet: &[u8], places: &[(usize, u8); N], effects: &[Effect; N]) -> u32 {
    let mut sum = 0;
    for (&(offset, bits), effect) in places.iter().zip(effects) {
        sum ^= effect.at(!packet[offset] & bits);
    }
    sum
}

const fn effects_of<const N: usize>(places: [(usize, u8); N]) -> [Effect; N] {
    let (mut effects, mut nth) = ([const { Effect::after(0) }; N], 0);
    while nth < N {
        (effects[nth], nth) = (Effect::after(places[nth].0), nth + 1);
    }
    effects
}

/// Checks the ICRC of an Ethernet frame of either protocol while most of it is yet to be fetched.
/// Its headers must be there, and all before `start`. `fetch` gets the place of the rest and the
/// CRC-32 so far, and returns that continued over the rest.
///
/// It is not called, and this gives `None`, unless the frame has no tag and nothing after its datagram.
#[inline]
pub fn check_icrc_while(
    frame: &mut [u8],
    start: usize,
    fetch: impl FnOnce(&mut [u8], u32) -> u32,
) -> Option<bool> {
    let field = |offset: usize| frame.get(offset..)?.first_chunk().copied().map(u16::from_be_bytes);
    let ip_len = match EtherType(field(IP - 2)?) {
        EtherType::IPV4 => Ipv4Header::MIN_LEN,
        EtherType::IPV6 => Ipv6Header::LEN,
        _ => return None,
    };
    let (port, len) = (field(IP + ip_len + 2)?, usize::from(field(IP + ip_len + 4)?));
    if IP + ip_len + len != frame.len() || len < UdpHeader::LEN + TRANSPORT_START + ICRC_LEN {
        return None;
    }
    let seal = if port == roce::PORT { Seal::ROCE } else { Seal::UB };
    let crc = crc32(seal.for_unmasked(&frame[IP..], ip_len), frame.get(IP..start)?);
    Some(fetch(&mut frame[start..], crc) == RESIDUE)
}

/// The headers of either protocol.
pub trait Sealed {
    /// Its ICRC.
    const SEAL: Seal;

    /// The bytes that they take on the wire.
    fn header_len(&self) -> usize;

    /// `pad` is the number of bytes between payload and ICRC.
    fn write(&self, place: &mut [u8], pad: usize);

    /// Whether a *run* may follow: packets of the same size from the middle of the same message,
    /// none of which asks for an acknowledgement.
    fn leads_run(&self) -> bool;

    /// Becomes those of the next packet of such a run, each of which has `payload_len` bytes.
    fn advance(&mut self, payload_len: usize);
}

/// Puts `header` in the place of an equally long one, at the end of all that comes before the payload
/// of a frame with no tag and no padding. Returns the CRC-32 that this payload continues to the ICRC.
///
/// # Panics
/// If `headers` has no room for the outer ones.
#[inline(always)]
pub fn restamp<H: Sealed>(headers: &mut [u8], header: &H) -> u32 {
    let transport = headers.len() - header.header_len();
    header.write(&mut headers[transport..], 0);
    let packet = &headers[IP..];
    crc32(H::SEAL.for_unmasked(packet, transport - IP - UdpHeader::LEN), packet)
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
    #[inline(always)]
    pub fn with_ip_id(self, ip_id: u16) -> Self {
        Self { ip_id, ..self }
    }

    /// Puts a tag before its IP header.
    #[inline(always)]
    pub fn with_tag(self, tag: Option<Tag>) -> Self {
        Self { tag, ..self }
    }

    /// The length of the Ethernet frame.
    #[inline(always)]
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
        mut read_payload: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let ((payload, pad), trailer) = (self.payload, self.frame_len - ICRC_LEN);
        if frame.head().len() >= self.frame_len() {
            return self.emit_whole(
                frame.head(),
                marking,
                #[inline(always)]
                |frame| {
                    read_payload(&mut frame[payload..pad])?;
                    Ok(crc32(H::SEAL.initial, &frame[IP..trailer]))
                },
            );
        }
        assert!(frame.as_chunks().len() >= self.frame_len(), "the frame is too short");
        let mut untagged = frame.skip(self.tag_len());
        let variant = self.write_masked(untagged.head(), marking);
        untagged.fill(payload..pad, read_payload)?;
        untagged.write(pad, &[0; 3][..trailer - pad]);
        let icrc = untagged.as_chunks().slice(IP..trailer).parts().fold(H::SEAL.initial, crc32);
        untagged.write(trailer, &icrc.to_le_bytes());
        self.unmask_and_tag(frame.head(), marking, variant);
        Ok(())
    }

    /// Does the same in one buffer, where `carry` fills the whole payload, and continues the CRC-32
    /// that it gets over that.
    ///
    /// # Panics
    /// If `frame` is shorter than [`frame_len`](Self::frame_len).
    #[inline(always)]
    pub fn emit_with_crc<E>(
        &self,
        frame: &mut [u8],
        marking: Marking,
        carry: impl FnOnce(&mut [u8], u32) -> Result<u32, E>,
    ) -> Result<(), E> {
        let ((payload, pad), trailer) = (self.payload, self.frame_len - ICRC_LEN);
        self.emit_whole(frame, marking, |frame| {
            let crc = crc32(H::SEAL.initial, &frame[IP..payload]);
            let crc = carry(&mut frame[payload..pad], crc)?;
            Ok(if pad == trailer { crc } else { crc32(crc, &frame[pad..trailer]) })
        })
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
        self.emit_whole(
            frame,
            marking,
            #[inline(always)]
            |frame| {
                read_payload(0, &mut frame[payload..start])?;
                read_payload(end - payload, &mut frame[end..pad])?;
                let crc = carry(start - payload, crc32(H::SEAL.initial, &frame[IP..start]))?;
                Ok(if end == trailer { crc } else { crc32(crc, &frame[end..trailer]) })
            },
        )
    }

    #[inline(always)]
    fn tag_len(&self) -> usize {
        self.tag.map_or(0, |_| Tag::LEN)
    }

    /// For a frame in one buffer. `seal` gets that without its tag, with masked headers and padding,
    /// and gives the ICRC.
    #[inline(always)]
    fn emit_whole<E>(
        &self,
        frame: &mut [u8],
        marking: Marking,
        seal: impl FnOnce(&mut [u8]) -> Result<u32, E>,
    ) -> Result<(), E> {
        let ((_, pad), trailer) = (self.payload, self.frame_len - ICRC_LEN);
        let untagged = &mut frame[self.tag_len()..][..self.frame_len];
        let variant = self.write_masked(untagged, marking);
        // The ICRC then replaces what is not padding.
        untagged[pad..][..ICRC_LEN].fill(0);
        let icrc = seal(untagged)?;
        untagged[trailer..].copy_from_slice(&icrc.to_le_bytes());
        self.unmask_and_tag(frame, marking, variant);
        Ok(())
    }

    /// Writes the headers as the ICRC wants them, and returns the true value of the variant byte.
    #[inline(always)]
    fn write_masked(&self, untagged: &mut [u8], marking: Marking) -> u8 {
        let Self { envelope, header, payload: (payload, pad), frame_len, ip_id, .. } = *self;
        let transport = envelope.header_len();
        envelope.emit_masked(untagged, frame_len, marking.source_port, H::SEAL.port);
        envelope.set_id(untagged, ip_id);
        header.write(&mut untagged[transport..payload], frame_len - ICRC_LEN - pad);
        H::SEAL.swap_variant(&mut untagged[transport..], 0xFF)
    }

    #[inline(always)]
    fn unmask_and_tag(&self, frame: &mut [u8], marking: Marking, variant: u8) {
        let untagged = &mut frame[self.tag_len()..];
        H::SEAL.swap_variant(&mut untagged[self.envelope.header_len()..], variant);
        self.envelope.unmask(untagged, self.frame_len, marking.traffic_class);
        if let Some(tag) = self.tag {
            frame.copy_within(Tag::LEN..Tag::LEN + Tag::OFFSET, 0);
            frame[Tag::OFFSET..][..Tag::LEN].copy_from_slice(&tag.to_bytes());
        }
    }
}
