//! A page in Chromium, in a namespace that has no network.

use anyrdma_lab::Namespace;

use crate::Process;

/// The document as the browser has built it, and its console.
pub fn render(page: &std::path::Path) -> (String, Vec<String>) {
    let is_there = |name: &&str| std::process::Command::new(name).arg("--version").output().is_ok();
    let browser = ["chromium", "google-chrome"]
        .into_iter()
        .find(is_there)
        .expect("no Chromium; run `make test`");
    let (profile, mut command) =
        (tempfile::tempdir().unwrap(), Namespace::new().unwrap().command(browser));
    // These tests run as root, where it has no sandbox.
    command.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    command.args([
        "--enable-logging=stderr",
        "--dump-dom",
        &format!("--user-data-dir={}", profile.path().display()),
    ]);
    let finished = Process::run(command.arg(format!("file://{}", page.display())));
    let console = finished
        .stderr
        .lines()
        .filter(|line| line.contains(":CONSOLE"))
        .map(str::to_owned)
        .collect();
    (finished.success(), console)
}
