//! How the processes of one network namespace share its addresses, with no daemon and no file.
//!
//! Each has a *slot*, which is the top byte of its queue pair numbers. The kernel steers packets by
//! it to one socket of the shared `port`. Whatever a process must have alone, it claims by `name`.

pub(crate) mod name;
mod port;
mod slot;

pub(crate) use port::{Port, Sockets};
pub(crate) use slot::Slot;
