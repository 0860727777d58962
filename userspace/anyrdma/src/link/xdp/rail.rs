//! One interface of the link: its XDP program, and what its sockets receive.

use anyrdma_protocol::wire::Chunks;

use super::greeter::Greeter;
use super::{Program, Receiver, Transmitters, XdpMode};
use crate::host::Interface;
use crate::link::{Inlet, LinkCounters};
use crate::share::name::Mailbox;

pub(super) struct Rail {
    /// Its position among the link's.
    pub(super) index: usize,
    pub(super) mode: XdpMode,
    pub(super) program: Program,
    pub(super) receivers: Vec<Receiver>,
    pub(super) greeter: Option<Box<Greeter>>,
}

/// They keep other processes from the queues.
pub(super) type Claims = Vec<Mailbox>;

impl Rail {
    #[inline]
    pub(super) fn receive(&mut self, inlet: &mut Inlet<'_>, egress: &mut Transmitters) -> usize {
        self.program.forward_log();
        if self.greeter.is_some() {
            return self.receive_all(inlet, egress);
        }
        let mut count = 0;
        for receiver in &mut self.receivers {
            let announced = receiver.receive(
                #[inline(always)]
                |frame, is_verified| inlet.frame(frame, is_verified, egress),
            );
            // Only for a caller that goes on polling, since the announcement would wake a sleeper.
            let is_early = announced == 0
                && inlet.will_return
                && receiver.receive_early(|frame| inlet.early_frame(frame));
            count += announced + usize::from(is_early);
        }
        count
    }

    /// At an address of our own we also get what the kernel would have taken.
    #[inline(never)]
    fn receive_all(&mut self, inlet: &mut Inlet<'_>, egress: &mut Transmitters) -> usize {
        let Self { index, receivers, greeter: Some(greeter), .. } = self else { return 0 };
        let mut sort = |frame: Chunks<'_>, is_verified| match greeter.answer(frame) {
            Some(reply) if reply.is_empty() => {}
            Some(reply) => {
                egress.pass(*index, &reply);
                *inlet.unflushed |= 1 << inlet.link;
            }
            // Connection management comes in a single buffer.
            None if frame.head().len() == frame.len() => {
                inlet.unsorted(frame.head(), is_verified, egress)
            }
            None => inlet.frame(frame, is_verified, egress),
        };
        receivers.iter_mut().map(|receiver| receiver.receive(&mut sort)).sum()
    }

    pub(super) fn follow(&mut self, interface: &Interface) {
        self.greeter.iter_mut().for_each(|greeter| greeter.set_mac(interface.mac));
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
    }
}
