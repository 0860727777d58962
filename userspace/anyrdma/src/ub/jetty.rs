//! Jetties and their groups.

use anyrdma_protocol::ub::JettySpec;

use super::{
    Context, GroupPolicy, JettyAddress, JettyId, JettyState, Jfc, Jfr, Mode, Refusal, RemoteJetty,
    Request, limits,
};
use crate::api::Handle;
use crate::{Data, Result};

/// How to create a [`Jetty`]. Start from the default, and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct JettyOptions {
    /// ROI by default.
    pub mode: Mode,
    /// Requests that may be posted, counted from the oldest unfinished one: 128 by default.
    pub send_depth: u32,
    /// Receives that may be posted at once: 128 by default.
    pub receive_depth: u32,
    /// Where receives come from and complete, if not in a queue of its own and with its requests.
    pub jfr: Option<Jfr>,
    /// Retries of a request that finds no receive posted. By default there is no limit.
    pub rnr_retries: Option<u8>,
    /// Whether a failure suspends it, which by default only an ROT or ROL jetty's does.
    pub suspends: bool,
}

impl Default for JettyOptions {
    fn default() -> Self {
        Mode::default().into()
    }
}

/// The defaults for a jetty of this mode.
impl From<Mode> for JettyOptions {
    fn from(mode: Mode) -> Self {
        Self {
            mode,
            send_depth: 128,
            receive_depth: 128,
            jfr: None,
            rnr_retries: None,
            suspends: false,
        }
    }
}

/// What peers can send to.
#[derive(Debug)]
struct Registered {
    handle: Handle,
    address: JettyAddress,
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.handle.release(|engine| {
            engine.settle_ub_debts();
            let (ub, regions) = engine.ub_parts();
            ub.destroy_jetty(regions, self.address.recipient.id);
        });
    }
}

/// A send queue and a receive queue, for any number of peers.
///
/// Dropping it abandons unfinished work without completions, but first answers all that it has
/// received.
#[derive(Debug)]
pub struct Jetty {
    own: Registered,
    jfr: Jfr,
    _jfc: Jfc,
}

impl Jetty {
    pub(super) fn new(context: &Context, jfc: &Jfc, options: JettyOptions) -> Result<Self> {
        let JettyOptions { mode, send_depth, receive_depth, jfr, rnr_retries, suspends } = options;
        let handle = context.handle().clone();
        let jfr = jfr.map_or_else(|| context.jfr(jfc, receive_depth), Ok)?;
        let mut spec = JettySpec::new(context.domain.id, jfc.id_on(&handle)?, send_depth);
        (spec.mode, spec.jfr, spec.rnr_retries, spec.suspends) =
            (mode, Some(jfr.id_on(&handle)?), rnr_retries, suspends);
        let recipient = handle.with_ub(|ub, _| ub.create_jetty(spec))?;
        let address = JettyAddress { home: context.home, recipient };
        Ok(Self { own: Registered { handle, address }, jfr, _jfc: jfc.clone() })
    }

    /// What its completions carry.
    #[inline]
    pub fn id(&self) -> JettyId {
        self.own.address.recipient.id
    }

    /// What a peer needs in order to send to it.
    pub fn address(&self) -> JettyAddress {
        self.own.address
    }

    /// Gives an ROT or ROL jetty its partner, for good. That one must be bound to it in turn, and
    /// requests wait until it is. Writes, Reads and atomics reach any segment of its endpoint.
    pub fn bind(&self, partner: &RemoteJetty) -> Result<()> {
        let RemoteJetty { peer, recipient } = partner;
        peer.handle.check_same(&self.own.handle)?;
        Ok(self.own.handle.with_ub(|ub, _| ub.bind(self.id(), peer.id, recipient))?)
    }

    /// Posts a request. Leave its memory unchanged until it has finished.
    #[inline]
    pub fn post(&self, request: Request<'_>) -> Result<()> {
        let handle = &self.own.handle;
        request.lower(handle, |request| handle.with(|engine| engine.post_ub(self.id(), request)))
    }

    /// Posts a buffer to its receive queue: see [`Jfr::receive`].
    #[inline]
    pub fn receive<'a>(&self, id: u64, buffer: impl Into<Data<'a>>) -> Result<()> {
        self.jfr.receive(id, buffer)
    }

    /// Whether it takes requests.
    pub fn state(&self) -> Result<JettyState> {
        Ok(self.own.handle.with_ub(|ub, _| ub.jetty_state(self.id()))?)
    }

    /// Has a suspended ROI or UNO jetty take requests again.
    pub fn resume(&self) -> Result<()> {
        Ok(self.own.handle.with_ub(|ub, _| ub.resume(self.id()))?)
    }
}

/// One address for several jetties, from [`Context::jetty_group`].
#[derive(Debug)]
pub struct JettyGroup(Registered);

impl JettyGroup {
    pub(super) fn new<'a>(
        context: &Context,
        members: impl IntoIterator<Item = &'a Jetty>,
        policy: GroupPolicy,
    ) -> Result<Self> {
        let handle = context.handle().clone();
        let id = |member: &Jetty| member.own.handle.check_same(&handle).map(|()| member.id());
        // One more than the limit is enough to be refused.
        let members = members.into_iter().take(limits::GROUP_JETTIES as usize + 1);
        let members = members.map(id).collect::<Result<Vec<_>>>()?;
        let recipient: Result<_, Refusal> =
            handle.with_ub(|ub, _| ub.create_group(&members, policy));
        Ok(Self(Registered {
            address: JettyAddress { home: context.home, recipient: recipient? },
            handle,
        }))
    }

    /// What a peer needs in order to send to it.
    pub fn address(&self) -> JettyAddress {
        self.0.address
    }
}
