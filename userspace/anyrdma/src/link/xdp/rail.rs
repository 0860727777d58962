//! One interface of the link: its XDP program, and its sockets.

use std::convert::Infallible;

use anyrdma_protocol::Instant;

use super::responder::Responder;
use super::{Program, Receiver, Transmitter, XdpMode};
use crate::host::Interface;
use crate::link::{Inlet, LinkCounters};
use crate::share::name::Mailbox;

pub(super) struct Rail {
    pub(super) mode: XdpMode,
    pub(super) mac: [u8; 6],
    pub(super) program: Program,
    pub(super) receivers: Vec<Receiver>,
    /// One for each thread, as far as there are queues.
    pub(super) transmitters: Vec<Transmitter>,
    pub(super) responder: Option<Box<Responder>>,
}

/// They keep other processes from the queues.
pub(super) type Claims = Vec<Mailbox>;

impl Rail {
    #[inline]
    pub(super) fn receive(&mut self, inlet: &mut Inlet<'_>) -> usize {
        self.program.forward_log();
        if self.responder.is_some() {
            return self.receive_all(inlet);
        }
        let receivers = self.receivers.iter_mut();
        receivers.map(|it| it.receive(|frame, is_verified| inlet.frame(frame, is_verified))).sum()
    }

    /// At an address of our own we also get what the kernel would have taken.
    #[inline(never)]
    fn receive_all(&mut self, inlet: &mut Inlet<'_>) -> usize {
        let Self { receivers, transmitters, responder: Some(responder), .. } = self else {
            return 0;
        };
        let mut sort = |frame: anyrdma_protocol::wire::Chunks<'_>, is_verified| match responder
            .answer(frame)
        {
            Some(reply) if reply.is_empty() => {}
            Some(reply) => {
                let Ok(()) = transmitters[0].stage(reply.len(), |frame| {
                    frame.write(0, &reply);
                    Ok::<_, Infallible>(())
                });
            }
            // Connection management comes in a single buffer.
            None if frame.head().len() == frame.len() => inlet.unchecked(frame.head()),
            None => inlet.frame(frame, is_verified),
        };
        receivers.iter_mut().map(|receiver| receiver.receive(&mut sort)).sum()
    }

    /// Returns whether any buffer has yet to come back, or the responder may stage one unasked.
    #[inline]
    pub(super) fn flush(&mut self, now: Instant) -> bool {
        let has_responder = self.responder.is_some();
        self.transmitters.iter_mut().fold(has_responder, |is_busy, it| it.flush(now) | is_busy)
    }

    pub(super) fn follow(&mut self, interface: &Interface) {
        self.mac = interface.mac;
        self.responder.iter_mut().for_each(|responder| responder.set_mac(interface.mac));
        if !interface.has_carrier {
            self.transmitters.iter_mut().for_each(Transmitter::give_up);
        }
        if let Err(error) = self.program.set_addresses(&interface.addresses) {
            tracing::warn!(
                "{}: XDP leaves a new address to the slower udp link: {error}",
                interface.name
            );
        }
    }

    pub(super) fn count(&self, counters: &mut LinkCounters) {
        self.program.count(counters);
        counters.dropped_ring_full += self.receivers.iter().map(Receiver::dropped).sum::<u64>();
        counters.dropped_link_stalled +=
            self.transmitters.iter().map(Transmitter::discarded).sum::<u64>();
    }
}
