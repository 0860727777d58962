//! Whether an endpoint gets the `xdp` link.

use std::io;
use std::time::{Duration, Instant};

use anyrdma_protocol::wire::roce::Mtu;

use super::XdpMode;
use super::xdp::{Seat, XdpLink};
use crate::host::Interface;
use crate::share::name::{Mailbox, Name};
use crate::{Config, Error, LinkChoice, Result};

/// A process that has just been killed keeps its claims for a moment.
const TIME_TO_DIE: Duration = Duration::from_millis(300);

/// Opens it if the settings demand it, or leave the choice to us and it would beat `udp`.
pub(crate) fn open_xdp(
    interface: &Interface,
    config: &Config,
    mtu: Mtu,
    seat: Seat,
) -> Result<Option<XdpLink>> {
    let name = &interface.name;
    let is_demanded = config.link == LinkChoice::Xdp || config.xdp_mode.is_some();
    let decline = |reason: &dyn std::fmt::Display| {
        tracing::info!("{name}: using udp, because {reason}");
        Ok(None)
    };
    match (config.link, is_demanded) {
        (LinkChoice::Udp | LinkChoice::Shm, _) => return Ok(None),
        (_, true) if !interface.is_ethernet => {
            return Err(Error::interface(
                name,
                "is not an Ethernet interface, which XDP needs; choose another with --iface, or use --link udp",
            ));
        }
        (_, false) if !interface.is_ethernet => return decline(&"XDP needs Ethernet"),
        (_, false) if interface.is_veth => {
            return decline(&"XDP would slow all other traffic through a veth");
        }
        (_, false) if interface.has_xdp_program => {
            return decline(&"it already has an XDP program");
        }
        _ => {}
    }
    let Some(claim) =
        claim_queues(interface.index).map_err(Error::system("claim the AF_XDP queues"))?
    else {
        let reason = "another anyrdma process has its AF_XDP queues";
        if !is_demanded {
            return decline(&reason);
        }
        tracing::warn!("{name}: using udp, because {reason}");
        return Ok(None);
    };
    let modes = match config.xdp_mode {
        Some(only) => &[only][..],
        None if is_demanded => &XdpMode::ALL,
        // Sockets are faster than generic mode.
        None => &[XdpMode::ZeroCopy, XdpMode::Native],
    };
    match XdpLink::open(interface, config, modes, (mtu, seat), claim) {
        Err(error) if !is_demanded => decline(&error),
        opened => opened.map(Some),
    }
}

fn claim_queues(interface: u32) -> io::Result<Option<Mailbox>> {
    let start = Instant::now();
    loop {
        match Name::Queues(interface).claim()? {
            None if start.elapsed() < TIME_TO_DIE => std::thread::sleep(Duration::from_millis(2)),
            claimed => return Ok(claimed),
        }
    }
}
