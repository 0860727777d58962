//! Loads, stores and atomics of one packet, which use no jetty and no queue (section 8.3).

use super::table::Table;
use super::{Attempt, Content, Outcome, Started, Ticket};
use crate::memory::Source;
use crate::ub::channel::Channels;
use crate::ub::shared::Context;
use crate::ub::{Error, JettyId, Outlet, PeerId, Status, Then, Verb, limits};
use crate::wire::Chunks;
use crate::wire::ub::{self as wire, Initiator};

/// Names a load, a store or an atomic until its outcome has been taken. It is the TASSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AccessId(pub(in crate::ub) u16);

#[derive(Debug)]
struct Access {
    verb: Verb,
    /// What is stored, or what has come back.
    bytes: Vec<u8>,
    channel: u32,
    msn: Option<u32>,
    outcome: Option<Status>,
}

#[derive(Debug, Default)]
pub(in crate::ub) struct Accesses {
    table: Table<Access>,
    spare: Vec<Vec<u8>>,
}

impl Accesses {
    /// The sender that they name: the first of the well-known jetties that are left to users.
    pub(super) const JETTY: JettyId = JettyId(32);

    #[inline]
    pub(in crate::ub) fn len(&self) -> usize {
        self.table.len()
    }

    #[inline(always)]
    pub(in crate::ub) fn begin(
        &mut self,
        cx: &mut Context<'_>,
        channels: &mut Channels,
        (peer, verb): (PeerId, &Verb),
        bytes: &[u8],
        outlet: &mut impl Outlet,
    ) -> Result<AccessId, Error> {
        Error::check_limit("bytes per load or store", bytes.len(), limits::ACCESS)?;
        Error::check_limit("loads and stores at once", self.len() + 1, limits::ACCESSES)?;
        verb.check_len(bytes.len() as u32)?;
        if !verb.fetches() && !matches!(verb, Verb::Write(_, Then::Nothing)) {
            return Err(Error::Axes("a store is a plain Write; use a jetty for anything more"));
        }
        cx.shared.peers.get(peer)?;
        let id = AccessId(self.table.free_tassn());
        let channel = channels.pick(cx, peer);
        let mut msn = None;
        if let Some(channel) = channel {
            let (mut scratch, ticket) = ([0; _], Ticket { jetty: Self::JETTY, tassn: id.0 });
            let payload = payload(verb, bytes, &mut scratch);
            let content = (
                #[inline(always)]
                || request(id.0, verb, bytes),
                payload,
            );
            msn = channels.launch(cx, (channel, ticket), content, outlet);
            if msn.is_none() {
                channels.enlist_access(channel, id);
            }
        }
        let mut copy = self.spare.pop().unwrap_or_default();
        bytes.clone_into(&mut copy);
        let outcome = channel.is_none().then_some(Status::NoChannel);
        let channel = channel.unwrap_or_default();
        self.table.insert(id.0, Access { verb: *verb, bytes: copy, channel, msn, outcome });
        Ok(id)
    }

    #[inline(always)]
    pub(in crate::ub) fn is_done(&self, id: AccessId) -> bool {
        self.table.get(id.0).is_none_or(|access| access.outcome.is_some())
    }

    /// Forgets the access, and returns its outcome if it has one. `out` gets what a load brought.
    #[inline(always)]
    pub(in crate::ub) fn end(
        &mut self,
        channels: &mut Channels,
        id: AccessId,
        out: &mut [u8],
    ) -> Option<Status> {
        let Access { bytes, channel, msn, outcome, .. } = self.table.remove(id.0)?;
        match outcome {
            Some(Status::Success) if out.len() == bytes.len() => out.copy_from_slice(&bytes),
            Some(_) => {}
            None => channels.withdraw(channel, msn.is_some()),
        }
        self.spare.push(bytes);
        outcome
    }

    #[inline(always)]
    pub(in crate::ub) fn start(&mut self, id: AccessId, channel: u32, msn: u32) -> Option<Started> {
        let access = self.table.get_mut(id.0)?;
        if (access.channel, access.msn, access.outcome) != (channel, None, None) {
            return None;
        }
        access.msn = Some(msn);
        let payload = access.verb.payload(access.bytes.len() as u32, 0);
        Some(Started {
            ticket: Ticket { jetty: Self::JETTY, tassn: id.0 },
            payload,
            is_fused: false,
        })
    }

    #[inline(always)]
    fn find(&mut self, attempt: Attempt) -> Option<&mut Access> {
        self.table.get_mut(attempt.ticket.tassn).filter(|access| access.is(attempt))
    }

    #[inline(always)]
    pub(super) fn content<'a>(
        &'a self,
        attempt: Attempt,
        headers: &mut Option<wire::Transaction>,
        scratch: &'a mut [u8; 16],
    ) -> Option<Content<'a>> {
        let tassn = attempt.ticket.tassn;
        let Access { verb, bytes, .. } =
            self.table.get(tassn).filter(|access| access.is(attempt))?;
        *headers = Some(request(tassn, verb, bytes));
        Some(Ok(payload(verb, bytes, scratch)))
    }

    #[inline(always)]
    pub(super) fn place(
        &mut self,
        attempt: Attempt,
        offset: u64,
        bytes: &Chunks<'_>,
    ) -> Result<(), Status> {
        let fits = |access: &&mut Access| {
            access.verb.fetches() && (offset, bytes.len()) == (0, access.bytes.len())
        };
        let access = self.find(attempt).filter(fits).ok_or(Status::BadResponse)?;
        bytes.copy_to(&mut access.bytes);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn conclude(&mut self, attempt: Attempt, outcome: Outcome) -> bool {
        let Some(access) = self.find(attempt) else { return false };
        let response = access.verb.fetches().then_some(access.bytes.len() as u32);
        access.outcome = Some(match outcome {
            Outcome::Executed(bytes) if bytes == response => Status::Success,
            Outcome::Failed(status) => status,
            _ => Status::BadResponse,
        });
        true
    }

    pub(super) fn on_channel_failure(&mut self, channel: u32, status: Status) {
        for access in self.table.values_mut().filter(|access| access.channel == channel) {
            access.outcome.get_or_insert(status);
        }
    }
}

impl Access {
    #[inline]
    fn is(&self, attempt: Attempt) -> bool {
        self.outcome.is_none() && attempt.is(self.channel, self.msn)
    }
}

#[inline(always)]
fn request(tassn: u16, verb: &Verb, bytes: &[u8]) -> wire::Transaction {
    wire::Transaction::Request(wire::Request {
        tassn,
        initiator: Initiator::Jetty(Accesses::JETTY.0),
        ..verb.header(bytes.len() as u32, 0, 0, true)
    })
}

/// `scratch` is for operands.
#[inline(always)]
fn payload<'a>(verb: &Verb, bytes: &'a [u8], scratch: &'a mut [u8; 16]) -> Source<'a> {
    match verb {
        Verb::Atomic(_, atomic) => atomic.operands(bytes.len(), scratch).into(),
        Verb::Read(_) => Source::default(),
        _ => bytes.into(),
    }
}
