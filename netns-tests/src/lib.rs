//! Helpers for the tests that cross real network namespaces. They need root: run `make test`.
//!
//! Every helper panics on failure, so a test that cannot run fails and says why.

mod browser;
mod connection;
mod mpi;
mod network;
mod process;
mod verbs;

use std::time::{Duration, Instant};

pub use browser::render;
pub use connection::{End, connect, open, open_with, random_bytes};
pub use mpi::{Mpi, OVER_LIBFABRIC, OVER_UCX};
pub use network::{
    Router, Switch, attach_foreign_xdp, ip, memory, nft, pair, pair_for, pair_with, sysctl,
};
pub use process::{Finished, Process, anyrdma, built, decode, perf, restricted, serve, tshark};
pub use verbs::{Launcher, Program, Setting, with_a_clock};

/// How long a test waits for anything. It is reached only when something is broken.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(PATIENCE, what, condition);
}

#[track_caller]
fn within(patience: Duration, what: &str, condition: impl FnMut() -> bool) {
    assert!(comes_true(patience, condition), "gave up waiting until {what}");
}

fn comes_true(patience: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() >= patience {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}
