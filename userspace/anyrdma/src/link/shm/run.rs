//! Takes the middle of a long RC message from a ring in one go, with no header parsed.
//!
//! Each ICRC must hold for the outer headers of the frame that leads the run, so a follower's own are
//! not read. Nor is its congestion mark, which nothing sets in a ring.

use anyrdma_protocol::memory::Payloads;
use anyrdma_protocol::wire::ip::{Datagram, Envelope};
use anyrdma_protocol::wire::roce::{self, Bth, Run};

use super::ring::{Reader, Record};
use crate::link::Inlet;
use crate::memory::{SharedMemory, is_made_of_crc_blocks};

/// What the packets that may follow a frame have in common with it.
pub(super) struct Lead {
    envelope: Envelope,
    source_port: u16,
    traffic_class: u8,
    /// The next packet's.
    bth: Bth,
    payload_len: usize,
}

impl Lead {
    #[inline(never)]
    pub(super) fn of(frame: &[u8]) -> Option<Self> {
        let datagram = Datagram::parse_ethernet(frame.into()).ok();
        let Datagram { source, destination, source_port, traffic_class, payload, .. } =
            datagram.filter(|datagram| datagram.destination_port == roce::PORT)?;
        let envelope = Envelope::new(([0; 6], source), ([0; 6], destination))?;
        let Run { bth, payload_len, .. } = Run::after(&envelope, source_port, 0, payload.head())?;
        is_made_of_crc_blocks(payload_len).then_some(Self {
            envelope,
            source_port,
            traffic_class,
            bth,
            payload_len,
        })
    }

    /// Delivers the frames that continue its message, up to about `budget` bytes. Returns their bytes.
    #[inline(never)]
    pub(super) fn follow(
        &self,
        (memory, reader, record): (&SharedMemory, &mut Reader, &mut Record),
        budget: usize,
        inlet: &mut Inlet<'_>,
    ) -> usize {
        let (run, len) = (self.run(), self.frame_len());
        let frames = reader.alike(memory, len).take(budget.div_ceil(len));
        let followers = Followers { run, memory, frames, record };
        let taken = inlet.run(run, self.traffic_class, followers) as usize;
        reader.skip(taken, len);
        taken * len
    }

    fn run(&self) -> Run<'_> {
        let Self { ref envelope, source_port, bth, payload_len, .. } = *self;
        Run { envelope, source_port, ip_id: 0, bth, payload_len }
    }

    fn frame_len(&self) -> usize {
        self.envelope.header_len() + self.run().datagram_len()
    }
}

struct Followers<'a, F> {
    run: Run<'a>,
    memory: &'a SharedMemory,
    /// Their offsets.
    frames: F,
    record: &'a mut Record,
}

impl<F: Iterator<Item = usize>> Payloads for Followers<'_, F> {
    #[inline]
    fn offer(self, most: u32, mut take: impl FnMut(u32, &[u8]) -> bool) -> u32 {
        let Self { run, memory, frames, record } = self;
        let payload = record.lines(run.payload_len);
        let packets = (0..most).zip(frames).zip(run.unnumbered());
        let taken = packets.take_while(|&((nth, frame), (bth, crc))| {
            let start = frame + run.envelope.header_len() + Bth::LEN;
            if !bytes_before(memory, start).ends_with(&bth) {
                return false;
            }
            let icrc = memory.read_with_crc(start, payload, crc).to_le_bytes();
            bytes_before(memory, start + payload.len() + icrc.len()).ends_with(&icrc)
                && !memory.has_faulted()
                && take(nth, payload)
        });
        taken.count() as u32
    }
}

/// A copy of fewer would be slower.
#[inline(always)]
fn bytes_before(memory: &SharedMemory, end: usize) -> [u8; 16] {
    let mut bytes = [0; _];
    memory.read(end - bytes.len(), &mut bytes);
    bytes
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::convert::Infallible;
    use std::net::IpAddr;
    use std::os::fd::AsFd;

    use anyrdma_protocol::wire::ip::Marking;
    use anyrdma_protocol::wire::roce::{Header, Operation, Outgoing, Position, Psn, Qpn, Service};

    use super::super::layout::Ring;
    use super::super::ring::{PREFIX, Writer, record_len};
    use super::*;

    const RING: Ring = Ring { head: 0, tray: 64, tail: 256, bytes: 4096, size: 1 << 15 };

    /// Sends middle packets with these PSNs, each filled with its own. After `meddle` has had the
    /// offset and the length of the third frame, returns the fillings of the run behind the first.
    fn followers(
        ip: IpAddr,
        psns: &[u32],
        meddle: impl Fn(&SharedMemory, usize, usize),
    ) -> Vec<u8> {
        let file = tempfile::tempfile().unwrap();
        file.set_len((RING.bytes + RING.size) as u64).unwrap();
        let memory = &SharedMemory::map(file.as_fd(), RING.bytes + RING.size).unwrap();
        let (mut reader, mut writer) = (Reader::start(memory, RING), Writer::resume(memory, RING));
        let (envelope, record) =
            (Envelope::new(([2; 6], ip), ([4; 6], ip)).unwrap(), &mut Record::new());
        let write = Operation::Write { position: Position::Middle, target: None, immediate: None };
        let mut len = 0;
        for &psn in psns {
            let header = Header::new(Service::Rc, Qpn::new(7), Psn::new(psn), write);
            let outgoing = Outgoing::new(&envelope, &header, 4096);
            len = outgoing.frame_len();
            let marking = Marking { source_port: 9, traffic_class: 2 };
            let Ok(()) = outgoing.emit(&mut record.frame(len).into(), marking, |part| {
                part.fill(psn as u8);
                Ok::<_, Infallible>(())
            });
            writer.push(memory, record, len);
        }
        writer.publish(memory);
        meddle(memory, RING.bytes + 2 * record_len(len) + PREFIX, len);

        reader.look(memory);
        let lead = Lead::of(reader.pop(memory, record).unwrap().unwrap().bytes).unwrap();
        let (frames, mut fillings) = (reader.alike(memory, lead.frame_len()), Vec::new());
        Followers { run: lead.run(), memory, frames, record }.offer(u32::MAX, |_, payload| {
            assert!(payload == [payload[0]; 4096]);
            fillings.push(payload[0]);
            true
        });
        fillings
    }

    #[test]
    fn a_run_crosses_the_psn_wrap_and_ends_at_a_gap_or_a_wrong_bit() {
        for ip in [IpAddr::from([7; 4]), [7; 16].into()] {
            assert_eq!(followers(ip, &[0xFF_FFFE, 0xFF_FFFF, 0, 1], |_, _, _| ()), [255, 0, 1]);
            assert_eq!(followers(ip, &[1, 2, 3, 5, 6], |_, _, _| ()), [2, 3]);
            // The ICRC, the payload's ends, the PSN, the ACK request and the opcode.
            for from_end in [1, 4, 5, 4100, 4101, 4104, 4112] {
                let flip = |memory: &SharedMemory, frame: usize, len: usize| {
                    let (offset, mut byte) = (frame + len - from_end, [0]);
                    memory.read(offset, &mut byte);
                    memory.write(offset, &[byte[0] ^ 0x80]);
                };
                assert_eq!(followers(ip, &[1, 2, 3, 4], flip), [2], "{from_end}");
            }
        }
    }
}
