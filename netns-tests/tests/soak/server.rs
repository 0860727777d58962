//! The target of one client's requests. It verifies each message, and that each comes once.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyrdma::{Access, ConnectRequest, Connection, Listener, Region};

use crate::board::Life;
use crate::host::{Host, NAP};
use crate::message::{self, COUNT, LANE, assert_same};
use crate::queues::{Done, Protocol, Queues};

/// Fewer than the client has lanes, so that it sometimes finds none.
const RECEIVES: usize = 2;

struct Session<'a> {
    host: &'a Host,
    protocol: Protocol,
    id: u64,
    client: Life,
    queues: Queues,
    inbox: Region,
    /// The receives that have yet to complete, each with its place in the inbox.
    posted: VecDeque<(u64, usize)>,
    next_id: u64,
    /// All messages before this one have come, and of the later ones these.
    next: u64,
    early: BTreeSet<u64>,
}

pub(crate) fn run(host: &Host, listener: &Listener, protocol: Protocol) {
    let mut serving: Option<(Session<'_>, Connection)> = None;
    loop {
        let patience = if serving.is_some() { Duration::ZERO } else { NAP };
        if let Some(request) = listener.next(patience).unwrap() {
            if let Some((session, _connection)) = serving.take() {
                session.end("its client's host has called again");
            }
            serving = Session::accept(host, protocol, request);
        }
        let Some((session, _)) = &mut serving else { continue };
        session.queues.sleep();
        if let Err(failure) = session.take_messages() {
            serving.take().unwrap().0.end(&failure);
        }
    }
}

impl<'a> Session<'a> {
    fn accept(
        host: &'a Host,
        protocol: Protocol,
        request: ConnectRequest,
    ) -> Option<(Self, Connection)> {
        let [id, client] = [0, 1].map(|nth| request.private_data().as_chunks().0[nth]);
        let (id, client) = (u64::from_ne_bytes(id), Life::from_ne_bytes(client));
        let mut queues = Queues::new(&host.endpoint, protocol);
        queues.memory.write(0, &message::first_content(id));
        queues.meet(&host.board.read(&format!("client-{id}")).unwrap());
        host.board.post(&format!("server-{id}"), &queues.card());
        let inbox = queues.domain.region(RECEIVES * LANE, Access::all()).unwrap();
        inbox.write(0, &vec![0; inbox.len()]);
        let (posted, next_id, next, early) = Default::default();
        let mut session =
            Self { host, protocol, id, client, queues, inbox, posted, next_id, next, early };
        (0..RECEIVES).for_each(|nth| session.post_receive(nth * LANE).unwrap());
        match request.accept(&mut session.queues.qp, &host.life.to_ne_bytes()) {
            Ok(connection) => return Some((session, connection)),
            Err(error) => session.end(&error.to_string()),
        }
        None
    }

    fn post_receive(&mut self, place: usize) -> Result<(), String> {
        let buffer = self.inbox.slice(place..place + LANE);
        self.queues.receive(self.next_id, buffer).map_err(|error| error.to_string())?;
        self.posted.push_back((self.next_id, place));
        self.next_id += 1;
        Ok(())
    }

    /// Returns the place of the receive.
    fn strike_off(&mut self, done: &Done) -> usize {
        let nth = self.posted.iter().position(|&(id, _)| id == done.id);
        let nth = nth.unwrap_or_else(|| panic!("no posted receive is left for {done:?}"));
        assert!(nth == 0 || self.protocol == Protocol::Ub, "{done:?} has overtaken a receive");
        self.posted.remove(nth).unwrap().1
    }

    fn take_messages(&mut self) -> Result<(), String> {
        while let Some(done) = self.queues.poll() {
            let place = self.strike_off(&done);
            if let Some(failure) = done.failure {
                return Err(failure);
            }
            let number = if done.is_write {
                done.immediate.unwrap().into()
            } else {
                self.verify(&done, place)
            };
            assert!(
                number >= self.next && self.early.insert(number),
                "message {number} came twice"
            );
            assert!(
                number == self.next || self.protocol == Protocol::Ub,
                "message {number} is early"
            );
            while self.early.remove(&self.next) {
                self.next += 1;
            }
            self.queues.memory.write(COUNT, &self.next.to_ne_bytes());
            self.post_receive(place)?;
        }
        Ok(())
    }

    /// Returns the message's number.
    fn verify(&self, done: &Done, place: usize) -> u64 {
        let mut found = vec![0; done.len];
        self.inbox.read(place, &mut found);
        let number = u64::from_ne_bytes(*found.first_chunk().unwrap());
        assert_same(done, &found, &message::message(self.id, number));
        assert_eq!(done.immediate, message::immediate(number));
        self.host.count("verified_bytes", found.len());
        number
    }

    /// A queue pair owes a completion for each receive that is left. A jetty abandons them.
    fn end(mut self, cause: &str) {
        self.host.excuse(self.client, cause);
        if self.protocol == Protocol::Roce {
            self.queues.qp.shut_down().unwrap();
            while let Some(done) = self.queues.poll() {
                self.strike_off(&done);
            }
            assert!(self.posted.is_empty(), "the receives {:?} never completed", self.posted);
        }
    }
}
