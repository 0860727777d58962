//! Reads a socket, and turns each segment back into the frame that it came in.

use anyrdma_protocol::wire::Reframer;
use anyrdma_protocol::wire::ip::{Envelope, Marking};

use super::Socket;
use crate::link::{Inlet, RECEIVE_BATCH};

/// Room for the first segment's headers. Later segments' go over the end of the one before.
const HEADROOM: usize = Envelope::MAX_LEN;

pub(crate) struct Receiver {
    pub(super) socket: Socket,
    buffer: Box<[u8]>,
    reframer: Reframer,
}

impl Receiver {
    pub(super) fn new(socket: Socket, reframer: Reframer) -> Self {
        let buffer = vec![0; HEADROOM + usize::from(u16::MAX)].into();
        Self { socket, buffer, reframer }
    }

    pub(crate) fn descriptor(&self) -> std::os::fd::RawFd {
        self.socket.descriptor()
    }

    /// Throws away what came for the socket's last owner.
    pub(super) fn discard_all(&mut self) {
        (0..1 << 16).take_while(|_| self.socket.receive(&mut []).is_ok()).for_each(drop);
    }

    /// Delivers a batch of packets, and returns its size.
    #[inline]
    pub(crate) fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        let mut count = 0;
        while count < RECEIVE_BATCH
            && let Ok((len, source_port, headers)) =
                self.socket.receive(&mut self.buffer[HEADROOM..])
        {
            count += len.div_ceil(headers.segment).max(1);
            let envelope = Envelope::new(([0; 6], headers.source), ([0; 6], headers.destination));
            let Some(envelope) = envelope.filter(|_| len > 0) else {
                inlet.counters.dropped_malformed += 1;
                continue;
            };
            let marking = Marking { source_port, traffic_class: headers.traffic_class };
            // A socket numbers the segments of a burst from 0.
            let mut next_id = 0;
            for start in (HEADROOM..HEADROOM + len).step_by(headers.segment) {
                let end = (start + headers.segment).min(HEADROOM + len);
                let frame = &mut self.buffer[start - envelope.header_len()..end];
                let id = self.reframer.reframe(&envelope, marking, frame, next_id);
                next_id = id.unwrap_or(next_id).wrapping_add(1);
                inlet.reframed(frame, id.is_some());
            }
        }
        count
    }
}
