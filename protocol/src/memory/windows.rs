//! Memory windows: keys to a part of a region, which come and go without a registration.

use super::{Access, Denied, DomainId, Key, MAX_REGIONS, Regions, Registration, Segment, Span};
use crate::wire::roce::Qpn;

/// The two kinds of window in the InfiniBand specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowKind {
    /// Type 1. It serves every queue pair of its domain, and is closed by binding it to nothing.
    Domain,
    /// Type 2. It serves the queue pair that bound it, and is closed by invalidating its key.
    QueuePair,
}

/// What to open a window on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// The window's key from now on. Only its low byte may differ from the one before.
    pub window: Key,
    /// The region. It is not looked at if `len` is zero.
    pub region: Key,
    /// The first byte, in the region's addresses.
    pub address: u64,
    /// The number of bytes.
    pub len: u64,
    /// What peers may do, whatever the region itself allows them.
    pub access: Access,
    /// Whether peers call the first byte 0, and not `address`.
    pub zero_based: bool,
}

#[derive(Debug)]
pub(super) struct Window {
    kind: WindowKind,
    domain: DomainId,
    view: Option<View>,
}

#[derive(Clone, Copy, Debug)]
struct View {
    key: Key,
    binder: Qpn,
    region: u32,
    range: Registration,
}

/// The part of a window's key that never changes.
#[inline]
pub(super) fn number(key: Key) -> u32 {
    key.0 >> 8
}

impl Regions {
    /// Adds an unbound window, unless the table is full.
    pub(crate) fn insert_window(
        &mut self,
        domain: DomainId,
        kind: WindowKind,
        mut draw_key: impl FnMut() -> u32,
    ) -> Option<Key> {
        let is_free = |&key: &Key| {
            number(key) != 0
                && !self.windows.contains_key(&number(key))
                && (0..=0xFF).all(|tag| !self.has_key(Key(number(key) << 8 | tag)))
        };
        let mut draws = std::iter::repeat_with(|| Key(draw_key())).take(64);
        let key = draws.find(is_free).filter(|_| self.windows.len() < MAX_REGIONS)?;
        self.windows.insert(number(key), Window { kind, domain, view: None });
        Some(key)
    }

    pub(crate) fn remove_window(&mut self, key: Key) {
        self.set_view(key, None);
        self.windows.remove(&number(key));
    }

    pub(crate) fn bind(
        &mut self,
        domain: DomainId,
        binder: Qpn,
        binding: &Binding,
    ) -> Result<(), Denied> {
        let Binding { window: key, address, len, access, zero_based, .. } = *binding;
        let window = self.window(domain, key)?;
        let is_allowed = match window.kind {
            WindowKind::Domain => !zero_based,
            WindowKind::QueuePair => window.view.is_none() && len > 0,
        };
        if !is_allowed {
            return Err(Denied::Window);
        }
        let view = if len == 0 {
            None
        } else {
            let mut needs = Access::BIND;
            let lets_write = access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
            needs.set(Access::LOCAL_WRITE, lets_write);
            let (index, region) = self.find(domain, binding.region)?;
            let host_address = region.registration.locate(address, len, needs)?;
            let address = if zero_based { 0 } else { address };
            let range = Registration { domain, address, host_address, len, access };
            Some(View { key, binder, region: index, range })
        };
        self.set_view(key, view);
        Ok(())
    }

    /// Closes a type 2 window. A peer, which comes through the queue pair `by`, may close only
    /// what it can reach.
    pub(crate) fn invalidate(
        &mut self,
        domain: DomainId,
        key: Key,
        by: Option<Qpn>,
    ) -> Result<(), Denied> {
        let window = self.window(domain, key)?;
        let view = window.view.filter(|view| view.key == key).ok_or(Denied::Key)?;
        if window.kind == WindowKind::Domain || by.is_some_and(|by| by != view.binder) {
            return Err(Denied::Window);
        }
        self.set_view(key, None);
        Ok(())
    }

    /// Closes the windows that serve only this queue pair, whose number will be given out again.
    pub(crate) fn close_windows_of(&mut self, qpn: Qpn) {
        let views = self
            .windows
            .values()
            .filter(|window| window.kind == WindowKind::QueuePair)
            .filter_map(|window| window.view);
        for view in views.filter(|view| view.binder == qpn).collect::<Vec<_>>() {
            self.set_view(view.key, None);
        }
    }

    /// Like [`resolve`](Self::resolve) for the peer of `qpn`, which may also name a window.
    #[inline]
    pub(crate) fn resolve_for_peer(
        &self,
        domain: DomainId,
        qpn: Qpn,
        segment: Segment,
        needs: Access,
    ) -> Result<Span, Denied> {
        match self.resolve(domain, segment, needs) {
            Err(Denied::Key) => {}
            outcome => return outcome,
        }
        let window = self.window(domain, segment.key)?;
        let view = window.view.filter(|view| view.key == segment.key && self.is_open(view.region));
        let view = view.ok_or(Denied::Key)?;
        if window.kind == WindowKind::QueuePair && view.binder != qpn {
            return Err(Denied::Window);
        }
        let host_address = view.range.locate(segment.address, segment.len.into(), needs)?;
        Ok(Span { host_address, len: segment.len, region: view.region })
    }

    fn window(&self, domain: DomainId, key: Key) -> Result<&Window, Denied> {
        self.windows.get(&number(key)).filter(|window| window.domain == domain).ok_or(Denied::Key)
    }

    fn set_view(&mut self, key: Key, view: Option<View>) {
        let Some(window) = self.windows.get_mut(&number(key)) else { return };
        let old = std::mem::replace(&mut window.view, view);
        view.iter().for_each(|new| self.attach_window(new.region));
        old.iter().for_each(|old| self.detach_window(old.region));
    }
}
