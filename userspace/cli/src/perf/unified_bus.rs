//! A run over Unified Bus, and its ordering axes.

use std::collections::VecDeque;
use std::fmt;
use std::net::IpAddr;

use anyhow::{Context as _, Result};
use anyrdma::ub::{
    self, Atomic, Completion, CompletionKind, Context, Jetty, JettyOptions, Jfc, RemoteJetty,
    RemoteSegment, Request, Segment,
};
use anyrdma::{Domain, Endpoint, Region, Slice};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::connection::{Connection, Finished};
use super::plan::{MAX_DEPTH, RECEIVES};
use super::report::Transport;
use super::{Operation, Plan};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::Args, Serialize, Deserialize)]
#[command(next_help_heading = "Unified Bus")]
pub(crate) struct Axes {
    /// The service mode
    #[arg(long, value_enum, ignore_case = true, default_value = "roi")]
    pub(super) mode: Mode,
    /// Every request's execution order
    #[arg(long, value_enum, ignore_case = true, default_value = "no")]
    order: Order,
    /// Fence every request
    #[arg(long)]
    fence: bool,
    /// At which ends completions keep the order of posting
    #[arg(long, value_enum, value_name = "END", default_value = "none")]
    in_order: Ends,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Mode {
    #[default]
    Roi,
    Rot,
    Rol,
    Uno,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    #[default]
    No,
    Ro,
    So,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Ends {
    #[default]
    None,
    Send,
    Receive,
    Both,
}

impl Axes {
    /// What is wrong with a plan that has these axes.
    pub(super) fn problem(&self, plan: &Plan) -> Option<&'static str> {
        let is_ordered = self.order != Order::No
            || self.fence
            || matches!(self.in_order, Ends::Receive | Ends::Both);
        match self.mode {
            _ if plan.operation.is_access() && *self != Self::default() => {
                Some("a load or a store waits for its answer, and so has no axes; leave them out")
            }
            Mode::Uno if plan.operation != Operation::Send => Some("--mode uno has only send"),
            Mode::Uno if is_ordered => {
                Some("--mode uno has no --order, --fence or order at the receiver")
            }
            Mode::Uno if plan.verify && !plan.latency => {
                Some("--mode uno may lose messages, so --verify needs --lat")
            }
            _ => None,
        }
    }

    #[inline]
    fn apply<'a>(&self, request: Request<'a>) -> Request<'a> {
        let request = request
            .order([ub::Order::None, ub::Order::Relaxed, ub::Order::Strong][self.order as usize]);
        let request = if self.fence { request.fenced() } else { request };
        match self.in_order {
            Ends::None => request,
            Ends::Send => request.completing_in_order(),
            Ends::Receive => request.received_in_order(),
            Ends::Both => request.completing_in_order().received_in_order(),
        }
    }
}

impl fmt::Display for Axes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}, {:?}", self.mode, self.order).to_uppercase())
    }
}

pub(super) struct UnifiedBus {
    plan: Plan,
    axes: Axes,
    context: Context,
    jfc: Jfc,
    batch: [Completion; 16],
    jetty: Jetty,
    peer: Option<RemoteJetty>,
    remote: Option<RemoteSegment>,
    /// From the oldest unfinished request on: whether each has finished, and whether the run asked
    /// to hear of it. They may finish in any order, so all are signalled.
    window: VecDeque<(bool, bool)>,
    oldest: u64,
}

impl Connection for UnifiedBus {
    type Exposed = Segment;

    fn open(_: &Endpoint, domain: &Domain, plan: &Plan, ip: IpAddr) -> Result<Self> {
        let (axes, mut context) = (plan.ub.unwrap_or_default(), domain.ub()?);
        context.bind(ip)?;
        let (jfc, mut options) =
            (context.jfc(2 * RECEIVES)?, JettyOptions::from(ub::Mode::ALL[axes.mode as usize]));
        (options.send_depth, options.receive_depth) = (MAX_DEPTH, RECEIVES);
        let (jetty, batch, window) =
            (context.jetty(&jfc, options)?, Default::default(), VecDeque::new());
        Ok(Self {
            plan: *plan,
            axes,
            context,
            jfc,
            batch,
            jetty,
            peer: None,
            remote: None,
            window,
            oldest: 0,
        })
    }

    fn address(&self) -> String {
        self.jetty.address().to_string()
    }

    fn expose(&self, region: Region) -> Result<(Segment, String)> {
        let segment = self.context.export(region)?;
        let address = segment.address().to_string();
        Ok((segment, address))
    }

    fn connect(&mut self, address: &str, region: Option<&str>) -> Result<()> {
        let peer = self.peer.insert(self.context.import_jetty(&address.parse()?)?);
        if matches!(self.axes.mode, Mode::Rot | Mode::Rol) {
            self.jetty.bind(peer)?;
        }
        self.remote =
            region.map(|region| self.context.import_segment(&region.parse()?)).transpose()?;
        Ok(())
    }

    #[inline]
    fn post(&mut self, local: Slice<'_>, offset: u64, completes: bool) -> Result<()> {
        let peer = self.peer.as_ref().context("not connected")?;
        let request = self.axes.apply(match (self.plan.operation, &self.remote) {
            (Operation::Write, Some(remote)) => Request::write(local, remote.at(offset)),
            (Operation::Read, Some(remote)) => Request::read(local, remote.at(offset)),
            (Operation::Atomic, Some(remote)) => Request::atomic(local, remote, Atomic::Add(1)),
            _ if self.plan.verify => Request::send_with_immediate(local, peer, offset),
            _ => Request::send(local, peer),
        });
        if self.plan.is_ping_pong() {
            return Ok(self.jetty.post(request.unsignalled())?);
        }
        self.jetty.post(request.id(self.oldest + self.window.len() as u64))?;
        self.window.push_back((false, completes));
        Ok(())
    }

    #[inline]
    fn access(&self, bytes: &mut [u8], offset: u64) -> Result<()> {
        let remote = self.remote.as_ref().context("not connected")?;
        Ok(match self.plan.operation {
            Operation::Load => remote.load_bytes(offset, bytes),
            _ => remote.store_bytes(offset, bytes),
        }?)
    }

    #[inline]
    fn receive(&self, id: u64, buffer: Slice<'_>) -> Result<()> {
        Ok(self.jetty.receive(id, buffer)?)
    }

    #[inline]
    fn poll(&mut self, out: &mut Vec<Finished>) -> Result<()> {
        for completion @ &Completion { id, len, kind, immediate, .. } in
            self.jfc.poll(&mut self.batch)?
        {
            self.jfc.check(completion)?;
            if kind == CompletionKind::Receive {
                out.push(Finished { id, len, origin: Some(immediate.unwrap_or(0)) });
                continue;
            }
            self.window[(id - self.oldest) as usize].0 = true;
            while let Some((_, is_asked_for)) = self.window.pop_front_if(|request| request.0) {
                out.extend(is_asked_for.then_some(Finished { id: self.oldest, len, origin: None }));
                self.oldest += 1;
            }
        }
        Ok(())
    }

    fn transport(&self) -> Result<Transport> {
        let path = self.peer.as_ref().context("not connected")?.path()?;
        Ok(Transport::new("ub", path.link, path.mtu))
    }
}
