//! Hosts, the frames between them and the clock.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::{self, Fault, Memory, Regions};
use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::Sealed;
use anyrdma_protocol::wire::ip::{Datagram, Envelope, Marking};
use anyrdma_protocol::wire::ub::{self as wire, Header, Outgoing, Packet, Transaction};

use crate::host::*;

pub(crate) const A: usize = 0;
pub(crate) const B: usize = 1;
pub(crate) const C: usize = 2;
pub(crate) const LATENCY: Duration = Duration::from_micros(10);
/// A host sends one packet in this time.
const GAP: Duration = Duration::from_nanos(100);
pub(crate) const RELIABLE: [Mode; 3] = [Mode::Roi, Mode::Rot, Mode::Rol];

pub(crate) fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A packet that has been sent.
#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) tick: u64,
    pub(crate) at: Instant,
    pub(crate) from: usize,
    pub(crate) header: Header,
    pub(crate) path: u8,
    pub(crate) payload: Vec<u8>,
}

impl Seen {
    pub(crate) fn request(&self) -> Option<&wire::Request> {
        if let Some(Transaction::Request(request)) = self.header.transaction() {
            Some(request)
        } else {
            None
        }
    }

    pub(crate) fn answer(&self) -> Option<&wire::Answer> {
        if let Some(Transaction::Answer(answer)) = self.header.transaction() {
            Some(answer)
        } else {
            None
        }
    }

    /// Whether it is a request for the memory of `area`.
    pub(crate) fn is_for(&self, area: Area) -> bool {
        let range = self.request().and_then(|request| request.memory);
        range.is_some_and(|range| range.token_id == area.place.token_id)
    }
}

/// The extra delay of each copy of a packet that arrives.
pub(crate) type Fate = Box<dyn FnMut(&Seen) -> Vec<Duration>>;

enum Event {
    Frame(Vec<u8>),
    Timer,
}

pub(crate) struct Net {
    pub(crate) hosts: Vec<Host>,
    pub(crate) now: Instant,
    pub(crate) trace: Vec<Seen>,
    pub(crate) is_traced: bool,
    pub(crate) fate: Fate,
    /// Whether accesses and responses may leave without waiting for a poll.
    pub(crate) takes_shortcuts: bool,
    /// How old the time is that such an access starts with.
    pub(crate) clock_lag: Duration,
    /// The packets that have left so.
    pub(crate) shortcuts: usize,
    /// What the hosts are told of their links from now on.
    pub(crate) link: Link,
    /// Whether links take runs.
    pub(crate) sends_runs: bool,
    /// Whether packets that arrive in a row are offered to their device as runs.
    pub(crate) joins_runs: bool,
    pub(crate) sent_in_runs: u32,
    pub(crate) taken_in_runs: u32,
    /// By time, and then in the order of their making.
    events: BTreeMap<(Instant, u64), (usize, Event)>,
    /// By host: its timer's event, and when its link is free.
    clocks: Vec<(Option<Instant>, Instant)>,
    touched: Vec<usize>,
}

/// A jetty of host A, and its counterpart on another.
#[derive(Clone, Copy)]
pub(crate) struct Pair {
    pub(crate) ours: Recipient,
    pub(crate) theirs: Recipient,
    pub(crate) peer: PeerId,
    pub(crate) jfr: JfrId,
}

/// A host's RAM, for its device and its link at once.
#[derive(Clone, Copy)]
struct Bus<'a, 'b>(&'a RefCell<&'b mut Ram>);

impl Memory for Bus<'_, '_> {
    fn read(&self, address: u64, out: &mut [u8]) -> Result<(), Fault> {
        self.0.borrow().read(address, out)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.0.borrow_mut().write(address, bytes)
    }

    fn atomic(&mut self, address: u64, atomic: memory::Atomic) -> Result<u64, Fault> {
        self.0.borrow_mut().atomic(address, atomic)
    }
}

struct Wire<'a, 'b> {
    now: Instant,
    ram: Bus<'a, 'b>,
    frames: Vec<(Header, u8, Vec<u8>, Vec<u8>)>,
    /// How many it has taken in runs, unless it declines those.
    in_runs: Option<&'a mut u32>,
}

impl Outlet for Wire<'_, '_> {
    fn has_room(&mut self, _: &Route) -> bool {
        true
    }

    fn send(&mut self, packet: &Transmit<'_>) -> Result<(), Fault> {
        let (mut source, mut payload) = (packet.payload, vec![0; packet.payload.len()]);
        source.read(&self.ram, &mut payload)?;
        let frame = frame(&packet.route.envelope, &packet.header, &payload);
        self.frames.push((packet.header, packet.path.0, payload, frame));
        Ok(())
    }

    fn send_run(&mut self, packet: &mut Transmit<'_>, count: u32) -> u32 {
        let mut sent = 0;
        while self.in_runs.is_some() && sent < count && self.send(packet).is_ok() {
            packet.advance();
            sent += 1;
        }
        self.in_runs.iter_mut().for_each(|total| **total += sent);
        sent
    }

    fn departure(&mut self, _: Instant) -> Instant {
        self.now
    }
}

pub(crate) fn frame(envelope: &Envelope, header: &Header, payload: &[u8]) -> Vec<u8> {
    let outgoing = Outgoing::new(envelope, header, payload.len());
    let mut frame = vec![0; outgoing.frame_len()];
    let marking = Marking { source_port: 50_000, traffic_class: 0 };
    let Ok(()) = outgoing.emit(&mut frame.as_mut_slice().into(), marking, |part| {
        part.copy_from_slice(payload);
        Ok::<_, std::convert::Infallible>(())
    });
    frame
}

pub(crate) fn link() -> Link {
    Link { max_window: WINDOW as u16, tag_type: 0x88B5, ..Link::default() }
}

pub(crate) fn ip(host: usize) -> IpAddr {
    Ipv4Addr::from_bits(0x0A00_0000 + host as u32).into()
}

pub(crate) fn envelope(from: usize, to: usize) -> Envelope {
    Envelope::new(([2; 6], ip(from)), ([4; 6], ip(to))).unwrap()
}

impl Net {
    pub(crate) fn new() -> Self {
        Self::with(3, |_| {})
    }

    pub(crate) fn with(hosts: usize, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = settings();
        change(&mut settings);
        Self {
            hosts: (0..hosts).map(|host| Host::new(host as u64, settings.clone())).collect(),
            now: Instant::ZERO,
            trace: Vec::new(),
            is_traced: true,
            fate: Box::new(|_| vec![Duration::ZERO]),
            takes_shortcuts: true,
            clock_lag: Duration::ZERO,
            shortcuts: 0,
            link: link(),
            sends_runs: true,
            joins_runs: false,
            sent_in_runs: 0,
            taken_in_runs: 0,
            events: BTreeMap::new(),
            clocks: vec![(None, Instant::ZERO); hosts],
            touched: Vec::new(),
        }
    }

    pub(crate) fn import(&mut self, on: usize, of: usize) -> PeerId {
        let (eid, mtu) = (self[of].device.eid(), self[of].device.mtu());
        let route = Route { link: self.link, envelope: envelope(on, of) };
        self[on].device.import(eid, route, mtu).unwrap()
    }

    pub(crate) fn pair(&mut self, mode: Mode) -> Pair {
        self.pair_with(B, mode, |_| {})
    }

    /// They are bound if their mode needs that.
    pub(crate) fn pair_with(
        &mut self,
        other: usize,
        mode: Mode,
        change: impl FnOnce(&mut JettySpec),
    ) -> Pair {
        let ((ours, _), (theirs, jfr)) =
            (self[A].jetty(mode, change), self[other].jetty(mode, |_| {}));
        let (peer, back) = (self.import(A, other), self.import(other, A));
        if mode.is_bound() {
            self[A].device.bind(ours.id, peer, &theirs).unwrap();
            self[other].device.bind(theirs.id, back, &ours).unwrap();
        }
        Pair { ours, theirs, peer, jfr }
    }

    /// Sets up every channel of the pair's group, and forgets that it did.
    pub(crate) fn warm_up(&mut self, pair: Pair) {
        let nothing = Place { address: 0, room: 0, token_id: 0, token: 0 };
        for _ in 0..limits::GROUP_CHANNELS {
            assert_eq!(
                self.access(pair.peer, Verb::Write(nothing, Then::Nothing), &mut []),
                Status::Success
            );
        }
        self.run_for(millis(5));
        self.trace.clear();
    }

    pub(crate) fn post_on(
        &mut self,
        host: usize,
        jetty: JettyId,
        peer: PeerId,
        job: Job,
    ) -> Result<(), Error> {
        let (Job { id, verb, local, order, flags }, Host { device, regions, .. }) =
            (job, &mut self[host]);
        device
            .post(
                regions,
                jetty,
                &Request { id, peer, verb, data: Data::Segments(&[local]), order, flags },
            )
            .map(drop)
    }

    pub(crate) fn try_post(&mut self, pair: Pair, job: Job) -> Result<(), Error> {
        self.post_on(A, pair.ours.id, pair.peer, job)
    }

    #[track_caller]
    pub(crate) fn post(&mut self, pair: Pair, jobs: impl IntoIterator<Item = Job>) {
        jobs.into_iter().for_each(|job| self.try_post(pair, job).unwrap());
    }

    pub(crate) fn begin_access(
        &mut self,
        peer: PeerId,
        verb: Verb,
        bytes: &[u8],
    ) -> Result<AccessId, Error> {
        let (now, lag, takes_shortcuts) = (self.now, self.clock_lag, self.takes_shortcuts);
        self.offer_shortcut(A, |device, regions, wire| match takes_shortcuts {
            true => device.launch_access(now - lag, regions, (peer, &verb), bytes, wire),
            false => device.begin_access(now, regions, peer, verb, bytes),
        })
    }

    /// A load, a store or an atomic from host A.
    pub(crate) fn access(&mut self, peer: PeerId, verb: Verb, bytes: &mut [u8]) -> Status {
        let access = self.begin_access(peer, verb, bytes).unwrap();
        self.run_until(|net| net[A].device.is_done(access));
        self[A].device.end_access(access, bytes).unwrap()
    }

    /// From now on, the packets that `pick` chooses take `delay` longer, or are lost if there is none.
    pub(crate) fn hinder(
        &mut self,
        delay: Option<Duration>,
        mut pick: impl FnMut(&Seen) -> bool + 'static,
    ) {
        self.fate =
            Box::new(
                move |seen| {
                    if pick(seen) { delay.into_iter().collect() } else { vec![Duration::ZERO] }
                },
            );
    }

    /// Loses the first packet that `pick` chooses.
    pub(crate) fn lose_once(&mut self, mut pick: impl FnMut(&Seen) -> bool + 'static) {
        let mut is_armed = true;
        self.hinder(None, move |seen| pick(seen) && std::mem::take(&mut is_armed));
    }

    pub(crate) fn heal(&mut self) {
        self.hinder(None, |_| false);
    }

    pub(crate) fn first(&self, pick: impl Fn(&Seen) -> bool) -> Option<&Seen> {
        self.trace.iter().find(|seen| pick(seen))
    }

    /// Hands a frame to a host at once.
    pub(crate) fn inject(&mut self, to: usize, frame: &[u8]) {
        let datagram = Datagram::parse_ethernet(frame.into()).unwrap();
        assert!(wire::has_valid_icrc(&datagram));
        let Ok(packet) = Packet::parse(&datagram) else { return };
        let way_back = WayBack { link: self.link, ..WayBack::default() };
        let incoming = &Incoming::new(&datagram, &packet, way_back);
        let (now, takes_shortcuts) = (self.now, self.takes_shortcuts);
        self.offer_shortcut(to, |device, regions, wire| match takes_shortcuts {
            true => device.handle_and_respond(now, regions, incoming, &mut { wire.ram }, wire),
            false => device.handle_packet(now, regions, incoming, &mut wire.ram),
        });
        if self.joins_runs && packet.header.leads_run() {
            self.deliver_run(to, datagram.source, &packet);
        }
    }

    /// Offers the frames that are next to reach a host, for as long as they continue `lead`.
    fn deliver_run(&mut self, to: usize, source: IpAddr, lead: &Packet<'_>) {
        let (mut expected, len) = (lead.header, lead.payload.len());
        expected.advance(len);
        let header = &{ expected };
        let arrivals = self.events.iter().filter_map(|(&key, event)| match event {
            (host, Event::Frame(frame)) if *host == to => Some((key, frame)),
            _ => None,
        });
        let followers = arrivals.map_while(|(key, frame)| {
            let datagram = Datagram::parse_ethernet(frame[..].into()).ok()?;
            let Packet { header, payload } = Packet::parse(&datagram).ok()?;
            let follows = (datagram.source, header, payload.len()) == (source, expected, len);
            expected.advance(len);
            follows.then(|| (key, payload.to_vec()))
        });
        let followers = Vec::from_iter(followers.take(20));
        let payloads = followers.iter().map(|(_, payload)| &payload[..]);
        let Host { device, regions, ram, .. } = &mut self.hosts[to];
        let run = IncomingRun { header, source, traffic_class: 0, payloads };
        for (key, _) in &followers[..device.handle_run(self.now, regions, run, ram) as usize] {
            self.events.remove(key);
            self.taken_in_runs += 1;
        }
    }

    fn offer_shortcut<T>(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Device, &mut Regions, &mut Wire<'_, '_>) -> T,
    ) -> T {
        self.touched.push(index);
        let (outcome, sent) = self.with_wire(index, action);
        self.shortcuts += sent;
        outcome
    }

    /// Puts on its way what `action` sends, and returns its outcome and the number of packets.
    fn with_wire<T>(
        &mut self,
        index: usize,
        action: impl FnOnce(&mut Device, &mut Regions, &mut Wire<'_, '_>) -> T,
    ) -> (T, usize) {
        let (now, Host { device, regions, ram, .. }) = (self.now, &mut self.hosts[index]);
        let ram = RefCell::new(ram);
        let in_runs = self.sends_runs.then_some(&mut self.sent_in_runs);
        let mut wire = Wire { now, ram: Bus(&ram), frames: Vec::new(), in_runs };
        let (outcome, frames) = (action(device, regions, &mut wire), wire.frames);
        let count = frames.len();
        for (header, path, payload, frame) in frames {
            let seen = Seen { tick: tick(), at: now, from: index, header, path, payload };
            let to = u32::from_be_bytes(*frame[30..].first_chunk().unwrap()) as usize & 0xFF_FFFF;
            let free = &mut self.clocks[index].1;
            *free = now.max(*free) + GAP;
            for delay in (self.fate)(&seen).into_iter().filter(|_| to < self.clocks.len()) {
                self.events.insert(
                    (self.clocks[index].1 + LATENCY + delay, tick()),
                    (to, Event::Frame(frame.clone())),
                );
            }
            self.trace.extend(self.is_traced.then_some(seen));
        }
        (outcome, count)
    }

    fn pump(&mut self, index: usize) {
        let now = self.now;
        self.with_wire(index, |device, regions, wire| {
            while device.has_data() || device.has_replies() {
                device.poll_transmit(now, regions, 32, wire);
                device.poll_replies(now, regions, wire);
            }
        });
        let host = &mut self.hosts[index];
        if let Some(due) = host
            .device
            .poll_timeout()
            .filter(|&due| self.clocks[index].0.is_none_or(|set| due < set))
        {
            self.clocks[index].0 = Some(due);
            self.events.insert((due.max(now), tick()), (index, Event::Timer));
        }
        if host.polls {
            host.poll();
        }
    }

    /// Handles one event, unless none is due by `end`.
    fn step(&mut self, end: Instant) -> bool {
        while let Some(index) = self.touched.pop() {
            self.pump(index);
        }
        let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) else {
            return false;
        };
        let ((at, _), (index, event)) = next.remove_entry();
        self.now = at;
        match event {
            Event::Frame(frame) => self.inject(index, &frame),
            Event::Timer => {
                self.clocks[index].0.take_if(|due| *due <= at);
                let Host { device, regions, .. } = &mut self[index];
                device.handle_timeout(at, regions);
            }
        }
        self.touched.clear();
        self.pump(index);
        true
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.step(end) {}
        self.now = end;
    }

    #[track_caller]
    pub(crate) fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let end = self.now + Duration::from_secs(100);
        while !is_done(self) {
            assert!(self.step(end) || is_done(self), "it never happened");
        }
    }

    /// Runs until host A has no request left.
    #[track_caller]
    pub(crate) fn finish(&mut self) {
        self.run_until(|net| !net[A].device.has_outstanding_requests());
    }
}

impl Index<usize> for Net {
    type Output = Host;

    fn index(&self, host: usize) -> &Host {
        &self.hosts[host]
    }
}

/// Whatever a test does to a host may give it something to send.
impl IndexMut<usize> for Net {
    fn index_mut(&mut self, host: usize) -> &mut Host {
        if self.touched.last() != Some(&host) {
            self.touched.push(host);
        }
        &mut self.hosts[host]
    }
}
