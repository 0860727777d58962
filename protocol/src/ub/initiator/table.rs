//! Values by TASSN, with no hashing: each TASSN is chosen so that its low bits name a free place.

/// It holds fewer than 32,768 values.
#[derive(Debug)]
pub(super) struct Table<T> {
    /// A power of two of them, of which at least half are free.
    places: Vec<Option<(u16, T)>>,
    len: usize,
    last_tassn: u16,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { places: Vec::new(), len: 0, last_tassn: 0 }
    }
}

impl<T> Table<T> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn place_of(&self, tassn: u16) -> usize {
        usize::from(tassn) & self.places.len().wrapping_sub(1)
    }

    #[inline]
    pub(super) fn get(&self, tassn: u16) -> Option<&T> {
        let (own, value) = self.places.get(self.place_of(tassn))?.as_ref()?;
        (*own == tassn).then_some(value)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, tassn: u16) -> Option<&mut T> {
        let place = self.place_of(tassn);
        let (own, value) = self.places.get_mut(place)?.as_mut()?;
        (*own == tassn).then_some(value)
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.places.iter_mut().flatten().map(|(_, value)| value)
    }

    /// The TASSN for the next [`insert`](Self::insert).
    #[inline(always)]
    pub(super) fn free_tassn(&mut self) -> u16 {
        if 2 * self.len >= self.places.len() {
            self.grow();
        }
        loop {
            self.last_tassn = self.last_tassn.wrapping_add(1);
            if self.places[self.place_of(self.last_tassn)].is_none() {
                return self.last_tassn;
            }
        }
    }

    /// TASSNs that differ in their low bits also do in more of them.
    #[cold]
    fn grow(&mut self) {
        let places = (0..2 * self.places.len().max(1)).map(|_| None).collect();
        self.len = 0;
        for (tassn, value) in std::mem::replace(&mut self.places, places).into_iter().flatten() {
            self.insert(tassn, value);
        }
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, tassn: u16, value: T) {
        let place = self.place_of(tassn);
        self.places[place] = Some((tassn, value));
        self.len += 1;
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, tassn: u16) -> Option<T> {
        let place = self.place_of(tassn);
        let (_, value) = self.places.get_mut(place)?.take_if(|(own, _)| *own == tassn)?;
        self.len -= 1;
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ub::limits;

    #[test]
    fn values_keep_their_tassns_as_the_table_grows_and_the_numbers_wrap() {
        let (mut table, mut model) = (Table::default(), Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        assert_eq!((table.get(0).copied(), table.remove(7)), (None, None));
        for value in 0..300_000 {
            if model.len() < limits::ACCESSES as usize && random.u8(..10) < 6 {
                let tassn = table.free_tassn();
                assert_eq!(table.get(tassn), None);
                table.insert(tassn, value);
                model.push((tassn, value));
            } else if !model.is_empty() {
                let (tassn, value) = model.swap_remove(random.usize(..model.len()));
                assert_eq!(table.get_mut(tassn ^ 0x8000), None, "another with the same place");
                assert_eq!((table.remove(tassn), table.remove(tassn)), (Some(value), None));
            }
            assert_eq!(table.len(), model.len());
        }
        assert!(model.len() > 16_000 && table.values_mut().count() == model.len());
        assert!(model.iter().all(|(tassn, value)| table.get(*tassn) == Some(value)));
    }
}
