//! The sending half of the link: which rail and which socket a packet leaves by.

use std::convert::Infallible;
use std::ops::Range;

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::wire::ip::{Envelope, Marking};

use super::Transmitter;
use crate::capture::Capture;
use crate::host::Interface;
use crate::link::{Detours, Egress, Outline, Packet};

pub(super) struct Transmitters {
    /// For each rail, one for each thread, as far as there are queues.
    all: Vec<Transmitter>,
    /// Each rail's MAC address, and its part of `all`.
    rails: Vec<([u8; 6], Range<usize>)>,
    detours: Detours,
    /// The first of this process's 256 source ports.
    first_port: u16,
    /// The packets since this was last taken.
    pub(super) departures: usize,
}

impl Transmitters {
    pub(super) fn new(slot: u8) -> Self {
        Self {
            all: Vec::new(),
            rails: Vec::new(),
            detours: Detours::default(),
            first_port: 0xC000 | u16::from(slot) << 8,
            departures: 0,
        }
    }

    pub(super) fn add_rail(&mut self, mac: [u8; 6], more: impl IntoIterator<Item = Transmitter>) {
        let first = self.all.len();
        self.all.extend(more);
        self.rails.push((mac, first..self.all.len()));
    }

    #[inline]
    pub(super) fn source_port(&self, path: PathId) -> u16 {
        self.first_port + u16::from(path.0)
    }

    pub(super) fn follow(&mut self, interfaces: &[Interface], detours: Detours) {
        for ((mac, part), interface) in self.rails.iter_mut().zip(interfaces) {
            *mac = interface.mac;
            if !interface.has_carrier {
                self.all[part.clone()].iter_mut().for_each(Transmitter::give_up);
            }
        }
        self.detours = detours;
    }

    /// The transmitter for a path, and an envelope to take the place of its own.
    #[inline(never)]
    fn way_out(&self, envelope: &Envelope, path: usize) -> (usize, Option<Envelope>) {
        let hop = self.detours.hop(envelope.addresses().1, path);
        // An answer to a stranger goes back by the rail that it came on.
        let by_mac = || self.rails.iter().position(|(mac, _)| *mac == envelope.macs()[0]);
        let (_, part) = &self.rails[hop.map(|hop| hop.rail).or_else(by_mac).unwrap_or(0)];
        let nth = path / self.rails.len() % part.len();
        (part.start + nth, hop.map(|hop| envelope.with_macs(hop.macs)))
    }

    /// Stages a finished frame.
    pub(super) fn pass(&mut self, rail: usize, bytes: &[u8]) {
        let Ok(()) = self.all[self.rails[rail].1.start].stage(bytes.len(), |frame| {
            frame.write(0, bytes);
            Ok::<_, Infallible>(())
        });
    }

    /// Returns whether any buffer has yet to come back.
    #[inline]
    pub(super) fn flush(&mut self, now: Instant) -> bool {
        self.all.iter_mut().fold(false, |is_busy, it| it.flush(now) | is_busy)
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        self.all.iter().any(Transmitter::has_backlog)
    }

    pub(super) fn discarded(&self) -> u64 {
        self.all.iter().map(Transmitter::discarded).sum()
    }
}

impl Egress for Transmitters {
    /// A packet's path is chosen only after this.
    #[inline]
    fn has_room(&self, _: &Envelope) -> bool {
        self.all.iter().all(Transmitter::has_room)
    }

    #[inline(always)]
    fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        let Outline { path, traffic_class, frame_len, .. } = packet.outline(envelope);
        let marking = Marking { source_port: self.source_port(path), traffic_class };
        self.departures += 1;
        let (mut nth, mut envelope, detour) = (0, envelope, &mut None);
        if self.all.len() > 1 || !self.detours.0.is_empty() {
            (nth, *detour) = self.way_out(envelope, path.0.into());
            envelope = detour.as_ref().unwrap_or(envelope);
        }
        self.all[nth].stage(
            frame_len,
            #[inline(always)]
            |frame| {
                packet.emit(envelope, 0, marking, frame)?;
                capture.record(frame.as_chunks());
                Ok(())
            },
        )
    }
}
