//! `anyrdma cp`, judged by `cmp`, `xxhsum` and `strace`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyrdma_lab::Pair;
use anyrdma_netns_tests::{
    Finished, PATIENCE, Process, anyrdma, built, eventually, pair, random_bytes,
};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

/// Host B serves `served`, which is beside the sources.
struct Hosts {
    pair: Pair,
    root: TempDir,
    served: PathBuf,
}

impl Hosts {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let served = root.path().join("served");
        fs::create_dir(&served).unwrap();
        Self { pair: pair(), root, served }
    }

    fn source(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.root.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }

    fn serve(&self, flags: &str) -> Process {
        started(anyrdma(&self.pair.b, &format!("cp --link udp {flags} serve")).arg(&self.served))
    }

    fn client(&self, source: &Path, name: impl AsRef<OsStr>, flags: &str) -> Command {
        let mut destination = std::ffi::OsString::from(format!("{}:", self.pair.b.ipv4));
        destination.push(name);
        let mut command = anyrdma(&self.pair.a, &format!("cp --json {flags}"));
        command.env("ANYRDMA_LINK", "udp").arg(source).arg(destination);
        command
    }

    fn copy(&self, source: &Path, name: impl AsRef<OsStr>, flags: &str) -> Finished {
        Process::run(&mut self.client(source, name, flags))
    }

    #[track_caller]
    fn assert_copies(&self, source: &Path, name: impl AsRef<OsStr>, flags: &str) -> Value {
        let report = self.copy(source, &name, flags).json();
        assert!(is_same(source, &self.served.join(name.as_ref())));
        report
    }
}

fn started(server: &mut Command) -> Process {
    let mut server = Process::spawn(server);
    server.wait_for("waiting for a client");
    server
}

fn is_same(one: &Path, other: &Path) -> bool {
    Process::run(Command::new("cmp").arg(one).arg(other)).code == Some(0)
}

fn entries(directory: &Path) -> Vec<PathBuf> {
    fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn partial(directory: &Path) -> Option<PathBuf> {
    entries(directory).into_iter().find(|path| path.extension().is_some_and(|end| end == "part"))
}

fn await_partial(directory: &Path, len: u64) -> PathBuf {
    let is_long = |path: &PathBuf| path.metadata().is_ok_and(|file| file.len() >= len);
    eventually("a part has come", || partial(directory).as_ref().is_some_and(is_long));
    partial(directory).unwrap()
}

/// `None` once it has ended.
fn peak_kib(process: &Process) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).ok()?;
    status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

/// About 30 s for 32 MiB.
const SLOWLY: &str = "--pace on --rate 10M";

#[test]
fn any_size_and_any_name_arrive_exactly_on_either_protocol_and_link() {
    let hosts = Hosts::new();
    let _server = hosts.serve("");
    let long = "x".repeat(255);
    let names = [
        &b"empty"[..],
        b"one byte",
        "déjà vu 日本".as_bytes(),
        b"-n\nlatin \xe9: $(x)",
        long.as_bytes(),
    ];
    for flags in ["", "--protocol ub --force", "--link xdp -f"] {
        for (name, len) in names.into_iter().zip([0, 1, 256 << 10, (256 << 10) + 1, 5_000_011]) {
            let source = hosts.source("source", &random_bytes(len, flags.len() as u64));
            let report = hosts.assert_copies(&source, OsStr::from_bytes(name), flags);
            let digest = Process::run(Command::new("xxh128sum").arg(&source)).success();
            assert_eq!(
                (&report["xxh128"], &report["sent_bytes"]),
                (&digest[..32].into(), &len.into())
            );
        }
    }
    assert_eq!(entries(&hosts.served).len(), names.len());

    let script = hosts.source("script", b"#!/bin/sh\n");
    fs::set_permissions(&script, PermissionsExt::from_mode(0o4700)).unwrap();
    fs::create_dir(hosts.served.join("bin")).unwrap();
    hosts.copy(&script, "bin/", "").success();
    assert_eq!(
        hosts.served.join("bin/script").metadata().unwrap().permissions().mode() & 0o7777,
        0o700
    );
}

#[test]
#[ignore = "for make test-long"]
fn a_file_over_four_gibibytes_is_exact_and_takes_little_memory() {
    let (hosts, len) = (Hosts::new(), (4 << 30) + 70_001);
    let (server, source) = (hosts.serve(""), hosts.source("large", b""));
    let file = File::options().write(true).open(&source).unwrap();
    // An offset cut to 32 bits would put the last of these over the first.
    for offset in (0..len).step_by(1 << 28) {
        file.write_all_at(&random_bytes(70_001, offset), offset).unwrap();
    }
    let (client, mut peak) = (Process::spawn(&mut hosts.client(&source, "large", "")), 0);
    let start = Instant::now();
    while let Some(now) = peak_kib(&client) {
        assert!(start.elapsed() < 5 * PATIENCE, "the copy does not end");
        peak = now;
        std::thread::sleep(Duration::from_millis(20));
    }
    assert_eq!(client.finish().json()["sent_bytes"], len);
    assert!(is_same(&source, &hosts.served.join("large")));
    let peaks = [peak, peak_kib(&server).unwrap()];
    println!("peak memory of the client and the server: {peaks:?} KiB");
    assert!(peaks.iter().all(|kib| (1..128 << 10).contains(kib)));
}

#[test]
fn more_clients_than_are_served_at_once_all_finish_within_the_memory_limit() {
    let hosts = Hosts::new();
    let (server, source) = (hosts.serve(""), hosts.source("source", &random_bytes(6 << 20, 1)));
    let clients: Vec<_> = (0..30)
        .map(|nth| {
            Process::spawn(&mut hosts.client(&source, nth.to_string(), "--pace on --rate 20M"))
        })
        .collect();
    clients.into_iter().for_each(|client| drop(client.finish().success()));
    assert!(entries(&hosts.served).iter().filter(|copy| is_same(&source, copy)).count() == 30);
    println!("the server's peak memory: {:?} KiB", peak_kib(&server));
    assert!(peak_kib(&server).unwrap() < 128 << 10);
}

#[test]
fn nothing_is_written_outside_the_directory_or_replaced_unasked() {
    let hosts = Hosts::new();
    let (server, outside) = (hosts.serve(""), hosts.source("outside", b"mine"));
    let (old, new) = (hosts.source("old", b"old"), hosts.source("new", b"new"));
    symlink(hosts.root.path(), hosts.served.join("up")).unwrap();
    symlink(&outside, hosts.served.join("link")).unwrap();
    fs::create_dir(hosts.served.join("sub")).unwrap();
    for (name, cause) in [
        ("../outside", "leaves the served directory"),
        ("sub/../../outside", "leaves the served directory"),
        (outside.to_str().unwrap(), "leaves the served directory"),
        ("up/outside", "is a link"),
        ("nowhere/file", "create it first"),
        ("sub", "end the name with /"),
        (".anyrdma-0.part", "unfinished copies"),
        (&"x".repeat(256), "too long"),
    ] {
        hosts.copy(&new, name, "--force").assert_failed(1, &[cause]);
    }
    hosts.copy(&outside, "link", "").assert_failed(1, &["--force"]);
    hosts.assert_copies(&new, "link", "--force");
    assert_eq!(fs::read(&outside).unwrap(), b"mine");

    hosts.assert_copies(&old, "file", "");
    [&new, &outside]
        .iter()
        .for_each(|other| hosts.copy(other, "file", "").assert_failed(1, &["--force"]));
    assert_eq!(hosts.assert_copies(&old, "file", "")["sent_bytes"], 0);
    hosts.assert_copies(&new, "file", "--force");
    hosts.copy(hosts.root.path(), "directory", "").assert_failed(1, &["not a regular file"]);
    drop(server);

    let _server = hosts.serve("--never-replace");
    hosts.copy(&old, "file", "--force").assert_failed(1, &["--never-replace"]);
    assert!(is_same(&new, &hosts.served.join("file")));
    assert_eq!((entries(&hosts.served).len(), entries(hosts.root.path()).len()), (4, 4));
}

#[test]
fn an_interrupted_copy_sends_only_the_blocks_that_are_missing_damaged_or_changed() {
    let (hosts, block, mut bytes) = (Hosts::new(), 256 << 10, random_bytes(32 << 20, 1));
    let (_server, source) = (hosts.serve(""), hosts.source("source", &bytes));
    let mut client = Process::spawn(&mut hosts.client(&source, "file", SLOWLY));
    let partial = await_partial(&hosts.served, 4 * block);
    client.signal(Signal::KILL);
    let file = File::options().write(true).open(&partial).unwrap();
    eventually("the server lets go of the part", || file.try_lock().is_ok());
    let kept = file.metadata().unwrap().len();
    file.write_all_at(&[!bytes[5]], 5).unwrap();
    file.unlock().unwrap();
    bytes[2 * block as usize] ^= 1;
    let report = hosts.assert_copies(&hosts.source("source", &bytes), "file", "");
    assert_eq!(report["sent_bytes"], (32 << 20) - kept + 2 * block);
    assert_eq!(entries(&hosts.served).len(), 1);
}

#[test]
fn a_source_that_changes_under_the_copy_is_not_committed() {
    let hosts = Hosts::new();
    let _server = hosts.serve("");
    let source = hosts.source("source", &random_bytes(32 << 20, 1));
    let client = Process::spawn(&mut hosts.client(&source, "file", SLOWLY));
    await_partial(&hosts.served, 1);
    File::options().write(true).open(&source).unwrap().set_len(1).unwrap();
    client.finish().assert_failed(1, &["has changed"]);
    // Its size says nothing of its content.
    hosts.copy("/proc/version".as_ref(), "file", "").assert_failed(1, &["has changed"]);
    assert!(!hosts.served.join("file").exists());
}

#[test]
fn killing_either_end_at_fifteen_random_moments_gives_no_wrong_file_and_no_false_success() {
    kill_each_end(15, 2);
}

#[test]
#[ignore = "for make test-long"]
fn killing_either_end_at_fifty_random_moments_gives_no_wrong_file_and_no_false_success() {
    kill_each_end(50, 10);
}

/// About four kills in five come before the copy has succeeded. For each end, `least_failures` must.
fn kill_each_end(times: u32, least_failures: u32) {
    let (hosts, mut random) = (Hosts::new(), fastrand::Rng::with_seed(7));
    let [old, new] =
        [1, 2].map(|seed| hosts.source(&seed.to_string(), &random_bytes(24_000_001, seed)));
    let (mut server, file, start) = (hosts.serve(""), hosts.served.join("file"), Instant::now());
    hosts.assert_copies(&new, "file", "");
    let (mut span, mut endings) = (start.elapsed(), [[0; 2]; 2]);
    for round in 0..2 * times {
        let (kills_server, replaces) = (round % 2 == 1, random.bool());
        fs::remove_file(&file).ok();
        partial(&hosts.served).filter(|_| random.bool()).map(fs::remove_file);
        replaces.then(|| fs::copy(&old, &file).unwrap());
        let flags =
            [["", "--force"][usize::from(replaces)], ["", "--protocol ub"][random.usize(..2)]]
                .join(" ");
        let mut client = Process::spawn(&mut hosts.client(&new, "file", &flags));
        std::thread::sleep(span.mul_f64(random.f64()));
        if kills_server {
            server.signal(Signal::KILL);
            drop(server);
            server = hosts.serve("");
        } else {
            client.signal(Signal::KILL);
        }
        let has_succeeded = client.finish().code == Some(0);
        let is_free = |partial| File::open(partial).is_ok_and(|partial| partial.try_lock().is_ok());
        eventually("the server is done", || partial(&hosts.served).is_none_or(is_free));
        let is_untouched = if replaces { is_same(&old, &file) } else { !file.exists() };
        assert!(is_same(&new, &file) || (is_untouched && !has_succeeded), "round {round}");
        endings[usize::from(kills_server)][usize::from(has_succeeded)] += 1;
        // The moments keep covering the whole copy, however busy the machine is.
        span = span.mul_f64(if has_succeeded { 0.8 } else { 1.05 });
    }
    println!("failures and successes, with the client and with the server killed: {endings:?}");
    assert!(endings.iter().all(|[failures, _]| *failures >= least_failures));
    hosts.assert_copies(&new, "file", "--force");
}

#[test]
fn a_full_disk_fails_the_copy_at_its_start_or_in_its_middle_and_it_resumes() {
    let hosts = Hosts::new();
    let script = r#"mount -t tmpfs -o size=40M none "$1" && exec "$0" cp serve "$1""#;
    let mut command = hosts.pair.b.namespace.command("unshare");
    let server =
        started(command.args(["-m", "sh", "-c", script]).arg(built("anyrdma")).arg(&hosts.served));
    let disk = PathBuf::from(format!("/proc/{}/root{}", server.id(), hosts.served.display()));
    hosts
        .copy(&hosts.source("large", &vec![1; 41 << 20]), "file", "")
        .assert_failed(1, &["disk is too full"]);
    assert_eq!(entries(&disk), [] as [PathBuf; 0]);

    let source = hosts.source("source", &random_bytes(32 << 20, 1));
    let client = Process::spawn(&mut hosts.client(&source, "file", SLOWLY));
    await_partial(&disk, 256 << 10);
    fs::write(disk.join("filler"), vec![1; 40 << 20]).unwrap_err();
    client.finish().assert_failed(1, &["No space left", "resume"]);
    assert!(!disk.join("file").exists());
    fs::remove_file(disk.join("filler")).unwrap();
    assert!(hosts.copy(&source, "file", "").json()["sent_bytes"].as_u64().unwrap() < 32 << 20);
    assert!(is_same(&source, &disk.join("file")));
}

#[test]
fn success_waits_for_the_sync_of_the_file_its_rename_and_the_sync_of_the_directory() {
    let hosts = Hosts::new();
    let source = hosts.source("source", b"content");
    for (fault, cause, what_is_left) in [
        ("fsync:error=EIO:when=1", "sync the file", [false, false]),
        ("renameat2:error=EIO", "rename", [false, true]),
        ("fsync:error=EIO:when=2", "sync the directory", [true, false]),
    ] {
        let mut strace = hosts.pair.b.namespace.command("strace");
        strace.args([
            "-D",
            "-f",
            "--seccomp-bpf",
            "-o/dev/null",
            "-etrace=fsync,renameat2",
            &format!("-einject={fault}"),
        ]);
        let _server =
            started(strace.arg(built("anyrdma")).args(["cp", "serve"]).arg(&hosts.served));
        hosts.copy(&source, "file", "").assert_failed(1, &[cause, "os error 5"]);
        assert_eq!(
            [hosts.served.join("file").exists(), partial(&hosts.served).is_some()],
            what_is_left
        );
    }
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    let hosts = Hosts::new();
    let (_server, source) = (hosts.serve(""), hosts.source("source", &[1; 1 << 20]));
    let copy = format!(
        "{} cp {} {}: {SLOWLY}",
        built("anyrdma").display(),
        source.display(),
        hosts.pair.b.ipv4
    );
    let mut script = hosts.pair.a.namespace.command("script");
    let screen =
        Process::run(script.args(["-qec", &copy, "/dev/null"]).env("TERM", "xterm")).success();
    assert!(screen.contains("of 1.00 MiB") && screen.contains("committed \"source\""), "{screen}");
}

#[test]
fn a_client_on_another_interface_gets_a_capture_of_its_own() {
    let hosts = Hosts::new();
    let (source, capture) = (hosts.source("file", &[1; 5000]), hosts.root.path().join("seen"));
    let mut server = hosts.serve(&format!("--capture {}", capture.display()));
    hosts.assert_copies(&source, "far", "");
    let mut local = anyrdma(&hosts.pair.b, "cp --link udp");
    Process::run(local.arg(&source).arg("127.0.0.1:near")).success();
    let far = hosts.pair.a.ipv4.to_string();
    for (file, sender) in
        [(capture.clone(), &*far), (capture.with_extension("127.0.0.1"), "127.0.0.1")]
    {
        eventually("the capture has its client's packets", || {
            let decoded = Process::run(Command::new(built("anyrdma")).arg("decode").arg(&file));
            decoded.stdout.contains(sender)
        });
    }
    assert!(server.is_running());
}
