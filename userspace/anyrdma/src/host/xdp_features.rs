//! What a driver can do with XDP, as kernels from 6.3 tell through generic netlink.

use netlink_sys::protocols::NETLINK_GENERIC;
use netlink_sys::{Socket, SocketAddr};

#[derive(Clone, Copy, Debug)]
pub(crate) struct XdpFeatures {
    pub(crate) native: bool,
    pub(crate) zero_copy: bool,
    pub(crate) multi_buffer: bool,
}

impl XdpFeatures {
    pub(crate) fn of(interface: u32) -> Option<Self> {
        const CONTROL: u16 = libc::GENL_ID_CTRL as u16;
        const GET_FAMILY: u8 = libc::CTRL_CMD_GETFAMILY as u8;
        const FAMILY_ID: u16 = libc::CTRL_ATTR_FAMILY_ID as u16;
        const FAMILY_NAME: u16 = libc::CTRL_ATTR_FAMILY_NAME as u16;
        const GET_DEVICE: u8 = 1;
        const DEVICE_INDEX: u16 = 1;
        const DEVICE_FEATURES: u16 = 3;
        let socket = Socket::new(NETLINK_GENERIC).ok()?;
        socket.connect(&SocketAddr::new(0, 0)).ok()?;
        let family = ask(&socket, (CONTROL, GET_FAMILY), (FAMILY_NAME, b"netdev\0\0"), FAMILY_ID)?;
        let command = (u16::from_ne_bytes(family), GET_DEVICE);
        let bits =
            ask(&socket, command, (DEVICE_INDEX, &interface.to_ne_bytes()), DEVICE_FEATURES)?;
        let has = |bit: u32| u64::from_ne_bytes(bits) >> bit & 1 == 1;
        Some(Self { native: has(0) && has(1), zero_copy: has(3), multi_buffer: has(5) })
    }
}

/// Sends a command with one attribute, of whole words, and picks one from the answer.
fn ask<const N: usize>(
    socket: &Socket,
    (family, command): (u16, u8),
    (kind, value): (u16, &[u8]),
    wanted: u16,
) -> Option<[u8; N]> {
    const HEADERS: usize = 20;
    let request = [
        &((HEADERS + 4 + value.len()) as u32).to_ne_bytes()[..],
        &family.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[command, 1, 0, 0],
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ];
    socket.send(&request.concat(), 0).ok()?;
    let (answer, _) = socket.recv_from_full().ok()?;
    let mut rest = answer.get(HEADERS..).filter(|_| answer[4..6] == family.to_ne_bytes())?;
    loop {
        let (&[a, b, c, d], value) = rest.split_first_chunk()?;
        if u16::from_ne_bytes([c, d]) == wanted {
            return value.first_chunk().copied();
        }
        rest = rest.get(usize::from(u16::from_ne_bytes([a, b])).next_multiple_of(4).max(4)..)?;
    }
}
