//! Two hosts, a clock that jumps to the next event, and a wire with seeded faults.

use std::collections::BTreeMap;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::{Fault, Source};
use anyrdma_protocol::roce::{Incoming, IncomingRun, Outlet, Remote, RouteId, Transmit};
use anyrdma_protocol::wire::ip::{
    DSCP_TRIMMED, Datagram, ECN_CAPABLE, ECN_MARKED, Envelope, Marking,
};
use anyrdma_protocol::wire::roce::{
    Bth, Header, Operation, Outgoing, Packet, PlainSend, Psn, Run, Service, Syndrome, Train,
    has_valid_icrc, trimmed,
};

use crate::host::{Host, Options, Ram};

pub(crate) const LATENCY: Duration = Duration::from_micros(10);
/// A link takes this many packets per tick.
const BURST: usize = 8;
const TICK: Duration = Duration::from_micros(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Side {
    A,
    B,
}

/// The chance of each fault, per packet.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Faults {
    pub(crate) loss: f64,
    pub(crate) duplication: f64,
    pub(crate) reordering: f64,
    pub(crate) corruption: f64,
    pub(crate) marking: f64,
    pub(crate) trimming: f64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sent {
    pub(crate) at: Instant,
    pub(crate) from: Side,
    pub(crate) header: Header,
    pub(crate) path: u8,
    /// The first byte of its payload, which for a message of the extension is the kind.
    pub(crate) first_byte: Option<u8>,
}

pub(crate) struct Network {
    pub(crate) now: Instant,
    pub(crate) a: Host,
    pub(crate) b: Host,
    pub(crate) faults: Faults,
    pub(crate) random: fastrand::Rng,
    /// Every packet that either side has sent.
    pub(crate) log: Vec<Sent>,
    /// Whether packets that arrive together are offered to their device as runs and trains, and
    /// whether links take trains.
    pub(crate) joins_runs: bool,
    pub(crate) taken_in_runs: u32,
    /// Whether plain SENDs are offered to their device as such first.
    pub(crate) takes_plain_sends: bool,
    pub(crate) taken_as_plain: u32,
    /// Drops the packets for which it returns true.
    drops: Box<dyn FnMut(&Sent) -> bool>,
    in_flight: BTreeMap<(Instant, u64), (Side, Vec<u8>)>,
    launched: u64,
}

/// Turns a device's packets into frames, as a link does.
struct Link<'a> {
    envelope: Envelope,
    ram: &'a Ram,
    takes_trains: bool,
    frames: Vec<(Header, u8, Option<u8>, Vec<u8>)>,
}

impl Outlet for Link<'_> {
    fn has_room(&mut self, _: RouteId) -> bool {
        self.frames.len() < BURST
    }

    fn send(&mut self, packet: &Transmit<'_>) -> Result<(), Fault> {
        let mut payload = packet.payload;
        let outgoing = Outgoing::new(&self.envelope, &packet.header, packet.payload.len());
        let mut frame = vec![0; outgoing.frame_len()];
        let marking = Marking { source_port: 0xC000, traffic_class: packet.traffic_class };
        outgoing
            .emit(&mut frame.as_mut_slice().into(), marking, |part| payload.read(self.ram, part))?;
        let start = self.envelope.header_len() + packet.header.wire_len();
        self.frames.push((
            packet.header,
            packet.path.0,
            (!packet.payload.is_empty()).then(|| frame[start]),
            frame,
        ));
        Ok(())
    }

    fn send_train<'a>(
        &mut self,
        first: &Transmit<'_>,
        writes: impl Iterator<Item = (Remote, Source<'a>)>,
    ) -> u32 {
        if !self.takes_trains || self.send(first).is_err() {
            return 0;
        }
        let ((.., pattern), before) = (self.frames.pop().unwrap(), self.frames.len());
        let Some(mut train) = Train::like(&pattern) else { return 0 };
        for (Remote { address, key }, mut payload) in writes.take(BURST - before) {
            let mut frame = vec![0; pattern.len()];
            payload.read(self.ram, train.stamp(&mut frame, address, key)).unwrap();
            train.seal(&mut frame);
            let packet = Packet::parse(&Datagram::parse_usual(&frame).unwrap()).unwrap();
            let (header, first_byte) = (packet.header, packet.payload.head().first().copied());
            self.frames.push((header, first.path.0, first_byte, frame));
        }
        (self.frames.len() - before) as u32
    }
}

impl Network {
    pub(crate) fn new(ipv6: bool) -> Self {
        let [a, b] = if ipv6 { ["2001:db8::1", "2001:db8::2"] } else { ["192.0.2.1", "192.0.2.2"] };
        Self {
            now: Instant::ZERO,
            a: Host::new(1, a.parse().unwrap()),
            b: Host::new(2, b.parse().unwrap()),
            faults: Faults::default(),
            random: fastrand::Rng::with_seed(0),
            log: Vec::new(),
            joins_runs: false,
            taken_in_runs: 0,
            takes_plain_sends: false,
            taken_as_plain: 0,
            drops: Box::new(|_| false),
            in_flight: BTreeMap::new(),
            launched: 0,
        }
    }

    /// An IPv4 network with one connection.
    pub(crate) fn with(options: &Options) -> Self {
        let mut network = Self::new(false);
        network.connect(options, options);
        network
    }

    pub(crate) fn connect(&mut self, at_a: &Options, at_b: &Options) {
        let (a, b) = (self.a.create_qp(at_a), self.b.create_qp(at_b));
        self.a.start(at_a, self.b.ip, b).unwrap();
        self.b.start(at_b, self.a.ip, a).unwrap();
    }

    pub(crate) fn host(&mut self, side: Side) -> &mut Host {
        if side == Side::A { &mut self.a } else { &mut self.b }
    }

    pub(crate) fn drop_when(&mut self, drops: impl FnMut(&Sent) -> bool + 'static) {
        self.drops = Box::new(drops);
    }

    /// Drops the `nth` packet, from 0, that `side` sends from now on.
    pub(crate) fn drop_nth(&mut self, side: Side, nth: usize) {
        let mut count = 0..;
        self.drop_when(move |sent| sent.from == side && count.next() == Some(nth));
    }

    pub(crate) fn sent_by(&self, side: Side) -> Vec<Header> {
        self.log.iter().filter(|sent| sent.from == side).map(|sent| sent.header).collect()
    }

    /// The ACKs and NAKs of B, with their PSNs counted from A's first.
    pub(crate) fn answers(&self) -> Vec<(u32, Syndrome)> {
        let answer = |header: Header| match header.operation {
            Operation::Acknowledge(aeth) => Some((offset(header.bth.psn), aeth.syndrome)),
            _ => None,
        };
        self.sent_by(Side::B).into_iter().filter_map(answer).collect()
    }

    fn envelope(&self, from: Side) -> Envelope {
        let (source, destination) =
            if from == Side::A { (&self.a, &self.b) } else { (&self.b, &self.a) };
        Envelope::new(([2; 6], source.ip), ([4; 6], destination.ip)).unwrap()
    }

    /// A well-sealed packet in the name of `from`, for the other side's latest queue pair.
    pub(crate) fn forge(
        &mut self,
        from: Side,
        service: Service,
        psn: Psn,
        operation: Operation,
        payload_len: usize,
    ) {
        let dest_qp = if from == Side::A { self.b.qpn } else { self.a.qpn };
        self.forge_header(from, Header::new(service, dest_qp, psn, operation), payload_len);
    }

    pub(crate) fn forge_header(&mut self, from: Side, header: Header, payload_len: usize) {
        self.forge_packet(from, header, &vec![0xAA; payload_len]);
    }

    pub(crate) fn forge_packet(&mut self, from: Side, header: Header, payload: &[u8]) {
        let (envelope, mut payload) = (self.envelope(from), Source::from(payload));
        let outgoing = Outgoing::new(&envelope, &header, payload.len());
        let mut frame = vec![0; outgoing.frame_len()];
        let marking = Marking { source_port: 0, traffic_class: 0 };
        outgoing
            .emit(&mut frame.as_mut_slice().into(), marking, |part| payload.read(&self.a.ram, part))
            .unwrap();
        self.launch(from, frame, LATENCY);
    }

    fn launch(&mut self, from: Side, frame: Vec<u8>, delay: Duration) {
        self.launched += 1;
        self.in_flight.insert((self.now + delay, self.launched), (from, frame));
    }

    fn transmit(&mut self, from: Side) {
        let (now, envelope, takes_trains) = (self.now, self.envelope(from), self.joins_runs);
        let host = self.host(from);
        let mut link = Link { envelope, ram: &host.ram, takes_trains, frames: Vec::new() };
        host.device.poll_replies(now, &mut link);
        host.device.poll_transmit(now, usize::MAX, &mut link);
        for (header, path, first_byte, frame) in link.frames {
            let sent = Sent { at: now, from, header, path, first_byte };
            self.log.push(sent);
            if !(self.drops)(&sent) {
                self.carry(from, frame);
            }
        }
    }

    fn carry(&mut self, from: Side, mut frame: Vec<u8>) {
        let Faults { loss, duplication, reordering, corruption, marking, trimming } = self.faults;
        if trimming > 0.0 && self.random.f64() < trimming && frame.len() > 200 {
            trim(&mut frame);
        }
        if self.random.f64() < marking && frame[15] & ECN_MARKED == ECN_CAPABLE {
            frame[15] |= ECN_MARKED;
        }
        for _ in 0..1 + usize::from(self.random.f64() < duplication) {
            let mut frame = frame.clone();
            if self.random.f64() < corruption {
                let offset = self.random.usize(..frame.len());
                frame[offset] ^= self.random.u8(1..);
            }
            let lateness = if self.random.f64() < reordering { self.random.u64(..100) } else { 0 };
            if self.random.f64() >= loss {
                self.launch(from, frame, LATENCY + Duration::from_micros(lateness));
            }
        }
    }

    fn deliver(&mut self, from: Side, frame: &[u8]) {
        let now = self.now;
        let host = if from == Side::A { &mut self.b } else { &mut self.a };
        let Ok(datagram) = Datagram::parse_ethernet(frame.into()) else { return };
        match (Packet::parse(&datagram), trimmed(&datagram)) {
            (Ok(packet), _) if has_valid_icrc(&datagram) => {
                let send = PlainSend::parse(&datagram).filter(|_| self.takes_plain_sends);
                if send.is_some_and(|send| host.device.handle_plain_send(now, &send, &mut host.ram))
                {
                    self.taken_as_plain += 1;
                } else {
                    host.device.handle_packet(
                        now,
                        &Incoming::new(&datagram, packet),
                        &mut host.ram,
                    );
                }
                if self.joins_runs {
                    self.deliver_run(from, &datagram);
                    self.deliver_train(from, frame, &datagram);
                }
            }
            (_, Some(bth)) => host.device.handle_trimmed(now, datagram.source, &bth),
            _ => {}
        }
    }

    /// As a socket that gets the packets behind `last` in one piece with it.
    fn deliver_run(&mut self, from: Side, last: &Datagram<'_>) {
        let (now, envelope, bytes) = (self.now, self.envelope(from), last.payload.head());
        let Some(run) = Run::after(&envelope, last.source_port, 0, bytes) else { return };
        // Our frames all have IPv4 ID 0.
        let nth = |nth| Run {
            ip_id: 0,
            bth: Bth { psn: Psn::new(run.bth.psn.get() + nth), ..run.bth },
            ..run
        };
        let due = self.in_flight.iter().take_while(|(key, it)| key.0 <= now && it.0 == from);
        let payloads = due.zip(0..).map_while(|((_, (_, frame)), index)| {
            let next = Datagram::parse_ethernet(frame[..].into()).ok()?;
            let is_alike = (next.traffic_class, next.source) == (last.traffic_class, last.source);
            nth(index).payloads(next.payload.head()).next().filter(|_| is_alike)
        });
        let (source, traffic_class) = (last.source, last.traffic_class);
        let host = if from == Side::A { &mut self.b } else { &mut self.a };
        let run = IncomingRun { bth: run.bth, source, traffic_class, payloads };
        let taken = host.device.handle_run(now, run, &mut host.ram);
        self.on_taken(taken);
    }

    /// As a ring in which the frames behind `frame` wait with it.
    fn deliver_train(&mut self, from: Side, frame: &[u8], last: &Datagram<'_>) {
        let Some(mut train) = Train::after(frame) else { return };
        let (now, bth, Datagram { source, traffic_class, .. }) = (self.now, train.bth(), *last);
        let due = self.in_flight.iter().take_while(|(key, it)| key.0 <= now && it.0 == from);
        let payloads = due.map_while(|(_, (_, frame))| train.open(frame));
        let host = if from == Side::A { &mut self.b } else { &mut self.a };
        let train = IncomingRun { bth, source, traffic_class, payloads };
        let taken = host.device.handle_train(now, train, &mut host.ram);
        self.on_taken(taken);
    }

    fn on_taken(&mut self, count: u32) {
        (0..count).for_each(|_| drop(self.in_flight.pop_first()));
        self.taken_in_runs += count;
    }

    /// Moves to the next moment at which something happens. Returns false if there is none.
    pub(crate) fn step(&mut self) -> bool {
        self.transmit(Side::A);
        self.transmit(Side::B);
        let devices = [&self.a.device, &self.b.device];
        let busy = devices
            .iter()
            .any(|device| device.has_data() || device.has_replies())
            .then(|| self.now + TICK);
        let arrival = self.in_flight.keys().next().map(|key| key.0);
        let Some(next) = devices
            .iter()
            .map(|device| device.poll_timeout())
            .chain([busy, arrival])
            .flatten()
            .min()
        else {
            return false;
        };
        self.now = self.now.max(next);
        while let Some(entry) =
            self.in_flight.first_entry().filter(|entry| entry.key().0 <= self.now)
        {
            let (from, frame) = entry.remove();
            self.deliver(from, &frame);
        }
        self.a.device.handle_timeout(self.now);
        self.b.device.handle_timeout(self.now);
        true
    }

    /// Runs until nothing more can happen.
    pub(crate) fn run(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the network never falls silent");
    }

    pub(crate) fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let mut steps = 0..1_000_000;
        while !is_done(self) {
            assert!(self.step() && steps.next().is_some(), "the condition never came about");
        }
    }
}

/// As a switch that leaves the lengths alone.
fn trim(frame: &mut Vec<u8>) {
    let class = DSCP_TRIMMED << 2;
    match frame[14] >> 4 {
        4 => frame[15] = class,
        _ => (frame[14], frame[15]) = (0x60 | class >> 4, class << 4),
    }
    frame.truncate(80);
}

/// A PSN, counted from the first of a connection.
pub(crate) fn offset(psn: Psn) -> u32 {
    Psn::new(psn.get().wrapping_sub(Options::rc().send.psn.get())).get()
}

/// The reverse of [`offset`].
pub(crate) fn psn(offset: u32) -> Psn {
    Psn::new(Options::rc().send.psn.get().wrapping_add(offset))
}
