//! The transport layer's headers: RTPH, UTPH and their extensions (section 6.2).

use std::fmt;

use super::Transaction;
use crate::wire::Malformed;
use crate::wire::extension::Report;
use crate::wire::fields::{Length, Reader, Writer, flag, get, put};
use crate::wire::roce::Psn;

const UNRELIABLE: u8 = 0;
const RELIABLE: u8 = 1;
const TPACK: u8 = 2;
const TPACK_CC: u8 = 3;
const TPSACK: u8 = 5;
const TPSACK_CC: u8 = 6;
const CNP: u8 = 8;
/// A reserved one, which only a peer that has agreed to it is sent.
const EXTENSION: u8 = 0x7A;
/// The NLP that puts a UPIH and an EIDH before the transaction headers.
const WITH_EIDS: u32 = 1;

/// A 24-bit channel number. Ours carry the process's slot in the top byte, as queue pairs do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tpn(pub u32);

/// Names an entity: one endpoint, from its opening to its end. Ours end in the process's slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Eid(pub [u8; 16]);

impl Eid {
    /// The byte that tells apart the anyrdma processes of a host.
    pub const fn slot(self) -> u8 {
        self.0[15]
    }
}

/// As an IPv6 address is written.
impl fmt::Display for Eid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        std::net::Ipv6Addr::from(self.0).fmt(f)
    }
}

/// What every packet of a channel starts with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rtph {
    /// The sender's number for the channel.
    pub source: Tpn,
    /// The recipient's.
    pub destination: Tpn,
    /// A data packet's own. In a TPNAK the first that is missing, and in other acknowledgements
    /// the one before that.
    pub psn: Psn,
    /// TPMSN, which numbers a channel's operations in 24 bits.
    pub msn: u32,
}

impl Rtph {
    #[inline]
    fn from_words([first, second, third, fourth]: [u32; 4]) -> Self {
        Self {
            source: Tpn(get(first, 0, 16) << 8 | get(second, 24, 8)),
            destination: Tpn(get(second, 0, 24)),
            psn: Psn::new(third),
            msn: get(fourth, 0, 24),
        }
    }

    /// Adds it to the other fields of the three words that have any.
    #[inline(always)]
    fn to_words(self, [first, third, fourth]: [u32; 3]) -> [u32; 4] {
        [
            first | get(self.source.0, 8, 16),
            put(self.source.0, 24, 8) | put(self.destination.0, 0, 24),
            third | self.psn.get(),
            fourth | put(self.msn, 0, 24),
        ]
    }

    pub(super) fn of_data(reader: &mut Reader<'_>) -> Option<Self> {
        let words = reader.words().ok()?;
        (get(words[0], 24, 7) as u8 == RELIABLE).then(|| Self::from_words(words))
    }
}

/// Which packets have come, from a TPSACK's own PSN on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bitmap {
    /// MaxRcvPSN.
    pub highest: Psn,
    bytes: [u8; Self::MAX_BITS / 8],
    /// The bitmap has 64 bits, times two to the power of this.
    size: u8,
}

impl Bitmap {
    /// The most packets that it covers.
    pub const MAX_BITS: usize = 1024;

    /// The shortest bitmap with these bits set. Those that do not fit are left out.
    pub fn new(highest: Psn, bits: impl IntoIterator<Item = usize>) -> Self {
        let mut bitmap = Self { highest, bytes: [0; _], size: 0 };
        for bit in bits.into_iter().filter(|&bit| bit < Self::MAX_BITS) {
            bitmap.bytes[bit / 8] |= 1 << (bit % 8);
            bitmap.size = bitmap.size.max((bit / 64 + 1).next_power_of_two().ilog2() as u8);
        }
        bitmap
    }

    /// As on the wire: bit `i` is in byte `i / 8`, under the mask `1 << (i % 8)`.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..8 << self.size]
    }

    /// The bits that are set, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        Report { bitmap: self.as_bytes(), ..Report::default() }.early().map(|bit| bit as usize)
    }

    #[inline(always)]
    fn parse(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let word = reader.u32()?;
        let mut bitmap = Self::new(Psn::new(word), []);
        bitmap.size = get(word, 24, 3) as u8;
        let bytes = bitmap.bytes.get_mut(..8 << bitmap.size).ok_or(Malformed::Payload)?;
        for part in bytes.as_chunks_mut::<8>().0 {
            *part = reader.bytes()?;
        }
        Ok(bitmap)
    }
}

/// What an acknowledgement says besides its PSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ack {
    /// A TPACK.
    Plain,
    /// A TPNAK.
    Gap,
    /// A TPSACK.
    Selective(Bitmap),
    /// A TPACK with another RSPST and RSPINFO, which stands in for a TAACK.
    Other(u8, u8),
}

/// All headers of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
// Each variant's RTPH then lies in the same place.
#[repr(C, u8)]
pub enum Header {
    /// A packet outside any channel, with the EIDs of its sender and its recipient.
    Unreliable { eids: Option<(Eid, Eid)>, transaction: Transaction },
    /// A packet of an operation. One without a transaction is a dummy, and only fills its PSN.
    Reliable { rtph: Rtph, is_last: bool, wants_ack: bool, transaction: Option<Transaction> },
    /// An acknowledgement, with any CETPH. Its payload, if it has one, is the extension's report.
    Ack { rtph: Rtph, ack: Ack, congestion: Option<[u8; 8]> },
    /// A CNP, with its ECN field.
    Notification { rtph: Rtph, severity: u8 },
    /// Its payload is an [`extension::Message`](crate::wire::extension::Message).
    Extension { rtph: Rtph },
}

impl Header {
    #[inline]
    pub(crate) fn dummy() -> Self {
        Self::Reliable { rtph: Rtph::default(), is_last: true, wants_ack: false, transaction: None }
    }

    /// The TPOpcode.
    #[inline]
    pub fn opcode(&self) -> u8 {
        match self {
            Self::Unreliable { .. } => UNRELIABLE,
            Self::Reliable { .. } => RELIABLE,
            Self::Ack { ack: Ack::Selective(_), congestion: None, .. } => TPSACK,
            Self::Ack { ack: Ack::Selective(_), .. } => TPSACK_CC,
            Self::Ack { congestion: None, .. } => TPACK,
            Self::Ack { .. } => TPACK_CC,
            Self::Notification { .. } => CNP,
            Self::Extension { .. } => EXTENSION,
        }
    }

    /// The RTPH, unless the packet has a UTPH.
    #[inline(always)]
    pub fn rtph(&self) -> Option<&Rtph> {
        match self {
            Self::Unreliable { .. } => None,
            Self::Reliable { rtph, .. }
            | Self::Ack { rtph, .. }
            | Self::Notification { rtph, .. }
            | Self::Extension { rtph } => Some(rtph),
        }
    }

    /// The transaction headers, if it has any.
    #[inline]
    pub fn transaction(&self) -> Option<&Transaction> {
        match self {
            Self::Unreliable { transaction, .. } => Some(transaction),
            Self::Reliable { transaction, .. } => transaction.as_ref(),
            _ => None,
        }
    }

    /// The slot of the process that it is for.
    #[inline(always)]
    pub fn slot(&self) -> u8 {
        match (self.rtph(), self) {
            (Some(rtph), _) => (rtph.destination.0 >> 16) as u8,
            (None, Self::Unreliable { eids: Some((_, to)), .. }) => to.slot(),
            _ => 0,
        }
    }

    /// Becomes the next headers, and returns the number of pad bytes.
    #[inline(always)]
    pub(super) fn read(&mut self, reader: &mut Reader<'_>) -> Result<usize, Malformed> {
        let mut from_start = Reader(reader.0);
        let words @ [first, _, third, _] = reader.words()?;
        let (opcode, pad, next) = (get(first, 24, 7) as u8, get(first, 20, 2), get(first, 16, 4));
        if get(first, 22, 2) != 0 {
            return Err(Malformed::Version);
        }
        if opcode != RELIABLE || next > WITH_EIDS {
            *self = Self::parse_other(&mut from_start, (opcode, next))?;
            reader.0 = from_start.0;
            return Ok(pad as usize);
        }
        // The channel has named both entities already.
        if next == WITH_EIDS {
            reader.slice(EIDS_LEN)?;
        }
        let (rtph, is_last, wants_ack) =
            (Rtph::from_words(words), flag(first, 31), flag(third, 31));
        *self = Self::Reliable { rtph, is_last, wants_ack, transaction: None };
        if let Self::Reliable { transaction, .. } = self
            && !flag(third, 30)
        {
            Transaction::read(reader, transaction)?;
        }
        Ok(pad as usize)
    }

    /// The headers of any but a well-formed data packet.
    #[inline(never)]
    fn parse_other(reader: &mut Reader<'_>, (opcode, next): (u8, u32)) -> Result<Self, Malformed> {
        let words @ [_, _, _, fourth] = reader.words()?;
        let rtph = Rtph::from_words(words);
        Ok(match opcode {
            UNRELIABLE if next <= WITH_EIDS => {
                let (eids, mut transaction) =
                    (reader.optional(next == WITH_EIDS, read_eids)?, None);
                Transaction::read(reader, &mut transaction)?;
                Self::Unreliable { eids, transaction: transaction.ok_or(Malformed::Truncated)? }
            }
            TPACK | TPACK_CC | TPSACK | TPSACK_CC => {
                let congestion =
                    reader.optional(matches!(opcode, TPACK_CC | TPSACK_CC), Reader::bytes)?;
                let ack = match (get(fourth, 29, 3) as u8, get(fourth, 24, 5) as u8) {
                    _ if opcode >= TPSACK => Ack::Selective(Bitmap::parse(reader)?),
                    (0, 0) => Ack::Plain,
                    (3, 0) => Ack::Gap,
                    (status, info) => Ack::Other(status, info),
                };
                Self::Ack { rtph, ack, congestion }
            }
            EXTENSION => Self::Extension { rtph },
            CNP => Self::Notification { rtph, severity: reader.bytes::<16>()?[0] >> 6 },
            _ => return Err(Malformed::Opcode),
        })
    }

    /// The bytes that the headers take on the wire.
    #[inline(always)]
    pub fn wire_len(&self) -> usize {
        let mut len = Length::default();
        self.emit(&mut len, 0);
        len.0
    }

    #[inline(always)]
    pub(super) fn emit(&self, out: &mut impl Writer, pad: usize) {
        let Self::Reliable { rtph, is_last, wants_ack, transaction } = self else {
            return *out = self.emit_other(std::mem::take(out), pad);
        };
        let first = put(*is_last, 31, 1) | put(RELIABLE, 24, 7) | put(pad as u32, 20, 2);
        let third = put(*wants_ack, 31, 1) | put(transaction.is_none(), 30, 1);
        out.words(rtph.to_words([first, third, 0]));
        if let Some(transaction) = transaction {
            transaction.emit(out);
        }
    }

    /// The headers of any but a data packet.
    #[inline(never)]
    fn emit_other<W: Writer>(&self, mut out: W, pad: usize) -> W {
        let next =
            if matches!(self, Self::Unreliable { eids: Some(_), .. }) { WITH_EIDS } else { 0 };
        let first = put(self.opcode(), 24, 7) | put(pad as u32, 20, 2) | put(next, 16, 4);
        let fourth = match *self {
            Self::Ack { ack: Ack::Gap, .. } => put(3_u8, 29, 3),
            Self::Ack { ack: Ack::Other(status, info), .. } => {
                put(status, 29, 3) | put(info, 24, 5)
            }
            _ => 0,
        };
        out.words(self.rtph().copied().unwrap_or_default().to_words([first, 0, fourth]));
        match self {
            Self::Unreliable { eids: Some((from, to)), .. } => {
                out.u32(0);
                out.bytes(&from.0);
                out.bytes(&to.0);
            }
            Self::Ack { ack, congestion, .. } => {
                congestion.iter().for_each(|bytes| out.bytes(bytes));
                if let Ack::Selective(bitmap) = ack {
                    out.u32(put(bitmap.size, 24, 3) | bitmap.highest.get());
                    out.bytes(bitmap.as_bytes());
                }
            }
            Self::Notification { severity, .. } => {
                out.u32(put(*severity, 30, 2));
                out.bytes(&[0; 12]);
            }
            _ => {}
        }
        if let Self::Unreliable { transaction, .. } = self {
            transaction.emit(&mut out);
        }
        out
    }
}

/// The UPIH and two EIDs.
const EIDS_LEN: usize = 4 + 2 * size_of::<Eid>();

/// Skips the UPIH, since we have no partitions.
fn read_eids(reader: &mut Reader<'_>) -> Result<(Eid, Eid), Malformed> {
    reader.u32()?;
    Ok((Eid(reader.bytes()?), Eid(reader.bytes()?)))
}
