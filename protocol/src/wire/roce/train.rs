//! Equal short WRITEs, whose frames are stamped from one pattern and compared with it.

use anyrdma_crc::{append_each, crc32};
use etherparse::Ipv4Header;

use super::opcode::code;
use super::{Bth, PORT, Psn, Reth};
use crate::memory::Key;
use crate::wire::envelope::{IP, IPV4_END};
use crate::wire::ip::Datagram;
use crate::wire::seal::{ICRC_LEN, RESIDUE, Seal};

/// Where the fields start in a frame. The PSN shares its word with the request for an ACK.
const PSN: usize = IPV4_END + Bth::LEN - 4;
const ADDRESS: usize = PSN + 4;
const KEY: usize = ADDRESS + 8;
const LEN: usize = KEY + 4;
const PAYLOAD: usize = LEN + 4;

/// Ethernet frames over IPv4 that each hold a whole RC WRITE, with no padding and no immediate. They
/// differ only in their rising PSN, their target and their payload, and none asks for an ACK.
#[derive(Clone, Copy, Debug)]
pub struct Train {
    headers: [u8; PAYLOAD],
    /// What a frame's CRC starts from.
    initial: u32,
    next: Psn,
    payload_len: u32,
}

impl Train {
    /// The train that starts with the like of `frame`, whose ICRC does not matter.
    #[inline]
    pub fn like(frame: &[u8]) -> Option<Self> {
        let (headers, rest) = frame.split_first_chunk::<PAYLOAD>()?;
        let [opcode, flags, ..] = *headers[IPV4_END..].first_chunk::<{ Bth::LEN }>()?;
        // The flags have the pad count and the version.
        if (opcode, flags) != (code::WRITE_ONLY, 0) {
            return None;
        }
        let payload_len = u32::from_be_bytes(field(headers, LEN));
        let is_fit = Datagram::parse_usual(frame)?.destination_port == PORT
            && rest.len().checked_sub(ICRC_LEN)? == payload_len as usize
            && payload_len.is_multiple_of(4);
        is_fit.then(|| Self {
            headers: *headers,
            initial: Seal::ROCE.for_unmasked(&headers[IP..], Ipv4Header::MIN_LEN),
            next: Psn::new(u32::from_be_bytes(field(headers, PSN))),
            payload_len,
        })
    }

    /// The train that would follow `frame`.
    #[inline]
    pub fn after(frame: &[u8]) -> Option<Self> {
        Self::like(frame).map(|train| Self { next: Psn::new(train.next.get() + 1), ..train })
    }

    /// The next frame's header.
    #[inline]
    pub fn bth(&self) -> Bth {
        let bth = Bth::parse(&field(&self.headers, IPV4_END));
        Bth { psn: self.next, ack_request: false, ..bth }
    }

    /// Writes the next frame's headers, and returns the place of its payload.
    ///
    /// # Panics
    /// If `frame` is not as long as the train's, here and in [`seal`](Self::seal).
    #[inline(always)]
    pub fn stamp<'a>(&mut self, frame: &'a mut [u8], address: u64, key: Key) -> &'a mut [u8] {
        let (headers, rest) = frame.split_at_mut(PAYLOAD);
        headers.copy_from_slice(&self.headers);
        headers[PSN..ADDRESS].copy_from_slice(&self.take_psn());
        headers[ADDRESS..KEY].copy_from_slice(&address.to_be_bytes());
        headers[KEY..LEN].copy_from_slice(&key.0.to_be_bytes());
        &mut rest[..self.payload_len as usize]
    }

    /// Adds the ICRC. That waits for bytes that have only just been written, so stamp all frames first.
    #[inline(always)]
    pub fn seal(&self, frame: &mut [u8]) {
        self.seal_each(frame, frame.len(), 0);
    }

    /// The same for the frame at `offset` in each of some records of `stride` bytes.
    #[inline(always)]
    pub fn seal_each(&self, records: &mut [u8], stride: usize, offset: usize) {
        let covered = offset + IP..offset + PAYLOAD + self.payload_len as usize;
        append_each(self.initial, records, stride, covered);
    }

    /// The target and the payload of `frame`, if that is the next one and intact.
    #[inline(always)]
    pub fn open<'a>(&mut self, frame: &'a [u8]) -> Option<(Reth, &'a [u8])> {
        let (headers, rest) = frame.split_first_chunk::<PAYLOAD>()?;
        let (payload, _) = rest.split_last_chunk::<ICRC_LEN>()?;
        let len = self.payload_len;
        let is_next = payload.len() == len as usize
            && self.has_start_of(headers)
            && field(headers, PSN) == self.take_psn()
            && field(headers, LEN) == len.to_be_bytes()
            && crc32(self.initial, &frame[IP..]) == RESIDUE;
        let address = u64::from_be_bytes(field(headers, ADDRESS));
        let key = Key(u32::from_be_bytes(field(headers, KEY)));
        is_next.then_some((Reth { address, key, len }, payload))
    }

    /// Compares all before the PSN. In one piece, that would take a call.
    #[inline(always)]
    fn has_start_of(&self, headers: &[u8; PAYLOAD]) -> bool {
        [0, PSN - 32].into_iter().all(|at| field::<32>(headers, at) == field(&self.headers, at))
    }

    #[inline(always)]
    fn take_psn(&mut self) -> [u8; 4] {
        let psn = self.next.get();
        self.next = Psn::new(psn + 1);
        psn.to_be_bytes()
    }
}

#[inline(always)]
fn field<const N: usize>(headers: &[u8; PAYLOAD], offset: usize) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.copy_from_slice(&headers[offset..][..N]);
    bytes
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::net::IpAddr;

    use super::*;
    use crate::wire::ip::{Envelope, Marking};
    use crate::wire::roce::{Header, Operation, Outgoing, Position, Qpn, Service};

    const IPV4: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));

    fn target(nth: u32, len: usize) -> Reth {
        Reth { address: u64::MAX / u64::from(nth + 1), key: Key(!nth), len: len as u32 }
    }

    fn header(nth: u32, len: usize, immediate: Option<u32>) -> Header {
        let (position, target) = (Position::Only, Some(target(nth, len)));
        let write = Operation::Write { position, target, immediate };
        Header::new(Service::Rc, Qpn::new(7), Psn::new(0xFF_FFFE + nth), write)
    }

    fn frame(ip: IpAddr, header: &Header, payload: &[u8]) -> Vec<u8> {
        let envelope = Envelope::new(([2; 6], ip), ([4; 6], ip)).unwrap();
        let outgoing = Outgoing::new(&envelope, header, payload.len());
        let mut frame = vec![0; outgoing.frame_len()];
        let marking = Marking { source_port: 50_000, traffic_class: 0x62 };
        let Ok(()) = outgoing.emit(&mut frame.as_mut_slice().into(), marking, |part| {
            part.copy_from_slice(payload);
            Ok::<_, Infallible>(())
        });
        frame
    }

    #[test]
    fn a_train_is_its_frames_one_by_one_across_the_psn_wrap_and_refuses_any_wrong_bit() {
        for len in [0, 4, 64, 300] {
            let single = |nth| frame(IPV4, &header(nth, len, None), &vec![nth as u8; len]);
            let (mut sender, mut receiver) =
                (Train::after(&single(0)).unwrap(), Train::like(&single(1)).unwrap());
            for nth in 1..5 {
                let (mut frame, target) = (vec![0; single(0).len()], target(nth, len));
                sender.stamp(&mut frame, target.address, target.key).fill(nth as u8);
                sender.seal(&mut frame);
                assert_eq!(frame, single(nth));
                for bit in 0..8 * frame.len() {
                    let mut damaged = frame.clone();
                    damaged[bit / 8] ^= 1 << (bit % 8);
                    assert_eq!({ receiver }.open(&damaged), None, "bit {bit}");
                }
                assert_eq!({ receiver }.open(&single(nth + 1)), None);
                assert_eq!(receiver.bth(), header(nth, len, None).bth);
                assert_eq!(receiver.open(&frame), Some((target, &vec![nth as u8; len][..])));
            }
        }
    }

    #[test]
    fn only_a_plain_write_leads_a_train_and_one_that_asks_for_an_ack_joins_none() {
        let plain = header(0, 8, None);
        let unreliable = Header::new(Service::Uc, Qpn::new(7), Psn::new(0), plain.operation);
        for other in [
            frame([7; 16].into(), &plain, &[0; 8]),
            frame(IPV4, &plain, &[0; 12]),
            frame(IPV4, &header(0, 7, None), &[0; 7]),
            frame(IPV4, &header(0, 8, Some(1)), &[0; 8]),
            frame(IPV4, &unreliable, &[0; 8]),
        ] {
            assert!(Train::like(&other).is_none());
        }
        let asking = Header { bth: Bth { ack_request: true, ..plain.bth }, ..plain };
        let mut train = Train::like(&frame(IPV4, &asking, &[0; 8])).unwrap();
        assert!({ train }.open(&frame(IPV4, &asking, &[0; 8])).is_none());
        assert!(train.open(&frame(IPV4, &plain, &[0; 8])).is_some());
    }
}
