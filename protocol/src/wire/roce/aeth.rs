//! The acknowledgement header.

use std::time::Duration;

/// The ACK extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aeth {
    /// The responder's answer.
    pub syndrome: Syndrome,
    /// How many request messages the responder has finished, modulo 2^24.
    pub msn: u32,
}

/// The responder's answer to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syndrome {
    /// Everything up to and including the PSN was executed. Holds the receive credit code.
    Ack(u8),
    /// The packet with this PSN found no receive buffer.
    ReceiverNotReady(RnrDelay),
    /// The packet with this PSN was not executed.
    Nak(Nak),
    /// A value with no meaning for our services.
    Reserved(u8),
}

/// Why a request was not executed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    /// It never came, but a later one did. The only NAK that a resend can cure.
    Sequence = 0x60,
    /// Its opcode, length or alignment is wrong, or the queue pair does not allow it.
    InvalidRequest = 0x61,
    /// Its key, bounds or rights are wrong.
    RemoteAccess = 0x62,
    /// The responder failed for a reason of its own.
    RemoteOperation = 0x63,
}

impl Syndrome {
    /// An ACK that reports no credits.
    pub const ACK: Self = Self::Ack(0x1F);

    /// Decodes the syndrome byte.
    pub fn from_byte(byte: u8) -> Self {
        match byte {
            0x00..=0x1F => Self::Ack(byte),
            0x20..=0x3F => Self::ReceiverNotReady(RnrDelay::from_code(byte)),
            0x60 => Self::Nak(Nak::Sequence),
            0x61 => Self::Nak(Nak::InvalidRequest),
            0x62 => Self::Nak(Nak::RemoteAccess),
            0x63 => Self::Nak(Nak::RemoteOperation),
            _ => Self::Reserved(byte),
        }
    }

    /// The syndrome byte.
    pub fn to_byte(self) -> u8 {
        match self {
            Self::Ack(credits) => credits & 0x1F,
            Self::ReceiverNotReady(delay) => 0x20 | delay.0,
            Self::Nak(nak) => nak as u8,
            Self::Reserved(byte) => byte,
        }
    }
}

/// How long a requester must wait after an RNR NAK, as a 5-bit code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RnrDelay(u8);

impl RnrDelay {
    /// Keeps the low five bits. Code 1 is 10 us, 12 is 640 us, 31 is 492 ms, and 0 is 655 ms.
    pub const fn from_code(code: u8) -> Self {
        Self(code & 0x1F)
    }

    /// The wait that the code stands for.
    pub fn duration(self) -> Duration {
        // From code 2 on, the series runs 2, 3, 4, 6, 8, 12, ... and code 0 continues it as 32.
        let tens_of_micros = match if self.0 == 0 { 32 } else { u64::from(self.0) } {
            1 => 1,
            code => (2 + code % 2) << (code / 2 - 1),
        };
        Duration::from_micros(10 * tens_of_micros)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_give_the_specified_waits() {
        let micros = [
            655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1_280, 1_920,
            2_560, 3_840, 5_120, 7_680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920,
            122_880, 163_840, 245_760, 327_680, 491_520,
        ];
        for (code, micros) in (0..).zip(micros) {
            assert_eq!(RnrDelay::from_code(code).duration().as_micros(), micros);
        }
    }

    #[test]
    fn every_syndrome_byte_survives_a_round_trip() {
        for byte in 0..=u8::MAX {
            assert_eq!(Syndrome::from_byte(byte).to_byte(), byte);
        }
    }
}
