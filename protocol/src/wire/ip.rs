//! The Ethernet, IP and UDP headers around a transport packet.

use std::net::IpAddr;

use etherparse::checksum::Sum16BitWords;
use etherparse::{
    EtherType, Ethernet2Header, Ethernet2HeaderSlice, IpNumber, Ipv4Header, Ipv4HeaderSlice,
    Ipv6Header, Ipv6HeaderSlice, SingleVlanHeader, SingleVlanHeaderSlice, UdpHeader,
    UdpHeaderSlice,
};

use super::{Chunks, Malformed};

/// The ECN bits of a packet whose sender understands congestion marks.
pub const ECN_CAPABLE: u8 = 0b10;
/// The ECN bits of a packet that a switch has marked.
pub const ECN_MARKED: u8 = 0b11;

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
    damage: Option<Malformed>,
}

impl<'a> Datagram<'a> {
    /// Parses an Ethernet frame with at most one VLAN tag.
    #[inline]
    pub fn parse_ethernet(frame: Chunks<'a>) -> Result<Self, Malformed> {
        let ethernet = Ethernet2HeaderSlice::from_slice(frame.head()).map_err(truncated)?;
        Self::parse(ethernet.ether_type().0, frame, Ethernet2Header::LEN)
    }

    /// Parses what follows a link-layer header of `offset` bytes that named `ether_type`.
    ///
    /// A datagram with whole headers but wrong lengths is returned, so that its ports can be seen.
    /// [`check_length`](Self::check_length) tells.
    #[inline]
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
                if ip.protocol() != IpNumber::UDP || ip.ihl() != 5 || ip.is_fragmenting_payload() {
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
            _ => return Err(Malformed::NotUdp),
        };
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
            damage,
        })
    }

    /// Fails unless the IP and UDP lengths agree and all of the payload is there.
    #[inline]
    pub fn check_length(&self) -> Result<(), Malformed> {
        self.damage.map_or(Ok(()), Err)
    }
}

fn truncated<E>(_: E) -> Malformed {
    Malformed::Truncated
}

/// The fields of the outer headers that may differ between packets to one peer.
#[derive(Clone, Copy, Debug)]
pub struct Marking {
    /// Path entropy.
    pub source_port: u16,
    /// DSCP in the upper six bits, ECN in the lower two.
    pub traffic_class: u8,
}

/// The Ethernet, IP and UDP headers toward one peer, built once and completed per packet.
#[derive(Clone, Debug)]
pub struct Envelope {
    bytes: [u8; Self::MAX_LEN],
    ip_len: usize,
}

impl Envelope {
    const MAX_LEN: usize = Self::IP + Ipv6Header::LEN + UdpHeader::LEN;
    const IP: usize = Ethernet2Header::LEN;
    const HOP_LIMIT: u8 = 64;

    /// Headers between two (MAC, IP) pairs, or `None` if their IP versions differ.
    pub fn new(from: ([u8; 6], IpAddr), to: ([u8; 6], IpAddr)) -> Option<Self> {
        let (ether_type, ip) = match (from.1, to.1) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                // With DF set the ID may be constant (RFC 6864), and a UDP receiver can predict 0.
                let ip = Ipv4Header {
                    dont_fragment: true,
                    time_to_live: Self::HOP_LIMIT,
                    protocol: IpNumber::UDP,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Default::default()
                };
                (EtherType::IPV4, ip.to_bytes().to_vec())
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let ip = Ipv6Header {
                    next_header: IpNumber::UDP,
                    hop_limit: Self::HOP_LIMIT,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Default::default()
                };
                (EtherType::IPV6, ip.to_bytes().to_vec())
            }
            _ => return None,
        };
        let ethernet = Ethernet2Header { source: from.0, destination: to.0, ether_type };
        let mut bytes = [0; Self::MAX_LEN];
        bytes[..Self::IP].copy_from_slice(&ethernet.to_bytes());
        bytes[Self::IP..][..ip.len()].copy_from_slice(&ip);
        let ip_len = ip.len();
        Some(Self { bytes, ip_len })
    }

    /// The bytes before the UDP payload.
    #[inline]
    pub fn header_len(&self) -> usize {
        Self::IP + self.ip_len + UdpHeader::LEN
    }

    /// Writes the headers at the start of `frame`, and returns the IP and the UDP header.
    #[inline]
    pub(super) fn emit<'f>(
        &self,
        frame: &'f mut [u8],
        marking: Marking,
        destination_port: u16,
        payload_len: usize,
    ) -> (&'f [u8], &'f [u8]) {
        let headers = &mut frame[..self.header_len()];
        headers.copy_from_slice(&self.bytes[..headers.len()]);
        let (ip, udp) = headers[Self::IP..].split_at_mut(self.ip_len);
        let length = (UdpHeader::LEN + payload_len) as u16;
        if let Ok(ip) = <&mut [u8; Ipv4Header::MIN_LEN]>::try_from(&mut *ip) {
            ip[1] = marking.traffic_class;
            ip[2..4].copy_from_slice(&(length + Ipv4Header::MIN_LEN_U16).to_be_bytes());
            let checksum = Sum16BitWords::new().add_slice(ip).ones_complement();
            ip[10..12].copy_from_slice(&checksum.to_ne_bytes());
        } else {
            ip[0] |= marking.traffic_class >> 4;
            ip[1] = marking.traffic_class << 4;
            ip[4..6].copy_from_slice(&length.to_be_bytes());
        }
        let header =
            UdpHeader { source_port: marking.source_port, destination_port, length, checksum: 0 };
        udp.copy_from_slice(&header.to_bytes());
        (ip, udp)
    }
}
