//! `lab run` as a user meets it: its output, and its answers to mistakes.

use std::process::{Command, Output};

use serde_json::Value;

const SMALL: &str = "[fabric]\nhosts = 4\n\n[workload]\nflow_bytes = 100_000\n\n[[variant]]\ncc = 'eqds'\n\n[[variant]]\nname = 'other'\n";

fn lab(scenario: impl AsRef<[u8]>, arguments: &str) -> (Output, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("s.toml"), scenario).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyrdma"));
    command
        .current_dir(&directory)
        .args(["lab", "run", "s.toml"])
        .args(arguments.split_whitespace());
    (command.output().unwrap(), directory)
}

#[test]
fn it_keeps_its_contract_whatever_the_jobs_and_however_the_file_was_saved() {
    let (output, directory) = lab(SMALL, "--json --set seeds=3 --set workload.senders=2 --out a/b");
    let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert!(rows.iter().map(|row| &row["variant"]).eq(["eqds", "other"]));
    for row in &rows {
        assert!(
            row["ideal_us"].as_f64() < row["fct_us_p99"].as_f64()
                && row["fct_us_p99"] == row["fct_us_max"]
        );
        assert_eq!((&row["data_packets"], &row["retransmits"]), (&50.into(), &0.into()));
    }
    let saved: Value =
        serde_json::from_slice(&std::fs::read(directory.path().join("a/b/results.json")).unwrap())
            .unwrap();
    assert_eq!(saved[1]["runs"][2]["per_flow"][1]["bytes"], 100_000);

    let windows = Vec::from_iter(
        format!("\u{FEFF}{}", SMALL.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    assert_eq!(
        lab(windows, "--json --set seeds=3 --set workload.senders=2 --jobs 1").0.stdout,
        output.stdout
    );
    assert_eq!(
        String::from_utf8(lab(SMALL, "--variant other").0.stdout).unwrap().lines().count(),
        2
    );
}

#[test]
fn a_mistake_is_refused_with_its_line_and_the_nearest_choice() {
    let changed = |old, new| SMALL.replace(old, new);
    for (scenario, arguments, advice) in [
        (
            changed("hosts", "hsots"),
            "",
            "s.toml: line 2: unknown fabric key \"hsots\" (did you mean `hosts`?)",
        ),
        (changed("[fabric]", "[fabirc]"), "", "did you mean `fabric`?"),
        (
            changed("flow_bytes", "hosts"),
            "",
            "line 5: unknown key \"workload.hosts\" (did you mean `fabric.hosts`?)",
        ),
        (
            changed("= 4", "= 1"),
            "",
            "line 2: fabric.hosts must be a whole number from 2 to 16384, not \"1\"; the nearest is 2",
        ),
        (
            changed("eqds", "edqs"),
            "",
            "line 8: unknown congestion algorithm \"edqs\" (did you mean `eqds`?)",
        ),
        (changed("eqds", "caqm"), "", "line 8: caqm needs a tag"),
        (changed("other", "eqds"), "", "line 10: give this variant a name of its own"),
        (changed("hosts = 4", "rate = 100"), "", "line 2: fabric.rate must be bits per second"),
        (changed("hosts = 4", "rate = 100G"), "", "line 2: "),
        (changed("[[variant]]", "[[varaint]]"), "", "only [[variant]] is repeated"),
        (String::new(), "", "list from 1 to 256 variants"),
        (
            SMALL.into(),
            "--set workload.senders=4",
            "--set workload.senders=4: 4 senders and their receiver need 5 hosts",
        ),
        (SMALL.into(), "--set workload.kind=all2all", "all-to-all"),
        (
            SMALL.into(),
            "--set workload.kind=all-to-all --set fabric.hosts=1024",
            "the limit is 131072",
        ),
        (SMALL.into(), "--set workload.sizes=missing.txt", "missing.txt: No such file"),
        (SMALL.into(), "--set seed", "KEY=VALUE"),
        (SMALL.into(), "--variant ohter", "did you mean `other`?"),
    ] {
        let (output, _) = lab(scenario, arguments);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty() && message.contains(advice),
            "{advice}: {message}"
        );
    }
}

#[test]
fn a_flow_that_does_not_finish_fails_the_run_and_has_no_time() {
    for (arguments, cause) in
        [("--set limit=5us", "raise it"), ("--set fabric.failed_links=2", "does not answer")]
    {
        let (output, _) = lab(SMALL, &format!("--json {arguments}"));
        let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        assert!(output.status.code() == Some(1) && rows[0]["fct_us_max"].is_null());
        assert!(String::from_utf8(output.stderr).unwrap().contains(cause));
    }
}
