//! UDP ports 4791 and 4792, shared by all of one user's endpoints.
//!
//! Each port is a SO_REUSEPORT group, whose filter sends each packet to the socket with the number of
//! its slot. Socket 0 is common to all. Closing a socket would renumber the group, so none closes
//! before the last endpoint does: each lies unread in a socket pair, the *vault*, that every member
//! holds. A newcomer asks any member for the vault. So a process can die at any moment, and not one
//! packet of another goes astray.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyrdma_protocol::wire::UB_PORT;
use anyrdma_protocol::wire::roce::PORT;
use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::Slot;
use super::name::{self, Letter, Mailbox, Name};
use crate::fork::{self, Private};
use crate::link::shm;
use crate::link::udp::{Socket, set_option};
use crate::{Error, Result, helper};

/// How long members get to answer, and how long a port without any gets to close.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(5);

pub(crate) struct Port {
    /// The end to put sockets in, and the end where they lie.
    vault: [Private; 2],
    /// The memory of the `shm` link between the members, which is passed on with the vault.
    pub(crate) memory: Private,
}

/// An endpoint's share.
pub(crate) struct Sockets {
    /// RoCE's socket 0.
    pub(crate) common: Socket,
    pub(crate) own: Socket,
    /// Unless another program had that port when the vault was made.
    pub(crate) ub: Option<Socket>,
    /// That port's socket 0, which gets only soundings.
    pub(crate) ub_common: Option<Socket>,
}

enum Attempt {
    Joined(Port),
    /// Whether any other endpoint exists, which may yet answer.
    Busy {
        has_members: bool,
    },
}

impl Port {
    /// The letter that asks for the vault.
    pub(crate) const REQUEST: &[u8] = b"?";

    pub(crate) fn join(slot: &Slot) -> Result<(Self, Sockets)> {
        let start = Instant::now();
        let asker = Mailbox::unnamed().map_err(failed)?;
        let mut others = Slot::ALL.filter(|&other| other != slot.number).cycle();
        loop {
            let mut has_members = true;
            if let Some(_turn) = Name::Joining.claim().map_err(failed)? {
                match Self::attempt(&asker, &mut others)? {
                    Attempt::Joined(port) => {
                        let sockets = port.sockets(slot.number).map_err(failed)?;
                        return Ok((port, sockets));
                    }
                    Attempt::Busy { has_members: found } => has_members = found,
                }
            }
            if has_members && start.elapsed() > ANSWER_TIMEOUT {
                return Err(Error::Port("is taken, and no anyrdma process here offers to share it; if they are stopped, as in a debugger, continue one, and else see: ss -uap sport = 4791".to_owned()));
            }
            if !has_members && start.elapsed() > CLOSE_TIMEOUT {
                return Err(Error::Port("is taken by another program, or by the kernel's Soft-RoCE (see: ss -uap sport = 4791); stop that, or use another network namespace".to_owned()));
            }
            // Without the turn, so that others get theirs. An answer ends the wait early.
            helper::wait(&mut [PollFd::new(&asker, PollFlags::IN)], Some(PAUSE));
        }
    }

    /// Asks the next of `others` that exists. Asking all would put too many descriptors in flight.
    fn attempt(asker: &Mailbox, others: &mut impl Iterator<Item = u8>) -> Result<Attempt> {
        while let Ok(letter) = name::receive(asker, &mut [0], RecvFlags::empty()) {
            if !letter.is_from_our_user() {
                let user = letter.user.unwrap_or(u32::MAX);
                return Err(Error::Port(format!(
                    "is in use by the anyrdma processes of user {user}, and only one user can have it; run as that user, wait until they end, or use another network namespace"
                )));
            }
            if let Ok([inlet, store, memory]) = <[_; 3]>::try_from(letter.descriptors) {
                return Ok(Attempt::Joined(Self { vault: [inlet, store], memory }));
            }
        }
        // A socket that does not share can bind only if no group is left, not even a dying one.
        match Socket::open().and_then(|socket| socket.bind(PORT)) {
            Ok(_) => return Self::found().map(Attempt::Joined).map_err(failed),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            Err(error) => return Err(failed(error)),
        }
        let mut has_members = false;
        for other in others.take(Slot::ALL.len()) {
            let address = Name::Slot(other).address().map_err(failed)?;
            match name::send(asker, Some(&address.into()), Self::REQUEST, &[]) {
                Ok(()) => return Ok(Attempt::Busy { has_members: true }),
                Err(error) => has_members |= error.kind() != io::ErrorKind::ConnectionRefused,
            }
        }
        Ok(Attempt::Busy { has_members })
    }

    fn found() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let memory = shm::unnamed()?;
        let mut no_forks = fork::hold_off();
        let ends = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        net::sockopt::set_socket_send_buffer_size(&ends.0, 1 << 20)?;
        Ok(Self { vault: <[_; 2]>::from(ends).map(|end| no_forks.adopt(end)), memory })
    }

    /// Adds the sockets that the groups lack up to `slot`, and returns that one's share.
    fn sockets(&self, slot: u8) -> io::Result<Sockets> {
        // Each slot's sockets lie there with one byte.
        let present = rustix::io::ioctl_fionread(&self.vault[1])?;
        let has_ub = match present {
            // The sockets of a group that has just died do not close all at once.
            0 => (0..10).any(|tries| {
                std::thread::sleep(PAUSE * tries.min(1));
                Socket::open().and_then(|socket| socket.bind(UB_PORT)).is_ok()
            }),
            _ => self.look_at(0)?.1.is_some(),
        };
        let ports = &[PORT, UB_PORT][..1 + usize::from(has_ub)];
        for index in present..=slot.into() {
            let sockets = ports
                .iter()
                .map(|&port| member(port, index == 0))
                .collect::<io::Result<Vec<_>>>()?;
            name::send(
                &self.vault[0],
                None,
                &[0],
                &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
            )?;
        }
        let ((common, ub_common), (own, ub)) = (self.look_at(0)?, self.look_at(slot)?);
        Ok(Sockets { common, own, ub, ub_common })
    }

    fn look_at(&self, index: u8) -> io::Result<(Socket, Option<Socket>)> {
        set_option(&self.vault[1], libc::SOL_SOCKET, libc::SO_PEEK_OFF, i32::from(index))?;
        let letter = name::receive(&self.vault[1], &mut [0], RecvFlags::PEEK)?;
        if letter.is_cut {
            return Err(rustix::io::Errno::MFILE.into());
        }
        let mut sockets = letter.descriptors.into_iter().map(Socket::from_descriptor);
        Ok((sockets.next().ok_or(io::ErrorKind::InvalidData)??, sockets.next().transpose()?))
    }

    /// Answers a newcomer's request. Another user learns only who we are.
    pub(crate) fn offer(&self, mailbox: &Mailbox, request: &Letter) {
        let all = [&self.vault[0], &self.vault[1], &self.memory].map(AsFd::as_fd);
        let share = if request.is_from_our_user() { &all[..] } else { &[] };
        // If this fails, the newcomer asks again.
        let _ = mailbox.send(request.sender.as_ref(), &[0], share);
    }
}

fn member(port: u16, is_first: bool) -> io::Result<Socket> {
    let socket = Socket::open()?;
    socket.prepare_to_receive()?;
    net::sockopt::set_socket_reuseport(&socket, true)?;
    socket.bind(port)?;
    if is_first {
        steer_by_slot(&socket, port)?;
    }
    Ok(socket)
}

/// Classic BPF needs no privilege. It sees the UDP payload, and gives 0 for one that is too short.
fn steer_by_slot(socket: &Socket, port: u16) -> io::Result<()> {
    /// The top byte of a queue pair or channel number, and the last of an unreliable packet's EIDs.
    const SLOT_BYTES: (u32, u32) = (5, 51);
    let step = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let (load, give) = (
        |k| step(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, k),
        step(libc::BPF_RET | libc::BPF_A, 0),
    );
    let unless_zero_skip_two =
        libc::sock_filter { jf: 2, ..step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 0) };
    let steps = [load(0), unless_zero_skip_two, load(SLOT_BYTES.1), give, load(SLOT_BYTES.0), give];
    let steps = &steps[if port == UB_PORT { 0 } else { 4 }..];
    /// A `sock_fprog` whose padding has a value, so that valgrind does not report it to our users.
    #[repr(C)]
    struct Program(u16, [u8; size_of::<usize>() - 2], *const libc::sock_filter);
    let program = Program(steps.len() as u16, [0; _], steps.as_ptr());
    set_option(socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program)
}

fn failed(cause: io::Error) -> Error {
    Error::system(format!("open UDP port {PORT}"))(cause)
}
