//! Two devices on a fake clock, exchanging real frames over a network that can misbehave.

mod cm;
mod congestion;
mod errors;
mod extension;
mod host;
mod hostile;
mod lanes;
mod mixes;
mod model;
mod network;
mod reliable;
mod runs;
mod shortcut;
mod states;
mod trains;
mod unreliable;
mod windows;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run. `PROPTEST_CASES` asks for more of them.
fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(4791),
        failure_persistence: None,
        max_shrink_time: 20_000,
        ..Config::default()
    }
}
