//! Reads a socket, and turns each segment back into the frame that it came in.

use anyrdma_protocol::roce::IncomingRun;
use anyrdma_protocol::wire::Reframer;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::roce::{PORT, Run};

use super::Socket;
use crate::link::{Inlet, RECEIVE_BATCH};

/// Room for the first segment's headers. Later segments' go over the end of the one before.
const HEADROOM: usize = Envelope::MAX_LEN;

pub(crate) struct Receiver {
    pub(crate) socket: Socket,
    pub(crate) port: u16,
    buffer: Box<[u8]>,
    reframer: Reframer,
}

impl Receiver {
    /// For a socket on `port`, which is RoCEv2's or Unified Bus's.
    pub(super) fn new(socket: Socket, port: u16) -> Self {
        let buffer = vec![0; HEADROOM + usize::from(u16::MAX)].into();
        let reframer = if port == PORT { Reframer::default() } else { Reframer::for_ub() };
        Self { socket, port, buffer, reframer }
    }

    pub(crate) fn descriptor(&self) -> std::os::fd::RawFd {
        self.socket.descriptor()
    }

    /// Throws away what came for the socket's last owner.
    pub(super) fn discard_all(&mut self) {
        (0..1 << 16).take_while(|_| self.socket.receive(&mut []).is_ok()).for_each(drop);
    }

    /// Delivers a batch of packets, and returns its size.
    #[inline(never)]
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
            let (mut start, mut next_id) = (HEADROOM, 0);
            while start < HEADROOM + len {
                let end = (start + headers.segment).min(HEADROOM + len);
                let (done, rest) = self.buffer[..HEADROOM + len].split_at_mut(end);
                let frame = &mut done[start - envelope.header_len()..];
                let id = self.reframer.reframe(&envelope, marking, frame, next_id);
                inlet.reframed(frame, id.is_some());
                let run = id
                    .filter(|_| self.port == PORT && !rest.is_empty())
                    .and_then(|id| Run::after(&envelope, source_port, id, &done[start..]));
                let taken = run.map_or(0, |run| {
                    let ((source, to), traffic_class) =
                        (envelope.addresses(), marking.traffic_class);
                    inlet.run(
                        to,
                        IncomingRun {
                            bth: run.bth,
                            source,
                            traffic_class,
                            payloads: run.payloads(rest),
                        },
                    )
                });
                next_id = id.unwrap_or(next_id).wrapping_add(1 + taken as u16);
                start = end + taken as usize * headers.segment;
            }
        }
        count
    }
}
