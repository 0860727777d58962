//! Queue pairs: creating, connecting and posting.

use std::net::{IpAddr, TcpStream};
use std::time::Duration;

use anyrdma_protocol::roce::cm::Offer;
use anyrdma_protocol::roce::{
    self, Capacity, Peer, QpSpec, QpStatus, ReceiveSettings, Receives, SendSettings, Transition,
};

use super::{Handle, swap_lines};
use crate::raw::{Route, random};
use crate::{
    Access, Completion, CompletionQueue, Data, Destination, Domain, Error, LinkKind, Mtu, Psn,
    QpAddress, QpFailure, Qpn, Request, Result, RnrDelay, Service, SharedReceiveQueue, State,
    limits,
};

/// How to create a [`QueuePair`]. Start from the default, and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QpOptions {
    /// RC by default.
    pub service: Service,
    /// Requests that may be unfinished at once: 128 by default.
    pub send_depth: u32,
    /// Receives that may be posted at once: 128 by default.
    pub receive_depth: u32,
    /// Slices per request or receive: 4 by default. Each costs 16 bytes per unit of depth.
    pub segments: u32,
    /// Plain bytes per request: 64 by default. Each costs a byte per unit of send depth.
    pub max_inline: u32,
    /// Where receives complete, if not with the sends.
    pub receive_completions: Option<CompletionQueue>,
    /// Where receives come from, if not from [`QueuePair::receive`].
    pub shared_receives: Option<SharedReceiveQueue>,
    /// The congestion algorithm, if not the endpoint's.
    pub cc: Option<String>,
    /// The path policy, if not the endpoint's.
    pub paths: Option<String>,
    /// How long RC waits for an ACK before it resends: 67 ms by default, and up to four times that
    /// on later tries. Shorter recovers sooner from a lost tail, but gives up on a slow peer sooner.
    pub timeout: Option<Duration>,
    /// Resends without progress before the peer is given up: 7 by default, which takes 1.8 s.
    pub retries: u8,
    /// Resends to a peer that has no receive posted. By default there is no limit.
    pub rnr_retries: Option<u8>,
    /// How long the peer waits when we have no receive posted: 640 us by default.
    pub rnr_delay: RnrDelay,
    /// READs and atomics outstanding in each direction: 16 by default.
    pub max_reads: u8,
    /// DSCP in the upper six bits: 0 by default.
    pub traffic_class: u8,
    /// What a datagram must carry for a UD queue pair to take it: 0x11111111 by default.
    pub q_key: u32,
}

impl Default for QpOptions {
    fn default() -> Self {
        let send = SendSettings::new(Psn::default());
        let receive = ReceiveSettings::new(None, Mtu::MIN, Psn::default());
        Self {
            service: Service::Rc,
            send_depth: 128,
            receive_depth: 128,
            segments: 4,
            max_inline: 64,
            receive_completions: None,
            shared_receives: None,
            cc: None,
            paths: None,
            timeout: send.timeout,
            retries: send.retries,
            rnr_retries: send.rnr_retries,
            rnr_delay: receive.rnr_delay,
            max_reads: send.max_reads,
            traffic_class: receive.traffic_class,
            q_key: 0x1111_1111,
        }
    }
}

/// A send queue and a receive queue.
///
/// RC and UC must be connected before they send; UD is ready at once. Dropping it abandons
/// unfinished work without completions, but first acknowledges all that it has received.
#[derive(Debug)]
pub struct QueuePair {
    pub(super) handle: Handle,
    address: QpAddress,
    /// With `_completions`, this keeps the queues alive.
    pub(super) options: QpOptions,
    _completions: CompletionQueue,
}

impl QueuePair {
    pub(super) fn new(
        domain: &Domain,
        completions: &CompletionQueue,
        options: QpOptions,
    ) -> Result<Self> {
        let (handle, config) = (&domain.handle, &domain.handle.config);
        if u32::from(options.max_reads) > limits::READS {
            return Err(roce::Error::Limit {
                what: "max_reads",
                asked: options.max_reads.into(),
                limit: limits::READS,
            }
            .into());
        }
        let capacity = |depth| Capacity { depth, segments: options.segments };
        let spec = QpSpec {
            service: options.service,
            domain: domain.id,
            send_cq: completions.id_on(handle)?,
            receive_cq: options
                .receive_completions
                .as_ref()
                .unwrap_or(completions)
                .id_on(handle)?,
            sends: capacity(options.send_depth),
            max_inline: options.max_inline,
            receives: match &options.shared_receives {
                Some(queue) => Receives::Shared(queue.id_on(handle)?),
                None => Receives::Own(capacity(options.receive_depth)),
            },
            congestion: match &options.cc {
                Some(choice) => config.algorithms.build(choice)?,
                None => handle.algorithm.clone(),
            },
            paths: match &options.paths {
                Some(choice) => config.path_policies.build(choice)?,
                None => handle.policy.clone(),
            },
        };
        let [psn] = random()?.map(Psn::new);
        let qpn = handle.with(|engine| engine.device.create_qp(spec))?;
        let ip = handle.present().addresses[0];
        let address = QpAddress { ip, qpn, psn, mtu: handle.mtu(), max_reads: options.max_reads };
        let init = Transition::Init { access: Access::REMOTE, q_key: options.q_key };
        let qp =
            Self { handle: handle.clone(), address, options, _completions: completions.clone() };
        qp.modify(init)?;
        if qp.options.service == Service::Ud {
            qp.start(None, &address, address.psn)?;
        }
        Ok(qp)
    }

    fn modify(&self, transition: Transition) -> Result<()> {
        Ok(self.handle.with(|engine| {
            engine
                .device
                .modify_qp(self.address.qpn, transition)
                .map(|()| engine.hand_over_leftovers())
        })?)
    }

    /// `psn` is that of our first request.
    fn start(&self, route: Option<Route>, theirs: &QpAddress, psn: Psn) -> Result<()> {
        let options = &self.options;
        let peer = route.map(|route| Peer { route: route.id, ip: theirs.ip, qpn: theirs.qpn });
        let mut receive = ReceiveSettings::new(peer, theirs.mtu.min(self.address.mtu), theirs.psn);
        route.iter().for_each(|route| route.describe_to(&mut receive));
        (receive.max_reads, receive.rnr_delay, receive.traffic_class) =
            (options.max_reads, options.rnr_delay, options.traffic_class);
        let mut send = SendSettings::new(psn);
        (send.timeout, send.retries, send.rnr_retries) =
            (options.timeout, options.retries, options.rnr_retries);
        send.max_reads = options.max_reads.min(theirs.max_reads);
        self.modify(Transition::ReadyToReceive(receive))?;
        self.modify(Transition::ReadyToSend(send))
    }

    /// What connection management tells the peer.
    pub(super) fn offer(&self) -> Offer {
        let QpOptions { q_key, max_reads, .. } = self.options;
        Offer {
            qpn: self.address.qpn,
            q_key,
            psn: self.address.psn,
            responder_resources: max_reads,
            initiator_depth: max_reads,
            // The top count means no limit.
            rnr_retries: self.options.rnr_retries.map_or(7, |retries| retries.min(6)),
            flow_control: false,
            has_srq: self.options.shared_receives.is_some(),
        }
    }

    /// Connects to a peer that has made an offer. There, each end chooses the other's first PSN.
    pub(super) fn take_offer(
        &mut self,
        hosts: (IpAddr, IpAddr),
        mtu: Mtu,
        offer: &Offer,
    ) -> Result<()> {
        self.bind(hosts.0)?;
        // The peer will use this, even if the interface's MTU was lower when we were made.
        self.address.mtu = self.address.mtu.max(mtu);
        let max_reads = offer.responder_resources;
        let theirs =
            QpAddress { ip: hosts.1, qpn: offer.qpn, psn: self.address.psn, mtu, max_reads };
        self.start(Some(self.handle.route(hosts, Some(offer.qpn), mtu)?), &theirs, offer.psn)
    }

    /// What the peer needs in order to connect.
    pub fn address(&self) -> QpAddress {
        self.address
    }

    /// Chooses which of the interface's addresses to send from, in place of its first. Do this
    /// before handing out [`address`](Self::address).
    pub fn bind(&mut self, ip: IpAddr) -> Result<()> {
        self.handle.present().check_has(ip)?;
        self.address.ip = ip;
        Ok(())
    }

    /// Connects an RC or UC queue pair. The peer must do the same with our address.
    ///
    /// This asks the kernel for the route and the next hop, which may take three seconds to fail.
    pub fn connect(&self, peer: &QpAddress) -> Result<()> {
        if self.options.service == Service::Ud {
            return Err(roce::Error::Unsupported(Service::Ud).into());
        }
        let (ours, theirs) = (self.address.mtu, peer.mtu);
        let route =
            self.handle.route((self.address.ip, peer.ip), Some(peer.qpn), ours.min(theirs))?;
        self.start(Some(route), peer, self.address.psn)?;
        if ours != theirs {
            let interface = self.handle.present().clone();
            tracing::warn!(
                "unequal MTUs: the path MTU is {ours} here ({} has MTU {}) but {theirs} at {}, so the connection uses {}; give both interfaces the same MTU (ip link set IFACE mtu N)",
                interface.name,
                interface.mtu,
                peer.ip,
                ours.min(theirs)
            );
        }
        Ok(())
    }

    /// Swaps addresses with a peer that calls this on the other end of `stream`, and connects.
    /// When it returns, the peer is ready too, and the stream is free for other use.
    ///
    /// If the stream uses one of the interface's addresses, the queue pair uses the same.
    pub fn handshake(&mut self, stream: &TcpStream) -> Result<()> {
        if let Ok(local) = stream.local_addr() {
            // A stream over another network, such as a management one, is fine too.
            let _ = self.bind(local.ip().to_canonical());
        }
        self.connect(&swap_lines(stream, &self.address.to_string())?.parse()?)?;
        swap_lines(stream, "ready").map(drop)
    }

    /// The recipient `qpn` at `ip`, for datagrams from this queue pair.
    pub fn destination(&self, ip: IpAddr, qpn: Qpn, q_key: u32) -> Result<Destination> {
        let route = self.handle.route((self.address.ip, ip), Some(qpn), self.address.mtu)?.id;
        Ok(Destination {
            handle: self.handle.clone(),
            inner: roce::Destination { route, qpn, q_key },
        })
    }

    /// Posts a request. Leave its memory unchanged until it has finished.
    #[inline]
    pub fn post(&self, request: Request<'_>) -> Result<()> {
        request.lower(&self.handle, |request| {
            self.handle.try_with(|engine| engine.post(self.address.qpn, request))
        })
    }

    /// Posts a buffer for the next message, which will complete with `id`.
    #[inline]
    pub fn receive<'a>(&self, id: u64, buffer: impl Into<Data<'a>>) -> Result<()> {
        buffer.into().as_buffer(|segments| {
            self.handle.with(|engine| engine.device.post_receive(self.address.qpn, id, segments))
        })
    }

    /// Ends the connection. All unfinished work completes as flushed.
    pub fn shut_down(&self) -> Result<()> {
        self.modify(Transition::Error)
    }

    /// Fails with the cause, if the queue pair has failed. This is how the target of one-sided
    /// operations, which gets no completions, learns of it.
    pub fn check(&self) -> Result<()> {
        match self.status()?.state {
            State::Error | State::SendError => Err(explain(&self.handle, self.address.qpn, None)),
            _ => Ok(()),
        }
    }

    /// Its state, path MTU and window.
    pub fn status(&self) -> Result<QpStatus> {
        Ok(self.handle.with(|engine| engine.device.query_qp(self.address.qpn))?)
    }

    /// The link that carries the connection, once there is one.
    pub fn link(&self) -> Option<LinkKind> {
        let peer = self.status().ok()?.peer?;
        Some(self.handle.with(|engine| engine.links.kind_of(peer.route)))
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.handle.release(|engine| {
            engine.settle_debts(Some(self.address.qpn));
            let destroyed = engine.device.destroy_qp(self.address.qpn);
            debug_assert!(destroyed.is_ok(), "only this handle destroys it");
        });
    }
}

#[cold]
pub(super) fn explain(handle: &Handle, qpn: Qpn, completion: Option<Completion>) -> Error {
    Error::Failed(Box::new(
        handle.with(|engine| QpFailure::of(&engine.device, &engine.links, qpn, completion)),
    ))
}
