//! Records the commit, so that a saved result can say what made it.

use std::process::Command;

/// The directories that the command is built from.
const SOURCES: [&str; 4] = ["crc", "ebpf", "protocol", "userspace"];

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--no-optional-locks").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub(crate) fn record() {
    // An unpacked copy may lie inside another project's repository.
    let (Some(_), Some(root), Some(log), Some(commit)) = (
        git(&["ls-files", "--error-unmatch", "Cargo.toml"]),
        git(&["rev-parse", "--show-toplevel"]),
        git(&["rev-parse", "--path-format=absolute", "--git-path", "logs/HEAD"]),
        git(&["rev-parse", "--short=12", "HEAD"]),
    ) else {
        return;
    };
    let is_dirty = git(&[["-C", &root, "status", "--porcelain"], SOURCES].concat())
        .is_some_and(|changes| !changes.is_empty());
    println!("cargo::rustc-env=ANYRDMA_COMMIT={commit}{}", if is_dirty { "-dirty" } else { "" });
    let watched = SOURCES.iter().map(|source| format!("{root}/{source}")).chain([log]);
    for path in watched.filter(|path| std::fs::exists(path).unwrap_or(false)) {
        println!("cargo::rerun-if-changed={path}");
    }
}
