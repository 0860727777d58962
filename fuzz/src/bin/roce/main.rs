//! Two RoCE devices, in the harness of the protocol's tests.

#![no_main]

mod forger;
mod honest;

#[allow(dead_code)]
#[path = "../../../../protocol/tests/roce/host.rs"]
mod host;
#[allow(dead_code, unused_imports)]
#[path = "../../../../protocol/tests/roce/hostile.rs"]
mod hostile;
#[path = "../../../../protocol/tests/roce/model.rs"]
mod model;
#[allow(dead_code)]
#[path = "../../../../protocol/tests/roce/network.rs"]
mod network;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match bytes {
    [0xFF, rest @ ..] => honest::run(rest),
    _ => forger::run(bytes),
});
