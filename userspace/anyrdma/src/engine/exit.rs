//! Sends the ACKs that are still held when the process exits without running destructors.

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::Engine;

/// Each engine with the process that opened it. A forked child must leave its parent's rings alone.
static ENGINES: Mutex<Vec<(u32, Weak<Mutex<Engine>>)>> = Mutex::new(Vec::new());

pub(super) fn settle_at_exit(engine: &Arc<Mutex<Engine>>) {
    static HOOK: Once = Once::new();
    // SAFETY: the hook is a plain function that lives as long as this library.
    HOOK.call_once(|| unsafe {
        libc::atexit(settle_all);
    });
    let mut engines = ENGINES.lock();
    engines.retain(|(_, engine)| engine.strong_count() > 0);
    engines.push((std::process::id(), Arc::downgrade(engine)));
}

extern "C" fn settle_all() {
    // The exiting thread may itself hold a lock, so never wait for one for long.
    let patience = Duration::from_millis(200);
    let Some(engines) = ENGINES.try_lock_for(patience) else { return };
    let ours = engines.iter().filter(|(owner, _)| *owner == std::process::id());
    for engine in ours.filter_map(|(_, engine)| engine.upgrade()) {
        if let Some(mut engine) = engine.try_lock_for(patience) {
            engine.settle_debts();
        }
    }
}
