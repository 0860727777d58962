//! The invariant CRC: CRC-32 over everything from the IP header on that routers leave alone.

use crc32fast::Hasher;

use super::Bth;
use crate::wire::envelope;
use crate::wire::ip::Datagram;

pub(super) const LEN: usize = 4;

/// The CRC of the eight bytes of ones that stand in for InfiniBand's local route header.
const AFTER_PREFIX: u32 = 0x2144_DF1C;

/// The ICRC, in wire order, of a packet whose variant fields are masked.
#[inline]
pub(super) fn compute<'a>(parts: impl Iterator<Item = &'a [u8]>) -> [u8; LEN] {
    let mut crc = Hasher::new_with_initial(AFTER_PREFIX);
    parts.for_each(|part| crc.update(part));
    crc.finalize().to_le_bytes()
}

/// Whether the datagram is whole and ends in the right ICRC, whatever its opcode.
#[inline]
pub fn has_valid_icrc(datagram: &Datagram<'_>) -> bool {
    let (packet, len) = (datagram.payload, datagram.payload.len());
    let Some(bth) = packet.head().first_chunk::<{ Bth::LEN }>() else { return false };
    if datagram.check_length().is_err() || len < Bth::LEN + LEN {
        return false;
    }
    let mut buffer = [0; 40 + 8 + Bth::LEN];
    let headers = &mut buffer[..datagram.ip_header.len() + 8 + Bth::LEN];
    let (outer, masked_bth) = headers.split_at_mut(headers.len() - Bth::LEN);
    let (ip, udp) = outer.split_at_mut(outer.len() - 8);
    ip.copy_from_slice(datagram.ip_header);
    udp.copy_from_slice(datagram.udp_header);
    envelope::mask(outer);
    masked_bth.copy_from_slice(bth);
    masked_bth[Bth::VARIANT_BYTE] = 0xFF;
    let rest = packet.slice(Bth::LEN..len - LEN);
    let expected =
        compute(std::iter::once(&*headers).chain(rest.parts().map(|part| -> &[u8] { part })));
    packet.slice(len - LEN..len).parts().flatten().eq(&expected)
}
