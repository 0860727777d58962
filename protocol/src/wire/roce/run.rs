//! Packets from the middle of one message, side by side as a socket takes and gives them.

use anyrdma_crc::{Effect, crc32};

use super::{Bth, PORT, Psn};
use crate::wire::envelope::{IP, IPV4_END, IPV4_ID};
use crate::wire::ip::Envelope;
use crate::wire::seal::{ICRC_LEN, Seal};

const AFTER_ID: usize = IPV4_END + Bth::LEN - (IPV4_ID + 2);
static ID_EFFECTS: [Effect; 2] = [Effect::before(AFTER_ID + 1), Effect::before(AFTER_ID)];
static PSN_EFFECTS: [Effect; 3] = [Effect::before(2), Effect::before(1), Effect::before(0)];

/// Equal packets with rising PSNs and IPv4 IDs, which have no header but the BTH.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    /// The outer headers, which the ICRC covers.
    pub envelope: &'a Envelope,
    /// The UDP source port.
    pub source_port: u16,
    /// The first packet's IPv4 ID.
    pub ip_id: u16,
    /// The first packet's header.
    pub bth: Bth,
    /// Each packet's payload, which needs no padding.
    pub payload_len: usize,
}

impl<'a> Run<'a> {
    /// The run that would follow the UDP payload `last`, if that is from the middle of an RC message.
    #[inline]
    pub fn after(
        envelope: &'a Envelope,
        source_port: u16,
        ip_id: u16,
        last: &[u8],
    ) -> Option<Self> {
        let bth = Some(Bth::parse(last.first_chunk()?)).filter(|bth| bth.opcode.is_rc_middle())?;
        Some(Self {
            envelope,
            source_port,
            ip_id: ip_id.wrapping_add(1),
            bth: Bth { psn: Psn::new(bth.psn.get() + 1), ack_request: false, ..bth },
            payload_len: last.len().checked_sub(Bth::LEN + ICRC_LEN)?,
        })
    }

    /// The length of each UDP payload.
    pub fn datagram_len(&self) -> usize {
        Bth::LEN + self.payload_len + ICRC_LEN
    }

    /// Fills `out` with as many UDP payloads as fit. `read_payload` is called once for each.
    #[inline]
    pub fn emit<E>(
        self,
        out: &mut [u8],
        mut read_payload: impl FnMut(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.emit_with_crc(out, |payload, crc| read_payload(payload).map(|()| crc32(crc, payload)))
    }

    /// The same, where `carry` also continues the CRC-32 that it gets over the payload that it reads.
    #[inline]
    pub fn emit_with_crc<E>(
        self,
        out: &mut [u8],
        mut carry: impl FnMut(&mut [u8], u32) -> Result<u32, E>,
    ) -> Result<(), E> {
        for (datagram, (bth, seal)) in out.chunks_exact_mut(self.datagram_len()).zip(self.heads()) {
            let (header, rest) = datagram.split_at_mut(Bth::LEN);
            let (payload, icrc) = rest.split_at_mut(self.payload_len);
            header.copy_from_slice(&bth);
            icrc.copy_from_slice(&carry(payload, seal.initial)?.to_le_bytes());
        }
        Ok(())
    }

    /// The payloads of the UDP payloads in `bytes`, for as long as those are its packets and intact.
    /// Each is checked only when it is asked for.
    #[inline]
    pub fn payloads(self, bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
        let datagrams = bytes.chunks_exact(self.datagram_len());
        datagrams.zip(self.heads()).map_while(|(datagram, (bth, seal))| {
            let (payload, icrc) = datagram.strip_prefix(&bth)?.split_last_chunk()?;
            (crc32(seal.initial, payload).to_le_bytes() == *icrc).then_some(payload)
        })
    }

    /// Each packet's BTH, and its seal with all headers taken in. Those differ only in five bytes,
    /// whose effects are looked up: a CRC over fields that have only just been written stalls.
    #[inline]
    fn heads(self) -> impl Iterator<Item = ([u8; Bth::LEN], Seal)> + use<> {
        let (transport, is_ipv4) = (self.envelope.header_len(), self.envelope.is_ipv4());
        let mut buffer = [0; Envelope::MAX_LEN + Bth::LEN];
        let masked = &mut buffer[..transport + Bth::LEN];
        self.envelope.emit_masked(masked, transport + self.datagram_len(), self.source_port, PORT);
        masked[transport..].copy_from_slice(&Bth { psn: Psn::new(0), ..self.bth }.to_bytes(0));
        Seal::ROCE.swap_variant(&mut masked[transport..], 0xFF);
        let (common, Self { ip_id, bth, .. }) = (Seal::ROCE.after(&masked[IP..]), self);
        (0..=u16::MAX).map(move |nth| {
            let bth = Bth { psn: Psn::new(bth.psn.get() + u32::from(nth)), ..bth };
            let id = if is_ipv4 { ip_id.wrapping_add(nth) } else { 0 };
            let [_, psn @ ..] = bth.psn.get().to_be_bytes();
            let change = Effect::of(&ID_EFFECTS, id.to_be_bytes()) ^ Effect::of(&PSN_EFFECTS, psn);
            (bth.to_bytes(0), common.changed_by(change))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::wire::ip::Marking;
    use crate::wire::roce::{Header, Operation, Outgoing, Position, Qpn, Service};

    #[test]
    fn a_run_is_its_packets_one_by_one_across_the_psn_wrap_and_ends_at_any_wrong_bit() {
        let fill = |random: &mut fastrand::Rng, part: &mut [u8]| {
            random.fill(part);
            Ok::<_, Infallible>(())
        };
        for addresses in [["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]] {
            let [from, to] = addresses.map(|ip| ([0; 6], ip.parse().unwrap()));
            let envelope = &Envelope::new(from, to).unwrap();
            let middle =
                Operation::Write { position: Position::Middle, target: None, immediate: None };
            let header = |nth: u16| {
                Header::new(Service::Rc, Qpn::new(7), Psn::of(u64::from(nth) + 0xFF_FFFE), middle)
            };
            let run = Run {
                envelope,
                source_port: 50_000,
                ip_id: 0xFE,
                bth: header(0).bth,
                payload_len: 256,
            };
            let (mut out, mut random) =
                (vec![0; 5 * run.datagram_len()], fastrand::Rng::with_seed(1));
            let Ok(()) = run.emit(&mut out, |part| fill(&mut random, part));

            random.seed(1);
            for (datagram, nth) in out.chunks(run.datagram_len()).zip(0..) {
                let header = header(nth);
                let single = Outgoing::new(envelope, &header, 256).with_ip_id(0xFE + nth);
                let mut frame = vec![0; single.frame_len()];
                let marking = Marking { source_port: 50_000, traffic_class: 0x62 };
                let Ok(()) = single.emit(&mut frame.as_mut_slice().into(), marking, |part| {
                    fill(&mut random, part)
                });
                assert_eq!(datagram, &frame[envelope.header_len()..]);
            }

            let (first, rest) = out.split_at_mut(run.datagram_len());
            let after = Run::after(envelope, 50_000, 0xFE, first).unwrap();
            let payloads = rest.chunks(run.datagram_len()).map(|it| &it[Bth::LEN..][..256]);
            assert!(after.payloads(rest).eq(payloads));
            for bit in 0..8 * rest.len() {
                rest[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(after.payloads(rest).count(), bit / 8 / run.datagram_len());
                rest[bit / 8] ^= 1 << (bit % 8);
            }
        }
    }
}
