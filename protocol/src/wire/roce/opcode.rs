//! The first byte of a packet: a service in the top three bits, an operation in the rest.

use std::fmt;

/// A transport service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    /// Reliable connection: every operation, exactly once and in order.
    Rc = 0x00,
    /// Unreliable connection: SEND and WRITE. A lost packet loses its message.
    Uc = 0x20,
    /// Unreliable datagram: single-packet SENDs to any peer.
    Ud = 0x60,
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
        })
    }
}

/// Where in its message a packet lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    /// The position of a packet that is, or is not, the first and the last.
    pub const fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    /// Whether the packet starts a message.
    pub const fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    /// Whether the packet ends a message.
    pub const fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// An opcode byte, known or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Opcode(pub u8);

macro_rules! operations {
    ($($name:ident = $code:literal,)*) => {
        /// The low five bits of an opcode.
        #[allow(dead_code, reason = "some codes are only ever reached as part of a range")]
        pub(super) mod code {
            $(pub(in super::super) const $name: u8 = $code;)*
        }

        fn operation_name(code: u8) -> Option<&'static str> {
            match code {
                $($code => Some(stringify!($name)),)*
                _ => None,
            }
        }
    };
}

operations! {
    SEND_FIRST = 0x00,
    SEND_MIDDLE = 0x01,
    SEND_LAST = 0x02,
    SEND_LAST_IMMEDIATE = 0x03,
    SEND_ONLY = 0x04,
    SEND_ONLY_IMMEDIATE = 0x05,
    WRITE_FIRST = 0x06,
    WRITE_MIDDLE = 0x07,
    WRITE_LAST = 0x08,
    WRITE_LAST_IMMEDIATE = 0x09,
    WRITE_ONLY = 0x0A,
    WRITE_ONLY_IMMEDIATE = 0x0B,
    READ_REQUEST = 0x0C,
    READ_RESPONSE_FIRST = 0x0D,
    READ_RESPONSE_MIDDLE = 0x0E,
    READ_RESPONSE_LAST = 0x0F,
    READ_RESPONSE_ONLY = 0x10,
    ACKNOWLEDGE = 0x11,
    ATOMIC_ACKNOWLEDGE = 0x12,
    COMPARE_SWAP = 0x13,
    FETCH_ADD = 0x14,
    SEND_LAST_INVALIDATE = 0x16,
    SEND_ONLY_INVALIDATE = 0x17,
    FLUSH = 0x1C,
    ATOMIC_WRITE = 0x1D,
}

impl Opcode {
    /// A congestion notification, which belongs to no service.
    pub const CNP: Self = Self(0x81);
    /// Our own, from the range that is left to vendors. A standard peer drops it in silence.
    pub const EXTENSION: Self = Self(0xDA);

    pub(super) const fn code(self) -> u8 {
        self.0 & 0x1F
    }

    /// Whether an RC responder sends it.
    pub const fn is_response(self) -> bool {
        matches!(self.0, code::READ_RESPONSE_FIRST..=code::ATOMIC_ACKNOWLEDGE)
    }

    /// Whether it is that of a packet from the middle of an RC message.
    #[inline]
    pub const fn is_rc_middle(self) -> bool {
        self.is_write_middle() || matches!(self.0, code::SEND_MIDDLE | code::READ_RESPONSE_MIDDLE)
    }

    #[inline]
    pub(crate) const fn is_write_middle(self) -> bool {
        self.0 == code::WRITE_MIDDLE
    }

    #[inline]
    pub(crate) const fn is_write_only(self) -> bool {
        self.0 == code::WRITE_ONLY
    }

    /// Where it lies, if it is that of an RC SEND with no extension header.
    #[inline]
    pub(super) const fn plain_send_position(self) -> Option<Position> {
        use Position::{First, Last, Middle, Only};
        const BY_CODE: [Option<Position>; 5] =
            [Some(First), Some(Middle), Some(Last), None, Some(Only)];
        if self.0 <= code::SEND_ONLY { BY_CODE[self.0 as usize] } else { None }
    }

    /// The service, if it is one of ours and has this operation.
    #[inline]
    pub const fn service(self) -> Option<Service> {
        match (self.0 & 0xE0, self.code()) {
            (0x00, _) => Some(Service::Rc),
            (0x20, ..=code::WRITE_ONLY_IMMEDIATE) => Some(Service::Uc),
            (0x60, code::SEND_ONLY | code::SEND_ONLY_IMMEDIATE) => Some(Service::Ud),
            _ => None,
        }
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.service(), operation_name(self.code())) {
            (Some(service), Some(name)) => write!(f, "{service}_{name}"),
            _ if *self == Self::CNP => f.write_str("CNP"),
            _ if *self == Self::EXTENSION => f.write_str("EXTENSION"),
            _ => write!(f, "UNKNOWN_{:#04x}", self.0),
        }
    }
}
