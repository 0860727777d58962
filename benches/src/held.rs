//! Unordered Unified Bus Writes, alone and beside a jetty on their channel that holds ordered ones.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use anyrdma::ub::{Completion, Context, JettyOptions, RemoteSegment, Request, Segment};
use anyrdma::{Access, Config, Endpoint, LinkChoice};
use anyrdma_lab::{Host, Pair, Wiring};

use crate::Target;

/// A few percent show only in many short runs, each beside its counterpart.
const RUN: Duration = Duration::from_millis(30);
const ROUNDS: usize = 200;
const DEPTH: usize = 64;

pub(crate) fn run() -> Result<bool> {
    let (pair, mut config) = (Pair::new(&Wiring::default())?, Config::default());
    config.link = LinkChoice::Xdp;
    let open =
        |host: &Host| anyhow::Ok(host.namespace.run(|| Endpoint::open(&config))??.domain().ub()?);
    let (near, far, is_over) = (open(&pair.a)?, open(&pair.b)?, AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            let jfc = far.jfc(1)?;
            while !is_over.load(Ordering::Relaxed) {
                jfc.poll(&mut [Completion::default()])?;
            }
            anyhow::Ok(())
        });
        let verdicts: Result<Vec<_>> =
            [64, 64 << 10].into_iter().map(|size| compare(&near, &far, size)).collect();
        is_over.store(true, Ordering::Relaxed);
        Ok(verdicts?.into_iter().all(|is_met| is_met))
    })
}

fn compare(near: &Context, far: &Context, size: usize) -> Result<bool> {
    let (source, target) =
        (near.segment(size, Access::empty())?, far.segment(size, Access::all())?);
    let deaf = far.jetty(&far.jfc(1)?, JettyOptions::default())?;
    let (remote, deaf) =
        (near.import_segment(&target.address())?, (near.import_jetty(&deaf.address())?, deaf));
    let beside_held = || {
        // The Send finds no receive and is retried for ever, and the Writes wait for it.
        let stalled = near.jetty(&near.jfc(128)?, JettyOptions::default())?;
        stalled.post(Request::send(b"?", &deaf.0).relaxed())?;
        (0..127).try_for_each(|_| stalled.post(Request::write(&source, &remote).strong()))?;
        rate(near, &source, &remote)
    };
    let mut ratios = Vec::new();
    for round in 0..ROUNDS {
        let before = (round % 2 == 0).then(beside_held).transpose()?;
        let alone = rate(near, &source, &remote)?;
        ratios.push(before.map_or_else(beside_held, Ok)? / alone);
    }
    let name = format!("ub held: {size} B writes");
    Ok(Target::AtLeast(0.97).judge_pairs(&name, &mut ratios, "the rate alone"))
}

/// Writes per second.
fn rate(near: &Context, source: &Segment, remote: &RemoteSegment) -> Result<f64> {
    let jfc = near.jfc(DEPTH as u32)?;
    let jetty = near.jetty(&jfc, JettyOptions::default())?;
    let (start, mut batch, mut posted, mut finished) =
        (Instant::now(), [Completion::default(); DEPTH], 0, 0);
    while start.elapsed() < RUN || finished < posted {
        let due = if start.elapsed() < RUN { finished + DEPTH } else { posted };
        (posted..due).try_for_each(|_| jetty.post(Request::write(source, remote)))?;
        posted = due;
        for completion in jfc.poll(&mut batch)? {
            jfc.check(completion)?;
            finished += 1;
        }
    }
    Ok(finished as f64 / start.elapsed().as_secs_f64())
}
