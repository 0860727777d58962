//! Reading the Ethernet, IP and UDP headers around a transport packet.

use std::net::IpAddr;

use etherparse::{
    EtherType, Ethernet2Header, Ethernet2HeaderSlice, IpNumber, Ipv4Header, Ipv4HeaderSlice,
    Ipv6HeaderSlice, SingleVlanHeader, SingleVlanHeaderSlice, UdpHeader, UdpHeaderSlice,
};

pub use super::envelope::{Envelope, Marking};
use super::envelope::{IP, IPV4_END};
use super::{Chunks, Malformed};

/// The ECN bits of a packet whose sender understands congestion marks.
pub const ECN_CAPABLE: u8 = 0b10;
/// The ECN bits of a packet that a switch has marked.
pub const ECN_MARKED: u8 = 0b11;
/// The DSCP that a switch gives a packet when it cuts its payload off.
pub const DSCP_TRIMMED: u8 = 62;

/// Unified Bus's OPtag, between the MAC addresses and the EtherType of IP. The ICRC does not cover it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    /// Its own EtherType, which no standard fixes.
    pub ether_type: u16,
    /// The congestion field, which switches may rewrite.
    pub cci: u16,
}

impl Tag {
    /// The size on the wire.
    pub const LEN: usize = 8;
    /// The first of IEEE's EtherTypes for local experiments.
    pub const USUAL_TYPE: u16 = 0x88B5;
    /// Where it starts.
    pub(super) const OFFSET: usize = 12;
    /// The four bits after the CCI, which say that Unified Bus follows.
    const CONTROL: u8 = 0b0101;

    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        let ([a, b], [c, d]) = (self.ether_type.to_be_bytes(), self.cci.to_be_bytes());
        [a, b, c, d, Self::CONTROL << 4, 0, 0, 0]
    }
}

/// A UDP datagram and the IP header before it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Datagram<'a> {
    /// The sender's address.
    pub source: IpAddr,
    /// The recipient's address.
    pub destination: IpAddr,
    /// Path entropy: never validated, and never answered to.
    pub source_port: u16,
    /// Selects the transport.
    pub destination_port: u16,
    /// DSCP in the upper six bits, ECN in the lower two.
    pub traffic_class: u8,
    /// The IP header: 20 or 40 bytes.
    pub ip_header: &'a [u8],
    /// The UDP header.
    pub udp_header: &'a [u8],
    /// What follows the UDP header, without any Ethernet padding or trailer.
    pub payload: Chunks<'a>,
    /// The tag that came before the IP header.
    pub tag: Option<Tag>,
    /// As much of the IP packet as is in the first buffer.
    pub(super) start: &'a [u8],
    damage: Option<Malformed>,
}

impl<'a> Datagram<'a> {
    /// Parses an Ethernet frame with at most one tag: a VLAN's, or a [`Tag`] of any type.
    #[inline(always)]
    pub fn parse_ethernet(frame: Chunks<'a>) -> Result<Self, Malformed> {
        let ethernet = Ethernet2HeaderSlice::from_slice(frame.head()).map_err(truncated)?;
        Self::parse(ethernet.ether_type().0, frame, Ethernet2Header::LEN)
    }

    /// The same for the usual frame alone: with IPv4, no tag, and not a byte more or less than it
    /// announces. Every offset is then a constant, also in the code that follows.
    #[inline(always)]
    pub fn parse_usual(frame: &'a [u8]) -> Option<Self> {
        let (headers, payload) = frame.split_first_chunk::<IPV4_END>()?;
        let (ip_header, udp_header) = headers[IP..].split_at(Ipv4Header::MIN_LEN);
        let ip = Ipv4HeaderSlice::from_slice(ip_header).ok()?;
        let udp = UdpHeaderSlice::from_slice(udp_header).ok()?;
        let is_usual = headers[..IP].ends_with(&EtherType::IPV4.0.to_be_bytes())
            && is_plain_udp(&ip)
            && usize::from(ip.total_len()) == frame.len() - IP
            && usize::from(udp.length()) == UdpHeader::LEN + payload.len();
        if !is_usual {
            return None;
        }
        Some(Self {
            source: ip.source_addr().into(),
            destination: ip.destination_addr().into(),
            source_port: udp.source_port(),
            destination_port: udp.destination_port(),
            traffic_class: ip_header[1],
            ip_header,
            udp_header,
            payload: payload.into(),
            tag: None,
            start: &frame[IP..],
            damage: None,
        })
    }

    /// Parses what follows a link-layer header of `offset` bytes that named `ether_type`.
    ///
    /// A datagram with whole headers but wrong lengths is returned, so that its ports can be seen.
    /// [`check_length`](Self::check_length) tells.
    #[inline(always)]
    pub fn parse(ether_type: u16, frame: Chunks<'a>, mut offset: usize) -> Result<Self, Malformed> {
        let from = |offset| frame.head().get(offset..).ok_or(Malformed::Truncated);
        let mut ether_type = EtherType(ether_type);
        if ether_type == EtherType::VLAN_TAGGED_FRAME {
            let tag = SingleVlanHeaderSlice::from_slice(from(offset)?).map_err(truncated)?;
            ether_type = tag.ether_type();
            offset += SingleVlanHeader::LEN;
        }
        let (ip_header, source, destination, traffic_class, ip_payload_len) = match ether_type {
            EtherType::IPV4 => {
                let ip = Ipv4HeaderSlice::from_slice(from(offset)?).map_err(truncated)?;
                if !is_plain_udp(&ip) {
                    return Err(Malformed::NotUdp);
                }
                let (from, to) = (ip.source_addr().into(), ip.destination_addr().into());
                let len = ip.payload_len().unwrap_or(0);
                (ip.slice(), from, to, ip.slice()[1], len)
            }
            EtherType::IPV6 => {
                let ip = Ipv6HeaderSlice::from_slice(from(offset)?).map_err(truncated)?;
                if ip.next_header() != IpNumber::UDP {
                    return Err(Malformed::NotUdp);
                }
                let (from, to) = (ip.source_addr().into(), ip.destination_addr().into());
                (ip.slice(), from, to, ip.traffic_class(), ip.payload_length())
            }
            _ => return Self::parse_tagged(ether_type.0, frame, offset),
        };
        let start = from(offset)?;
        offset += ip_header.len();
        let udp = UdpHeaderSlice::from_slice(from(offset)?).map_err(truncated)?;
        let end = offset + usize::from(udp.length());
        let damage = if udp.length() != ip_payload_len || udp.length() < UdpHeader::LEN_U16 {
            Some(Malformed::Length)
        } else {
            (end > frame.len()).then_some(Malformed::Truncated)
        };
        Ok(Self {
            source,
            destination,
            source_port: udp.source_port(),
            destination_port: udp.destination_port(),
            traffic_class,
            ip_header,
            udp_header: udp.slice(),
            payload: frame.slice(offset + UdpHeader::LEN..end),
            tag: None,
            start: &start[..start.len().min(ip_header.len() + usize::from(udp.length()))],
            damage,
        })
    }

    /// Takes an unknown `ether_type` for a tag's, if what follows looks like one.
    #[cold]
    fn parse_tagged(ether_type: u16, frame: Chunks<'a>, offset: usize) -> Result<Self, Malformed> {
        let rest = frame.head().get(offset..).and_then(<[u8]>::first_chunk);
        let &[high, low, control, _, _, _, inner @ ..]: &[u8; Tag::LEN] =
            rest.ok_or(Malformed::NotUdp)?;
        let inner = EtherType(u16::from_be_bytes(inner));
        if control >> 4 != Tag::CONTROL || ![EtherType::IPV4, EtherType::IPV6].contains(&inner) {
            return Err(Malformed::NotUdp);
        }
        let tag = Some(Tag { ether_type, cci: u16::from_be_bytes([high, low]) });
        Ok(Self { tag, ..Self::parse(inner.0, frame, offset + Tag::LEN)? })
    }

    /// Whether a switch says that it has cut the packet short. Its ICRC is then gone, and only its
    /// first transport header is sure to be there. One whose ICRC holds is whole in spite of this.
    #[inline]
    pub fn is_trimmed(&self) -> bool {
        self.traffic_class >> 2 == DSCP_TRIMMED
    }

    /// Fails unless the IP and UDP lengths agree and all of the payload is there.
    #[inline(always)]
    pub fn check_length(&self) -> Result<(), Malformed> {
        self.damage.map_or(Ok(()), Err)
    }
}

#[inline(always)]
fn is_plain_udp(ip: &Ipv4HeaderSlice<'_>) -> bool {
    ip.protocol() == IpNumber::UDP && ip.ihl() == 5 && !ip.is_fragmenting_payload()
}

fn truncated<E>(_: E) -> Malformed {
    Malformed::Truncated
}
