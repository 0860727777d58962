//! Errors. Each message names the cause and the fix, and stands on its own.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use anyrdma_protocol::roce::cm::{Cause, Reason};
use anyrdma_protocol::roce::{self, Completion, Failure};
use anyrdma_protocol::ub;
use anyrdma_protocol::wire::roce::{Mtu, PORT, Qpn};

use crate::link::{LinkKind, Links};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Retrying helps only where the variant says so.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the fields")]
pub enum Error {
    /// A setting is wrong, wherever it came from.
    #[error("{0}")]
    Config(String),
    /// The interface exists, but cannot carry RDMA as it is.
    #[error("{interface} {problem}")]
    Interface { interface: String, problem: String },
    /// The process lacks a capability.
    #[error(
        "XDP needs {missing}, which this process lacks; run it as root, or run: sudo setcap \
         cap_net_admin,cap_net_raw,cap_bpf,cap_ipc_lock+ep {program}"
    )]
    Capability { missing: String, program: String },
    /// The packet rings exceed RLIMIT_MEMLOCK.
    #[error(
        "the packet rings need {needed_kib} KiB of locked memory, but the memlock limit is \
         {limit_kib} KiB for all of this user's processes together; raise it (ulimit -l unlimited), grant \
         CAP_IPC_LOCK, or lower ring_frames"
    )]
    Memlock { needed_kib: u64, limit_kib: u64 },
    /// The kernel knows no way to the peer. Retrying helps once the network is mended.
    #[error("cannot reach {peer}: {problem}")]
    Unreachable { peer: IpAddr, problem: String },
    /// The peer's half of a handshake is missing, or is not one.
    #[error("{0}")]
    Handshake(String),
    /// The call broke a rule or a limit, and changed nothing. After
    /// [`QueueFull`](roce::Error::QueueFull), retrying helps once something has completed.
    #[error(transparent)]
    Refused(#[from] roce::Error),
    /// A queue pair has failed.
    #[error("{0}")]
    Failed(Box<QpFailure>),
    /// A Unified Bus call broke a rule or a limit, and changed nothing. After
    /// [`Full`](ub::Error::Full), retrying helps once something has completed.
    #[error(transparent)]
    UbRefused(#[from] ub::Error),
    /// A Unified Bus request with this ID has failed, or a load or store. The status says whether retrying helps.
    #[error("{} failed: {status}", id.map_or("a remote access".to_owned(), |id| format!("request {id}")))]
    UbFailed { status: ub::Status, id: Option<u64> },
    /// UDP port 4792 cannot be had. Retrying helps once its holder and all endpoints here have gone.
    #[error(
        "Unified Bus needs UDP port 4792, which was taken when the first endpoint here opened (see: ss -uap sport = 4792); stop its holder and start again, or use another network namespace"
    )]
    UbPort,
    /// Nothing completed in time. The work is still posted, so waiting again may help.
    #[error(
        "nothing completed within {0:?}; check that the peer is running and has posted its side"
    )]
    Timeout(Duration),
    /// A connection of [`reflect`](crate::reflect) is over. A new one can go on from there.
    #[error("{0}")]
    Ended(String),
    /// A reflected operation has not succeeded. The outcome says whether retrying helps.
    #[error("the operation is {0}")]
    Outcome(crate::reflect::Outcome),
    /// UDP port 4791 cannot be had. Retrying helps once its holder has gone.
    #[error("UDP port {PORT} {0}")]
    Port(String),
    /// The memory of the `shm` link cannot be used, or no longer.
    #[error("the shared memory {} {problem}", path.display())]
    SharedMemory { path: PathBuf, problem: String },
    /// Another listener has the address.
    #[error("{0} is in use by another RDMA listener; stop that, or choose another port")]
    AddressInUse(SocketAddr),
    /// The server said no. Retrying helps once it listens.
    #[error("{peer} refused the connection: {reason}")]
    Rejected { peer: SocketAddr, reason: Reason, data: Vec<u8> },
    /// Setting up a connection got no answer. Retrying helps once the network is mended.
    #[error("cannot connect to {peer}: {cause}")]
    Connect { peer: SocketAddr, cause: Cause },
    /// The memory cannot be registered.
    #[error("the memory at {address:#x} {problem}")]
    Memory { address: u64, problem: &'static str },
    /// A system call failed.
    #[error("could not {action}: {cause}")]
    System { action: String, cause: io::Error },
}

impl Error {
    /// Whether the settings are to blame, rather than the host, the network or the peer.
    pub fn is_configuration(&self) -> bool {
        matches!(self, Self::Config(_))
    }

    /// Adapts an OS error, for `map_err`.
    pub(crate) fn system<E: Into<io::Error>>(action: impl Into<String>) -> impl FnOnce(E) -> Self {
        move |cause| Self::System { action: action.into(), cause: cause.into() }
    }

    pub(crate) fn interface(interface: &str, problem: impl Into<String>) -> Self {
        Self::Interface { interface: interface.to_owned(), problem: problem.into() }
    }

    pub(crate) fn unreachable(peer: IpAddr, problem: impl Into<String>) -> Self {
        Self::Unreachable { peer, problem: problem.into() }
    }

    pub(crate) fn missing_capabilities(missing: &[&str]) -> Self {
        let program = std::env::current_exe().unwrap_or_else(|_| PathBuf::from("PROGRAM"));
        let program = program.display().to_string().replace('\'', r"'\''");
        Self::Capability { missing: missing.join(", "), program: format!("'{program}'") }
    }
}

/// What is known about a failed queue pair.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpFailure {
    /// The queue pair.
    pub qpn: Qpn,
    /// Its peer, if it has one.
    pub peer: Option<IpAddr>,
    /// The root cause, unless the queue pair was shut down on purpose or has been dropped.
    pub cause: Option<Failure>,
    /// The failed completion that brought it to light, if one did.
    pub completion: Option<Completion>,
    /// The link to its peer.
    pub link: Option<LinkKind>,
}

impl QpFailure {
    #[cold]
    pub(crate) fn of(
        device: &roce::Device,
        links: &Links,
        qpn: Qpn,
        completion: Option<Completion>,
    ) -> Self {
        let status = device.query_qp(qpn).ok();
        let (peer, cause) = status.map(|status| (status.peer, status.failure)).unwrap_or_default();
        let link = peer.map(|peer| links.kind_of(peer.route));
        Self { qpn, peer: peer.map(|peer| peer.ip), cause, completion, link }
    }
}

impl fmt::Display for QpFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peer {
            Some(peer) => write!(f, "the connection to {peer} failed: ")?,
            None => write!(f, "queue pair {} failed: ", self.qpn)?,
        }
        match (self.cause, self.peer, self.completion) {
            (Some(Failure::NoAnswer { .. }), ..) if self.link == Some(LinkKind::Shm) => f.write_str(
                "the peer does not answer in the shared memory; check that it is running, and its log",
            ),
            (Some(Failure::NoAnswer { heard, bytes }), Some(peer), _) => {
                explain_silence(f, peer, heard, bytes)
            }
            (Some(cause), ..) => cause.fmt(f),
            (None, _, Some(done)) => {
                write!(f, "request {} ended with status {:?}", done.id, done.status)
            }
            (None, _, None) => f.write_str("it was shut down"),
        }
    }
}

/// Silence has several causes, and the size of the unanswered packet is the only clue.
fn explain_silence(
    f: &mut fmt::Formatter<'_>,
    peer: IpAddr,
    heard: bool,
    bytes: u32,
) -> fmt::Result {
    let silence = if heard { "has stopped answering" } else { "never answered" };
    write!(
        f,
        "the peer {silence}; check that it is running, and that UDP port {PORT} is open both ways"
    )?;
    if bytes > Mtu::MIN.bytes() {
        // Besides the payload: BTH, RETH and ICRC. ICMP's header is as long as UDP's.
        let size = bytes + 32;
        write!(
            f,
            ". If `ping -M do -s {size} {peer}` fails, an MTU on the way is too small: raise it, or lower the mtu setting at both ends"
        )?;
    }
    Ok(())
}

/// An error followed by its sources.
fn sources<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| error.source())
}

/// The messages of an error and its sources, in one line.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    sources(error).map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Digs the OS error out of another crate's error, or else keeps its messages.
pub(crate) fn os_error(error: impl std::error::Error + 'static) -> io::Error {
    let code =
        sources(&error).find_map(|source| source.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(chain(&error)), io::Error::from_raw_os_error)
}
