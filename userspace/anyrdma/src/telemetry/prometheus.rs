//! Serves `/metrics`. Of the endpoints that name one port, whichever has it answers for all of its
//! user's in the network namespace, and another takes over when that closes.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::net::AddressFamily;

use super::exposition::render;
use super::stream::{Listener, Stream};
use super::survey;
use crate::helper::{Flag, Helper};
use crate::share::name::{Mailbox, Name};
use crate::{Error, Result};

/// Clients are served in turn, so one that says nothing gets little time.
const TIME_TO_ASK: Duration = Duration::from_secs(1);
const TIME_TO_READ: Duration = Duration::from_secs(10);
const TAKEOVER: Duration = Duration::from_millis(500);
const MAX_REQUEST: u64 = 16 << 10;

pub(super) fn spawn(address: SocketAddr) -> Result<Helper> {
    let mut held = take(address).map_err(|cause| {
        Error::Config(format!(
            "cannot serve metrics on {address}: {cause}; choose another with --metrics"
        ))
    })?;
    let run = move |stop: &Flag| {
        while held.is_none() && stop.unless_raised(None, Some(TAKEOVER)) {
            held = take(address).ok().flatten();
        }
        while let Some(stream) = held.as_ref().and_then(|held| held.0.accept(stop, TIME_TO_ASK)) {
            // The client may have gone.
            let _ = answer(stream, stop);
        }
    };
    Helper::spawn("anyrdma-metrics", run).map_err(Error::system("start a thread"))
}

/// `None` if another endpoint has it. The claim tells that from some other program.
fn take(address: SocketAddr) -> io::Result<Option<(Listener, Mailbox)>> {
    let Some(claim) = Name::Metrics(address).claim()? else { return Ok(None) };
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let start = Instant::now();
    loop {
        match Listener::open(family, &address) {
            // A dying process closes its sockets in any order.
            Err(error)
                if error.kind() == io::ErrorKind::AddrInUse && start.elapsed() < TAKEOVER =>
            {
                std::thread::sleep(TAKEOVER / 50)
            }
            opened => return Ok(Some((opened?, claim))),
        }
    }
}

fn answer(mut stream: Stream<'_>, stop: &Flag) -> io::Result<()> {
    // Closing with a part of the request unread would reset the connection.
    let lines = BufReader::new((&mut stream).take(MAX_REQUEST)).lines();
    let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = head.collect::<io::Result<Vec<_>>>()?;
    let request = Vec::from_iter(head.first().into_iter().flat_map(|line| line.split([' ', '?'])));
    let (status, body) = match request[..] {
        ["GET" | "HEAD", "/metrics", ..] => ("200 OK", render(&survey::neighbours(stop))),
        ["GET" | "HEAD", ..] => ("404 Not Found", "See /metrics.\n".to_owned()),
        _ => ("400 Bad Request", "Use GET /metrics.\n".to_owned()),
    };
    let headers = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.deadline = Instant::now() + TIME_TO_READ;
    stream.write_all(headers.as_bytes())?;
    stream.write_all(if request.first() == Some(&"HEAD") { b"" } else { body.as_bytes() })
}
