//! Reliable delivery, whatever the protocol: what is in flight, and when to give it up as lost.
//!
//! Sequence numbers here have 64 bits and never wrap. A sender keeps no payload, because a
//! retransmission is rebuilt from registered memory.
//!
//! | End | Always | With selective repeat |
//! |---|---|---|
//! | Sender | `ledger`, `chunk`, `retry` | `selective`, which asks `detector` |
//! | Receiver | | `reorder`, and `witness` for its reports |

mod chunk;
mod detector;
mod ledger;
mod reorder;
mod retry;
mod selective;
mod tuning;
mod witness;

pub use ledger::{Ledger, Stamp, Timing};
pub use reorder::{Reorder, Standing};
pub use retry::{Exhausted, Retries, RetryTimer};
pub use tuning::{Spread, Tuning};
pub(crate) use witness::Witness;
