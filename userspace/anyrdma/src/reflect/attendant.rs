//! The thread that reflects for a target while its application is busy elsewhere.
//!
//! As with the engine, whoever calls does the work. This thread steps in once calls have stopped, so
//! that operations still become visible, questions are answered and no verdict stays in a batch.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::intake::Intake;
use super::lock;
use crate::{Error, Result};

/// It steps in after one to two of these without a call.
const TICK: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Attendant {
    signals: Arc<Signals>,
    thread: JoinHandle<()>,
}

#[derive(Debug, Default)]
struct Signals {
    calls: AtomicU64,
    /// It waits for a completion, and no longer for a tick.
    is_dormant: AtomicBool,
    is_dismissed: AtomicBool,
}

impl Attendant {
    pub(super) fn spawn(intake: &Arc<Mutex<Intake>>) -> Result<Self> {
        let (signals, intake) = (Arc::<Signals>::default(), Arc::clone(intake));
        let (shared, thread) =
            (Arc::clone(&signals), thread::Builder::new().name("anyrdma-reflect".into()));
        let thread = crate::helper::without_signals(|| thread.spawn(move || run(&intake, &shared)));
        Ok(Self { signals, thread: thread.map_err(Error::system("start a thread"))? })
    }

    /// The application is leaving a call, and may not be back.
    pub(super) fn on_return(&self) {
        self.signals.calls.fetch_add(1, SeqCst);
        if self.signals.is_dormant.load(SeqCst) && self.signals.is_dormant.swap(false, SeqCst) {
            self.thread.thread().unpark();
        }
    }

    pub(super) fn dismiss(self) {
        self.signals.is_dismissed.store(true, SeqCst);
        self.thread.thread().unpark();
        // A panic there has been reported already.
        let _ = self.thread.join();
    }
}

fn run(intake: &Mutex<Intake>, signals: &Signals) {
    let (bell, mut seen) = (lock(intake).carrier.queues.bell(), 0);
    while !signals.is_dismissed.load(SeqCst) {
        let calls = signals.calls.load(SeqCst);
        if std::mem::replace(&mut seen, calls) != calls {
            thread::park_timeout(TICK);
            continue;
        }
        // An application that holds the lock is waiting in a call, and does all this itself.
        let is_needed = intake.try_lock().is_ok_and(|mut intake| {
            intake.attend();
            intake.carrier.end.is_none()
        });
        signals.is_dormant.store(true, SeqCst);
        if signals.calls.load(SeqCst) == seen && !signals.is_dismissed.load(SeqCst) {
            if is_needed { bell.sleep(Duration::from_secs(1)) } else { thread::park() }
        }
        signals.is_dormant.store(false, SeqCst);
    }
}
