//! Bringing the link up in the fastest mode that the interface allows, or saying why not.

use std::io;
use std::time::{Duration, Instant};

use anyrdma_protocol::wire::roce::Mtu;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::greeter::Greeter;
use super::shard::Dealer;
use super::socket::{self, BufferSize, Queue, Shape};
use super::{Claims, Program, Rail, Seat, Transmitters, XdpLink, XdpMode, transmitter};
use crate::host::Interface;
use crate::{Config, Error, Result};

/// The largest MTU at which every driver fits a frame into one buffer.
pub(crate) const SINGLE_BUFFER_MTU: u32 = 3498;
/// Receive buffers over all queues, by default: 16 or 32 MiB.
const FRAME_BUDGET: u32 = 8192;
/// The kernel takes some tens of milliseconds to free what a closed socket or a dead process held.
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

impl XdpLink {
    /// Takes the first of `modes` that works, on each interface.
    pub(crate) fn open(
        interfaces: &[Interface],
        config: &Config,
        modes: &[XdpMode],
        (mtu, seat): (Mtu, Seat),
        claims: Claims,
    ) -> Result<Self> {
        check_capabilities()?;
        let mut dealer =
            Dealer::new(config.threads).map_err(Error::system("prepare the threads"))?;
        let mut transmitters = Transmitters::new(seat.slot);
        let open = |(index, interface)| {
            let attempt = Attempt::new(interface, interfaces, config, seat)?;
            attempt.into_rail(index, modes, &mut dealer, &mut transmitters)
        };
        let capacity = buffer_size(interfaces).capacity() as u32;
        let frames_per_packet = (mtu.bytes() + Mtu::OVERHEAD).div_ceil(capacity);
        Ok(Self {
            rails: interfaces.iter().enumerate().map(open).collect::<Result<_>>()?,
            transmitters,
            shards: dealer.start(config).map_err(Error::system("start the threads"))?,
            moderation: Default::default(),
            // Half the ring, which leaves room for ACKs and a second busy connection.
            max_window: ring_frames(interfaces, config) / frames_per_packet / 2,
            chunk: config.chunk.unwrap_or(1),
            tag_type: config.tag_type,
            _claims: claims,
        })
    }
}

fn buffer_size(rails: &[Interface]) -> BufferSize {
    BufferSize::for_mtu(rails.iter().map(|rail| rail.mtu).fold(0, u32::max))
}

fn ring_frames(rails: &[Interface], config: &Config) -> u32 {
    let queues: u32 = rails.iter().map(|rail| rail.receive_queues).sum();
    config.ring_frames.unwrap_or(1 << (FRAME_BUDGET / queues).clamp(64, 1024).ilog2())
}

/// The memory that the link would lock.
pub(crate) fn locked_kib(rails: &[Interface], config: &Config) -> u64 {
    let frames = rails.iter().map(|&Interface { receive_queues: queues, .. }| {
        u64::from(queues) * u64::from(ring_frames(rails, config))
            + u64::from(queues.min(config.threads.into()) * transmitter::FRAMES)
    });
    frames.sum::<u64>() * u64::from(buffer_size(rails).0 >> 10)
}

struct Attempt<'a> {
    interface: &'a Interface,
    rails: &'a [Interface],
    config: &'a Config,
    program: Program,
}

impl<'a> Attempt<'a> {
    fn new(
        interface: &'a Interface,
        rails: &'a [Interface],
        config: &'a Config,
        seat: Seat,
    ) -> Result<Self> {
        let name = &interface.name;
        let program = Program::load(interface, seat, config).map_err(|cause| match Errno::from_io_error(&cause) {
            Some(Errno::PERM) => Error::interface(
                name,
                "cannot get an XDP program, because the kernel forbids bpf() here; leave the user namespace, or let the container make that call",
            ),
            _ => Error::system("load the XDP program")(cause),
        })?;
        Ok(Self { interface, rails, config, program })
    }

    fn into_rail(
        mut self,
        index: usize,
        modes: &[XdpMode],
        dealer: &mut Dealer,
        transmitters: &mut Transmitters,
    ) -> Result<Rail> {
        let (interface, name, mut reasons) = (self.interface, &self.interface.name, Vec::new());
        for &mode in modes {
            match self.bind(mode) {
                Ok(queues) => {
                    let greeter = interface.owns_addresses.then(|| Greeter::new(interface));
                    let greeter = greeter.transpose().map_err(Error::system("take an address"))?;
                    let (receivers, senders): (_, Vec<_>) =
                        queues.into_iter().map(|queue| queue.put_to_work(dealer)).unzip();
                    transmitters.add_rail(interface.mac, senders.into_iter().flatten());
                    return Ok(Rail {
                        index,
                        mode,
                        program: self.program,
                        receivers,
                        greeter: greeter.map(Box::new),
                    });
                }
                Err(cause) => {
                    self.rule_out_host(&cause)?;
                    tracing::debug!("{name}: no {} mode: {cause}", mode.name());
                    reasons.push(format!("{} mode: {cause}", mode.name()));
                }
            }
        }
        let advice = match self.config.xdp_mode {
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

    fn bind(&mut self, mode: XdpMode) -> io::Result<Vec<Queue>> {
        let multi_buffer = self.interface.mtu > SINGLE_BUFFER_MTU;
        patiently(is_busy, || self.program.attach(self.interface.index, mode, multi_buffer))?;
        let shape = Shape {
            mode,
            multi_buffer,
            buffer_size: buffer_size(self.rails),
            ring_frames: ring_frames(self.rails, self.config),
            senders: self.config.threads.into(),
            busy_polls: self.config.busy_poll,
        };
        // Locked memory is freed late too, even that of the mode that we have just tried.
        let may_pass = |error: &io::Error| {
            is_busy(error)
                || matches!(self.memlock_error(error), Some(Error::Memlock { needed_kib, limit_kib }) if needed_kib <= limit_kib)
        };
        let open = |queue| patiently(may_pass, || socket::open(&self.interface.name, queue, shape));
        let mut queues = vec![open(0)?];
        for queue in 1..self.interface.receive_queues {
            match open(queue) {
                // The queue is allocated but not in use, and so are all later ones.
                Err(error)
                    if mode == XdpMode::Generic
                        && Errno::from_io_error(&error) == Some(Errno::INVAL) =>
                {
                    break;
                }
                opened => queues.push(opened?),
            }
        }
        self.program.steer_to(queues.iter().map(Queue::descriptor))?;
        Ok(queues)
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
        Some(Error::Memlock {
            needed_kib: locked_kib(self.rails, self.config),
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

pub(crate) fn check_capabilities() -> Result<()> {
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
