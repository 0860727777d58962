//! How channels are set up, which the specification leaves open.
//!
//! Each message is the payload of an unreliable Send to jetty 0, the well-known one for the purpose.
//! A reader ignores bytes after those that it knows, so later versions can add some.

use std::time::Duration;

use super::{Eid, Header, Opcode, Request, Target, Tpn, Transaction};
use crate::wire::Malformed;
use crate::wire::extension::Offer;
use crate::wire::fields::{Reader, Writer, flag, get, put};
use crate::wire::roce::{Mtu, Psn};

/// The jetty that takes these messages.
pub const JETTY: u32 = 0;
const MAGIC: [u8; 4] = *b"anyU";

/// One message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    /// What it says.
    pub kind: Kind,
    /// The sender's number for the channel.
    pub source: Tpn,
    /// The recipient's, unless this is a request.
    pub destination: Tpn,
    /// Proves that it answers a packet: the PSN that the request offered, or that of a data packet.
    pub echo: Psn,
}

/// What a message says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Set up a channel.
    Request(Terms),
    /// It is set up.
    Accept(Terms),
    /// The endpoint has too many channels, or too many that are being set up.
    Busy,
    /// The endpoint with that EID has gone, and another has its place.
    Restarted,
    /// The data packet was for a channel that does not exist.
    Reset,
    /// One end cannot serve the other's congestion algorithm.
    Mismatch,
}

/// What each end declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The first PSN that it expects. Since it is the receiver's choice, only a sender that got this
    /// message can use the channel.
    pub psn: Psn,
    /// The largest payload that it takes.
    pub mtu: Mtu,
    /// The most packets that it takes in flight.
    pub window: u16,
    /// The channel's place in its group.
    pub member: u8,
    /// Whether it resends selectively, and so wants TPSACKs.
    pub is_selective: bool,
    /// Whether its packets may overtake each other, so that a gap means nothing.
    pub reorders: bool,
    /// For how long it retries.
    pub patience: Duration,
    /// For how long a silent channel must be kept.
    pub hold: Duration,
    /// How it sends, if it has the extension.
    pub offer: Option<Offer>,
    /// The EtherType of the tags that it takes, or 0 for none.
    pub tag_type: u16,
    /// Whether it sends such tags.
    pub tags: bool,
}

impl Message {
    /// The bytes of the payload.
    pub const LEN: usize = 72;

    /// The headers that carry a message between two entities.
    pub fn header(from: Eid, to: Eid) -> Header {
        let request = Request {
            opcode: Opcode::SEND,
            target: Some(Target { id: JETTY, ..Target::default() }),
            offset: Some(0),
            ..Request::default()
        };
        Header::Unreliable { eids: Some((from, to)), transaction: Transaction::Request(request) }
    }

    /// Whether a packet with these headers carries a message.
    #[inline]
    pub fn is_in(header: &Header) -> bool {
        matches!(
            header,
            Header::Unreliable { transaction: Transaction::Request(request), .. }
                if request.target.is_some_and(|target| target.id == JETTY)
        )
    }

    /// Parses a payload.
    pub fn parse(bytes: &[u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader(bytes);
        if reader.bytes()? != MAGIC {
            return Err(Malformed::Version);
        }
        let (first, destination, echo) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let kind = match get(first, 24, 8) {
            1 => Kind::Request(Terms::parse(reader)?),
            2 => Kind::Accept(Terms::parse(reader)?),
            3 => Kind::Busy,
            4 => Kind::Restarted,
            5 => Kind::Reset,
            6 => Kind::Mismatch,
            _ => return Err(Malformed::Opcode),
        };
        let [source, destination] = [first, destination].map(|word| Tpn(get(word, 0, 24)));
        Ok(Self { kind, source, destination, echo: Psn::new(echo) })
    }

    /// The payload.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; _];
        let out = &mut &mut bytes[..];
        let (code, terms) = match self.kind {
            Kind::Request(terms) => (1_u8, Some(terms)),
            Kind::Accept(terms) => (2, Some(terms)),
            Kind::Busy => (3, None),
            Kind::Restarted => (4, None),
            Kind::Reset => (5, None),
            Kind::Mismatch => (6, None),
        };
        Writer::bytes(out, &MAGIC);
        out.u32(put(code, 24, 8) | put(self.source.0, 0, 24));
        out.u32(put(self.destination.0, 0, 24));
        out.u32(self.echo.get());
        terms.iter().for_each(|terms| terms.emit(out));
        bytes
    }
}

impl Terms {
    fn parse(reader: &mut Reader<'_>) -> Result<Self, Malformed> {
        let (psn, sizes, flags) = (reader.u32()?, reader.u32()?, reader.u32()?);
        let [patience, hold] =
            [reader.u32()?, reader.u32()?].map(|millis| Duration::from_millis(millis.into()));
        Ok(Self {
            psn: Psn::new(psn),
            // Offsets count KiB, so nothing smaller will do.
            mtu: Mtu::new(get(sizes, 16, 16))
                .filter(|mtu| mtu.bytes() >= 1024)
                .ok_or(Malformed::Payload)?,
            window: sizes as u16,
            member: get(flags, 24, 8) as u8,
            is_selective: flag(flags, 0),
            reorders: flag(flags, 1),
            patience,
            hold,
            offer: reader.optional(flag(flags, 2), Offer::parse)?,
            tag_type: get(flags, 8, 16) as u16,
            tags: flag(flags, 3),
        })
    }

    fn emit(&self, out: &mut impl Writer) {
        out.u32(self.psn.get());
        out.u32(put(self.mtu.bytes(), 16, 16) | u32::from(self.window));
        let flags = [self.tags, self.offer.is_some(), self.reorders, self.is_selective];
        let flags = flags.into_iter().fold(0, |bits, flag| bits << 1 | u32::from(flag));
        out.u32(put(self.member, 24, 8) | put(self.tag_type, 8, 16) | flags);
        for time in [self.patience, self.hold] {
            out.u32(time.as_millis().try_into().unwrap_or(u32::MAX));
        }
        self.offer.iter().for_each(|offer| offer.emit(out));
    }
}
