//! An endpoint's receiver halves: at most one per algorithm.

use super::{Algorithm, Control, FlowId, LinkInfo, Receiver};
use crate::Instant;

#[derive(Debug, Default)]
pub(crate) struct Receivers(Vec<(&'static str, Box<dyn Receiver>)>);

impl Receivers {
    /// The index of the algorithm's receiver half, if it has one. The first caller creates it.
    pub(crate) fn join(&mut self, algorithm: &dyn Algorithm, link: &LinkInfo) -> Option<usize> {
        let name = algorithm.name();
        self.0.iter().position(|half| half.0 == name).or_else(|| {
            self.0.push((name, algorithm.receiver(link)?));
            Some(self.0.len() - 1)
        })
    }

    pub(crate) fn get(&mut self, index: usize) -> &mut dyn Receiver {
        &mut *self.0[index].1
    }

    #[inline]
    pub(crate) fn poll_control(&mut self, now: Instant) -> Option<(FlowId, Control)> {
        self.0.iter_mut().find_map(|half| half.1.poll_control(now))
    }

    #[inline]
    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.0.iter().filter_map(|half| half.1.poll_timeout()).min()
    }
}
