//! Records the commit, so that a saved result can say what made it.

use std::process::Command;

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
    let is_dirty = git(&["-C", &root, "status", "--porcelain", "protocol", "userspace"])
        .is_some_and(|changes| !changes.is_empty());
    println!("cargo::rustc-env=ANYRDMA_COMMIT={commit}{}", if is_dirty { "-dirty" } else { "" });
    let watched = [log, format!("{root}/protocol"), format!("{root}/userspace")];
    for path in watched.iter().filter(|path| std::fs::exists(path).unwrap_or(false)) {
        println!("cargo::rerun-if-changed={path}");
    }
}
