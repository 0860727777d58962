//! The table of registered regions.

use rustc_hash::FxHashMap;
use slab::Slab;

use super::windows::{self, Window};
use super::{Access, DomainId, Key, Segment, Span};
use crate::index::Index;

/// The most regions on one device, and also the most windows.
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
    /// The window is bound and must not be, or the reverse, or is another queue pair's.
    #[error("the window's kind or binding does not allow this")]
    Window,
}

impl Registration {
    /// The host address of `len` bytes at `address`, if they lie inside and `needs` is allowed.
    #[inline]
    pub(super) fn locate(&self, address: u64, len: u64, needs: Access) -> Result<u64, Denied> {
        if !self.access.contains(needs) {
            return Err(Denied::Rights);
        }
        let offset = address.checked_sub(self.address).ok_or(Denied::Bounds)?;
        if offset > self.len || len > self.len - offset {
            return Err(Denied::Bounds);
        }
        Ok(self.host_address + offset)
    }
}

#[derive(Debug)]
pub(super) struct Region {
    key: Key,
    pub(super) registration: Registration,
    /// The windows that are bound to it. Each also counts as a pin.
    windows: usize,
    state: State,
    /// Posted work that names the region. Its index is not reused while any remains.
    pins: usize,
}

impl Region {
    #[inline(always)]
    fn is_unused(&self) -> bool {
        self.state != State::Open && self.pins == 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Open,
    /// The key is dead, but posted work may finish.
    Retiring,
    /// Even posted work must keep off.
    Revoked,
}

/// The regions of one endpoint, which its protocols share.
#[derive(Debug, Default)]
pub struct Regions {
    regions: Slab<Region>,
    by_key: Index<Key, usize>,
    /// By [`windows::number`].
    pub(super) windows: FxHashMap<u32, Window>,
    released: Vec<Registration>,
    open_to_peers: usize,
    /// Those that are revoked, and that posted work still names.
    revoked: usize,
}

impl Regions {
    /// Adds a region under the first unused key that `draw_key` gives, unless the table is full.
    pub fn insert(
        &mut self,
        registration: Registration,
        mut draw_key: impl FnMut() -> u32,
    ) -> Option<Key> {
        if self.regions.len() >= MAX_REGIONS {
            return None;
        }
        // Zero is what a caller who forgot the key passes.
        let mut draws = std::iter::repeat_with(|| Key(draw_key())).take(64);
        let key = draws.find(|&key| {
            key.0 != 0 && !self.has_key(key) && !self.windows.contains_key(&windows::number(key))
        })?;
        self.open(key, registration);
        Some(key)
    }

    fn open(&mut self, key: Key, registration: Registration) {
        self.open_to_peers += usize::from(registration.access.intersects(Access::REMOTE));
        let region = Region { key, registration, windows: 0, state: State::Open, pins: 0 };
        self.by_key.insert(key, self.regions.insert(region));
    }

    pub(super) fn has_key(&self, key: Key) -> bool {
        self.by_key.contains(key)
    }

    /// Gives a key a new meaning. Posted work survives a change of rights, and no other.
    pub(crate) fn replace(&mut self, key: Key, new: Registration) -> Result<(), Denied> {
        let index = self.by_key.get(key).ok_or(Denied::Key)?;
        let Region { registration: old, state, windows, .. } = &mut self.regions[index];
        if *state != State::Open {
            return Err(Denied::Key);
        }
        if *windows > 0 {
            return Err(Denied::Window);
        }
        let place = |of: &Registration| (of.domain, of.address, of.host_address, of.len);
        if place(old) == place(&new) {
            self.open_to_peers -= usize::from(old.access.intersects(Access::REMOTE));
            self.open_to_peers += usize::from(new.access.intersects(Access::REMOTE));
            *old = new;
        } else {
            self.revoke(key);
            self.open(key, new);
        }
        Ok(())
    }

    /// Kills the key. The region is never touched again.
    pub fn revoke(&mut self, key: Key) {
        self.close(key, State::Revoked);
    }

    /// Kills the key. The region comes out of `poll_released` once posted work is done with it.
    pub(crate) fn retire(&mut self, key: Key) {
        self.close(key, State::Retiring);
    }

    fn close(&mut self, key: Key, state: State) {
        if let Some(index) = self.by_key.get(key) {
            let region = &mut self.regions[index];
            let was_open = region.state == State::Open;
            self.open_to_peers -=
                usize::from(was_open && region.registration.access.intersects(Access::REMOTE));
            self.revoked += usize::from(state == State::Revoked && region.state != state);
            region.state = region.state.max(state);
            self.remove_if_unused(index);
        }
    }

    #[inline(always)]
    fn remove_if_unused(&mut self, index: usize) {
        if self.regions[index].is_unused() {
            self.remove(index);
        }
    }

    #[cold]
    fn remove(&mut self, index: usize) {
        let region = self.regions.remove(index);
        // The key may have passed to a replacement.
        if self.by_key.get(region.key) == Some(index) {
            self.by_key.remove(region.key);
        }
        self.revoked -= usize::from(region.state == State::Revoked);
        if region.state == State::Retiring {
            self.released.push(region.registration);
        }
    }

    #[inline]
    pub(crate) fn has_released(&self) -> bool {
        !self.released.is_empty()
    }

    pub(crate) fn poll_released(&mut self) -> Option<Registration> {
        self.released.pop()
    }

    pub(crate) fn is_open_to_peers(&self) -> bool {
        self.open_to_peers > 0
    }

    /// Whether unfinished work names the region.
    pub fn is_pinned(&self, key: Key) -> bool {
        let index = self.by_key.get(key);
        index.is_some_and(|index| self.regions[index].pins > 0)
    }

    pub(crate) fn has_windows(&self, key: Key) -> bool {
        self.by_key.get(key).is_some_and(|index| self.regions[index].windows > 0)
    }

    /// The open region that `key` names in `domain`, with its index.
    #[inline(always)]
    pub(super) fn find(&self, domain: DomainId, key: Key) -> Result<(u32, &Region), Denied> {
        let index = self.by_key.get(key).ok_or(Denied::Key)?;
        let region = &self.regions[index];
        let is_reachable = region.registration.domain == domain && region.state == State::Open;
        if is_reachable { Ok((index as u32, region)) } else { Err(Denied::Key) }
    }

    /// Checks key, domain, rights and bounds, and finds the host memory that `segment` names.
    #[inline(always)]
    pub(crate) fn resolve(
        &self,
        domain: DomainId,
        Segment { address, len, key }: Segment,
        needs: Access,
    ) -> Result<Span, Denied> {
        let (index, region) = self.find(domain, key)?;
        let host_address = region.registration.locate(address, len.into(), needs)?;
        Ok(Span { host_address, len, region: index })
    }

    pub(super) fn is_open(&self, index: u32) -> bool {
        self.regions[index as usize].state == State::Open
    }

    pub(super) fn attach_window(&mut self, index: u32) {
        let region = &mut self.regions[index as usize];
        (region.windows, region.pins) = (region.windows + 1, region.pins + 1);
        self.open_to_peers += 1;
    }

    pub(super) fn detach_window(&mut self, index: u32) {
        let region = &mut self.regions[index as usize];
        (region.windows, region.pins) = (region.windows - 1, region.pins - 1);
        self.open_to_peers -= 1;
        self.remove_if_unused(index as usize);
    }

    #[inline(always)]
    pub(crate) fn pin(&mut self, spans: &[Span]) {
        each(spans, |index| self.regions[index].pins += 1);
    }

    #[inline(always)]
    pub(crate) fn unpin(&mut self, spans: &[Span]) {
        each(
            spans,
            #[inline(always)]
            |index| {
                let region = &mut self.regions[index];
                region.pins -= 1;
                if region.is_unused() {
                    self.remove(index);
                }
            },
        );
    }

    /// Whether pinned spans may still be touched.
    #[inline(always)]
    pub(crate) fn are_usable(&self, spans: &[Span]) -> bool {
        let is_usable = |span: &Span| self.regions[span.region as usize].state != State::Revoked;
        self.revoked == 0 || spans.iter().all(is_usable)
    }
}

/// Visits the region of each span, in straight code for the usual single one.
#[inline(always)]
fn each(spans: &[Span], mut visit: impl FnMut(usize)) {
    match spans {
        [only] => visit(only.region as usize),
        _ => spans.iter().for_each(|span| visit(span.region as usize)),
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
