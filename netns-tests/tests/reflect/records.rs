//! Readers during updates, with records and with plain WRITEs.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use anyrdma::reflect::{Operation, Outcome, Records, Schema, Stage, Transport};
use anyrdma::{Access, LinkChoice, Request};
use anyrdma_netns_tests::{PATIENCE, connect};

use crate::{RELIABLE, Rig};

/// Five packets.
const LEN: usize = 5000;
/// The target rejects a record of this.
const BAD: u8 = 0xff;

/// Every field of a whole record has the same value.
fn is_torn(bytes: &[u8]) -> bool {
    bytes != [bytes[0]; LEN]
}

/// Has `update` run over and over until both readers have returned.
fn race<T: Send>(
    mut update: impl FnMut(u8),
    [local, remote]: [&mut (dyn FnMut() -> T + Send); 2],
) -> [T; 2] {
    thread::scope(|scope| {
        let readers = [scope.spawn(local), scope.spawn(remote)];
        (1..=BAD)
            .cycle()
            .take_while(|_| !readers.iter().all(|reader| reader.is_finished()))
            .for_each(&mut update);
        readers.map(|reader| reader.join().unwrap())
    })
}

/// Returns how many versions a reader saw.
fn read_whole(reads: u32, mut read: impl FnMut() -> anyrdma::reflect::Record) -> u32 {
    let (mut latest, mut seen, mut done, mut changed_at) = (0, 0, 0, Instant::now());
    // However the threads are scheduled, the reads overlap with many updates.
    while done < reads || seen < 100 {
        let record = read();
        assert!(!is_torn(&record.bytes) && record.bytes[0] != BAD, "version {}", record.version);
        assert_eq!(record.schema.tag, u32::from(record.bytes[0]));
        changed_at = if record.version > latest { Instant::now() } else { changed_at };
        assert!(changed_at.elapsed() < PATIENCE, "the updates have stopped");
        assert!(record.version >= latest);
        (seen, latest, done) =
            (seen + u32::from(record.version > latest), record.version, done + 1);
    }
    seen
}

fn read_during_updates(transport: Transport, local: u32, remote: u32) {
    let rig = Rig::new(LinkChoice::Xdp);
    let records = Records::new(&rig.domains[1], 3, LEN as u32).unwrap();
    records.publish(1, Schema::default(), &[0; LEN]).unwrap();
    let [(mut writer, mut target), (mut reader, _idle)] =
        [(); 2].map(|()| rig.connect(transport, |options| options.records = Some(records.clone())));
    let update = |value: u8| {
        let id = writer
            .post(
                Operation::update(&[value; LEN], 1)
                    .schema(Schema { tag: value.into(), version: 0 }),
            )
            .unwrap();
        let delivery = target.receive(PATIENCE).unwrap().unwrap();
        if value == BAD {
            delivery.reject("bad")
        } else {
            delivery.accept()
        }
        assert_eq!(
            matches!(writer.wait(id, Stage::Committed, PATIENCE), Outcome::Rejected(_)),
            value == BAD
        );
    };
    let seen = race(
        update,
        [&mut || read_whole(local, || records.read(1).unwrap()), &mut || {
            read_whole(remote, || reader.read(1).unwrap())
        }],
    );
    println!("{transport:?}: {local} local and {remote} remote reads saw {seen:?} versions");
    assert_eq!(reader.read(2).unwrap(), Default::default());
    assert!(
        reader.read(3).is_err() && records.publish(0, Schema::default(), &[0; LEN + 1]).is_err()
    );
}

#[test]
fn a_million_reads_during_updates_see_no_torn_or_rejected_record() {
    RELIABLE.into_iter().for_each(|transport| read_during_updates(transport, 1_000_000, 10_000));
}

#[test]
#[ignore = "for make test-long"]
fn nor_do_a_million_remote_ones() {
    RELIABLE.into_iter().for_each(|transport| read_during_updates(transport, 0, 1_000_000));
}

#[test]
fn the_same_readers_do_see_a_record_that_plain_writes_have_torn() {
    let rig = Rig::new(LinkChoice::Xdp);
    let (a, b) = connect(&rig.endpoints[0], &rig.endpoints[1], |_| {});
    let (source, memory) =
        (a.region(&[0; LEN]), Arc::new(b.domain.region(LEN, Access::all()).unwrap()));
    let (completions, start) = (rig.endpoints[0].completion_queue(4).unwrap(), Instant::now());
    let [near, far] = [(&a.domain, &completions), (&b.domain, &b.completions)]
        .map(|(domain, completions)| domain.queue_pair(completions, Default::default()).unwrap());
    near.connect(&far.address()).and_then(|()| far.connect(&near.address())).unwrap();
    let copy = a.region(&[0; LEN]);
    let update = |value| {
        source.write(0, &[value; LEN]);
        a.qp.post(Request::write(&source, memory.remote())).unwrap();
        a.wait();
    };
    let reads_until_torn = |read: &dyn Fn() -> Vec<u8>| {
        (1_u64..).take_while(|_| start.elapsed() < PATIENCE).find(|_| is_torn(&read()))
    };
    let read_remotely = || {
        near.post(Request::read(&copy, memory.remote()))
            .and_then(|()| completions.wait(PATIENCE))
            .unwrap();
        copy.to_vec()
    };
    let reads = race(
        update,
        [&mut || reads_until_torn(&|| memory.to_vec()), &mut || reads_until_torn(&read_remotely)],
    );
    println!("torn within {reads:?} local and remote reads");
    assert!(reads.iter().all(Option::is_some));
}
