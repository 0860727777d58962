//! A simulated host that speaks Unified Bus, with a jetty for each flow.
//!
//! A device has one algorithm, so a host has a device for each, as if in processes of their own.

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::{Fault, Key, Regions, Segment};
use anyrdma_protocol::ub::{
    self, Completion, Data, Device, Export, Flags, Incoming, JettyId, JettySpec, JfcId, Order,
    Outlet, PeerId, Place, Request, Route, Settings, Status, Then, Transmit, Verb, WayBack,
};
use anyrdma_protocol::wire::ip::{Envelope, Tag};
use anyrdma_protocol::wire::ub::{Header, Packet};

use super::nic::{Fallible, Frame, Nic, SILENCE, host_at, ip};
use super::progress::{DOMAIN, EVERYTHING, Progress, address_of};
use crate::fabric;
use crate::scenario::Setup;

pub(super) struct UnifiedBus {
    host: u32,
    link: ub::Link,
    regions: Regions,
    key: Key,
    /// By slot, less one.
    devices: Vec<(Device, JfcId, Export)>,
    /// The device that sends first next time.
    turn: usize,
}

struct Link<'a>(u32, &'a mut Vec<Frame<Box<Header>>>);

impl Outlet for Link<'_> {
    fn has_room(&mut self, _: &Route) -> bool {
        true
    }

    fn send(
        &mut self,
        &Transmit { route, path, traffic_class, tag, header, payload, .. }: &Transmit<'_>,
    ) -> Result<(), Fault> {
        let (ends, len) = (
            (self.0, host_at(route.envelope.addresses().1)),
            header.wire_len() + tag.map_or(0, |_| Tag::LEN),
        );
        let frame =
            Frame::new(ends, (Box::new(header), len), payload, fabric::is_ub_control(&header))?;
        self.1.push(Frame {
            source_port: path.0.into(),
            traffic_class,
            cci: tag.map(|tag| tag.cci),
            ..frame
        });
        Ok(())
    }
}

impl Nic for UnifiedBus {
    type Header = Box<Header>;
    /// Our device and jetty, the peer, and its memory.
    type Connection = (usize, JettyId, PeerId, Export);

    fn new(setup: &Setup, host: u32, seed: u64, requests: u32) -> Fallible<Self> {
        let (endpoint, mut regions, mut devices) =
            (&setup.endpoint, Regions::default(), Vec::new());
        let key = regions.insert(EVERYTHING, || 0x1234_5600).ok_or("no room for a region")?;
        for (slot, cc) in (1..).zip(&endpoint.cc) {
            let mut settings = Settings::new(endpoint.mtu, cc.clone(), endpoint.paths.clone());
            (settings.tuning, settings.timeout) = (setup.tuning(), setup.timeout());
            let secret = u128::from(seed) << 64 | u128::from(host) << 8 | u128::from(slot);
            let mut device = Device::new(slot, secret.to_le_bytes(), settings)?;
            let (jfc, export) = (device.create_jfc(requests)?, device.export(DOMAIN, key)?);
            devices.push((device, jfc, export));
        }
        let link = ub::Link {
            id: 0,
            max_window: setup.link().max_window as u16,
            spread: setup.spread(),
            tag_type: Tag::USUAL_TYPE,
        };
        Ok(Self { host, link, regions, key, devices, turn: 0 })
    }

    fn connect(
        setup: &Setup,
        [ours, theirs]: [&mut Self; 2],
        nth: usize,
        depth: u32,
    ) -> Fallible<Self::Connection> {
        let ((device, jfc, _), (peer, _, export)) = (&mut ours.devices[nth], &theirs.devices[nth]);
        let envelope = Envelope::new(([0; 6], ip(ours.host)), ([0; 6], ip(theirs.host)))
            .ok_or("mixed IP versions")?;
        let peer =
            device.import(peer.eid(), Route { link: ours.link, envelope }, setup.endpoint.mtu)?;
        Ok((nth, device.create_jetty(JettySpec::new(DOMAIN, *jfc, depth))?.id, peer, *export))
    }

    fn post(
        &mut self,
        (nth, jetty, peer, export): Self::Connection,
        flow: usize,
        len: u32,
        is_read: bool,
    ) -> Fallible<()> {
        let (address, Export { token_id, token }) = (address_of(flow), export);
        let (local, place) = (
            Segment { address, len, key: self.key },
            Place { address, room: len.into(), token_id, token },
        );
        let verb = if is_read { Verb::Read(place) } else { Verb::Write(place, Then::Nothing) };
        let request = Request {
            id: flow as u64,
            peer,
            verb,
            data: Data::Segments(&[local]),
            order: Order::None,
            flags: Flags::SIGNALLED,
        };
        self.devices[nth].0.post(&mut self.regions, jetty, &request)?;
        Ok(())
    }

    fn poll_completion(&mut self) -> Option<(usize, Option<String>)> {
        let mut out = [Completion::default()];
        self.devices.iter_mut().find_map(|(device, jfc, _)| {
            device.poll_jfc(*jfc, &mut out).ok().filter(|&count| count > 0)
        })?;
        let [Completion { id, status, .. }] = out;
        Some((
            id as usize,
            match status {
                Status::Success => None,
                Status::AckTimeout => Some(SILENCE.to_owned()),
                status => Some(status.to_string()),
            },
        ))
    }

    fn handle_packet(&mut self, now: Instant, frame: &Frame<Box<Header>>, memory: &mut Progress) {
        let (header, source) = (*frame.cargo.header, ip(frame.source));
        let Some((device, ..)) = self.devices.get_mut(usize::from(header.slot()).wrapping_sub(1))
        else {
            return;
        };
        if frame.is_trimmed() {
            return header
                .rtph()
                .into_iter()
                .for_each(|rtph| device.handle_trimmed(now, source, rtph));
        }
        let (packet, way_back) = (
            Packet { header, payload: frame.contents() },
            WayBack { link: self.link, ..WayBack::default() },
        );
        let tag = frame.cci.map(|cci| Tag { ether_type: self.link.tag_type, cci });
        let incoming = Incoming::unframed(
            &packet,
            (source, ip(self.host)),
            (frame.traffic_class, tag),
            way_back,
        );
        device.handle_packet(now, &mut self.regions, &incoming, memory);
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.devices.iter().filter_map(|(device, ..)| device.poll_timeout()).min()
    }

    fn poll(&mut self, now: Instant, has_room: bool, out: &mut Vec<Frame<Box<Header>>>) {
        let (link, mut budget, count) =
            (&mut Link(self.host, out), has_room.into(), self.devices.len());
        for nth in (self.turn..self.turn + count).map(|nth| nth % count) {
            let device = &mut self.devices[nth].0;
            device.handle_timeout(now, &mut self.regions);
            if device.poll_transmit(now, &mut self.regions, budget, link) > 0 {
                (budget, self.turn) = (0, nth + 1);
            }
            device.poll_replies(now, &mut self.regions, link);
        }
    }

    fn window(&mut self, now: Instant, (nth, _, peer, _): Self::Connection) -> Option<u32> {
        Some(self.devices[nth].0.peer_status(now, peer).ok()?.window)
    }

    fn retransmits(&self) -> u64 {
        self.devices.iter().map(|(device, ..)| device.counters().ub_retransmits).sum()
    }
}
