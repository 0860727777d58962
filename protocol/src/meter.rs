//! What each connection and each of its paths has done. Nothing is kept until somebody asks.

use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::congestion::Departure;
use crate::delivery::Ledger;
use crate::multipath::PathId;

/// What a reliable connection has sent on one path. A READ counts with the responses that it asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PathMeter {
    /// Data packets, resent ones included.
    pub packets: u64,
    /// Their payload.
    pub bytes: u64,
    /// Packets that were given up as lost on this path, and so resent on any.
    pub lost: u64,
    /// Packets that the peer has reported as ECN-marked.
    pub marked: u64,
    /// The latest round trip that was timed.
    pub rtt: Option<Duration>,
}

/// One connection, since metering began.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Metered<C> {
    /// The number of its queue pair or channel.
    pub number: u32,
    /// The peer's address, and the number there. UD has none.
    pub peer: Option<(IpAddr, u32)>,
    /// The route of a queue pair, or the link of a channel.
    pub way: Option<u32>,
    /// The congestion window, in packets.
    pub window: Option<u32>,
    /// The smoothed round trip.
    pub rtt: Option<Duration>,
    /// Its share of its device's counters.
    pub counters: C,
    /// The paths that it has used. One may come twice, for requests and for responses.
    pub paths: Vec<(PathId, PathMeter)>,
}

/// How many connections to read, the busiest first.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    /// At all.
    pub connections: usize,
    /// With their paths.
    pub with_paths: usize,
}

/// A struct of counters.
#[doc(hidden)]
pub trait Totals: Copy + Default {
    /// Adds what has been counted from `before` to `after`.
    fn add_change(&mut self, before: &Self, after: &Self);
}

/// Defines a struct of documented `u64` counters that can be listed by name.
#[doc(hidden)]
#[macro_export]
macro_rules! counters {
    ($(#[$meta:meta])* pub struct $name:ident { $($(#[doc = $doc:literal])* $field:ident,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[doc = $doc])* pub $field: u64,)*
        }

        impl $crate::meter::Totals for $name {
            fn add_change(&mut self, before: &Self, after: &Self) {
                $(self.$field += after.$field - before.$field;)*
            }
        }

        impl $name {
            /// Each counter's name, and what it counts.
            pub const MEANINGS: &[(&str, &str)] =
                &[$((stringify!($field), concat!($($doc),*).trim_ascii())),*];

            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($field), self.$field)),*].into_iter()
            }
        }
    };
}

/// Divides a device's counters among its connections, by whose turn it was when they moved. So the
/// code that counts knows nothing of it, and a run of packets for one connection costs nothing.
#[derive(Debug, Default)]
pub(crate) struct Shares<C>(Option<Box<Book<C>>>);

#[derive(Debug)]
struct Book<C> {
    /// Whose turn it is, and the device's counters when that began.
    turn: (Option<usize>, C),
    by_index: FxHashMap<usize, C>,
}

impl<C: Totals> Shares<C> {
    pub(crate) fn start(&mut self) {
        let turn = (None, C::default());
        self.0.get_or_insert_with(|| Box::new(Book { turn, by_index: FxHashMap::default() }));
    }

    /// What is counted from now on belongs to this connection, or to none.
    #[inline]
    pub(crate) fn turn_to(&mut self, index: impl Into<Option<usize>>, totals: &C) {
        if let Some(book) = &mut self.0
            && let index = index.into()
            && book.turn.0 != index
        {
            book.pass(index, totals);
        }
    }

    pub(crate) fn forget(&mut self, index: usize, totals: &C) {
        self.turn_to(None, totals);
        self.0.iter_mut().for_each(|book| _ = book.by_index.remove(&index));
    }

    /// The shares of the `most` among `indices` that have the highest `activity`, and how many there are in all.
    pub(crate) fn busiest(
        &mut self,
        totals: &C,
        (indices, most): (impl Iterator<Item = usize>, usize),
        activity: impl Fn(&C) -> u64,
    ) -> (Vec<(usize, C)>, usize) {
        self.turn_to(None, totals);
        let share = |index| self.0.as_ref().and_then(|book| book.by_index.get(&index));
        let mut all = Vec::from_iter(
            indices.map(|index| (std::cmp::Reverse(share(index).map_or(0, &activity)), index)),
        );
        all.sort_unstable();
        let chosen = all.iter().take(most);
        let chosen = chosen.map(|&(_, index)| (index, share(index).copied().unwrap_or_default()));
        (chosen.collect(), all.len())
    }
}

impl<C: Totals> Book<C> {
    #[inline(never)]
    fn pass(&mut self, next: Option<usize>, totals: &C) {
        if let (Some(index), before) = &self.turn {
            self.by_index.entry(*index).or_default().add_change(before, totals);
        }
        self.turn = (next, *totals);
    }
}

/// A ledger's paths, by their numbers.
#[derive(Debug, Default)]
#[expect(clippy::box_collection, reason = "one that is off should take a single word")]
pub(crate) struct PathMeters(Option<Box<Vec<PathMeter>>>);

impl PathMeters {
    /// Has `count` change a path's meter, if they are on.
    #[inline(always)]
    pub(crate) fn note(&mut self, path: PathId, count: impl FnOnce(&mut PathMeter)) {
        if let Some(all) = &mut self.0 {
            let index = usize::from(path.0);
            if index >= all.len() {
                all.resize(index + 1, PathMeter::default());
            }
            count(&mut all[index]);
        }
    }

    #[inline]
    pub(crate) fn on_departure(&mut self, departure: &Departure) {
        self.note(departure.path, |meter| {
            meter.packets += u64::from(departure.packets);
            meter.bytes += u64::from(departure.bytes);
        });
    }
}

impl Ledger {
    pub(crate) fn meter_if(&mut self, is_wanted: bool) {
        if is_wanted {
            self.meters.0.get_or_insert_default();
        }
    }

    pub(crate) fn metered_paths(&self) -> impl Iterator<Item = (PathId, PathMeter)> {
        let all = (0..=u8::MAX).map(PathId).zip(self.meters.0.iter().flat_map(|all| &**all));
        all.filter(|(_, meter)| meter.packets > 0).map(|(path, meter)| (path, *meter))
    }
}
