//! Loads and attaches the XDP program of `ebpf/`.

#[path = "../../../../../ebpf/src/verdict.rs"]
#[allow(unreachable_pub)]
mod verdict;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use anyrdma_protocol::wire::cm::gid;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{Array, HashMap, PerCpuArray, XskMap};
use aya::programs::{ProgramError, Xdp};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;

use super::{Seat, XdpMode};
use crate::Config;
use crate::error::os_error;
use crate::fork::Private;
use crate::host::Interface;
use crate::link::LinkCounters;
use verdict::Verdict;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/steer.o");

/// How many addresses an interface may gain, and still have them steered.
const SPARE_ADDRESSES: u32 = 256;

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
    /// Those in the map.
    addresses: Vec<IpAddr>,
    /// The kernel detaches the program when this closes, however the process ends.
    attachment: Option<(Private, Hook)>,
    log: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Program {
    pub(super) fn load(
        interface: &Interface,
        Seat { slot, has_socket }: Seat,
        config: &Config,
    ) -> io::Result<Self> {
        // With the level at zero, the verifier removes the logging code.
        let logs = log::log_enabled!(log::Level::Debug);
        let level = if logs { u8::MAX } else { 0 };
        let allowed = config.allow.prefixes();
        let mut ebpf = EbpfLoader::new()
            .override_global("FIRST_ADDRESS", &gid(interface.addresses[0]).octets(), true)
            .override_global("SLOT", &slot, true)
            .override_global("TAG_TYPE", &config.tag_type, true)
            .override_global("OWNS_ADDRESSES", &u8::from(interface.owns_addresses), true)
            .override_global("HAS_ALLOW_LIST", &u8::from(!allowed.is_empty()), true)
            .override_global(aya_log::LEVEL, &level, true)
            .map_max_entries("SOCKETS", interface.receive_queues)
            .map_max_entries("ADDRESSES", interface.addresses.len() as u32 + SPARE_ADDRESSES)
            .map_max_entries("ALLOWED", allowed.len().max(1) as u32)
            .load(OBJECT)
            .map_err(os_error)?;
        let map = ebpf.map_mut("ALLOWED").ok_or_else(stale_object)?;
        let mut map = LpmTrie::<_, [u8; 16], u8>::try_from(map).map_err(os_error)?;
        for (prefix, len, admits) in allowed {
            map.insert(&Key::new(len.into(), prefix.octets()), u8::from(admits), 0)
                .map_err(os_error)?;
        }
        let log = logs.then(|| EbpfLogger::init(&mut ebpf)).transpose().map_err(os_error)?;
        let mut program = Self { ebpf, has_socket, addresses: Vec::new(), attachment: None, log };
        program.set_addresses(&interface.addresses).map(|()| program)
    }

    pub(super) fn set_addresses(&mut self, addresses: &[IpAddr]) -> io::Result<()> {
        if self.addresses == addresses {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.addresses, addresses.to_vec());
        let map = self.ebpf.map_mut("ADDRESSES").ok_or_else(stale_object)?;
        let mut map = HashMap::<_, [u8; 16], u8>::try_from(map).map_err(os_error)?;
        for &gone in before.iter().filter(|ip| !addresses.contains(ip)) {
            // It is missing only if the map was full.
            let _ = map.remove(&gid(gone).octets());
        }
        addresses.iter().try_for_each(|&ip| map.insert(gid(ip).octets(), 1, 0)).map_err(os_error)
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
            (Verdict::NotAllowed, &mut counters.dropped_not_allowed),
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
#[allow(unsafe_code, reason = "a system call")]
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
