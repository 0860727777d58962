//! Each mistake gives its error, and changes no memory.

use anyrdma_protocol::memory::Access;
use anyrdma_protocol::ub::*;

use crate::host::*;
use crate::network::*;

#[test]
fn a_wrong_token_range_right_or_alignment_fails_and_changes_nothing() {
    const LEN: u64 = 200_000;
    type Case = (&'static str, usize, fn(Area, Area, Recipient) -> Verb, Status);
    fn plain(place: Place) -> Verb {
        Verb::Write(place, Then::Nothing)
    }
    fn forged(place: Place) -> Place {
        Place { token: !place.token, ..place }
    }
    /// As a sender would ask that has been told the wrong length.
    fn roomy(place: Place) -> Place {
        Place { room: u64::MAX, ..place }
    }
    let (abort, unsupported) = (Status::RemoteAbort, Status::RemoteUnsupported);
    let cases: [Case; 18] = [
        ("write token", 150_000, |open, _, _| plain(forged(open.place)), abort),
        (
            "token ID",
            8,
            |open, _, _| plain(Place { token_id: open.place.token_id ^ 1, ..open.place }),
            abort,
        ),
        ("read token", 8, |open, _, _| Verb::Read(forged(open.place)), abort),
        ("atomic token", 8, |open, _, _| Verb::Atomic(forged(open.place), Atomic::Add(1)), abort),
        (
            "send token",
            5000,
            |_, _, to| Verb::Send(Recipient { token: !to.token, ..to }, None),
            abort,
        ),
        (
            "immediate token",
            8,
            |open, _, to| {
                Verb::Write(open.place, Then::Immediate(Recipient { token: !to.token, ..to }, 1))
            },
            abort,
        ),
        (
            "notify token",
            8,
            |open, _, _| Verb::Write(open.place, Then::Notify(forged(open.place), 1)),
            abort,
        ),
        ("long write past the end", 150_000, |open, _, _| plain(open.at(LEN - 149_999)), abort),
        ("write past the end", 5000, |open, _, _| plain(roomy(open.at(LEN - 4999))), abort),
        (
            "write before the start",
            8,
            |open, _, _| plain(Place { address: open.place.address - 1, ..open.place }),
            abort,
        ),
        (
            "wrapping address",
            8,
            |open, _, _| plain(Place { address: u64::MAX - 3, ..open.place }),
            abort,
        ),
        ("read past the end", 5000, |open, _, _| Verb::Read(roomy(open.at(LEN - 4999))), abort),
        (
            "atomic past the end",
            8,
            |open, _, _| Verb::Atomic(roomy(open.at(LEN)), Atomic::Add(1)),
            abort,
        ),
        ("write right", 8, |_, closed, _| plain(closed.place), abort),
        ("read right", 8, |_, closed, _| Verb::Read(closed.place), abort),
        ("atomic right", 8, |_, closed, _| Verb::Atomic(closed.place, Atomic::Add(1)), abort),
        (
            "misaligned atomic",
            4,
            |open, _, _| Verb::Atomic(open.at(2), Atomic::Swap(1)),
            unsupported,
        ),
        (
            "misaligned notify",
            5000,
            |open, _, _| Verb::Write(open.place, Then::Notify(open.at(12), 1)),
            unsupported,
        ),
    ];
    for (mode, (name, len, verb, status)) in
        RELIABLE.into_iter().flat_map(|mode| cases.map(|case| (mode, case)))
    {
        let mut net = Net::new();
        let (pair, bystander, local) =
            (net.pair(mode), net.pair(Mode::Roi), net[A].area(&vec![1; len]));
        let (open, closed) =
            (net[B].area(&[0; LEN as usize]), net[B].area_with(&[0; 8], Access::LOCAL_WRITE));
        net[B].receive(pair.jfr, 5000);
        net.post(
            pair,
            [Job { flags: Flags::empty(), ..job(1, verb(open, closed, pair.theirs), local) }],
        );
        net.finish();
        assert_eq!(net[A].statuses(), [(1, status)], "{mode}: {name}");
        assert!(
            net[A].ram.is_unwritten() && net[B].ram.is_unwritten() && net[B].done().is_empty(),
            "{mode}: {name}"
        );

        let expected = if mode == Mode::Roi { Ok(()) } else { Err(Error::Suspended(status)) };
        assert_eq!(net.try_post(pair, write(2, local, open)), expected);
        net.post(bystander, [write(3, local, open)]);
        net.finish();
        assert!(
            net[A].statuses()[1..].iter().all(|entry| entry.1 == Status::Success),
            "{mode}: {name}"
        );
        assert_eq!(net[A].device.counters().ub_channels_opened, 1);
    }
}

#[test]
fn a_bad_load_store_or_atomic_fails_in_the_same_way() {
    let mut net = Net::new();
    let (peer, target) = (net.import(A, B), net[B].area(&[3; 16]));
    let forged = Place { token: !target.place.token, ..target.place };
    for (verb, status) in [
        (Verb::Read(forged), Status::RemoteAbort),
        (Verb::Write(forged, Then::Nothing), Status::RemoteAbort),
        (Verb::Write(target.at(9), Then::Nothing), Status::RemoteAbort),
        (Verb::Atomic(target.at(4), Atomic::Add(1)), Status::RemoteUnsupported),
    ] {
        let mut bytes = [1; 8];
        assert_eq!((net.access(peer, verb, &mut bytes), bytes), (status, [1; 8]));
    }
    net[B].device.unexport(target.export);
    assert_eq!(net.access(peer, Verb::Read(target.place), &mut [0]), Status::RemoteAbort);
    assert!(net[B].ram.is_unwritten());
}

#[test]
fn an_illegal_combination_of_axes_is_refused_and_sends_nothing() {
    let mut net = Net::new();
    let [roi, rot, rol, uno] = Mode::ALL.map(|mode| net.pair(mode));
    let (local, remote, other_rot) =
        (net[A].area(&[1; 8]), net[B].area(&[0; 8]), net.pair(Mode::Rot));
    let unbound = Pair { ours: net[A].jetty(Mode::Rol, |_| {}).0, ..rol };
    let elsewhere = Pair { peer: net.import(A, C), ..rot };
    for (pair, job, advice) in [
        (uno, write(1, local, remote), "only Send"),
        (uno, read(1, local, remote), "only Send"),
        (uno, send(1, local, uno.theirs).strong(), "no execution order"),
        (uno, send(1, local, uno.theirs).with(Flags::FENCE), "fence"),
        (uno, send(1, local, uno.theirs).with(Flags::IN_ORDER_THERE), "order at the target"),
        (uno, send(1, local, roi.theirs), "another service mode"),
        (roi, send(1, local, uno.theirs), "another service mode"),
        (roi, send(1, local, rot.theirs), "another service mode"),
        (rot, send(1, local, other_rot.theirs), "only its partner"),
        (elsewhere, write(1, local, remote), "only its partner"),
        (unbound, write(1, local, remote), "must be bound"),
    ] {
        let refusal = net.try_post(pair, job).unwrap_err();
        assert!(matches!(refusal, Error::Axes(problem) if problem.contains(advice)), "{refusal}");
    }
    for (jetty, partner) in [(roi, roi), (uno, uno), (rot, rot), (unbound, rot)] {
        assert!(matches!(
            net[A].device.bind(jetty.ours.id, jetty.peer, &partner.theirs),
            Err(Error::Axes(_))
        ));
    }
    for members in [&[][..], &[rot.ours.id], &[roi.ours.id, uno.ours.id]] {
        assert!(matches!(
            net[A].device.create_group(members, GroupPolicy::Hint),
            Err(Error::Axes(_))
        ));
    }
    let (long, odd) = (net[A].area(&[0; 1025]), net[A].area(&[0; 3]));
    assert!(matches!(
        net.try_post(uno, send(1, long, uno.theirs)),
        Err(Error::Limit { limit: 1024, .. })
    ));
    assert!(matches!(
        net.try_post(roi, job(1, Verb::Atomic(remote.place, Atomic::Add(1)), odd)),
        Err(Error::Argument(_))
    ));
    net.run_for(millis(100));
    assert!(
        net.trace.is_empty() && net[A].done().is_empty() && !net[A].device.has_outstanding_work()
    );
}

#[test]
fn a_message_that_is_too_long_fails_at_both_ends_and_stays_in_its_buffer() {
    let mut net = Net::new();
    let (pair, source) = (net.pair(Mode::Roi), net[A].area(&[1; 3000]));
    let (buffer, after) = (net[B].receive(pair.jfr, 2999), net[B].area(&[0; 8]));
    net.post(pair, [send(1, source, pair.theirs)]);
    net.finish();
    assert_eq!(net[A].statuses(), [(1, Status::RemoteAbort)]);
    assert_eq!(net[B].statuses(), [(buffer.local.address, Status::LocalLength)]);
    assert!(net[B].ram.bytes[buffer.range().end..after.range().end].iter().all(|&byte| byte == 0));
}

#[test]
fn rnr_retries_run_out_and_suspension_flushes_the_rest_until_it_is_lifted() {
    let mut net = Net::new();
    let pair =
        net.pair_with(B, Mode::Roi, |spec| (spec.rnr_retries, spec.suspends) = (Some(3), true));
    let (source, target) = (net[A].area(&[1; 8]), net[B].area(&[0; 8]));
    net.post(pair, [send(1, source, pair.theirs).relaxed(), write(2, source, target).strong()]);
    net.finish();
    assert_eq!(net[A].statuses(), [(1, Status::RnrRetryExceeded), (2, Status::Flushed)]);
    assert_eq!(net[B].device.counters().ub_not_ready, 4);
    assert_eq!(
        net.try_post(pair, write(3, source, target)),
        Err(Error::Suspended(Status::RnrRetryExceeded))
    );
    net[A].device.resume(pair.ours.id).unwrap();
    net.post(pair, [write(3, source, target).strong()]);
    net.finish();
    assert_eq!(net[A].statuses()[2], (3, Status::Success));
}

/// An acknowledgement that overtakes the refusal must not pass for success.
#[test]
fn a_refusal_under_rol_survives_its_own_loss() {
    let mut net = Net::new();
    let (pair, source, mut target) =
        (net.pair(Mode::Rol), net[A].area(&[1; 8]), net[B].area(&[0; 8]));
    target.place.token ^= 1;
    net.lose_once(|seen| seen.answer().is_some());
    net.post(pair, [write(1, source, target)]);
    net.finish();
    assert_eq!(net[A].statuses(), [(1, Status::RemoteAbort)]);
}

#[test]
fn memory_that_goes_in_mid_transfer_fails_its_request_and_no_other() {
    for (is_read, loser, status) in [
        (false, A, Status::LocalAccess),
        (true, A, Status::LocalAccess),
        (false, B, Status::RemoteAbort),
        (true, B, Status::RemoteAbort),
    ] {
        let mut net = Net::new();
        let (pair, areas) =
            (net.pair(Mode::Roi), [A, B].map(|host| net[host].area(&vec![1; 4 << 20])));
        net.post(pair, [if is_read { read } else { write }(1, areas[A], areas[B])]);
        net.run_for(10 * LATENCY);
        net[loser].regions.revoke(areas[loser].local.key);
        let touches = net[loser].ram.log.borrow().len();
        net.finish();
        assert_eq!(
            (net[A].statuses(), net[loser].ram.log.borrow().len()),
            (vec![(1, status)], touches)
        );
        net.warm_up(pair);
        assert_eq!(net[A].device.counters().ub_channels_opened, 1);
    }
}

#[test]
fn a_jetty_that_goes_in_mid_send_leaves_the_receive_for_the_next_message() {
    let mut net = Net::new();
    let (doomed, source, small) =
        (net.pair(Mode::Roi), net[A].area(&vec![1; 4 << 20]), net[A].area(&[2; 8]));
    let survivor = Pair { ours: net[A].jetty(Mode::Roi, |_| {}).0, ..doomed };
    net[B].receive(doomed.jfr, 4 << 20);
    net.post(doomed, [send(1, source, doomed.theirs); 3]);
    net.run_for(10 * LATENCY);
    let Host { device, regions, .. } = &mut net[A];
    device.destroy_jetty(regions, doomed.ours.id);
    assert!(!regions.is_pinned(source.local.key));
    net.post(survivor, [send(2, small, doomed.theirs)]);
    net.finish();
    assert_eq!((net[A].ids(), net[B].immediates()), (vec![2], vec![2]));
}

#[test]
fn a_full_queue_refuses_work_and_loses_none() {
    let mut net = Net::new();
    let jfc = net[A].device.create_jfc(3).unwrap();
    let [shallow, deep] = [2, 9]
        .map(|depth| net.pair_with(B, Mode::Roi, |spec| (spec.depth, spec.jfc) = (depth, jfc)));
    let job = write(1, net[A].area(&[1]), net[B].area(&[0]));
    net.post(shallow, [job; 2]);
    assert_eq!(net.try_post(shallow, job), Err(Error::Full("send queue")));
    net.post(deep, [job]);
    net.finish();
    assert_eq!(net.try_post(deep, job), Err(Error::Full("completion queue")));
    assert_eq!(net[A].device.poll_jfc(jfc, &mut [Completion::default(); 9]), Ok(3));
    net.post(deep, [job; 3]);
}

/// Only the last packet names the jetty, so the others land where their own token allows.
#[test]
fn a_long_write_with_a_wrong_second_token_fails_and_announces_nothing() {
    let mut net = Net::new();
    let (pair, source, target) =
        (net.pair(Mode::Roi), net[A].area(&[1; 2000]), net[B].area(&[0; 2000]));
    let forged = Recipient { token: !pair.theirs.token, ..pair.theirs };
    net[B].receive(pair.jfr, 0);
    net.post(pair, [job(1, Verb::Write(target.place, Then::Immediate(forged, 1)), source)]);
    net.finish();
    assert_eq!((net[A].statuses(), net[B].ids()), (vec![(1, Status::RemoteAbort)], vec![]));
    assert_eq!(net[B].bytes(target)[1023..1025], [1, 0]);
}

#[test]
fn a_failure_is_blamed_on_its_own_request_whichever_answer_comes_first() {
    let mut net = Net::with(2, |settings| settings.channels = 2);
    let (pair, source, good) = (net.pair(Mode::Rot), net[A].area(&[1; 8]), net[B].area(&[0; 8]));
    net.warm_up(pair);
    net.lose_once(|seen| seen.answer().is_some());
    let bad = Area { place: Place { token: !good.place.token, ..good.place }, ..good };
    net.post(pair, [write(1, source, bad), write(2, source, good)]);
    net.finish();
    assert_eq!(net[A].statuses(), [(2, Status::Success), (1, Status::RemoteAbort)]);
}

#[test]
fn a_receive_queue_that_goes_in_mid_message_takes_no_more_of_it() {
    let mut net = Net::new();
    let (pair, source) = (net.pair(Mode::Roi), net[A].area(&vec![1; 4 << 20]));
    let buffer = net[B].receive(pair.jfr, 4 << 20);
    net.post(pair, [send(1, source, pair.theirs)]);
    net.run_for(10 * LATENCY);
    let Host { device, regions, ram, .. } = &mut net[B];
    device.destroy_jfr(regions, pair.jfr);
    assert!(!ram.log.take().is_empty());
    net.finish();
    assert_eq!(net[A].statuses(), [(1, Status::RemoteAbort)]);
    assert!(
        net[B].ram.is_unwritten()
            && net[B].done().is_empty()
            && !net[B].regions.is_pinned(buffer.local.key)
    );
}
