//! How a writer gets a reader to look at its ring.
//!
//! A reader looks only at the rings whose bits are set in its `Senders`. Before it sleeps it sets
//! `Asleep`, and then looks once more. A writer publishes, and then reads both words. With a fence
//! on either side, one of the two sees the other. Where no bell reaches, the reader uses a timer.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{Ordering, fence};

use super::bell::Bell;
use super::layout::{Field, Seat};
use super::member::Member;

/// Each failure is another writer's success, so only a hostile one could use these up.
const MAX_TRIES: usize = 1024;

pub(super) struct Attention {
    bell: Bell,
    /// Whether our own bell is of no use.
    polls: bool,
    is_armed: bool,
}

impl Attention {
    pub(super) fn new(member: &Member, polls: bool) -> io::Result<Self> {
        let (mut bell, mut polls) = (Bell::new(member.path())?, polls || member.is_device);
        if !polls && let Err(error) = bell.hang(member.path(), member.seat) {
            if member.path().is_none() {
                return Err(error);
            }
            tracing::info!("shm is polled, because no socket can be made beside its file: {error}");
            polls = true;
        }
        for field in [Field::Senders, Field::Asleep, Field::Deaf] {
            member.memory.store(member.seat.at(field), 0);
        }
        fence(Ordering::SeqCst);
        Ok(Self { bell, polls, is_armed: false })
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.bell.descriptor()
    }

    #[inline]
    pub(super) fn polls(&self) -> bool {
        self.polls
    }

    /// We have just published something in the ring to `peer`.
    #[inline]
    pub(super) fn call(&self, member: &Member, peer: Seat) {
        let (memory, asleep) = (&member.memory, peer.at(Field::Asleep));
        fence(Ordering::SeqCst);
        if memory.load(peer.at(Field::Senders)) & member.seat.bit() == 0 {
            change_senders(member, peer, |senders| senders | member.seat.bit());
        }
        if memory.load(asleep) == 1 && memory.replace(asleep, 1, 0) && !self.bell.ring(peer) {
            memory.store(peer.at(Field::Deaf), 1);
        }
    }

    /// Asks for the bell. The caller must then look at the rings once more.
    #[inline]
    pub(super) fn arm(&mut self, member: &Member) {
        let asleep = member.seat.at(Field::Asleep);
        if !self.polls && member.memory.load(asleep) != 1 {
            if std::mem::replace(&mut self.is_armed, true) {
                self.bell.silence();
            }
            member.memory.store(asleep, 1);
            fence(Ordering::SeqCst);
        }
    }

    /// Spares writers the system call, while a caller polls.
    #[inline]
    pub(super) fn disarm(&mut self, member: &Member) {
        if std::mem::take(&mut self.is_armed)
            && !member.memory.replace(member.seat.at(Field::Asleep), 1, 0)
        {
            self.bell.silence();
        }
    }

    /// Changes to polling if a writer has failed to ring us.
    pub(super) fn check_hearing(&mut self, member: &Member) {
        let deaf = member.seat.at(Field::Deaf);
        if self.polls || member.memory.load(deaf) == 0 {
            return;
        }
        // The unnamed memory's bells are always within reach, but strangers may have filled this one.
        if member.path().is_none() {
            self.bell.silence();
            member.memory.store(deaf, 0);
        } else {
            tracing::info!(
                "shm is now polled, because a peer cannot reach the socket beside its file"
            );
            self.disarm(member);
            self.polls = true;
        }
    }

    pub(super) fn leave(&mut self) {
        self.bell.take_down();
    }
}

#[cold]
pub(super) fn change_senders(member: &Member, reader: Seat, change: impl Fn(u64) -> u64) {
    let (memory, word) = (&member.memory, reader.at(Field::Senders));
    let _ = (0..MAX_TRIES).any(|_| {
        let senders = memory.load(word);
        memory.replace(word, senders, change(senders)) || memory.has_faulted()
    });
}
