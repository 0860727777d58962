//! Puts back the headers that a UDP socket took off, and checks the ICRC that covers them.
//!
//! A socket shows all that the ICRC covers but the IPv4 ID. A CRC is linear, so the difference
//! between the right ICRC and the one for a guessed ID, run backwards to the ID's place, is the
//! error of the guess. If that is wider than the ID's 16 bits, the packet is damaged.

use anyrdma_crc::{crc32, multiply, rewind};

use super::seal::{ICRC_LEN, Seal};
use crate::wire::envelope::{IP, IPV4_ID};
use crate::wire::ip::{DSCP_TRIMMED, Envelope, Marking};
use crate::wire::sounding::Sounding;

/// Rebuilds the frames of the datagrams from one socket, by default RoCEv2's.
#[derive(Debug)]
pub struct Reframer {
    seal: Seal,
    /// The last distance that was run backwards, in bytes, and the factor that does so.
    rewind: Option<(usize, u32)>,
    /// The ICRC of the last datagram with the DSCP of trimmed ones, if an ID was found for it.
    last_fit: Option<[u8; ICRC_LEN]>,
}

impl Default for Reframer {
    fn default() -> Self {
        Self { seal: Seal::ROCE, rewind: None, last_fit: None }
    }
}

impl Reframer {
    /// One for Unified Bus.
    pub fn for_ub() -> Self {
        Self { seal: Seal::UB, ..Self::default() }
    }

    /// `frame` is a UDP payload behind [`header_len`](Envelope::header_len) spare bytes, which
    /// get the headers. Returns the IPv4 ID that makes the ICRC right, or `None` if none does.
    ///
    /// A right `guess` of the ID is faster. With the ID unknown, 16 bits of the ICRC guard the packet.
    #[inline]
    pub fn reframe(
        &mut self,
        envelope: &Envelope,
        marking: Marking,
        frame: &mut [u8],
        guess: u16,
    ) -> Option<u16> {
        let len = frame.len();
        if len < envelope.header_len() {
            return None;
        }
        envelope.emit_masked(frame, len, marking.source_port, self.seal.port);
        envelope.set_id(frame, guess);
        let mut id = self.find_id(envelope, frame, guess);
        if id != Some(guess) {
            id = self.unless_by_chance(id, marking, &frame[envelope.header_len()..]);
        }
        envelope.set_id(frame, id.unwrap_or(guess));
        envelope.unmask(frame, len, marking.traffic_class);
        id
    }

    #[inline]
    fn find_id(&mut self, envelope: &Envelope, frame: &mut [u8], guess: u16) -> Option<u16> {
        let (body, &mut sealed) = frame.split_last_chunk_mut::<ICRC_LEN>()?;
        let transport = envelope.header_len();
        let unmasked = self.seal.swap_variant(body.get_mut(transport..)?, 0xFF);
        let computed = crc32(self.seal.initial, &body[IP..]).to_le_bytes();
        self.seal.swap_variant(&mut body[transport..], unmasked);
        let difference = u32::from_le_bytes(computed) ^ u32::from_le_bytes(sealed);
        if difference == 0 {
            return Some(guess);
        }
        if !envelope.is_ipv4() {
            return None;
        }
        let error = multiply(difference, self.rewind(body.len() - IPV4_ID));
        Some(guess ^ u16::try_from(error).ok()?.swap_bytes())
    }

    /// Soundings and trimmed packets have no ICRC, yet some ID fits one in 65,536 of them.
    fn unless_by_chance(
        &mut self,
        id: Option<u16>,
        marking: Marking,
        payload: &[u8],
    ) -> Option<u16> {
        let id = id.filter(|_| Sounding::parse(payload).is_none());
        if marking.traffic_class >> 2 != DSCP_TRIMMED {
            return id;
        }
        // A sender may use that DSCP itself. Two fits in a row show that, unless one is a resend.
        let fit = id.and(payload.last_chunk().copied());
        let before = std::mem::replace(&mut self.last_fit, fit);
        id.filter(|_| before.is_some() && before != fit)
    }

    fn rewind(&mut self, bytes: usize) -> u32 {
        self.rewind.take_if(|cached| cached.0 != bytes);
        self.rewind.get_or_insert_with(|| (bytes, rewind(bytes))).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::sounding::Purpose;

    const TRIMMED: u8 = DSCP_TRIMMED << 2;

    fn id_of(reframer: &mut Reframer, traffic_class: u8, payload: &[u8]) -> Option<u16> {
        let host = |last| ([0; 6], [192, 0, 2, last].into());
        let envelope = Envelope::new(host(1), host(2)).unwrap();
        let mut frame = [&vec![0; envelope.header_len()], payload].concat();
        reframer.reframe(&envelope, Marking { source_port: 49152, traffic_class }, &mut frame, 0)
    }

    /// The first two of a seeded series of 16 bytes that some ID fits.
    fn fitting(reframer: &mut Reframer) -> [[u8; 16]; 2] {
        let mut random = fastrand::Rng::with_seed(1);
        let all = std::iter::repeat_with(|| random.u128(..).to_be_bytes());
        let mut fitting = all.filter(|payload| id_of(reframer, 0, payload).is_some());
        [(); 2].map(|()| fitting.next().unwrap())
    }

    #[test]
    fn a_trimmed_packet_that_fits_by_chance_is_not_whole_however_often_it_is_resent() {
        for reframer in &mut [Reframer::default(), Reframer::for_ub()] {
            let [one, other] = fitting(reframer);
            for payload in [one, one, one, [0; 16], other] {
                assert_eq!(id_of(reframer, TRIMMED, &payload), None);
            }
        }
    }

    #[test]
    fn a_sender_that_uses_the_same_dscp_loses_only_its_first_packet() {
        let reframer = &mut Reframer::default();
        let [one, other] = fitting(reframer);
        let are_whole = [one, other, one].map(|it| id_of(reframer, TRIMMED, &it).is_some());
        assert_eq!(are_whole, [false, true, true]);
    }

    #[test]
    fn no_sounding_passes_for_a_packet() {
        let reframer = &mut Reframer::default();
        // It takes every value of 16 bits of the place of the ICRC, so that one of them fits.
        let mut bytes = Sounding::query(Purpose::Knock, 7).to_bytes(0);
        for ending in 0..=u16::MAX {
            bytes[Sounding::LEN - 2..].copy_from_slice(&ending.to_be_bytes());
            assert_eq!(id_of(reframer, 0, &bytes), None);
        }
    }
}
