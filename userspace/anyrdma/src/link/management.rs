//! The frame around a message of connection management.

use std::convert::Infallible;

use anyrdma_protocol::roce::cm::{Cause, Datagram};
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::roce::{Bth, Outgoing};
use anyrdma_protocol::wire::{ChunksMut, cm};

use crate::capture::Capture;

/// The BTH and the DETH.
pub(super) const HEADERS_LEN: usize = Bth::LEN + 8;
/// All that follows the UDP header.
pub(super) const PACKET_LEN: usize = HEADERS_LEN + cm::LEN + 4;

/// Builds and records it.
pub(crate) fn frame(
    datagram: &Datagram,
    source_port: u16,
    capture: &mut Capture,
) -> Result<Vec<u8>, Cause> {
    let (source, destination) = datagram.hosts;
    let envelope = Envelope::new(([0; 6], source), ([0; 6], destination)).ok_or(Cause::NoRoute)?;
    let mut frame = vec![0; envelope.header_len() + PACKET_LEN];
    let marking = Marking { source_port, traffic_class: 0 };
    let outgoing = Outgoing::new(&envelope, &datagram.header, cm::LEN);
    let Ok(()) = outgoing.emit(&mut ChunksMut::from(&mut frame[..]), marking, |payload| {
        payload.copy_from_slice(&datagram.payload);
        Ok::<_, Infallible>(())
    });
    capture.record(frame[..].into());
    Ok(frame)
}
