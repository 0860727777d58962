//! What goes into a packet, which is fetched anew each time that it is sent.

use crate::memory::{Access, Fault, Source, Span};
use crate::ub::channel::Transactions;
use crate::ub::channel::outbox::{Load, Piece};
use crate::ub::initiator::{Attempt, Cut};
use crate::ub::shared::Context;
use crate::ub::target::{Body, Reply, Targets};
use crate::wire::ub::{Range, Transaction};

/// Where a packet's payload lies for the moment that it is built.
#[derive(Default)]
pub(super) struct Scratch {
    bytes: [u8; 16],
    span: [Span; 1],
}

/// Sets a packet's transaction `headers` and returns its payload, unless it is a dummy by now.
#[inline(always)]
pub(super) fn content<'a>(
    cx: &Context<'_>,
    above: &'a Transactions,
    channel: u32,
    piece: &Piece,
    headers: &mut Option<Transaction>,
    scratch: &'a mut Scratch,
) -> Option<Result<Source<'a>, Fault>> {
    let Cut { offset, len, .. } = piece.cut;
    match piece.load {
        Load::Request { ticket, .. } => {
            let attempt = Attempt { ticket, channel, msn: Some(piece.msn) };
            above.initiators.content(cx.regions, attempt, piece.cut, headers, &mut scratch.bytes)
        }
        Load::Reply(Reply { mut answer, body, .. }) => {
            answer.offset = answer.offset.map(|kib| kib + (offset >> 10));
            *headers = Some(Transaction::Answer(answer));
            Some(payload_of(cx, &above.targets, body, (offset, len), scratch))
        }
        Load::Dummy => None,
    }
}

/// The `len` bytes from `offset` of a reply.
#[inline(always)]
pub(super) fn payload_of<'a>(
    cx: &Context<'_>,
    targets: &Targets,
    body: Body,
    (offset, len): (u32, u32),
    scratch: &'a mut Scratch,
) -> Result<Source<'a>, Fault> {
    match body {
        Body::Empty => Ok(Source::default()),
        Body::Value(value) => {
            scratch.bytes[..8].copy_from_slice(&value);
            Ok(scratch.bytes[..len as usize].into())
        }
        Body::Memory { address, token_id, token } => {
            let range = Range { address: address.wrapping_add(offset.into()), token_id, len };
            let span = targets.segments.locate(cx.regions, range, token, Access::REMOTE_READ);
            scratch.span = [span.map_err(|_| Fault)?];
            Ok(Source::new(&[], &scratch.span, 0, len))
        }
    }
}
