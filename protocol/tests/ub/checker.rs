//! Which orders are allowed. It knows the rules and what could be seen from outside, and nothing of
//! how a device keeps to them.

use anyrdma_protocol::ub::{Mode, Order};

/// What was asked of one request, and the ticks at which things happened to it.
#[derive(Clone, Debug)]
pub(crate) struct Story {
    pub(crate) order: Order,
    pub(crate) is_fetch: bool,
    pub(crate) is_fenced: bool,
    pub(crate) is_in_order_here: bool,
    pub(crate) is_in_order_there: bool,
    pub(crate) first_sent: u64,
    /// Its first and last access to the target's memory that counts.
    pub(crate) executed: (u64, u64),
    /// When the last of a response was stored.
    pub(crate) fetched: Option<u64>,
    /// When its immediate or its notify took effect.
    pub(crate) announced: Option<u64>,
    /// When its receive completed.
    pub(crate) received: Option<u64>,
    pub(crate) completed: Option<u64>,
}

/// Checks the requests of one jetty, in the order of their posting.
pub(crate) fn check(mode: Mode, stories: &[Story]) -> Result<(), String> {
    for (second, b) in stories.iter().enumerate() {
        if b.announced.is_some_and(|announced| announced < b.executed.1) {
            return Err(format!("{mode}: request {second} breaks rule 8: {b:?}"));
        }
        for (first, a) in stories[..second].iter().enumerate() {
            let is_ordered = b.order == Order::Strong && a.order != Order::None;
            let a_done = a.executed.1.max(a.announced.unwrap_or(0));
            let has_fence_between = stories[first + 1..=second].iter().any(|story| story.is_fenced);
            let precedes = |a: Option<u64>, b: Option<u64>| a.zip(b).is_none_or(|(a, b)| a < b);
            let rules = [
                (1, is_ordered, a_done < b.executed.0),
                (
                    2,
                    is_ordered && mode == Mode::Roi,
                    a_done.max(a.fetched.unwrap_or(0)) < b.first_sent,
                ),
                (4, a.is_fetch && has_fence_between, precedes(a.fetched, Some(b.first_sent))),
                (
                    5,
                    b.is_in_order_here,
                    precedes(a.completed, b.completed) && precedes(Some(a_done), b.completed),
                ),
                (6, b.is_in_order_there, precedes(a.received, b.received)),
            ];
            if let Some((rule, ..)) = rules.iter().find(|(_, applies, holds)| *applies && !holds) {
                return Err(format!(
                    "{mode}: requests {first} and {second} break rule {rule}: {a:?} {b:?}"
                ));
            }
        }
    }
    Ok(())
}
