//! `anyrdma top`: a live view of every endpoint on the host.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::Result;
use anyrdma::telemetry::{self, Connection, Path, Status, Survey};

use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The time between two views, which the rates are taken over
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = interval)]
    interval: Duration,
    /// Print one view and exit. With --json that has totals, and comes at once
    #[arg(long)]
    once: bool,
    /// Show each connection's paths
    #[arg(long)]
    paths: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let time = anyrdma_protocol::text::duration(text).filter(|time| time.as_millis() >= 100);
    time.ok_or("give a time from 100ms to 60s, with its unit")
}

/// Each column of rates, and the counters of either protocol that it adds up.
const RATES: [(&str, &[&str]); 6] = [
    ("TX bit/s", &["tx_bytes", "ub_tx_bytes"]),
    ("RX bit/s", &["rx_bytes", "ub_rx_bytes"]),
    ("RESENT/s", &["retransmits", "ub_retransmits"]),
    ("CE/s", &["np_ecn_marked_roce_packets", "ub_ecn_marked"]),
    ("CNP/s", &["np_cnp_sent", "rp_cnp_handled", "ub_cnp_sent", "ub_cnp_handled"]),
    ("RNR/s", &["rnr_nak_retry_err", "out_of_buffer", "ub_not_ready"]),
];

pub(crate) fn run(args: &Args, json: bool) -> Result<()> {
    let mut before = telemetry::survey_host()?;
    loop {
        if json {
            output::json(&before)?;
            if args.once {
                return Ok(());
            }
        }
        std::thread::sleep(args.interval);
        let now = telemetry::survey_host()?;
        if !json {
            show(&view(&before, &now, args.paths), !args.once)?;
            if args.once {
                return Ok(());
            }
        }
        before = now;
    }
}

fn show(lines: &[String], is_live: bool) -> Result<()> {
    let screen = Some(io::stdout()).filter(|out| is_live && out.is_terminal());
    let size =
        screen.and_then(|out| rustix::termios::tcgetwinsize(out).ok()).filter(|it| it.ws_row > 2);
    let (rows, columns) =
        size.map_or((usize::MAX, usize::MAX), |it| (it.ws_row.into(), it.ws_col.into()));
    // Names come from other processes, and must not steer the terminal.
    let plain = |line: &String| {
        String::from_iter(line.chars().map(|c| if c.is_control() { '?' } else { c }).take(columns))
    };
    let mut shown = Vec::from_iter(lines.iter().take(rows - 2).map(plain));
    let hidden = lines.len() - shown.len();
    shown.push(if hidden > 0 {
        format!("{hidden} more lines; --once prints all")
    } else {
        String::new()
    });
    let clear = if size.is_some() { "\x1B[H\x1B[2J" } else { "" };
    output::line(format_args!("{clear}{}", shown.join("\n")))
}

fn view(before: &Survey, now: &Survey, shows_paths: bool) -> Vec<String> {
    let silent = match now.silent {
        0 => String::new(),
        count => format!(", and {count} more that are stopped or need root to be asked"),
    };
    let titles = RATES.map(|(title, _)| title.to_owned());
    let mut lines = vec![
        format!("{} endpoint(s){silent}", now.endpoints.len()),
        row("", titles, "RTT us".to_owned(), "WINDOW".to_owned()),
    ];
    let new = Status::default();
    for status in &now.endpoints {
        let before = before.endpoints.iter().find(|it| it.id == status.id).unwrap_or(&new);
        endpoint(before, status, shows_paths, &mut lines);
    }
    lines
}

fn endpoint(before: &Status, now: &Status, shows_paths: bool, lines: &mut Vec<String>) {
    let Status { pid, program, interface, link, connection_count, .. } = now;
    let (seconds, address) = (now.seconds - before.seconds, shown(now.address));
    lines.push(format!(
        "{program} ({pid}), {link} on {interface} {address}, {connection_count} connection(s)"
    ));
    let all = rates(&before.counters, &now.counters, seconds);
    lines.push(row("  all", all.map(short), String::new(), String::new()));
    let drops = now.counters.iter().filter(|(name, count)| name.contains("dropped") && **count > 0);
    for (name, &count) in drops {
        let rate =
            count.saturating_sub(before.counters.get(name).copied().unwrap_or(0)) as f64 / seconds;
        lines.push(format!("  {name}: {count}, now {}/s", short(rate)));
    }
    let new = Connection::default();
    let mut connections = Vec::from_iter(now.connections.iter().map(|now| {
        let is_same = |it: &&Connection| (it.number, &it.protocol) == (now.number, &now.protocol);
        let before = before.connections.iter().find(is_same).unwrap_or(&new);
        (rates(&before.counters, &now.counters, seconds), before, now)
    }));
    connections.sort_by(|one, other| (other.0[0] + other.0[1]).total_cmp(&(one.0[0] + one.0[1])));
    for (rates, before, now) in connections {
        let name = format!(
            "  {} {} {} {}",
            now.protocol,
            now.number,
            shown(now.link.as_ref()),
            shown(now.peer)
        );
        lines.push(row(&name, rates.map(short), shown(now.rtt_us.map(short)), shown(now.window)));
        lines
            .extend(now.paths.iter().filter(|_| shows_paths).map(|now| path(before, now, seconds)));
    }
}

fn path(before: &Connection, now: &Path, seconds: f64) -> String {
    let before = before.paths.iter().find(|it| it.source_port == now.source_port);
    let rate = |of: fn(&Path) -> u64| of(now).saturating_sub(before.map_or(0, of)) as f64 / seconds;
    let mut cells = <[String; 6]>::default();
    cells[0] = short(8.0 * rate(|it| it.bytes));
    (cells[2], cells[3]) = (short(rate(|it| it.lost)), short(rate(|it| it.marked)));
    row(
        &format!("    port {}", now.source_port),
        cells,
        shown(now.rtt_us.map(short)),
        String::new(),
    )
}

fn rates(before: &BTreeMap<String, u64>, now: &BTreeMap<String, u64>, seconds: f64) -> [f64; 6] {
    RATES.map(|(title, names)| {
        let sum = |counters: &BTreeMap<String, u64>| {
            names
                .iter()
                .filter_map(|&name| counters.get(name))
                .map(|&count| count as f64)
                .sum::<f64>()
        };
        (sum(now) - sum(before)).max(0.0) * if title.ends_with("bit/s") { 8.0 } else { 1.0 }
            / seconds
    })
}

fn row(name: &str, rates: [String; 6], rtt: String, window: String) -> String {
    let [tx, rx, resent, marks, cnps, rnr] = rates;
    let line = format!(
        "{name:<34}{tx:>9}{rx:>9}{rtt:>7}{window:>7}{resent:>9}{marks:>6}{cnps:>6}{rnr:>6}"
    );
    line.trim_end().to_owned()
}

fn shown(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

/// In five characters at most.
fn short(value: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match units.into_iter().find(|(scale, _)| value >= 0.9995 * scale) {
        Some((scale, unit)) if value < 99.95 * scale => format!("{:.1}{unit}", value / scale),
        Some((scale, unit)) => format!("{:.0}{unit}", value / scale),
        None => format!("{:.0}", value.abs()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_column_adds_up_counters_that_exist() {
        let known = Vec::from_iter(anyrdma::Counters::default().iter().map(|(name, _)| name));
        for name in RATES.iter().flat_map(|(_, names)| *names) {
            assert!(known.contains(name), "{name}");
        }
    }

    #[test]
    fn a_figure_never_outgrows_its_column() {
        assert_eq!(
            [0.4, 999.4, 999.6, 99_960.0, 3.25e9].map(short),
            ["0", "999", "1.0k", "100k", "3.2G"]
        );
    }
}
