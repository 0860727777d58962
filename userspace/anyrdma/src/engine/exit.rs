//! Sends the ACKs and goodbyes that are still owed when the process exits without destructors.

#![allow(unsafe_code, reason = "an exit hook")]

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::Engine;
use crate::fork::{self, Origin};
use crate::lock::FairLock;

static ENGINES: Mutex<Vec<(Origin, Weak<FairLock<Engine>>)>> = Mutex::new(Vec::new());

/// Unlike an `atexit` handler, this runs after the program's own, which may still use connections.
#[used]
#[unsafe(link_section = ".fini_array")]
static HOOK: extern "C" fn() = settle_all;

pub(super) fn settle_at_exit(engine: &Arc<FairLock<Engine>>) {
    // Nothing else refers to the hook, and a linker would leave it out.
    std::hint::black_box(&HOOK);
    let _never_inherited_locked = fork::hold_off();
    if let Ok(mut engines) = ENGINES.lock() {
        engines.retain(|(_, engine)| engine.strong_count() > 0);
        engines.push((Origin::here(), Arc::downgrade(engine)));
    }
}

extern "C" fn settle_all() {
    let Ok(engines) = ENGINES.try_lock() else { return };
    let ours = engines.iter().filter(|(origin, _)| !origin.is_ancestor());
    for engine in ours.filter_map(|(_, engine)| engine.upgrade()) {
        // A signal handler may be exiting on the very thread that holds the lock.
        if let Some(mut engine) = engine.lock_by(Instant::now() + Duration::from_millis(200)) {
            engine.say_goodbye();
        }
    }
}
