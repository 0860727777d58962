//! Writing the Ethernet, IP and UDP headers around a transport packet.
//!
//! They are written in two steps. First the fields that routers may change are all ones, as the
//! ICRC wants them, so that it takes one pass over the frame itself. Then they get their values.

use std::net::IpAddr;

use etherparse::{EtherType, Ethernet2Header, IpNumber, Ipv4Header, Ipv6Header, UdpHeader};

/// Where the IP header starts.
pub(super) const IP: usize = Ethernet2Header::LEN;
pub(super) const IPV4_ID: usize = IP + 4;
pub(super) const IPV4_END: usize = IP + Ipv4Header::MIN_LEN + UdpHeader::LEN;
const IPV6_END: usize = IP + Ipv6Header::LEN + UdpHeader::LEN;
const HOP_LIMIT: u8 = 64;

/// The bits of an IP and a UDP header that the ICRC counts as ones, by the offset of their byte.
/// For IPv4 they are the type of service, the time to live and both checksums.
pub(super) const IPV4_VARIANT: [(usize, u8); 6] =
    [(1, 0xFF), (8, 0xFF), (10, 0xFF), (11, 0xFF), (26, 0xFF), (27, 0xFF)];
/// The traffic class, the flow label, the hop limit and the UDP checksum.
pub(super) const IPV6_VARIANT: [(usize, u8); 7] =
    [(0, 0x0F), (1, 0xFF), (2, 0xFF), (3, 0xFF), (7, 0xFF), (46, 0xFF), (47, 0xFF)];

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
    masked: [u8; IPV6_END],
    /// For IPv4, the checksum's sum over all but the type of service, the length and the ID.
    ipv4_sum: Option<u16>,
    addresses: (IpAddr, IpAddr),
}

impl Envelope {
    /// The most that [`header_len`](Self::header_len) gives.
    pub const MAX_LEN: usize = IPV6_END;

    /// Headers between two (MAC, IP) pairs, or `None` if their IP versions differ.
    pub fn new(from: ([u8; 6], IpAddr), to: ([u8; 6], IpAddr)) -> Option<Self> {
        let mut masked = [0; IPV6_END];
        let (ether_type, ipv4_sum) = match (from.1, to.1) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                // With DF set the ID may be constant (RFC 6864), and a UDP receiver can predict 0.
                let ip = Ipv4Header {
                    total_len: 0,
                    dont_fragment: true,
                    time_to_live: HOP_LIMIT,
                    protocol: IpNumber::UDP,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Default::default()
                };
                masked[IP..][..Ipv4Header::MIN_LEN].copy_from_slice(&ip.to_bytes());
                (EtherType::IPV4, Some(!ip.calc_header_checksum()))
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let ip = Ipv6Header {
                    next_header: IpNumber::UDP,
                    source: from.octets(),
                    destination: to.octets(),
                    ..Default::default()
                };
                masked[IP..][..Ipv6Header::LEN].copy_from_slice(&ip.to_bytes());
                (EtherType::IPV6, None)
            }
            _ => return None,
        };
        let ethernet = Ethernet2Header { source: from.0, destination: to.0, ether_type };
        masked[..IP].copy_from_slice(&ethernet.to_bytes());
        let variant: &[_] = if ipv4_sum.is_some() { &IPV4_VARIANT } else { &IPV6_VARIANT };
        variant.iter().for_each(|&(offset, bits)| masked[IP + offset] |= bits);
        Some(Self { masked, ipv4_sum, addresses: (from.1, to.1) })
    }

    /// The sender's and the recipient's IP address.
    #[inline]
    pub fn addresses(&self) -> (IpAddr, IpAddr) {
        self.addresses
    }

    #[inline(always)]
    pub(crate) fn is_to(&self, ip: &IpAddr) -> bool {
        self.addresses.1 == *ip
    }

    /// The recipient's MAC address.
    #[inline]
    pub fn destination_mac(&self) -> [u8; 6] {
        std::array::from_fn(|index| self.masked[index])
    }

    /// The sender's and the recipient's MAC address.
    #[inline]
    pub fn macs(&self) -> [[u8; 6]; 2] {
        [std::array::from_fn(|index| self.masked[6 + index]), self.destination_mac()]
    }

    /// The same between other [`macs`](Self::macs).
    #[inline]
    pub fn with_macs(&self, [from, to]: [[u8; 6]; 2]) -> Self {
        let mut other = self.clone();
        other.masked[..12].copy_from_slice([to, from].as_flattened());
        other
    }

    #[inline]
    pub(super) fn is_ipv4(&self) -> bool {
        self.ipv4_sum.is_some()
    }

    /// The bytes before the UDP payload.
    #[inline]
    pub fn header_len(&self) -> usize {
        if self.ipv4_sum.is_some() { IPV4_END } else { IPV6_END }
    }

    /// Writes masked headers at the start of a frame that will be `len` bytes long.
    #[inline(always)]
    pub(super) fn emit_masked(
        &self,
        frame: &mut [u8],
        len: usize,
        source_port: u16,
        destination_port: u16,
    ) {
        let ports = [source_port, destination_port];
        match self.ipv4_sum {
            Some(_) => self.copy_to::<IPV4_END>(frame, (IP + 2, IP), len, ports),
            None => self.copy_to::<IPV6_END>(frame, (IP + 4, IP + Ipv6Header::LEN), len, ports),
        }
    }

    /// `field` is where the IP header has its length, which counts from `start`.
    #[inline(always)]
    fn copy_to<const END: usize>(
        &self,
        frame: &mut [u8],
        (field, start): (usize, usize),
        len: usize,
        [source_port, destination_port]: [u16; 2],
    ) {
        let (headers, udp) = (&mut frame[..END], END - UdpHeader::LEN);
        headers.copy_from_slice(&self.masked[..END]);
        put(headers, field, (len - start) as u16);
        put(headers, udp, source_port);
        put(headers, udp + 2, destination_port);
        put(headers, udp + 4, (len - udp) as u16);
    }

    /// Sets the ID, which is otherwise 0, and which IPv6 lacks.
    #[inline(always)]
    pub(super) fn set_id(&self, frame: &mut [u8], id: u16) {
        if self.is_ipv4() {
            put(frame, IPV4_ID, id);
        }
    }

    /// Gives the masked fields their values. The UDP checksum is zero, as the ICRC does its job.
    #[inline(always)]
    pub(super) fn unmask(&self, frame: &mut [u8], len: usize, traffic_class: u8) {
        if let Some(sum) = self.ipv4_sum {
            let frame = &mut frame[..IPV4_END];
            let id = u16::from_be_bytes([frame[IPV4_ID], frame[IPV4_ID + 1]]);
            let sum =
                [(len - IP) as u16, traffic_class.into(), id].into_iter().fold(sum, |sum, word| {
                    let (sum, carry) = sum.overflowing_add(word);
                    sum + u16::from(carry)
                });
            (frame[IP + 1], frame[IP + 8]) = (traffic_class, HOP_LIMIT);
            put(frame, IP + 10, !sum);
            put(frame, IPV4_END - 2, 0);
        } else {
            frame[IP..][..4]
                .copy_from_slice(&(6 << 28 | u32::from(traffic_class) << 20).to_be_bytes());
            frame[IP + 7] = HOP_LIMIT;
            put(frame, IPV6_END - 2, 0);
        }
    }
}

#[inline(always)]
fn put(frame: &mut [u8], offset: usize, field: u16) {
    frame[offset..][..2].copy_from_slice(&field.to_be_bytes());
}

#[cfg(test)]
mod tests {
    use etherparse::Ipv4HeaderSlice;

    use super::*;

    #[test]
    fn the_ipv4_checksum_is_right_for_any_address_length_and_class() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let [from, to] = [(); 2].map(|()| ([0; 6], IpAddr::from(random.u32(..).to_be_bytes())));
            let (envelope, len, mut frame) =
                (Envelope::new(from, to).unwrap(), random.usize(58..9000), [0; IPV4_END]);
            envelope.emit_masked(&mut frame, len, 1, 2);
            envelope.set_id(&mut frame, random.u16(..));
            envelope.unmask(&mut frame, len, random.u8(..));
            let ip = Ipv4HeaderSlice::from_slice(&frame[IP..]).unwrap();
            assert_eq!(ip.header_checksum(), ip.to_header().calc_header_checksum());
        }
    }
}
