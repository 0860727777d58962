//! Two Unified Bus devices, in the harness of the protocol's tests.

#![no_main]

mod forger;
mod honest;

#[path = "../../../../protocol/tests/ub/checker.rs"]
mod checker;
#[allow(dead_code)]
#[path = "../../../../protocol/tests/ub/host.rs"]
mod host;
#[allow(dead_code)]
#[path = "../../../../protocol/tests/ub/network.rs"]
mod network;
#[allow(dead_code, unused_imports)]
#[path = "../../../../protocol/tests/ub/programs.rs"]
mod programs;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [0xFF, rest @ ..] => honest::run(rest),
    _ => forger::run(bytes),
});
