//! A fabric that stays up, for other programs to run on.
//!
//! It keeps no file. Its namespaces have no names and go with its process, and others find it by an
//! abstract socket. Only the programs that were started in it can outlast it, so those are marked.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::num::NonZero;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, geteuid, pidfd_open, pidfd_send_signal};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::network::{self, Network};
use super::switch::{Capture, Switch};
use super::{LiveOptions, Tally, pace, settings};
use crate::Scenario;
use crate::real::{self, Failure};

/// The variable that marks a lab's programs, and all that they start.
const MARK: &str = "ANYRDMA_LAB";
const DESCRIBE: u8 = b'?';
const STOP: u8 = b'!';
/// A lab answers once all its hosts are up.
const PATIENCE: Duration = Duration::from_secs(60);

/// The name by which one user's lab is known in one network namespace.
#[derive(Clone, Debug)]
pub struct Lab {
    name: String,
    mark: String,
}

/// What a lab that is up says of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Standing {
    pub pid: u32,
    pub variant: String,
    /// How many times slower it runs than the scenario says.
    pub scale: u32,
    /// By host.
    pub addresses: Vec<Ipv4Addr>,
    /// What suits an endpoint there.
    pub settings: Vec<(String, String)>,
    namespaces: Vec<String>,
}

impl Lab {
    /// `name` has up to 32 letters, digits, `_` or `-`.
    pub fn named(name: &str) -> Result<Self, Failure> {
        if !(1..=32).contains(&name.len())
            || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
        {
            return Err(Failure::mistake(format!(
                "a lab's name has 1 to 32 letters, digits, _ or -, unlike {name:?}"
            )));
        }
        let home =
            fs::metadata("/proc/thread-self/ns/net").map_err(Failure::to("read /proc"))?.ino();
        Ok(Self {
            name: name.to_owned(),
            mark: format!("anyrdma-lab/{home}/{}/{name}", geteuid().as_raw()),
        })
    }

    /// Runs the scenario's first variant until [`down`](Self::down) or `stop`, and ends its programs.
    ///
    /// Without privilege this enters a user namespace, so the process must have only one thread.
    pub fn up(
        &self,
        scenario: &Scenario,
        options: &LiveOptions,
        stop: &AtomicBool,
        on_ready: impl FnOnce(&Standing),
    ) -> Result<Tally, Failure> {
        let setup = &scenario.variants[0];
        let scale = options.scale.map_or_else(|| pace::scale_for(setup), NonZero::get);
        network::check_size(setup.fabric.hosts as usize)
            .and_then(|()| pace::check_scale(setup, scale))?;
        let listener = self
            .address()
            .and_then(|address| UnixListener::bind_addr(&address))
            .map_err(|cause| match cause.kind() {
                io::ErrorKind::AddrInUse => Failure::new(format!(
                    "the lab {:?} is up already; take it down, or choose another --name",
                    self.name
                )),
                _ => Failure::to("open the lab's socket")(cause),
            })?;
        // Those of one that has crashed. From a user namespace they could not be seen.
        self.end_programs(&[]);
        let base = options.prepare()?;
        let settings = settings(setup, scale, &base)?;
        real::configure(setup, &base, &settings)?;
        let network = Network::new(&Vec::from_iter(0..setup.fabric.hosts), setup.endpoint.mtu)?;
        let capture = options.capture.as_deref().map(Capture::create).transpose()?;
        let switch = Switch::new(&network, setup, setup.seed.into(), scale, capture)?;
        switch.start(Instant::now(), None);
        let standing = Standing {
            pid: std::process::id(),
            variant: setup.name.clone(),
            scale,
            addresses: network.hosts.keys().copied().map(network::address).collect(),
            settings: settings.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(),
            namespaces: network.hosts.values().map(crate::Namespace::path).collect(),
        };
        on_ready(&standing);
        let stopper = serve(&listener, &standing, stop);
        self.end_programs(&standing.namespaces);
        let tally = switch.tally();
        drop((switch, network, listener));
        // Whoever asked may have gone.
        let _ = stopper.map(|stream| serde_json::to_writer(stream, &tally));
        tally
    }

    /// `None` if it is not up.
    pub fn find(&self) -> Result<Option<Standing>, Failure> {
        self.ask(DESCRIBE)
    }

    /// Stops it if it is up, and ends its programs in any case. Also returns how many were left over.
    pub fn down(&self) -> Result<(Option<Tally>, usize), Failure> {
        let answer = self.ask::<Result<Tally, Failure>>(STOP);
        if matches!(answer, Ok(None)) && std::env::var_os(MARK).is_some() {
            return Err(Failure::new(
                "a lab cannot be reached from one of its hosts; run this outside `lab exec`",
            ));
        }
        let ended = self.end_programs(&[]);
        Ok((answer?.transpose()?, ended))
    }

    /// Moves this process, which must have only one thread, to one of the hosts. Returns the
    /// variable that its programs must have.
    pub fn enter(&self, standing: &Standing, host: usize) -> Result<(&'static str, &str), Failure> {
        let enter = || {
            let network =
                File::open(standing.namespaces.get(host).ok_or(io::ErrorKind::NotFound)?)?;
            let user = File::open(format!("/proc/{}/ns/user", standing.pid))?;
            if user.metadata()?.ino() != fs::metadata("/proc/self/ns/user")?.ino() {
                move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))?;
            }
            Ok::<_, io::Error>(move_into_link_name_space(
                network.as_fd(),
                Some(LinkNameSpaceType::Network),
            )?)
        };
        enter().map(|()| (MARK, &*self.mark)).map_err(Failure::to("enter the host's namespace"))
    }

    fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(&self.mark)
    }

    fn ask<T: DeserializeOwned>(&self, question: u8) -> Result<Option<T>, Failure> {
        let ask = || {
            let (mut stream, mut answer) =
                (UnixStream::connect_addr(&self.address()?)?, Vec::new());
            check_user(&stream)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(&[question])?;
            stream.take(1 << 20).read_to_end(&mut answer)?;
            Ok::<_, io::Error>(if answer.is_empty() {
                None
            } else {
                Some(serde_json::from_slice(&answer)?)
            })
        };
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
        match ask() {
            Err(cause)
                if [ConnectionRefused, ConnectionReset, BrokenPipe].contains(&cause.kind()) =>
            {
                Ok(None)
            }
            answer => answer.map_err(Failure::to("reach the lab")),
        }
    }

    /// Kills every process that has the mark or is in one of `namespaces`, and waits for it. Returns
    /// how many there were.
    fn end_programs(&self, namespaces: &[String]) -> usize {
        let identity = |path: &Path| fs::metadata(path).map(|file| file.ino()).ok();
        let namespaces =
            Vec::from_iter(namespaces.iter().filter_map(|path| identity(path.as_ref())));
        let entry = format!("{MARK}={}", self.mark);
        let is_ours = |process: &Path| {
            let variables = fs::read(process.join("environ")).unwrap_or_default();
            variables.split(|&byte| byte == 0).any(|variable| variable == entry.as_bytes())
                || identity(&process.join("ns/net"))
                    .is_some_and(|place| namespaces.contains(&place))
        };
        let kill = |process: fs::DirEntry| -> Option<OwnedFd> {
            let pid = process
                .file_name()
                .to_str()?
                .parse()
                .ok()
                .filter(|&pid| pid != std::process::id() as i32);
            // First, so that the signal cannot reach a later process with the same number.
            let handle = pidfd_open(Pid::from_raw(pid?)?, PidfdFlags::empty()).ok()?;
            (is_ours(&process.path()) && pidfd_send_signal(&handle, Signal::KILL).is_ok())
                .then_some(handle)
        };
        // One may have started another meanwhile, and one that is just starting shows no variables.
        let (deadline, mut count, mut calm_rounds) =
            (Instant::now() + Duration::from_secs(10), 0, 0);
        while calm_rounds < 2 && Instant::now() < deadline {
            let killed = Vec::from_iter(
                fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(kill),
            );
            (count, calm_rounds) =
                (count + killed.len(), if killed.is_empty() { calm_rounds + 1 } else { 0 });
            killed.iter().for_each(|process| _ = is_ready(process, 1_000));
            std::thread::sleep(Duration::from_millis(10));
        }
        count
    }
}

/// Returns the connection that has asked it to stop, if that is why it does.
fn serve(listener: &UnixListener, standing: &Standing, stop: &AtomicBool) -> Option<UnixStream> {
    let answer = || {
        let (mut stream, mut question) = (listener.accept()?.0, [0]);
        check_user(&stream)?;
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        stream.set_write_timeout(Some(Duration::from_secs(1)))?;
        stream.read_exact(&mut question)?;
        if question == [DESCRIBE] {
            stream.write_all(&serde_json::to_vec(standing)?)?;
        }
        Ok::<_, io::Error>((question == [STOP]).then_some(stream))
    };
    while !stop.load(Ordering::Relaxed) {
        if is_ready(listener, 100)
            && let Ok(Some(stopper)) = answer()
        {
            return Some(stopper);
        }
    }
    None
}

fn is_ready(source: &impl AsFd, millis: u64) -> bool {
    let timeout = Timespec::try_from(Duration::from_millis(millis)).ok();
    poll(&mut [PollFd::new(source, PollFlags::IN)], timeout.as_ref()).is_ok_and(|count| count > 0)
}

/// Anyone can bind or call an abstract socket.
fn check_user(stream: &UnixStream) -> io::Result<()> {
    if getsockopt(stream, PeerCredentials)?.uid() == geteuid().as_raw() {
        return Ok(());
    }
    Err(io::Error::other("another user holds its name; choose another --name"))
}
