//! Packets from the middle of one message, built side by side for a socket that adds their outer headers.

use super::{Bth, PORT, Psn};
use crate::wire::envelope::IP;
use crate::wire::ip::Envelope;
use crate::wire::seal::{ICRC_LEN, Seal};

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

impl Run<'_> {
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
        let (len, transport) = (self.datagram_len(), self.envelope.header_len());
        let Self { envelope, source_port, mut ip_id, mut bth, .. } = self;
        let mut buffer = [0; Envelope::MAX_LEN + Bth::LEN];
        let masked = &mut buffer[..transport + Bth::LEN];
        envelope.emit_masked(masked, transport + len, source_port, PORT);
        for datagram in out.chunks_exact_mut(len) {
            let (header, rest) = datagram.split_at_mut(Bth::LEN);
            let (payload, icrc) = rest.split_at_mut(self.payload_len);
            header.copy_from_slice(&bth.to_bytes(0));
            envelope.set_id(masked, ip_id);
            masked[transport..].copy_from_slice(&bth.to_bytes(0));
            Seal::ROCE.swap_variant(&mut masked[transport..], 0xFF);
            // The copy comes between, since a CRC of fields that have only just been written stalls.
            read_payload(payload)?;
            icrc.copy_from_slice(&Seal::ROCE.compute([&masked[IP..], payload].into_iter()));
            (ip_id, bth.psn) = (ip_id.wrapping_add(1), Psn::new(bth.psn.get() + 1));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::wire::ip::Marking;
    use crate::wire::roce::{Header, Operation, Outgoing, Position, Qpn, Service};

    #[test]
    fn a_run_is_its_packets_built_one_by_one_also_across_the_psn_wrap() {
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
                ip_id: 3,
                bth: header(0).bth,
                payload_len: 256,
            };
            let (mut out, mut random) =
                (vec![0; 5 * run.datagram_len()], fastrand::Rng::with_seed(1));
            let Ok(()) = run.emit(&mut out, |part| fill(&mut random, part));

            random.seed(1);
            for (datagram, nth) in out.chunks(run.datagram_len()).zip(0..) {
                let header = header(nth);
                let single = Outgoing::new(envelope, &header, 256).with_ip_id(3 + nth);
                let mut frame = vec![0; single.frame_len()];
                let marking = Marking { source_port: 50_000, traffic_class: 0x62 };
                let Ok(()) = single.emit(&mut frame.as_mut_slice().into(), marking, |part| {
                    fill(&mut random, part)
                });
                assert_eq!(datagram, &frame[envelope.header_len()..]);
            }
        }
    }
}
