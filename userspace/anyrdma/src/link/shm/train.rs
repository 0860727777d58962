//! Moves a train of short WRITEs into or out of a ring, many in one copy.

use std::convert::Infallible;

use anyrdma_protocol::memory::Source;
use anyrdma_protocol::roce::{IncomingRun, Remote, Transmit};
use anyrdma_protocol::wire::ip::{Datagram, Envelope, Marking};
use anyrdma_protocol::wire::roce::{Bth, Train};

use super::SOURCE_PORT;
use super::ring::{Reader, Record};
use crate::link::{Inlet, Packet};
use crate::memory::{HostMemory, SharedMemory};

/// The train that starts with `first`, whose frame has `len` bytes.
#[inline(always)]
pub(super) fn like(
    record: &mut Record,
    len: usize,
    (envelope, first): (&Envelope, &Transmit<'_>),
) -> Option<Train> {
    let marking = Marking { source_port: SOURCE_PORT, traffic_class: first.traffic_class };
    let (pattern, outgoing) = (record.frame(len), first.outgoing(envelope));
    let Ok(()) = outgoing.emit_with_crc(pattern, marking, |_, crc| Ok::<_, Infallible>(crc));
    Train::like(pattern)
}

/// Builds as many of `writes` as `record` holds, up to one whose payload is gone. Returns how many.
#[inline(always)]
pub(super) fn build<'a>(
    record: &mut Record,
    (train, len): (&mut Train, usize),
    writes: impl Iterator<Item = (Remote, Source<'a>)>,
) -> usize {
    let mut count = 0;
    for (frame, (Remote { address, key }, mut payload)) in record.frames(len).zip(writes) {
        if payload.read(&HostMemory, train.stamp(frame, address, key)).is_err() {
            break;
        }
        count += 1;
    }
    let (records, stride, offset) = record.filled(len, count);
    train.seal_each(records, stride, offset);
    count
}

/// Delivers the WRITEs that follow the short frame in `record`, which has `len` bytes. Returns how many.
#[inline(never)]
pub(super) fn follow(
    (memory, reader, record): (&SharedMemory, &mut Reader, &mut Record),
    len: usize,
    inlet: &mut Inlet<'_>,
) -> usize {
    let lead = record.frame(len);
    let Some(mut train) = Train::after(lead) else { return 0 };
    let Some(datagram) = Datagram::parse_usual(lead) else { return 0 };
    let Datagram { source, destination, traffic_class, .. } = datagram;
    let transport = len - datagram.payload.len();
    // Only a real follower is worth the copy of all that wait.
    let (bth, found) = (train.bth(), &mut [0; Bth::LEN]);
    let Some(next) = reader.alike(memory, len).next() else { return 0 };
    memory.read(next + transport, found);
    if Bth::parse(found) != bth {
        return 0;
    }
    let payloads = reader.peek(memory, record, len).map_while(|it| train.open(it));
    let taken = inlet.train(destination, IncomingRun { bth, source, traffic_class, payloads });
    reader.skip(taken as usize, len);
    taken as usize
}
