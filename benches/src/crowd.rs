//! A few busy queue pairs, alone and among 10,000 connected ones.

use std::alloc::System;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use anyrdma::{
    Access, Completion, CompletionQueue, Config, Domain, Endpoint, LinkChoice, QpOptions,
    QueuePair, Region, Request,
};
use anyrdma_lab::{Host, Pair, Wiring};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

use crate::Target;

const CROWD: usize = 10_000;
const BUSY: usize = 8;
const DEPTH: u32 = 32;
/// A few percent show only in many short runs, each beside its counterpart.
const RUN: Duration = Duration::from_millis(30);
const ROUNDS: usize = 100;
const PATIENCE: Duration = Duration::from_secs(10);

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

struct Side {
    domain: Domain,
    completions: CompletionQueue,
    memory: Region,
}

/// Two endpoints on a veth pair of their own.
struct Cable {
    near: Side,
    far: Side,
    _pair: Pair,
}

pub(crate) fn run() -> Result<bool> {
    let cables = [Cable::new()?, Cable::new()?];
    let before = heap_bytes();
    let crowd = cables[1].connect(CROWD - BUSY, 1)?;
    let each = (heap_bytes() - before) as f64 / (2 * crowd.len()) as f64;
    let queues = cables[0].near.queue_bytes()?;
    let busy = [cables[0].connect(BUSY, DEPTH)?, cables[1].connect(BUSY, DEPTH)?];

    // The far end of the cable in use is polled, as `perf serve` would.
    let in_use = AtomicUsize::new(0);
    let mut ratios = thread::scope(|scope| {
        scope.spawn(|| {
            while let Some(cable) = cables.get(in_use.load(Ordering::Relaxed)) {
                cable.far.completions.poll(&mut [Completion::default()])?;
            }
            anyhow::Ok(())
        });
        let rate = |nth: usize| {
            in_use.store(nth, Ordering::Relaxed);
            cables[nth].rate(&busy[nth])
        };
        // Each goes first in half of the pairs.
        let ratio = |round: usize| {
            let mut rates = [0.0; 2];
            for nth in [round % 2, 1 - round % 2] {
                rates[nth] = rate(nth)?;
            }
            Ok(rates[1] / rates[0])
        };
        let ratios: Result<Vec<_>> = (0..ROUNDS).map(ratio).collect();
        in_use.store(usize::MAX, Ordering::Relaxed);
        ratios
    })?;
    let (name, alone) = ("crowd: 64 B writes among 10,000", format!("the rate of {BUSY} alone"));
    let keeps_rate = Target::AtLeast(0.9).judge_pairs(name, &mut ratios, &alone);
    let detail = format!("on the heap after a write, with its handle, beyond {queues} of queues");
    let name = "crowd: bytes per queue pair";
    Ok(keeps_rate & Target::AtMost(2048.0).judge(name, each - queues as f64, &detail))
}

fn heap_bytes() -> usize {
    let counts = HEAP.stats();
    counts.bytes_allocated - counts.bytes_deallocated
}

impl Side {
    fn queue_pair(&self, send_depth: u32, receive_depth: u32) -> Result<QueuePair> {
        let mut options = QpOptions::default();
        (options.send_depth, options.receive_depth) = (send_depth, receive_depth);
        (options.segments, options.max_inline) = (1, 0);
        Ok(self.domain.queue_pair(&self.completions, options)?)
    }

    /// What one entry in each queue takes.
    fn queue_bytes(&self) -> Result<usize> {
        let bytes = |depth| {
            let before = heap_bytes();
            self.queue_pair(depth, depth).map(|_kept| heap_bytes() - before)
        };
        let shallow = bytes(1)?;
        Ok((bytes(1 + 4096)? - shallow) / 4096)
    }
}

impl Cable {
    fn new() -> Result<Self> {
        let (pair, mut config) = (Pair::new(&Wiring::default())?, Config::default());
        config.link = LinkChoice::Xdp;
        let open = |host: &Host| {
            let endpoint = host.namespace.run(|| Endpoint::open(&config))??;
            let (domain, completions) = (endpoint.domain(), endpoint.completion_queue(1024)?);
            anyhow::Ok(Side { memory: domain.region(64, Access::all())?, domain, completions })
        };
        Ok(Self { near: open(&pair.a)?, far: open(&pair.b)?, _pair: pair })
    }

    /// Connections that have each carried a write.
    fn connect(&self, count: usize, depth: u32) -> Result<Vec<[QueuePair; 2]>> {
        let mut connections = Vec::with_capacity(count);
        for _ in 0..count {
            let [near, far] = [self.near.queue_pair(depth, 1)?, self.far.queue_pair(depth, 1)?];
            near.connect(&far.address())?;
            far.connect(&near.address())?;
            near.post(self.write())?;
            self.near.completions.wait(PATIENCE)?;
            connections.push([near, far]);
        }
        Ok(connections)
    }

    fn write(&self) -> Request<'_> {
        Request::write(&self.near.memory, self.far.memory.remote())
    }

    /// Writes per second, with every queue kept full.
    fn rate(&self, connections: &[[QueuePair; 2]]) -> Result<f64> {
        let post = |nth: u64| connections[nth as usize][0].post(self.write().id(nth));
        let (start, count) = (Instant::now(), connections.len() as u64);
        let (mut posted, mut finished) = (count * u64::from(DEPTH), 0);
        (0..posted).try_for_each(|nth| post(nth % count))?;
        let mut batch = [Completion::default(); 64];
        while finished < posted {
            let goes_on = start.elapsed() < RUN;
            for completion in self.near.completions.poll(&mut batch)? {
                self.near.completions.check(completion)?;
                finished += 1;
                if goes_on {
                    post(completion.id)?;
                    posted += 1;
                }
            }
        }
        Ok(finished as f64 / start.elapsed().as_secs_f64())
    }
}
