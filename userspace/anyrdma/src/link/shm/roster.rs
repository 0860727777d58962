//! Who has which seat of a named memory, and with which addresses and listening ports.
//!
//! A member locks its seat's byte of the file, and the kernel lets go of that when it dies. Locks
//! do not reach other hosts, so there a member counts as dead once its beat has stopped.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyrdma_protocol::roce::cm::PortSpace;
use anyrdma_protocol::wire::cm::gid;
use twox_hash::XxHash3_64;

use super::file::Problem;
use super::layout::{ADDRESSES, Field, JOINS, PORTS, SEATS, Seat};
use crate::fork::Private;
use crate::memory::SharedMemory;

/// A member on another host loses its seat after this long without a beat, if no other is free.
const SILENCE: Duration = Duration::from_secs(2);

/// After two to three of these without a beat, its connections end. A debugger may have stopped it.
const LONG_SILENCE: Duration = Duration::from_secs(10);

pub(super) struct Roster {
    file: Private,
    host: u64,
    /// Every seat's pulse at the last survey and at the one before.
    pulses: [[Pulse; SEATS]; 2],
    surveyed_at: Instant,
}

/// A seat's token and beat.
type Pulse = [u64; 2];

fn pulse(memory: &SharedMemory, seat: Seat) -> Pulse {
    [Field::Token, Field::Beat].map(|field| memory.load(seat.at(field)))
}

/// A number that no other member of the memory has had.
pub(super) fn next_token(memory: &SharedMemory) -> u64 {
    memory.fetch_add(JOINS, 1).wrapping_add(1).max(1)
}

impl Roster {
    pub(super) fn new(file: Private) -> Self {
        // Two files may be one memory, as the nodes of a device in two containers are.
        let inode = rustix::fs::fstat(&file).map(|status| (status.st_dev, status.st_ino));
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        let host = XxHash3_64::oneshot(format!("{:?}", (boot.ok(), inode)).as_bytes());
        Self { file, host, pulses: [[[0; 2]; SEATS]; 2], surveyed_at: Instant::now() }
    }

    pub(super) fn survey_if_due(&mut self, memory: &SharedMemory) {
        if self.surveyed_at.elapsed() > LONG_SILENCE {
            (self.pulses[1], self.surveyed_at) = (self.pulses[0], Instant::now());
            Seat::all().for_each(|seat| self.pulses[0][seat.index()] = pulse(memory, seat));
        }
    }

    /// Takes a seat, and returns it with our token.
    pub(super) fn join(&self, memory: &SharedMemory) -> Result<(Seat, u64), Problem> {
        let token = next_token(memory);
        let pulse = |seat| pulse(memory, seat);
        let (start, before) = (Instant::now(), Seat::all().map(pulse).collect::<Vec<_>>());
        loop {
            let has_waited = start.elapsed() > SILENCE;
            let mut has_far_members = false;
            for seat in Seat::all() {
                let (now @ [holder, _], is_near) = (pulse(seat), self.is_near(memory, seat));
                has_far_members |= !is_near;
                let may_be_free =
                    holder == 0 || is_near || (has_waited && now == before[seat.index()]);
                if may_be_free && self.lock(seat, libc::F_OFD_SETLK, libc::F_WRLCK).is_some() {
                    if self.take(memory, seat, holder, token) {
                        return Ok((seat, token));
                    }
                    self.lock(seat, libc::F_OFD_SETLK, libc::F_UNLCK);
                }
            }
            if has_waited || !has_far_members {
                return Err(format!(
                    "has {SEATS} endpoints, which is the limit; close one, or choose another with shm_path"
                ));
            }
            std::thread::sleep(SILENCE / 20);
        }
    }

    /// While the host is blank, nobody mistakes the new member for a dead one of the last one's host.
    fn take(&self, memory: &SharedMemory, seat: Seat, holder: u64, token: u64) -> bool {
        if holder != 0 {
            memory.store(seat.at(Field::Host), 0);
        }
        let is_taken = memory.replace(seat.at(Field::Token), holder, token);
        if is_taken {
            memory.store(seat.at(Field::Host), self.host);
        }
        is_taken
    }

    fn is_near(&self, memory: &SharedMemory, seat: Seat) -> bool {
        memory.load(seat.at(Field::Host)) == self.host
    }

    /// Gives the kind of lock that the kernel answers with, or `None` if it refuses.
    #[allow(unsafe_code, reason = "a system call")]
    fn lock(&self, seat: Seat, command: i32, kind: i32) -> Option<i32> {
        // SAFETY: `flock` is plain data, and these commands take one.
        unsafe {
            let mut lock: libc::flock = std::mem::zeroed();
            (lock.l_type, lock.l_start, lock.l_len) = (kind as _, seat.index() as _, 1);
            (libc::fcntl(self.file.as_raw_fd(), command, &raw mut lock) == 0)
                .then_some(lock.l_type.into())
        }
    }

    /// For any seat but ours.
    pub(super) fn is_alive(&self, memory: &SharedMemory, seat: Seat) -> bool {
        match pulse(memory, seat) {
            [0, _] => false,
            now if !self.is_near(memory, seat) => now != self.pulses[1][seat.index()],
            _ => self.lock(seat, libc::F_OFD_GETLK, libc::F_WRLCK) != Some(libc::F_UNLCK),
        }
    }
}

pub(super) fn set_addresses(memory: &SharedMemory, seat: Seat, addresses: &[IpAddr]) {
    let mut table = [[0; 16]; ADDRESSES];
    table.iter_mut().zip(addresses).for_each(|(entry, &ip)| *entry = gid(ip).octets());
    memory.write(seat.at(Field::Addresses), table.as_flattened());
}

pub(super) fn has_address(memory: &SharedMemory, seat: Seat, ip: IpAddr) -> bool {
    let mut table = [[0; 16]; ADDRESSES];
    memory.read(seat.at(Field::Addresses), table.as_flattened_mut());
    !ip.is_unspecified() && table.iter().any(|&entry| Ipv6Addr::from(entry) == gid(ip))
}

/// One word, so that it shows whole or not at all.
pub(super) fn port_word(PortSpace(space): PortSpace, address: SocketAddr) -> u64 {
    let parts =
        [&space.to_be_bytes()[..], &gid(address.ip()).octets(), &address.port().to_be_bytes()];
    XxHash3_64::oneshot(&parts.concat()).max(1)
}

/// The offset of the entry in `seat`'s table of ports that holds `word`. With 0, that of a free one.
pub(super) fn find_port(memory: &SharedMemory, seat: Seat, word: u64) -> Option<usize> {
    let mut entries = (0..PORTS).map(|index| seat.at(Field::Ports) + 8 * index);
    entries.find(|&entry| memory.load(entry) == word)
}
