//! Puts back the headers that a UDP socket took off, and checks the ICRC that covers them.
//!
//! A socket shows all that the ICRC covers but the IPv4 ID. A CRC is linear, so the difference
//! between the right ICRC and the one for a guessed ID, run backwards to the ID's place, is the
//! error of the guess. If that is wider than the ID's 16 bits, the packet is damaged.

use anyrdma_crc::{crc32, multiply, rewind};

use super::seal::{ICRC_LEN, Seal};
use crate::wire::envelope::{IP, IPV4_ID};
use crate::wire::ip::{Envelope, Marking};

/// Rebuilds the frames of the datagrams from one socket, by default RoCEv2's.
#[derive(Debug)]
pub struct Reframer {
    seal: Seal,
    /// The last distance that was run backwards, in bytes, and the factor that does so.
    rewind: Option<(usize, u32)>,
}

impl Default for Reframer {
    fn default() -> Self {
        Self { seal: Seal::ROCE, rewind: None }
    }
}

impl Reframer {
    /// One for Unified Bus.
    pub fn for_ub() -> Self {
        Self { seal: Seal::UB, rewind: None }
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
        let id = self.find_id(envelope, frame, guess);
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

    fn rewind(&mut self, bytes: usize) -> u32 {
        self.rewind.take_if(|cached| cached.0 != bytes);
        self.rewind.get_or_insert_with(|| (bytes, rewind(bytes))).1
    }
}
