//! Transaction opcodes, and the headers that follow each.

use std::fmt;

/// A TAOpcode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Opcode(pub u8);

macro_rules! opcodes {
    ($($number:literal $name:ident,)*) => {
        #[allow(missing_docs)]
        impl Opcode {
            $(pub const $name: Self = Self($number);)*

            fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$name => Some(stringify!($name)),)*
                    _ => None,
                }
            }
        }
    };
}

opcodes! {
    0x00 SEND,
    0x01 SEND_WITH_IMMEDIATE,
    0x03 WRITE,
    0x04 WRITE_WITH_IMMEDIATE,
    0x05 WRITE_WITH_NOTIFY,
    0x06 READ,
    0x07 COMPARE_SWAP,
    0x08 SWAP,
    0x09 ATOMIC_STORE,
    0x0A ATOMIC_LOAD,
    0x0B FETCH_ADD,
    0x0C FETCH_SUB,
    0x0D FETCH_AND,
    0x0E FETCH_OR,
    0x0F FETCH_XOR,
    0x10 MANAGEMENT,
    0x11 TAACK,
    0x12 READ_RESPONSE,
    0x13 ATOMIC_RESPONSE,
    0x14 WRITE_WITH_BE,
    0x15 PREFETCH,
    0x17 WRITEBACK,
    0x18 WRITEBACK_WITH_BE,
}

impl Opcode {
    /// Whether it starts an ATAH, and not a BTAH.
    #[inline]
    pub fn is_answer(self) -> bool {
        matches!(self.0, 0x11..=0x13)
    }

    /// Whether its payload is for a receive buffer.
    #[inline]
    pub fn is_send(self) -> bool {
        matches!(self, Self::SEND | Self::SEND_WITH_IMMEDIATE)
    }

    /// Whether it is one of the three plain Writes.
    #[inline]
    pub fn is_write(self) -> bool {
        matches!(self.0, 0x03..=0x05)
    }

    /// Whether its payload is two operands.
    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self.0, 0x07..=0x0F)
    }

    /// Whether it has a MAETAH.
    #[inline]
    pub(super) fn names_memory(self) -> bool {
        matches!(self.0, 0x03..=0x0F | 0x14 | 0x15 | 0x17 | 0x18)
    }

    /// Whether it has an OFSTETAH. For Reads that is a matter of agreement.
    #[inline]
    pub(super) fn has_offset(self) -> bool {
        self.is_send() || matches!(self, Self::READ | Self::READ_RESPONSE)
    }

    /// Whether it has an IMMETAH.
    #[inline]
    pub(super) fn has_immediate(self) -> bool {
        matches!(self, Self::SEND_WITH_IMMEDIATE | Self::WRITE_WITH_IMMEDIATE)
    }
}

impl fmt::Display for Opcode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "OPCODE_{:#04X}", self.0),
        }
    }
}
