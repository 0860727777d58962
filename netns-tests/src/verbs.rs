//! Debian's verbs programs through `anyrdma run`, with more or less privilege.

use std::fs::{self, Permissions};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyrdma_lab::{Host, Pair};
use tempfile::TempDir;

use crate::{Finished, Process, built, eventually};

/// The link, and who runs the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// As root.
    Xdp,
    /// As root.
    Udp,
    /// As root, through the test's [`memory`](crate::memory).
    Shm,
    /// As `nobody`, with the link left to choose itself.
    User,
    /// As a default container has it: UID 0, no capabilities, no namespaces or mounts, and a stock
    /// host's receive buffer.
    Container,
}

/// A copy of `anyrdma` and its libraries that any user can run.
pub struct Launcher {
    directory: TempDir,
    setting: Setting,
}

/// A program that has a server and a client. In the client's command, `{}` is the server's address.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Program {
    pub server: String,
    pub client: String,
}

impl Program {
    /// One whose client is its server with an address added.
    pub fn symmetric(command: impl Into<String>) -> Self {
        let server = command.into();
        Self { client: format!("{server} {{}}"), server }
    }

    /// The pingpongs, polling and with events. They check their payloads.
    pub fn pingpongs(options: &str) -> impl Iterator<Item = Self> {
        let with = move |kind| {
            ["", "-e"]
                .map(|events| Self::symmetric(format!("ibv_{kind}_pingpong -c {options} {events}")))
        };
        ["rc", "uc", "ud", "srq"].into_iter().flat_map(with)
    }

    /// librdmacm's own examples.
    pub fn cm_examples() -> impl Iterator<Item = Self> {
        let commands = [
            ("rping -s -V -C 20", "rping -c -V -C 20 -a {}"),
            ("ucmatose", "ucmatose -s {}"),
            ("udaddy", "udaddy -s {}"),
        ];
        commands
            .into_iter()
            .map(|(server, client)| Self { server: server.into(), client: client.into() })
    }

    /// Each of perftest's eight programs that these options apply to.
    pub fn perftests(options: &str) -> impl Iterator<Item = Self> {
        let names = ["write", "read", "send", "atomic"]
            .into_iter()
            .flat_map(|verb| [(verb, "bw"), (verb, "lat")]);
        let has = |option| options.split(' ').any(|word| word == option);
        let (needs_bandwidth, needs_sizes) = (has("-b") || has("-q"), has("-a"));
        let apt = names.filter(move |&(verb, kind)| {
            !(needs_bandwidth && kind == "lat" || needs_sizes && verb == "atomic")
        });
        apt.map(move |(verb, kind)| Self::symmetric(format!("ib_{verb}_{kind} {options}")))
    }

    /// The client's command, for a server at `address`.
    pub fn client_of(&self, address: IpAddr) -> String {
        self.client.replace("{}", &address.to_string())
    }
}

impl Launcher {
    /// Makes the copy.
    pub fn new(setting: Setting) -> Self {
        Self::from(setting, &built("anyrdma").with_file_name(""))
    }

    /// Makes it of the build in `source`.
    pub fn from(setting: Setting, source: &Path) -> Self {
        let directory =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir().unwrap();
        for name in ["anyrdma", "libibverbs.so", "librdmacm.so"] {
            // By another process, since one that a test forks meanwhile would keep the file busy.
            Process::run(Command::new("install").arg(source.join(name)).arg(directory.path()))
                .success();
        }
        Self { directory, setting }
    }

    /// Where the copies are, and where the commands start.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Compiles one of the C programs in `programs/` against the system's headers and libraries.
    pub fn compile(&self, name: &str) -> PathBuf {
        let (source, program) = (
            format!("{}/programs/{name}.c", env!("CARGO_MANIFEST_DIR")),
            self.directory().join(name),
        );
        let mut cc = Command::new("cc");
        cc.args([
            "-O1",
            "-Wall",
            "-Wextra",
            "-Werror",
            &source,
            "-Wl,--as-needed",
            "-libverbs",
            "-lrdmacm",
            "-pthread",
            "-o",
        ]);
        Process::run(cc.arg(&program)).success();
        program
    }

    /// `anyrdma` on `host`, so far without arguments.
    pub fn anyrdma(&self, host: &Host) -> Command {
        let mut command = host.namespace.command("setpriv");
        match self.setting {
            Setting::Xdp => command.env("ANYRDMA_LINK", "xdp"),
            Setting::Udp => command.env("ANYRDMA_LINK", "udp"),
            Setting::Shm => command.env("ANYRDMA_SHM_PATH", crate::memory()),
            Setting::User => command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]),
            Setting::Container => {
                // SAFETY: the hook makes one system call, and neither allocates nor locks.
                unsafe { command.pre_exec(forbid_namespaces) };
                command
                    .args(["--inh-caps=-all", "--bounding-set=-all", "--no-new-privs"])
                    .env("ANYRDMA_SOCKET_BUFFER", "212992")
            }
        };
        command.arg(self.directory().join("anyrdma")).current_dir(self.directory());
        command
    }

    /// `anyrdma run` with these space-separated arguments.
    pub fn run(&self, host: &Host, arguments: &str) -> Command {
        let mut command = self.anyrdma(host);
        command.arg("run").args(arguments.split_whitespace());
        command
    }

    /// Starts a server, and waits until it listens, by TCP or by connection management.
    #[track_caller]
    pub fn serve(&self, host: &Host, arguments: &str) -> Process {
        let mut server = Process::spawn(&mut self.run(host, arguments));
        eventually(&format!("{arguments} listens"), || {
            !server.is_running() || is_listening(server.id())
        });
        assert!(server.is_running(), "{arguments} has ended");
        server
    }

    /// Runs a program from host A to host B, and returns what the client printed.
    #[track_caller]
    pub fn play(&self, pair: &Pair, program: &Program) -> String {
        let run = || {
            let server = self.serve(&pair.b, &program.server);
            let client = Process::run(&mut self.run(&pair.a, &program.client_of(pair.b.ipv4)));
            assert!(
                client.code == Some(0) || has_lost_its_clock(&(server.output() + &client.stderr)),
                "{program:?}: {client:#?}"
            );
            [client, server.finish()]
        };
        let [client, server] = with_a_clock(run);
        assert_eq!(client.code, Some(0), "{program:?}: {client:#?}");
        let is_clean =
            |text: &str| !text.contains("invalid data") && !text.contains("anyrdma: ibv");
        assert!(
            server.code == Some(0) && is_clean(&server.stdout) && is_clean(&server.stderr),
            "{program:?}: {server:#?}"
        );
        assert!(is_clean(&client.stdout) && is_clean(&client.stderr), "{program:?}: {client:#?}");
        client.stdout
    }
}

fn has_lost_its_clock(stderr: &str) -> bool {
    stderr.contains("Correlation coefficient r^2")
}

/// perftest times its CPU's clock, and gives up if it is descheduled meanwhile. Only for that is `run` repeated.
pub fn with_a_clock<T: AsRef<[Finished]>>(mut run: impl FnMut() -> T) -> T {
    let has_clock = |ends: &T| !ends.as_ref().iter().any(|end| has_lost_its_clock(&end.stderr));
    (0..5)
        .map(|_| run())
        .find(has_clock)
        .expect("the host is too busy for perftest to time its clock")
}

fn is_listening(process: u32) -> bool {
    let table =
        |name| fs::read_to_string(format!("/proc/{process}/net/{name}")).unwrap_or_default();
    let (tcp, unix) = (table("tcp") + &table("tcp6"), table("unix"));
    let listeners = tcp
        .lines()
        .filter(|row| row.contains(" 0A "))
        .filter_map(|row| row.split_whitespace().nth(9));
    let claims = unix
        .lines()
        .filter(|row| row.contains("@anyrdma/port/"))
        .filter_map(|row| row.split_whitespace().nth(6));
    let sockets: Vec<_> =
        listeners.chain(claims).map(|inode| PathBuf::from(format!("socket:[{inode}]"))).collect();
    let descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    descriptors
        .filter_map(|entry| fs::read_link(entry.path()).ok())
        .any(|target| sockets.contains(&target))
}

/// The part of Docker's default seccomp profile that could matter to us.
fn forbid_namespaces() -> io::Result<()> {
    const FORBIDDEN: [libc::c_long; 5] = [
        libc::SYS_unshare,
        libc::SYS_setns,
        libc::SYS_mount,
        libc::SYS_bpf,
        libc::SYS_process_vm_writev,
    ];
    let step = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut steps = [step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW); FORBIDDEN.len() + 3];
    steps[0] = step(libc::BPF_LD | libc::BPF_ABS, 0, 0);
    for (nth, call) in FORBIDDEN.into_iter().enumerate() {
        steps[1 + nth] =
            step(libc::BPF_JMP | libc::BPF_JEQ, (FORBIDDEN.len() - nth) as u8, call as u32);
    }
    steps[FORBIDDEN.len() + 2].k = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel only reads the program.
    match unsafe {
        libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
