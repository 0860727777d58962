//! How many receive queues an interface really uses.

use std::os::fd::{AsFd, AsRawFd};

const ETHTOOL_GCHANNELS: u32 = 0x3C;

/// `struct ethtool_channels`.
#[derive(Default)]
#[repr(C)]
struct Channels {
    command: u32,
    maximums: [u32; 4],
    rx: u32,
    tx: u32,
    other: u32,
    combined: u32,
}

/// Asks in the network namespace of `socket`. Not every driver can say.
pub(super) fn receive_queues(socket: impl AsFd, interface: &str) -> Option<u32> {
    let mut channels = Channels { command: ETHTOOL_GCHANNELS, ..Channels::default() };
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_data = (&raw mut channels).cast();
    // SAFETY: both structs have the kernel's layout, and outlive the call.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    Some(channels.rx + channels.combined).filter(|&queues| queues > 0)
}
