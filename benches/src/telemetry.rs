//! The message rate with telemetry, against the rate without.

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use anyrdma::{Completion, Request};
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::{End, connect, open_with, pair};

use crate::{Target, quantile};

/// A percent or two show only in many short runs, each beside its counterpart.
const RUN: Duration = Duration::from_millis(30);
const ROUNDS: usize = 400;
/// Each set of endpoints has its own luck with memory and caches.
const SETS: usize = 8;
const DEPTH: usize = 128;
/// Fifteen times as often as Prometheus usually asks.
const SCRAPE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) fn run() -> Result<bool> {
    let (mut ratios, mut scrapes) = (Vec::new(), Vec::new());
    for _ in 0..SETS {
        let pairs = [pair(), pair()];
        let [plain, metered] = [None, "127.0.0.1:9791".parse().ok()].map(|metrics| {
            let pair = &pairs[usize::from(metrics.is_some())];
            let [near, far] =
                [&pair.a, &pair.b].map(|host| open_with(host, |it| it.metrics = metrics));
            connect(&near, &far, |_| {})
        });
        for round in 0..ROUNDS / SETS {
            let before = (round % 2 == 0).then(|| rate(&metered, RUN, None)).transpose()?;
            let without = rate(&plain, RUN, None)?;
            ratios.push(before.map_or_else(|| rate(&metered, RUN, None), Ok)? / without);
            // What a scrape of both ends costs, in time of full-rate traffic.
            if round % 5 == 0 {
                let [calm, scraped] =
                    [None, Some(&pairs[1])].map(|pair| rate(&metered, 3 * RUN, pair));
                scrapes
                    .push((1.0 - scraped? / calm?) * (3 * RUN).div_duration_f64(SCRAPE_INTERVAL));
            }
        }
    }
    let (counting, scraping) = (1.0 - quantile(&mut ratios, 0.5), quantile(&mut scrapes, 0.5));
    let detail = format!(
        "{:.2} for counting, over {ROUNDS} pairs of runs, and {:.2} for a scrape of each end every {SCRAPE_INTERVAL:?}",
        100.0 * counting,
        100.0 * scraping
    );
    Ok(Target::AtMost(2.0).judge(
        "telemetry: % of the rate of 64 B writes",
        100.0 * (counting + scraping),
        &detail,
    ))
}

fn scrape(host: &Host) -> Result<()> {
    let bytes = host.namespace.run(|| {
        let mut stream = TcpStream::connect("127.0.0.1:9791")?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        io::copy(&mut stream, &mut io::sink())
    })??;
    ensure!(bytes > 1000, "the scrape has failed");
    Ok(())
}

/// Writes per second, for `time` and for as long as both hosts of `scraped` take to be scraped.
fn rate((near, far): &(End, End), time: Duration, scraped: Option<&Pair>) -> Result<f64> {
    let (source, target, is_over) =
        (near.region(&[0; 64]), far.region(&[0; 64]), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                far.completions.poll(&mut [Completion::default()])?;
            }
            anyhow::Ok(())
        });
        let scraper = scraped.map(|pair| scope.spawn(|| scrape(&pair.a).and(scrape(&pair.b))));
        let (start, mut batch, mut posted, mut finished) =
            (Instant::now(), [Completion::default(); DEPTH], 0, 0);
        let goes_on =
            || start.elapsed() < time || scraper.as_ref().is_some_and(|it| !it.is_finished());
        let mut write = || {
            while goes_on() || finished < posted {
                let due = if goes_on() { finished + DEPTH } else { posted };
                (posted..due)
                    .try_for_each(|_| near.qp.post(Request::write(&source, target.remote())))?;
                posted = due;
                for completion in near.completions.poll(&mut batch)? {
                    near.completions.check(completion)?;
                    finished += 1;
                }
            }
            anyhow::Ok(finished as f64 / start.elapsed().as_secs_f64())
        };
        let rate = write();
        is_over.store(true, Ordering::Relaxed);
        scraper.and_then(|scraper| scraper.join().ok()).transpose().and(rate)
    })
}
