//! An endpoint's receiver halves: at most one per algorithm.

use super::{Algorithm, Control, FlowId, LinkInfo, Receiver, Registry};
use crate::Instant;
use crate::wire::extension::Offer;

/// A peer sends with an algorithm whose receiver half is not registered here.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lacking;

#[derive(Debug, Default)]
pub(crate) struct Receivers {
    halves: Vec<(&'static str, Box<dyn Receiver>)>,
    /// A timer of theirs has run out, and `poll_control` has yet to see to that.
    pub(crate) is_due: bool,
}

impl Receivers {
    /// The index of the algorithm's receiver half, if it has one. The first caller creates it.
    pub(crate) fn join(&mut self, algorithm: &dyn Algorithm, link: &LinkInfo) -> Option<usize> {
        let name = algorithm.name();
        self.halves.iter().position(|half| half.0 == name).or_else(|| {
            self.halves.push((name, algorithm.receiver(link)?));
            Some(self.halves.len() - 1)
        })
    }

    /// What we tell a peer of `algorithm`.
    pub(crate) fn offer(
        &mut self,
        algorithm: &dyn Algorithm,
        link: &LinkInfo,
        sprays: bool,
    ) -> Offer {
        Offer::new(self.join(algorithm, link).map(|_| algorithm.name()), sprays)
    }

    /// The half that a peer asks for. A peer sets no parameters: they are those of `own` if that
    /// is the same algorithm, and else the defaults.
    pub(crate) fn join_for(
        &mut self,
        offer: &Offer,
        (own, known): (&dyn Algorithm, &Registry),
        link: &LinkInfo,
    ) -> Result<Option<usize>, Lacking> {
        let half = match offer.receiver() {
            None => return Ok(None),
            Some(name) if name == own.name() => self.join(own, link),
            Some(name) if name.contains(':') => None,
            Some(name) => known.build(name).ok().and_then(|theirs| self.join(&*theirs, link)),
        };
        half.map(Some).ok_or(Lacking)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.halves.is_empty()
    }

    pub(crate) fn get(&mut self, index: usize) -> &mut dyn Receiver {
        &mut *self.halves[index].1
    }

    #[inline]
    pub(crate) fn poll_control(&mut self, now: Instant) -> Option<(FlowId, Control)> {
        self.is_due = false;
        self.halves.iter_mut().find_map(|half| half.1.poll_control(now))
    }

    #[inline]
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.halves.iter().filter_map(|half| half.1.poll_timeout()).min().filter(|_| !self.is_due)
    }

    #[inline]
    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        if !self.is_empty() {
            self.is_due |= self.poll_timeout().is_some_and(|due| due <= now);
        }
    }
}
