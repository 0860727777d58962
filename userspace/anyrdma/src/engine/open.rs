//! Putting an engine together.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::path::Path;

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
use crate::link::shm::{self, Member, ShmLink};
use crate::link::udp::{Setup, UdpLink};
use crate::link::{self, AnyLink, Intake, Link, Links, Pacer, Seat};
use crate::share::name::Mailbox;
use crate::share::{Port, Slot};
use crate::{Config, Error, LinkKind, Result, raw};

/// What an endpoint has opened to reach its peers.
struct Reach {
    slot: u8,
    mailbox: Option<Mailbox>,
    links: Vec<AnyLink>,
    switchboard: Result<Switchboard, String>,
}

impl Engine {
    /// Also returns what its background thread sleeps on.
    pub(super) fn open(rails: &[Interface], config: &Config, mtu: Mtu) -> Result<(Self, Poll)> {
        let interface = &rails[0];
        let Reach { slot, mailbox, links, switchboard } = match config.named_memory() {
            Some(path) => Reach::in_memory(&path, interface, config, mtu)?,
            None => Reach::on_network(rails, config, mtu)?,
        };
        // Last, so that an endpoint that fails to open leaves an earlier capture alone.
        let capture = config.capture.as_deref().map(Capture::create).transpose()?;
        let Interface { name, receive_queues, addresses, .. } = interface;
        tracing::info!(
            "{name}: {}, {receive_queues} receive queue(s), path MTU {mtu}",
            links[0].kind()
        );
        if !matches!(links[0].kind(), LinkKind::Xdp(_)) && (config.threads > 1 || config.busy_poll)
        {
            tracing::warn!(
                "threads and busy_poll have no effect on {}; they need xdp",
                links[0].kind()
            );
        }
        let intake = Intake {
            slot,
            addresses: addresses.clone(),
            interface_mtu: interface.mtu,
            allow: config.allow.clone(),
            links: link::describe(&links),
            strays: VecDeque::new(),
            soundings: Vec::new(),
        };
        let (mut links, tuning) = (
            Links::new(links, intake, capture.unwrap_or_default()),
            config.tuning(rails.iter().map(|rail| rail.speed).sum()),
        );
        links.pacer =
            config.pace.then(|| Pacer::new(&tuning.link(mtu.bytes(), 1, Spread::default())));

        let watch = Poll::new().and_then(|poll| {
            let watch = Watch::new(poll.registry().try_clone()?, links.descriptors())?;
            if let Ok(switchboard) = &switchboard {
                let mut sources =
                    switchboard.descriptors().chain(mailbox.as_ref().map(Mailbox::descriptor));
                sources.try_for_each(|source| watch.always(source))?;
            }
            links.shm().map(|shm| watch.rung_by(shm.bell())).transpose()?;
            Ok((watch, poll))
        });
        let (watch, poll) = watch.map_err(Error::system("watch the links"))?;
        let mut device = Device::new(slot, links.max_window());
        device.tune(tuning);
        let mut engine = Self::new(device, links, mailbox, switchboard, watch);
        engine.hand_over_leftovers();
        Ok((engine, poll))
    }
}

impl Reach {
    fn in_memory(path: &Path, interface: &Interface, config: &Config, mtu: Mtu) -> Result<Self> {
        let member = Member::of_file(path, &interface.addresses)?;
        let slot = member.slot();
        let link = ShmLink::open(member, config, mtu).map_err(Error::system("open a socket"))?;
        let switchboard = Switchboard::new(None, Connections::new(manager(slot, mtu)?, None));
        Ok(Self { slot, mailbox: None, links: vec![link.into()], switchboard: Ok(switchboard) })
    }

    fn on_network(rails: &[Interface], config: &Config, mtu: Mtu) -> Result<Self> {
        let (slot, mut links) = (Slot::claim()?, Vec::<AnyLink>::new());
        let share = Port::join(&slot);
        let seat = Seat { slot: slot.number, has_socket: share.is_ok() };
        if let Some(xdp) = link::open_xdp(rails, config, mtu, seat)? {
            links.push(xdp.into());
        }
        let is_secondary = !links.is_empty();
        let setup = Setup {
            rails,
            mtu,
            buffer: config.socket_buffer,
            chunk: config.chunk,
            source_ports: config.source_ports,
            is_secondary,
        };
        let switchboard = match share {
            Ok((port, sockets)) => {
                let (udp, common, courier) = UdpLink::open(sockets, &setup)
                    .map_err(Error::system("open the UDP sockets"))?;
                links.push(udp.into());
                if let Some(shm) = join_neighbours(&port, slot.number, config, mtu) {
                    links.push(shm.into());
                }
                let connections = Connections::new(manager(slot.number, mtu)?, Some(courier));
                Ok(Switchboard::new(Some((port, common)), connections))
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
        Ok(Self { slot: slot.number, mailbox: Some(slot.mailbox), links, switchboard })
    }
}

/// The `shm` link to the other endpoints of the network namespace, who else are reached by `udp`.
fn join_neighbours(port: &Port, slot: u8, config: &Config, mtu: Mtu) -> Option<ShmLink> {
    shm::stay_out(port.memory.as_fd(), slot);
    if !config.is_link_open() {
        return None;
    }
    let link = Member::of_namespace(port.memory.as_fd(), slot).and_then(|member| {
        ShmLink::open(member, config, mtu).map_err(|error| format!("needs a socket: {error}"))
    });
    let explain =
        |problem| tracing::info!("using udp within this host, because its shared memory {problem}");
    link.map_err(explain).ok()
}

fn manager(slot: u8, mtu: Mtu) -> Result<Manager> {
    let [high, low] = raw::random()?.map(u64::from);
    Ok(Manager::new(slot, mtu, high << 32 | low))
}
