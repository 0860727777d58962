//! The TCP connections over which two ends agree what to do, with a line of JSON per message.
//!
//! Two ends that share a named memory may have no network between them. So a server also listens on
//! Unix sockets beside that memory's file, which a client tries first. They serve as TCP streams.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use anyrdma::{Endpoint, LinkKind};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, acceptfrom_with};

use crate::output;

pub(crate) const MAX_LINE: u64 = 32 << 10;
/// How long a client keeps trying, since it is often started together with its server.
const DIAL_TIMEOUT: Duration = Duration::from_secs(4);

pub(crate) struct Listener {
    sockets: Vec<OwnedFd>,
    files: Vec<PathBuf>,
    /// Stands for a client that has come by a Unix socket.
    own: IpAddr,
}

impl Listener {
    /// Waits for a client, and gives its address too. Several threads may wait.
    pub(crate) fn accept(&self) -> io::Result<(TcpStream, IpAddr)> {
        loop {
            for socket in &self.sockets {
                let (stream, from) = match acceptfrom_with(socket, SocketFlags::CLOEXEC) {
                    Err(Errno::AGAIN) => continue,
                    accepted => accepted?,
                };
                let from = from.and_then(|from| SocketAddr::try_from(from).ok());
                return Ok((stream.into(), from.map_or(self.own, |it| it.ip().to_canonical())));
            }
            let mut all: Vec<_> =
                self.sockets.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
            rustix::io::retry_on_intr(|| poll(&mut all, None))?;
        }
    }

    fn add(&mut self, file: PathBuf) -> io::Result<()> {
        let is_stale = file.symlink_metadata().is_ok_and(|it| it.file_type().is_socket())
            && UnixStream::connect(&file)
                .is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused);
        if is_stale {
            std::fs::remove_file(&file)?;
        }
        let socket = UnixListener::bind(&file)?;
        self.files.push(file);
        socket.set_nonblocking(true).map(|()| self.sockets.push(socket.into()))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.files.iter().for_each(|file| drop(std::fs::remove_file(file)));
    }
}

fn beside(memory: &Path, server: SocketAddr) -> PathBuf {
    memory.with_added_extension(server.to_string())
}

/// Listens on every address, and says so.
pub(crate) fn listen(endpoint: &Endpoint, memory: Option<&Path>, port: u16) -> Result<Listener> {
    // The IPv6 wildcard takes both versions, where the host has IPv6.
    let wildcards = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()]
        .map(|ip: IpAddr| SocketAddr::new(ip, port));
    let socket = TcpListener::bind(&wildcards[..]).with_context(|| {
        format!("could not listen on TCP port {port}; choose another with --port")
    })?;
    socket.set_nonblocking(true)?;
    let own = endpoint.addresses()[0];
    let mut listener = Listener { sockets: vec![socket.into()], files: Vec::new(), own };
    for &ip in endpoint.addresses() {
        let Some(file) = memory.map(|it| beside(it, SocketAddr::new(ip, port))) else { break };
        // The later addresses are often loopback's, which every namespace has.
        if let Err(error) = listener.add(file.clone())
            && ip == own
        {
            tracing::warn!(
                "clients need a network to reach us, because {} cannot be made: {error}; try another --port, or a shorter shm_path in a directory that this user can write",
                file.display()
            );
        }
    }
    output::note(format_args!(
        "waiting for a client on {} ({own}), TCP port {port}: {}",
        endpoint.interface(),
        endpoint.links()[0]
    ));
    Ok(listener)
}

/// `command` is the subcommand whose server should be there.
pub(crate) fn dial(server: SocketAddr, memory: Option<&Path>, command: &str) -> Result<TcpStream> {
    let (ip, port, start) = (server.ip(), server.port(), Instant::now());
    if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        bail!(crate::Usage(format!("{ip} is link-local; use another of the peer's addresses")));
    }
    loop {
        if let Some(Ok(stream)) = memory.map(|it| UnixStream::connect(beside(it, server))) {
            return Ok(OwnedFd::from(stream).into());
        }
        // A route to nowhere must not use up the wait for a server that is just starting.
        let patience = if memory.is_some() { DIAL_TIMEOUT / 8 } else { DIAL_TIMEOUT };
        let error = match TcpStream::connect_timeout(&server, patience) {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        let problem = match error.kind() {
            kind if (kind == ErrorKind::ConnectionRefused || memory.is_some())
                && start.elapsed() < DIAL_TIMEOUT =>
            {
                thread::sleep(Duration::from_millis(10));
                continue;
            }
            _ if memory.is_some() => format!(
                "nothing listens on its port {port}, beside the shared memory or by TCP; start `anyrdma {command} serve` there, with the same shm_path"
            ),
            ErrorKind::ConnectionRefused => {
                format!(
                    "nothing listens on its TCP port {port}; start `anyrdma {command} serve` there"
                )
            }
            ErrorKind::NetworkUnreachable => format!(
                "there is no route to it; check the address, or run: ip route add {ip} via GATEWAY"
            ),
            ErrorKind::HostUnreachable | ErrorKind::TimedOut => {
                format!(
                    "the peer does not answer; check the address, that the host is up, and that TCP port {port} is open"
                )
            }
            _ => error.to_string(),
        };
        bail!("cannot reach {ip}: {problem}");
    }
}

/// The address that the stream uses here. Shared memory has nothing to do with that, and of an
/// endpoint's own addresses it chooses only the IP version.
pub(crate) fn local_ip(stream: &TcpStream, endpoint: &Endpoint) -> IpAddr {
    let ours = endpoint.addresses();
    match stream.local_addr().map(|address| address.ip().to_canonical()) {
        Ok(ip) if endpoint.owns_addresses() => {
            *ours.iter().find(|own| own.is_ipv4() == ip.is_ipv4()).unwrap_or(&ours[0])
        }
        Ok(ip) if endpoint.links()[0] != LinkKind::Shm => ip,
        _ => ours[0],
    }
}

pub(crate) fn send(mut stream: &TcpStream, message: &impl serde::Serialize) -> io::Result<()> {
    // A Unix socket has no such delay, and no such option.
    let _ = stream.set_nodelay(true);
    stream.set_write_timeout(Some(DIAL_TIMEOUT))?;
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}

/// Reads one line, byte by byte so as to leave the rest of the stream alone.
pub(crate) fn read_line(mut stream: &TcpStream, patience: Duration) -> io::Result<Vec<u8>> {
    let (start, mut line, mut byte) = (Instant::now(), Vec::new(), [0]);
    while byte != *b"\n" && line.len() < MAX_LINE as usize {
        let left = patience.checked_sub(start.elapsed()).filter(|left| !left.is_zero());
        stream.set_read_timeout(Some(left.ok_or(ErrorKind::WouldBlock)?))?;
        stream.read_exact(&mut byte)?;
        line.extend(byte);
    }
    stream.set_read_timeout(None).map(|()| line)
}

/// Whether the other end has closed, which its kernel does even when it is killed.
pub(crate) fn is_closed(stream: &TcpStream) -> bool {
    use rustix::net::{RecvFlags, recv};
    let peeked = recv(stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
    peeked.map_or_else(|errno| errno != rustix::io::Errno::AGAIN, |(len, _)| len == 0)
}
