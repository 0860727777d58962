//! What comes from a file: settings, scenarios, size distributions, results, host lists and captures.
//!
//! The first byte chooses the kind. Each is refused with an error or taken, and never with a panic.

#![no_main]

#[allow(dead_code)]
#[path = "../../../userspace/cli/src/decode"]
mod decode {
    mod extension;
    mod fields;
    mod file;
    mod unified_bus;

    pub(crate) fn check(capture: &[u8]) {
        _ = file::read(capture, |frame| {
            assert!(fields::describe(frame).is_none_or(|fields| fields.contains_key("icrc_ok")));
            Ok(())
        });
    }
}

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyrdma::{Config, congestion, multipath};
use anyrdma_fuzz::{EXTENDED, POLICIES, files_in};
use anyrdma_lab::{Results, fuzzing};
use anyrdma_protocol::text;
use rustix::fs::{MemfdFlags, memfd_create};

/// The name of a file in memory that holds `bytes`, until the next call.
fn file_with(bytes: &[u8]) -> PathBuf {
    static FILE: LazyLock<File> =
        LazyLock::new(|| memfd_create("input", MemfdFlags::empty()).unwrap().into());
    FILE.write_all_at(bytes, 0).and_then(|()| FILE.set_len(bytes.len() as u64)).unwrap();
    format!("/proc/self/fd/{}", FILE.as_raw_fd()).into()
}

/// Also as variables and flags give them, a pair on each line.
fn check_settings(bytes: &[u8], text: &str) {
    let mut config = Config::load(Some(&file_with(bytes))).unwrap_or_default();
    for (key, value) in text.lines().filter_map(|line| line.split_once('=')) {
        _ = config.set(key.trim_matches(['#', ' ']), value.trim_matches(['"', ' ']));
    }
    _ = (config.check(), config.check_for_roce());
}

fn check_policy(choice: &str) {
    let algorithms = congestion::Registry::default();
    assert_eq!(algorithms.build(choice).is_ok(), algorithms.slowed(choice, 1000).is_ok());
    _ = multipath::Registry::default().build(choice);
}

fn seeds() -> Vec<Vec<u8>> {
    let mut captures = files_in("vectors/rxe", "pcap");
    captures.iter_mut().for_each(|capture| capture.truncate(1500));
    // Soft-RoCE sends neither Unified Bus nor the extension, so first frames are made to look like them.
    let (port, opcode, kind) = (40 + 37, 40 + 42, 40 + 54);
    for changes in [[(port, 0xB8), (opcode, 1)], [(opcode, 0xDA), (kind, 2)]] {
        for mut capture in captures.clone() {
            changes.iter().for_each(|&(offset, byte)| capture[offset] = byte);
            captures.push(capture);
        }
    }
    let policies = [EXTENDED, POLICIES].concat().into_iter().map(Vec::from);
    let kinds = [
        [files_in("configs", "toml"), files_in("configs/profiles", "toml")].concat(),
        policies.collect(),
        files_in("configs/scenarios", "toml"),
        files_in("configs/scenarios", "txt"),
        files_in("userspace/cli/tests", "json"),
        vec![b"# Two\n192.0.2.1:4 slots=4\n\"node-2\", ::1".into()],
        captures,
    ];
    let tagged = |(kind, files): (u8, Vec<Vec<u8>>)| {
        files.into_iter().map(move |file| [vec![kind], file].concat())
    };
    (0..).zip(kinds).flat_map(tagged).collect()
}

libfuzzer_sys::fuzz_target!(init: anyrdma_fuzz::sow(seeds), |bytes: &[u8]| {
    let Some((kind, bytes)) = bytes.split_first() else { return };
    match (kind % 7, text::decode(bytes)) {
        (0, Ok(text)) => check_settings(bytes, &text),
        (1, Ok(text)) => check_policy(&text),
        (2, Ok(text)) => fuzzing::scenario(&text),
        (3, Ok(text)) => fuzzing::sizes(&text),
        (4, _) => Results::load(&file_with(bytes)).iter().for_each(fuzzing::results),
        (5, Ok(text)) => fuzzing::host_list(&text),
        _ => decode::check(bytes),
    }
});
