//! A queue of posted work with its scatter-gather lists. It allocates only when created.

use std::collections::VecDeque;

use super::{Capacity, Error, Failure, limits};
use crate::memory::{Access, DomainId, Regions, Segment, Span};

#[derive(Clone, Copy, Debug)]
pub(super) struct Work<T> {
    pub(super) id: u64,
    pub(super) len: u32,
    /// What was found wrong when it was posted, to be reported when its turn comes.
    pub(super) flaw: Option<Failure>,
    /// Its place in the side tables.
    pub(super) slot: u32,
    span_count: u8,
    pub(super) detail: T,
}

impl<T> Work<T> {
    #[inline(always)]
    fn add(
        &mut self,
        regions: &Regions,
        (domain, segment, needs): (DomainId, Segment, Access),
        spans: &mut [Span],
    ) {
        if segment.len == 0 {
            return;
        }
        self.len = self.len.saturating_add(segment.len);
        match regions.resolve(domain, segment, needs) {
            Ok(span) => {
                spans[usize::from(self.span_count)] = span;
                self.span_count += 1;
            }
            Err(denied) => self.flaw = Some(Failure::LocalBuffer(denied)),
        }
    }
}

#[derive(Debug)]
pub(super) struct WorkQueue<T> {
    entries: VecDeque<Work<T>>,
    spans: Box<[Span]>,
    next_slot: u32,
    capacity: Capacity,
    domain: DomainId,
    /// Fewer entries than this are worth one event.
    pub(super) low_water: u32,
}

impl<T: Copy> WorkQueue<T> {
    pub(super) fn new(domain: DomainId, capacity: Capacity) -> Result<Self, Error> {
        Error::check_limit("queue depth", capacity.depth, limits::QUEUE_DEPTH)?;
        Error::check_limit("segments per request", capacity.segments, limits::SEGMENTS)?;
        Ok(Self {
            entries: VecDeque::with_capacity(capacity.depth as usize),
            spans: vec![Span::default(); (capacity.depth * capacity.segments) as usize].into(),
            next_slot: 0,
            capacity,
            domain,
            low_water: 0,
        })
    }

    pub(super) fn capacity(&self) -> Capacity {
        self.capacity
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline(always)]
    pub(super) fn iter_from(&self, index: usize) -> impl Iterator<Item = &Work<T>> {
        self.entries.range(index..)
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<&Work<T>> {
        self.entries.get(index)
    }

    #[inline(always)]
    pub(super) fn spans(&self, work: &Work<T>) -> &[Span] {
        &self.spans[(work.slot * self.capacity.segments) as usize..][..work.span_count.into()]
    }

    /// Appends work, and pins its regions. A bad segment is no error yet, but a `flaw`.
    #[inline(always)]
    pub(super) fn push(
        &mut self,
        regions: &mut Regions,
        id: u64,
        segments: &[Segment],
        needs: Access,
        detail: T,
    ) -> Result<&mut Work<T>, Error> {
        Error::check_limit("segments per request", segments.len(), self.capacity.segments)?;
        if self.len() == self.capacity.depth as usize {
            return Err(Error::QueueFull);
        }
        let slot = self.next_slot;
        self.next_slot = if slot + 1 == self.capacity.depth { 0 } else { slot + 1 };
        let mut work = Work { id, len: 0, flaw: None, slot, span_count: 0, detail };
        let spans = &mut self.spans[(slot * self.capacity.segments) as usize..];
        match segments {
            // Straight code for the usual request.
            &[only] => work.add(regions, (self.domain, only, needs), spans),
            _ => {
                for &segment in segments {
                    work.add(regions, (self.domain, segment, needs), spans);
                }
            }
        }
        regions.pin(&spans[..work.span_count.into()]);
        Ok(self.entries.push_back_mut(work))
    }

    /// Removes the oldest work. Its spans stay pinned, and readable until the next push.
    #[inline]
    pub(super) fn take(&mut self) -> Option<Work<T>> {
        self.entries.pop_front()
    }

    /// Removes the oldest work, and unpins its regions.
    #[inline(always)]
    pub(super) fn pop(&mut self, regions: &mut Regions) -> Option<Work<T>> {
        let work = self.take()?;
        regions.unpin(self.spans(&work));
        Some(work)
    }

    /// The same for as long as `is_done` holds. Returns how many.
    #[inline(always)]
    pub(super) fn pop_while(
        &mut self,
        regions: &mut Regions,
        is_done: impl Fn(&Work<T>) -> bool,
    ) -> usize {
        let mut count = 0;
        for work in &self.entries {
            if !is_done(work) {
                break;
            }
            regions.unpin(self.spans(work));
            count += 1;
        }
        if count > 0 {
            self.entries.drain(..count);
        }
        count
    }

    /// Removes all work without a trace, and says how much that was.
    pub(super) fn clear(&mut self, regions: &mut Regions) -> usize {
        self.pop_while(regions, |_| true)
    }
}

impl WorkQueue<()> {
    #[inline]
    pub(super) fn has_just_run_low(&mut self) -> bool {
        let is_low = self.len() < self.low_water as usize;
        if is_low {
            self.low_water = 0;
        }
        is_low
    }

    #[inline]
    pub(super) fn push_receive(
        &mut self,
        regions: &mut Regions,
        id: u64,
        segments: &[Segment],
    ) -> Result<(), Error> {
        self.push(regions, id, segments, Access::LOCAL_WRITE, ()).map(drop)
    }
}
