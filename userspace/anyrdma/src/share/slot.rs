//! The number that keeps one endpoint's queue pair numbers apart from every other's on the host.

use anyrdma_protocol::roce;

use super::name::{Mailbox, Name};
use crate::{Error, Result};

pub(crate) struct Slot {
    pub(crate) number: u8,
    /// Where other processes reach this one.
    pub(crate) mailbox: Mailbox,
}

impl Slot {
    /// Slot 0 holds the well-known queue pairs, and slot 255 the multicast one.
    pub(crate) const ALL: std::ops::RangeInclusive<u8> = 1..=254;

    pub(crate) fn claim() -> Result<Self> {
        for number in Self::ALL {
            if let Some(mailbox) =
                Name::Slot(number).claim().map_err(Error::system("claim a slot"))?
            {
                return Ok(Self { number, mailbox });
            }
        }
        let (what, limit) = ("endpoints in one network namespace", u32::from(*Self::ALL.end()));
        Err(roce::Error::Limit { what, asked: u64::from(limit) + 1, limit }.into())
    }
}
