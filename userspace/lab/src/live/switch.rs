//! The thread that carries frames through the fabric model in real time.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufWriter;
use std::num::NonZero;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use pcap_file::pcap::{PcapPacket, PcapWriter};
use serde::{Deserialize, Serialize};

use super::frame::{self, Frame};
use super::network::{Network, interface_index};
use super::wire::Wire;
use crate::fabric::{self, Fabric, News, Packet, Time};
use crate::real::{Clock, Failure};
use crate::results::Trace;
use crate::results::figures::Seen;
use crate::results::trace::Cadence;
use crate::scenario::Setup;

/// The switch looks this often in a round trip, so that it wakes for batches and not for each hop.
const TICKS_PER_RTT: u32 = 32;
const TICK: std::ops::RangeInclusive<Duration> =
    Duration::from_micros(25)..=Duration::from_micros(250);
/// How soon an idle switch sees that it should stop.
const IDLE: Duration = Duration::from_millis(20);
/// The most frames that it takes before it lets go of its lock.
const BATCH: usize = 1024;

/// What a fabric has done since its start, and how well it has kept time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Tally {
    pub frames: u64,
    pub marks: u64,
    pub trims: u64,
    pub drops: u64,
    pub pauses: u64,
    /// The drops that `loss` and `link_loss` have caused.
    pub random_drops: u64,
    /// The drops on links that were down.
    pub outage_drops: u64,
    /// Frames in which a bit was flipped.
    pub corruptions: u64,
    /// Frames that were held back, for others to overtake.
    pub reorderings: u64,
    /// The share of the time for which a frame was over half a round trip late.
    pub late_share: f64,
    /// Frames that were lost outside the model, because a ring or a socket was full.
    pub overflows: u64,
    /// Whether those two are within what a valid run may have.
    pub valid: bool,
}

/// A pcap file, which runs may share.
#[derive(Clone)]
pub(super) struct Capture(Arc<Mutex<PcapWriter<BufWriter<File>>>>);

impl Capture {
    pub(super) fn create(path: &Path) -> Result<Self, Failure> {
        let action = format!("write {}", path.display());
        let file = File::create(path).map_err(Failure::to(&action))?;
        Ok(Self(Arc::new(Mutex::new(
            PcapWriter::new(BufWriter::new(file)).map_err(Failure::to(&action))?,
        ))))
    }

    fn write(&self, frame: Option<&[u8]>) -> Result<(), Failure> {
        let (mut writer, now) =
            (lock(&self.0), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        let written = match frame {
            Some(frame) => PcapPacket::new(now, frame.len() as u32, frame)
                .map_err(Failure::new)
                .and_then(|packet| writer.write_packet(&packet).map(drop).map_err(Failure::new)),
            None => writer.flush().map_err(Failure::new),
        };
        written.map_err(Failure::to("write the capture"))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct State {
    wire: Wire,
    hosts: BTreeSet<u32>,
    fabric: Fabric<Frame>,
    clock: Clock,
    /// How far the model has come.
    now: Time,
    /// When faults and counts start, and whether they have.
    origin: Time,
    has_started: bool,
    cadence: Option<Cadence>,
    trace: Trace,
    /// How late a frame may be, the time for which some were later, and when that was last added to.
    tolerance: Time,
    late: Time,
    late_until: Time,
    tally: Tally,
    capture: Result<Option<Capture>, Failure>,
    is_stopping: bool,
}

pub(super) struct Switch {
    state: Arc<Mutex<State>>,
    thread: Option<JoinHandle<()>>,
}

impl Switch {
    /// It forwards at once, but has no faults before its [`start`](Self::start).
    pub(super) fn new(
        network: &Network,
        setup: &Setup,
        seed: u64,
        scale: u32,
        capture: Option<Capture>,
    ) -> Result<Self, Failure> {
        let wire = network
            .middle
            .run(|| Wire::open(network.mtu))?
            .map_err(Failure::to("open the switch's packet socket"))?;
        let (bell, rtt) =
            (wire.bell().map_err(Failure::to("share the switch's socket"))?, setup.longest_rtt());
        let mut fabric = Fabric::new(&setup.fabric, &setup.switch_link(), &setup.endpoint.cc, seed);
        fabric.corrupter = Some(Frame::corrupt);
        let state = Arc::new(Mutex::new(State {
            wire,
            hosts: network.hosts.keys().copied().collect(),
            fabric,
            clock: Clock { origin: Instant::now(), scale },
            now: 0,
            origin: Time::MAX,
            has_started: false,
            cadence: None,
            trace: Trace::default(),
            tolerance: fabric::time(rtt / 2),
            late: 0,
            late_until: 0,
            tally: Tally::default(),
            capture: Ok(capture),
            is_stopping: false,
        }));
        let (shared, tick) =
            (Arc::clone(&state), (rtt * scale / TICKS_PER_RTT).clamp(*TICK.start(), *TICK.end()));
        let thread = thread::Builder::new().name("switch".to_owned()).spawn(move || {
            let _ = rustix::thread::set_current_timer_slack(NonZero::new(1));
            while let Some(wait) =
                Some(lock(&shared)).filter(|state| !state.is_stopping).map(|mut state| state.turn())
            {
                match wait {
                    Duration::ZERO => thread::yield_now(),
                    _ if wait <= tick => thread::sleep(tick),
                    _ => bell(wait),
                }
            }
        });
        Ok(Self { state, thread: Some(thread.map_err(Failure::to("start the switch"))?) })
    }

    pub(super) fn start(&self, origin: Instant, cadence: Option<Cadence>) {
        let mut state = lock(&self.state);
        (state.origin, state.cadence) = (state.clock.at(origin).max(state.now), cadence);
    }

    pub(super) fn tally(&self) -> Result<Tally, Failure> {
        let mut state = lock(&self.state);
        let elapsed = state.now.saturating_sub(state.origin);
        state.tally(elapsed)
    }

    /// Adds its view of a run to the hosts'.
    pub(super) fn conclude(&self, seen: &mut Seen) -> Result<Tally, Failure> {
        let state = &mut *lock(&self.state);
        let Trace { queue_bytes, marks, trims, drops, .. } = std::mem::take(&mut state.trace);
        let trace = &mut seen.trace;
        for (ours, mut theirs) in [
            (&mut trace.queue_bytes, queue_bytes),
            (&mut trace.marks, marks),
            (&mut trace.trims, trims),
            (&mut trace.drops, drops),
        ] {
            theirs.cut(crate::results::figures::micros(seen.elapsed));
            *ours = theirs;
        }
        state.fabric.sample(seen.elapsed, trace);
        state.fabric.conclude(seen.elapsed, &mut seen.figures, trace);
        state.tally(seen.elapsed)
    }
}

impl Drop for Switch {
    fn drop(&mut self) {
        lock(&self.state).is_stopping = true;
        // A panic there has been reported already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl State {
    /// Catches up with the clock, and returns how long it is until more is due.
    fn turn(&mut self) -> Duration {
        for _ in 0..BATCH {
            let now = self.clock.now();
            let Some(arrival) = self.wire.receive() else {
                self.advance(now);
                let next = self.fabric.next_time();
                if next.is_none() {
                    self.record(None);
                }
                return next.map_or(IDLE, |next| {
                    self.clock.until(next).clamp(Duration::from_nanos(1), IDLE)
                });
            };
            // It enters the model when it left its host, however late we are.
            self.advance(self.clock.at(arrival.at));
            let is_ours = |packet: &Packet<Frame>| {
                self.hosts.contains(&packet.source) && self.hosts.contains(&packet.destination)
            };
            if let Some(packet) = frame::admit(arrival).filter(is_ours) {
                self.fabric.send(self.now, packet);
            }
        }
        Duration::ZERO
    }

    fn advance(&mut self, to: Time) {
        if !self.has_started && self.origin <= to {
            self.run_until(self.origin);
            self.fabric.start(self.now);
            self.wire.take_overflows();
            (self.has_started, self.late, self.tally) = (true, 0, Tally::default());
        }
        while let Some(cadence) =
            self.cadence.as_mut().filter(|cadence| self.origin.saturating_add(cadence.next) <= to)
        {
            let elapsed = cadence.advance();
            self.run_until(self.origin + elapsed);
            self.fabric.sample(elapsed, &mut self.trace);
        }
        self.run_until(to);
    }

    fn run_until(&mut self, end: Time) {
        while let Some(due) = self.fabric.next_time().filter(|&due| due <= end) {
            if let Some(News::Packet(packet)) = self.fabric.step() {
                self.deliver(packet, due);
            }
        }
        self.now = self.now.max(end);
    }

    fn deliver(&mut self, packet: Packet<Frame>, due: Time) {
        let (now, interface) = (self.clock.now(), interface_index(packet.destination));
        if due + self.tolerance < now {
            self.late +=
                now - std::mem::replace(&mut self.late_until, now).max(due + self.tolerance);
        }
        let Some(frame) = frame::release(packet) else { return };
        self.record(Some(&frame));
        let is_full = |error: std::io::Error| {
            matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EAGAIN))
        };
        self.tally.overflows += u64::from(self.wire.send(interface, &frame).is_err_and(is_full));
        self.tally.frames += 1;
    }

    /// Without a frame, writes out what is buffered. A full disk ends the capture, and not the traffic.
    fn record(&mut self, frame: Option<&[u8]>) {
        if let Ok(Some(capture)) = &self.capture
            && let Err(failure) = capture.write(frame)
        {
            self.capture = Err(failure);
        }
    }

    fn tally(&mut self, elapsed: Time) -> Result<Tally, Failure> {
        self.record(None);
        self.capture.clone()?;
        self.tally.overflows += u64::from(self.wire.take_overflows());
        let counts = self.fabric.counts;
        let tally = Tally {
            marks: counts.marks,
            trims: counts.trims,
            drops: counts.drops,
            pauses: counts.pauses,
            random_drops: counts.random_drops,
            outage_drops: counts.outage_drops,
            corruptions: counts.corruptions,
            reorderings: counts.reorderings,
            late_share: (self.late as f64 / elapsed.max(1) as f64).min(1.0),
            ..self.tally
        };
        Ok(Tally { valid: super::pace::complaint(&tally, None).is_none(), ..tally })
    }
}
