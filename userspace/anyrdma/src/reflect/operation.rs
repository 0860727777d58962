//! What an initiator asks for.

use std::fmt;
use std::str::FromStr;

use crate::api::not_a;
use crate::{Error, Result};

/// Names an operation on any connection to its target. It prints as `5f3a9c0e12b4d678-42`, and
/// parses from that, so it can be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OperationId {
    /// The target's random name for the connection on which it was first posted.
    pub(super) session: u64,
    pub(super) sequence: u64,
}

impl fmt::Display for OperationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.session, self.sequence)
    }
}

impl FromStr for OperationId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (session, sequence) = text.trim().split_once('-')?;
            let session = u64::from_str_radix(session, 16).ok()?;
            Some(Self { session, sequence: sequence.parse().ok()? })
        };
        parse().ok_or_else(|| not_a("operation ID", text))
    }
}

/// How to read an operation's bytes. Only the two applications give it a meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Schema {
    /// Which kind of thing they are.
    pub tag: u32,
    /// Which layout of it.
    pub version: u32,
}

/// What accepting an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Nothing but what the application does itself.
    None,
    /// Its bytes are copied to this offset of the target's [memory](super::TargetOptions::memory).
    Write(u64),
    /// Its bytes become the next version of the [record](super::Records) with this index.
    Update(u64),
}

/// Work for [`Initiator::post`](super::Initiator::post), which copies the bytes.
#[derive(Clone, Copy, Debug)]
#[must_use = "an operation does nothing until it is posted"]
pub struct Operation<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) effect: Effect,
    pub(super) schema: Schema,
    pub(super) repeats: Option<OperationId>,
}

impl<'a> Operation<'a> {
    fn new(bytes: &'a [u8], effect: Effect) -> Self {
        Self { bytes, effect, schema: Schema::default(), repeats: None }
    }

    /// Hands `bytes` to the target's application.
    pub fn send(bytes: &'a [u8]) -> Self {
        Self::new(bytes, Effect::None)
    }

    /// Also has them copied to `offset` of the target's memory, if they are accepted.
    pub fn write(bytes: &'a [u8], offset: u64) -> Self {
        Self::new(bytes, Effect::Write(offset))
    }

    /// Also has them published as the whole of record `index`, if they are accepted.
    pub fn update(bytes: &'a [u8], index: u64) -> Self {
        Self::new(bytes, Effect::Update(index))
    }

    /// Sets what the application is told about the bytes: tag 0, version 0 by default.
    pub fn schema(self, schema: Schema) -> Self {
        Self { schema, ..self }
    }

    /// Makes it another try of `id`. If the target has had that, it answers with the first outcome
    /// and does not look at these bytes.
    pub fn repeating(self, id: OperationId) -> Self {
        Self { repeats: Some(id), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_form_of_an_id_is_stable() {
        let id = OperationId { session: 0xab, sequence: 42 };
        assert_eq!(id.to_string(), "00000000000000ab-42");
        assert_eq!("00000000000000ab-42\r\n".parse::<OperationId>().unwrap(), id);
        assert!(["", "ab", "ab-", "xy-1"].iter().all(|text| text.parse::<OperationId>().is_err()));
    }
}
