//! An endpoint's place in a memory: joining, finding others, noticing damage, and leaving.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use anyrdma_protocol::roce::{self, cm::PortSpace};

use super::file::{self, Mapped, Problem};
use super::layout::{Field, Layout, PORTS, Seat};
use super::roster::{self, Roster};
use crate::memory::SharedMemory;
use crate::share::name::wildcard_like;
use crate::{Error, Result};

pub(crate) struct Member {
    pub(super) memory: SharedMemory,
    pub(super) layout: Layout,
    pub(super) seat: Seat,
    token: u64,
    /// The unnamed memory needs no roster: whoever holds a slot has its seat.
    named: Option<(PathBuf, Roster)>,
    pub(super) is_device: bool,
    /// Once there is one, nothing more is read or written.
    problem: Option<Problem>,
}

impl Member {
    /// Takes a seat in the memory at `path`, which gives the endpoint its slot.
    pub(crate) fn of_file(path: &Path, addresses: &[IpAddr]) -> Result<Self> {
        let refuse = |problem| Error::SharedMemory { path: path.to_owned(), problem };
        let (file, Mapped { memory, layout }, is_device) = file::open(path).map_err(refuse)?;
        let roster = Roster::new(file);
        let (seat, token) = roster.join(&memory).map_err(refuse)?;
        memory.write(seat.at(Field::Ports), &[0; 8 * PORTS]);
        roster::set_addresses(&memory, seat, addresses);
        // The others know the file by where it is now, wherever this process goes.
        let named = Some((std::path::absolute(path).unwrap_or(path.to_owned()), roster));
        let mut member = Self { memory, layout, seat, token, named, is_device, problem: None };
        member.inspect().map_err(refuse)?;
        Ok(member)
    }

    /// Takes the seat of `slot` in the network namespace's own memory.
    pub(crate) fn of_namespace(file: BorrowedFd<'_>, slot: u8) -> Result<Self, Problem> {
        let seat = Seat::of_slot(slot).ok_or("has seats for the first 64 endpoints only")?;
        let Mapped { memory, layout } = file::adopt(file)?;
        let token = roster::next_token(&memory);
        memory.store(seat.at(Field::Token), token);
        Ok(Self { memory, layout, seat, token, named: None, is_device: false, problem: None })
    }

    pub(crate) fn slot(&self) -> u8 {
        self.seat.slot()
    }

    pub(super) fn path(&self) -> Option<&Path> {
        self.named.as_ref().map(|(path, _)| path.as_path())
    }

    #[inline]
    pub(super) fn is_broken(&self) -> bool {
        self.problem.is_some()
    }

    /// The seat of `slot`, if somebody has it or has died in it.
    #[inline(always)]
    pub(super) fn occupied(&self, slot: u8) -> Option<Seat> {
        let seat = Seat::of_slot(slot)?;
        (!self.is_broken() && self.memory.load(seat.at(Field::Token)) != 0).then_some(seat)
    }

    #[inline]
    pub(crate) fn knows(&self, slot: u8) -> bool {
        self.occupied(slot).is_some()
    }

    fn inspect(&mut self) -> Result<(), Problem> {
        if file::check(&self.memory)? != self.layout {
            return Err("has been laid out anew; start this endpoint again".to_owned());
        }
        if self.memory.load(self.seat.at(Field::Token)) != self.token {
            return Err(
                "no longer has our seat, which was overwritten, or taken while this process was stopped; start it again".to_owned(),
            );
        }
        Ok(())
    }

    /// Shows that we are alive, unless the memory has been damaged. That is logged, and is final.
    pub(super) fn beat(&mut self) {
        if self.is_broken() {
            return;
        }
        match self.inspect() {
            Ok(()) => {
                self.memory.fetch_add(self.seat.at(Field::Beat), 1);
                self.named.iter_mut().for_each(|(_, roster)| roster.survey_if_due(&self.memory));
            }
            Err(problem) => {
                tracing::error!("{}", self.error(problem.clone()));
                self.problem = Some(problem);
            }
        }
    }

    fn error(&self, problem: Problem) -> Error {
        let path = self.path().unwrap_or("memfd:anyrdma".as_ref()).to_owned();
        Error::SharedMemory { path, problem }
    }

    /// Fails if the memory has been damaged.
    pub(crate) fn check(&mut self) -> Result<()> {
        self.beat();
        self.problem.clone().map_or(Ok(()), |problem| Err(self.error(problem)))
    }

    fn is_alive(&self, seat: Seat) -> bool {
        let is_alive = |(_, roster): &(_, Roster)| roster.is_alive(&self.memory, seat);
        !self.is_broken() && (seat == self.seat || self.named.as_ref().is_some_and(is_alive))
    }

    fn holders_of(&self, ip: IpAddr) -> impl Iterator<Item = Seat> {
        Seat::all()
            .filter(move |&seat| roster::has_address(&self.memory, seat, ip) && self.is_alive(seat))
    }

    pub(crate) fn slots_at(&self, ip: IpAddr) -> Vec<u8> {
        self.holders_of(ip).map(Seat::slot).collect()
    }

    /// Fails unless a live member of the named memory has the address.
    pub(crate) fn check_reaches(&mut self, peer: IpAddr) -> Result<()> {
        self.check()?;
        let path = self.path().unwrap_or("".as_ref()).display();
        self.holders_of(peer).next().map(drop).ok_or_else(|| {
            Error::unreachable(peer, format!(
                "no endpoint in the shared memory {path} has that address; check it, and that the peer runs with the same shm_path"
            ))
        })
    }

    /// The slot of the live member that listens on `server` at `host`. Namespaces may have the same
    /// addresses, and then it is the latest to have joined.
    pub(crate) fn listener(
        &self,
        host: IpAddr,
        space: PortSpace,
        server: SocketAddr,
    ) -> Option<u8> {
        let words = [server, wildcard_like(server)].map(|it| roster::port_word(space, it));
        let listens = |&seat: &Seat| {
            words.iter().any(|&word| roster::find_port(&self.memory, seat, word).is_some())
        };
        let listeners = self.holders_of(host).filter(listens);
        listeners.max_by_key(|seat| self.memory.load(seat.at(Field::Token))).map(Seat::slot)
    }

    pub(crate) fn has_live(&self, slot: u8) -> bool {
        Seat::of_slot(slot).is_some_and(|seat| self.is_alive(seat))
    }

    /// Has other members send us their requests for `address`.
    pub(crate) fn open_port(&mut self, space: PortSpace, address: SocketAddr) -> Result<()> {
        self.check()?;
        let (what, limit) = ("ports of one endpoint on shm", PORTS as u32);
        let free = roster::find_port(&self.memory, self.seat, 0);
        let free = free.ok_or(roce::Error::Limit { what, asked: u64::from(limit) + 1, limit })?;
        self.memory.store(free, roster::port_word(space, address));
        Ok(())
    }

    pub(crate) fn close_port(&self, space: PortSpace, address: SocketAddr) {
        let entry = roster::find_port(&self.memory, self.seat, roster::port_word(space, address));
        entry.filter(|_| !self.is_broken()).inspect(|&entry| self.memory.store(entry, 0));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if !self.is_broken() && self.inspect().is_ok() {
            self.memory.store(self.seat.at(Field::Host), 0);
            self.memory.store(self.seat.at(Field::Token), 0);
        }
    }
}
