//! Turns `exports.txt` into symbols with versions.
//!
//! Rust cannot give a function a version. So each export is a jump in assembly, which can have one.

use std::path::Path;
use std::{env, fs};

pub(crate) struct Export {
    pub(crate) version: &'static str,
    #[allow(dead_code, reason = "librdmacm only jumps")]
    pub(crate) kind: &'static str,
    pub(crate) name: &'static str,
}

impl Export {
    /// The name under which libibverbs has one of librdmacm's functions.
    pub(crate) fn inner_name(&self) -> Option<String> {
        self.version.starts_with("RDMACM").then(|| format!("anyrdma_{}", self.name))
    }
}

pub(crate) fn exports() -> impl Iterator<Item = Export> {
    include_str!("exports.txt").lines().filter(|line| !line.starts_with('#')).flat_map(|line| {
        let mut words = line.split_whitespace();
        let (version, kind) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
        words.map(move |name| Export { version, kind, name })
    })
}

/// The Rust source of a library's exports, and their versions.
#[derive(Default)]
pub(crate) struct Library {
    pub(crate) source: String,
    versions: Vec<String>,
}

impl Library {
    /// Exports a function that jumps to `target`, which may use the `operands` of `global_asm!`.
    pub(crate) fn function(&mut self, name: &str, version: &str, target: &str, operands: &str) {
        let (label, body) = (format!("export_{name}"), jump(target));
        let text = format!(
            ".pushsection .text; .balign 4; .globl {label}; .type {label}, %function; {label}: {body}; \
             .size {label}, . - {label}; .symver {label}, {name}@@{version}; .popsection"
        );
        self.source += &format!("std::arch::global_asm!({text:?}, {operands});\n");
        self.define(version);
    }

    pub(crate) fn define(&mut self, version: &str) {
        if !self.versions.iter().any(|defined| defined == version) {
            self.versions.push(version.to_owned());
        }
    }

    pub(crate) fn write(self, soname: &str) {
        let out = env::var("OUT_DIR").expect("cargo sets it");
        let script: String =
            self.versions.iter().map(|version| format!("{version} {{}};\n")).collect();
        for (file, text) in [("exports.rs", self.source), ("versions.map", script)] {
            fs::write(Path::new(&out).join(file), text).expect("the build directory is writable");
        }
        // Tests link the exports too. Threads and signal handlers outlive any `dlclose`.
        println!("cargo::rustc-link-arg=-Wl,--version-script={out}/versions.map");
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{soname},-z,nodelete");
        if !is_x86() {
            // GNU ld refuses our script beside rustc's own. On x86-64, LLD is rustc's default.
            println!("cargo::rustc-link-arg=-fuse-ld=lld");
        }
        println!("cargo::rerun-if-env-changed=CARGO_CFG_TARGET_ARCH");
    }
}

pub(crate) fn jump(target: &str) -> String {
    match env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
        Ok("x86_64") => format!("jmp {target}@PLT"),
        Ok("aarch64") => format!("b {target}"),
        other => panic!("the verbs libraries need a jump instruction for {other:?}; add it here"),
    }
}

fn is_x86() -> bool {
    env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "x86_64")
}
