//! Decides what wakes the background thread.
//!
//! While it *listens*, any packet wakes it. While callers poll, that would only take the CPU from
//! them, so it *stands by*: its links are out of the poll set, and callers keep pushing its alarm
//! ahead. When they stop, the alarm rings and it listens again.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use anyrdma_protocol::Instant;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token, Waker};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::grace::Grace;

/// A link or the alarm.
const ANY: Token = Token(0);
/// Something that only the background thread does, and so cannot wait for callers to stop.
pub(super) const DUTY: Token = Token(1);

pub(super) struct Watch {
    registry: Registry,
    links: Vec<RawFd>,
    timer: OwnedFd,
    waker: Waker,
    alarm: Option<Instant>,
    grace: Grace,
    is_listening: bool,
}

impl Watch {
    /// Starts out listening.
    pub(super) fn new(registry: Registry, links: Vec<RawFd>) -> io::Result<Self> {
        let timer = timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC,
        )?;
        for source in links.iter().chain([&timer.as_raw_fd()]) {
            registry.register(&mut SourceFd(source), ANY, Interest::READABLE)?;
        }
        let waker = Waker::new(&registry, DUTY)?;
        Ok(Self {
            registry,
            links,
            timer,
            waker,
            alarm: None,
            grace: Grace::default(),
            is_listening: true,
        })
    }

    /// Has `source` wake the thread until it closes, even while that stands by.
    pub(super) fn always(&self, source: RawFd) -> io::Result<()> {
        self.registry.register(&mut SourceFd(&source), DUTY, Interest::READABLE)
    }

    /// For a bell, which rings only while the thread listens.
    pub(super) fn rung_by(&self, bell: RawFd) -> io::Result<()> {
        self.registry.register(&mut SourceFd(&bell), ANY, Interest::READABLE)
    }

    /// Wakes the thread now.
    pub(super) fn summon(&self) {
        report(self.waker.wake());
    }

    #[inline]
    pub(super) fn is_listening(&self) -> bool {
        self.is_listening
    }

    #[inline]
    pub(super) fn listen(&mut self) {
        if !std::mem::replace(&mut self.is_listening, true) {
            for link in &self.links {
                report(self.registry.register(&mut SourceFd(link), ANY, Interest::READABLE));
            }
        }
    }

    /// A caller has just driven the engine, and is expected back.
    #[inline]
    pub(super) fn stand_by(&mut self, now: Instant) {
        if std::mem::take(&mut self.is_listening) {
            self.grace.on_break(now);
            for link in &self.links {
                report(self.registry.deregister(&mut SourceFd(link)));
            }
        }
        // Moving the alarm is a system call, so it happens only twice per grace period.
        let (middle, end) = self.grace.on_poll(now);
        if self.alarm.is_none_or(|alarm| alarm < middle || alarm > end) {
            self.set_alarm(end);
        }
    }

    /// Makes sure that the alarm rings no later than `deadline`.
    #[inline]
    pub(super) fn wake_by(&mut self, deadline: Option<Instant>) {
        if let Some(deadline) = deadline
            && self.alarm.is_none_or(|alarm| deadline < alarm)
        {
            self.set_alarm(deadline);
        }
    }

    /// The thread has woken. Returns whether it is in charge, or callers still are.
    pub(super) fn on_wake(&mut self, now: Instant) -> bool {
        if self.alarm.take_if(|alarm| *alarm <= now).is_some() {
            self.listen();
        }
        self.is_listening
    }

    /// Setting the timer also clears its count, so it never needs to be read.
    fn set_alarm(&mut self, time: Instant) {
        self.alarm = Some(time);
        // A time of zero would stop the timer.
        let time = (time - Instant::ZERO).max(Duration::from_nanos(1));
        let it_value =
            Timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
        let setting = Itimerspec { it_value, it_interval: Timespec::default() };
        report(
            timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &setting)
                .map(drop)
                .map_err(Into::into),
        );
    }
}

/// These calls fail only when the kernel is out of memory, and callers can still drive the engine.
fn report(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        tracing::error!("the background thread may miss a wake-up: {error}");
    }
}
