//! A modelled fabric of output-queued switches. It has no clock, and does not look into packets.

mod agenda;
mod classify;
mod faults;
mod measure;
mod port;
mod spec;
mod topology;

use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::congestion::{Algorithm, Arrival, Feedback, LinkInfo};
use anyrdma_protocol::wire::ip::{DSCP_TRIMMED, ECN_MARKED};
use rustc_hash::FxHashMap;
use slab::Slab;

use agenda::Agenda;
pub(crate) use classify::{is_roce_control, is_ub_control, may_overtake};
use port::Port;
pub(crate) use spec::{Depth, Shape, Spec};
pub(crate) use topology::Topology;

/// In picoseconds, since a small packet takes only nanoseconds.
pub(crate) type Time = u64;

/// What is left of a trimmed packet on the wire: its headers, up to 16 bytes past UDP's.
const TRIMMED_BYTES: u32 = 82;
/// What a host's own queue holds. Simulated hosts wait for their link, but real ones cannot see it.
const HOST_BUFFER: u64 = 16 << 20;
/// The least that a port's urgent queue holds.
const URGENT_BUFFER: u64 = 1 << 20;

pub(crate) fn time(duration: Duration) -> Time {
    duration.as_nanos().try_into().unwrap_or(Time::MAX).saturating_mul(1000)
}

pub(crate) fn instant(time: Time) -> Instant {
    Instant::ZERO + Duration::from_nanos(time / 1000)
}

/// How long `bytes` take at `rate` bits per second.
pub(crate) fn wire_time(bytes: u64, rate: u64) -> Time {
    (bytes as f64 * 8e12 / rate as f64) as Time
}

/// What switches see of a packet, and the rest of it.
#[derive(Debug)]
pub(crate) struct Packet<T> {
    pub(crate) source: u32,
    pub(crate) destination: u32,
    pub(crate) source_port: u16,
    /// All that it takes on the wire, and the payload in that.
    pub(crate) bytes: u32,
    pub(crate) payload: u32,
    /// Whether it is an acknowledgement or the like, which is neither marked nor trimmed.
    pub(crate) is_control: bool,
    /// Whether a fabric may serve it ahead of data.
    pub(crate) may_overtake: bool,
    pub(crate) traffic_class: u8,
    /// The congestion field of its tag.
    pub(crate) cci: Option<u16>,
    pub(crate) cargo: T,
}

impl<T> Packet<T> {
    pub(crate) fn is_trimmed(&self) -> bool {
        self.traffic_class >> 2 == DSCP_TRIMMED
    }
}

/// What a host learns from its fabric.
#[derive(Debug)]
pub(crate) enum News<T> {
    Packet(Packet<T>),
    /// The link of this host is free.
    Room(u32),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) marks: u64,
    pub(crate) trims: u64,
    pub(crate) drops: u64,
    pub(crate) pauses: u64,
    /// Among the drops: those at random, and those on a link that was down.
    pub(crate) random_drops: u64,
    pub(crate) outage_drops: u64,
    pub(crate) corruptions: u64,
    pub(crate) reorderings: u64,
}

#[derive(Debug)]
struct Travelling<T> {
    packet: Packet<T>,
    /// The ports still to leave by are the first `hops`, last first.
    route: [u32; 6],
    hops: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Arrival(u32),
    Free(u32),
    Pause(u32),
    Resume(u32),
}

pub(crate) struct Fabric<T> {
    spec: Spec,
    topology: Topology,
    delay: Time,
    buffer: u64,
    ecn: (u64, u64),
    has_priority: bool,
    /// When the faults' times count from. There are none before.
    origin: Option<Time>,
    /// The port toward a host that has yet to stall, and the bytes until then.
    until_stall: Option<(u32, u32)>,
    ports: Vec<Port>,
    packets: Slab<Travelling<T>>,
    events: Agenda<Event>,
    /// By 5-tuple, when its shaper is free.
    shapers: FxHashMap<(u32, u32, u16), Time>,
    salt: u64,
    random: fastrand::Rng,
    /// Damages a packet, given a random number. Without it a corrupted packet is dropped, as its
    /// receiver would drop it.
    pub(crate) corrupter: Option<fn(&mut T, u32)>,
    pub(crate) counts: Counts,
    /// The deepest switch queue since the last sample.
    recent_depth: u64,
}

impl<T> Fabric<T> {
    /// Every switch port runs the switch halves of `algorithms`.
    pub(crate) fn new(
        spec: &Spec,
        link: &LinkInfo,
        algorithms: &[Arc<dyn Algorithm>],
        seed: u64,
    ) -> Self {
        let (topology, mut random) = (Topology::new(spec), fastrand::Rng::with_seed(seed));
        let slow = topology.leaf_cable(0, 0)..topology.leaf_cable(0, spec.slow_links);
        let port = |port: usize| {
            let (mut link, cable) = (*link, port as u32 / 2);
            let rate = if slow.contains(&cable) || spec.slow_host == Some(cable) {
                spec.slow_rate.unwrap_or(spec.rate / 4)
            } else {
                spec.rate
            };
            link.rate = Some(rate);
            let is_switch = cable >= topology.hosts || port % 2 == 1;
            // Two of one kind would each rewrite what the other has.
            let kinds = algorithms.iter().enumerate().filter(|&(nth, kind)| {
                is_switch && algorithms[..nth].iter().all(|earlier| earlier.name() != kind.name())
            });
            Port::new(rate, kinds.filter_map(|(_, kind)| kind.switch(&link)).collect())
        };
        Self {
            spec: spec.clone(),
            topology,
            delay: time(spec.delay),
            buffer: spec.buffer.bytes(link),
            ecn: (spec.ecn_min.bytes(link), spec.ecn_max.bytes(link)),
            has_priority: spec.priority.unwrap_or(spec.trimming || spec.pfc),
            origin: None,
            until_stall: None,
            ports: (0..topology.ports()).map(port).collect(),
            packets: Slab::new(),
            events: Agenda::new(),
            shapers: FxHashMap::default(),
            salt: random.u64(..),
            random,
            corrupter: None,
            counts: Counts::default(),
            recent_depth: 0,
        }
    }

    /// Starts the faults and the counts.
    pub(crate) fn start(&mut self, now: Time) {
        self.plant_faults(now);
        self.ports.iter_mut().for_each(|port| port.start_measuring(now));
        (self.origin, self.counts, self.recent_depth) = (Some(now), Counts::default(), 0);
    }

    fn is_host(&self, port: u32) -> bool {
        port.is_multiple_of(2) && port / 2 < self.topology.hosts
    }

    /// Whether a data packet of this host would leave at once.
    pub(crate) fn has_room(&self, now: Time, host: u32) -> bool {
        let port = &self.ports[2 * host as usize];
        port.busy_until <= now && !port.is_paused && !port.has_sendable()
    }

    pub(crate) fn send(&mut self, now: Time, packet: Packet<T>) {
        let Packet { source, destination, source_port, .. } = packet;
        let tuple = u64::from(source) << 40 | u64::from(destination) << 16 | u64::from(source_port);
        let (route, hops) = self.topology.route(source, destination, mix(tuple ^ self.salt));
        let key = self.packets.insert(Travelling { packet, route, hops });
        self.enqueue(now, key as u32);
    }

    /// When [`step`](Self::step) has something to do.
    pub(crate) fn next_time(&self) -> Option<Time> {
        self.events.next_time()
    }

    pub(crate) fn step(&mut self) -> Option<News<T>> {
        let (now, event) = self.events.pop()?;
        let port = match event {
            Event::Arrival(key) if self.packets[key as usize].hops > 0 => {
                self.enqueue(now, key);
                return None;
            }
            Event::Arrival(key) => {
                return Some(News::Packet(self.packets.remove(key as usize).packet));
            }
            Event::Free(port) => {
                self.ports[port as usize].is_watched = false;
                port
            }
            Event::Pause(port) | Event::Resume(port) => {
                self.ports[port as usize].is_paused = event == Event::Pause(port);
                port
            }
        };
        self.serve(now, port);
        (self.is_host(port) && self.has_room(now, port / 2)).then_some(News::Room(port / 2))
    }

    fn enqueue(&mut self, now: Time, key: u32) {
        let travelling = &self.packets[key as usize];
        let index = travelling.route[usize::from(travelling.hops) - 1];
        let is_host = self.is_host(index);
        let (packet, port) =
            (&mut self.packets[key as usize].packet, &mut self.ports[index as usize]);
        if is_host && port.data.bytes + port.urgent.bytes > HOST_BUFFER {
            return self.drop(key);
        }
        let mut is_urgent =
            packet.is_trimmed() || (packet.may_overtake && (self.has_priority || is_host));
        let mut fits = is_host
            || is_urgent
            || self.spec.pfc
            || port.data.bytes + u64::from(packet.bytes) <= self.buffer;
        if !fits && self.spec.trimming && !packet.is_control {
            (packet.bytes, packet.payload) = (TRIMMED_BYTES, 0);
            packet.traffic_class = DSCP_TRIMMED << 2 | packet.traffic_class & ECN_MARKED;
            (is_urgent, fits, self.counts.trims) = (true, true, self.counts.trims + 1);
        }
        if !fits || (is_urgent && !is_host && port.urgent.bytes > self.buffer.max(URGENT_BUFFER)) {
            return self.drop(key);
        }
        port.push(now, is_urgent, key, packet.bytes);
        if !is_urgent {
            self.account(now, key, true);
        }
        self.serve(now, index);
    }

    /// PFC: a switch pauses the port that has filled a buffer's worth of its queues, until half has left.
    fn account(&mut self, now: Time, key: u32, is_entering: bool) {
        let Travelling { packet, route, hops } = &self.packets[key as usize];
        let is_in_switch = self.spec.pfc && !self.is_host(route[usize::from(*hops) - 1]);
        let Some(&upstream) = route.get(usize::from(*hops)).filter(|_| is_in_switch) else {
            return;
        };
        let (held, has_asked) = &mut self.ports[upstream as usize].downstream;
        *held = if is_entering {
            *held + u64::from(packet.bytes)
        } else {
            *held - u64::from(packet.bytes)
        };
        let wants_pause = *held > if *has_asked { self.buffer / 2 } else { self.buffer };
        if std::mem::replace(has_asked, wants_pause) != wants_pause {
            self.counts.pauses += u64::from(wants_pause);
            self.events.push(
                now + self.delay,
                if wants_pause { Event::Pause(upstream) } else { Event::Resume(upstream) },
            );
        }
    }

    fn drop(&mut self, key: u32) {
        self.packets.remove(key as usize);
        self.counts.drops += 1;
    }

    /// Starts the port's next packet if it is free, and has it looked at again when that matters.
    fn serve(&mut self, now: Time, index: u32) {
        let is_host = self.is_host(index);
        let port = &mut self.ports[index as usize];
        if port.busy_until <= now
            && let Some((key, is_urgent)) = port.pop(now)
        {
            port.busy_until =
                now + wire_time(self.packets[key as usize].packet.bytes.into(), port.rate);
            if !is_urgent && !is_host {
                self.account(now, key, false);
                self.signal(now, index, key);
            }
            let payload = self.packets[key as usize].packet.payload;
            self.launch(now, index, key);
            self.count_toward_stall(index, payload);
        }
        let port = &self.ports[index as usize];
        if port.busy_until > now && (is_host || port.has_sendable()) {
            self.watch(index);
        }
    }

    fn watch(&mut self, index: u32) {
        let port = &mut self.ports[index as usize];
        if !std::mem::replace(&mut port.is_watched, true) {
            self.events.push(port.busy_until, Event::Free(index));
        }
    }

    /// Marks by the queue behind the packet, and lets the algorithms' switch halves have their say.
    fn signal(&mut self, now: Time, index: u32, key: u32) {
        let (port, packet) =
            (&mut self.ports[index as usize], &mut self.packets[key as usize].packet);
        let (queue, (low, high), mut seen) = (port.data.bytes, self.ecn, Arrival::default());
        let chance = || self.spec.ecn_probability * (queue - low) as f64 / (high - low) as f64;
        seen.marked =
            self.spec.ecn && queue > low && (queue >= high || self.random.f64() < chance());
        (seen.bytes, seen.feedback) = (packet.payload, Feedback::from_tag(packet.cci.unwrap_or(0)));
        self.recent_depth = self.recent_depth.max(queue + u64::from(packet.bytes));
        port.carried += u64::from(packet.bytes) * u64::from(!packet.is_control);
        port.halves.iter_mut().for_each(|half| half.on_dequeue(instant(now), queue, &mut seen));
        packet.cci = packet.cci.map(|_| seen.feedback.tag());
        if seen.marked
            && !packet.is_control
            && ![0, ECN_MARKED].contains(&(packet.traffic_class & ECN_MARKED))
        {
            packet.traffic_class |= ECN_MARKED;
            self.counts.marks += 1;
        }
    }

    /// Puts a packet on the wire, with the faults of its link.
    fn launch(&mut self, now: Time, index: u32, key: u32) {
        let is_host = self.is_host(index);
        let (port, Travelling { packet, hops, .. }) =
            (&self.ports[index as usize], &mut self.packets[key as usize]);
        *hops -= 1;
        let mut arrival = port.busy_until + self.delay;
        let is_exposed = *hops == 0 && self.origin.is_some();
        let Packet { source, destination, source_port, bytes, .. } = *packet;
        if self.loses(now, index, bytes, is_exposed) {
            return self.drop(key);
        }
        if is_exposed {
            let Some(delay) = self.disturb(key) else { return self.drop(key) };
            arrival += delay;
        }
        // As in a cloud's hypervisor, each 5-tuple has a shaper with a buffer of its own.
        if let Some(rate) = self.spec.flow_rate.filter(|_| is_host) {
            let free_at = self.shapers.entry((source, destination, source_port)).or_default();
            if free_at.saturating_sub(arrival) > wire_time(self.buffer, rate) {
                return self.drop(key);
            }
            arrival = arrival.max(*free_at);
            *free_at = arrival + wire_time(bytes.into(), rate);
        }
        self.events.push(arrival, Event::Arrival(key));
    }
}

/// SplitMix64's last step, after which every bit depends on every other.
fn mix(mut word: u64) -> u64 {
    word = (word ^ word >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    word = (word ^ word >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    word ^ word >> 31
}
