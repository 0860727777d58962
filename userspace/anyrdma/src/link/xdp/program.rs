//! Loads and attaches the XDP program of `ebpf/`.

#[path = "../../../../../ebpf/src/verdict.rs"]
#[allow(unreachable_pub)]
mod verdict;

use std::io;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use anyrdma_protocol::wire::cm::gid;
use aya::maps::{Array, HashMap, PerCpuArray, XskMap};
use aya::programs::{ProgramError, Xdp};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;

use super::{Seat, XdpMode};
use crate::error::os_error;
use crate::fork::Private;
use crate::host::Interface;
use crate::link::LinkCounters;
use verdict::Verdict;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/steer.o");

/// Where the program runs, as the kernel's `XDP_FLAGS_*_MODE` say it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hook {
    Stack = 2,
    Driver = 4,
}

pub(super) struct Program {
    ebpf: Ebpf,
    /// Whether a UDP socket takes what is passed to the kernel.
    has_socket: bool,
    /// The kernel detaches the program when this closes, however the process ends.
    attachment: Option<(Private, Hook)>,
    log: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Program {
    pub(super) fn load(
        interface: &Interface,
        Seat { slot, has_socket }: Seat,
        tag_type: u16,
    ) -> io::Result<Self> {
        // With the level at zero, the verifier removes the logging code.
        let logs = log::log_enabled!(log::Level::Debug);
        let level = if logs { u8::MAX } else { 0 };
        let keys: Vec<_> = interface.addresses.iter().map(|&ip| gid(ip).octets()).collect();
        let mut ebpf = EbpfLoader::new()
            .override_global("FIRST_ADDRESS", &keys[0], true)
            .override_global("SLOT", &slot, true)
            .override_global("TAG_TYPE", &tag_type, true)
            .override_global(aya_log::LEVEL, &level, true)
            .map_max_entries("SOCKETS", interface.receive_queues)
            .map_max_entries("ADDRESSES", keys.len() as u32)
            .load(OBJECT)
            .map_err(os_error)?;
        let map = ebpf.map_mut("ADDRESSES").ok_or_else(stale_object)?;
        let mut addresses = HashMap::<_, [u8; 16], u8>::try_from(map).map_err(os_error)?;
        keys.iter().try_for_each(|key| addresses.insert(key, 1, 0)).map_err(os_error)?;
        let log = logs.then(|| EbpfLogger::init(&mut ebpf)).transpose().map_err(os_error)?;
        Ok(Self { ebpf, has_socket, attachment: None, log })
    }

    /// Attaches where `mode` needs it. Another's program is never replaced: that gives EBUSY.
    pub(super) fn attach(
        &mut self,
        interface: u32,
        mode: XdpMode,
        multi_buffer: bool,
    ) -> io::Result<()> {
        let hook = if mode == XdpMode::Generic { Hook::Stack } else { Hook::Driver };
        // Attaching resets the queues of many NICs, so do it no more often than needed.
        if self.attachment.as_ref().is_some_and(|attached| attached.1 == hook) {
            return Ok(());
        }
        self.attachment = None;
        let map = self.ebpf.map_mut("PASSES_BURSTS").ok_or_else(stale_object)?;
        let mut passes_bursts = Array::<_, u8>::try_from(map).map_err(os_error)?;
        passes_bursts
            .set(0, u8::from(hook == Hook::Stack && self.has_socket), 0)
            .map_err(os_error)?;
        let link = match self.attach_variant(interface, hook, multi_buffer) {
            // A veth goes by its peer's MTU.
            Err(error) if error.raw_os_error() == Some(libc::ERANGE) => {
                self.attach_variant(interface, hook, true)
            }
            outcome => outcome,
        };
        self.attachment = Some((link?, hook));
        Ok(())
    }

    fn attach_variant(
        &mut self,
        interface: u32,
        hook: Hook,
        multi_buffer: bool,
    ) -> io::Result<Private> {
        let name = if multi_buffer { "anyrdma_frags" } else { "anyrdma" };
        let program: &mut Xdp =
            self.ebpf.program_mut(name).ok_or_else(stale_object)?.try_into().map_err(os_error)?;
        if let Err(ProgramError::NotLoaded) = program.fd() {
            program.load().map_err(os_error)?;
        }
        let program = program.fd().map_err(os_error)?;
        Private::new(|| create_link(program.as_fd(), interface, hook))
    }

    /// Takes one socket per receive queue, in order.
    pub(super) fn steer_to(&mut self, sockets: impl Iterator<Item = RawFd>) -> io::Result<()> {
        let map = self.ebpf.map_mut("SOCKETS").ok_or_else(stale_object)?;
        let mut map = XskMap::try_from(map).map_err(os_error)?;
        (0..)
            .zip(sockets)
            .try_for_each(|(queue, socket)| map.set(queue, socket, 0))
            .map_err(os_error)
    }

    pub(super) fn count(&self, counters: &mut LinkCounters) {
        let total = |verdict: Verdict| {
            let verdicts = PerCpuArray::<_, u64>::try_from(self.ebpf.map("VERDICTS")?).ok()?;
            Some(verdicts.get(&(verdict as u32), 0).ok()?.iter().sum::<u64>())
        };
        let counters: [_; Verdict::COUNT as usize] = [
            (Verdict::Redirected, &mut counters.xdp_redirected),
            (Verdict::Passed, &mut counters.xdp_passed),
            (Verdict::NoSocket, &mut counters.xdp_no_socket),
        ];
        for (verdict, counter) in counters {
            *counter += total(verdict).unwrap_or(0);
        }
    }

    pub(super) fn log_descriptor(&self) -> Option<RawFd> {
        self.log.as_ref().map(AsRawFd::as_raw_fd)
    }

    #[inline]
    pub(super) fn forward_log(&mut self) {
        if let Some(log) = &mut self.log {
            log.flush();
        }
    }
}

/// Aya's way to attach hides the descriptor, which a forked child must close, and may fall back to
/// netlink, which would outlive a crash.
fn create_link(program: BorrowedFd<'_>, interface: u32, hook: Hook) -> io::Result<OwnedFd> {
    const BPF_LINK_CREATE: libc::c_int = 28;
    const BPF_XDP: u32 = 37;
    let request = [program.as_raw_fd() as u32, interface, BPF_XDP, hook as u32];
    // SAFETY: the request is the start of `union bpf_attr`, and the kernel only reads it.
    match unsafe {
        libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, request.as_ptr(), size_of_val(&request))
    } {
        // SAFETY: the descriptor is new.
        link @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(link as RawFd) }),
        _ => Err(io::Error::last_os_error()),
    }
}

fn stale_object() -> io::Error {
    io::Error::other("ebpf/steer.o does not match this build; run: make ebpf")
}
