//! A device's memory regions and windows.

use super::Device;
use crate::memory::{Denied, DomainId, Key, MAX_REGIONS, Regions, Registration, WindowKind};
use crate::roce::Error;

impl Device {
    /// Its regions, for a [`ub::Device`](crate::ub::Device) to share.
    #[inline]
    pub fn regions(&mut self) -> &mut Regions {
        &mut self.shared.regions
    }

    /// Whether peers may reach any region.
    pub fn is_open_to_peers(&self) -> bool {
        self.shared.regions.is_open_to_peers()
    }

    /// Registers a region. Its key comes from `draw_key`, which peers must not be able to predict.
    pub fn register(
        &mut self,
        registration: Registration,
        draw_key: impl FnMut() -> u32,
    ) -> Result<Key, Error> {
        let key = self.shared.regions.insert(registration, draw_key);
        key.ok_or(too_many("memory regions"))
    }

    /// Deregisters a region at once. Posted work that still needs it fails.
    pub fn revoke(&mut self, key: Key) {
        self.shared.regions.revoke(key);
    }

    /// Closes a region to peers and to new work, but lets posted work finish. Its memory must stay
    /// until [`poll_released`](Self::poll_released) returns it.
    pub fn retire(&mut self, key: Key) {
        self.shared.regions.retire(key);
    }

    /// A retired region that will never be touched again.
    #[inline]
    pub fn poll_released(&mut self) -> Option<Registration> {
        self.shared.regions.poll_released()
    }

    /// Whether [`poll_released`](Self::poll_released) has one.
    #[inline]
    pub fn has_released(&self) -> bool {
        self.shared.regions.has_released()
    }

    /// Whether unfinished work names the region.
    pub fn is_in_use(&self, key: Key) -> bool {
        self.shared.regions.is_pinned(key)
    }

    /// Gives a region's key a new meaning. Posted work survives a change of rights, and no other.
    pub fn reregister(&mut self, key: Key, registration: Registration) -> Result<(), Error> {
        self.shared.regions.replace(key, registration).map_err(|denied| match denied {
            Denied::Window => Error::Bound,
            _ => Error::Unknown("memory region"),
        })
    }

    /// Whether a window is bound to the region. If the region goes, such a window opens on nothing.
    pub fn has_windows(&self, key: Key) -> bool {
        self.shared.regions.has_windows(key)
    }

    /// Creates a window, which [`Verb::Bind`](crate::roce::Verb::Bind) opens. Its first key comes
    /// from `draw_key`, like a region's.
    pub fn create_window(
        &mut self,
        domain: DomainId,
        kind: WindowKind,
        draw_key: impl FnMut() -> u32,
    ) -> Result<Key, Error> {
        self.shared.regions.insert_window(domain, kind, draw_key).ok_or(too_many("memory windows"))
    }

    /// Destroys the window that has or had this key.
    pub fn destroy_window(&mut self, key: Key) {
        self.shared.regions.remove_window(key);
    }
}

fn too_many(what: &'static str) -> Error {
    Error::Limit { what, asked: MAX_REGIONS as u64 + 1, limit: MAX_REGIONS as u32 }
}
