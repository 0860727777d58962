//! Child processes that cannot outlive their test.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyrdma_lab::{Host, Pair};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::eventually;

/// A running process, whose output goes to files.
pub struct Process {
    child: Child,
    command: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// What a process left.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    /// Starts it.
    pub fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        command
            .stdin(Stdio::null())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap());
        let child = command.spawn().unwrap_or_else(|error| {
            panic!("{command:?}: {error}; `make test` installs what the tests need")
        });
        Self { child, command: format!("{command:?}"), stdout, stderr }
    }

    /// Runs it to its end.
    pub fn run(command: &mut Command) -> Finished {
        Self::spawn(command).finish()
    }

    /// All that it has printed so far, on both streams.
    pub fn output(&self) -> String {
        read(&self.stdout) + &read(&self.stderr)
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until it has printed `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        eventually(&format!("{} prints {text:?}", self.command), || {
            !self.is_running() || self.output().contains(text)
        });
        assert!(
            self.output().contains(text),
            "{} ended without {text:?}:\n{}",
            self.command,
            self.output()
        );
    }

    /// Sends it a signal, and does not wait.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    /// Waits for its end.
    #[track_caller]
    pub fn finish(self) -> Finished {
        self.finish_within(crate::PATIENCE)
    }

    /// Like [`finish`](Self::finish), for one that has much to do.
    #[track_caller]
    pub fn finish_within(mut self, patience: std::time::Duration) -> Finished {
        crate::within(patience, &format!("{} ends", self.command), || !self.is_running());
        Finished {
            code: self.child.wait().unwrap().code(),
            stdout: read(&self.stdout),
            stderr: read(&self.stderr),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Not SIGKILL at first, so that a script can end its own children.
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
        let has_ended = crate::comes_true(crate::PATIENCE, || !self.is_running());
        self.signal(Signal::KILL);
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("{} printed:\n{}", self.command, self.output());
        } else {
            assert!(has_ended, "{} has ignored SIGTERM", self.command);
        }
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}

impl Finished {
    /// Its stdout, given that it succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    /// Its stdout as one JSON value, given that it succeeded.
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    /// Checks that it exited with `code`, after a single message that has all of `phrases`.
    #[track_caller]
    pub fn assert_failed(&self, code: i32, phrases: &[&str]) {
        let messages: Vec<_> =
            self.stderr.lines().filter(|line| !line.starts_with("waiting for a client")).collect();
        let is_clear = matches!(messages[..], [message] if phrases.iter().all(|phrase| message.contains(phrase)));
        assert!(
            self.code == Some(code) && is_clear && self.stdout.is_empty(),
            "expected {code} and {phrases:?}: {self:#?}"
        );
    }
}

/// A program that was built with this test, such as `anyrdma` or `examples/write`.
pub fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(path.exists(), "{} is missing; run the tests with `make test`", path.display());
    path
}

/// `anyrdma` with these space-separated arguments, on `host`. Its link is `xdp` unless named.
pub fn anyrdma(host: &Host, arguments: &str) -> Command {
    let mut command = host.namespace.command(built("anyrdma"));
    command.args(arguments.split_whitespace()).env("ANYRDMA_LINK", "xdp");
    if arguments.contains("--link shm") {
        command.env("ANYRDMA_SHM_PATH", crate::memory());
    }
    command
}

/// `anyrdma` with only these capabilities and this much lockable memory.
pub fn restricted(host: &Host, capabilities: &str, memlock: u32, arguments: &str) -> Command {
    let mut command = host.namespace.command("prlimit");
    command.args([
        &format!("--memlock={memlock}"),
        "setpriv",
        "--inh-caps=-all",
        &format!("--bounding-set=-all{capabilities}"),
    ]);
    command.arg(built("anyrdma")).args(arguments.split_whitespace()).env("ANYRDMA_LINK", "xdp");
    command
}

/// Starts `perf serve`, and waits until it listens.
pub fn serve(host: &Host, arguments: &str) -> Process {
    let mut server = Process::spawn(&mut anyrdma(host, &format!("perf serve --json {arguments}")));
    server.wait_for("waiting for a client");
    server
}

/// A short, verified `perf` run from host A to host B, with `shared` arguments at both ends.
#[track_caller]
pub fn perf(pair: &Pair, shared: &str, client: &str) -> Value {
    let server = serve(&pair.b, shared);
    let report = Process::run(&mut anyrdma(
        &pair.a,
        &format!("perf {client} {shared} --verify --json --seconds 0.1"),
    ))
    .json();
    let (messages, size) = (report["messages"].as_u64().unwrap(), report["size"].as_u64().unwrap());
    assert!(messages > 0 && report["verified_bytes"] == messages * size, "{report}");
    assert_eq!(server.finish().json()["messages"], messages);
    report
}

/// What `anyrdma decode --json` says of each packet of `file`.
pub fn decode(file: &Path) -> Vec<Value> {
    let lines =
        Process::run(Command::new(built("anyrdma")).args(["decode", "--json"]).arg(file)).success();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Wireshark's values of `fields`, for each packet of `file` that passes `filter`.
pub fn tshark(file: &Path, filter: &str, fields: &[&str]) -> Vec<Vec<String>> {
    let mut command = Command::new("tshark");
    command.args([
        "-X",
        concat!("lua_script:", env!("CARGO_MANIFEST_DIR"), "/../wireshark/unified-bus.lua"),
    ]);
    // RoCEv2 leaves the UDP checksum zero on IPv6 too.
    command.args([
        "-n",
        "-o",
        "udp.ignore_ipv6_zero_checksum:TRUE",
        "-o",
        "ip.check_checksum:TRUE",
        "-T",
        "fields",
        "-E",
        "occurrence=f",
    ]);
    command
        .args(["-Y", filter, "-r"])
        .arg(file)
        .args(fields.iter().flat_map(|field| ["-e", field]));
    let table = Process::run(&mut command).success();
    table.lines().map(|row| row.split('\t').map(str::to_owned).collect()).collect()
}
