//! The TCP connections over which two ends agree what to do, with a line of JSON per message.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use anyrdma::Endpoint;

use crate::output;

pub(crate) const MAX_LINE: u64 = 32 << 10;
/// How long a client keeps trying, since it is often started together with its server.
const DIAL_TIMEOUT: Duration = Duration::from_secs(4);

/// Listens on every address, and says so.
pub(crate) fn listen(endpoint: &Endpoint, port: u16) -> Result<TcpListener> {
    // The IPv6 wildcard takes both versions, where the host has IPv6.
    let wildcards = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()]
        .map(|ip: IpAddr| SocketAddr::new(ip, port));
    let listener = TcpListener::bind(&wildcards[..]).with_context(|| {
        format!("could not listen on TCP port {port}; choose another with --port")
    })?;
    output::note(format_args!(
        "waiting for a client on {} ({}), TCP port {port}: {}",
        endpoint.interface(),
        endpoint.addresses()[0],
        endpoint.links()[0]
    ));
    Ok(listener)
}

/// `command` is the subcommand whose server should be there.
pub(crate) fn dial(server: SocketAddr, command: &str) -> Result<TcpStream> {
    let (ip, port, start) = (server.ip(), server.port(), Instant::now());
    if matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
        bail!(crate::Usage(format!("{ip} is link-local; use another of the peer's addresses")));
    }
    loop {
        let error = match TcpStream::connect_timeout(&server, DIAL_TIMEOUT) {
            Ok(stream) => return Ok(stream),
            Err(error) => error,
        };
        let problem = match error.kind() {
            ErrorKind::ConnectionRefused if start.elapsed() < DIAL_TIMEOUT => {
                thread::sleep(Duration::from_millis(10));
                continue;
            }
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

pub(crate) fn send(mut stream: &TcpStream, message: &impl serde::Serialize) -> io::Result<()> {
    stream.set_nodelay(true)?;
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
