//! Which connection runs next. Nothing here ever looks at an idle one.

mod lanes;
mod round_robin;
mod timers;

pub(crate) use lanes::{Lanes, Seat};
pub(crate) use round_robin::RoundRobin;
pub(crate) use timers::Timers;
