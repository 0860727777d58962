//! anyrdma itself in the guest: on Debian's kernels, over virtio-net with its usual offloads.

use std::process::Command;

use anyrdma_netns_tests::*;
use serde_json::Value;

use crate::guest::{GUEST_IPV4, GUEST_IPV6, network_with_mtu};

const FIRST_PORT: u16 = 18100;
const JUMBO: u32 = 9000;

/// The guest's MTU, its arguments to `perf`, and the XDP mode that it must get, if any.
type Transfer<'a> = (u32, &'a str, Option<&'a str>);

const EVERYWHERE: [Transfer; 5] = [
    (1500, "write 198.18.0.1", Some("native")),
    (1500, "read 2001:2::1 --allow 2001:2::/64", Some("native")),
    // With its logging, the program is another one to the verifier.
    (1500, "send 198.18.0.1 --protocol ub -vv", Some("native")),
    (1500, "read 198.18.0.1 --xdp-mode generic", Some("generic")),
    (1500, "send 198.18.0.1 --link udp", None),
];

fn transfer_on(series: Option<&str>) {
    let (switch, host) = network_with_mtu(JUMBO);
    let transfers = [&EVERYWHERE[..], &[(JUMBO, "read 198.18.0.1", None)]].concat();
    let ports = (FIRST_PORT..).take(transfers.len());
    let serve = |(port, &(.., mode)): (u16, &Transfer)| {
        // In generic mode, the program leaves what a UDP socket sent to our own socket.
        let link = if mode == Some("generic") { "xdp" } else { "udp" };
        serve(&host, &format!("--link {link} --port {port}"))
    };
    let servers: Vec<_> = ports.clone().zip(&transfers).map(serve).collect();
    let commands = ports.zip(&transfers).map(|(port, (mtu, arguments, _))| {
        format!(
            "ip link set eth0 mtu {mtu} && anyrdma perf {arguments} --port {port} --lat --size 20K --seconds 0.05 --verify --json"
        )
    });
    let script = format!("uname -r && {}", commands.collect::<Vec<_>>().join(" && "));

    // Most of the file is debugging information, which the emulated CPU would have to unpack.
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("anyrdma");
    Process::run(Command::new("strip").arg(built("anyrdma")).arg("-o").arg(&program)).success();
    let mut boot =
        switch.namespace.command(concat!(env!("CARGO_MANIFEST_DIR"), "/guest/rxe-guest"));
    boot.args(["run", "--tap", "tap0", "--rxe", "no", "--timeout", "600", "--copy"]).arg(program);
    boot.args(["--addr", &format!("{GUEST_IPV4}/24"), "--addr", &format!("{GUEST_IPV6}/64")]);
    boot.args(series.iter().flat_map(|series| ["--kernel", series]));
    boot.args(["--", "sh", "-c", &script]);
    let printed = Process::spawn(&mut boot).finish_within(6 * PATIENCE).success();

    assert!(series.is_none_or(|series| printed.starts_with(&format!("{series}."))), "{printed}");
    let mut numbers = printed.split('.').map(|number| number.parse().unwrap());
    let kernel: (u32, u32) = (numbers.next().unwrap(), numbers.next().unwrap());
    // Before AF_XDP had packets of several buffers, `auto` must fall back to udp.
    let jumbo_mode = (kernel >= (6, 6)).then_some("native");
    let reports: Vec<Value> =
        printed.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    assert_eq!(reports.len(), transfers.len(), "{printed}");
    for (((mtu, _, mode), report), server) in transfers.into_iter().zip(reports).zip(servers) {
        let (mode, path_mtu) = if mtu == JUMBO { (jumbo_mode, 4096) } else { (mode, 1024) };
        let count = |key: &str| report["counters"][key].as_u64().unwrap();
        assert!(report["xdp_mode"].as_str() == mode && report["mtu"] == path_mtu, "{report}");
        assert_eq!(count("xdp_redirected") > 0, mode.is_some(), "{report}");
        assert_eq!(count("dropped_bad_icrc") + count("dropped_malformed"), 0, "{report}");
        assert!(report["verified_bytes"].as_u64() >= Some(20 << 10), "{report}");
        assert_eq!(server.finish().json()["messages"], report["messages"]);
    }
}

/// The image of the other tests, which has Linux 6.12 on Debian 12.
#[test]
fn xdp_works_over_virtio_net() {
    transfer_on(None);
}

#[test]
#[ignore = "for make test-long"]
fn it_does_on_linux_6_1() {
    transfer_on(Some("6.1"));
}
