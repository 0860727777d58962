//! `anyrdma lab` with real packets, and its page in a real browser.
//!
//! Other tests share the CPU, so nothing here depends on a run's being on time.

mod hosts;
mod live;
mod page;
mod standing;

use std::path::Path;
use std::process::Command;

use anyrdma_lab::Host;
use anyrdma_netns_tests::*;
use serde_json::Value;

/// A host of its own, so that the test's labs meet no other's, with a copy of our scenarios.
struct Desk {
    launcher: Launcher,
    host: Host,
}

impl Desk {
    fn new(launcher: Launcher) -> Self {
        let scenarios = concat!(env!("CARGO_MANIFEST_DIR"), "/../configs/scenarios/.");
        Process::run(
            Command::new("cp")
                .args(["-r", "--no-preserve=all", scenarios])
                .arg(launcher.directory()),
        )
        .success();
        Process::run(Command::new("chmod").args(["-R", "a+rwX"]).arg(launcher.directory()))
            .success();
        // Otherwise the cable would vanish with the other host, at some later moment.
        let pair = pair();
        ip(&pair.a.namespace, "link del eth0");
        Self { launcher, host: pair.a }
    }

    fn directory(&self) -> &Path {
        self.launcher.directory()
    }

    fn lab(&self, arguments: &str) -> Command {
        let mut command = self.launcher.anyrdma(&self.host);
        command.env_remove("ANYRDMA_LINK").arg("lab").args(arguments.split_whitespace());
        command
    }
}

/// The rows of a `lab run --json`, in each of which all `bytes` have been verified.
#[track_caller]
fn verified(finished: &Finished, bytes: u64) -> Vec<Value> {
    let rows: Vec<Value> =
        serde_json::from_str(&finished.stdout).unwrap_or_else(|_| panic!("{finished:#?}"));
    assert!(
        !rows.is_empty()
            && rows.iter().all(|row| row["verified_bytes"] == bytes && row["unfinished"] == 0),
        "{finished:#?}"
    );
    assert_eq!(finished.code, Some(i32::from(rows.iter().any(|row| row["valid"] == false))));
    rows
}
