//! Equal short messages that wait together leave on one decision, and must end as any others do.

use anyrdma_protocol::memory::Key;
use anyrdma_protocol::roce::{Flags, Remote, Status, Verb};
use anyrdma_protocol::wire::roce::{Mtu, Operation, Position, Reth, Service};

use crate::host::{Buffer, Options, SEND, write};
use crate::network::{Network, Sent, Side, psn};

const COUNT: u32 = 200;
const LEN: u32 = 64;

fn network(options: Options, chunk: u16) -> (Network, Buffer, Buffer) {
    let mut net = Network::with(&options.with(|it| {
        (it.receive.mtu, it.receive.spread.chunk) = (Mtu::new(1024).unwrap(), chunk);
    }));
    net.run();
    net.log.clear();
    let (local, remote) = (net.a.buffer(COUNT * LEN), net.b.buffer(COUNT * LEN));
    (net, local, remote)
}

fn requests(net: &Network) -> Vec<Sent> {
    let is_request = |it: &&Sent| it.from == Side::A && it.header.operation != Operation::Extension;
    net.log.iter().filter(is_request).copied().collect()
}

#[test]
fn as_many_as_would_fill_a_packet_share_a_path_and_others_are_sprayed() {
    let most_on_one_path = |len: fn(u32) -> u32| {
        let (mut net, local, remote) = network(Options::extended("none:window=256", "spray"), 1);
        (0..COUNT).for_each(|nth| net.a.post(0, write(remote.at(0)), local.part(0, len(nth))));
        net.run();
        requests(&net).chunk_by(|a, b| a.path == b.path).map(<[_]>::len).max()
    };
    assert_eq!(most_on_one_path(|_| 0), Some(16));
    assert_eq!(most_on_one_path(|_| 64), Some(16));
    assert_eq!(most_on_one_path(|_| 256), Some(4));
    assert_eq!(most_on_one_path(|_| 400), Some(1));
    assert_eq!(most_on_one_path(|nth| 64 + nth % 2), Some(1));
}

#[test]
fn they_arrive_once_and_in_order_and_without_loss_need_no_timer() {
    let algorithms = ["none:window=5", "swift", "dcqcn", "eqds", "ldcp", "nscc"];
    let extended = algorithms.map(|cc| Options::extended(cc, "two-choice"));
    for options in extended.into_iter().chain([Options::rc()]) {
        for (chunk, loss) in [(1, 0.0), (1, 0.05), (16, 0.0), (16, 0.05)] {
            let (mut net, local, remote) = network(options.clone(), chunk);
            (net.faults.loss, net.faults.reordering) = (loss, loss);
            for nth in 0..COUNT {
                net.b.receive(nth.into(), remote.part(nth * LEN, LEN));
                net.a.post(nth.into(), SEND, local.part(nth * LEN, LEN));
            }
            net.run();
            let all = Vec::from_iter((0..COUNT).map(|nth| (nth.into(), Status::Success)));
            assert!(net.a.outcomes() == all && net.b.outcomes() == all, "{}", options.cc);
            assert!(net.a.bytes(local) == net.b.bytes(remote));
            let counters = net.a.device.counters();
            assert_eq!(counters.tx_bytes, LEN as u64 * requests(&net).len() as u64);
            assert_eq!(counters.retransmits + counters.local_ack_timeout_err > 0, loss > 0.0);
        }
    }
}

#[test]
fn they_stay_within_the_window_and_the_last_asks_for_an_ack() {
    for window in [3, 20, 21, 40] {
        let options = Options::rc().with(|it| it.cc = format!("none:window={window}"));
        let (mut net, local, remote) = network(options, 1);
        (0..COUNT).for_each(|_| net.a.post(0, write(remote.at(0)), local.part(0, LEN)));
        net.run();
        let sent = Vec::from_iter(net.log.iter().take_while(|sent| sent.from == Side::A));
        assert_eq!((sent.len(), sent[window - 1].header.bth.ack_request), (window, true));
    }
}

#[test]
fn a_fence_amid_them_waits_for_its_read() {
    let (mut net, local, remote) = network(Options::rc(), 1);
    net.a.post(0, Verb::Read(remote.at(0)), local.part(LEN, LEN));
    for nth in 0..10 {
        let flags = if nth == 5 { Flags::FENCE } else { Flags::empty() };
        net.a.try_post(0, write(remote.at(LEN)), local.part(0, LEN), flags).unwrap();
    }
    net.run();
    assert_eq!(net.log.iter().position(|sent| sent.from == Side::B), Some(6));
}

#[test]
fn one_amid_them_whose_memory_is_wrong_or_gone_is_blamed() {
    for (is_gone, joins_runs) in [(false, false), (true, false), (false, true), (true, true)] {
        let (mut net, local, remote) = network(Options::rc(), 1);
        net.joins_runs = joins_runs;
        let other = net.a.buffer(if is_gone { LEN } else { LEN - 1 });
        for nth in 0..10 {
            net.a.post(nth, write(remote.at(0)), if nth == 5 { other } else { local }.part(0, LEN));
        }
        if is_gone {
            net.a.device.revoke(other.key);
        }
        net.run();
        let outcomes = net.a.outcomes();
        assert_eq!((requests(&net).len(), outcomes[5]), (5, (5, Status::LocalProtection)));
        assert!(outcomes[6..].iter().all(|&(_, status)| status == Status::Flushed));
    }
}

/// Plays a WRITE to each place, with `odd` for the hundredth, frame by frame and in trains. Both must
/// give the same completions, memory, counts and answers. Returns the hundredth's status.
fn status_amid_writes(loss: f64, odd: fn(Remote) -> Verb) -> Status {
    let outcomes = [Options::rc(), Options::extended("none:window=256", "single")].map(|options| {
        let [singly, in_trains] = [false, true].map(|joins_runs| {
            let (mut net, local, remote) = network(options.clone(), 16);
            (net.joins_runs, net.faults.loss) = (joins_runs, loss);
            net.b.receive(0, remote.part(0, 0));
            for nth in 0..COUNT {
                let verb = if nth == 100 { odd } else { write }(remote.at(nth * LEN));
                net.a.post(nth.into(), verb, local.part(nth * LEN, LEN));
            }
            net.run();
            assert_eq!(net.taken_in_runs > 25, joins_runs);
            assert!(
                net.a.bytes(local)[..100 * LEN as usize]
                    == net.b.bytes(remote)[..100 * LEN as usize]
            );
            let counts = (net.b.device.counters().rx_packets, net.b.device.counters().rx_bytes);
            let memory = net.b.bytes(remote).to_vec();
            (net.a.outcomes(), net.b.outcomes(), memory, counts, net.sent_by(Side::B))
        });
        assert!(singly == in_trains);
        in_trains.0[100].1
    });
    assert_eq!(outcomes[0], outcomes[1]);
    outcomes[0]
}

#[test]
fn writes_end_alike_in_a_train_and_an_odd_one_takes_the_long_way() {
    for loss in [0.0, 0.02] {
        assert_eq!(status_amid_writes(loss, write), Status::Success);
    }
    assert_eq!(
        status_amid_writes(0.0, |to| Verb::Write { to, immediate: Some(7) }),
        Status::Success
    );
    assert_eq!(
        status_amid_writes(0.0, |to| write(Remote { key: Key(1), ..to })),
        Status::RemoteAccess
    );
    let past_the_end =
        |to: Remote| write(Remote { address: to.address + u64::from(99 * LEN + 1), ..to });
    assert_eq!(status_amid_writes(0.0, past_the_end), Status::RemoteAccess);
}

#[test]
fn no_train_is_taken_amid_a_message_or_beyond_the_path_mtu() {
    for (is_amid_message, len) in [(true, LEN), (false, 1028)] {
        let (mut net, _, remote) = network(Options::rc(), 16);
        let Remote { address, key } = remote.at(0);
        let write = |position, len| {
            let target = Some(Reth { address, key, len });
            Operation::Write { position, target, immediate: None }
        };
        let (first, first_len) = match is_amid_message {
            true => (write(Position::First, 2048), 1024),
            false => (write(Position::Only, 0), 0),
        };
        net.joins_runs = true;
        net.forge(Side::A, Service::Rc, psn(0), first, first_len);
        // A duplicate leads it, since that is not refused.
        for nth in 0..3 {
            net.forge(Side::A, Service::Rc, psn(nth), write(Position::Only, len), len as usize);
        }
        net.run();
        assert_eq!((net.taken_in_runs, net.b.ram.written), (0, first_len as u64));
    }
}

#[test]
fn where_they_are_packed_five_times_as_many_are_in_flight() {
    for (len, flight) in [(LEN, 50), (128, 10)] {
        let options = Options::rc().with(|it| {
            (it.cc, it.receive.packs_short) = ("none:window=10".to_owned(), true);
        });
        let (mut net, local, remote) = network(options, 16);
        net.drop_when(|sent| sent.from == Side::B);
        (0..COUNT).for_each(|_| net.a.post(0, write(remote.at(0)), local.part(0, len)));
        net.run_until(|net| !net.a.device.has_data());
        let sent = requests(&net);
        assert_eq!((sent.len(), sent[flight - 1].header.bth.ack_request), (flight, true));
    }
}
