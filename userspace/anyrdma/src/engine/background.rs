//! The thread that keeps one-sided operations, ACKs and timers going while no caller does, and that
//! deals with other processes and with connection management in any case.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem};

use mio::{Events, Poll};

use super::watch::DUTY;
use super::{Engine, now};
use crate::lock::FairLock;
use crate::{Config, helper};

/// After this long of unbroken traffic, the thread looks for other duties, and then goes on.
const MAX_STINT: Duration = Duration::from_millis(1);
/// After a large batch the next is looked for this long, because waking the thread costs its sender too.
const LINGER: Duration = Duration::from_micros(100);

pub(super) fn spawn(
    engine: &Arc<FairLock<Engine>>,
    poll: Poll,
    config: &Config,
) -> io::Result<JoinHandle<()>> {
    let (engine, thread) = (Arc::clone(engine), thread::Builder::new().name("anyrdma".to_owned()));
    let (cpus, spin) = (config.cpus.clone(), config.spin);
    helper::without_signals(|| {
        thread.spawn(move || {
            helper::pin(&cpus);
            ask_for_short_slices();
            run(&engine, poll, spin);
        })
    })
}

/// With `spin`, the thread does not sleep while it is in charge.
fn run(lock: &FairLock<Engine>, mut poll: Poll, spin: bool) {
    let mut events = Events::with_capacity(16);
    let (mut is_in_charge, mut next_duty, mut linger_until) = (true, None, now());
    loop {
        let lingers = is_in_charge && now() < linger_until;
        let timeout = if lingers || (spin && is_in_charge) {
            Some(Duration::ZERO)
        } else {
            next_duty.map(|at| at - now())
        };
        // A signal is the only thing that makes this fail, and counts as a wake-up like any other.
        let _ = poll.poll(&mut events, timeout);
        if lingers && !spin && events.is_empty() {
            thread::yield_now();
            continue;
        }
        let woke = now();
        let has_duties = events.iter().any(|event| event.token() == DUTY)
            || next_duty.is_some_and(|at| at <= woke);
        // Queueing behind a caller, often one that this thread has just displaced, would cost both a
        // sleep. So the caller does the round.
        let engine = if has_duties || spin { Some(lock.lock()) } else { lock.lock_or_leave_note() };
        let Some(mut engine) = engine else { continue };
        if has_duties && !engine.is_closing {
            next_duty = engine.do_duties(woke);
        }
        let mut has_taken_over = !engine.watch.is_listening();
        is_in_charge = engine.watch.on_wake(woke);
        let mut is_busy = is_in_charge;
        while is_busy && !engine.is_closing {
            is_busy = engine.catch_up();
            if engine.last_large_batch == engine.last_round {
                linger_until = now() + LINGER;
            }
            if std::mem::take(&mut has_taken_over) && engine.last_traffic == engine.last_round {
                engine.habit.on_absence();
            }
            drop(engine.tidy());
            // A caller waits for one batch at most, and then takes over.
            if is_busy && lock.is_wanted() {
                drop(engine);
                engine = lock.lock();
                is_in_charge = engine.watch.is_listening();
                is_busy = is_in_charge;
            }
            if is_busy && engine.last_round - woke > MAX_STINT {
                engine.watch.wake_by(Some(woke));
                break;
            }
        }
        if engine.is_closing {
            return;
        }
        drop(engine.tidy());
        if !(spin && is_in_charge) {
            engine.hand_over_leftovers();
        }
        engine.links.capture.flush();
    }
}

/// From Linux 6.12, a thread with a shorter time slice gets the CPU from a spinning one as soon as
/// it wakes. It gets no larger a share, so this needs no privilege.
#[allow(unsafe_code, reason = "system calls")]
fn ask_for_short_slices() {
    // SAFETY: the struct is plain data, and its size is passed along.
    unsafe {
        let mut settings: libc::sched_attr = mem::zeroed();
        let has_read =
            libc::syscall(libc::SYS_sched_getattr, 0, &raw mut settings, size_of_val(&settings), 0)
                == 0;
        if has_read && settings.sched_policy == libc::SCHED_OTHER as u32 {
            settings.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const settings, 0);
        }
    }
}
