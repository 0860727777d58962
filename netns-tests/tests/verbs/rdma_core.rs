//! rdma-core's own test suite, from Debian's python3-pyverbs, and its libraries' exports.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use anyrdma_netns_tests::*;

/// In rdma-core 44, which has 273 tests.
const PASSES: usize = 98;

/// The reasons to skip, each with the words that show it in a test's name or message. The first wins.
const EXCUSES: [(&str, &[&str]); 11] = [
    ("vendor hardware", &["test_mlx5_", "test_efa"]),
    ("what the host lacks", &["no huge pages", "cuda-python"]),
    ("on-demand paging", &["ODP is not supported"]),
    ("device memory", &["Device memory is not supported"]),
    ("dma-buf", &["test_dmabuf_"]),
    ("XRC", &["Create XRCD is not supported"]),
    (
        "raw-packet queue pairs and flow steering",
        &["QP type 8", "Raw Packet QP", "RAW QP", "test_flow.", "test_rss_traffic."],
    ),
    ("parent and thread domains", &["Parent Domain is not supported"]),
    ("tag matching", &["test_tag_matching."]),
    ("multicast", &["Multicast is not supported"]),
    ("objects shared between processes", &["Importing a device is not supported"]),
];

#[test]
fn the_suite_passes_on_shm() {
    the_suite_passes(&Launcher::new(Setting::Shm));
}

in_each_setting!(heavy the_suite_passes);
fn the_suite_passes(launcher: &Launcher) {
    let unpack =
        "cp -r /usr/share/doc/rdma-core/tests . && gunzip tests/*.gz && chmod -R a+rX tests";
    Process::run(Command::new("sh").args(["-c", unpack]).current_dir(launcher.directory()))
        .success();
    let pair = pair();
    let mut suite = launcher.run(&pair.a, "/usr/bin/python3 -B tests/run_tests.py -v");
    let run = Process::run(suite.env("ANYRDMA_LOG", "off"));
    assert_eq!(run.code, Some(0), "{}", run.stderr);

    // A test's name is on the line of its result, or on one before.
    let (mut name, mut passes, mut skips) = ("", 0, BTreeMap::<_, u32>::new());
    for line in run.stderr.lines() {
        name = line.split(' ').find(|word| word.starts_with("(tests.")).unwrap_or(name);
        passes += usize::from(line.ends_with("... ok") || line == "ok");
        if let Some((_, message)) = line.split_once("skipped '").or(line.split_once("skipped \"")) {
            let applies = |words: &[&str]| {
                words.iter().any(|word| name.contains(word) || message.contains(word))
            };
            let excuse = EXCUSES.iter().find(|excuse| applies(excuse.1));
            *skips
                .entry(excuse.unwrap_or_else(|| panic!("{name} may not be skipped: {message}")).0)
                .or_default() += 1;
        }
    }
    println!("{passes} passed; skipped: {skips:#?}");
    let is_known_version = run.stderr.contains("Ran 273 tests");
    assert!(passes == PASSES || (!is_known_version && passes > PASSES), "{passes} passed");
}

/// Each symbol, as `NAME@@VERSION` if it has a default version.
fn exports(library: &std::path::Path) -> BTreeSet<String> {
    let table =
        Process::run(Command::new("nm").args(["-D", "--defined-only"]).arg(library)).success();
    table.lines().filter_map(|line| line.split_whitespace().nth(2)).map(str::to_owned).collect()
}

/// `make test-dist` compares the newer ones with conda-forge's.
#[test]
fn the_libraries_have_debians_sonames_symbols_and_versions() {
    for (name, count) in [("libibverbs.so", 146), ("librdmacm.so", 68)] {
        let debian =
            Process::run(Command::new("cc").arg(format!("-print-file-name={name}"))).success();
        let (ours, theirs) = (exports(&built(name)), exports(debian.trim().as_ref()));
        let headers = Process::run(Command::new("objdump").arg("-p").arg(built(name))).success();
        let needed: Vec<_> = theirs.iter().filter_map(|symbol| symbol.split_once("@@")).collect();
        assert_eq!(needed.len(), count);
        for (symbol, version) in needed {
            // Our private symbols have no version, and so answer to any that the library defines.
            let is_private = version.starts_with("IBVERBS_PRIVATE");
            let wanted =
                if is_private { symbol.to_owned() } else { format!("{symbol}@@{version}") };
            assert!(ours.contains(&wanted), "{name} lacks {wanted}");
            assert!(headers.contains(&format!(" {version}\n")), "{name} lacks {version}");
        }
        assert!(
            headers
                .lines()
                .any(|line| line.contains("SONAME") && line.ends_with(&format!("{name}.1")))
        );
    }
}

#[test]
fn words_and_rates_are_those_of_debians_library() {
    let (launcher, pair) = (Launcher::new(Setting::Udp), pair());
    let debian = Process::run(&mut Command::new(launcher.compile("words"))).success();
    assert!(debian.contains("RNR retry counter exceeded"));
    assert_eq!(Process::run(&mut launcher.run(&pair.a, "./words")).success(), debian);
}
