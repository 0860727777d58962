//! Of two random paths, the one with the lower round trip, as UCCL chooses.

use std::hint::select_unpredictable;
use std::sync::Arc;
use std::time::Duration;

use super::roster::{Roster, path_count};
use super::{Chooser, PathId, Policy};
use crate::Instant;
use crate::plugin::{Error, Parameters};

/// Round trips are kept only from this many samples on, so that a quiet connection stays small.
const SAMPLES_TO_START: u8 = 4;

#[derive(Debug)]
struct TwoChoice {
    count: u16,
}

#[derive(Debug)]
struct Better {
    roster: Roster,
    /// By path, in nanoseconds. One that has not been timed has 0, and so gets tried.
    rtts: Option<Box<[u32; 256]>>,
    latest_rtt: u32,
    samples: u8,
}

pub(super) fn build(parameters: &mut Parameters<'_>) -> Result<Arc<dyn Policy>, Error> {
    Ok(Arc::new(TwoChoice { count: path_count(parameters)? }))
}

impl Policy for TwoChoice {
    fn reorders(&self) -> bool {
        true
    }

    fn chooser(&self, home: PathId) -> Box<dyn Chooser> {
        self.chooser_among(home, 256)
    }

    fn chooser_among(&self, home: PathId, count: u16) -> Box<dyn Chooser> {
        Box::new(Better {
            roster: Roster::new(home, self.count.min(count)),
            rtts: None,
            latest_rtt: 0,
            samples: 0,
        })
    }
}

impl Chooser for Better {
    fn choose(&mut self, _: Instant) -> PathId {
        let first = self.roster.draw();
        let Some(rtts) = &mut self.rtts else { return first };
        let second = self.roster.draw();
        let is_second_better = rtts[usize::from(second.0)] < rtts[usize::from(first.0)];
        // Both outcomes are equally likely, so a branch would often be mispredicted.
        let (better, worse) =
            select_unpredictable(is_second_better, (second, first), (first, second));
        // The loser's figure fades, or one bad moment would keep it out for good.
        let worse = &mut rtts[usize::from(worse.0)];
        *worse -= *worse / 32;
        better
    }

    fn choose_proven(&mut self, now: Instant) -> PathId {
        self.roster.proven().unwrap_or_else(|| self.choose(now))
    }

    fn on_ack(&mut self, _: Instant, path: PathId, rtt: Duration) {
        if self.samples < SAMPLES_TO_START {
            return self.samples += 1;
        }
        let rtts = self.rtts.get_or_insert_with(|| Box::new([0; _]));
        self.latest_rtt = rtt.as_nanos().try_into().unwrap_or(u32::MAX);
        rtts[usize::from(path.0)] = self.latest_rtt;
    }

    fn on_arrival(&mut self, _: Instant, path: PathId, has_met_queue: bool) {
        self.roster.on_arrival(path, has_met_queue);
    }

    /// A dead path is never timed, and must not look fast for that.
    fn on_loss(&mut self, _: Instant, path: PathId) {
        self.roster.on_loss(path);
        self.rtts
            .iter_mut()
            .for_each(|rtts| rtts[usize::from(path.0)] = self.latest_rtt.saturating_mul(2));
    }

    fn on_idle(&mut self) {
        self.roster.forget();
        (self.rtts, self.samples) = (None, 0);
    }
}
