//! A guest book on Unified Bus. Run `unified_bus` on one host, then `unified_bus THAT_HOSTS_IP NAME`
//! on any number of others. The host serves all guests with one jetty, and connects to none.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use anyrdma::ub::{Context, JettyOptions, Request};
use anyrdma::{Access, Config, Endpoint};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The book starts with the number of guests, and then has a line for each.
const LINE: u64 = 64;
const LINES: u64 = 1024;

fn main() -> Result<()> {
    let ub = Endpoint::open(&Config::load(None)?)?.domain().ub()?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [ip, name] => sign(&ub, ip, name),
        _ => host(&ub),
    }
}

fn sign(ub: &Context, ip: &str, name: &str) -> Result<()> {
    let mut addresses = BufReader::new(TcpStream::connect((ip, 7471))?).lines();
    let mut next = || addresses.next().ok_or("the host hung up");
    let (book, host) =
        (ub.import_segment(&next()??.parse()?)?, ub.import_jetty(&next()??.parse()?)?);

    let line = book.fetch_add(0, 1_u64)? + 1;
    let jfc = ub.jfc(2)?;
    let jetty = ub.jetty(&jfc, JettyOptions::default())?;
    // The strong Send cannot overtake the relaxed Write.
    jetty.post(Request::write(name.as_bytes(), book.at(line * LINE)).relaxed().unsignalled())?;
    jetty.post(Request::send_with_immediate(b"", &host, line).strong())?;
    jfc.wait(Duration::from_secs(10))?;
    println!("signed line {line} of {}", book.load::<u64>(0)?);
    Ok(())
}

fn host(ub: &Context) -> Result<()> {
    let (book, jfc) = (ub.segment((LINES * LINE) as usize, Access::all())?, ub.jfc(1)?);
    let jetty = ub.jetty(&jfc, JettyOptions::default())?;
    let (listener, addresses) =
        (TcpListener::bind("[::]:7471")?, format!("{}\n{}\n", book.address(), jetty.address()));
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|mut guest| drop(guest.write_all(addresses.as_bytes())))
    });
    println!("open");
    loop {
        jetty.receive(0, book.slice(..0))?;
        let line = jfc.wait(Duration::MAX)?.immediate.unwrap_or(0) % LINES;
        let mut name = [0; LINE as usize];
        book.read((line * LINE) as usize, &mut name);
        println!("{line}: {:?}", String::from_utf8_lossy(&name).trim_end_matches('\0'));
    }
}
