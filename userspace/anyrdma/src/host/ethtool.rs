//! What an interface's driver says of itself, its queues and its speed. Not every driver can say.

#![allow(unsafe_code, reason = "an ioctl")]

use std::os::fd::{AsFd, AsRawFd};

const ETHTOOL_GSET: u32 = 0x01;
const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GCHANNELS: u32 = 0x3C;

/// Runs a command in the network namespace of `socket`, and returns its struct as words. They stay
/// zero if it fails.
fn ask(socket: impl AsFd, interface: &str, command: u32) -> [u32; 64] {
    let mut words = [0; _];
    words[0] = command;
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_data = (&raw mut words).cast();
    // SAFETY: both outlive the call, and the struct of each command is shorter than `words`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    words
}

/// Those that it really uses.
pub(super) fn receive_queues(socket: impl AsFd, interface: &str) -> Option<u32> {
    let [_, _, _, _, _, rx, _, _, combined, ..] = ask(socket, interface, ETHTOOL_GCHANNELS);
    Some(rx + combined).filter(|&queues| queues > 0)
}

/// The most that it could use.
pub(crate) fn max_queues(socket: impl AsFd, interface: &str) -> Option<u32> {
    let [_, rx, _, _, combined, ..] = ask(socket, interface, ETHTOOL_GCHANNELS);
    Some(rx.max(combined)).filter(|&queues| queues > 0)
}

pub(crate) fn driver(socket: impl AsFd, interface: &str) -> Option<String> {
    let words = ask(socket, interface, ETHTOOL_GDRVINFO);
    let bytes = words[1..9].iter().flat_map(|word| word.to_ne_bytes());
    let name = String::from_iter(bytes.take_while(|&byte| byte != 0).map(char::from));
    Some(name).filter(|name| !name.is_empty())
}

/// In bits per second.
pub(super) fn speed(socket: impl AsFd, interface: &str) -> Option<u64> {
    let words = ask(socket, interface, ETHTOOL_GSET);
    let [low, high] = [words[3], words[7]].map(|word| {
        let [first, second, ..] = word.to_ne_bytes();
        u32::from(u16::from_ne_bytes([first, second]))
    });
    Some(high << 16 | low)
        .filter(|mbit| ![0, 0xFFFF, u32::MAX].contains(mbit))
        .map(|mbit| u64::from(mbit) * 1_000_000)
}
