//! Builds the verbs libraries for the command to carry, because `cargo install` installs only programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// It compiles the engine a second time, so an ordinary build leaves the libraries beside the command.
pub(crate) fn embed_if_needed() {
    println!("cargo::rustc-check-cfg=cfg(embeds_libraries)");
    // Cargo leaves this file in the checkouts that it makes, as for `cargo install --git`.
    if !cfg!(feature = "embed") && !Path::new("../../.cargo-ok").exists() {
        return;
    }
    // Stable Cargo cannot depend on a cdylib's file. The outer build has the lock on its own directories.
    let directory = PathBuf::from(variable("OUT_DIR")).join("libraries");
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "-p", "anyrdma-verbs", "-p", "anyrdma-rdmacm"])
        .args(["--target", &target])
        .args((profile == "release").then_some("--release"))
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .status();
    assert!(status.is_ok_and(|status| status.success()), "could not build the verbs libraries");
    let built = directory.join(target).join(profile);
    println!("cargo::rustc-cfg=embeds_libraries");
    println!("cargo::rustc-env=ANYRDMA_EMBEDDED={}", built.display());
    for source in ["..", "../../crc", "../../protocol", "../../ebpf/steer.o", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
}
