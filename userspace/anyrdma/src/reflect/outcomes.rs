//! A target's memory of what became of each operation, so that none is applied twice.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex};

use super::{Doubt, OperationId, Outcome, Stage, limits, lock};
use crate::raw::random;
use crate::{Refusal, Result};

/// What became of the operations on all of a target's connections. Clones are the same memory.
///
/// It keeps the last [`OUTCOMES`](limits::OUTCOMES) of each of the last
/// [`CONNECTIONS`](limits::CONNECTIONS), however old. It ends with the process.
#[derive(Clone, Default)]
pub struct Outcomes(Arc<Mutex<Book>>);

/// What an application's own records say of an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recollection {
    /// It was accepted.
    Committed,
    /// It was rejected, for this reason.
    Rejected(String),
    /// It has certainly had no effect, so a repeat may be applied.
    Never,
    /// There is no telling.
    Unknown,
}

type Recall = Box<dyn FnMut(OperationId) -> Recollection + Send>;

#[derive(Default)]
struct Book {
    sessions: HashMap<u64, Session>,
    /// Counts connections and closings.
    clock: u64,
    recall: Option<Recall>,
}

#[derive(Default)]
struct Session {
    fates: BTreeMap<u64, Fate>,
    /// Above this, an operation without a fate has never come. `None` for a session from before.
    floor: Option<u64>,
    /// Its own connection, and the deliveries being examined.
    users: u32,
    last_used: u64,
}

#[derive(Clone)]
enum Fate {
    Examined,
    Settled(Outcome),
    /// Connection `asker` was told that it is not applied, so a copy that was under way on any other
    /// must not be. Connections that opened after `since` had none.
    Barred {
        asker: u64,
        since: u64,
    },
}

impl Outcomes {
    /// An empty one.
    pub fn new() -> Self {
        Self::default()
    }

    /// One that asks `recall` about the operations that it has forgotten, or that came before it.
    /// An application that stores each ID together with its effect so keeps outcomes over a restart.
    ///
    /// `recall` runs on any of the target's threads, and must not call into this layer.
    pub fn with_recall(recall: impl FnMut(OperationId) -> Recollection + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Book { recall: Some(Box::new(recall)), ..Book::default() })))
    }

    pub(super) fn open(&self) -> Result<Page> {
        let [high, low] = random()?.map(u64::from);
        let session = high << 32 | low;
        let mut book = lock(&self.0);
        let limit = limits::CONNECTIONS;
        let full =
            Refusal::Limit { what: "reflected connections", asked: u64::from(limit) + 1, limit };
        *book.session(session).ok_or(full)? =
            Session { floor: Some(0), users: 1, ..Session::default() };
        book.clock += 1;
        Ok(Page { outcomes: self.clone(), session, connection: book.clock })
    }
}

impl fmt::Debug for Outcomes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outcomes").finish_non_exhaustive()
    }
}

impl Book {
    /// Makes room for it if need be, unless all the others are in use.
    fn session(&mut self, name: u64) -> Option<&mut Session> {
        if self.sessions.len() >= limits::CONNECTIONS as usize && !self.sessions.contains_key(&name)
        {
            let unused = self.sessions.iter().filter(|(_, session)| session.users == 0);
            let oldest = *unused.min_by_key(|(_, session)| session.last_used)?.0;
            self.sessions.remove(&oldest);
        }
        let last_used = self.clock;
        Some(
            self.sessions
                .entry(name)
                .or_insert_with(|| Session { last_used, ..Session::default() }),
        )
    }

    /// `None` if it has never come.
    fn fate(&mut self, id: OperationId) -> Option<Fate> {
        if let Some(session) = self.sessions.get(&id.session) {
            let fate = session.fates.get(&id.sequence);
            if fate.is_some() || session.floor.is_some_and(|floor| id.sequence >= floor) {
                return fate.cloned();
            }
        }
        Some(Fate::Settled(match self.recall.as_mut().map(|recall| recall(id)) {
            Some(Recollection::Never) => return None,
            Some(Recollection::Committed) => Outcome::Reached(Stage::Committed),
            Some(Recollection::Rejected(reason)) => Outcome::Rejected(reason),
            Some(Recollection::Unknown) | None => Outcome::Unknown(Doubt::Forgotten),
        }))
    }

    /// `None` if there is no room.
    fn enter(&mut self, id: OperationId, fate: Fate) -> Option<&mut Session> {
        let session = self.session(id.session)?;
        session.fates.insert(id.sequence, fate);
        while session.fates.len() > limits::OUTCOMES {
            // The newcomer stays however old its number is, since its caller is about to rely on it.
            let mut others = session.fates.iter().filter(|(sequence, _)| **sequence != id.sequence);
            let (&oldest, _) = others.find(|(_, fate)| !matches!(fate, Fate::Examined))?;
            session.fates.remove(&oldest);
            session.floor = session.floor.map(|floor| floor.max(oldest.saturating_add(1)));
        }
        Some(session)
    }
}

/// One connection's way into the outcomes.
#[derive(Debug)]
pub(super) struct Page {
    outcomes: Outcomes,
    pub(super) session: u64,
    connection: u64,
}

impl Page {
    /// Answers a question.
    pub(super) fn ask(&self, id: OperationId) -> Outcome {
        let mut book = lock(&self.outcomes.0);
        let bar = Fate::Barred { asker: self.connection, since: book.clock };
        match book.fate(id) {
            Some(Fate::Settled(outcome)) => outcome,
            None | Some(Fate::Barred { .. }) => book
                .enter(id, bar)
                .map_or(Outcome::Unknown(Doubt::Undecided), |_| Outcome::NotApplied),
            Some(Fate::Examined) => Outcome::Unknown(Doubt::Undecided),
        }
    }

    /// Takes the right to apply an operation, which must then be [settled](Self::settle), or says
    /// what to answer in place of that.
    pub(super) fn claim(&self, id: OperationId) -> Result<(), Outcome> {
        let (mut book, undecided) = (lock(&self.outcomes.0), Outcome::Unknown(Doubt::Undecided));
        match book.fate(id) {
            Some(Fate::Settled(outcome)) => Err(outcome),
            Some(Fate::Examined) => Err(undecided),
            Some(Fate::Barred { asker, since })
                if self.connection != asker && self.connection <= since =>
            {
                Err(Outcome::NotApplied)
            }
            _ => book.enter(id, Fate::Examined).map(|session| session.users += 1).ok_or(undecided),
        }
    }

    pub(super) fn settle(&self, id: OperationId, outcome: Outcome) {
        if let Some(session) = lock(&self.outcomes.0).enter(id, Fate::Settled(outcome)) {
            session.users -= 1;
        }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        let Book { sessions, clock, .. } = &mut *lock(&self.outcomes.0);
        *clock += 1;
        if let Some(session) = sessions.get_mut(&self.session) {
            (session.users, session.last_used) = (session.users - 1, *clock);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMITTED: Outcome = Outcome::Reached(Stage::Committed);
    const FORGOTTEN: Outcome = Outcome::Unknown(Doubt::Forgotten);

    fn id(page: &Page, sequence: u64) -> OperationId {
        OperationId { session: page.session, sequence }
    }

    fn commit(page: &Page, id: OperationId) {
        page.claim(id).unwrap();
        page.settle(id, COMMITTED);
    }

    #[test]
    fn once_an_asker_is_told_not_applied_only_it_or_a_later_connection_can_apply() {
        let outcomes = Outcomes::new();
        let [old, asker, bystander] = [(); 3].map(|()| outcomes.open().unwrap());
        let (first, second) = (id(&old, 0), id(&old, 1));
        assert_eq!(
            [first, second].map(|id| asker.ask(id)),
            [Outcome::NotApplied, Outcome::NotApplied]
        );
        assert_eq!(old.claim(first), Err(Outcome::NotApplied));
        assert_eq!(bystander.claim(first), Err(Outcome::NotApplied));
        asker.claim(first).unwrap();
        assert_eq!(old.ask(first), Outcome::Unknown(Doubt::Undecided));
        asker.settle(first, COMMITTED);
        assert_eq!(old.claim(first), Err(COMMITTED));
        commit(&outcomes.open().unwrap(), second);
    }

    #[test]
    fn what_is_forgotten_is_unknown_and_never_applied_again() {
        let outcomes = Outcomes::new();
        let page = outcomes.open().unwrap();
        (0..=limits::OUTCOMES as u64).for_each(|sequence| commit(&page, id(&page, sequence)));
        let (lost, kept) = (id(&page, 0), id(&page, 1));
        assert_eq!((page.claim(lost), page.claim(kept)), (Err(FORGOTTEN), Err(COMMITTED)));

        drop(page);
        let mut open: Vec<_> = (1..limits::CONNECTIONS).map(|_| outcomes.open().unwrap()).collect();
        assert_eq!(open[0].ask(kept), COMMITTED);
        open.push(outcomes.open().unwrap());
        assert_eq!((open[0].ask(kept), open[0].claim(kept)), (FORGOTTEN, Err(FORGOTTEN)));
        assert!(outcomes.open().unwrap_err().to_string().contains("the limit is 1024"));
    }

    #[test]
    fn not_applied_holds_for_an_operation_older_than_a_full_session_s_others() {
        let outcomes = Outcomes::with_recall(|_| Recollection::Never);
        let [old, asker] = [(); 2].map(|()| outcomes.open().unwrap());
        (1..=limits::OUTCOMES as u64).for_each(|sequence| commit(&old, id(&old, sequence)));
        assert_eq!(asker.ask(id(&old, 0)), Outcome::NotApplied);
        assert_eq!(old.claim(id(&old, 0)), Err(Outcome::NotApplied));
    }

    #[test]
    fn after_a_restart_the_application_s_own_records_decide() {
        let before = Outcomes::new().open().unwrap();
        let answers = [Recollection::Committed, Recollection::Unknown, Recollection::Never];
        let page =
            Outcomes::with_recall(move |id| answers[id.sequence as usize].clone()).open().unwrap();
        assert_eq!(page.claim(id(&before, 0)), Err(COMMITTED));
        assert_eq!(page.claim(id(&before, 1)), Err(FORGOTTEN));
        commit(&page, id(&before, 2));
        assert_eq!(page.claim(id(&before, 2)), Err(COMMITTED));
    }
}
