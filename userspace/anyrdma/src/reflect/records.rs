//! Records that change only as a whole.
//!
//! A remote READ is several packets, and a record may change between two of them. So each slot starts
//! with an XXH3-128 of the rest, then has the version, schema and length, and a reader that finds
//! the digest wrong reads again.

use std::sync::{Arc, Mutex};

use twox_hash::XxHash3_128;

use super::wire::words;
use super::{Schema, check_limit, limits, lock};
use crate::{Access, Domain, Error, Refusal, Region, Result};

const DIGEST: usize = 16;
const HEADER: usize = DIGEST + 24;

/// A table of records that peers can read but not write. Clones are the same table.
///
/// Local and [remote](super::Initiator::read) readers get one whole version of a record, and never
/// an older one than an earlier read got.
#[derive(Clone, Debug)]
pub struct Records(Arc<Table>);

#[derive(Debug)]
struct Table {
    region: Region,
    layout: Layout,
    /// Also what keeps local readers and writers apart.
    scratch: Mutex<Vec<u8>>,
}

/// One version of a record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Record {
    /// How many times it has been published. At 0 it is empty.
    pub version: u64,
    /// What its writer gave.
    pub schema: Schema,
    /// Its content.
    pub bytes: Vec<u8>,
}

/// The shape of a table.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Layout {
    pub(super) count: u32,
    pub(super) capacity: u32,
}

impl Layout {
    pub(super) fn stride(self) -> usize {
        HEADER + self.capacity as usize
    }

    /// Where a record is, if it exists and can hold `len` bytes.
    pub(super) fn offset(self, index: u64, len: usize) -> Result<usize> {
        if index >= self.count.into() {
            return Err(Refusal::Unknown("record").into());
        }
        check_limit("bytes in a record", len, self.capacity)?;
        Ok(index as usize * self.stride())
    }
}

impl Record {
    /// `None` if `slot` is a mixture.
    pub(super) fn parse(index: u64, slot: &[u8]) -> Option<Self> {
        let [low, high, version, schema, len] = words(slot)?;
        if [low, high, version, schema, len] == [0; 5] {
            return Some(Self::default());
        }
        let covered = slot.get(DIGEST..HEADER.checked_add(len.try_into().ok()?)?)?;
        let is_whole = XxHash3_128::oneshot_with_seed(index, covered)
            == u128::from(high) << 64 | u128::from(low);
        let bytes = &covered[HEADER - DIGEST..];
        is_whole.then(|| Self { version, schema: Schema::from_word(schema), bytes: bytes.to_vec() })
    }
}

impl Records {
    /// `count` empty records of up to `capacity` bytes each, for connections in `domain`.
    pub fn new(domain: &Domain, count: u32, capacity: u32) -> Result<Self> {
        check_limit("bytes in a record", capacity as usize, limits::RECORD)?;
        let layout = Layout { count, capacity };
        let region = domain.region(layout.stride() * count as usize, Access::REMOTE_READ)?;
        Ok(Self(Arc::new(Table { region, layout, scratch: Mutex::default() })))
    }

    /// The latest version of a record.
    pub fn read(&self, index: u64) -> Result<Record> {
        let Table { region, layout, scratch } = &*self.0;
        let (offset, mut slot) = (layout.offset(index, 0)?, lock(scratch));
        slot.resize(layout.stride(), 0);
        region.read(offset, &mut slot);
        let problem = "holds a damaged record; publish that again";
        Record::parse(index, &slot).ok_or(Error::Memory { address: offset as u64, problem })
    }

    /// Replaces a record, as accepting an [update](super::Operation::update) does. Returns its new version.
    pub fn publish(&self, index: u64, schema: Schema, bytes: &[u8]) -> Result<u64> {
        let Table { region, layout, scratch } = &*self.0;
        let (offset, mut slot) = (layout.offset(index, bytes.len())?, lock(scratch));
        let mut version = [0; 8];
        region.read(offset + DIGEST, &mut version);
        let version = u64::from_le_bytes(version).wrapping_add(1);
        let header = [0, 0, version, schema.to_word(), bytes.len() as u64].map(u64::to_le_bytes);
        slot.clear();
        slot.extend_from_slice(header.as_flattened());
        slot.extend_from_slice(bytes);
        let digest = XxHash3_128::oneshot_with_seed(index, &slot[DIGEST..]);
        slot[..DIGEST].copy_from_slice(&digest.to_le_bytes());
        region.write(offset, &slot);
        Ok(version)
    }

    pub(super) fn region(&self) -> &Region {
        &self.0.region
    }

    pub(super) fn layout(&self) -> Layout {
        self.0.layout
    }
}
