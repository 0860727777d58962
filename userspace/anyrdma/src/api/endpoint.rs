//! Endpoints and protection domains: where every other object comes from.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyrdma_protocol::memory::DomainId;
use anyrdma_protocol::multipath::PathId;
use anyrdma_protocol::roce;

use super::Handle;
use crate::engine::Runtime;
use crate::{
    Access, CompletionQueue, Config, Event, LinkCounters, LinkKind, Mtu, QpOptions, QueuePair,
    Region, Result, SharedReceiveQueue, telemetry,
};

/// An RDMA device on one network interface.
///
/// It closes when it and everything made from it have been dropped.
#[derive(Clone, Debug)]
pub struct Endpoint(pub(crate) Handle);

impl Endpoint {
    /// Attaches to the interface, and starts the background thread.
    ///
    /// The `udp` link needs no privilege. The `xdp` link needs CAP_NET_ADMIN, CAP_NET_RAW and
    /// CAP_BPF. The endpoint stays in the calling thread's network namespace.
    pub fn open(config: &Config) -> Result<Self> {
        Ok(Self(Handle(Arc::new(Runtime::open(config, None)?))))
    }

    /// Like [`open`](Self::open), but by default on the interface that leads to `peer`.
    pub fn open_toward(config: &Config, peer: IpAddr) -> Result<Self> {
        Ok(Self(Handle(Arc::new(Runtime::open(config, Some(peer))?))))
    }

    /// The interface's name.
    pub fn interface(&self) -> &str {
        &self.0.interface.name
    }

    /// The addresses that it was opened with: IPv4 first, then IPv6. There is at least one.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.0.interface.addresses
    }

    /// The same as they are now, since it follows its interface's.
    pub fn present_addresses(&self) -> Vec<IpAddr> {
        self.0.present().addresses.clone()
    }

    /// Whether those are its own, by the `address` setting, and not the kernel's.
    pub fn owns_addresses(&self) -> bool {
        self.0.interface.owns_addresses
    }

    /// The largest path MTU that this end now offers.
    pub fn mtu(&self) -> Mtu {
        self.0.mtu()
    }

    /// The links that are open. The first is the one to other hosts.
    pub fn links(&self) -> Vec<LinkKind> {
        self.0.with(|engine| engine.links.kinds())
    }

    /// The totals so far.
    pub fn counters(&self) -> Counters {
        self.0.with(|engine| engine.counters())
    }

    /// The same with each connection and path, which are counted from the first time that anyone asks.
    pub fn status(&self) -> telemetry::Status {
        self.0.assert_ours();
        self.0.reporter.status()
    }

    /// The UDP source port of a path toward other hosts.
    pub fn source_port(&self, path: PathId) -> u16 {
        self.0.with(|engine| engine.links.source_port(0, path))
    }

    /// The oldest event not yet taken.
    pub fn poll_event(&self) -> Option<Event> {
        self.0.with(|engine| engine.device.poll_event())
    }

    /// A new protection domain.
    pub fn domain(&self) -> Domain {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Domain { handle: self.0.clone(), id: DomainId(NEXT.fetch_add(1, Ordering::Relaxed)) }
    }

    /// A completion queue that holds `capacity` entries. If it overflows, its queue pairs fail, so
    /// make it large enough for all the work that may finish between two polls.
    pub fn completion_queue(&self, capacity: u32) -> Result<CompletionQueue> {
        CompletionQueue::new(&self.0, capacity)
    }
}

/// A protection domain. Its queue pairs, and their peers, reach its regions and no others.
#[derive(Clone, Debug)]
pub struct Domain {
    pub(crate) handle: Handle,
    pub(crate) id: DomainId,
}

impl Domain {
    /// Allocates `len` zeroed bytes, and registers them.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        Region::new(self, len, access)
    }

    /// A queue pair whose work completes on `completions`.
    pub fn queue_pair(
        &self,
        completions: &CompletionQueue,
        options: QpOptions,
    ) -> Result<QueuePair> {
        QueuePair::new(self, completions, options)
    }

    /// A queue of `depth` receives, of up to `segments` slices each, for queue pairs to share.
    pub fn shared_receive_queue(&self, depth: u32, segments: u32) -> Result<SharedReceiveQueue> {
        SharedReceiveQueue::new(self, roce::Capacity { depth, segments })
    }
}

/// What an endpoint has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// By its queue pairs.
    pub transport: roce::Counters,
    /// By its links.
    pub link: LinkCounters,
    /// By its jetties and their channels.
    pub ub: crate::ub::Counters,
}

impl Counters {
    /// Each counter's name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        self.transport.iter().chain(self.link.iter()).chain(self.ub.iter())
    }
}
