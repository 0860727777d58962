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
    rails: &[Interface],
    config: &Config,
    mtu: Mtu,
    seat: Seat,
) -> Result<Option<XdpLink>> {
    if matches!(config.link, LinkChoice::Udp | LinkChoice::Shm) {
        return Ok(None);
    }
    let (is_demanded, mut claims) = (config.demands_xdp(), Vec::new());
    let decline = |name: &str, reason: &dyn std::fmt::Display| {
        tracing::info!("{name}: using udp, because {reason}");
        Ok(None)
    };
    for interface @ Interface { name, .. } in rails {
        match reason_against(interface) {
            Some(reason) if !is_demanded => return decline(name, &reason),
            Some(_) if !interface.is_ethernet => {
                return Err(Error::interface(
                    name,
                    "is not an Ethernet interface, which XDP needs; choose another with --iface, or use --link udp",
                ));
            }
            _ => {}
        }
        let reason = "another anyrdma process has its AF_XDP queues";
        match claim_queues(interface.index).map_err(Error::system("claim the AF_XDP queues"))? {
            Some(claim) => claims.push(claim),
            None if interface.owns_addresses => {
                let problem = format!(
                    "cannot carry an address of our own, because {reason}; stop that, or leave address at auto"
                );
                return Err(Error::interface(name, problem));
            }
            None if is_demanded => {
                tracing::warn!("{name}: using udp, because {reason}");
                return Ok(None);
            }
            None => return decline(name, &reason),
        }
    }
    let modes = match config.xdp_mode {
        Some(only) => &[only][..],
        None if is_demanded => &XdpMode::ALL,
        // Sockets are faster than generic mode.
        None => &[XdpMode::ZeroCopy, XdpMode::Native],
    };
    match XdpLink::open(rails, config, modes, (mtu, seat), claims) {
        Err(error) if !is_demanded => decline(&rails[0].name, &error),
        opened => opened.map(Some),
    }
}

/// Why `auto` does not try.
pub(crate) fn reason_against(interface: &Interface) -> Option<&'static str> {
    if !interface.is_ethernet {
        Some("XDP needs Ethernet")
    } else if interface.has_xdp_program {
        Some("it already has an XDP program")
    } else {
        interface.is_veth.then_some("XDP would slow all other traffic through a veth")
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
