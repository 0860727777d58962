//! What the jetties and channels of a device share.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use rustc_hash::FxHashMap;

use super::peers::Peers;
use super::{Completion, Counters, Error, JettyId, JfcId, limits};
use crate::Instant;
use crate::memory::{Access, DomainId, Regions, Segment, Span};

#[derive(Debug, Default)]
pub(super) struct Shared {
    pub(super) jfcs: FxHashMap<JfcId, Jfc>,
    /// One that is known to be empty. Polls mostly ask for it again, and then need no lookup.
    pub(super) empty_jfc: Option<JfcId>,
    pub(super) peers: Peers,
    pub(super) counters: Counters,
    /// Jetties that may have something to release.
    pub(super) stirred: VecDeque<JettyId>,
    /// UNO jetties that may have something to send, in turn.
    pub(super) unreliable: VecDeque<JettyId>,
    /// When a jetty's wait before a retry ends.
    pub(super) pauses: BinaryHeap<Reverse<(Instant, JettyId)>>,
    /// Requests that are posted and not finished, and receives.
    pub(super) requests: usize,
    pub(super) receives: usize,
    /// What all channels keep track of beyond their holes.
    pub(super) early_packets: slab::Slab<super::channel::Early>,
}

/// What every part of a device needs while it handles one call.
pub(super) struct Context<'a> {
    pub(super) now: Instant,
    pub(super) regions: &'a mut Regions,
    pub(super) shared: &'a mut Shared,
}

/// A completion queue. Work reserves its entry when it is posted, so none is ever lost.
#[derive(Debug)]
pub(super) struct Jfc {
    /// Each with whether its jetty flushes strong requests until it has been polled.
    pub(super) entries: VecDeque<(Completion, bool)>,
    pub(super) room: u32,
}

impl Shared {
    #[inline]
    pub(super) fn reserve(&mut self, jfc: JfcId) -> Result<(), Error> {
        let jfc = self.jfcs.get_mut(&jfc).ok_or(Error::Unknown("completion queue"))?;
        jfc.room = jfc.room.checked_sub(1).ok_or(Error::Full("completion queue"))?;
        Ok(())
    }

    /// Uses a reservation, or gives it back.
    #[inline]
    pub(super) fn complete(&mut self, jfc: JfcId, entry: Option<(Completion, bool)>) {
        self.empty_jfc = None;
        match (self.jfcs.get_mut(&jfc), entry) {
            (Some(jfc), Some(entry)) => jfc.entries.push_back(entry),
            (Some(jfc), None) => jfc.room += 1,
            (None, _) => {}
        }
    }
}

/// Local memory that has passed its checks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Buffer {
    spans: [Span; limits::SLICES as usize],
    count: u8,
    pub(super) len: u32,
}

impl Buffer {
    #[inline]
    pub(super) fn resolve(
        regions: &Regions,
        domain: DomainId,
        slices: &[Segment],
        needs: Access,
    ) -> Result<Self, Error> {
        Error::check_limit("slices per request", slices.len(), limits::SLICES)?;
        let mut buffer = Self::default();
        for &slice in slices.iter().filter(|slice| slice.len > 0) {
            let span = regions.resolve(domain, slice, needs).map_err(Error::Buffer)?;
            buffer.spans[usize::from(buffer.count)] = span;
            (buffer.count, buffer.len) = (buffer.count + 1, buffer.len.saturating_add(span.len));
        }
        Ok(buffer)
    }

    #[inline]
    pub(super) fn spans(&self) -> &[Span] {
        &self.spans[..self.count.into()]
    }
}

/// Numbers that peers cannot predict, from a keyed hash of a counter.
pub(super) struct Random {
    pub(super) secret: [u8; 16],
    pub(super) drawn: u64,
}

impl Random {
    pub(super) fn draw(&mut self) -> u32 {
        self.drawn += 1;
        let mut hasher = DefaultHasher::new();
        (self.secret, self.drawn).hash(&mut hasher);
        hasher.finish() as u32
    }
}
