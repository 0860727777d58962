//! Lines on the program's stderr. `ANYRDMA_LOG` is `off`, `warn` (the default), `info` or `debug`.

use std::fmt::{self, Display, Write};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{LazyLock, Once};
use std::time::SystemTime;

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// A program that fails in a loop must not fill a disk.
const LINES_PER_PERIOD: u32 = 100;
const PERIOD_SECONDS: u64 = 10;

static LEVEL: LazyLock<LevelFilter> = LazyLock::new(|| {
    let setting = std::env::var("ANYRDMA_LOG").ok().filter(|setting| !setting.trim().is_empty());
    setting.map_or(Ok(LevelFilter::WARN), |setting| setting.trim().parse()).unwrap_or_else(|_| {
        write("ANYRDMA_LOG must be off, warn, info or debug; using warn");
        LevelFilter::WARN
    })
});

/// Has the engine's messages come here too.
pub(crate) fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| drop(tracing::subscriber::set_global_default(Stderr)));
}

pub(crate) fn warn(message: impl Display) {
    if Level::WARN <= *LEVEL {
        write(message);
    }
}

fn write(message: impl Display) {
    static PERIOD: AtomicU64 = AtomicU64::new(0);
    static LINES: AtomicU32 = AtomicU32::new(0);
    let period = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() / PERIOD_SECONDS;
    if PERIOD.swap(period, Ordering::Relaxed) != period {
        LINES.store(0, Ordering::Relaxed);
    }
    let line = match LINES.fetch_add(1, Ordering::Relaxed) {
        0..LINES_PER_PERIOD => format!("anyrdma: {message}\n"),
        LINES_PER_PERIOD => {
            format!("anyrdma: too many messages; leaving them out for up to {PERIOD_SECONDS} s\n")
        }
        _ => return,
    };
    // In one write, and past std's lock, which a forked child might find taken.
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
}

struct Stderr;

impl Subscriber for Stderr {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= *LEVEL
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |_: &Field, value: &dyn fmt::Debug| _ = write!(message, "{value:?}"));
        write(message);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
