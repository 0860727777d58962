//! What every link needs of the host.

use std::io::ErrorKind;

use anyrdma_protocol::wire::roce::{self, Mtu};
use anyrdma_protocol::wire::ub;

use super::{Finding, Verdict};
use crate::Config;
use crate::host::{Interface, Netlink, ethtool};
use crate::link::udp::{BUFFER, Socket};
use crate::share::Slot;
use crate::share::name::Name;

pub(super) fn kernel(config: &Config) -> Finding {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse::<u32>);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < (5, 9) => super::xdp::weight(config)
            .on(
                "kernel",
                format!("Linux {release} is too old for xdp, which needs 5.9"),
                "sudo apt install linux-image-ARCHITECTURE && sudo reboot",
            ),
        _ => Finding::ok("kernel", format!("Linux {release}")),
    }
}

pub(super) fn interface(rail: &Interface, netlink: &Netlink, path_mtu: Mtu) -> Finding {
    let Interface { name, mtu, addresses, .. } = rail;
    let driver = ethtool::driver(netlink, name).unwrap_or("unknown".to_owned());
    let detail =
        format!("{name} ({}), driver {driver}, MTU {mtu}, path MTU {path_mtu}", addresses[0]);
    if rail.has_carrier {
        return Finding::ok("interface", detail);
    }
    Verdict::Problem.on(
        "interface",
        format!("{detail}, has no carrier"),
        "ip link set ITS_OTHER_END up",
    )
}

pub(super) fn ports(config: &Config) -> impl Iterator<Item = Finding> {
    let is_shared =
        Slot::ALL.into_iter().any(|slot| Name::Slot(slot).is_claimed().is_ok_and(|is| is));
    // `xdp` can do without, short of connection management and peers on this host.
    let for_roce = if config.demands_xdp() { Verdict::Warning } else { Verdict::Problem };
    let ports = [(roce::PORT, "RoCEv2", for_roce), (ub::PORT, "Unified Bus", Verdict::Warning)];
    ports.into_iter().map(move |(port, protocol, weight)| {
        let name = format!("UDP port {port} ({protocol})");
        match Socket::open().and_then(|socket| socket.bind(port)) {
            Ok(_) => Finding::ok("port", format!("{name} is free")),
            Err(error) if error.kind() == ErrorKind::AddrInUse && is_shared => {
                Finding::ok("port", format!("{name} is open, and anyrdma is running here"))
            }
            Err(error) => weight.on(
                "port",
                format!("{name} cannot be had: {error}; another program has it, or Soft-RoCE"),
                format!(
                    "sudo ss -uap sport = {port}  # then stop that, or: sudo rdma link delete NAME"
                ),
            ),
        }
    })
}

pub(super) fn socket_buffer(config: &Config) -> Finding {
    let wanted = config.socket_buffer.map_or(2 * BUFFER, |bytes| bytes as usize);
    let granted =
        Socket::open().and_then(|it| it.size_receive_buffer(config.socket_buffer)).unwrap_or(0);
    let detail = format!("udp gets {} KiB of receive buffer", granted >> 10);
    // Beyond 4 MiB the window grows no further.
    if granted + 1 >= wanted.min(BUFFER) || config.demands_xdp() {
        return Finding::ok("socket_buffer", detail);
    }
    let fix = format!("sudo sysctl -w net.core.rmem_max={}", wanted / 2);
    Verdict::Warning.on("socket_buffer", format!("{detail}, which limits its window"), fix)
}
