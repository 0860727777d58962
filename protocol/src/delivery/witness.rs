//! What a receiver has seen since its last report.

use crate::Instant;
use crate::wire::extension::{Mishap, Report};
use crate::wire::roce::Psn;

#[derive(Debug, Default)]
pub(crate) struct Witness {
    newest: Option<Psn>,
    newest_at: Instant,
    marks: u16,
    duplicates: u8,
    probe: u8,
    notes: Vec<[u8; 4]>,
}

impl Witness {
    /// A packet has come for the first time.
    #[inline]
    pub(crate) fn on_arrival(&mut self, now: Instant, psn: Psn, is_marked: bool) {
        (self.newest, self.newest_at) = (Some(psn), now);
        if is_marked {
            self.marks = self.marks.wrapping_add(1);
            self.note(psn, Mishap::Marked);
        }
    }

    pub(crate) fn on_duplicate(&mut self) {
        self.duplicates = self.duplicates.wrapping_add(1);
    }

    pub(crate) fn on_probe(&mut self, number: u8) {
        self.probe = number;
    }

    /// A sender that misses a note only learns later, or a little less.
    pub(crate) fn note(&mut self, psn: Psn, mishap: Mishap) {
        if self.notes.len() < Report::MAX_NOTES {
            self.notes.reserve_exact(Report::MAX_NOTES - self.notes.len());
            self.notes.push(Report::note(psn, mishap));
        }
    }

    /// Has `send` complete and send a report, and starts on the next.
    #[inline]
    pub(crate) fn report<T>(
        &mut self,
        now: Instant,
        expected: Psn,
        send: impl FnOnce(Report<'_>) -> T,
    ) -> T {
        let Self { marks, duplicates, probe, .. } = *self;
        let newest = self.newest.take().map(|psn| (psn, now - self.newest_at));
        let sent = send(Report {
            expected,
            newest,
            marks,
            duplicates,
            probe,
            notes: &self.notes,
            ..Report::default()
        });
        self.notes.clear();
        sent
    }
}
