//! Honest Unified Bus peers on a faulty network, held against the tests' checker: the right bytes,
//! each request executed once, and only in the orders that its axes allow.

use anyrdma_fuzz::Input;

pub(crate) fn run(bytes: &[u8]) {
    let mut input = Input::new(bytes);
    // Two bytes make each request, so that a change to one leaves the others as they were.
    crate::programs::play(input.any::<u32>().into(), |random| {
        random.seed(input.any::<u16>().into())
    });
}
