//! The thread that keeps one-sided operations, ACKs and timers going while no caller does.

use std::time::Duration;

use mio::{Events, Poll};
use parking_lot::{Mutex, MutexGuard};

use super::{Engine, now};

/// Runs until the engine closes. With `spin`, it does not sleep while it is in charge.
pub(super) fn run(engine: &Mutex<Engine>, mut poll: Poll, spin: bool) {
    let mut events = Events::with_capacity(16);
    let mut is_in_charge = true;
    loop {
        // A signal is the only thing that makes this fail, and counts as a wake-up like any other.
        let _ = poll.poll(&mut events, (spin && is_in_charge).then_some(Duration::ZERO));
        let mut engine = engine.lock();
        is_in_charge = engine.watch.on_wake(now());
        while is_in_charge && !engine.is_closing {
            let is_busy = engine.drive(now(), None);
            drop(engine.tidy());
            if !is_busy {
                break;
            }
            // A caller waits for one batch at most, and then takes over.
            MutexGuard::bump(&mut engine);
            is_in_charge = engine.watch.is_listening();
        }
        if engine.is_closing {
            return;
        }
        engine.hand_over_leftovers();
        MutexGuard::unlock_fair(engine);
    }
}
