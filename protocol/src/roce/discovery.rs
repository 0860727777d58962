//! How the two ends of an RC connection learn that both have the extension.
//!
//! Each sends a hello, which a standard peer drops. From when an end has heard the other's, it
//! takes packets in any order and reports them. From when it also knows that its own was accepted,
//! it sends that way. Data flows all the while, as standard RoCE.

use std::time::Duration;

use crate::Instant;
use crate::wire::extension::{Hello, Offer};

/// The hellos that a peer may leave unanswered, although it sends other packets after each.
const MAX_TRIES: u8 = 12;
/// The time between them: it starts at the first, and doubles up to the second.
const SPACING: (Duration, Duration) = (Duration::from_micros(250), Duration::from_millis(16));

/// The peer talks, but never of the extension.
#[derive(Clone, Copy, Debug)]
pub(super) struct StandardPeer;

#[derive(Debug)]
pub(super) struct Discovery {
    sprays: bool,
    pub(super) theirs: Option<Terms>,
    /// The peer has accepted our offer, or is given up as a standard one.
    is_over: bool,
    is_agreed: bool,
    pub(super) is_due: bool,
    tries: u8,
    next_try: Instant,
}

/// What counts of the peer's hello.
#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) span: u32,
    pub(super) sprays: bool,
    pub(super) is_accepted: bool,
}

impl Discovery {
    pub(super) fn new(sprays: bool) -> Self {
        Self {
            sprays,
            theirs: None,
            is_over: false,
            is_agreed: false,
            is_due: true,
            tries: 0,
            next_try: Instant::ZERO,
        }
    }

    pub(super) fn sprays(&self) -> bool {
        self.sprays
    }

    /// Whether other packets no longer prompt a hello.
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.is_over
    }

    /// The peer's terms, once we may send by them.
    #[inline]
    pub(super) fn agreed(&self) -> Option<Terms> {
        self.theirs.filter(|_| self.is_agreed)
    }

    /// Returns whether that is news.
    #[inline]
    pub(super) fn on_acceptance(&mut self) -> bool {
        self.is_over = true;
        !std::mem::replace(&mut self.is_agreed, true)
    }

    /// The peer has sent some other packet, so it would now hear a hello. An idle connection
    /// therefore needs no timer.
    #[inline]
    pub(super) fn on_traffic(&mut self, now: Instant) -> Result<(), StandardPeer> {
        if self.is_over || now < self.next_try {
            return Ok(());
        }
        if self.tries == MAX_TRIES && self.theirs.is_none() {
            self.is_over = true;
            return Err(StandardPeer);
        }
        self.next_try = now + (SPACING.0 * (1 << self.tries)).min(SPACING.1);
        (self.tries, self.is_due) = ((self.tries + 1).min(MAX_TRIES), true);
        Ok(())
    }

    /// The peer uses the extension, but we have missed its hello.
    pub(super) fn ask_again(&mut self) {
        (self.is_over, self.is_due, self.tries) = (false, true, 0);
    }

    pub(super) fn hello(&mut self, source: u32, span: u32, offer: Offer) -> Hello {
        self.is_due = false;
        let accepts = self.theirs.map(|terms| terms.is_accepted);
        Hello { source, span: span as u16, offer, accepts, is_asking: !self.is_agreed }
    }
}
