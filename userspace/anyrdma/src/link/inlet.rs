//! From a received frame to the protocol that it belongs to.

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::{Device, Incoming};
use anyrdma_protocol::wire::ip::Datagram;
use anyrdma_protocol::wire::roce::{self, Packet};
use anyrdma_protocol::wire::{Chunks, Malformed};

use super::LinkCounters;
use crate::capture::Capture;
use crate::memory::HostMemory;

/// Takes one batch of frames.
pub(crate) struct Inlet<'a> {
    pub(super) now: Instant,
    pub(super) device: &'a mut Device,
    pub(super) capture: &'a mut Capture,
    pub(super) counters: &'a mut LinkCounters,
}

impl Inlet<'_> {
    /// Delivers an Ethernet frame, or counts why not.
    #[inline]
    pub(super) fn frame(&mut self, frame: Chunks<'_>) {
        self.capture.record(frame);
        if self.deliver(frame).is_err() {
            self.counters.dropped_malformed += 1;
        }
    }

    #[inline]
    fn deliver(&mut self, frame: Chunks<'_>) -> Result<(), Malformed> {
        let datagram = Datagram::parse_ethernet(frame)?;
        if datagram.destination_port != roce::PORT {
            self.counters.dropped_unsupported += 1;
            return Ok(());
        }
        let packet = Packet::parse(&datagram)?;
        if roce::has_valid_icrc(&datagram) {
            self.device.handle_packet(self.now, &Incoming::new(&datagram, packet), &mut HostMemory);
        } else {
            self.counters.dropped_bad_icrc += 1;
        }
        Ok(())
    }
}
