//! `lab run` as a user meets it: its output, and its answers to mistakes.

use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const SMALL: &str = "[fabric]\nhosts = 4\n\n[workload]\nflow_bytes = 100_000\n\n[[variant]]\ncc = 'eqds'\n\n[[variant]]\nname = 'other'\n";

fn lab(scenario: impl AsRef<[u8]>, arguments: &str) -> (Output, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("s.toml"), scenario).unwrap();
    (again(&directory, &format!("run s.toml {arguments}")), directory)
}

fn again(directory: &TempDir, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyrdma"));
    command.current_dir(directory).arg("lab").args(arguments.split_whitespace()).output().unwrap()
}

#[track_caller]
fn rows(output: &Output) -> Vec<Value> {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn read(directory: &TempDir, name: &str) -> String {
    std::fs::read_to_string(directory.path().join(name)).unwrap()
}

#[test]
fn it_keeps_its_contract_whatever_the_jobs_and_however_the_file_was_saved() {
    let (output, directory) = lab(SMALL, "--json --set seeds=3 --set workload.senders=2 --out a/b");
    let rows = rows(&output);
    assert!(rows.iter().map(|row| &row["variant"]).eq(["eqds", "other"]));
    for row in &rows {
        assert!(
            row["ideal_us"].as_f64() < row["fct_us_p99"].as_f64()
                && row["fct_us_p99"] == row["fct_us_max"]
        );
        assert_eq!((&row["data_packets"], &row["retransmits"]), (&50.into(), &0.into()));
    }
    let saved: Value = serde_json::from_str(&read(&directory, "a/b/results.json")).unwrap();
    assert_eq!(saved["variants"][1]["runs"][2]["per_flow"][1]["bytes"], 100_000);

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
        (changed("hosts = 4", "rate = “100G”"), "", "line 2: "),
        (changed("hosts = 4", "rate = 100GB/s"), "", "\"100GB/s\", which may mean bits or bytes"),
        (
            changed("100_000", "4KB"),
            "",
            "line 5: workload.flow_bytes: \"4KB\" may mean 4kB or 4KiB",
        ),
        (changed("100_000", "'2,000'"), "", "\"2,000\" may mean 2000 or a fraction"),
        (SMALL.into(), "--cc eqds,nscd", "--cc: unknown congestion algorithm \"nscd\""),
        (SMALL.into(), "--cc eqds,eqds", "a name of its own"),
        (SMALL.into(), "--sweep cc.share=0.9,0.8", "unknown swift parameter \"share\""),
        (SMALL.into(), "--metric fct_max", "did you mean `fct_us_max`?"),
        (SMALL.into(), "--scale 10", "add --live"),
        (SMALL.into(), "--cc eqds --set cc=swift", "keep one"),
        (SMALL.into(), "--seeds 1.000", "may mean 1000"),
        (SMALL.into(), "--metric victim_fct_us_p99", "has victims"),
        (
            SMALL.to_owned() + "metric = 'fct_us_p50'",
            "",
            "line 10: all variants are judged by one metric",
        ),
        (SMALL.into(), "--live --set fabric.hosts=200", "a live fabric takes 128"),
        (SMALL.into(), "--live --scale 10000 --set workload.flow_bytes=1GB", "the limit is 300"),
        (
            SMALL.into(),
            "--live --seeds 100 --set workload.kind=poisson --set workload.duration=5us",
            "draws no flow",
        ),
        (SMALL.into(), "--hosts missing", "missing: No such file"),
        (changed("[[variant]]", "[[varaint]]"), "", "only [[variant]] is repeated"),
        (String::new(), "", "it sets nothing"),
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
        let rows = rows(&output);
        assert!(output.status.code() == Some(1) && rows[0]["fct_us_max"].is_null());
        assert!(String::from_utf8(output.stderr).unwrap().contains(cause));
    }
}

#[test]
fn values_read_alike_in_any_usual_spelling() {
    let run = |rate: &str, mtu: &str, sizes: &str| {
        let scenario = format!(
            "\u{FEFF}# mine\r\n[fabric]\r\nhosts = 4\r\nrate = {rate} # fast\r\n\r\n[endpoint]\r\nmtu = {mtu}\r\n\
             [workload]\r\nkind = 'poisson'\r\nduration = '20us'\r\nsizes = 'sizes.csv'"
        );
        let (_, directory) = lab(scenario, "");
        std::fs::write(directory.path().join("sizes.csv"), sizes).unwrap();
        rows(&again(&directory, "run s.toml --json"))
    };
    let plain = run("100_000_000_000", "4096", "1024 0.5\n8192 1\n");
    assert_eq!(run("100G", "4KiB", "\u{FEFF}size,cdf\r\n1KiB,50%\r\n\r\n8 KiB, 100% # all"), plain);
    assert_eq!(run("100 Gbps", "'4 KiB'", "1024\t0.5\r8192\t1"), plain);
}

#[test]
fn flags_multiply_the_variants_and_rivals_meet_at_each_point_of_a_sweep() {
    let pairs = |arguments: &str| {
        let rows = rows(&lab(SMALL, &format!("--json {arguments}")).0);
        let pair = |row: &Value| {
            format!("{} {}", row["variant"], row["comparison"]["baseline"]).replace('"', "")
        };
        Vec::from_iter(rows.iter().map(pair))
    };
    assert_eq!(
        pairs("--cc dcqcn:g=0.1,ai=1G,eqds"),
        ["dcqcn:g=0.1,ai=1G null", "eqds dcqcn:g=0.1,ai=1G"]
    );
    assert_eq!(
        pairs("--variant other --cc nscc --paths spray,reps"),
        ["other/nscc/spray null", "other/nscc/reps other/nscc/spray"]
    );
    assert_eq!(
        pairs("--cc none --sweep cc.window=2,4"),
        ["none/window=2 null", "none/window=4 none/window=2"]
    );
    assert_eq!(
        pairs("--sweep workload.senders=1,3"),
        [
            "eqds/senders=1 null",
            "other/senders=1 eqds/senders=1",
            "eqds/senders=3 null",
            "other/senders=3 eqds/senders=3"
        ]
    );
    assert_eq!(pairs("--variant other,eqds"), ["other null", "eqds other"]);
    assert_eq!(
        pairs("--cc none --sweep cc.window=2,4 --sweep workload.senders=1,3")[3],
        "none/window=4/senders=3 none/window=2/senders=3"
    );
    let windows = rows(&lab(SMALL, "--json --cc none --sweep cc.window=2,4 --seeds 3").0);
    assert!(
        windows[1]["comparison"]["verdict"] == "better"
            && windows[1]["comparison"]["interval"][1].as_f64() < Some(-0.4)
    );
    let lone = String::from_utf8(lab(SMALL, "").0.stdout).unwrap();
    assert!(lone.contains("no difference shown") && lone.contains("use --seeds"), "{lone}");
}

#[test]
fn a_saved_run_is_repeated_from_its_own_file_alone() {
    let poisson = SMALL.replace(
        "flow_bytes = 100_000",
        "kind = 'poisson'\nduration = '20us'\nsizes = 'sizes.txt'",
    );
    let (_, directory) = lab(poisson, "");
    std::fs::write(directory.path().join("sizes.txt"), "1000 30\n9000 100").unwrap();
    let first =
        again(&directory, "run s.toml --seeds 2 --sweep fabric.loss=0,1% --out first --json");
    ["s.toml", "sizes.txt"]
        .iter()
        .for_each(|name| std::fs::remove_file(directory.path().join(name)).unwrap());
    assert_eq!(
        rows(&again(&directory, "run first/results.json --out second --json")),
        rows(&first)
    );
    for name in ["results.json", "results.csv", "report.html"] {
        assert!(
            read(&directory, &format!("first/{name}"))
                == read(&directory, &format!("second/{name}")),
            "{name}"
        );
    }
    let table = read(&directory, "first/results.csv");
    let mut table = csv::Reader::from_reader(table.as_bytes());
    let headings = table.headers().unwrap().clone();
    let cells = |name| {
        let column = headings.iter().position(|heading| heading == name).unwrap();
        move |record: &csv::StringRecord| record[column].to_owned()
    };
    let records = Vec::from_iter(table.records().map(Result::unwrap));
    assert!(records.iter().map(cells("seed")).eq(["1", "2"].repeat(4)));
    assert_eq!(
        ["format", "version", "fabric.loss", "fabric.delay"].map(|name| cells(name)(&records[7])),
        ["1", env!("CARGO_PKG_VERSION"), "1%", "1us"]
    );
}

#[test]
fn compare_fails_on_a_regression_and_on_what_it_cannot_tell() {
    let (_, directory) = lab(SMALL, "--seeds 3 --out old");
    let compare = |change: &str, flags: &str| {
        again(&directory, &format!("run s.toml --out new {change}"));
        let output = again(&directory, &format!("compare old new/results.json {flags}"));
        (
            output.status.code().unwrap(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    for (change, flags, status, phrase) in [
        ("--seeds 3", "", 0, "no difference shown"),
        ("--seeds 3 --set fabric.rate=120G", "", 0, "better"),
        ("--seeds 3 --set fabric.rate=80G", "", 1, "\"eqds\" has regressed: +"),
        ("--seeds 3 --set fabric.rate=80G", "--metric gbit_per_s", 1, "has regressed: -"),
        ("--seeds 3 --set fabric.rate=80G", "--tolerance 50%", 0, "was \"100G\", and is \"80G\""),
        ("--set fabric.rate=80G", "", 1, "may have regressed"),
        ("--seeds 3 --variant eqds", "", 1, "the new run lacks it"),
        ("--seeds 3 --set limit=1us", "", 1, "did not finish"),
        ("--seeds 3", "--tolerance 0.5", 2, "as in 5%"),
    ] {
        let (code, text) = compare(change, flags);
        assert!(code == status && text.contains(phrase), "{change} {flags}: {code}, {text}");
    }
    let saved = read(&directory, "old/results.json");
    for (text, advice) in [
        (saved.replace("\"format\":1", "\"format\":2"), "use a newer anyrdma"),
        (saved[..saved.len() / 2].to_owned(), "that `lab run --out DIR` writes"),
    ] {
        std::fs::write(directory.path().join("new/results.json"), text).unwrap();
        let output = again(&directory, "compare old new");
        assert!(
            output.status.code() == Some(2)
                && String::from_utf8(output.stderr).unwrap().contains(advice)
        );
    }
}

/// `format-1.json` was saved by the first version that had the format, and must never change.
#[test]
fn results_of_every_format_still_open_and_repeat() {
    let (directory, saved) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1.json"));
    assert_eq!(rows(&again(&directory, &format!("run {saved} --out new --json"))).len(), 2);
    let verdicts = rows(&again(&directory, &format!("compare {saved} new --json")));
    assert!(verdicts.len() == 2 && verdicts.iter().all(|verdict| verdict["interval"].is_array()));
}

#[test]
fn a_seed_that_draws_no_flow_is_no_good_run() {
    let (output, _) =
        lab(SMALL, "--seeds 100 --set workload.kind=poisson --set workload.duration=5us");
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("draws no flow"), "{said}");
}

#[test]
fn a_scenario_takes_the_longest_times_that_an_endpoint_does() {
    let (output, _) = lab(SMALL, "--variant other --set rtt=1s --set timeout=60s");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
