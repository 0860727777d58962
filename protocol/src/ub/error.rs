//! Why a call was refused.

use super::Status;
use crate::memory::Denied;

/// Why a call was refused. It changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// More was asked for than is allowed.
    #[error("{what}: {asked} asked for, but the limit is {limit}")]
    #[allow(missing_docs)]
    Limit { what: &'static str, asked: u64, limit: u32 },
    /// The named queue has no room. Retrying after a completion helps.
    #[error("the {0} is full; poll for completions first, or make it deeper")]
    Full(&'static str),
    /// The service mode, the operation and the ordering do not go together.
    #[error("{0}")]
    Axes(&'static str),
    /// The arguments contradict each other.
    #[error("{0}")]
    Argument(&'static str),
    /// A buffer is not one that the request may use.
    #[error("a local buffer cannot be used: {0}")]
    Buffer(Denied),
    /// The object does not exist.
    #[error("no such {0}")]
    Unknown(&'static str),
    /// A request has failed, and the jetty takes no more.
    #[error("the jetty is suspended, because {0}")]
    Suspended(Status),
}

impl Error {
    #[inline]
    pub(super) fn check_limit(
        what: &'static str,
        asked: impl TryInto<u64>,
        limit: u32,
    ) -> Result<(), Self> {
        match asked.try_into().unwrap_or(u64::MAX) {
            asked if asked > limit.into() => Err(Self::Limit { what, asked, limit }),
            _ => Ok(()),
        }
    }
}
