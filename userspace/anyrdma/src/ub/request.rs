//! Describing work for a jetty.

use anyrdma_protocol::ub::{self, Flags, Then, Verb};

use super::remote::Peer;
use super::{Atomic, Order, Place, Refusal, RemoteJetty};
use crate::api::Handle;
use crate::{Data, Result};

/// Work for [`Jetty::post`](super::Jetty::post).
///
/// By default it is signalled, has ID 0, and has no order of any kind. Order holds only among the
/// requests of one jetty. Plain bytes are copied when posted, up to 64 of them.
#[derive(Clone, Copy, Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<'a> {
    id: u64,
    peer: &'a Peer,
    /// Whose jetty or flag a Write names.
    second: Option<&'a Peer>,
    verb: Verb,
    data: Data<'a>,
    order: Order,
    flags: Flags,
}

impl<'a> Request<'a> {
    #[inline]
    fn new(peer: &'a Peer, verb: Verb, data: impl Into<Data<'a>>) -> Self {
        Self {
            id: 0,
            peer,
            second: None,
            verb,
            data: data.into(),
            order: Order::None,
            flags: Flags::SIGNALLED,
        }
    }

    /// Fills one of the recipient's receive buffers.
    #[inline]
    pub fn send(data: impl Into<Data<'a>>, to: &'a RemoteJetty) -> Self {
        Self::new(&to.peer, Verb::Send(to.recipient, None), data)
    }

    /// Like [`send`](Self::send), and puts `value` in the recipient's completion.
    #[inline]
    pub fn send_with_immediate(data: impl Into<Data<'a>>, to: &'a RemoteJetty, value: u64) -> Self {
        Self::new(&to.peer, Verb::Send(to.recipient, Some(value)), data)
    }

    /// Copies `data` to a peer's segment.
    #[inline]
    pub fn write(data: impl Into<Data<'a>>, to: impl Into<Place<'a>>) -> Self {
        let to = to.into();
        Self::new(to.peer, Verb::Write(to.inner, Then::Nothing), data)
    }

    /// Like [`write`](Self::write). Once all data has landed, it uses up a receive of a jetty of the
    /// same peer, and puts `value` in its completion.
    pub fn write_with_immediate(
        data: impl Into<Data<'a>>,
        to: impl Into<Place<'a>>,
        jetty: &'a RemoteJetty,
        value: u64,
    ) -> Self {
        let to = to.into();
        let verb = Verb::Write(to.inner, Then::Immediate(jetty.recipient, value));
        Self { second: Some(&jetty.peer), ..Self::new(to.peer, verb, data) }
    }

    /// Like [`write`](Self::write). Once all data has landed, it stores `value` in the aligned
    /// `u64` at `flag`, in a segment of the same peer.
    pub fn write_with_notify(
        data: impl Into<Data<'a>>,
        to: impl Into<Place<'a>>,
        flag: Place<'a>,
        value: u64,
    ) -> Self {
        let to = to.into();
        let verb = Verb::Write(to.inner, Then::Notify(flag.inner, value));
        Self { second: Some(flag.peer), ..Self::new(to.peer, verb, data) }
    }

    /// Fills `buffer` from a peer's segment.
    #[inline]
    pub fn read(buffer: impl Into<Data<'a>>, from: impl Into<Place<'a>>) -> Self {
        let from = from.into();
        Self::new(from.peer, Verb::Read(from.inner), buffer)
    }

    /// Applies `atomic` to the aligned integer at `target`, which is as long as `old`: 1, 2, 4 or 8
    /// bytes. Its old value lands there.
    #[inline]
    pub fn atomic(old: impl Into<Data<'a>>, target: impl Into<Place<'a>>, atomic: Atomic) -> Self {
        let target = target.into();
        Self::new(target.peer, Verb::Atomic(target.inner, atomic), old)
    }

    /// Sets the ID that the completion will carry.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Completes only if it fails. A later request that [completes in
    /// order](Self::completing_in_order) tells that this one has finished.
    #[inline]
    pub fn unsignalled(self) -> Self {
        Self { flags: self.flags - Flags::SIGNALLED, ..self }
    }

    /// Sets what a group with [`GroupPolicy::Hint`](super::GroupPolicy) chooses its member by.
    pub fn hint(mut self, hint: u8) -> Self {
        if let Verb::Send(to, _) | Verb::Write(_, Then::Immediate(to, _)) = &mut self.verb {
            to.hint = hint;
        }
        self
    }

    /// Sets its execution order.
    #[inline]
    pub fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// RO: later strong requests execute only after it.
    pub fn relaxed(self) -> Self {
        self.order(Order::Relaxed)
    }

    /// SO: it executes only after all earlier relaxed and strong requests, and not if one fails.
    pub fn strong(self) -> Self {
        self.order(Order::Strong)
    }

    /// It starts only once all earlier Reads and atomics have finished, and all later requests
    /// wait behind it.
    #[inline]
    pub fn fenced(self) -> Self {
        Self { flags: self.flags | Flags::FENCE, ..self }
    }

    /// It completes here only after all earlier requests have.
    #[inline]
    pub fn completing_in_order(self) -> Self {
        Self { flags: self.flags | Flags::IN_ORDER_HERE, ..self }
    }

    /// If it uses a receive, that completes only after the receives of all earlier requests.
    #[inline]
    pub fn received_in_order(self) -> Self {
        Self { flags: self.flags | Flags::IN_ORDER_THERE, ..self }
    }

    #[inline]
    pub(super) fn lower(
        self,
        handle: &Handle,
        post: impl FnOnce(&ub::Request<'_>) -> Result<(), Refusal>,
    ) -> Result<()> {
        let Self { id, peer, second, verb, data, order, flags } = self;
        peer.handle.check_same(handle)?;
        if second.is_some_and(|second| second.eid != peer.eid) {
            return Err(Refusal::Argument(
                "a Write's jetty or flag must belong to the peer that it writes to",
            )
            .into());
        }
        data.lower(|data| post(&ub::Request { id, peer: peer.id, verb, data, order, flags }))
    }
}
