//! Bringing the link up in the fastest mode that the interface allows, or saying why not.

use std::io;
use std::time::{Duration, Instant};

use anyrdma_protocol::wire::roce::Mtu;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::socket::{self, FRAME_CAPACITY, FRAME_SIZE, Shape};
use super::{Program, Seat, Transmitter, XdpLink, XdpMode, transmitter};
use crate::host::Interface;
use crate::share::name::Mailbox;
use crate::{Config, Error, Result};

/// The largest MTU at which every driver fits a frame into one buffer.
const SINGLE_BUFFER_MTU: u32 = 3498;
/// Receive buffers over all queues, by default: 32 MiB.
const FRAME_BUDGET: u32 = 8192;
/// The kernel takes some tens of milliseconds to free what a closed socket or a dead process held.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

impl XdpLink {
    /// Takes the first of `modes` that works.
    pub(crate) fn open(
        interface: &Interface,
        config: &Config,
        modes: &[XdpMode],
        (mtu, seat): (Mtu, Seat),
        claim: Mailbox,
    ) -> Result<Self> {
        check_capabilities()?;
        let name = &interface.name;
        let share = (FRAME_BUDGET / interface.receive_queues).clamp(64, 1024);
        let ring_frames = config.ring_frames.unwrap_or(1 << share.ilog2());
        let program = Program::load(interface, seat, config.tag_type).map_err(|cause| match Errno::from_io_error(&cause) {
            Some(Errno::PERM) => Error::interface(
                name,
                "cannot get an XDP program, because the kernel forbids bpf() here; leave the user namespace, or let the container make that call",
            ),
            _ => Error::system("load the XDP program")(cause),
        })?;
        let mut attempt = Attempt { interface, program, ring_frames };
        let mut reasons = Vec::new();
        for &mode in modes {
            match attempt.bind(mode) {
                Ok((transmitter, receivers)) => {
                    let frames_per_packet =
                        (mtu.bytes() + Mtu::OVERHEAD).div_ceil(FRAME_CAPACITY as u32);
                    return Ok(Self {
                        mode,
                        program: attempt.program,
                        receivers,
                        transmitter,
                        first_port: 0xC000 | u16::from(seat.slot) << 8,
                        // Half the ring, which leaves room for ACKs and a second busy connection.
                        max_window: ring_frames / frames_per_packet / 2,
                        chunk: config.chunk.unwrap_or(1),
                        tag_type: config.tag_type,
                        _claim: claim,
                    });
                }
                Err(cause) => {
                    attempt.rule_out_host(&cause)?;
                    tracing::debug!("{name}: no {} mode: {cause}", mode.name());
                    reasons.push(format!("{} mode: {cause}", mode.name()));
                }
            }
        }
        let advice = match config.xdp_mode {
            Some(_) => "set xdp_mode to auto".to_owned(),
            None if interface.mtu > SINGLE_BUFFER_MTU => {
                format!("MTUs over {SINGLE_BUFFER_MTU} need Linux 6.6")
            }
            None => "it needs Linux 5.9 or later, built with CONFIG_XDP_SOCKETS".to_owned(),
        };
        Err(Error::interface(
            name,
            format!("does not take AF_XDP ({}); {advice}", reasons.join("; ")),
        ))
    }
}

struct Attempt<'a> {
    interface: &'a Interface,
    program: Program,
    ring_frames: u32,
}

impl Attempt<'_> {
    fn bind(&mut self, mode: XdpMode) -> io::Result<(Transmitter, Vec<super::Receiver>)> {
        let multi_buffer = self.interface.mtu > SINGLE_BUFFER_MTU;
        patiently(is_busy, || self.program.attach(self.interface.index, mode, multi_buffer))?;
        let shape = Shape { mode, multi_buffer, ring_frames: self.ring_frames };
        // Locked memory is freed late too, even that of the mode that we have just tried.
        let may_pass = |error: &io::Error| {
            is_busy(error)
                || matches!(self.memlock_error(error), Some(Error::Memlock { needed_kib, limit_kib }) if needed_kib <= limit_kib)
        };
        let open = |queue| patiently(may_pass, || socket::open(&self.interface.name, queue, shape));
        let (first, transmitter) = open(0)?;
        let mut receivers = vec![first];
        for queue in 1..self.interface.receive_queues {
            match open(queue) {
                // The queue is allocated but not in use, and so are all later ones.
                Err(error)
                    if mode == XdpMode::Generic
                        && Errno::from_io_error(&error) == Some(Errno::INVAL) =>
                {
                    break;
                }
                opened => receivers.push(opened?.0),
            }
        }
        self.program.steer_to(receivers.iter().map(super::Receiver::descriptor))?;
        Ok((transmitter, receivers))
    }

    /// Fails if `cause` lies with the host, so that no other mode would fare better.
    fn rule_out_host(&self, cause: &io::Error) -> Result<()> {
        let name = &self.interface.name;
        if is_busy(cause) {
            return Err(Error::interface(
                name,
                format!(
                    "already has another program's XDP program or AF_XDP socket (see: ip link show {name}); stop its owner, or use --link udp"
                ),
            ));
        }
        self.memlock_error(cause).map_or(Ok(()), Err)
    }

    fn memlock_error(&self, cause: &io::Error) -> Option<Error> {
        let limit = getrlimit(Resource::Memlock)
            .current
            .filter(|_| Errno::from_io_error(cause) == Some(Errno::NOBUFS))?;
        let frames = self.interface.receive_queues * self.ring_frames + transmitter::FRAMES;
        Some(Error::Memlock {
            needed_kib: u64::from(frames) * u64::from(FRAME_SIZE >> 10),
            limit_kib: limit >> 10,
        })
    }
}

fn is_busy(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::BUSY | Errno::EXIST))
}

/// Repeats `action` for a time, while it fails in a way that may pass.
fn patiently<T>(
    may_pass: impl Fn(&io::Error) -> bool,
    mut action: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match action() {
            Err(error) if may_pass(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5))
            }
            outcome => return outcome,
        }
    }
}

fn check_capabilities() -> Result<()> {
    let held =
        capabilities(None).map_err(Error::system("read this process's capabilities"))?.effective;
    let needed = [
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_NET_RAW", CapabilitySet::NET_RAW),
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
    ];
    let missing: Vec<_> = needed
        .iter()
        .filter(|(_, any_of)| !held.intersects(*any_of))
        .map(|needed| needed.0)
        .collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::missing_capabilities(&missing)) }
}
