//! Random requests to one server, checked against a copy of what its memory must hold.

use std::collections::BTreeMap;
use std::ops::Range;
use std::thread;

use anyrdma::{Connection, Data};

use crate::board::Life;
use crate::host::{Host, NAP};
use crate::message::{self, COUNT, LANE, LANES, any_len, assert_same};
use crate::queues::{Done, Protocol, Queues, Verb};

/// The requests between two audits.
const ROUND: usize = 12;
/// A change is read back with so many bytes on each side, which must be as they were.
const MARGIN: usize = 32;

/// Why a session is over.
type Failure = String;

/// A request that has yet to complete. It uses the same range of our memory as of the server's.
#[derive(Debug)]
struct Pending {
    verb: Verb,
    range: Range<usize>,
}

struct Session<'a> {
    host: &'a Host,
    protocol: Protocol,
    id: u64,
    server: Life,
    random: fastrand::Rng,
    queues: Queues,
    _connection: Connection,
    /// The server's lanes, as the requests that have completed leave them.
    model: Vec<u8>,
    /// By lane, what has been changed and not yet read back.
    unread: [Option<Range<usize>>; LANES],
    pending: BTreeMap<u64, Pending>,
    next_id: u64,
    /// The messages that have been posted, and those that the server is known to have verified.
    sent: u64,
    received: u64,
}

/// What a client's counts in a report start with.
pub(crate) fn name(peer: usize, protocol: Protocol) -> String {
    format!("{protocol:?} to {peer}")
}

pub(crate) fn run(host: &Host, peer: usize, protocol: Protocol, mut random: fastrand::Rng) {
    let name = name(peer, protocol);
    loop {
        let Some(mut session) = Session::connect(host, peer, protocol, random.fork()) else {
            thread::sleep(NAP);
            continue;
        };
        match session.work(&name) {
            Err(failure) => session.end(&failure),
            Ok(()) => loop {
                host.set(&format!("{name}: finished"), 1);
                thread::park();
            },
        }
    }
}

impl<'a> Session<'a> {
    fn connect(
        host: &'a Host,
        peer: usize,
        protocol: Protocol,
        mut random: fastrand::Rng,
    ) -> Option<Self> {
        let expected = host.board.report(peer)?["life"];
        if host.board.is_condemned(expected) {
            return None;
        }
        let (id, mut queues) = (random.u64(..), Queues::new(&host.endpoint, protocol));
        host.board.post(&format!("client-{id}"), &queues.card());
        let door = host.door(peer, host.number, protocol);
        let hello = [id, host.life].map(u64::to_ne_bytes).concat();
        let connection = host.endpoint.connect(&mut queues.qp, door, &hello);
        let connection = connection.map_err(|error| host.excuse(expected, error)).ok()?;
        queues.meet(&host.board.read(&format!("server-{id}")).unwrap());
        host.count("sessions", 1);
        let (unread, pending, next_id, sent, received) = Default::default();
        Some(Self {
            host,
            protocol,
            id,
            server: Life::from_ne_bytes(*connection.private_data().first_chunk().unwrap()),
            random,
            queues,
            _connection: connection,
            model: message::first_content(id),
            unread,
            pending,
            next_id,
            sent,
            received,
        })
    }

    fn work(&mut self, name: &str) -> Result<(), Failure> {
        while !self.host.board.is_closed() {
            for _ in 0..ROUND {
                let lane = self.free_lane()?;
                self.start(lane)?;
            }
            self.audit()?;
            self.host.set(&format!("{name}: server"), self.server);
            self.host.count(&format!("{name}: audits"), 1);
        }
        self.unread = std::array::from_fn(|lane| Some(lane * LANE..(lane + 1) * LANE));
        self.audit()
    }

    /// Returns once every request has completed, every change has been read back, and the server
    /// has verified every message. So a lost one of any kind stops the client, which the supervisor sees.
    fn audit(&mut self) -> Result<(), Failure> {
        self.drain()?;
        for range in std::mem::take(&mut self.unread).into_iter().flatten() {
            self.read(range)?;
        }
        self.drain()?;
        while self.received < self.sent {
            self.read(COUNT..COUNT + 8)?;
            self.drain()?;
        }
        Ok(())
    }

    fn free_lane(&mut self) -> Result<usize, Failure> {
        loop {
            let is_free =
                |lane: &usize| self.pending.values().all(|it| it.range.start / LANE != *lane);
            match self.random.choice(Vec::from_iter((0..LANES).filter(is_free))) {
                Some(lane) => return Ok(lane),
                None => self.complete_one()?,
            }
        }
    }

    fn start(&mut self, lane: usize) -> Result<(), Failure> {
        if let Some(range) = self.unread[lane].take() {
            return self.read(range);
        }
        let mut any_range = |most| {
            let len = any_len(&mut self.random, most);
            let start = lane * LANE + self.random.usize(..=LANE - len);
            start..start + len
        };
        let (range, short) = (any_range(LANE), any_range(1024));
        let (at, new) = (range.start & !7, self.random.u64(..));
        match self.random.u8(..if self.protocol == Protocol::Ub { 12 } else { 10 }) {
            0 | 1 => self.read(range),
            kind @ 2..=4 => {
                let immediate = (kind == 4).then(|| self.next_message() as u32);
                let bytes = self.new_bytes(range.len());
                self.send(Verb::Write { to: range.start, immediate }, range.start, &bytes)
            }
            5..=7 => {
                let number = self.next_message();
                let verb = Verb::Send { immediate: message::immediate(number) };
                self.send(verb, lane * LANE, &message::message(self.id, number))
            }
            8 => self.fetch(Verb::FetchAdd { at, addend: new }, at..at + 8),
            9 => {
                let expected = word(&self.model[at..]) ^ self.random.u64(..2);
                self.fetch(Verb::CompareSwap { at, expected, new }, at..at + 8)
            }
            10 => self.load(short),
            _ => self.store(short),
        }
    }

    fn next_message(&mut self) -> u64 {
        self.sent += 1;
        self.sent - 1
    }

    fn new_bytes(&mut self, len: usize) -> Vec<u8> {
        anyrdma_netns_tests::random_bytes(len, self.random.u64(..))
    }

    fn send(&mut self, verb: Verb, at: usize, bytes: &[u8]) -> Result<(), Failure> {
        self.queues.memory.write(at, bytes);
        let inline = (bytes.len() <= 64 && self.random.bool()).then_some(bytes);
        self.post(verb, at..at + bytes.len(), inline)
    }

    fn read(&mut self, range: Range<usize>) -> Result<(), Failure> {
        self.fetch(Verb::Read { from: range.start }, range)
    }

    /// The buffer starts wrong in every byte, so that none can be left out unseen.
    fn fetch(&mut self, verb: Verb, range: Range<usize>) -> Result<(), Failure> {
        let expected = self.model.get(range.clone()).unwrap_or(&[0; 8]);
        self.queues.memory.write(range.start, &inverse(expected));
        self.post(verb, range, None)
    }

    fn post(
        &mut self,
        verb: Verb,
        range: Range<usize>,
        inline: Option<&[u8]>,
    ) -> Result<(), Failure> {
        let (memory, cut) = (&self.queues.memory, self.random.usize(range.clone()));
        let halves = [memory.slice(range.start..cut), memory.slice(cut..range.end)];
        let data: Data<'_> = match inline {
            Some(bytes) => bytes.into(),
            None if range.len() > 8 && self.random.bool() => (&halves).into(),
            None => memory.slice(range.clone()).into(),
        };
        let posted = self.queues.post(self.next_id, verb, data, &mut self.random);
        posted.map_err(|error| error.to_string())?;
        self.pending.insert(self.next_id, Pending { verb, range });
        self.next_id += 1;
        self.host.count("posted", 1);
        Ok(())
    }

    fn load(&mut self, range: Range<usize>) -> Result<(), Failure> {
        let mut found = inverse(&self.model[range.clone()]);
        let loaded = self.queues.segment().unwrap().load_bytes(range.start as u64, &mut found);
        loaded.map_err(|error| error.to_string())?;
        self.verify(&found, range);
        self.host.count("Ub load", 1);
        Ok(())
    }

    fn store(&mut self, range: Range<usize>) -> Result<(), Failure> {
        let bytes = self.new_bytes(range.len());
        let stored = self.queues.segment().unwrap().store_bytes(range.start as u64, &bytes);
        stored.map_err(|error| error.to_string())?;
        self.change(range.start, &bytes);
        self.host.count("Ub store", 1);
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Failure> {
        while !self.pending.is_empty() {
            self.complete_one()?;
        }
        let extra = self.queues.poll();
        assert!(extra.is_none(), "no posted request is left for {extra:?}");
        Ok(())
    }

    fn complete_one(&mut self) -> Result<(), Failure> {
        let done = loop {
            match self.queues.poll() {
                Some(done) => break done,
                None => self.queues.sleep(),
            }
        };
        let Pending { verb, range } = self.strike_off(&done);
        if let Some(failure) = done.failure {
            self.host.count("failed", 1);
            return Err(format!("{verb:?} of {} bytes: {failure}", range.len()));
        }
        let mut ours = vec![0; range.len()];
        self.queues.memory.read(range.start, &mut ours);
        let kind = match verb {
            Verb::Send { .. } => "send",
            Verb::Write { to, .. } => {
                self.change(to, &ours);
                "write"
            }
            Verb::Read { from: COUNT } => {
                let count = word(&ours);
                assert!((self.received..=self.sent).contains(&count), "{count} of {}", self.sent);
                self.received = count;
                "read"
            }
            Verb::Read { .. } => {
                self.verify(&ours, range);
                "read"
            }
            Verb::FetchAdd { at, addend } => {
                self.verify(&ours, range);
                self.change(at, &word(&ours).wrapping_add(addend).to_ne_bytes());
                "atomic"
            }
            Verb::CompareSwap { at, expected, new } => {
                self.verify(&ours, range);
                let old = word(&ours);
                self.change(at, &if old == expected { new } else { old }.to_ne_bytes());
                "atomic"
            }
        };
        self.host.count(&format!("{:?} {kind}", self.protocol), 1);
        self.host.count("succeeded", 1);
        Ok(())
    }

    fn strike_off(&mut self, done: &Done) -> Pending {
        let is_oldest = self.pending.keys().next() == Some(&done.id);
        let pending = self.pending.remove(&done.id);
        let pending = pending.unwrap_or_else(|| panic!("no posted request is left for {done:?}"));
        assert!(is_oldest || self.protocol == Protocol::Ub, "{done:?} has overtaken a request");
        pending
    }

    fn verify(&self, found: &[u8], range: Range<usize>) {
        assert_same(&range, found, &self.model[range.clone()]);
        self.host.count("verified_bytes", found.len());
    }

    fn change(&mut self, at: usize, bytes: &[u8]) {
        self.model[at..][..bytes.len()].copy_from_slice(bytes);
        let (lane, end) = (at / LANE, at + bytes.len());
        let start = at.saturating_sub(MARGIN).max(lane * LANE);
        self.unread[lane] = Some(start..(end + MARGIN).min((lane + 1) * LANE));
    }

    /// Every request still completes, once. One that succeeds is verified as ever.
    fn end(mut self, cause: &str) {
        self.host.excuse(self.server, cause);
        while self.drain().is_err() {}
        self.host.count(&format!("{:?} sessions lost", self.protocol), 1);
    }
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_ne_bytes(*bytes.first_chunk().unwrap())
}

fn inverse(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().map(|byte| !byte).collect()
}
