//! An initiator's operations, and how far each has got.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::carrier::Event;
use super::limits::{DEPTH, OUTCOMES};
use super::wire::Reflection;
use super::{Doubt, OperationId, Outcome, Stage};

/// The time between an operation's stages.
///
/// Reflections travel together, so the target times its own part. The three add up to the time
/// from posting until the verdict was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timeline {
    /// From posting until delivered.
    pub delivery: Duration,
    /// From then until visible.
    pub check: Duration,
    /// From then until the application decided.
    pub decision: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Attempt {
    First,
    Repeat,
    Question,
}

#[derive(Debug)]
struct Flight {
    id: OperationId,
    /// Its position in the ring.
    start: u64,
    attempt: Attempt,
    posted_at: Instant,
    delivered_at: Option<Instant>,
    visible_at: Option<Instant>,
    verdict: Option<(Outcome, Timeline)>,
    /// The caller has had a verdict that may have changed since.
    is_stale: bool,
}

/// The counts are ordinals: how many operations have got that far.
#[derive(Debug, Default)]
pub(super) struct Flights {
    /// The latest ones.
    kept: VecDeque<Flight>,
    /// The ordinal of each ID's latest among them.
    ordinals: FxHashMap<OperationId, u64>,
    pub(super) posted: u64,
    delivered: u64,
    checked: u64,
    decided: u64,
}

impl Flights {
    fn index(&self, ordinal: u64) -> Option<usize> {
        let age = self.posted.checked_sub(ordinal).filter(|&age| age > 0)?;
        self.kept.len().checked_sub(age.try_into().ok()?)
    }

    fn find(&self, id: OperationId) -> Option<usize> {
        self.index(*self.ordinals.get(&id)?)
    }

    /// The position of the oldest undecided operation.
    pub(super) fn tail(&self) -> Option<u64> {
        self.index(self.decided).map(|index| self.kept[index].start)
    }

    /// Whether one more may be posted, which ends at position `end` of a ring of `capacity`.
    pub(super) fn has_room(&self, end: u64, capacity: u64) -> bool {
        self.posted - self.decided < DEPTH as u64
            && self.tail().is_none_or(|tail| end - tail <= capacity)
    }

    pub(super) fn push(&mut self, id: OperationId, start: u64, attempt: Attempt, now: Instant) {
        if self.kept.len() == OUTCOMES
            && let Some(oldest) = self.kept.pop_front()
            && self.ordinals.get(&oldest.id) == Some(&(self.posted - OUTCOMES as u64))
        {
            self.ordinals.remove(&oldest.id);
        }
        self.ordinals.insert(id, self.posted);
        self.kept.push_back(Flight {
            id,
            start,
            attempt,
            posted_at: now,
            delivered_at: None,
            visible_at: None,
            verdict: None,
            is_stale: false,
        });
        self.posted += 1;
    }

    pub(super) fn on_event(&mut self, event: Event<'_>, now: Instant) -> Result<(), &'static str> {
        match event {
            Event::Delivered => {
                if let Some(index) = self.index(self.delivered) {
                    self.kept[index].delivered_at.get_or_insert(now);
                }
                self.delivered += 1;
            }
            Event::Message(mut bytes) => {
                while !bytes.is_empty() {
                    let taken =
                        Reflection::parse(&mut bytes).and_then(|one| self.on_reflection(one, now));
                    taken.ok_or("sent a reflection that fits no operation")?;
                }
            }
            Event::Landed(_) => return Err("wrote where it may not"),
        }
        Ok(())
    }

    fn on_reflection(&mut self, reflection: Reflection, now: Instant) -> Option<()> {
        match reflection {
            Reflection::Checked(is_whole) => {
                let index = self.index(self.checked)?;
                self.kept[index].delivered_at.get_or_insert(now);
                self.kept[index].visible_at = is_whole.then_some(now);
                self.checked += 1;
            }
            Reflection::Decided(outcome, decision) => {
                let index = self.index(self.decided).filter(|_| self.decided < self.checked)?;
                let flight = &mut self.kept[index];
                // That a repeat was damaged says nothing of the try before it.
                let is_telling = flight.attempt == Attempt::First || outcome != Outcome::Corrupt;
                let outcome = if is_telling { outcome } else { Outcome::Unknown(Doubt::Undecided) };
                let since = |time: Option<Instant>| time.unwrap_or(now) - flight.posted_at;
                let visible = since(flight.visible_at).min(since(None).saturating_sub(decision));
                let delivery = since(flight.delivered_at).min(visible);
                let timeline = Timeline {
                    delivery,
                    check: visible - delivery,
                    decision: since(None) - visible,
                };
                flight.verdict = Some((outcome, timeline));
                self.decided += 1;
            }
        }
        Some(())
    }

    /// Whether only the target can say what became of it.
    pub(super) fn must_ask(&self, id: OperationId) -> bool {
        self.find(id).is_none_or(|index| self.kept[index].is_stale)
    }

    /// Its outcome, once it has reached `stage` or has a verdict.
    pub(super) fn outcome(&mut self, id: OperationId, stage: Stage) -> Option<Outcome> {
        let index = self.find(id)?;
        let flight = &mut self.kept[index];
        let is_reached = match (&flight.verdict, stage) {
            (Some((Outcome::Reached(_), _)), _) => true,
            (Some((outcome, _)), _) => {
                flight.is_stale = !matches!(outcome, Outcome::Rejected(_));
                return Some(outcome.clone());
            }
            (None, Stage::Delivered) => {
                flight.delivered_at.is_some() && flight.attempt != Attempt::Question
            }
            (None, Stage::Visible) => {
                flight.visible_at.is_some() && flight.attempt != Attempt::Question
            }
            (None, Stage::Committed) => false,
        };
        is_reached.then_some(Outcome::Reached(stage))
    }

    pub(super) fn timeline(&self, id: OperationId) -> Option<Timeline> {
        Some(self.kept[self.find(id)?].verdict.as_ref()?.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A check that passes, and a commit 3 us after it.
    const VISIBLE: &[u8] = b"\x01";
    const COMMITTED: &[u8] = b"\x03\xb8\x0b\0\0\0\0\0\0";

    fn posted(now: Instant) -> (Flights, OperationId) {
        let (mut flights, id) = (Flights::default(), OperationId { session: 5, sequence: 0 });
        flights.push(id, 0, Attempt::First, now);
        (flights, id)
    }

    #[test]
    fn stages_that_are_reported_together_are_told_apart_by_the_target_s_clock() {
        let (start, micros) = (Instant::now(), Duration::from_micros);
        let (mut flights, id) = posted(start);
        flights.on_event(Event::Delivered, start + micros(4)).unwrap();
        assert_eq!(flights.outcome(id, Stage::Delivered), Some(Outcome::Reached(Stage::Delivered)));
        assert_eq!(flights.outcome(id, Stage::Visible), None);
        flights
            .on_event(Event::Message(&[VISIBLE, COMMITTED].concat()), start + micros(9))
            .unwrap();
        let expected = Timeline { delivery: micros(4), check: micros(2), decision: micros(3) };
        assert_eq!(flights.timeline(id), Some(expected));
    }

    #[test]
    fn reflections_that_fit_no_operation_are_refused() {
        for bytes in [COMMITTED, b"\x01\x01", b"\x01\xff\0\0\0\0\0\0\0\0", b"\x01\x03"] {
            let (mut flights, id) = posted(Instant::now());
            assert!(flights.on_event(Event::Message(bytes), Instant::now()).is_err());
            assert_eq!(flights.outcome(id, Stage::Committed), None);
        }
    }
}
