//! A simulated host that speaks RoCE, with a queue pair for each flow.

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::{Access, Fault, Key, Segment};
use anyrdma_protocol::roce::{
    Capacity, Completion, CqId, Data, Device, Flags, Incoming, Outlet, Peer, QpSpec,
    ReceiveSettings, Receives, Remote, RouteId, SendRequest, SendSettings, Status, Transition,
    Transmit, Verb,
};
use anyrdma_protocol::wire::roce::{Header, Packet, Psn, Qpn, Service};

use super::nic::{Fallible, Frame, Nic, SILENCE, ip};
use super::progress::{DOMAIN, EVERYTHING, Progress, address_of};
use crate::fabric;
use crate::scenario::Setup;

pub(super) struct Roce {
    host: u32,
    pub(super) device: Device,
    cq: CqId,
    key: Key,
}

/// A route's number is its host's.
struct Link<'a>(u32, &'a mut Vec<Frame<Header>>);

impl Outlet for Link<'_> {
    fn has_room(&mut self, _: RouteId) -> bool {
        true
    }

    fn send(
        &mut self,
        &Transmit { route, path, traffic_class, header, payload, .. }: &Transmit<'_>,
    ) -> Result<(), Fault> {
        let is_control = fabric::is_roce_control(&header);
        let frame =
            Frame::new((self.0, route.0), (header, header.wire_len()), payload, is_control)?;
        self.1.push(Frame { source_port: path.0.into(), traffic_class, ..frame });
        Ok(())
    }
}

impl Nic for Roce {
    type Header = Header;
    /// Our queue pair, and the key of the peer's memory.
    type Connection = (Qpn, Key);

    fn new(setup: &Setup, host: u32, _: u64, requests: u32) -> Fallible<Self> {
        let mut device = Device::new(1, setup.link().max_window);
        device.tune(setup.tuning());
        Ok(Self {
            host,
            cq: device.create_cq(requests)?,
            key: device.register(EVERYTHING, || 0x1234_5600)?,
            device,
        })
    }

    fn connect(
        setup: &Setup,
        mut ends: [&mut Self; 2],
        nth: usize,
        depth: u32,
    ) -> Fallible<Self::Connection> {
        let (endpoint, mut peers) = (&setup.endpoint, Vec::new());
        for Self { host, device, cq, .. } in &mut ends {
            let qpn = device.create_qp(QpSpec {
                service: Service::Rc,
                domain: DOMAIN,
                send_cq: *cq,
                receive_cq: *cq,
                sends: Capacity { depth, segments: 1 },
                max_inline: 0,
                receives: Receives::Own(Capacity { depth: 1, segments: 1 }),
                congestion: endpoint.cc[nth].clone(),
                paths: endpoint.paths.clone(),
            })?;
            peers.push(Peer { route: RouteId(*host), ip: ip(*host), qpn });
        }
        let mut send = SendSettings::new(Psn::default());
        send.timeout = Some(setup.timeout());
        for (end, (ours, theirs)) in
            ends.iter_mut().zip([(peers[0], peers[1]), (peers[1], peers[0])])
        {
            let mut receive = ReceiveSettings::new(Some(theirs), endpoint.mtu, Psn::default());
            receive.spread = setup.spread();
            let init = Transition::Init { access: Access::REMOTE, q_key: 0 };
            for transition in
                [init, Transition::ReadyToReceive(receive), Transition::ReadyToSend(send)]
            {
                end.device.modify_qp(ours.qpn, transition)?;
            }
        }
        Ok((peers[0].qpn, ends[1].key))
    }

    fn post(
        &mut self,
        (qpn, key): Self::Connection,
        flow: usize,
        len: u32,
        is_read: bool,
    ) -> Fallible<()> {
        let address = address_of(flow);
        let (local, remote) = (Segment { address, len, key: self.key }, Remote { address, key });
        let verb =
            if is_read { Verb::Read(remote) } else { Verb::Write { to: remote, immediate: None } };
        self.device.post_send(
            qpn,
            &SendRequest {
                id: flow as u64,
                verb,
                data: Data::Segments(&[local]),
                flags: Flags::SIGNALLED,
            },
        )?;
        Ok(())
    }

    fn poll_completion(&mut self) -> Option<(usize, Option<String>)> {
        let mut out = [Completion::default()];
        self.device.poll_cq(self.cq, &mut out).ok().filter(|&count| count > 0)?;
        let [Completion { id, qpn, status, .. }] = out;
        let failure = match status {
            Status::Success => None,
            Status::RetryExceeded => Some(SILENCE.to_owned()),
            _ => Some(
                self.device
                    .query_qp(qpn)
                    .ok()
                    .and_then(|qp| qp.failure)
                    .map_or(format!("{status:?}"), |failure| failure.to_string()),
            ),
        };
        Some((id as usize, failure))
    }

    fn handle_packet(&mut self, now: Instant, frame: &Frame<Header>, memory: &mut Progress) {
        let (header, source) = (frame.cargo.header, ip(frame.source));
        if frame.is_trimmed() {
            return self.device.handle_trimmed(now, source, &header.bth);
        }
        let packet = Packet { header, payload: frame.contents() };
        self.device.handle_packet(
            now,
            &Incoming::unframed(packet, source, frame.traffic_class),
            memory,
        );
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.device.poll_timeout()
    }

    fn poll(&mut self, now: Instant, has_room: bool, out: &mut Vec<Frame<Header>>) {
        let link = &mut Link(self.host, out);
        self.device.handle_timeout(now);
        self.device.poll_transmit(now, has_room.into(), link);
        self.device.poll_replies(now, link);
    }

    fn window(&mut self, _: Instant, (qpn, _): Self::Connection) -> Option<u32> {
        self.device.query_qp(qpn).ok()?.window
    }

    fn retransmits(&self) -> u64 {
        self.device.counters().retransmits
    }
}
