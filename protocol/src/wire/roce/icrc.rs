//! The invariant CRC: CRC-32 over everything from the IP header on that routers leave alone.

use crc32fast::Hasher;

use super::Bth;
use crate::wire::Chunks;
use crate::wire::ip::Datagram;

pub(super) const LEN: usize = 4;

/// Eight bytes of ones stand in for InfiniBand's local route header.
const PREFIX: usize = 8;
const IPV4_LEN: usize = 20;

/// The outer headers of a packet as the ICRC sees them, with the variant fields set to ones.
pub(super) struct Pseudoheader {
    bytes: [u8; PREFIX + 40 + 8 + Bth::LEN],
    len: usize,
}

impl Pseudoheader {
    #[inline]
    pub(super) fn new(ip: &[u8], udp: &[u8], bth: &[u8]) -> Self {
        let mut bytes = [0xFF; _];
        let (masked_ip, rest) = bytes[PREFIX..].split_at_mut(ip.len());
        if ip.len() == IPV4_LEN {
            masked_ip[..IPV4_LEN].copy_from_slice(ip);
            // Type of service, time to live and checksum.
            [masked_ip[1], masked_ip[8], masked_ip[10], masked_ip[11]] = [0xFF; 4];
        } else {
            // Traffic class, flow label and hop limit stay ones.
            masked_ip[0] = ip[0] | 0x0F;
            masked_ip[4..7].copy_from_slice(&ip[4..7]);
            masked_ip[8..40].copy_from_slice(&ip[8..40]);
        }
        // The UDP checksum stays ones, as does the BTH byte that holds FECN and BECN.
        rest[..6].copy_from_slice(&udp[..6]);
        rest[8..12].copy_from_slice(&bth[..4]);
        rest[13..20].copy_from_slice(&bth[5..Bth::LEN]);
        let len = PREFIX + ip.len() + 8 + Bth::LEN;
        Self { bytes, len }
    }

    /// The ICRC, in wire order, given everything between the BTH and the ICRC.
    #[inline]
    pub(super) fn seal(&self, rest: Chunks<'_>) -> [u8; LEN] {
        let mut crc = Hasher::new();
        crc.update(&self.bytes[..self.len]);
        rest.parts().for_each(|part| crc.update(part));
        crc.finalize().to_le_bytes()
    }
}

/// Whether the datagram is whole and ends in the right ICRC, whatever its opcode.
#[inline]
pub fn has_valid_icrc(datagram: &Datagram<'_>) -> bool {
    let (packet, len) = (datagram.payload, datagram.payload.len());
    if datagram.check_length().is_err() || packet.head().len() < Bth::LEN || len < Bth::LEN + LEN {
        return false;
    }
    let expected = Pseudoheader::new(datagram.ip_header, datagram.udp_header, packet.head())
        .seal(packet.slice(Bth::LEN..len - LEN));
    packet.slice(len - LEN..len).parts().flatten().eq(&expected)
}
