//! Takes the middle of a long message from a ring in one go. Its headers are compared, not parsed.

use anyrdma_protocol::memory::Payloads;
use anyrdma_protocol::roce::IncomingRun;
use anyrdma_protocol::ub;
use anyrdma_protocol::wire::ip::Datagram;
use anyrdma_protocol::wire::roce::{self, Mtu};
use anyrdma_protocol::wire::{self, Sealed, restamp};

use super::ring::{ETHERNET, ICRC, Reader, Record};
use crate::link::{Inlet, MAX_FRAME};
use crate::memory::{SharedMemory, is_made_of_crc_blocks};

const MAX_HEADERS: usize = MAX_FRAME - Mtu::MAX.bytes() as usize;

/// Delivers the frames that continue the message of the long one in `record`, which has `len` bytes
/// and a sound ICRC. That is up to about `budget` bytes, and it returns how many.
#[inline(never)]
pub(super) fn follow(
    (memory, reader, record): (&SharedMemory, &mut Reader, &mut Record),
    len: usize,
    budget: usize,
    inlet: &mut Inlet<'_>,
) -> usize {
    let (frames, lead) = (reader.alike(memory, len).take(budget.div_ceil(len)), record.frame(len));
    let Ok(datagram) = &Datagram::parse_ethernet((&*lead).into()) else { return 0 };
    let Datagram { source, destination, traffic_class, ip_header, udp_header, .. } = *datagram;
    let room = datagram.payload.len();
    // It must have no tag, and nothing after its datagram.
    if ETHERNET + ip_header.len() + udp_header.len() + room != len {
        return 0;
    }
    let taken = if datagram.destination_port == roce::PORT {
        let Ok(roce::Packet { header, .. }) = roce::Packet::parse(datagram) else { return 0 };
        Followers::of((lead, room), header, (memory, frames)).map(|payloads| {
            let bth = payloads.header.bth;
            inlet.run(destination, IncomingRun { bth, source, traffic_class, payloads })
        })
    } else {
        let Ok(wire::ub::Packet { header, .. }) = wire::ub::Packet::parse(datagram) else {
            return 0;
        };
        Followers::of((lead, room), header, (memory, frames)).map(|payloads| {
            let header = &{ payloads.header };
            inlet.ub_run(destination, ub::IncomingRun { header, source, traffic_class, payloads })
        })
    };
    let taken = taken.unwrap_or(0) as usize;
    reader.skip(taken, len);
    taken * len
}

/// The frames in a ring that may continue a run. They take turns in the buffer of its leader.
struct Followers<'a, H, F> {
    /// The next one's.
    header: H,
    headers: &'a mut [u8],
    payload: &'a mut [u8],
    memory: &'a SharedMemory,
    /// Their offsets.
    frames: F,
}

impl<'a, H: Sealed, F> Followers<'a, H, F> {
    /// The `lead` has this `header`, and a UDP payload of `room` bytes.
    #[inline(always)]
    fn of(
        (lead, room): (&'a mut [u8], usize),
        mut header: H,
        (memory, frames): (&'a SharedMemory, F),
    ) -> Option<Self> {
        let payload_len = header.leads_run().then(|| room - header.header_len() - ICRC)?;
        let (headers, rest) = lead.split_at_mut(lead.len() - ICRC - payload_len);
        header.advance(payload_len);
        let is_fit = is_made_of_crc_blocks(payload_len) && headers.len() <= MAX_HEADERS;
        is_fit.then(|| Self { header, headers, payload: &mut rest[..payload_len], memory, frames })
    }
}

impl<H: Sealed, F: Iterator<Item = usize>> Payloads for Followers<'_, H, F> {
    #[inline]
    fn offer(self, most: u32, mut take: impl FnMut(u32, &[u8]) -> bool) -> u32 {
        let Self { mut header, headers, payload, memory, frames } = self;
        let found = &mut [0; MAX_HEADERS][..headers.len()];
        let taken = (0..most).zip(frames).take_while(|&(nth, frame)| {
            let (start, crc) = (frame + headers.len(), restamp(headers, &header));
            header.advance(payload.len());
            memory.read(frame, found);
            found == headers
                && memory.read_with_crc(start, payload, crc)
                    == u64::from_le(memory.load(start + payload.len())) as u32
                && !memory.has_faulted()
                && take(nth, payload)
        });
        taken.count() as u32
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::convert::Infallible;
    use std::net::IpAddr;
    use std::os::fd::AsFd;

    use anyrdma_protocol::wire::Outgoing;
    use anyrdma_protocol::wire::ip::{Envelope, Marking};
    use anyrdma_protocol::wire::roce::{Header, Operation, Position, Psn, Qpn, Service};

    use super::super::layout::Ring;
    use super::super::ring::Writer;
    use super::*;

    const RING: Ring = Ring { head: 0, tray: 64, tail: 256, bytes: 4096, size: 1 << 15 };
    const PAYLOAD: usize = 4096;

    /// Sends middle packets with these PSNs, each filled with its own, and may flip a bit of the third
    /// frame. Returns the fillings of the run behind the first.
    fn followers(ip: IpAddr, psns: &[u32], flip_from_end: Option<usize>) -> Vec<u8> {
        let file = tempfile::tempfile().unwrap();
        file.set_len((RING.bytes + RING.size) as u64).unwrap();
        let memory = &SharedMemory::map(file.as_fd(), RING.bytes + RING.size).unwrap();
        let (mut reader, mut writer) = (Reader::start(memory, RING), Writer::resume(memory, RING));
        let (envelope, record) =
            (Envelope::new(([2; 6], ip), ([4; 6], ip)).unwrap(), &mut Record::new());
        let write = Operation::Write { position: Position::Middle, target: None, immediate: None };
        let header = |psn| Header::new(Service::Rc, Qpn::new(7), Psn::new(psn), write);
        let len = Outgoing::new(&envelope, &header(0), PAYLOAD).frame_len();
        for (nth, &psn) in psns.iter().enumerate() {
            let (frame, marking) =
                (record.frame(len), Marking { source_port: 9, traffic_class: 2 });
            let Ok(()) = Outgoing::new(&envelope, &header(psn), PAYLOAD).emit(
                &mut (&mut *frame).into(),
                marking,
                |part| {
                    part.fill(psn as u8);
                    Ok::<_, Infallible>(())
                },
            );
            flip_from_end.filter(|_| nth == 2).into_iter().for_each(|at| frame[len - at] ^= 0x80);
            writer.push(memory, record, len);
        }
        writer.publish(memory);

        reader.look(memory);
        reader.pop(memory, record).unwrap().unwrap();
        let lead = (record.frame(len), header(0).header_len() + PAYLOAD + ICRC);
        let followers = Followers::of(lead, header(psns[0]), (memory, reader.alike(memory, len)));
        let mut fillings = Vec::new();
        followers.unwrap().offer(u32::MAX, |_, payload| {
            assert!(payload == [payload[0]; PAYLOAD]);
            fillings.push(payload[0]);
            true
        });
        fillings
    }

    #[test]
    fn a_run_crosses_the_psn_wrap_and_ends_at_a_gap_or_a_wrong_bit() {
        for (ip, headers) in [(IpAddr::from([7; 4]), 54), ([7; 16].into(), 74)] {
            assert_eq!(followers(ip, &[0xFF_FFFE, 0xFF_FFFF, 0, 1], None), [255, 0, 1]);
            assert_eq!(followers(ip, &[1, 2, 3, 5, 6], None), [2, 3]);
            // The ICRC, the payload's ends, and every byte of the headers.
            for from_end in [1, 4, 5].into_iter().chain((0..=headers).map(|at| ICRC + PAYLOAD + at))
            {
                assert_eq!(followers(ip, &[1, 2, 3, 4], Some(from_end)), [2], "{from_end}");
            }
        }
    }
}
