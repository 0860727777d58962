//! Four faults at a target, each met by a plain WRITE and by a reflected one. It runs on loopback,
//! with each target in a process of its own.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyrdma::reflect::{
    Initiator, InitiatorOptions, Operation, Outcomes, Schema, Stage, Target, TargetOptions,
    Transport, limits,
};
use anyrdma::{Access, Config, Domain, Endpoint, Region};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const FAULTS: [&str; 5] = ["none", "bit flip", "schema mismatch", "never reads", "killed"];
const ORDER: &[u8] = b"pay 100";
const PATIENCE: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let domain = Endpoint::open_toward(&Config::load(None)?, LOOPBACK)?.domain();
    let transport = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [fault, address] => return suffer(&domain, fault, &TcpStream::connect(address)?),
        [transport] => transport.parse()?,
        _ => Transport::Rc,
    };
    println!("{:<17}{:<13}{:<17}reflected write", "fault", "plain WRITE", "its memory has");
    FAULTS.into_iter().try_for_each(|fault| meet(&domain, transport, fault))
}

fn meet(domain: &Domain, transport: Transport, fault: &str) -> Result<()> {
    let listener = TcpListener::bind((LOOPBACK, 0))?;
    let mut target = Command::new(std::env::current_exe()?)
        .args([fault, &listener.local_addr()?.to_string()])
        .spawn()?;
    let (mut stream, mut options) = (&listener.accept()?.0, InitiatorOptions::default());
    options.transport = transport;
    let mut initiator = Initiator::connect(domain, stream, options)?;

    let plain = initiator.write_plain(ORDER, 0).map_or("failure", |()| "success");
    let id = initiator.post(Operation::write(ORDER, 8).schema(Schema { tag: 7, version: 1 }))?;
    initiator.wait(id, Stage::Delivered, PATIENCE).into_result()?;
    let memory = if fault == "killed" {
        target.kill()?;
        target.wait().map(|_| "died with it".to_owned())?
    } else {
        writeln!(stream, "both are delivered")?;
        BufReader::new(stream).lines().next().ok_or("the target hung up")??
    };
    let deadline = if fault == "never reads" { Duration::from_secs(1) } else { PATIENCE };
    let outcome = initiator.wait(id, Stage::Committed, deadline);
    // A remedy follows the semicolon.
    let outcome = outcome.to_string();
    println!("{fault:<17}{plain:<13}{memory:<17}{}", outcome.split(';').next().unwrap_or_default());
    drop(initiator);
    stream.shutdown(std::net::Shutdown::Both).ok();
    Ok(target.wait().map(drop)?)
}

fn suffer(domain: &Domain, fault: &str, mut stream: &TcpStream) -> Result<()> {
    let (memory, mut options) =
        (Arc::new(domain.region(16, Access::REMOTE_WRITE)?), TargetOptions::default());
    options.memory = Some(Arc::clone(&memory));
    let mut target = Target::accept(domain, stream, &Outcomes::new(), options)?;
    let mut lines = BufReader::new(stream).lines();
    lines.next();
    if fault == "bit flip" {
        flip(&memory, 4);
        flip(target.staging(), limits::HEADER + 4);
    }
    writeln!(stream, "{:?}", String::from_utf8_lossy(&memory.to_vec()[..ORDER.len()]))?;

    let version = if fault == "schema mismatch" { 2 } else { 1 };
    while fault != "never reads"
        && let Some(delivery) = target.receive(PATIENCE)?
    {
        match delivery.schema().version {
            theirs if theirs == version => delivery.accept(),
            theirs => delivery.reject(&format!("this is version {theirs}, and I read {version}")),
        }
    }
    lines.next();
    Ok(())
}

fn flip(region: &Region, offset: usize) {
    let mut byte = [0];
    region.read(offset, &mut byte);
    region.write(offset, &[byte[0] ^ 8]);
}
