//! The table of registered regions.

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{Access, DomainId, Key, Segment, Span};

/// The most regions on one device.
pub const MAX_REGIONS: usize = 1 << 20;

/// A range of host memory to open to a protection domain.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    /// Whose queue pairs may reach it.
    pub domain: DomainId,
    /// The address by which requests name its first byte.
    pub address: u64,
    /// The address by which [`Memory`](super::Memory) knows its first byte.
    pub host_address: u64,
    /// The number of bytes.
    pub len: u64,
    /// What may be done to it.
    pub access: Access,
}

/// Why an access was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Denied {
    /// No region of the queue pair's domain has that key.
    #[error("the key names no region of this protection domain")]
    Key,
    /// The range sticks out of the region.
    #[error("the range lies outside the region")]
    Bounds,
    /// The region was not registered for this operation.
    #[error("the region does not allow this operation")]
    Rights,
}

#[derive(Debug)]
struct Region {
    key: Key,
    registration: Registration,
    state: State,
    /// Posted work that names the region. Its index is not reused while any remains.
    pins: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Open,
    /// The key is dead, but posted work may finish.
    Retiring,
    /// Even posted work must keep off.
    Revoked,
}

#[derive(Debug, Default)]
pub(crate) struct Regions {
    regions: Slab<Region>,
    by_key: FxHashMap<Key, usize>,
    released: Vec<Registration>,
    open_to_peers: usize,
}

impl Regions {
    /// Adds a region under the first unused key that `draw_key` gives, unless the table is full.
    pub(crate) fn insert(
        &mut self,
        registration: Registration,
        mut draw_key: impl FnMut() -> u32,
    ) -> Option<Key> {
        if self.regions.len() >= MAX_REGIONS {
            return None;
        }
        // Zero is what a caller who forgot the key passes.
        let mut draws = std::iter::repeat_with(|| Key(draw_key())).take(64);
        let key = draws.find(|key| key.0 != 0 && !self.by_key.contains_key(key))?;
        self.open_to_peers += usize::from(registration.access.intersects(Access::REMOTE));
        let (state, pins) = (State::Open, 0);
        let index = self.regions.insert(Region { key, registration, state, pins });
        self.by_key.insert(key, index);
        Some(key)
    }

    /// Kills the key. The region is never touched again.
    pub(crate) fn revoke(&mut self, key: Key) {
        self.close(key, State::Revoked);
    }

    /// Kills the key. The region comes out of `poll_released` once posted work is done with it.
    pub(crate) fn retire(&mut self, key: Key) {
        self.close(key, State::Retiring);
    }

    fn close(&mut self, key: Key, state: State) {
        if let Some(&index) = self.by_key.get(&key) {
            let region = &mut self.regions[index];
            let was_open = region.state == State::Open;
            self.open_to_peers -=
                usize::from(was_open && region.registration.access.intersects(Access::REMOTE));
            region.state = region.state.max(state);
            self.remove_if_unused(index);
        }
    }

    #[inline]
    fn remove_if_unused(&mut self, index: usize) {
        let Region { state, pins, .. } = self.regions[index];
        if pins == 0 && state != State::Open {
            let region = self.regions.remove(index);
            self.by_key.remove(&region.key);
            if state == State::Retiring {
                self.released.push(region.registration);
            }
        }
    }

    pub(crate) fn poll_released(&mut self) -> Option<Registration> {
        self.released.pop()
    }

    pub(crate) fn is_open_to_peers(&self) -> bool {
        self.open_to_peers > 0
    }

    pub(crate) fn is_pinned(&self, key: Key) -> bool {
        let index = self.by_key.get(&key);
        index.is_some_and(|&index| self.regions[index].pins > 0)
    }

    /// Checks key, domain, rights and bounds, and finds the host memory that `segment` names.
    #[inline]
    pub(crate) fn resolve(
        &self,
        domain: DomainId,
        segment: Segment,
        needs: Access,
    ) -> Result<Span, Denied> {
        let index = *self.by_key.get(&segment.key).ok_or(Denied::Key)?;
        let Region { registration: region, state, .. } = &self.regions[index];
        if region.domain != domain || *state != State::Open {
            return Err(Denied::Key);
        }
        if !region.access.contains(needs) {
            return Err(Denied::Rights);
        }
        let offset = segment.address.checked_sub(region.address);
        let offset = offset.ok_or(Denied::Bounds)?;
        if offset > region.len || u64::from(segment.len) > region.len - offset {
            return Err(Denied::Bounds);
        }
        Ok(Span {
            host_address: region.host_address + offset,
            len: segment.len,
            region: index as u32,
        })
    }

    #[inline]
    pub(crate) fn pin(&mut self, spans: &[Span]) {
        for span in spans {
            self.regions[span.region as usize].pins += 1;
        }
    }

    #[inline]
    pub(crate) fn unpin(&mut self, spans: &[Span]) {
        for span in spans {
            self.regions[span.region as usize].pins -= 1;
            self.remove_if_unused(span.region as usize);
        }
    }

    /// Whether pinned spans may still be touched.
    #[inline]
    pub(crate) fn are_usable(&self, spans: &[Span]) -> bool {
        spans.iter().all(|span| self.regions[span.region as usize].state != State::Revoked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOMAIN: DomainId = DomainId(1);

    fn table(address: u64) -> (Regions, Key) {
        let mut regions = Regions::default();
        let registration = Registration {
            domain: DOMAIN,
            address,
            host_address: 5000,
            len: 100,
            access: Access::REMOTE_READ,
        };
        let key = regions.insert(registration, || 7).unwrap();
        (regions, key)
    }

    #[test]
    fn bounds_are_exact_and_do_not_wrap() {
        for base in [1000, u64::MAX - 101] {
            let (regions, key) = table(base);
            let resolve = |address, len| {
                let span =
                    regions.resolve(DOMAIN, Segment { address, len, key }, Access::REMOTE_READ);
                span.map(|span| span.host_address)
            };
            assert_eq!(resolve(base, 100), Ok(5000));
            assert_eq!(resolve(base + 99, 1), Ok(5099));
            for (address, len) in
                [(base, 101), (base - 1, 1), (base + 100, 1), (u64::MAX, 2), (base + 1, u32::MAX)]
            {
                assert_eq!(resolve(address, len), Err(Denied::Bounds));
            }
        }
    }

    #[test]
    fn a_retired_region_can_still_be_revoked() {
        let (mut regions, key) = table(0);
        let spans = [regions
            .resolve(DOMAIN, Segment { address: 0, len: 1, key }, Access::empty())
            .unwrap()];
        regions.pin(&spans);
        regions.retire(key);
        assert!(regions.is_pinned(key));
        regions.revoke(key);
        assert!(!regions.are_usable(&spans) && !regions.is_open_to_peers());
    }

    #[test]
    fn a_retired_region_is_released_only_after_its_last_use() {
        let (mut regions, key) = table(0);
        let segment = Segment { address: 0, len: 1, key };
        let spans = [regions.resolve(DOMAIN, segment, Access::empty()).unwrap()];
        regions.pin(&spans);
        regions.retire(key);
        assert_eq!(regions.resolve(DOMAIN, segment, Access::empty()), Err(Denied::Key));
        assert!(regions.are_usable(&spans));
        assert!(regions.poll_released().is_none());
        regions.unpin(&spans);
        assert_eq!(regions.poll_released().unwrap().host_address, 5000);
    }
}
