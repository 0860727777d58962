//! The base transport header and the extension headers that its opcode implies.

use super::opcode::code;
use super::{Aeth, Opcode, Position, Psn, Qpn, Service, Syndrome};
use crate::memory::{Atomic, Key};
use crate::wire::Malformed;
use crate::wire::fields::{Length, Reader, Writer};

/// The base transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bth {
    /// Service and operation.
    pub opcode: Opcode,
    /// Asks for a completion event at the receiver.
    pub solicited: bool,
    /// The partition.
    pub p_key: u16,
    /// The receiving queue pair.
    pub dest_qp: Qpn,
    /// Asks the responder for an acknowledgement.
    pub ack_request: bool,
    /// The sequence number.
    pub psn: Psn,
}

impl Bth {
    /// The size on the wire.
    pub const LEN: usize = 12;
    /// Full membership of the default partition, the only one that we join.
    pub const DEFAULT_P_KEY: u16 = 0xFFFF;
    /// The byte with FECN and BECN, which switches may change.
    pub(in crate::wire) const VARIANT_BYTE: usize = 4;
    const BECN: u8 = 0x40;

    /// Reads the fields, whatever the opcode and version.
    #[inline]
    pub fn parse(bytes: &[u8; Self::LEN]) -> Self {
        let [opcode, flags, p0, p1, _, q0, q1, q2, ack, s0, s1, s2] = *bytes;
        Self {
            opcode: Opcode(opcode),
            solicited: flags & 0x80 != 0,
            p_key: u16::from_be_bytes([p0, p1]),
            dest_qp: Qpn::new(u32::from_be_bytes([0, q0, q1, q2])),
            ack_request: ack & 0x80 != 0,
            psn: Psn::new(u32::from_be_bytes([0, s0, s1, s2])),
        }
    }

    /// The same for the only version that exists. Also returns the pad count.
    #[inline(always)]
    pub(super) fn parse_checked(bytes: &[u8; Self::LEN]) -> Result<(Self, usize), Malformed> {
        match (bytes[1] >> 4 & 3, bytes[1] & 0x0F) {
            (pad, 0) => Ok((Self::parse(bytes), pad.into())),
            _ => Err(Malformed::Version),
        }
    }

    #[inline]
    pub(super) fn to_bytes(self, pad: usize) -> [u8; Self::LEN] {
        let flags = u8::from(self.solicited) << 7 | (pad as u8) << 4;
        let becn = Self::BECN * u8::from(self.opcode == Opcode::CNP);
        let words = [
            u32::from(self.opcode.0) << 24 | u32::from(flags) << 16 | u32::from(self.p_key),
            u32::from(becn) << 24 | self.dest_qp.get(),
            u32::from(self.ack_request) << 31 | self.psn.get(),
        ];
        let mut bytes = [0; Self::LEN];
        for (place, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_be_bytes();
        }
        bytes
    }
}

/// The RDMA extended transport header: a range of the responder's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reth {
    /// The first byte.
    pub address: u64,
    /// The key that grants access.
    pub key: Key,
    /// The length of the whole message.
    pub len: u32,
}

/// The datagram extended transport header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deth {
    /// Must equal the receiving queue pair's.
    pub q_key: u32,
    /// The sending queue pair.
    pub source_qp: Qpn,
}

/// What a packet asks or answers, with its extension headers.
///
/// A `target` is present exactly on a first packet. Only a last packet has an `immediate` or an
/// `invalidate`, and never both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum Operation {
    Send {
        position: Position,
        immediate: Option<u32>,
        invalidate: Option<Key>,
    },
    Write {
        position: Position,
        target: Option<Reth>,
        immediate: Option<u32>,
    },
    Datagram {
        deth: Deth,
        immediate: Option<u32>,
    },
    ReadRequest(Reth),
    /// A middle packet has no `aeth`.
    ReadResponse {
        position: Position,
        aeth: Option<Aeth>,
    },
    Acknowledge(Aeth),
    Atomic {
        address: u64,
        key: Key,
        atomic: Atomic,
    },
    AtomicAcknowledge {
        aeth: Aeth,
        original: u64,
    },
    Flush {
        selector: u32,
        target: Reth,
    },
    AtomicWrite(Reth),
    CongestionNotification,
    /// Its payload is an [`extension::Message`](crate::wire::extension::Message).
    Extension,
}

/// All transport headers of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The base header.
    pub bth: Bth,
    /// The extension headers.
    pub operation: Operation,
}

impl Header {
    /// A header in the default partition, with no flags set.
    #[inline(always)]
    pub fn new(service: Service, dest_qp: Qpn, psn: Psn, operation: Operation) -> Self {
        let bth = Bth {
            opcode: operation.opcode(service),
            solicited: false,
            p_key: Bth::DEFAULT_P_KEY,
            dest_qp,
            ack_request: false,
            psn,
        };
        Self { bth, operation }
    }

    /// Parses the headers at the start of `bytes`. Also returns their length and the pad count.
    #[inline(always)]
    pub(super) fn parse(bytes: &[u8]) -> Result<(Self, usize, usize), Malformed> {
        let mut reader = Reader(bytes);
        let (bth, pad) = Bth::parse_checked(&reader.bytes()?)?;
        let operation = Operation::parse(bth.opcode, &mut reader)?;
        let len = bytes.len() - reader.0.len();
        Ok((Self { bth, operation }, len, pad))
    }

    /// The bytes that the headers take on the wire.
    #[inline(always)]
    pub fn wire_len(&self) -> usize {
        let mut len = Length(Bth::LEN);
        self.operation.emit(&mut len);
        len.0
    }

    /// Fills `out`, which is [`wire_len`](Self::wire_len) long.
    #[inline(always)]
    pub(super) fn emit(&self, mut out: &mut [u8], pad: usize) {
        Writer::bytes(&mut out, &self.bth.to_bytes(pad));
        self.operation.emit(&mut out);
    }
}

impl Operation {
    /// Whether a responder sends this, rather than a requester.
    #[inline]
    pub fn is_response(&self) -> bool {
        matches!(
            self,
            Self::ReadResponse { .. } | Self::Acknowledge(_) | Self::AtomicAcknowledge { .. }
        )
    }

    #[inline]
    pub(super) fn carries_payload(&self) -> bool {
        matches!(
            self,
            Self::Send { .. }
                | Self::Write { .. }
                | Self::Datagram { .. }
                | Self::ReadResponse { .. }
                | Self::AtomicWrite(_)
                | Self::Extension
        )
    }

    #[inline(always)]
    fn opcode(&self, service: Service) -> Opcode {
        use Position::{First, Last, Middle, Only};
        // SENDs and WRITEs number their six variants alike.
        let variant = |position, immediate: Option<u32>| match position {
            First => code::SEND_FIRST,
            Middle => code::SEND_MIDDLE,
            Last => code::SEND_LAST + u8::from(immediate.is_some()),
            Only => code::SEND_ONLY + u8::from(immediate.is_some()),
        };
        let code = match *self {
            Self::Send { position, immediate, invalidate } => match (position, invalidate) {
                (Last, Some(_)) => code::SEND_LAST_INVALIDATE,
                (Only, Some(_)) => code::SEND_ONLY_INVALIDATE,
                _ => variant(position, immediate),
            },
            Self::Write { position, immediate, .. } => {
                code::WRITE_FIRST + variant(position, immediate)
            }
            Self::Datagram { immediate, .. } => variant(Only, immediate),
            Self::ReadRequest(_) => code::READ_REQUEST,
            Self::ReadResponse { position, .. } => match position {
                First => code::READ_RESPONSE_FIRST,
                Middle => code::READ_RESPONSE_MIDDLE,
                Last => code::READ_RESPONSE_LAST,
                Only => code::READ_RESPONSE_ONLY,
            },
            Self::Acknowledge(_) => code::ACKNOWLEDGE,
            Self::Atomic { atomic, .. } => match atomic {
                Atomic::CompareSwap { .. } => code::COMPARE_SWAP,
                Atomic::FetchAdd(_) => code::FETCH_ADD,
            },
            Self::AtomicAcknowledge { .. } => code::ATOMIC_ACKNOWLEDGE,
            Self::Flush { .. } => code::FLUSH,
            Self::AtomicWrite(_) => code::ATOMIC_WRITE,
            Self::CongestionNotification => return Opcode::CNP,
            Self::Extension => return Opcode::EXTENSION,
        };
        Opcode(service as u8 | code)
    }

    #[inline(always)]
    fn parse(opcode: Opcode, reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        use Position::{First, Last, Middle, Only};
        const VARIANTS: [(Position, bool); 6] = [
            (First, false),
            (Middle, false),
            (Last, false),
            (Last, true),
            (Only, false),
            (Only, true),
        ];
        if opcode == Opcode::CNP {
            reader.bytes::<CNP_RESERVED>()?;
            return Ok(Self::CongestionNotification);
        }
        if opcode == Opcode::EXTENSION {
            return Ok(Self::Extension);
        }
        let service = opcode.service().ok_or(Malformed::Opcode)?;
        let code = opcode.code();
        Ok(match code {
            _ if service == Service::Ud => Self::Datagram {
                deth: Deth { q_key: reader.u32()?, source_qp: Qpn::new(reader.u32()?) },
                immediate: reader.optional(code == code::SEND_ONLY_IMMEDIATE, Reader::u32)?,
            },
            code::SEND_FIRST..=code::SEND_ONLY_IMMEDIATE => {
                let (position, has_immediate) = VARIANTS[usize::from(code)];
                let immediate = reader.optional(has_immediate, Reader::u32)?;
                Self::Send { position, immediate, invalidate: None }
            }
            code::SEND_LAST_INVALIDATE | code::SEND_ONLY_INVALIDATE => Self::Send {
                position: Position::new(code == code::SEND_ONLY_INVALIDATE, true),
                immediate: None,
                invalidate: Some(Key(reader.u32()?)),
            },
            code::WRITE_FIRST..=code::WRITE_ONLY_IMMEDIATE => {
                let (position, has_immediate) = VARIANTS[usize::from(code - code::WRITE_FIRST)];
                let target = reader.optional(position.is_first(), Reader::reth)?;
                let immediate = reader.optional(has_immediate, Reader::u32)?;
                Self::Write { position, target, immediate }
            }
            code::READ_REQUEST => Self::ReadRequest(reader.reth()?),
            code::READ_RESPONSE_FIRST..=code::READ_RESPONSE_ONLY => {
                let position =
                    [First, Middle, Last, Only][usize::from(code - code::READ_RESPONSE_FIRST)];
                let aeth = reader.optional(position != Middle, Reader::aeth)?;
                Self::ReadResponse { position, aeth }
            }
            code::ACKNOWLEDGE => Self::Acknowledge(reader.aeth()?),
            code::ATOMIC_ACKNOWLEDGE => {
                Self::AtomicAcknowledge { aeth: reader.aeth()?, original: reader.u64()? }
            }
            code::COMPARE_SWAP | code::FETCH_ADD => {
                let (address, key) = (reader.u64()?, Key(reader.u32()?));
                let (operand, expected) = (reader.u64()?, reader.u64()?);
                let atomic = match code {
                    code::FETCH_ADD => Atomic::FetchAdd(operand),
                    _ => Atomic::CompareSwap { expected, new: operand },
                };
                Self::Atomic { address, key, atomic }
            }
            code::FLUSH => Self::Flush { selector: reader.u32()?, target: reader.reth()? },
            code::ATOMIC_WRITE => Self::AtomicWrite(reader.reth()?),
            _ => return Err(Malformed::Opcode),
        })
    }

    #[inline(always)]
    fn emit(&self, writer: &mut impl Writer) {
        match *self {
            Self::Send { immediate, invalidate, .. } => {
                write_optional(writer, invalidate.map(|key| key.0).or(immediate))
            }
            Self::Write { target, immediate, .. } => {
                if let Some(target) = target {
                    write_reth(writer, target);
                }
                write_optional(writer, immediate);
            }
            Self::Datagram { deth, immediate } => {
                writer.u32(deth.q_key);
                writer.u32(deth.source_qp.get());
                write_optional(writer, immediate);
            }
            Self::ReadRequest(target) | Self::AtomicWrite(target) => write_reth(writer, target),
            Self::ReadResponse { aeth, .. } => {
                if let Some(aeth) = aeth {
                    write_aeth(writer, aeth);
                }
            }
            Self::Acknowledge(aeth) => write_aeth(writer, aeth),
            Self::Atomic { address, key, atomic } => {
                let (operand, expected) = match atomic {
                    Atomic::FetchAdd(addend) => (addend, 0),
                    Atomic::CompareSwap { expected, new } => (new, expected),
                };
                writer.u64(address);
                writer.u32(key.0);
                writer.u64(operand);
                writer.u64(expected);
            }
            Self::AtomicAcknowledge { aeth, original } => {
                write_aeth(writer, aeth);
                writer.u64(original);
            }
            Self::Flush { selector, target } => {
                writer.u32(selector);
                write_reth(writer, target);
            }
            Self::CongestionNotification => writer.bytes(&[0; CNP_RESERVED]),
            Self::Extension => {}
        }
    }
}

const CNP_RESERVED: usize = 16;

impl Reader<'_> {
    #[inline(always)]
    fn reth(&mut self) -> Result<Reth, Malformed> {
        let (address, key, len) = (self.u64()?, Key(self.u32()?), self.u32()?);
        Ok(Reth { address, key, len })
    }

    #[inline(always)]
    fn aeth(&mut self) -> Result<Aeth, Malformed> {
        let [syndrome, m0, m1, m2] = self.bytes()?;
        Ok(Aeth {
            syndrome: Syndrome::from_byte(syndrome),
            msn: u32::from_be_bytes([0, m0, m1, m2]),
        })
    }
}

#[inline(always)]
fn write_optional(writer: &mut impl Writer, field: Option<u32>) {
    if let Some(field) = field {
        writer.u32(field);
    }
}

#[inline(always)]
fn write_reth(writer: &mut impl Writer, reth: Reth) {
    writer.u64(reth.address);
    writer.u32(reth.key.0);
    writer.u32(reth.len);
}

#[inline(always)]
fn write_aeth(writer: &mut impl Writer, aeth: Aeth) {
    let [_, m0, m1, m2] = aeth.msn.to_be_bytes();
    writer.bytes(&[aeth.syndrome.to_byte(), m0, m1, m2]);
}
