//! Reliable delivery, whatever the protocol: what is in flight, and when to give it up as lost.
//!
//! Sequence numbers here have 64 bits and never wrap. No payload is kept, because a
//! retransmission is rebuilt from registered memory.

mod ledger;
mod reorder;
mod retry;
mod selective;

pub use ledger::{Ledger, Stamp, Timing};
pub use reorder::{Reorder, Standing};
pub use retry::{Exhausted, Retries, RetryTimer};
