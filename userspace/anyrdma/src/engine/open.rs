//! Putting an engine together.

use std::collections::VecDeque;

use anyrdma_protocol::delivery::Spread;
use anyrdma_protocol::roce::Device;
use anyrdma_protocol::roce::cm::Manager;
use anyrdma_protocol::wire::roce::Mtu;
use mio::Poll;

use super::Engine;
use super::connections::Connections;
use super::switchboard::Switchboard;
use super::watch::Watch;
use crate::capture::Capture;
use crate::host::Interface;
use crate::link::udp::{Setup, UdpLink};
use crate::link::{self, Intake, Link, Links, Pacer, Seat};
use crate::share::{Port, Slot, Sockets};
use crate::{Config, Error, Result, raw};

impl Engine {
    /// Also returns what its background thread sleeps on.
    pub(super) fn open(interface: &Interface, config: &Config, mtu: Mtu) -> Result<(Self, Poll)> {
        let (slot, mut links) = (Slot::claim()?, Vec::<Box<dyn Link>>::new());
        let share = Port::join(&slot);
        let seat = Seat { slot: slot.number, has_socket: share.is_ok() };
        if let Some(xdp) = link::open_xdp(interface, config, mtu, seat)? {
            links.push(Box::new(xdp));
        }
        let is_secondary = !links.is_empty();
        let setup = Setup {
            interface: interface.index,
            mtu,
            buffer: config.socket_buffer,
            chunk: config.chunk,
            source_ports: config.source_ports,
            is_secondary,
        };
        let switchboard = match share.and_then(|share| open_udp(share, &slot, &setup)) {
            Ok((udp, switchboard)) => {
                links.push(Box::new(udp));
                Ok(switchboard)
            }
            Err(Error::Port(problem)) if is_secondary => {
                tracing::warn!(
                    "no connection management, and no peers on this host: {}",
                    Error::Port(problem.clone())
                );
                Err(problem)
            }
            Err(error) => return Err(error),
        };
        // Last, so that an endpoint that fails to open leaves an earlier capture alone.
        let capture = config.capture.as_deref().map(Capture::create).transpose()?;
        let Interface { name, receive_queues, addresses, .. } = interface;
        tracing::info!(
            "{name}: {}, {receive_queues} receive queue(s), path MTU {mtu}",
            links[0].kind()
        );
        let intake = Intake {
            slot: slot.number,
            addresses: addresses.clone(),
            links: link::describe(&links),
            strays: VecDeque::new(),
        };
        let (mut links, tuning) = (
            Links::new(links, intake, capture.unwrap_or_default()),
            config.tuning(interface.speed),
        );
        links.pacer =
            config.pace.then(|| Pacer::new(&tuning.link(mtu.bytes(), 1, Spread::default())));

        let watch = Poll::new().and_then(|poll| {
            let watch = Watch::new(poll.registry().try_clone()?, links.descriptors())?;
            if let Ok(switchboard) = &switchboard {
                let mut sources =
                    switchboard.descriptors().into_iter().chain([slot.mailbox.descriptor()]);
                sources.try_for_each(|source| watch.always(source))?;
            }
            Ok((watch, poll))
        });
        let (watch, poll) = watch.map_err(Error::system("watch the links"))?;
        let mut device = Device::new(slot.number, links.max_window());
        device.tune(tuning);
        Ok((Self::new(device, links, slot, switchboard, watch), poll))
    }
}

fn open_udp(
    (port, sockets): (Port, Sockets),
    slot: &Slot,
    setup: &Setup,
) -> Result<(UdpLink, Switchboard)> {
    let (link, common, courier) =
        UdpLink::open(sockets, setup).map_err(Error::system("open the UDP sockets"))?;
    let [high, low] = raw::random()?.map(u64::from);
    let manager = Manager::new(slot.number, setup.mtu, high << 32 | low);
    Ok((link, Switchboard::new(port, common, Connections::new(manager, courier))))
}
