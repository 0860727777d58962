//! Prometheus and `anyrdma top`, against promtool and a capture.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::process::Command;

use anyrdma::Request;
use anyrdma_lab::Host;
use anyrdma_netns_tests::*;
use rustix::process::Signal;

use crate::{open_as, transfer, under_traffic};

/// `None` if nothing listens there, and else all that came until the server hung up.
fn request(host: &Host, address: &str, request: &[u8]) -> Option<String> {
    let ask = || {
        let (mut stream, mut answer) = (TcpStream::connect(address).ok()?, String::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let outcome = stream.write_all(request).and_then(|()| stream.read_to_string(&mut answer));
        let has_timed_out = outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        assert!(!has_timed_out, "the server does not hang up, after {answer:?}");
        Some(answer)
    };
    host.namespace.run(ask).unwrap()
}

fn scrape(host: &Host) -> Option<String> {
    let answer = request(host, "127.0.0.1:9791", b"GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n")?;
    Some(answer.strip_prefix("HTTP/1.1 200 OK\r\n")?.split_once("\r\n\r\n")?.1.to_owned())
}

/// The samples of a metric whose labels have `label`.
fn samples<'a>(metrics: &'a str, name: &str, label: &str) -> impl Iterator<Item = (&'a str, f64)> {
    let lines = metrics
        .lines()
        .filter(move |line| line.starts_with(&format!("anyrdma_{name}{{")) && line.contains(label));
    lines.map(|line| {
        line.rsplit_once(' ').map(|(series, value)| (series, value.parse().unwrap())).unwrap()
    })
}

fn sum(metrics: &str, name: &str) -> f64 {
    samples(metrics, name, "").map(|sample| sample.1).sum()
}

fn check_with_promtool(metrics: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, metrics).unwrap();
    let promtool = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/promtool");
    let checked = Command::new(promtool)
        .args(["check", "metrics"])
        .stdin(File::open(&file).unwrap())
        .output();
    let checked = checked.expect("no promtool; run `make test`");
    assert!(checked.status.success() && checked.stderr.is_empty(), "{checked:?}");
}

#[test]
fn promtool_accepts_the_metrics_of_both_protocols() {
    let pair = pair();
    let [near, far] = [&pair.a, &pair.b].map(|host| open_as(host, "metrics=9791"));
    under_traffic(&near, &far, |_| {
        let metrics = scrape(&pair.a).unwrap();
        check_with_promtool(&metrics);
        for protocol in [r#"protocol="roce""#, r#"protocol="ub""#] {
            for name in [
                "connection_window_packets",
                "connection_rtt_seconds",
                "path_bytes_total",
                "path_rtt_seconds",
            ] {
                assert!(
                    samples(&metrics, name, protocol).any(|sample| sample.1 > 0.0),
                    "{name} with {protocol}"
                );
            }
        }
        for (name, _) in near.counters().iter() {
            assert_eq!(samples(&metrics, &format!("{name}_total"), "").count(), 1, "{name}");
        }
    });
    assert!(
        request(&pair.b, "198.18.0.1:9791", b"GET /metrics HTTP/1.0\r\n\r\n").is_none(),
        "only on loopback"
    );
    for (nonsense, status) in [
        (&b"GET / HTTP/1.0\r\n\r\n"[..], Some("HTTP/1.1 404 Not Found")),
        (b"\r\n", Some("HTTP/1.1 400 Bad Request")),
        // Silence, and what is no text, are hung up on without an answer.
        (b"", None),
        (&[0xFF; 40_000], None),
    ] {
        assert_eq!(request(&pair.a, "127.0.0.1:9791", nonsense).unwrap().lines().next(), status);
    }
    assert!(scrape(&pair.a).is_some());
}

#[test]
fn the_counters_agree_with_what_tshark_captures_at_the_switch() {
    let (pair, directory) = (pair(), tempfile::tempdir().unwrap());
    let (switch, file) = (Switch::between(&pair, 1500), directory.path().join("a.pcapng"));
    let mut capture = switch.namespace.command("tshark");
    let mut capture = Process::spawn(
        capture.args(["-i", "a", "-f", "udp", "-B", "64", "-l", "-P", "-n", "-w"]).arg(&file),
    );
    let mark = |capture: &mut Process, port: u16| {
        let socket =
            pair.a.namespace.run(|| std::net::UdpSocket::bind("0.0.0.0:0").unwrap()).unwrap();
        eventually("tshark has got so far", || {
            socket.send_to(b"", (pair.b.ipv4, port)).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(20));
            capture.output().contains(&format!(" {port} Len=0"))
        });
    };
    mark(&mut capture, 61_001);
    let [near, far] = [&pair.a, &pair.b].map(|host| open_as(host, "metrics=9791 cc=dcqcn"));
    let ends = connect(&near, &far, |_| {});
    transfer(&ends, 1024);
    switch.apply("ip saddr 198.18.0.1 numgen inc mod 50 0 ip ecn set ce");
    transfer(&ends, 1 << 20);
    switch.drop_where("ip saddr 198.18.0.1 meta length > 1000 numgen inc mod 97 0");
    transfer(&ends, 1 << 20);
    let dropped = switch.heal();
    ends.0.qp.post(Request::send(&ends.0.region(&[7; 1024]))).unwrap();
    eventually("the SEND is refused", || near.counters().transport.rnr_nak_retry_err > 0);
    let inbox = ends.1.region(&[0; 1024]);
    ends.1.qp.receive(0, &inbox).unwrap();
    ends.0.wait();
    // A late report may still be on its way.
    let mut both = [String::new(), String::new()];
    eventually("the capture has all that was counted", || {
        both = [&pair.a, &pair.b].map(|host| scrape(host).unwrap());
        mark(&mut capture, fastrand::u16(61_002..65_000));
        let is_still =
            sum(&scrape(&pair.a).unwrap(), "tx_packets_total") == sum(&both[0], "tx_packets_total");
        is_still
            && sum(&scrape(&pair.b).unwrap(), "tx_packets_total")
                == sum(&both[0], "rx_packets_total")
    });
    capture.signal(Signal::INT);
    capture.finish();

    let [ours, theirs] = &both;
    let count = |filter: &str| {
        tshark(&file, &format!("udp.dstport == 4791 && {filter}"), &["frame.number"]).len() as f64
    };
    assert_eq!(sum(ours, "tx_packets_total"), count("ip.src == 198.18.0.1"));
    assert_eq!(sum(ours, "rx_packets_total"), count("ip.src == 198.18.0.2"));
    assert_eq!(sum(theirs, "rx_packets_total"), count("ip.src == 198.18.0.1") - dropped as f64);
    assert_eq!(sum(theirs, "xdp_redirected_total"), sum(theirs, "rx_packets_total"));
    for (metrics, name, filter) in [
        (theirs, "np_cnp_sent", "infiniband.bth.opcode == 0x81"),
        (ours, "rp_cnp_handled", "infiniband.bth.opcode == 0x81"),
        (ours, "rnr_nak_retry_err", "infiniband.aeth.syndrome.opcode == 1"),
    ] {
        let seen = count(filter);
        assert!(seen > 0.0, "{name}");
        assert_eq!(
            [format!("{name}_total"), format!("connection_{name}_total")]
                .map(|it| sum(metrics, &it)),
            [seen; 2],
            "{name}"
        );
    }
    let data = tshark(
        &file,
        "ip.src == 198.18.0.1 && infiniband.bth.opcode < 12",
        &["udp.srcport", "infiniband.bth.psn"],
    );
    let distinct = std::collections::BTreeSet::from_iter(data.iter().map(|row| &row[1])).len();
    assert!(dropped > 0 && distinct == 2050);
    assert_eq!(sum(ours, "connection_retransmits_total"), (data.len() - distinct) as f64);
    assert_eq!(
        [sum(ours, "tx_bytes_total"), sum(ours, "path_bytes_total")],
        [1024.0 * data.len() as f64; 2]
    );
    assert!(samples(ours, "path_packets_total", "").count() > 16);
    for (series, packets) in samples(ours, "path_packets_total", "") {
        assert_eq!(
            packets,
            data.iter()
                .filter(|row| series.contains(&format!("source_port=\"{}\"", row[0])))
                .count() as f64
        );
    }
    assert!(
        sum(theirs, "connection_np_ecn_marked_roce_packets_total") >= 20.0
            && sum(ours, "path_marked_total") > 0.0
    );
}

#[test]
fn programs_under_run_share_one_port_and_show_in_top() {
    let (pair, launcher) = (pair(), Launcher::new(Setting::Udp));
    let odd = launcher.directory().join("a\"\\\x1B[2J");
    fs::copy("/usr/bin/ib_write_bw", &odd).unwrap();
    let mut server = launcher.serve(&pair.a, "--metrics 9791 -- ib_write_bw -D 100 -F -R");
    let mut client = launcher.run(&pair.a, "--metrics 9791 --");
    let client = Process::spawn(client.arg(&odd).args(["-D", "100", "-F", "-R", "198.18.0.1"]));
    let sends = |process: &Process| {
        let (metrics, pid) =
            (scrape(&pair.a).unwrap_or_default(), format!("pid=\"{}\"", process.id()));
        samples(&metrics, "connection_tx_packets_total", &pid).any(|sample| sample.1 > 100.0)
    };
    eventually("both are in the metrics", || sends(&server) && sends(&client));
    check_with_promtool(&scrape(&pair.a).unwrap());

    // From another namespace.
    let all = Process::run(&mut anyrdma(&pair.b, "top --once --json")).json();
    let endpoint =
        all["endpoints"].as_array().unwrap().iter().find(|it| it["pid"] == client.id()).unwrap();
    assert!(
        endpoint["link"] == "udp" && endpoint["connections"][0]["peer"] == "198.18.0.1",
        "{endpoint}"
    );
    let view = Process::run(&mut anyrdma(&pair.b, "top --once --paths --interval 500ms")).success();
    let own = view.split_once(&format!("a\"\\?[2J ({}), udp on eth0", client.id())).expect(&view).1;
    let rows = Vec::from_iter(own.lines().skip(1).filter(|row| !row.contains("dropped")).take(3));
    assert!(
        rows[1].starts_with("  roce ")
            && rows[2].starts_with("    port ")
            && !view.contains('\x1B'),
        "{view}"
    );
    assert!(rows[0].split_whitespace().nth(1).unwrap().ends_with(['k', 'M', 'G']), "{view}");

    let stranger = Launcher::new(Setting::User);
    let seen = Process::run(stranger.anyrdma(&pair.a).args(["top", "--once", "--json"])).json();
    assert!(!seen["endpoints"].as_array().unwrap().iter().any(|it| it["pid"] == client.id()));
    assert!(seen["silent"].as_u64() >= Some(2), "{seen}");

    let heir = serve(&pair.a, "--link udp --metrics 9791");
    drop(client);
    server.signal(Signal::KILL);
    eventually("another has the port", || {
        scrape(&pair.a).is_some_and(|it| samples(&it, "connections", "").count() == 1)
    });
    drop(heir);
    let _taken =
        pair.a.namespace.run(|| std::net::TcpListener::bind("127.0.0.1:9792").unwrap()).unwrap();
    Process::run(&mut anyrdma(&pair.a, "perf serve --metrics 9792"))
        .assert_failed(2, &["cannot serve metrics", "--metrics"]);
}

#[test]
fn an_endpoint_answers_an_asker_outside_its_pid_namespace() {
    let pair = pair();
    let _asker = open_as(&pair.a, "link=udp metrics=9791");
    let mut unshare = pair.a.namespace.command("unshare");
    unshare.args(["--pid", "--fork", "--kill-child"]).arg(built("anyrdma"));
    let mut contained = Process::spawn(unshare.args(["perf", "serve", "--link", "udp"]));
    contained.wait_for("waiting for a client");
    let metrics = scrape(&pair.a).unwrap_or_default();
    // Before anything can fail, since `unshare` ignores SIGTERM.
    contained.signal(Signal::KILL);
    assert_eq!(samples(&metrics, "connections", "").count(), 2, "{metrics}");
}
