//! Packets from the middle of a Write take a short way, which must end as the long one does.

use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::Sealed;
use anyrdma_protocol::wire::ip::ECN_MARKED;
use anyrdma_protocol::wire::roce::Psn;
use anyrdma_protocol::wire::ub::{self as wire, Header};
use anyrdma_protocol::{congestion, multipath};
use fastrand::Rng;

use crate::host::*;
use crate::network::*;

const LEN: usize = 200 * 1024 + 5;

/// With what a Write goes from and to.
fn network(algorithm: &str, mode: Mode) -> (Net, Pair, Area, Area) {
    let mut net = Net::with(2, |settings| {
        settings.congestion = congestion::Registry::default().build(algorithm).unwrap();
        settings.paths = multipath::Registry::default().build("spray").unwrap();
        // On a short path, a request for an acknowledgement would end each run at once.
        (settings.tuning.extension, settings.tuning.rtt) = (true, 200 * LATENCY);
    });
    net.link.spread.chunk = 16;
    let pair = net.pair(mode);
    net.warm_up(pair);
    let (from, to) = (net[A].area(&pattern(LEN, 1)), net[B].area(&[0; LEN]));
    (net, pair, from, to)
}

#[test]
fn sending_them_changes_no_packet_no_path_no_time_and_no_counter() {
    for (algorithm, mode) in ["none", "none:window=40", "swift"].into_iter().zip(RELIABLE) {
        let [singly, in_runs] = [false, true].map(|sends_runs| {
            let ((mut net, pair, from, to), mut luck) =
                (network(algorithm, mode), Rng::with_seed(1));
            net.sends_runs = sends_runs;
            net.hinder(None, move |_| luck.u8(..100) == 0);
            net.post(pair, (0..5).map(|id| write(id, from, to)));
            net.finish();
            assert_eq!(net.sent_in_runs > 100, sends_runs, "{algorithm}: {}", net.sent_in_runs);
            assert!(net[B].bytes(to) == net[A].bytes(from));
            let packets =
                net.trace.iter().map(|it| (it.at, it.header, it.path, it.payload.clone()));
            (Vec::from_iter(packets), *net[A].device.counters())
        });
        assert!(singly == in_runs && singly.1.ub_retransmits > 0, "{algorithm}");
    }
}

#[test]
fn taking_them_changes_no_outcome_no_memory_and_no_count() {
    let refused: fn(&mut Net, Area) = |net, to| net[B].regions.revoke(to.local.key);
    for (expected, halfway) in [(Status::RemoteAbort, refused), (Status::Success, |_, _| ())] {
        let [singly, in_runs] = [false, true].map(|joins_runs| {
            let (mut net, pair, from, to) = network("none", Mode::Roi);
            net.joins_runs = joins_runs;
            net.post(pair, [write(1, from, to)]);
            // The last packet of a transaction is in no run.
            net.run_until(|net| net[B].bytes(to)[65_532..65_536] != [0; 4]);
            halfway(&mut net, to);
            net.finish();
            assert_eq!(
                (net[A].statuses(), net.taken_in_runs > 0),
                (vec![(1, expected)], joins_runs)
            );
            (net[B].bytes(to).to_vec(), net[B].device.counters().ub_rx_bytes)
        });
        assert!(singly.0 == in_runs.0 && (singly.1 == in_runs.1 || expected != Status::Success));
        assert_eq!(in_runs.0 == pattern(LEN, 1), expected == Status::Success);
    }
}

#[test]
fn a_run_is_taken_only_as_the_next_of_its_write_and_short_of_the_last_packet() {
    let taken = |change: fn(&mut Header), source, traffic_class| {
        let (mut net, pair, mut from, to) = network("none", Mode::Roi);
        from.local.len = 10 * 1024;
        let mut nth = 0;
        net.hinder(None, move |_| std::mem::replace(&mut nth, 1) > 0);
        net.post(pair, [write(1, from, to)]);
        net.run_for(2 * LATENCY);
        let mut header = net.first(|seen| seen.is_for(to)).unwrap().header;
        header.advance(1024);
        change(&mut header);
        let payloads = std::iter::repeat(&[7; 1024][..]);
        let run = IncomingRun { header: &header, source: ip(source), traffic_class, payloads };
        let (now, Host { device, regions, ram, .. }) = (net.now, &mut net[B]);
        let taken = device.handle_run(now, regions, run, ram) as usize;
        let (placed, rest) = net[B].bytes(to)[1024..].split_at(1024 * taken);
        assert!(placed.iter().all(|&byte| byte == 7) && rest.iter().all(|&byte| byte == 0));
        taken
    };
    assert_eq!([taken(|_| (), A, 0), taken(|_| (), C, 0), taken(|_| (), A, ECN_MARKED)], [8, 0, 0]);
    macro_rules! changes {
        ($($field:ident => $change:expr,)*) => {[$(
            |header: &mut Header| if let Header::Reliable { $field, .. } = header { $change },
        )*]};
    }
    let changes: [fn(&mut Header); _] = changes! {
        rtph => rtph.psn = Psn::new(rtph.psn.get() + 1),
        rtph => rtph.msn += 1,
        rtph => rtph.source.0 += 1,
        is_last => *is_last = true,
        wants_ack => *wants_ack = true,
        transaction => request(transaction).token = Some(0),
        transaction => request(transaction).memory.as_mut().unwrap().address += LEN as u64,
    };
    assert_eq!(changes.map(|change| taken(change, A, 0)), [0; 7]);
}

fn request(transaction: &mut Option<wire::Transaction>) -> &mut wire::Request {
    let Some(wire::Transaction::Request(request)) = transaction else { panic!("no request") };
    request
}
