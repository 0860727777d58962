//! A 64-byte ping-pong beside a 1 GiB WRITE on another queue pair of the same endpoints.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use anyrdma::{
    Access, CompletionQueue, Config, Endpoint, LinkChoice, QpOptions, QueuePair, Region, Request,
};
use anyrdma_lab::{Host, Pair, Wiring};

use crate::{Target, quantile};

const PATIENCE: Duration = Duration::from_secs(60);

/// One end of a connection, with a completion queue of its own.
struct End {
    completions: CompletionQueue,
    qp: QueuePair,
    memory: Region,
}

pub(crate) fn run() -> Result<bool> {
    let pair = Pair::new(&Wiring::default())?;
    let mut config = Config::default();
    config.link = LinkChoice::Xdp;
    let open = |host: &Host| anyhow::Ok(host.namespace.run(|| Endpoint::open(&config))??);
    let endpoints = [open(&pair.a)?, open(&pair.b)?];
    let ([writer, target], [pinger, echo]) =
        (connect(&endpoints, 1 << 30)?, connect(&endpoints, 64)?);

    let mut round_trips = thread::scope(|scope| {
        let echoing = scope.spawn(|| echo.echo());
        let writing = scope.spawn(|| {
            writer.qp.post(Request::write(&writer.memory, target.memory.remote()))?;
            writer.completions.wait(PATIENCE)
        });
        let mut round_trips = Vec::new();
        while !writing.is_finished() {
            let start = Instant::now();
            pinger.qp.receive(0, &pinger.memory)?;
            pinger.qp.post(Request::send(&[1; 64]).unsignalled())?;
            pinger.completions.wait(PATIENCE)?;
            round_trips.push(start.elapsed().as_secs_f64() * 1e6);
        }
        pinger.qp.post(Request::send(b""))?;
        writing.join().expect("the writer panicked")?;
        echoing.join().expect("the echo panicked")?;
        anyhow::Ok(round_trips)
    })?;
    let gbit = 8.0 * f64::from(1 << 30) / 1e3 / round_trips.iter().sum::<f64>();
    let detail = format!(
        "median of {}, p99 {:.0} us, while the write ran at {gbit:.2} Gbit/s",
        round_trips.len(),
        quantile(&mut round_trips, 0.99)
    );
    Ok(Target::AtMost(1000.0).judge(
        "fairness: RTT in us",
        quantile(&mut round_trips, 0.5),
        &detail,
    ))
}

fn connect(endpoints: &[Endpoint; 2], bytes: usize) -> Result<[End; 2]> {
    let end = |endpoint: &Endpoint| {
        let (domain, completions) = (endpoint.domain(), endpoint.completion_queue(16)?);
        let qp = domain.queue_pair(&completions, QpOptions::default())?;
        anyhow::Ok(End { completions, qp, memory: domain.region(bytes, Access::all())? })
    };
    let [a, b] = [end(&endpoints[0])?, end(&endpoints[1])?];
    a.qp.connect(&b.qp.address())?;
    b.qp.connect(&a.qp.address())?;
    Ok([a, b])
}

impl End {
    /// Answers every message, until an empty one.
    fn echo(&self) -> Result<()> {
        self.qp.receive(0, &self.memory)?;
        while self.completions.wait(PATIENCE)?.len > 0 {
            self.qp.receive(0, &self.memory)?;
            self.qp.post(Request::send(&[2; 64]).unsignalled())?;
        }
        Ok(())
    }
}
