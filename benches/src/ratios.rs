//! Our figures as ratios to what bare AF_XDP, TCP or UCX does on the same kind of link.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use anyrdma::Config;
use anyrdma_lab::Host;
use anyrdma_netns_tests::{memory, pair_for};

use crate::Target::{self, AtLeast, AtMost};
use crate::perftest::{self, Figure};
use crate::{Args, mpi, quantile};
use Load::{Bare, Jumbo, Mpi, Perf, Verbs};

struct Case {
    load: Load,
    baseline: Load,
    target: Target,
}

#[derive(Clone, Copy)]
enum Load {
    /// A figure of the baseline script.
    Bare(&'static str),
    /// The arguments of `anyrdma perf`, on `xdp` unless they name a link, and the JSON key of its figure.
    Perf(&'static str, &'static str),
    /// The same in Gbit/s, at MTU 9000.
    Jumbo(&'static str),
    /// A link, a perftest command, and how to read its figure.
    Verbs(&'static str, &'static str, Figure),
    /// A link or `tcp`, and a collective with its bytes and its count.
    Mpi(&'static str, &'static str),
}

const fn case(load: Load, baseline: Load, target: Target) -> Case {
    Case { load, baseline, target }
}

const CASES: &[Case] = &[
    case(Perf("write --size 64K", "gbit_per_s"), Bare("xsk-crc-gbit"), AtLeast(0.9)),
    case(Perf("read --size 64K", "gbit_per_s"), Bare("xsk-crc-gbit"), AtLeast(0.8)),
    case(Perf("send --size 64K", "gbit_per_s"), Bare("xsk-crc-gbit"), AtLeast(0.8)),
    case(Perf("write --size 64", "msg_per_s"), Bare("xsk-rate"), AtLeast(0.9)),
    case(Perf("send --size 64 --lat", "rtt_us_p50"), Bare("xsk-rtt"), AtMost(1.25)),
    case(Perf("send --size 64 --lat", "rtt_us_p99"), Perf("send --lat", "rtt_us_p50"), AtMost(3.0)),
    case(Perf("write --size 1M --link udp", "gbit_per_s"), Bare("gso-crc-gbit"), AtLeast(0.85)),
    case(Jumbo("write --size 1M --link udp"), Bare("tcp-jumbo-gbit"), AtLeast(1.0)),
    case(Perf("write --size 64 --link udp", "msg_per_s"), Bare("ucx-rate"), AtLeast(10.0)),
    case(Verbs("udp", "ib_write_bw -s 64", Figure::Rate), Bare("ucx-rate"), AtLeast(10.0)),
    case(Perf("write --protocol ub --size 64K", "gbit_per_s"), Bare("xsk-crc-gbit"), AtLeast(0.8)),
    case(Perf("load --protocol ub", "rtt_us_p50"), Bare("xsk-rtt"), AtMost(1.3)),
    case(Perf("load --protocol ub", "rtt_us_p50"), Perf("read --lat", "rtt_us_p50"), AtMost(1.0)),
    case(Verbs("udp", "ib_write_bw -s 65536", Figure::Gbit), Bare("ucx-gbit"), AtLeast(2.0)),
    case(Verbs("xdp", "ib_send_lat -s 64", Figure::HalfTrip), Bare("ucx-rtt"), AtMost(0.6)),
    case(Verbs("udp", "ib_write_lat", Figure::HalfTrip), Bare("tcp-rtt"), AtMost(5.0)),
    case(Verbs("xdp", "ib_write_lat", Figure::HalfTrip), Bare("tcp-rtt"), AtMost(5.0)),
    case(Verbs("udp", "ib_read_lat", Figure::RoundTrip), Bare("tcp-rtt"), AtMost(5.0)),
    case(Verbs("xdp", "ib_read_lat", Figure::RoundTrip), Bare("tcp-rtt"), AtMost(5.0)),
    case(Perf("write --stage committed", "gbit_per_s"), Perf("write", "gbit_per_s"), AtLeast(0.7)),
    case(
        Perf("write --stage committed --lat", "rtt_us_p50"),
        Perf("write --lat", "rtt_us_p50"),
        AtMost(2.5),
    ),
    case(
        Perf("write --stage committed --link udp", "gbit_per_s"),
        Perf("write --link udp", "gbit_per_s"),
        AtLeast(0.7),
    ),
    case(
        Perf("write --stage committed --lat --link udp", "rtt_us_p50"),
        Perf("write --lat --link udp", "rtt_us_p50"),
        AtMost(2.5),
    ),
    case(
        Perf("write --stage committed --protocol ub", "gbit_per_s"),
        Perf("write --protocol ub", "gbit_per_s"),
        AtLeast(0.7),
    ),
    case(
        Perf("write --stage committed --lat --protocol ub", "rtt_us_p50"),
        Perf("write --lat --protocol ub", "rtt_us_p50"),
        AtMost(2.5),
    ),
    case(
        Perf("write --stage committed --protocol ub --link udp", "gbit_per_s"),
        Perf("write --protocol ub --link udp", "gbit_per_s"),
        AtLeast(0.7),
    ),
    case(
        Perf("write --stage committed --lat --protocol ub --link udp", "rtt_us_p50"),
        Perf("write --lat --protocol ub --link udp", "rtt_us_p50"),
        AtMost(2.5),
    ),
    case(Perf("load --protocol ub --link shm", "rtt_us_p50"), Bare("xsk-rtt"), AtMost(0.3)),
    case(Perf("write --size 1M --link shm", "gbit_per_s"), Bare("tcp-gbit"), AtLeast(2.0)),
    case(
        Perf("write --size 1M --protocol ub --link shm", "gbit_per_s"),
        Bare("tcp-gbit"),
        AtLeast(2.0),
    ),
    // With no kernel in their way, these show what the engine and the protocol cost.
    case(Perf("write --size 64 --link shm", "msg_per_s"), Bare("xsk-rate"), AtLeast(20.0)),
    case(Perf("write --size 1M --link shm", "gbit_per_s"), Bare("gso-crc-gbit"), AtLeast(2.0)),
    case(Mpi("xdp", "allreduce 1024 20000"), Mpi("tcp", "allreduce 1024 20000"), AtMost(0.8)),
    case(Mpi("xdp", "alltoall 1024 20000"), Mpi("tcp", "alltoall 1024 20000"), AtMost(0.8)),
    // That is 0.7 of the bandwidth.
    case(Mpi("udp", "allreduce 16777216 30"), Mpi("tcp", "allreduce 16777216 30"), AtMost(1.428)),
    case(Mpi("udp", "alltoall 16777216 30"), Mpi("tcp", "alltoall 16777216 30"), AtMost(1.428)),
];

impl Load {
    fn name(self) -> String {
        match self {
            Bare(name) | Perf(name, _) => name.to_owned(),
            Jumbo(name) => format!("{name} at MTU 9000"),
            Verbs(link, command, _) => format!("{command} on {link}"),
            Mpi(link, collective) => format!("mpi {collective} on {link}"),
        }
    }

    fn unit(self) -> &'static str {
        match self {
            Perf(_, key) => key,
            Jumbo(_) | Verbs(.., Figure::Gbit) => "gbit_per_s",
            Verbs(.., Figure::Rate) => "msg_per_s",
            Mpi(..) => "us",
            _ => "rtt_us_p50",
        }
    }

    fn measure(self, args: &Args) -> Result<f64> {
        match self {
            Bare(name) => baseline(args, name),
            Perf(arguments, key) => perf(args, arguments, key, None),
            Jumbo(arguments) => perf(args, arguments, "gbit_per_s", Some(9000)),
            Verbs(link, command, figure) => perftest::measure(args, link, command, figure),
            Mpi(link, collective) => mpi::measure(args, link, collective),
        }
    }
}

pub(crate) fn run(args: &Args) -> Result<bool> {
    let mut all_met = true;
    for case in CASES.iter().filter(|case| case.load.name().contains(&args.filter)) {
        let (mut ours, mut bare) = (Vec::new(), Vec::new());
        for _ in 0..args.rounds {
            bare.push(case.baseline.measure(args)?);
            ours.push(case.load.measure(args)?);
        }
        let mut ratios: Vec<_> = ours.iter().zip(&bare).map(|(ours, bare)| ours / bare).collect();
        let detail = format!(
            "{} {}, {} {}, round by round {}",
            case.load.unit(),
            spread(&mut ours),
            case.baseline.name(),
            spread(&mut bare),
            spread(&mut ratios)
        );
        all_met &= case.target.judge(
            &case.load.name(),
            quantile(&mut ours, 0.5) / quantile(&mut bare, 0.5),
            &detail,
        );
    }
    Ok(all_met)
}

fn spread(samples: &mut [f64]) -> String {
    let [low, median, high] = [0.0, 0.5, 1.0].map(|share| quantile(samples, share));
    let digits = if median < 1000.0 { 2 } else { 0 };
    format!("{median:.digits$} ({low:.digits$} to {high:.digits$})")
}

/// The bare sink starts its clock at its first large batch, and gives no figure if it never sees one.
fn baseline(args: &Args, name: &str) -> Result<f64> {
    for _ in 0..10 {
        let output = Command::new(&args.baseline).arg(name).stderr(Stdio::inherit()).output();
        let output =
            output.with_context(|| format!("could not run {}", args.baseline.display()))?;
        ensure!(output.status.success(), "the baseline {name} failed");
        let figure = String::from_utf8_lossy(&output.stdout)
            .split_whitespace()
            .last()
            .and_then(|word| word.parse::<f64>().ok());
        if let Some(figure) = figure.filter(|figure| figure.is_normal()) {
            return Ok(figure);
        }
    }
    bail!("the baseline {name} keeps giving no figure")
}

/// Like the baseline: a fresh pair of namespaces, one core a side, and a second and a half.
fn perf(args: &Args, arguments: &str, key: &str, mtu: Option<u32>) -> Result<f64> {
    let mut config = Config::default();
    let link = arguments.split(' ').skip_while(|&word| word != "--link").nth(1).unwrap_or("xdp");
    config.set("link", link)?;
    let pair = pair_for(config.link);
    if let Some(mtu) = mtu {
        for host in [&pair.a, &pair.b] {
            host.namespace.ip(["link", "set", "eth0", "mtu", &mtu.to_string()])?;
        }
    }
    let on_core = |host: &Host, core: &str| {
        let mut command = host.namespace.command("taskset");
        command
            .args(["-c", core, "timeout", "20"])
            .arg(&args.anyrdma)
            .args(["perf", "--json"])
            .env("ANYRDMA_LINK", link)
            .env("ANYRDMA_SHM_PATH", memory());
        command
    };
    let mut server =
        on_core(&pair.b, "1").arg("serve").stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    // The baseline waits as long, and the kernel tidies up after the last run in that time.
    std::thread::sleep(std::time::Duration::from_millis(600));
    let client = on_core(&pair.a, "0")
        .args(arguments.split(' '))
        .args(["--seconds", "1.5", &pair.b.ipv4.to_string()])
        .stderr(Stdio::inherit())
        .output();
    ensure!(server.wait()?.success(), "perf serve failed");
    let report: serde_json::Value = serde_json::from_slice(&client?.stdout)?;
    report[key].as_f64().context("perf gave no figure")
}
