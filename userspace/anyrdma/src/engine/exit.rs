//! Sends the ACKs and goodbyes that are still owed when the process exits without destructors.

use std::sync::{Arc, Mutex, Once, Weak};
use std::time::{Duration, Instant};

use super::Engine;
use crate::fork::{self, Origin};
use crate::lock::FairLock;

static ENGINES: Mutex<Vec<(Origin, Weak<FairLock<Engine>>)>> = Mutex::new(Vec::new());

pub(super) fn settle_at_exit(engine: &Arc<FairLock<Engine>>) {
    static HOOK: Once = Once::new();
    // SAFETY: the hook is a plain function that lives as long as this library.
    HOOK.call_once(|| unsafe {
        libc::atexit(settle_all);
    });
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
