//! From a received frame to the protocol that it belongs to.
//!
//! ```text
//! known to be ours (xdp):  frame or early_frame -> takes_send
//!                          frame -> any_frame (-> unusual_frame) -> steered -> deliver or deliver_ub
//! anything (shm):          unsorted (-> unusual_unsorted) -> sort -> deliver or deliver_ub
//! from a socket (udp):     reframed -> sort
//! ```

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::{Fault, Payloads};
use anyrdma_protocol::roce::{Device, Incoming, IncomingRun};
use anyrdma_protocol::ub::{self, WayBack};
use anyrdma_protocol::wire::ip::Datagram;
use anyrdma_protocol::wire::roce::{self, Packet, PlainSend, Reth};
use anyrdma_protocol::wire::sounding::Sounding;
use anyrdma_protocol::wire::{self, Chunks, Malformed};

use super::{Egress, LinkCounters, MAX_FRAME, NoEgress};
use crate::AllowList;
use crate::capture::Capture;
use crate::memory::HostMemory;

const MAX_STRAYS: usize = 4096;
const MAX_SOUNDINGS: usize = 64;

/// What tells our packets from the others that a shared socket brings.
pub(crate) struct Intake {
    pub(crate) slot: u8,
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) interface_mtu: u32,
    pub(crate) allow: AllowList,
    pub(crate) links: Vec<ub::Link>,
    /// Intact frames for queue pair 1 or another process, which the background thread sorts.
    pub(crate) strays: VecDeque<Vec<u8>>,
    /// Soundings for that thread too, each filled in with how it came, and with the port that it came to.
    pub(crate) soundings: Vec<(Sounding, u16)>,
}

impl Intake {
    #[inline]
    pub(crate) fn has_duties(&self) -> bool {
        !(self.strays.is_empty() && self.soundings.is_empty())
    }

    pub(crate) fn set_aside(&mut self, frame: &[u8], counters: &mut LinkCounters) {
        if self.strays.len() < MAX_STRAYS && frame.len() <= MAX_FRAME {
            self.strays.push_back(frame.to_vec());
        } else {
            counters.dropped_forwarding += 1;
        }
    }
}

/// Takes one batch of frames.
pub(crate) struct Inlet<'a> {
    pub(super) now: Instant,
    /// Whether the caller is polling, so that what it leaves now is soon picked up.
    pub(super) will_return: bool,
    /// Whether `shm` has had traffic of late, whose polls should not pay for a system call.
    pub(super) is_shm_busy: bool,
    /// The packets that all links have delivered in earlier rounds.
    pub(super) arrivals: u64,
    pub(super) device: &'a mut Device,
    pub(super) ub: Option<&'a mut ub::Device>,
    /// The index of the link that delivers.
    pub(super) link: u8,
    /// Whether a link has made a system call to look for packets.
    pub(super) has_called_kernel: bool,
    /// Whether nothing limits the rate, so that a response may leave as its request is handled.
    pub(super) may_respond: bool,
    /// A bit for each link that a flush has work for.
    pub(super) unflushed: &'a mut u8,
    pub(super) intake: &'a mut Intake,
    pub(super) capture: &'a mut Capture,
    pub(super) counters: &'a mut LinkCounters,
}

impl Inlet<'_> {
    /// Delivers an Ethernet frame that the XDP program found to be ours, or counts why not.
    #[inline(always)]
    pub(super) fn frame(&mut self, frame: Chunks<'_>, is_verified: bool, egress: &mut impl Egress) {
        self.capture.record(frame);
        let mut is_verified = is_verified;
        if !(PlainSend::may_be(frame.head()) && self.takes_send(frame.head(), &mut is_verified)) {
            self.any_frame(frame, is_verified, egress);
        }
    }

    /// Takes such a frame only if it is an intact plain SEND that needs no decision, and says whether.
    #[inline(always)]
    pub(super) fn early_frame(&mut self, frame: &[u8]) -> bool {
        !self.capture.is_on() && PlainSend::may_be(frame) && self.takes_send(frame, &mut false)
    }

    /// Notes it if the ICRC holds, so that a frame that is not taken needs no second check.
    #[inline(never)]
    fn takes_send(&mut self, frame: &[u8], is_verified: &mut bool) -> bool {
        let Some(datagram) = &Datagram::parse_usual(frame) else { return false };
        let Some(send) = &PlainSend::parse(datagram) else { return false };
        *is_verified = *is_verified || roce::has_valid_icrc(datagram);
        *is_verified && self.device.handle_plain_send(self.now, send, &mut HostMemory)
    }

    #[inline(never)]
    fn any_frame(&mut self, frame: Chunks<'_>, is_verified: bool, egress: &mut impl Egress) {
        // The first buffer of several is shorter than its headers announce.
        match &Datagram::parse_usual(frame.head()) {
            Some(datagram) if is_verified || has_valid_icrc(datagram) => {
                self.steered(frame.head(), datagram, true, egress)
            }
            _ => self.unusual_frame(frame, is_verified, egress),
        }
    }

    #[inline(never)]
    fn unusual_frame(&mut self, frame: Chunks<'_>, is_verified: bool, egress: &mut impl Egress) {
        let Ok(datagram) = &Datagram::parse_ethernet(frame) else {
            return self.counters.dropped_malformed += 1;
        };
        let is_intact = is_verified || has_valid_icrc(datagram);
        if is_intact || !self.takes_sounding(datagram) {
            self.steered(frame.head(), datagram, is_intact, egress);
        }
    }

    #[inline(always)]
    fn steered(
        &mut self,
        head: &[u8],
        datagram: &Datagram<'_>,
        is_intact: bool,
        egress: &mut impl Egress,
    ) {
        match datagram.destination_port {
            roce::PORT => self.deliver(datagram, &parse(datagram), is_intact),
            _ => self.deliver_ub(head, datagram, is_intact, egress),
        }
    }

    /// Delivers a frame from a socket, whose ICRC has been checked and which may be another's.
    #[inline]
    pub(super) fn reframed(&mut self, frame: &[u8], is_intact: bool) {
        match Datagram::parse_ethernet(frame.into()) {
            Ok(datagram) => self.sort(frame, &datagram, is_intact, &mut NoEgress),
            Err(_) => self.counters.dropped_malformed += 1,
        }
    }

    /// Delivers the packets of a run to our address `to`, as far as the device takes them together.
    /// Returns how many.
    #[inline]
    pub(super) fn run(&mut self, to: IpAddr, run: IncomingRun<impl Payloads>) -> u32 {
        match self.admits_run(run.source, to) {
            true => self.device.handle_run(self.now, run, &mut HostMemory),
            false => 0,
        }
    }

    /// The same for a train of WRITEs.
    #[inline]
    pub(super) fn train<'a>(
        &mut self,
        to: IpAddr,
        train: IncomingRun<impl Iterator<Item = (Reth, &'a [u8])>>,
    ) -> u32 {
        match self.admits_run(train.source, to) {
            true => self.device.handle_train(self.now, train, &mut HostMemory),
            false => 0,
        }
    }

    /// The same for a run of Unified Bus.
    #[inline]
    pub(super) fn ub_run(&mut self, to: IpAddr, run: ub::IncomingRun<'_, impl Payloads>) -> u32 {
        match (self.admits_run(run.source, to), &mut self.ub) {
            (true, Some(ub)) => {
                ub.handle_run(self.now, self.device.regions(), run, &mut HostMemory)
            }
            _ => 0,
        }
    }

    /// A capture needs whole frames.
    #[inline]
    fn admits_run(&self, from: IpAddr, to: IpAddr) -> bool {
        !self.capture.is_on()
            && self.intake.addresses.contains(&to)
            && self.intake.allow.admits(from)
    }

    /// Delivers a frame that may be anything, such as our copy of one in shared memory.
    #[inline(always)]
    pub(super) fn unsorted(&mut self, frame: &[u8], is_verified: bool, egress: &mut impl Egress) {
        match &Datagram::parse_usual(frame) {
            Some(datagram) if is_rdma(datagram) && (is_verified || has_valid_icrc(datagram)) => {
                self.sort(frame, datagram, true, egress)
            }
            _ => self.unusual_unsorted(frame, is_verified, egress),
        }
    }

    #[inline(never)]
    fn unusual_unsorted(&mut self, frame: &[u8], is_verified: bool, egress: &mut impl Egress) {
        match &Datagram::parse_ethernet(frame.into()) {
            Ok(datagram) if is_rdma(datagram) => {
                self.sort(frame, datagram, is_verified || has_valid_icrc(datagram), egress)
            }
            _ => self.counters.dropped_malformed += 1,
        }
    }

    #[cold]
    fn takes_sounding(&mut self, datagram: &Datagram<'_>) -> bool {
        let Some(sounding) = Sounding::parse(datagram.payload.head()) else { return false };
        let Datagram { source, source_port, destination, traffic_class, .. } = *datagram;
        if self.allows(datagram)
            && datagram.payload.len() >= sounding.min_len()
            && self.intake.soundings.len() < MAX_SOUNDINGS
        {
            let is_ours = self.intake.addresses.contains(&destination);
            let (source, mtu) = (
                SocketAddr::new(source, source_port),
                if is_ours { self.intake.interface_mtu } else { 0 },
            );
            let as_it_came = Sounding { source, destination, traffic_class, mtu, ..sounding };
            self.intake.soundings.push((as_it_came, datagram.destination_port));
        }
        true
    }

    #[inline(always)]
    fn sort(
        &mut self,
        frame: &[u8],
        datagram: &Datagram<'_>,
        is_intact: bool,
        egress: &mut impl Egress,
    ) {
        if !is_intact && self.takes_sounding(datagram) {
            return;
        }
        if datagram.destination_port != roce::PORT {
            return if self.admits(frame, datagram) {
                self.deliver_ub(frame, datagram, is_intact, egress)
            };
        }
        let incoming = parse(datagram);
        let is_stray = |it: &Incoming<'_>| it.packet.header.bth.dest_qp.slot() != self.intake.slot;
        if is_intact && incoming.as_ref().is_ok_and(is_stray) {
            self.intake.set_aside(frame, self.counters);
        } else if self.admits(frame, datagram) {
            self.deliver(datagram, &incoming, is_intact);
        }
    }

    /// `head` is the start of the frame. Answers to a stranger go back the way that it came.
    #[inline(always)]
    fn deliver_ub(
        &mut self,
        head: &[u8],
        datagram: &Datagram<'_>,
        is_intact: bool,
        egress: &mut impl Egress,
    ) {
        let Some(ub) = &mut self.ub else { return self.counters.dropped_unsupported += 1 };
        if !is_intact && let Some(rtph) = wire::ub::trimmed(datagram) {
            return ub.handle_trimmed(self.now, datagram.source, &rtph);
        }
        let packet = &mut wire::ub::Packet::default();
        match packet.read(datagram) {
            Ok(()) if !is_intact => self.counters.dropped_bad_icrc += 1,
            Ok(()) if packet.header.slot() != self.intake.slot => {
                self.counters.dropped_wrong_address += 1
            }
            Ok(()) => {
                let macs = head.as_chunks().0.first_chunk().copied().unwrap_or_default();
                let link = self.intake.links[usize::from(self.link)];
                let incoming = ub::Incoming::new(datagram, packet, WayBack { link, macs });
                let outlet = &mut Rebound {
                    // It must not take the room that RoCE waits for.
                    link: Some(self.link).filter(|_| self.may_respond && !self.device.has_data()),
                    egress,
                    capture: self.capture,
                    unflushed: self.unflushed,
                };
                let regions = self.device.regions();
                ub.handle_and_respond(self.now, regions, &incoming, &mut HostMemory, outlet);
            }
            Err(_) => self.counters.dropped_malformed += 1,
        }
    }

    /// Whether its source is on the allow-list. If not, it is counted.
    #[inline(always)]
    pub(crate) fn allows(&mut self, datagram: &Datagram<'_>) -> bool {
        let is_allowed = self.intake.allow.admits(datagram.source);
        if !is_allowed {
            self.counters.dropped_not_allowed += 1;
        }
        is_allowed
    }

    /// Whether a frame is from an allowed source, and for one of our addresses. If so, it is recorded.
    #[inline(always)]
    pub(crate) fn admits(&mut self, frame: &[u8], datagram: &Datagram<'_>) -> bool {
        if !self.allows(datagram) {
            return false;
        }
        let is_ours = self.intake.addresses.contains(&datagram.destination);
        if is_ours {
            self.capture.record_whole(frame);
        } else {
            self.counters.dropped_wrong_address += 1;
        }
        is_ours
    }

    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        datagram: &Datagram<'_>,
        incoming: &Result<Incoming<'_>, Malformed>,
        is_intact: bool,
    ) {
        if !is_intact && let Some(bth) = roce::trimmed(datagram) {
            return self.device.handle_trimmed(self.now, datagram.source, &bth);
        }
        match incoming {
            Ok(incoming) if is_intact => {
                self.device.handle_packet(self.now, incoming, &mut HostMemory)
            }
            Ok(_) => self.counters.dropped_bad_icrc += 1,
            Err(_) => self.counters.dropped_malformed += 1,
        }
    }
}

/// Takes a response while its link is still delivering the request.
struct Rebound<'a, E> {
    link: Option<u8>,
    egress: &'a mut E,
    capture: &'a mut Capture,
    unflushed: &'a mut u8,
}

impl<E: Egress> ub::Outlet for Rebound<'_, E> {
    #[inline(always)]
    fn has_room(&mut self, route: &ub::Route) -> bool {
        self.link == Some(route.link.id) && self.egress.has_room(&route.envelope)
    }

    #[inline(always)]
    fn send(&mut self, packet: &ub::Transmit<'_>) -> Result<(), Fault> {
        *self.unflushed |= 1 << packet.route.link.id;
        self.egress.stage(&packet.route.envelope, packet, self.capture)
    }
}

#[inline(always)]
fn is_rdma(datagram: &Datagram<'_>) -> bool {
    matches!(datagram.destination_port, roce::PORT | wire::ub::PORT)
}

#[inline(always)]
pub(super) fn has_valid_icrc(datagram: &Datagram<'_>) -> bool {
    match datagram.destination_port {
        roce::PORT => roce::has_valid_icrc(datagram),
        _ => wire::ub::has_valid_icrc(datagram),
    }
}

/// The result is built in place, since copying fields that have only just been written stalls.
#[inline(always)]
fn parse<'a>(datagram: &Datagram<'a>) -> Result<Incoming<'a>, Malformed> {
    Ok(Incoming::new(datagram, Packet::parse(datagram)?))
}
