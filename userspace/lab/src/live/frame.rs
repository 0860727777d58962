//! Between real frames and what the fabric model knows of them.

use anyrdma_protocol::wire::ip::{Datagram, Tag};
use anyrdma_protocol::wire::{roce, ub};
use etherparse::checksum::Sum16BitWords;
use etherparse::{EtherType, Ethernet2Header, IpNumber, Ipv4HeaderSlice, UdpHeader};

use super::network::host_of;
use super::wire::Arrival;
use crate::fabric::{self, Packet};

/// Ethernet's preamble, checksum and gap.
const UNSEEN_BYTES: usize = 24;
/// What a trimmed packet keeps after its UDP header.
const TRIMMED_PAYLOAD: usize = 16;
const CCI_OFFSET: usize = 14;

pub(crate) struct Frame {
    bytes: Vec<u8>,
    /// Where its IPv4 header is, if it has one.
    ip: Option<usize>,
    is_rdma: bool,
    /// Chooses the bit that is wrong when it leaves.
    damage: Option<u32>,
}

impl Frame {
    pub(crate) fn corrupt(&mut self, random: u32) {
        self.damage = Some(random);
    }
}

/// `None` unless it goes from one host's MAC address to another's.
pub(crate) fn admit(
    Arrival { frame: mut bytes, lacks_checksum, .. }: Arrival,
) -> Option<Packet<Frame>> {
    let (destination, source) = (host_of(bytes.get(..6)?)?, host_of(bytes.get(6..12)?)?);
    let datagram = Datagram::parse_ethernet(bytes[..].into()).ok();
    let (tag, rdma) =
        (datagram.and_then(|datagram| datagram.tag), datagram.as_ref().and_then(classify));
    let start = Ethernet2Header::LEN + tag.map_or(0, |_| Tag::LEN);
    let is_ipv4 = bytes.get(start - 2..start)? == EtherType::IPV4.0.to_be_bytes();
    let header = Ipv4HeaderSlice::from_slice(&bytes[start..]).ok().filter(|_| is_ipv4);
    let (ip, traffic_class) =
        (header.as_ref().map(|_| start), header.as_ref().map_or(0, |header| header.slice()[1]));
    let transport = header
        .filter(|header| !header.is_fragmenting_payload())
        .map(|header| (header.protocol(), start + header.slice().len()));
    let mut source_port = 0;
    if let Some((protocol @ (IpNumber::TCP | IpNumber::UDP), offset)) = transport {
        let &[a, b, c, d] = bytes[offset..].first_chunk()?;
        // ECMP hashes both ports, and the model takes one number.
        source_port = u16::from_be_bytes([a, b]) ^ u16::from_le_bytes([c, d]);
        if lacks_checksum {
            finish_checksum(&mut bytes[offset..], protocol);
        }
    }
    let (payload, is_control, may_overtake) = rdma.unwrap_or((bytes.len(), false, false));
    Some(Packet {
        source,
        destination,
        source_port,
        bytes: (bytes.len() + UNSEEN_BYTES) as u32,
        payload: payload as u32,
        is_control,
        may_overtake,
        traffic_class,
        cci: tag.map(|tag| tag.cci),
        cargo: Frame { bytes, ip, is_rdma: rdma.is_some(), damage: None },
    })
}

/// Its payload's length, whether it is a control packet, and whether it may overtake data.
fn classify(datagram: &Datagram<'_>) -> Option<(usize, bool, bool)> {
    let (payload, is_control) = match datagram.destination_port {
        roce::PORT => roce::Packet::parse(datagram)
            .map(|packet| (packet.payload, fabric::is_roce_control(&packet.header))),
        ub::PORT => ub::Packet::parse(datagram)
            .map(|packet| (packet.payload, fabric::is_ub_control(&packet.header))),
        _ => return None,
    }
    .ok()?;
    Some((payload.len(), is_control, is_control && fabric::may_overtake(payload.head())))
}

/// What a NIC would do. The field holds the sum of the pseudo-header.
fn finish_checksum(segment: &mut [u8], protocol: IpNumber) {
    let sum = Sum16BitWords::new().add_slice(segment).to_ones_complement_with_no_zero();
    let offset = if protocol == IpNumber::TCP { 16 } else { 6 };
    if let Some(field) = segment.get_mut(offset..offset + 2) {
        field.copy_from_slice(&sum.to_ne_bytes());
    }
}

/// The frame as it reaches its host.
pub(crate) fn release(packet: Packet<Frame>) -> Option<Vec<u8>> {
    let damage = packet.cargo.damage;
    let mut bytes = rewrite(packet)?;
    if let Some(bit) = damage.map(|random| random as usize % (8 * bytes.len())) {
        bytes[bit / 8] ^= 1 << (bit % 8);
    }
    Some(bytes)
}

/// The frame with all that switches have done to it. What they have trimmed is of use only to RDMA.
fn rewrite(packet: Packet<Frame>) -> Option<Vec<u8>> {
    let is_cut = (packet.bytes as usize) != packet.cargo.bytes.len() + UNSEEN_BYTES;
    let Frame { mut bytes, ip, is_rdma, .. } = packet.cargo;
    if let Some(cci) = packet.cci {
        bytes[CCI_OFFSET..][..2].copy_from_slice(&cci.to_be_bytes());
    }
    if is_cut && !(is_rdma && ip.is_some()) {
        return None;
    }
    let Some(ip) = ip.filter(|&ip| is_cut || bytes[ip + 1] != packet.traffic_class) else {
        return Some(bytes);
    };
    bytes[ip + 1] = packet.traffic_class;
    let mut header = Ipv4HeaderSlice::from_slice(&bytes[ip..]).ok()?.to_header();
    let udp = ip + header.header_len();
    if is_cut {
        bytes.truncate(udp + UdpHeader::LEN + TRIMMED_PAYLOAD);
        let [high, low] = ((bytes.len() - udp) as u16).to_be_bytes();
        bytes[udp + 4..][..4].copy_from_slice(&[high, low, 0, 0]);
        header.total_len = (bytes.len() - ip) as u16;
    }
    header.header_checksum = header.calc_header_checksum();
    bytes[ip..udp].copy_from_slice(&header.to_bytes());
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use anyrdma_protocol::wire::ip::DSCP_TRIMMED;

    use super::*;

    #[test]
    fn no_frame_upsets_it_and_each_leaves_with_only_the_changes_that_were_made() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut sound = Vec::new();
        let builder = etherparse::PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
        builder
            .ipv4([198, 18, 0, 2], [198, 18, 0, 3], 64)
            .udp(50_000, roce::PORT)
            .write(&mut sound, &[0; 80])
            .unwrap();
        let mut admitted = 0;
        for _ in 0..100_000 {
            let mut frame = sound.clone();
            (0..random.usize(..4)).for_each(|_| frame[random.usize(12..60)] = random.u8(..));
            frame.truncate(random.usize(..300));
            let (lacks_checksum, is_trimmed) = (random.bool(), random.bool());
            let Some(mut packet) =
                admit(Arrival { frame: frame.clone(), at: Instant::now(), lacks_checksum })
            else {
                continue;
            };
            if is_trimmed {
                (packet.bytes, packet.traffic_class) = (82, DSCP_TRIMMED << 2);
            }
            let left = release(packet);
            assert!(lacks_checksum || is_trimmed || left == Some(frame));
            admitted += 1;
        }
        assert!(admitted > 50_000);

        let arrival = Arrival { frame: sound.clone(), at: Instant::now(), lacks_checksum: false };
        let mut packet = admit(arrival).unwrap();
        packet.cargo.corrupt(u32::MAX);
        let left = release(packet).unwrap();
        assert_eq!(left.iter().zip(&sound).map(|(a, b)| (a ^ b).count_ones()).sum::<u32>(), 1);
    }
}
