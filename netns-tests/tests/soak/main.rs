//! Mixed, verified traffic on both protocols, through a live fabric with every fault, while peers die.
//!
//! Each of four hosts is a process, and a client and a server of every other on each protocol. Two
//! live throughout, and two are killed again and again. `SOAK_SECONDS` and `SOAK_SEED` vary the run.

mod board;
mod client;
mod footprint;
mod host;
mod message;
mod queues;
mod server;
mod supervisor;

use std::env;
use std::time::Duration;

const HOSTS: usize = 4;

/// A host's process is this same test, started with [`host::VARIABLE`].
#[test]
fn soak() {
    if let Ok(role) = env::var(host::VARIABLE) {
        host::run(&role);
    }
    let number = |name, default| {
        env::var(name).map_or(default, |text: String| {
            text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}"))
        })
    };
    let (duration, seed) = (Duration::from_secs(number("SOAK_SECONDS", 8)), number("SOAK_SEED", 1));
    // There the lab's name meets no other's.
    let home = anyrdma_lab::Namespace::new().unwrap();
    home.run(|| supervisor::run(duration, seed)).unwrap();
}
