//! A queue pair or a jetty, as one thing whose requests arrive and complete in order.

use std::str::FromStr;
use std::time::Duration;

use arrayvec::ArrayVec;

use super::greeting::Greeting;
use crate::{
    CompletionKind, CompletionQueue, Data, Domain, Error, LinkKind, Mtu, QpOptions, QueuePair,
    Refusal, Region, RemoteRegion, Request, Result, Service, Slice, ub,
};

const BATCH: usize = 16;
const MIXED_UP: Refusal = Refusal::Argument("the region belongs to another connection");

/// What carries a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// A reliable RoCE connection.
    #[default]
    Rc,
    /// An unreliable one, which only a [partial write](super::partial) can use.
    Uc,
    /// A pair of Unified Bus jetties in mode ROL.
    Ub,
}

impl Transport {
    pub(super) fn name(self) -> &'static str {
        ["rc", "uc", "ub"][self as usize]
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let known = [Self::Rc, Self::Uc, Self::Ub].into_iter().find(|known| known.name() == text);
        known.ok_or_else(|| Error::Config(format!("{text:?} is no transport; use rc, uc or ub")))
    }
}

#[derive(Debug)]
pub(super) enum Queues {
    Roce {
        domain: Domain,
        qp: QueuePair,
        completions: CompletionQueue,
    },
    Ub {
        context: ub::Context,
        jetty: ub::Jetty,
        jfc: ub::Jfc,
        peer: ub::RemoteJetty,
        exports: Vec<ub::Export>,
    },
}

/// A peer's region.
#[derive(Debug)]
pub(super) enum Remote {
    Roce(RemoteRegion),
    Ub(ub::RemoteSegment),
}

pub(super) enum Finished {
    /// One of ours, with its ID.
    Request(usize),
    Message {
        slot: usize,
        len: usize,
    },
    Write {
        slot: usize,
        value: u32,
    },
}

impl Queues {
    /// Connects them. The peer must not send before it hears that receives are posted.
    pub(super) fn open(
        domain: &Domain,
        greeting: &Greeting<'_>,
        transport: Transport,
        depth: u32,
    ) -> Result<Self> {
        // A stream over another network, such as a management one, leaves the first address.
        let ip = greeting.local_ip().filter(|ip| domain.handle.present().addresses.contains(ip));
        if transport == Transport::Ub {
            let mut context = domain.ub()?;
            ip.map(|ip| context.bind(ip)).transpose()?;
            let (jfc, mut options) =
                (context.jfc(2 * depth)?, ub::JettyOptions::from(ub::Mode::Rol));
            (options.send_depth, options.receive_depth) = (depth, depth);
            let jetty = context.jetty(&jfc, options)?;
            let peer =
                context.import_jetty(&greeting.swap(&jetty.address().to_string())?.parse()?)?;
            jetty.bind(&peer)?;
            return Ok(Self::Ub { context, jetty, jfc, peer, exports: Vec::new() });
        }
        let completions = CompletionQueue::new(&domain.handle, 2 * depth)?;
        let service = if transport == Transport::Uc { Service::Uc } else { Service::Rc };
        let options =
            QpOptions { service, send_depth: depth, receive_depth: depth, ..QpOptions::default() };
        let mut qp = domain.queue_pair(&completions, options)?;
        ip.map(|ip| qp.bind(ip)).transpose()?;
        qp.connect(&greeting.swap(&qp.address().to_string())?.parse()?)?;
        Ok(Self::Roce { domain: domain.clone(), qp, completions })
    }

    /// Offers the peer a region, or none, and takes what it offers.
    pub(super) fn swap_regions(
        &mut self,
        greeting: &Greeting<'_>,
        ours: Option<&Region>,
    ) -> Result<Option<Remote>> {
        let line = match (&mut *self, ours) {
            (_, None) => String::new(),
            (Self::Roce { domain, .. }, Some(region)) => region.remote_in(domain)?.to_string(),
            (Self::Ub { context, exports, .. }, Some(region)) => {
                exports.push_mut(ub::Export::new(context, region)?).address.to_string()
            }
        };
        Ok(match (self, greeting.swap(&line)?.trim()) {
            (_, "") => None,
            (Self::Roce { .. }, theirs) => Some(Remote::Roce(theirs.parse()?)),
            (Self::Ub { context, .. }, theirs) => {
                Some(Remote::Ub(context.import_segment(&theirs.parse()?)?))
            }
        })
    }

    pub(super) fn path(&self) -> Result<(LinkKind, Mtu)> {
        match self {
            Self::Roce { qp, .. } => {
                let status = qp.status()?;
                Ok(qp.link().zip(status.mtu).ok_or(Refusal::State(status.state))?)
            }
            Self::Ub { peer, .. } => peer.path().map(|path| (path.link, path.mtu)),
        }
    }

    pub(super) fn send(&self, id: u64, data: Slice<'_>) -> Result<()> {
        match self {
            Self::Roce { qp, .. } => qp.post(Request::send(data).id(id)),
            Self::Ub { jetty, peer, .. } => jetty.post(
                ub::Request::send(data, peer).id(id).received_in_order().completing_in_order(),
            ),
        }
    }

    pub(super) fn write(
        &self,
        id: u64,
        data: Data<'_>,
        (to, offset): (&Remote, u64),
        value: Option<u32>,
    ) -> Result<()> {
        match (self, to) {
            (Self::Roce { qp, .. }, Remote::Roce(to)) => {
                let request = Request::write(data, to.at(offset)).id(id);
                qp.post(value.map_or(request, |value| request.immediate(value)))
            }
            (Self::Ub { jetty, peer, .. }, Remote::Ub(to)) => {
                let request = value.map_or(ub::Request::write(data, to.at(offset)), |value| {
                    ub::Request::write_with_immediate(data, to.at(offset), peer, value.into())
                        .received_in_order()
                });
                jetty.post(request.id(id).completing_in_order())
            }
            _ => Err(MIXED_UP.into()),
        }
    }

    pub(super) fn read(
        &self,
        id: u64,
        buffer: Data<'_>,
        (from, offset): (&Remote, u64),
    ) -> Result<()> {
        match (self, from) {
            (Self::Roce { qp, .. }, Remote::Roce(from)) => {
                qp.post(Request::read(buffer, from.at(offset)).id(id))
            }
            (Self::Ub { jetty, .. }, Remote::Ub(from)) => {
                jetty.post(ub::Request::read(buffer, from.at(offset)).id(id).completing_in_order())
            }
            _ => Err(MIXED_UP.into()),
        }
    }

    pub(super) fn receive(&self, slot: usize, buffer: Slice<'_>) -> Result<()> {
        match self {
            Self::Roce { qp, .. } => qp.receive(slot as u64, buffer),
            Self::Ub { jetty, .. } => jetty.receive(slot as u64, buffer),
        }
    }

    /// What finished before a failure is in `out` too.
    pub(super) fn poll(&self, out: &mut ArrayVec<Finished, BATCH>) -> Result<()> {
        match self {
            Self::Roce { completions, .. } => {
                for done in completions.poll(&mut [Default::default(); BATCH])? {
                    completions.check(done)?;
                    let (slot, value) = (done.id as usize, done.immediate.unwrap_or(0));
                    out.push(match done.kind {
                        CompletionKind::Receive => {
                            Finished::Message { slot, len: done.len as usize }
                        }
                        CompletionKind::ReceiveWrite => Finished::Write { slot, value },
                        _ => Finished::Request(slot),
                    });
                }
            }
            Self::Ub { jfc, .. } => {
                for done in jfc.poll(&mut [Default::default(); BATCH])? {
                    if done.status != ub::Status::Success {
                        return Err(Error::Ended(format!(
                            "the connection failed: {}",
                            done.status
                        )));
                    }
                    let (slot, value) = (done.id as usize, done.immediate.unwrap_or(0) as u32);
                    out.push(match done.kind {
                        ub::CompletionKind::Receive => {
                            Finished::Message { slot, len: done.len as usize }
                        }
                        ub::CompletionKind::ReceiveWrite => Finished::Write { slot, value },
                        _ => Finished::Request(slot),
                    });
                }
            }
        }
        Ok(())
    }

    pub(super) fn bell(&self) -> Bell {
        match self {
            Self::Roce { completions, .. } => Bell::Roce(completions.clone()),
            Self::Ub { jfc, .. } => Bell::Ub(jfc.clone()),
        }
    }
}

/// Lets a thread sleep until something has finished.
pub(super) enum Bell {
    Roce(CompletionQueue),
    Ub(ub::Jfc),
}

impl Bell {
    /// Unparking the thread ends this too.
    pub(super) fn sleep(&self, timeout: Duration) {
        match self {
            Self::Roce(completions) => completions.sleep(timeout),
            Self::Ub(jfc) => jfc.sleep(timeout),
        }
    }
}
