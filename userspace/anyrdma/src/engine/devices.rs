//! An engine's two protocols as one: RoCE always, and Unified Bus once something has asked for it.

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::Regions;
use anyrdma_protocol::roce::{self, CqId};
use anyrdma_protocol::ub::{self, AccessId, JettyId, JfcId, PeerId, Verb};

use super::clock::rough_now;
use super::{Engine, now};

const STARTED: &str = "every Unified Bus object comes from a context";

/// What a caller polls or sleeps for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    Cq(CqId),
    Jfc(JfcId),
    Access(AccessId),
}

impl Awaited {
    #[inline]
    pub(super) fn has_come(self, roce: &roce::Device, ub: Option<&ub::Device>) -> bool {
        match self {
            Self::Cq(cq) => roce.peek_cq(cq).next().is_some(),
            Self::Jfc(jfc) => ub.is_some_and(|ub| ub.peek_jfc(jfc).next().is_some()),
            Self::Access(access) => ub.is_some_and(|ub| ub.is_done(access)),
        }
    }
}

macro_rules! of_either {
    ($($name:ident)*) => {$(
        #[inline]
        pub(super) fn $name(&self) -> bool {
            self.device.$name() || self.ub.as_ref().is_some_and(|ub| ub.$name())
        }
    )*};
}

impl Engine {
    of_either!(has_replies has_outstanding_requests has_outstanding_work);

    #[inline]
    pub(super) fn has_any_data(&self) -> bool {
        self.device.has_data() || self.ub.as_ref().is_some_and(ub::Device::has_data)
    }

    /// Data that the pacer holds back is left to a timer.
    #[inline]
    pub(super) fn has_data(&self) -> bool {
        self.has_any_data() && self.links.held_until().is_none()
    }

    /// # Panics
    /// Unless Unified Bus has been started, as it has if any of its objects exists.
    #[inline]
    pub(crate) fn ub_parts(&mut self) -> (&mut ub::Device, &mut Regions) {
        (self.ub.as_mut().expect(STARTED), self.device.regions())
    }

    #[inline]
    pub(crate) fn post_ub(
        &mut self,
        jetty: JettyId,
        request: &ub::Request<'_>,
    ) -> Result<(), ub::Error> {
        let (ub, regions) = self.ub_parts();
        let is_alone = ub.post(regions, jetty, request)?;
        self.posts.add(is_alone, request.flags.contains(ub::Flags::SIGNALLED));
        self.on_posted();
        Ok(())
    }

    #[inline]
    pub(crate) fn begin_access(
        &mut self,
        peer: PeerId,
        verb: &Verb,
        bytes: &[u8],
    ) -> Result<AccessId, ub::Error> {
        // The precise time is read once the request is on its way.
        let recently = rough_now().max(self.last_round).max(self.last_traffic);
        let is_clear = self.links.pacer.is_none() && !self.has_any_data();
        let (ub, regions) = (self.ub.as_mut().expect(STARTED), self.device.regions());
        let access = match is_clear {
            true => ub.launch_access(recently, regions, (peer, verb), bytes, &mut self.links),
            false => ub.begin_access(recently, regions, peer, *verb, bytes),
        }?;
        self.send_posts(now());
        self.hand_over_leftovers();
        Ok(access)
    }

    #[inline]
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let ub = self.ub.as_ref().and_then(|ub| ub.poll_timeout());
        let pacer = self.links.held_until().filter(|_| self.has_any_data());
        Instant::earliest(Instant::earliest(self.device.poll_timeout(), ub), pacer)
    }

    #[inline]
    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.device.handle_timeout(now);
        if let Some(ub) = &mut self.ub {
            ub.handle_timeout(now, self.device.regions());
        }
    }

    /// If ACKs are owed to a peer whose message the caller is about to see, the queue that has it.
    #[inline]
    pub(super) fn queue_with_receive(&mut self, polled: Option<Awaited>) -> Option<Awaited> {
        let latest = self.device.take_latest_receive().map(Awaited::Cq);
        let polled = polled.filter(|_| self.has_replies())?;
        (latest == Some(polled) || self.has_receive(polled)).then_some(polled).or(latest)
    }

    #[inline]
    fn has_receive(&self, awaited: Awaited) -> bool {
        use {roce::CompletionKind as Roce, ub::CompletionKind as Ub};
        match (awaited, &self.ub) {
            (Awaited::Cq(cq), _) => self
                .device
                .peek_cq(cq)
                .any(|done| matches!(done.kind, Roce::Receive | Roce::ReceiveWrite)),
            (Awaited::Jfc(jfc), Some(ub)) => {
                ub.peek_jfc(jfc).any(|kind| matches!(kind, Ub::Receive | Ub::ReceiveWrite))
            }
            // Its caller is likely to start the next at once.
            (Awaited::Access(access), Some(ub)) => ub.is_done(access),
            _ => false,
        }
    }

    #[inline(always)]
    pub(super) fn send_data(&mut self, now: Instant) -> usize {
        self.posts.on_transmission();
        if self.links.pacer.is_none() && !self.has_any_data() { 0 } else { self.transmit(now) }
    }

    /// The protocols take turns at going first, so that a full link starves neither.
    #[inline(never)]
    fn transmit(&mut self, now: Instant) -> usize {
        let Self { device, links, is_ub_first, .. } = self;
        let batch = links.budget(now);
        let Some(ub) = self.ub.as_mut().filter(|ub| ub.has_data()) else {
            return device.poll_transmit(now, batch, links);
        };
        if !device.has_data() {
            return ub.poll_transmit(now, device.regions(), batch, links);
        }
        *is_ub_first ^= true;
        let before = if *is_ub_first { 0 } else { device.poll_transmit(now, batch, links) };
        let sent = before + ub.poll_transmit(now, device.regions(), batch, links);
        sent + if *is_ub_first { device.poll_transmit(now, batch, links) } else { 0 }
    }

    #[inline(always)]
    pub(super) fn send_acks(&mut self, now: Instant) -> usize {
        self.ack_hold.release();
        let Self { device, ub, links, .. } = self;
        device.poll_replies(now, links)
            + ub.as_mut().map_or(0, |ub| ub.poll_replies(now, device.regions(), links))
    }
}
