//! A hash map for the keys that packets carry, which mostly repeat the one before.

use std::cell::Cell;
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// It remembers its latest hit. A predicted branch then stands in for a chain of dependent loads.
#[derive(Debug)]
pub(crate) struct Index<K: Copy, V: Copy> {
    map: FxHashMap<K, V>,
    latest: Cell<Option<(K, V)>>,
}

impl<K: Copy, V: Copy> Default for Index<K, V> {
    fn default() -> Self {
        Self { map: FxHashMap::default(), latest: Cell::new(None) }
    }
}

impl<K: Copy + Eq + Hash, V: Copy> Index<K, V> {
    pub(crate) fn len(&self) -> usize {
        self.map.len()
    }

    #[inline(always)]
    pub(crate) fn get(&self, key: K) -> Option<V> {
        match self.latest.get() {
            Some((latest, value)) if latest == key => Some(value),
            _ => self.look_up(key),
        }
    }

    #[inline]
    fn look_up(&self, key: K) -> Option<V> {
        self.map.get(&key).copied().inspect(|&value| self.latest.set(Some((key, value))))
    }

    pub(crate) fn contains(&self, key: K) -> bool {
        self.map.contains_key(&key)
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        self.latest.set(None);
        self.map.insert(key, value);
    }

    pub(crate) fn remove(&mut self, key: K) {
        self.latest.set(None);
        self.map.remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_hit_outlives_neither_its_removal_nor_its_replacement() {
        let mut index = Index::default();
        for value in ['a', 'b'] {
            index.insert(1, value);
            assert_eq!([1, 2, 1].map(|key| index.get(key)), [Some(value), None, Some(value)]);
        }
        index.remove(1);
        assert_eq!(index.get(1), None);
    }
}
