//! The small number types of RoCE.

use std::fmt;

const MASK_24: u32 = 0xFF_FFFF;

/// A 24-bit queue pair number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// Where connection management is at home.
    pub const MANAGEMENT: Self = Self(1);

    /// Keeps the low 24 bits.
    pub const fn new(number: u32) -> Self {
        Self(number & MASK_24)
    }

    /// The number of the `index`th queue pair of the process that holds `slot`.
    pub const fn in_slot(slot: u8, index: u16) -> Self {
        Self((slot as u32) << 16 | index as u32)
    }

    /// The number itself.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The top byte, which tells apart the anyrdma processes of a host.
    pub const fn slot(self) -> u8 {
        (self.0 >> 16) as u8
    }

    /// The part that tells apart the queue pairs of a process.
    pub const fn index(self) -> u16 {
        self.0 as u16
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// A 24-bit packet sequence number.
///
/// Only the wire wraps. State machines count in 64 bits, and [`widen`](Self::widen) what arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits.
    pub const fn new(number: u32) -> Self {
        Self(number & MASK_24)
    }

    /// The number itself.
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The PSN of a 64-bit sequence number.
    pub const fn of(sequence: u64) -> Self {
        Self::new(sequence as u32)
    }

    /// A sequence number to start from, high enough for every older PSN to have one too.
    pub const fn first_sequence(self) -> u64 {
        1 << 24 | self.0 as u64
    }

    /// The sequence number with this PSN that is nearest to `near`.
    pub const fn widen(self, near: u64) -> u64 {
        let distance = (self.0.wrapping_sub(near as u32) << 8) as i32 >> 8;
        near.wrapping_add_signed(distance as i64)
    }
}

/// A path MTU: the most payload that one packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u16);

impl Mtu {
    /// The smallest path MTU.
    pub const MIN: Self = Self(256);
    /// The largest path MTU.
    pub const MAX: Self = Self(4096);
    /// The most that a packet adds to its payload: IPv6, UDP, BTH, RETH, immediate and ICRC.
    pub const OVERHEAD: u32 = 40 + 8 + 12 + 16 + 4 + 4;

    /// Accepts 256, 512, 1024, 2048 and 4096.
    pub const fn new(bytes: u32) -> Option<Self> {
        match bytes {
            256 | 512 | 1024 | 2048 | 4096 => Some(Self(bytes as u16)),
            _ => None,
        }
    }

    /// The largest path MTU whose packets all fit a link with this IP MTU.
    pub fn fitting(link_mtu: u32) -> Option<Self> {
        let room = link_mtu.checked_sub(Self::OVERHEAD)?.min(Self::MAX.bytes());
        Self::new(1 << room.checked_ilog2()?)
    }

    /// The MTU with this InfiniBand code, from 1 for 256 to 5 for 4096.
    pub const fn from_code(code: u32) -> Option<Self> {
        if code <= 5 { Self::new(128 << code) } else { None }
    }

    /// Its InfiniBand code.
    pub const fn code(self) -> u8 {
        self.0.trailing_zeros() as u8 - 7
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        self.0 as u32
    }

    /// The packets in a message of `len` bytes. An empty message still takes one.
    pub fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> self.0.trailing_zeros()) + 1
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psns_widen_across_the_wrap_in_both_directions() {
        let last = Psn::new(0xFF_FFFF).first_sequence();
        assert_eq!(Psn::new(2).widen(last), last + 3);
        assert_eq!(Psn::new(0xFF_FFFE).widen(last + 3), last - 1);
        assert_eq!(Psn::of(last + 0x7F_FFFF).widen(last), last + 0x7F_FFFF);
        assert_eq!(Psn::of(last + 0x80_0000).widen(last), last - 0x80_0000);
    }

    #[test]
    fn the_path_mtu_leaves_room_for_every_header() {
        let fitting = |link| Mtu::fitting(link).map(Mtu::bytes);
        assert_eq!(fitting(0), None);
        assert_eq!(fitting(339), None);
        assert_eq!(fitting(340), Some(256));
        assert_eq!(fitting(1500), Some(1024));
        assert_eq!(fitting(4179), Some(2048));
        assert_eq!(fitting(4180), Some(4096));
        assert_eq!(fitting(65536), Some(4096));
    }

    #[test]
    fn packets_round_up_and_are_never_zero() {
        let packets = [0, 1, 256, 257, 1 << 31].map(|len| Mtu::MIN.packets(len));
        assert_eq!(packets, [1, 1, 1, 2, 1 << 23]);
    }
}
