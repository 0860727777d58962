//! What an initiator learns.

use std::fmt;

use crate::{Error, Result};

/// How far an operation has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The transport has acknowledged it, which is all that a plain completion says.
    Delivered,
    /// All of it is in the target's staging memory, and a digest of that matches the source's.
    Visible,
    /// The target's application has examined it and accepted it, and it has had its effect.
    Committed,
}

/// The answer to a [wait](super::Initiator::wait).
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the operation may have failed"]
pub enum Outcome {
    /// Success: it has reached this stage.
    Reached(Stage),
    /// The application has refused it, for this reason, and it has had no effect. That is final.
    Rejected(String),
    /// It was damaged in the target's memory, so no application saw this copy. It may be
    /// [repeated](super::Operation::repeating).
    Corrupt,
    /// No application has seen it, and none will unless it is repeated.
    NotApplied,
    /// Neither success nor failure. Wait again, on a new connection if this one has ended.
    Unknown(Doubt),
}

/// Why an outcome is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Doubt {
    /// The time was up.
    Deadline,
    /// The connection has ended, for this reason.
    Disconnected(String),
    /// The application is examining it on another connection, or the question was damaged.
    Undecided,
    /// The application took it and never decided, so it may have acted on it. That is final.
    Abandoned,
    /// The target has restarted, or no longer remembers. It will not apply a repeat either.
    Forgotten,
}

impl Outcome {
    /// Turns all but success into [`Error::Outcome`].
    pub fn into_result(self) -> Result<()> {
        match self {
            Self::Reached(_) => Ok(()),
            other => Err(Error::Outcome(other)),
        }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Delivered => "delivered",
            Self::Visible => "visible",
            Self::Committed => "committed",
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reached(stage) => stage.fmt(f),
            Self::Rejected(reason) => {
                write!(f, "rejected: {}", reason.replace(char::is_control, " "))
            }
            Self::Corrupt => {
                f.write_str("corrupt in the target's memory; post it again as a repeat of its ID")
            }
            Self::NotApplied => f.write_str("not applied; post it again as a repeat of its ID"),
            Self::Unknown(doubt) => write!(f, "unknown: {doubt}"),
        }
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Deadline => "no answer came in time; wait again",
            Self::Disconnected(cause) => cause,
            Self::Undecided => "the target has not decided yet; wait again",
            Self::Abandoned => "the target's application took it, and never decided",
            Self::Forgotten => "the target has restarted, or no longer remembers it",
        })
    }
}
