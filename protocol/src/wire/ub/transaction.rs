//! The transaction layer's headers: BTAH, ATAH and their extensions (section 7.2).

use super::Opcode;
use crate::wire::Malformed;
use crate::wire::fields::{Reader, Writer, flag, get, put};

/// Jetty IDs and token IDs have this many bits.
const ID_BITS: u32 = 20;
/// The EE field of a request from an ordinary, untrusted environment.
const ORDINARY: u32 = 1;
/// The type that makes an ID a sequence context's, or a jetty group's.
const INDIRECT: u32 = 2;

/// The transaction headers of one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transaction {
    /// From the initiator.
    Request(Request),
    /// From the target.
    Answer(Answer),
}

/// Execution order. A strong request executes only after all earlier relaxed and strong ones of its
/// jetty have. No other pair is ordered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Order {
    /// NO: it neither waits nor is waited for.
    #[default]
    None,
    /// RO: it does not wait, but later strong requests wait for it.
    Relaxed,
    /// SO: it waits, and is waited for.
    Strong,
}

/// Whose TASSNs a request counts in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Initiator {
    /// The sending jetty's.
    Jetty(u32),
    /// A sequence context's, at the target.
    Context(u32),
}

impl Default for Initiator {
    fn default() -> Self {
        Self::Jetty(0)
    }
}

/// A BTAH and its extensions. Which are present must suit the opcode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The operation.
    pub opcode: Opcode,
    /// Numbers the initiator's transactions. A long Write or Read is several.
    pub tassn: u16,
    /// Where the answer goes.
    pub initiator: Initiator,
    /// The low bits of ODR.
    pub order: Order,
    /// The top bit of ODR: the target's completion must follow those of earlier requests.
    pub completes_in_order: bool,
    /// FCE: the target should raise a completion event.
    pub solicited: bool,
    /// Whether the transaction has been refused before.
    pub is_retry: bool,
    /// UDETAH.
    pub vendor: Option<u32>,
    /// MTETAH.
    pub target: Option<Target>,
    /// OFSTETAH: KiB from the start of the request.
    pub offset: Option<u32>,
    /// MAETAH.
    pub memory: Option<Range>,
    /// IMMETAH.
    pub immediate: Option<Immediate>,
    /// NTFETAH.
    pub notify: Option<Notify>,
    /// TVETAH: the secret of the segment, or for a Send that of the jetty.
    pub token: Option<u32>,
}

/// The jetty or group whose receive a request uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// Its ID.
    pub id: u32,
    /// Whether that is a group's.
    pub is_group: bool,
    /// What a group may choose its member by.
    pub hint: u8,
}

/// A place in a segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Range {
    /// The first byte of this packet.
    pub address: u64,
    /// The segment's token ID.
    pub token_id: u32,
    /// The bytes of the whole transaction.
    pub len: u32,
}

/// What the last packet adds for the target's completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Immediate {
    /// The value.
    pub value: u64,
    /// For a Write, the jetty's secret.
    pub token: u32,
    /// For a Write, the bytes of all its transactions.
    pub len: u32,
}

/// Eight bytes to store once all of a Write has landed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Notify {
    /// Where.
    pub address: u64,
    /// That segment's token ID.
    pub token_id: u32,
    /// Its secret.
    pub token: u32,
    /// What.
    pub value: u64,
}

/// An ATAH and its extension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    /// A TAACK, or the response to a Read or an atomic.
    pub opcode: Opcode,
    /// That of the request.
    pub tassn: u16,
    /// The jetty that sent the request.
    pub initiator: u32,
    /// What became of it.
    pub verdict: Verdict,
    /// OFSTETAH of a Read response: KiB from the start of the request.
    pub offset: Option<u32>,
}

/// RSPST and RSPINFO of an ATAH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It was executed, and so were up to 31 that follow it.
    Success {
        /// How many follow.
        more: u8,
    },
    /// No receive was posted. Try again in 2 us times two to the power of this.
    NotReady(u8),
    /// It came before its turn. Try again once its predecessors have been answered.
    Early,
    /// The target lacks the operation, or this form of it.
    Unsupported,
    /// The target refused it for good: for its token, range, rights or length.
    Abort,
    /// Any other status and its detail.
    Other(u8, u8),
}

impl Verdict {
    /// The most transactions that one TAACK answers.
    pub const MAX_MERGED: u8 = 32;

    /// The verdict with this RSPST and RSPINFO.
    #[inline(always)]
    pub fn new(status: u8, info: u8) -> Self {
        match (status, info) {
            (0, more) => Self::Success { more },
            (1, 0) => Self::Early,
            (1, code) => Self::NotReady(code),
            (3, 1) => Self::Unsupported,
            (3, 2) => Self::Abort,
            _ => Self::Other(status, info),
        }
    }

    /// RSPST and RSPINFO.
    #[inline(always)]
    pub fn fields(self) -> (u8, u8) {
        match self {
            Self::Success { more } => (0, more),
            Self::Early => (1, 0),
            Self::NotReady(code) => (1, code),
            Self::Unsupported => (3, 1),
            Self::Abort => (3, 2),
            Self::Other(status, info) => (status, info),
        }
    }
}

impl Transaction {
    /// Reads the next one straight into `place`, since moving what has only just been written stalls.
    #[inline(always)]
    pub(super) fn read(reader: &mut Reader<'_>, place: &mut Option<Self>) -> Result<(), Malformed> {
        let [first, second] = reader.words()?;
        let (opcode, tassn) = (Opcode(get(first, 24, 8) as u8), first as u16);
        let id = get(second, 0, ID_BITS);
        if get(first, 22, 2) != 0 {
            return Err(Malformed::Version);
        }
        if opcode.is_answer() {
            *place = Some(Self::Answer(Answer {
                opcode,
                tassn,
                initiator: id,
                verdict: Verdict::new(get(second, 29, 3) as u8, get(second, 24, 5) as u8),
                offset: reader.optional(opcode.has_offset(), read_offset)?,
            }));
            return Ok(());
        }
        let order = [Order::None, Order::Relaxed, Order::Strong].get(get(second, 28, 2) as usize);
        let is_indirect = get(second, ID_BITS, 2) == INDIRECT;
        *place = Some(Self::Request(Request {
            opcode,
            tassn,
            initiator: if is_indirect { Initiator::Context(id) } else { Initiator::Jetty(id) },
            order: *order.ok_or(Malformed::Opcode)?,
            completes_in_order: flag(second, 30),
            solicited: flag(second, 26),
            is_retry: flag(second, 25),
            ..Request::default()
        }));
        match place {
            Some(Self::Request(request)) => request.read_extensions(reader, [first, second]),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    pub(super) fn emit(&self, out: &mut impl Writer) {
        match self {
            Self::Request(request) => request.emit(out),
            Self::Answer(Answer { opcode, tassn, initiator, verdict, offset }) => {
                let (status, info) = verdict.fields();
                out.u32(put(opcode.0, 24, 8) | u32::from(*tassn));
                out.u32(put(status, 29, 3) | put(info, 24, 5) | put(*initiator, 0, ID_BITS));
                write_offset(out, *offset);
            }
        }
    }

    /// The opcode.
    pub fn opcode(&self) -> Opcode {
        match self {
            Self::Request(Request { opcode, .. }) | Self::Answer(Answer { opcode, .. }) => *opcode,
        }
    }
}

impl Request {
    /// Reads those that its opcode and the words of its BTAH announce.
    #[inline(always)]
    fn read_extensions(
        &mut self,
        reader: &mut Reader<'_>,
        [first, second]: [u32; 2],
    ) -> Result<(), Malformed> {
        if flag(first, 16) {
            self.vendor = Some(reader.u32()?);
        }
        if flag(second, 27) {
            let word = reader.u32()?;
            self.target = Some(Target {
                id: get(word, 0, ID_BITS),
                is_group: get(word, ID_BITS, 2) == INDIRECT,
                hint: get(word, 24, 8) as u8,
            });
        }
        self.offset = reader.optional(self.opcode.has_offset(), read_offset)?;
        if self.opcode.names_memory() {
            let (address, token_id) = (reader.u64()?, read_token_id(reader)?);
            self.memory = Some(Range { address, token_id, len: reader.u32()? });
        }
        if self.opcode.has_immediate() {
            self.immediate =
                Some(Immediate { value: reader.u64()?, token: reader.u32()?, len: reader.u32()? });
        }
        if self.opcode == Opcode::WRITE_WITH_NOTIFY {
            let (address, token_id) = (reader.u64()?, read_token_id(reader)?);
            self.notify =
                Some(Notify { address, token_id, token: reader.u32()?, value: reader.u64()? });
        }
        if flag(first, 19) {
            self.token = Some(reader.u32()?);
        }
        Ok(())
    }

    #[inline(always)]
    fn emit(&self, out: &mut impl Writer) {
        let typed = |id: u32, is_indirect: bool| {
            put(INDIRECT * u32::from(is_indirect), ID_BITS, 2) | put(id, 0, ID_BITS)
        };
        out.u32(
            put(self.opcode.0, 24, 8)
                | put(ORDINARY, 20, 2)
                | put(self.token.is_some(), 19, 1)
                | put(self.vendor.is_some(), 16, 1)
                | u32::from(self.tassn),
        );
        out.u32(
            put(self.completes_in_order, 30, 1)
                | put(self.order as u32, 28, 2)
                | put(self.target.is_some(), 27, 1)
                | put(self.solicited, 26, 1)
                | put(self.is_retry, 25, 1)
                | match self.initiator {
                    Initiator::Jetty(id) => typed(id, false),
                    Initiator::Context(id) => typed(id, true),
                },
        );
        if let Some(word) = self.vendor {
            out.u32(word);
        }
        if let Some(Target { id, is_group, hint }) = self.target {
            out.u32(put(hint, 24, 8) | typed(id, is_group));
        }
        write_offset(out, self.offset);
        if let Some(Range { address, token_id, len }) = self.memory {
            write_place(out, address, token_id);
            out.u32(len);
        }
        if let Some(Immediate { value, token, len }) = self.immediate {
            out.u64(value);
            out.u32(token);
            out.u32(len);
        }
        if let Some(Notify { address, token_id, token, value }) = self.notify {
            write_place(out, address, token_id);
            out.u32(token);
            out.u64(value);
        }
        if let Some(token) = self.token {
            out.u32(token);
        }
    }
}

#[inline(always)]
fn read_offset(reader: &mut Reader<'_>) -> Result<u32, Malformed> {
    reader.u32().map(|word| get(word, 0, 24))
}

#[inline(always)]
fn write_offset(out: &mut impl Writer, offset: Option<u32>) {
    if let Some(offset) = offset {
        out.u32(put(offset, 0, 24));
    }
}

#[inline(always)]
fn read_token_id(reader: &mut Reader<'_>) -> Result<u32, Malformed> {
    reader.u32().map(|word| get(word, 8, ID_BITS))
}

#[inline(always)]
fn write_place(out: &mut impl Writer, address: u64, token_id: u32) {
    out.u64(address);
    out.u32(put(token_id, 8, ID_BITS));
}
