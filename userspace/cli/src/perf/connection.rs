//! What a run needs of a protocol, and how RoCE gives it.

use std::net::IpAddr;
use std::ops::Deref;

use anyhow::{Context, Result, bail};
use anyrdma::{
    Completion, CompletionQueue, Domain, Endpoint, QpOptions, QueuePair, Region, RemoteRegion,
    Request, Slice,
};

use super::plan::{MAX_DEPTH, RECEIVES};
use super::report::Transport;
use super::{Operation, Plan};

/// A finished receive, or a request that tells of all those before it.
#[derive(Clone, Copy)]
pub(super) struct Finished {
    pub(super) id: u64,
    pub(super) len: u32,
    /// Where in the sender's buffers a message was, if messages may overtake each other.
    pub(super) origin: Option<u64>,
}

pub(super) trait Connection: Sized {
    /// A region that the peer can reach.
    type Exposed: Deref<Target = Region>;

    fn open(endpoint: &Endpoint, domain: &Domain, plan: &Plan, ip: IpAddr) -> Result<Self>;

    fn address(&self) -> String;

    /// Also returns the region's address.
    fn expose(&self, region: Region) -> Result<(Self::Exposed, String)>;

    /// Takes the peer's address, and that of its region if it has exposed one.
    fn connect(&mut self, address: &str, region: Option<&str>) -> Result<()>;

    /// Posts the plan's operation between `local` and `offset` of the peer's region.
    fn post(&mut self, local: Slice<'_>, offset: u64, completes: bool) -> Result<()>;

    /// Does the plan's load or store.
    fn access(&self, _bytes: &mut [u8], _offset: u64) -> Result<()> {
        bail!("only Unified Bus has loads and stores")
    }

    fn receive(&self, id: u64, buffer: Slice<'_>) -> Result<()>;

    /// Drives the endpoint, and adds what has finished to `out`.
    fn poll(&mut self, out: &mut Vec<Finished>) -> Result<()>;

    /// Fails if the connection has, which the target of one-sided operations learns no other way.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn transport(&self) -> Result<Transport>;
}

pub(super) struct Roce {
    operation: Operation,
    completions: CompletionQueue,
    batch: [Completion; 16],
    qp: QueuePair,
    remote: Option<RemoteRegion>,
}

impl Connection for Roce {
    type Exposed = Box<Region>;

    fn open(endpoint: &Endpoint, domain: &Domain, plan: &Plan, ip: IpAddr) -> Result<Self> {
        let (completions, mut options) =
            (endpoint.completion_queue(2 * RECEIVES)?, QpOptions::default());
        (options.send_depth, options.receive_depth, options.segments) = (MAX_DEPTH, RECEIVES, 1);
        let mut qp = domain.queue_pair(&completions, options)?;
        qp.bind(ip)?;
        Ok(Self {
            operation: plan.operation,
            completions,
            batch: Default::default(),
            qp,
            remote: None,
        })
    }

    fn address(&self) -> String {
        self.qp.address().to_string()
    }

    fn expose(&self, region: Region) -> Result<(Self::Exposed, String)> {
        let address = region.remote().to_string();
        Ok((Box::new(region), address))
    }

    fn connect(&mut self, address: &str, region: Option<&str>) -> Result<()> {
        self.remote = region.map(str::parse).transpose()?;
        Ok(self.qp.connect(&address.parse()?)?)
    }

    #[inline]
    fn post(&mut self, local: Slice<'_>, offset: u64, completes: bool) -> Result<()> {
        let request = match (self.operation, self.remote) {
            (Operation::Write, Some(remote)) => Request::write(local, remote.at(offset)),
            (Operation::Read, Some(remote)) => Request::read(local, remote.at(offset)),
            (Operation::Atomic, Some(remote)) => Request::fetch_add(local, remote, 1),
            _ => Request::send(local),
        };
        Ok(self.qp.post(if completes { request } else { request.unsignalled() })?)
    }

    #[inline]
    fn receive(&self, id: u64, buffer: Slice<'_>) -> Result<()> {
        Ok(self.qp.receive(id, buffer)?)
    }

    #[inline]
    fn poll(&mut self, out: &mut Vec<Finished>) -> Result<()> {
        for completion in self.completions.poll(&mut self.batch)? {
            self.completions.check(completion)?;
            out.push(Finished { id: completion.id, len: completion.len, origin: None });
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        Ok(self.qp.check()?)
    }

    fn transport(&self) -> Result<Transport> {
        let (link, mtu) =
            self.qp.link().zip(self.qp.status()?.mtu).context("the queue pair is not connected")?;
        Ok(Transport::new("roce", link, mtu))
    }
}
