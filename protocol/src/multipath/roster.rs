//! A connection's paths, less those that sit out because they have lost packets.
//!
//! They sit out turns and not time. So trying a dead one again costs a small share of the packets,
//! whatever the rate and the round trip.

use super::PathId;
use crate::plugin::{Error, Parameters};

/// The turns that a path sits out after one loss, and after more in a row.
const PENALTIES: [u8; 2] = [48, 255];

#[derive(Clone, Copy, Debug, Default)]
struct Standing {
    turns_out: u8,
    strikes: u8,
}

#[derive(Debug)]
pub(super) struct Roster {
    home: PathId,
    /// The paths from `home` on, less one.
    last: u8,
    cursor: u8,
    /// The paths that have delivered last, each for one use. The first `proven_count` count.
    proven: [PathId; 4],
    proven_count: u8,
    random: fastrand::Rng,
    /// By path. Most connections never need it.
    standings: Option<Box<[Standing; 256]>>,
}

/// The parameter `count`.
pub(super) fn path_count(parameters: &mut Parameters<'_>) -> Result<u16, Error> {
    Ok(parameters.number("count", 256.0, 1.0..=256.0)? as u16)
}

impl Roster {
    pub(super) fn new(home: PathId, count: u16) -> Self {
        let last = (count.clamp(1, 256) - 1) as u8;
        Self {
            home,
            last,
            cursor: last,
            proven: [home; _],
            proven_count: 0,
            random: fastrand::Rng::with_seed(home.0.into()),
            standings: None,
        }
    }

    /// The next in turn. Switches hash them, so their order is as good as shuffled.
    #[inline]
    pub(super) fn next(&mut self) -> PathId {
        self.first_fit(|roster| {
            roster.cursor = if roster.cursor == roster.last { 0 } else { roster.cursor + 1 };
            roster.cursor
        })
    }

    #[inline]
    pub(super) fn draw(&mut self) -> PathId {
        self.first_fit(|roster| roster.random.u8(..=roster.last))
    }

    /// The path that has delivered last, unless that has been used or has failed since.
    pub(super) fn proven(&mut self) -> Option<PathId> {
        self.proven_count = self.proven_count.checked_sub(1)?;
        let path = self.proven[0];
        self.proven.rotate_left(1);
        Some(path).filter(|&path| self.standings.is_none() || self.standing(path).turns_out == 0)
    }

    /// If all that it tries sit out, the last must do.
    #[inline(always)]
    fn first_fit(&mut self, mut candidate: impl FnMut(&mut Self) -> u8) -> PathId {
        let mut path = self.home;
        for _ in 0..=self.last {
            path = PathId(self.home.0.wrapping_add(candidate(self)));
            match self.standings.as_mut().map(|all| &mut all[usize::from(path.0)].turns_out) {
                Some(turns @ 1..) => *turns -= 1,
                _ => break,
            }
        }
        path
    }

    fn standing(&mut self, path: PathId) -> &mut Standing {
        &mut self.standings.get_or_insert_with(|| Box::new([Standing::default(); _]))
            [usize::from(path.0)]
    }

    /// It works. If it has a queue, it sits out one turn.
    #[inline]
    pub(super) fn on_arrival(&mut self, path: PathId, has_met_queue: bool) {
        if !has_met_queue {
            let [first, second, third, _] = self.proven;
            (self.proven, self.proven_count) =
                ([path, first, second, third], (self.proven_count + 1).min(4));
        }
        if has_met_queue || self.standings.is_some() {
            let standing = self.standing(path);
            // A packet from before its death may come after the news of it.
            standing.turns_out = standing.turns_out.max(has_met_queue.into());
            standing.strikes = 0;
        }
    }

    pub(super) fn on_loss(&mut self, path: PathId) {
        let standing = self.standing(path);
        if standing.turns_out <= 1 {
            standing.turns_out = PENALTIES[usize::from(standing.strikes)];
            standing.strikes = (standing.strikes + 1).min(PENALTIES.len() as u8 - 1);
        }
    }

    pub(super) fn forget(&mut self) {
        (self.standings, self.proven_count) = (None, 0);
    }
}
