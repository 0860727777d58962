//! Algorithms that are chosen outside the program: ours, and one from another crate.

use std::process::Command;

use anyrdma_netns_tests::*;

#[test]
fn perftest_is_pulled_and_sprayed_without_knowing() {
    for setting in [Setting::Xdp, Setting::User] {
        let (pair, launcher, captures) =
            (pair(), Launcher::new(setting), tempfile::tempdir().unwrap());
        Process::run(Command::new("chmod").arg("777").arg(captures.path())).success();
        let flags =
            format!("--cc eqds --paths two-choice --capture {}/%p.pcap", captures.path().display());
        launcher.play(&pair, &Program::symmetric(format!("{flags} -- ib_write_bw -n 100")));
        let files = Vec::from_iter(std::fs::read_dir(captures.path()).unwrap());
        assert!(files.len() >= 2, "each end makes a capture: {files:?}");
        for capture in files {
            let decoded = Process::run(
                Command::new(built("anyrdma")).arg("decode").arg(capture.unwrap().path()),
            )
            .success();
            assert!(decoded.contains("message=to-sender"));
        }
    }
}

#[test]
fn the_example_plugin_is_selectable_in_perf_in_the_lab_and_under_run() {
    assert!(include_str!("../../../examples/aimd/src/lib.rs").lines().count() < 100);
    let (pair, launcher) =
        (pair(), Launcher::from(Setting::Udp, &built("anyrdma").with_file_name("../aimd/debug")));
    launcher.play(&pair, &Program::symmetric("--cc aimd:decrease=0.3 -- ib_write_bw"));

    // It has no receiver half, so the server needs no plug-in.
    let server = serve(&pair.b, "--link udp");
    let client = format!("perf write {} --cc aimd --verify --seconds 0.1 --json", pair.b.ipv4);
    assert!(
        Process::run(launcher.anyrdma(&pair.a).args(client.split(' '))).json()["verified_bytes"]
            .as_u64()
            > Some(0)
    );
    server.finish().success();

    let scenario = concat!(env!("CARGO_MANIFEST_DIR"), "/../configs/scenarios/incast.toml");
    let lab = ["lab", "run", scenario, "--json", "--variant", "none", "--set", "cc=aimd"];
    let rows = Process::run(launcher.anyrdma(&pair.a).args(lab)).json();
    assert!(
        rows[0]["marks"].as_u64() > Some(0) && rows[0]["retransmits"].as_u64().unwrap() < 5000,
        "{rows}"
    );
    Process::run(Command::new(built("anyrdma")).args(lab))
        .assert_failed(2, &["unknown congestion algorithm"]);
}
