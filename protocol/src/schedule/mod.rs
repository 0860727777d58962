//! Which connection runs next. Neither structure ever looks at an idle one.

mod round_robin;
mod timers;

pub(crate) use round_robin::RoundRobin;
pub(crate) use timers::Timers;
