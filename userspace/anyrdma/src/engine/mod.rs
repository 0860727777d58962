//! The engine: its devices and their links, driven by whoever calls.
//!
//! Posting and polling move packets on the caller's thread, with no hand-off. The `background`
//! thread takes over when callers stop, and `watch` decides when that is.

mod ack_hold;
mod background;
mod clock;
mod closing;
mod connections;
mod devices;
mod duties;
mod echo;
mod exit;
mod follower;
mod grace;
mod habit;
mod open;
mod posts;
mod routing;
mod runtime;
mod shared;
mod soundings;
mod switchboard;
mod watch;

use std::sync::Arc;
use std::thread::Thread;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::{self, Device, Event, Flags, SendRequest};
use anyrdma_protocol::ub;
use anyrdma_protocol::wire::roce::{Mtu, Qpn};
use memmap2::MmapRaw;
use rustc_hash::FxHashMap;

use crate::helper::Flag;
use crate::host::Interface;
use crate::link::{Links, RECEIVE_BATCH};
use crate::memory::prepare_landing;
use crate::share::name::Mailbox;
use crate::{Counters, QpFailure, Result};
use ack_hold::AckHold;
use echo::Echo;
use habit::Habit;
use posts::Posts;
use switchboard::Switchboard;
use watch::Watch;

pub(crate) use clock::now;
pub use connections::Sink;
pub(crate) use devices::Awaited;
pub(crate) use runtime::Runtime;
pub(crate) use shared::Shared;

/// How soon the listening background thread sends what a caller left behind.
const LEFTOVER_DELAY: Duration = Duration::from_micros(100);
/// After this many empty polls in a row, the caller is taken to be spinning.
const SPINNING_POLLS: u32 = 32;
/// How often one round looks for the answer to a load or a store. On `shm`, that spans its round trip.
const BLOCKED_LOOKS: usize = 64;
/// The same for a caller whose last poll was in vain. A look costs a fraction of a round.
const SPINNING_LOOKS: usize = 16;
/// Timers wait for a backlog of received packets to clear, but for no more rounds than this.
const MAX_TIMER_POSTPONEMENTS: u32 = 64;

/// The path MTU for new connections. Windows and buffers are made for the one at the opening.
fn present_mtu(interface: &Interface, at_opening: Mtu) -> Mtu {
    Mtu::fitting(interface.mtu).unwrap_or(Mtu::MIN).min(at_opening)
}

/// The packets that came and went in one round.
struct Round {
    received: usize,
    sent: usize,
}

pub(crate) struct Engine {
    pub(crate) device: Device,
    pub(crate) ub: Option<ub::Device>,
    is_ub_first: bool,
    /// Whether anyone has asked for each connection's counters.
    pub(crate) is_metered: bool,
    pub(crate) links: Links,
    /// The memory behind each region, by address. It stays until the device releases the region.
    pub(crate) mappings: FxHashMap<u64, MmapRaw>,
    /// Takes the device's events as they happen. Without one, they wait to be polled.
    pub(crate) observer: Option<Box<dyn FnMut(Event) + Send>>,
    /// Or why an `xdp` endpoint has no share in the UDP port.
    switchboard: Result<Switchboard, String>,
    /// It keeps the slot ours. In a named memory, the seat does.
    mailbox: Option<Mailbox>,
    /// Work that must be done inside the endpoint's network namespace.
    errands: Vec<Box<dyn FnOnce() + Send>>,
    /// When the background thread will next see to connection management by itself.
    next_duty: Option<Instant>,
    watch: Watch,
    /// Threads that sleep until something completes.
    sleepers: Vec<(Awaited, Thread)>,
    posts: Posts,
    ack_hold: AckHold,
    habit: Habit,
    echo: Echo,
    empty_polls: u32,
    timer_postponements: u32,
    /// When a packet last came or went, and when one was last looked for.
    last_traffic: Instant,
    last_round: Instant,
    last_large_batch: Instant,
    /// Wakes the follower, which sleeps while there is none.
    on_traffic: Option<Arc<Flag>>,
    is_closing: bool,
}

impl Engine {
    fn new(
        device: Device,
        links: Links,
        mailbox: Option<Mailbox>,
        switchboard: Result<Switchboard, String>,
        watch: Watch,
    ) -> Self {
        Self {
            device,
            ub: None,
            is_ub_first: false,
            is_metered: false,
            posts: Posts::new(links.chunk()),
            links,
            mappings: FxHashMap::default(),
            observer: None,
            switchboard,
            mailbox,
            errands: Vec::new(),
            next_duty: None,
            watch,
            sleepers: Vec::new(),
            ack_hold: AckHold::default(),
            habit: Habit::default(),
            echo: Echo::default(),
            empty_polls: 0,
            timer_postponements: 0,
            last_traffic: Instant::ZERO,
            last_round: Instant::ZERO,
            last_large_batch: Instant::ZERO,
            on_traffic: None,
            is_closing: false,
        }
    }

    #[inline]
    pub(crate) fn post(&mut self, qpn: Qpn, request: &SendRequest<'_>) -> Result<(), roce::Error> {
        self.enqueue(qpn, request).map(|()| self.on_posted())
    }

    /// [`on_posted`](Self::on_posted) must follow.
    #[inline(always)]
    pub(crate) fn enqueue(
        &mut self,
        qpn: Qpn,
        request: &SendRequest<'_>,
    ) -> Result<(), roce::Error> {
        let is_alone = self.device.post_send(qpn, request)?;
        self.posts.add(is_alone, request.flags.contains(Flags::SIGNALLED));
        Ok(())
    }

    /// Requests that are not due, and are no reply, wait for a poll, an ACK or the timer.
    #[inline]
    pub(crate) fn on_posted(&mut self) {
        if self.posts.are_due() || self.ack_hold.expects_reply() || self.echo.is_awaited() {
            self.send_posts(now());
        }
        self.hand_over_leftovers();
    }

    #[inline]
    fn send_posts(&mut self, now: Instant) {
        self.send_data(now);
        // A deep receive queue is cold, and the round trip hides the wait for its next buffer.
        self.device.take_next_landing().into_iter().for_each(prepare_landing);
        self.echo.on_post(now);
        if !self.ack_hold.on_post(now) {
            self.send_acks(now);
        }
        self.links.flush(now);
        self.last_traffic = now;
    }

    fn send_all(&mut self, now: Instant) {
        self.send_data(now);
        self.send_acks(now);
        self.links.flush(now);
        self.last_traffic = now;
    }

    /// Takes completions. The engine runs only if none is waiting, which lets posts pile up into
    /// batches while a caller works through its completions one by one.
    #[inline]
    fn poll<E>(
        &mut self,
        awaited: Awaited,
        mut take: impl FnMut(&mut Self) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let mut count = take(self)?;
        let is_driving = count == 0;
        if is_driving {
            self.drive(now(), Some(awaited));
            count = take(self)?;
        }
        self.empty_polls = if count == 0 { self.empty_polls.saturating_add(1) } else { 0 };
        let may_sleep = matches!(awaited, Awaited::Cq(cq) if self.device.is_armed(cq));
        if self.empty_polls >= SPINNING_POLLS || (!may_sleep && self.expects_poll(count)) {
            if is_driving {
                self.watch.stand_by(self.last_round);
            }
        } else if may_sleep || self.device.is_open_to_peers() {
            // The caller has no reason to poll again, and may now wait for an event, or for a
            // peer's WRITE by watching memory. Any grace period would land in each round trip.
            self.watch.listen();
        }
        self.hand_over_leftovers();
        Ok(count)
    }

    /// Whether a caller that has just taken `count` completions will be back for more.
    #[inline]
    fn expects_poll(&mut self, count: usize) -> bool {
        if self.has_outstanding_requests() {
            return true;
        }
        let is_streaming = self.posts.on_all_finished();
        if self.has_outstanding_work() {
            count == 0 || !self.device.is_open_to_peers() || self.habit.will_return()
        } else {
            is_streaming && self.habit.will_return()
        }
    }

    /// A round on nobody's behalf. Returns whether another is due at once. If not, whatever comes
    /// next signals a descriptor.
    fn catch_up(&mut self) -> bool {
        let Round { received, sent } = self.drive(now(), None);
        if received >= RECEIVE_BATCH / 2 {
            self.last_large_batch = self.last_round;
        }
        received >= RECEIVE_BATCH
            || (received + sent > 0 && (self.has_data() || self.has_due_replies()))
    }

    /// One round: receive, run timers, transmit.
    #[inline]
    fn drive(&mut self, now: Instant, polled: Option<Awaited>) -> Round {
        let will_return = polled.is_some() && !self.watch.is_listening();
        let looks = match polled {
            // A load or a store blocks, so its caller has nothing else to do between two looks.
            Some(Awaited::Access(_)) => BLOCKED_LOOKS,
            Some(_) if self.empty_polls > 0 && !self.has_any_data() => SPINNING_LOOKS,
            _ => 1,
        };
        let received =
            self.links.receive(now, (&mut self.device, self.ub.as_mut()), will_return, looks);
        if self.links.intake.has_duties() {
            self.watch.summon();
        }
        // After a stall, the ACK that a timer is about to give up on may be further down the ring.
        if received < RECEIVE_BATCH || self.timer_postponements == MAX_TIMER_POSTPONEMENTS {
            self.timer_postponements = 0;
            self.handle_timeout(now);
        } else {
            self.timer_postponements += 1;
        }
        let holds_acks = match (self.queue_with_receive(polled), polled) {
            (Some(queue), _) => self.ack_hold.on_receive(now, queue),
            (_, Some(polled)) if self.ack_hold.on_no_receive(now, polled) => true,
            _ => received > 0 && self.has_replies() && self.echo.on_arrival(now),
        };
        let acks = if holds_acks { 0 } else { self.send_acks(now) };
        let sent = acks + self.send_data(now);
        self.links.flush(now);
        self.last_round = now;
        if received + sent > 0 {
            self.last_traffic = now;
            if self.on_traffic.is_some() {
                self.wake_follower();
            }
        } else {
            self.links.capture.flush();
        }
        Round { received, sent }
    }

    #[cold]
    fn wake_follower(&mut self) {
        self.on_traffic.take().into_iter().for_each(|flag| flag.raise());
    }

    pub(crate) fn counters(&self) -> Counters {
        Counters {
            transport: *self.device.counters(),
            link: self.links.counters(),
            ub: self.ub.as_ref().map(|ub| *ub.counters()).unwrap_or_default(),
        }
    }

    /// A caller is about to sleep until something completes.
    pub(crate) fn hand_over(&mut self) {
        self.empty_polls = 0;
        self.watch.listen();
        if self.has_data() || self.has_replies() {
            self.send_all(now());
        }
        self.hand_over_leftovers();
    }

    /// Has a listening background thread wake for the next timer, and for anything left unsent.
    /// One that stands by wakes soon in any case.
    #[inline(always)]
    pub(crate) fn hand_over_leftovers(&mut self) {
        if self.watch.is_listening() {
            self.set_alarm();
        }
    }

    #[inline(never)]
    fn set_alarm(&mut self) {
        let has_leftovers = self.has_data() || self.has_due_replies() || self.links.has_backlog();
        // An ACK that waits for an answer seldom needs the alarm, which is mostly set already.
        let delay = has_leftovers
            .then_some(LEFTOVER_DELAY)
            .or(self.has_replies().then_some(grace::SHORTEST));
        let soon = Instant::earliest(delay.map(|it| now() + it), self.links.before_sleep());
        self.watch.wake_by(Instant::earliest(self.poll_timeout(), soon));
    }

    #[inline]
    fn has_due_replies(&self) -> bool {
        self.has_replies() && !self.echo.is_awaited()
    }

    /// Whether polls have found no traffic for that long.
    #[inline]
    fn has_idled(&self, time: Duration) -> bool {
        self.last_round > self.last_traffic + time
    }

    /// Whether [`tidy`](Self::tidy) has anything to do.
    #[inline(always)]
    fn has_chores(&self) -> bool {
        !self.sleepers.is_empty()
            || self.device.has_released()
            || (self.device.has_events() && self.observer.is_some())
    }

    /// Passes on events, wakes threads whose completions have come, and returns the memory that can now be unmapped.
    fn tidy(&mut self) -> Vec<MmapRaw> {
        if let Some(observer) = &mut self.observer {
            while let Some(event) = self.device.poll_event() {
                // An observer's users see only a status code.
                if let Event::Failed(qpn, _) = event {
                    tracing::warn!("{}", QpFailure::of(&self.device, &self.links, qpn, None));
                }
                observer(event);
            }
        }
        let is_served =
            |(awaited, _): &mut (Awaited, Thread)| awaited.has_come(&self.device, self.ub.as_ref());
        self.sleepers.extract_if(.., is_served).for_each(|(_, thread)| thread.unpark());
        let released = std::iter::from_fn(|| self.device.poll_released());
        released.filter_map(|region| self.mappings.remove(&region.host_address)).collect()
    }
}
