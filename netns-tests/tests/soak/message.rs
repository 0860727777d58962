//! What a client and its server agree on: the layout of the server's memory, and each message.

use anyrdma_netns_tests::random_bytes;

/// Requests in different lanes overlap in time, and those in one lane do not. So what each must
/// find is known, in whatever order they are executed.
pub(crate) const LANES: usize = 6;
/// More than one transaction of Unified Bus.
pub(crate) const LANE: usize = 80 << 10;
/// After the lanes, the server keeps the number of messages that it has verified.
pub(crate) const COUNT: usize = LANES * LANE;
pub(crate) const MEMORY: usize = COUNT + 8;

/// From 1 to `most`, with each order of magnitude as likely as any other.
pub(crate) fn any_len(random: &mut fastrand::Rng, most: usize) -> usize {
    let scale = 2 << random.u32(..=most.ilog2());
    random.usize(1..=most.min(scale))
}

/// What the lanes hold at first.
pub(crate) fn first_content(session: u64) -> Vec<u8> {
    random_bytes(COUNT, session)
}

/// The message with this number, which it starts with.
pub(crate) fn message(session: u64, number: u64) -> Vec<u8> {
    let random = &mut fastrand::Rng::with_seed(session.wrapping_add(1 + number));
    let len = any_len(random, LANE - 8) - 1;
    [&number.to_ne_bytes()[..], &random_bytes(len, random.u64(..))].concat()
}

/// Every other message has its number as an immediate too.
pub(crate) fn immediate(number: u64) -> Option<u32> {
    (number % 2 == 1).then_some(number as u32)
}

#[track_caller]
pub(crate) fn assert_same(what: impl std::fmt::Debug, found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "{what:?} has the wrong length");
    if found != expected {
        let wrong = Vec::from_iter((0..found.len()).filter(|&at| found[at] != expected[at]));
        panic!("{what:?} has {} wrong bytes, the first at {}", wrong.len(), wrong[0]);
    }
}
