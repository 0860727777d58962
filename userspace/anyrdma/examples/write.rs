//! Writes to a peer's memory. Run `write` on one host, then `write THAT_HOSTS_IP` on another.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyrdma::{Access, Config, Endpoint, QpOptions, Request};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let target = std::env::args().nth(1);
    let mut stream = match &target {
        Some(ip) => TcpStream::connect((ip.as_str(), 7471))?,
        None => TcpListener::bind("[::]:7471")?.accept()?.0,
    };
    let endpoint = Endpoint::open(&Config::load(None)?)?;
    let (domain, completions) = (endpoint.domain(), endpoint.completion_queue(16)?);
    let mut qp = domain.queue_pair(&completions, QpOptions::default())?;
    qp.handshake(&stream)?;

    if target.is_some() {
        let mut remote = String::new();
        BufReader::new(&stream).read_line(&mut remote)?;
        let greeting = domain.region(12, Access::empty())?;
        greeting.write(0, b"hello, world");
        qp.post(Request::write(&greeting, remote.parse()?))?;
        completions.wait(Duration::from_secs(5))?;
    } else {
        let memory = domain.region(12, Access::REMOTE_WRITE)?;
        writeln!(stream, "{}", memory.remote())?;
        // The WRITE lands while this thread does nothing but wait for the writer to hang up.
        std::io::copy(&mut stream, &mut std::io::sink())?;
        println!("{}", String::from_utf8_lossy(&memory.to_vec()));
    }
    Ok(())
}
