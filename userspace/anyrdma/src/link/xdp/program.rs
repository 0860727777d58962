//! Loads and attaches the XDP program of `ebpf/`.

#[path = "../../../../../ebpf/src/verdict.rs"]
#[allow(unreachable_pub)]
mod verdict;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};

use aya::maps::{HashMap, PerCpuArray, XskMap};
use aya::programs::links::FdLink;
use aya::programs::{self, ProgramError, Xdp};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;

use super::XdpMode;
use crate::error::os_error;
use crate::host::Interface;
use crate::link::LinkCounters;
use verdict::Verdict;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../ebpf/steer.o");

pub(super) struct Program {
    ebpf: Ebpf,
    /// The kernel detaches the program when this closes, however the process ends.
    attachment: Option<(FdLink, programs::XdpMode)>,
    log: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Program {
    pub(super) fn load(interface: &Interface) -> io::Result<Self> {
        // With the level at zero, the verifier removes the logging code.
        let logs = log::log_enabled!(log::Level::Debug);
        let level = if logs { u8::MAX } else { 0 };
        let keys: Vec<_> = interface
            .addresses
            .iter()
            .map(|address| match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            })
            .collect();
        let mut ebpf = EbpfLoader::new()
            .override_global("FIRST_ADDRESS", &keys[0], true)
            .override_global(aya_log::LEVEL, &level, true)
            .map_max_entries("SOCKETS", interface.receive_queues)
            .map_max_entries("ADDRESSES", keys.len() as u32)
            .load(OBJECT)
            .map_err(os_error)?;
        let map = ebpf.map_mut("ADDRESSES").ok_or_else(stale_object)?;
        let mut addresses = HashMap::<_, [u8; 16], u8>::try_from(map).map_err(os_error)?;
        keys.iter().try_for_each(|key| addresses.insert(key, 1, 0)).map_err(os_error)?;
        let log = logs.then(|| EbpfLogger::init(&mut ebpf)).transpose().map_err(os_error)?;
        Ok(Self { ebpf, attachment: None, log })
    }

    /// Attaches where `mode` needs it. Another's program is never replaced: that gives EBUSY.
    pub(super) fn attach(
        &mut self,
        interface: u32,
        mode: XdpMode,
        multi_buffer: bool,
    ) -> io::Result<()> {
        let hook = if mode == XdpMode::Generic {
            programs::XdpMode::Skb
        } else {
            programs::XdpMode::Driver
        };
        // Attaching resets the queues of many NICs, so do it no more often than needed.
        if self.attachment.as_ref().is_some_and(|attached| attached.1 == hook) {
            return Ok(());
        }
        self.attachment = None;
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
        hook: programs::XdpMode,
        multi_buffer: bool,
    ) -> io::Result<FdLink> {
        let name = if multi_buffer { "anyrdma_frags" } else { "anyrdma" };
        let program: &mut Xdp =
            self.ebpf.program_mut(name).ok_or_else(stale_object)?.try_into().map_err(os_error)?;
        if let Err(ProgramError::NotLoaded) = program.fd() {
            program.load().map_err(os_error)?;
        }
        let id = program.attach_to_if_index(interface, hook).map_err(|error| match error {
            ProgramError::SyscallError(error) => error.io_error,
            error => os_error(error),
        })?;
        // Aya may fall back to netlink, which would outlive a crash. That fails here, and detaches.
        FdLink::try_from(program.take_link(id).map_err(os_error)?).map_err(os_error)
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

fn stale_object() -> io::Error {
    io::Error::other("ebpf/steer.o does not match this build; run: make ebpf")
}
