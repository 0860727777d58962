//! The steady state allocates nothing, on any thread that handles packets. This test is alone in its process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyrdma::{Access, Completion, LinkChoice, Request, ub};
use anyrdma_netns_tests::{End, PATIENCE, Switch, connect, open_with, pair_for};

struct Counting;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

/// That thread asks the kernel about routes whenever it hears of a change, whatever the traffic.
fn follows_the_host() -> bool {
    let mut name = [0_u8; 16];
    // SAFETY: the kernel writes 16 bytes at most.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(b"anyrdma-host\0")
}

// SAFETY: it passes every call on to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add((!follows_the_host()).into(), Ordering::Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn drain(end: &End, mut count: usize) {
    let (mut batch, start) = ([Completion::default(); 8], Instant::now());
    while count > 0 {
        assert!(start.elapsed() < PATIENCE, "{count} completions never came");
        let finished = end.completions.poll(&mut batch).unwrap();
        finished.iter().for_each(|done| end.completions.check(done).unwrap());
        count -= finished.len();
    }
}

#[test]
fn no_operation_allocates_on_any_link() {
    for link in [LinkChoice::Xdp, LinkChoice::Udp, LinkChoice::Shm] {
        exercise_roce(link, false);
        exercise_roce(link, true);
        exercise_unified_bus(link);
    }
}

fn exercise_unified_bus(link: LinkChoice) {
    let pair = pair_for(link);
    let [a, b] = [&pair.a, &pair.b]
        .map(|host| open_with(host, |config| config.link = link).domain().ub().unwrap());
    let [local, target] = [&a, &b].map(|end| end.segment(1 << 16, Access::all()).unwrap());
    let [near_jfc, far_jfc] = [&a, &b].map(|end| end.jfc(8).unwrap());
    let [near, far] = [(&a, &near_jfc), (&b, &far_jfc)]
        .map(|(end, jfc)| end.jetty(jfc, ub::JettyOptions::default()).unwrap());
    let (remote, to) =
        (a.import_segment(&target.address()).unwrap(), a.import_jetty(&far.address()).unwrap());
    let allocations_in = |rounds| {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        for _ in 0..rounds {
            far.receive(0, &target).unwrap();
            let requests = [
                ub::Request::write(&local, &remote).relaxed(),
                ub::Request::read(&local, &remote).strong(),
                ub::Request::atomic(local.slice(..8), &remote, ub::Atomic::Add(1)),
                ub::Request::send(&local, &to).fenced(),
            ];
            requests.into_iter().for_each(|request| near.post(request).unwrap());
            remote.store(0, remote.load::<u64>(0).unwrap()).unwrap();
            [&near_jfc; 4]
                .into_iter()
                .chain([&far_jfc])
                .for_each(|jfc| _ = jfc.wait(PATIENCE).unwrap());
        }
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    // Its queues double until they fit the deepest backlog so far, which depends on timing.
    assert!((0..20).any(|_| allocations_in(300) == 0));
}

fn exercise_roce(link: LinkChoice, extension: bool) {
    let pair = pair_for(link);
    let switch = (link != LinkChoice::Shm).then(|| Switch::between(&pair, 1500));
    let [near, far] = [&pair.a, &pair.b]
        .map(|host| open_with(host, |config| (config.link, config.extension) = (link, extension)));
    let (a, b) = connect(&near, &far, |_| {});
    let (local, remote) = (a.region(&[1; 1 << 16]), b.region(&[2; 1 << 16]));
    // A polls, while B's background thread serves it.
    let exercise = |rounds| {
        for _ in 0..rounds {
            (0..2).for_each(|_| {
                b.qp.receive(0, &[remote.slice(..100), remote.slice(100..)]).unwrap()
            });
            let requests = [
                Request::write(&local, remote.remote()).unsignalled(),
                Request::write(b"inline", remote.remote()).immediate(1),
                Request::read(&local, remote.remote()),
                Request::fetch_add(local.slice(..8), remote.remote(), 1).fenced(),
                Request::compare_swap(local.slice(8..16), remote.remote(), 1, 2),
            ];
            requests.into_iter().for_each(|request| a.qp.post(request).unwrap());
            a.qp.post(Request::send(&[local.slice(..7), local.slice(7..)])).unwrap();
            drain(&a, 5);
            drain(&b, 2);
        }
    };
    let allocations_in = |rounds| {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        exercise(rounds);
        ALLOCATIONS.load(Ordering::Relaxed) - before
    };
    // The first rounds size the window's records, and set up the threads' locks. The first
    // loss allocates a table of paths, and a stalled host can look like one at any time.
    let Some(switch) = switch else { return assert!((0..10).any(|_| allocations_in(1000) == 0)) };
    // On `udp` the switch counts whole bursts, so a few rounds may lose none of A's.
    let allocations_through_a_loss = || {
        let resent = || near.counters().transport.retransmits;
        let (before, mut allocations) = (resent(), 0);
        let has_resent = (0..100).any(|_| {
            allocations += allocations_in(20);
            resent() > before
        });
        assert!(has_resent, "nothing is lost on {link:?}");
        allocations
    };
    switch.lose_one_percent();
    allocations_through_a_loss();
    switch.heal();
    exercise(200);
    assert_eq!(allocations_in(1000), 0);
    switch.lose_one_percent();
    // The pool of early packets grows until it fits the most that there have been.
    assert!((0..if extension { 50 } else { 1 }).any(|_| allocations_through_a_loss() == 0));
    let sent = near.counters().transport;
    assert!(sent.tx_packets > 150_000, "{sent:?}");
}
