//! What the two ends of a copy say.

use std::time::Duration;

use anyrdma::reflect::Schema;
use serde::{Deserialize, Serialize};

/// The unit of sending, and of resuming.
pub(super) const BLOCK: usize = 256 << 10;
/// The steps that are under way at once.
pub(super) const WINDOW: usize = 8;
/// The most that one step syncs or verifies, so that none takes long.
pub(super) const STRETCH: u64 = 128 << 20;
/// How long a live peer may take over a step. Disks stall.
pub(super) const PATIENCE: Duration = Duration::from_secs(120);
/// How often a wait looks whether the peer has hung up.
pub(super) const GLANCE: Duration = Duration::from_millis(50);
/// The reason for rejecting a `Have`, which is no failure.
pub(super) const LACKING: &str = "lacking";

/// The client's line.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Offer {
    /// Names need not be UTF-8.
    pub(super) name: Vec<u8>,
    pub(super) size: u64,
    pub(super) mode: u32,
    pub(super) force: bool,
}

/// The server's.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Answer {
    /// It has this many bytes from before, which may or may not be right.
    Ready {
        kept: u64,
    },
    Refused {
        reason: String,
    },
}

/// Numbers are little-endian, and digests are XXH3-128.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step<'a> {
    /// Accept this if you have the block at this offset already.
    Have(u64, u128),
    /// Store the block.
    Block(u64, &'a [u8]),
    /// Read the next stretch back.
    Verify,
    /// If all that you have read back has this digest, put the file in place.
    Finish(u128),
}

impl<'a> Step<'a> {
    pub(super) fn emit(self, out: &mut Vec<u8>) -> Schema {
        let (tag, offset, rest): (_, _, &[u8]) = match self {
            Self::Have(offset, digest) => (1, offset, &digest.to_le_bytes()),
            Self::Block(offset, bytes) => (2, offset, bytes),
            Self::Verify => (3, 0, &[]),
            Self::Finish(digest) => (4, 0, &digest.to_le_bytes()),
        };
        out.clear();
        out.extend(offset.to_le_bytes());
        out.extend_from_slice(rest);
        Schema { tag, version: 1 }
    }

    pub(super) fn parse(schema: Schema, bytes: &'a [u8]) -> Option<Self> {
        let (offset, rest) = bytes.split_first_chunk()?;
        let (offset, digest) =
            (u64::from_le_bytes(*offset), rest.try_into().map(u128::from_le_bytes).ok());
        match (schema.tag, schema.version) {
            (1, 1) => Some(Self::Have(offset, digest?)),
            (2, 1) => Some(Self::Block(offset, rest)),
            (3, 1) => Some(Self::Verify),
            (4, 1) => Some(Self::Finish(digest?)),
            _ => None,
        }
    }
}

/// The length of the block at `offset` of a file of `size` bytes.
pub(super) fn block_len(size: u64, offset: u64) -> usize {
    size.saturating_sub(offset).min(BLOCK as u64) as usize
}
