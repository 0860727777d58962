//! A peer that seals nonsense with a valid ICRC can end its connection, and nothing more.

use std::time::Duration;

use anyrdma_protocol::congestion::Feedback;
use anyrdma_protocol::memory::{Access, Atomic, Key};
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::extension::{Message, Mishap, Report, Stream};
use anyrdma_protocol::wire::roce::{
    Aeth, Deth, Header, Operation, Position, Qpn, Reth, Service, Syndrome,
};
use fastrand::Rng;

use crate::host::{Buffer, DOMAIN, Options, Q_KEY, SEND, add, write};
use crate::network::{Network, Side, psn};

/// A packet whose fields are mostly near those that would be accepted.
pub(crate) fn nonsense(random: &mut Rng, service: Service, keys: [Key; 3]) -> (Operation, usize) {
    let lens = [0, 1, 8, 255, 256, 256, 256, 257, 512, 1000, 1001, 1 << 31, u32::MAX];
    let address = Buffer::BASE.wrapping_add(
        random.choice([0, 0, 0, 4, 256, 992, 1000, u64::MAX, !Buffer::BASE]).unwrap(),
    );
    let reth =
        Reth { address, key: random.choice(keys).unwrap(), len: random.choice(lens).unwrap() };
    let position = Position::new(random.bool(), random.bool());
    let immediate = (position.is_last() && random.bool()).then_some(1);
    let any_syndrome = random.u8(..);
    let aeth = Aeth {
        syndrome: Syndrome::from_byte(
            random.choice([0, 0x1F, 0x21, 0x60, 0x60, any_syndrome]).unwrap(),
        ),
        msn: 0,
    };
    let payload = random.choice(&lens[..10]).copied().unwrap() as usize;
    match random.u8(..if service == Service::Rc { 8 } else { 2 }) {
        _ if service == Service::Ud => (
            Operation::Datagram { deth: Deth { q_key: Q_KEY, source_qp: Qpn::new(5) }, immediate },
            payload,
        ),
        0 => (Operation::Send { position, immediate, invalidate: None }, payload),
        1 => (
            Operation::Write { position, target: position.is_first().then_some(reth), immediate },
            payload,
        ),
        2 => (Operation::ReadRequest(reth), 0),
        3 => (Operation::Atomic { address, key: reth.key, atomic: Atomic::FetchAdd(1) }, 0),
        4 => (
            Operation::ReadResponse {
                position,
                aeth: (position != Position::Middle).then_some(aeth),
            },
            payload,
        ),
        5 => (Operation::AtomicAcknowledge { aeth, original: 0 }, 0),
        6 => (Operation::Acknowledge(aeth), 0),
        _ => (Operation::CongestionNotification, 0),
    }
}

/// A message of the extension, likewise, and now and then with a byte changed.
fn nonsense_message(random: &mut Rng) -> Vec<u8> {
    let near = |random: &mut Rng| psn(random.u32(..12).wrapping_sub(2));
    let notes = [Mishap::Marked, Mishap::Trimmed].map(|mishap| Report::note(near(random), mishap));
    let feedback =
        Feedback::from_words([(); 2].map(|()| random.choice([0, 1, 5000, u64::MAX]).unwrap()));
    let report = Report {
        expected: near(random),
        newest: Some((
            near(random),
            Duration::from_nanos(random.choice([0, 5000, u64::MAX]).unwrap()),
        )),
        room: random.u16(..3),
        marks: random.u16(..),
        duplicates: random.u8(..),
        probe: random.u8(..3),
        notes: &notes[random.usize(..=2)..],
        feedback,
        bitmap: &[random.u8(..) & random.u8(..), 0, 0, random.u8(..)],
    };
    let stream = if random.bool() { Stream::Requests } else { Stream::Responses };
    let message = match random.u8(..8) {
        0 => Message::Probe(stream, 1),
        1 => Message::ToReceiver(stream, feedback),
        2 => Message::ToSender(stream, feedback),
        _ => Message::Report(stream, report),
    };
    let mut bytes = message.emit(&mut [0; _]).to_vec();
    if let Some(byte) = bytes.get_mut(random.usize(..200)) {
        *byte = random.u8(..);
    }
    bytes
}

#[test]
fn nonsense_causes_no_panic_no_hang_no_stray_write_and_no_lost_completion() {
    for seed in 0..u64::from(crate::seeded().cases) * 40 {
        let mut random = Rng::with_seed(seed);
        let service = random
            .choice([Service::Rc, Service::Rc, Service::Rc, Service::Uc, Service::Ud])
            .unwrap();
        let mut net = Network::with(&Options::new(service).with(|options| {
            if seed % 2 == 1 {
                (options.extension, options.paths) =
                    (true, random.choice(["single", "two-choice", "reps"]).unwrap());
                options.cc =
                    random.choice(["swift", "dcqcn", "eqds", "nscc", "ldcp"]).unwrap().to_owned();
            }
            (options.receive.max_reads, options.send.max_reads) = (2, 2);
            (options.send.timeout, options.send.rnr_retries) =
                (Some(Duration::from_micros(50)), Some(3));
        }));
        let [before, open, after] = [Access::REMOTE_READ, Access::all(), Access::LOCAL_WRITE]
            .map(|access| net.b.register(1000, access, DOMAIN));
        let guards = [before, after].map(|guard| net.b.bytes(guard).to_vec());
        net.run();
        net.drop_when(|_| true);
        let mut posted = 0;
        for _ in 0..30 {
            let (verb, len) = random
                .choice([
                    (SEND, 300),
                    (write(open.at(0)), 1),
                    (Verb::Read(open.at(0)), 512),
                    (add(open.at(0), 1), 8),
                ])
                .unwrap();
            net.b.receive(posted, open.whole());
            posted += 1 + u64::from(
                net.b.try_post(posted + 1, verb, open.part(0, len), Flags::SIGNALLED).is_ok(),
            );
            let (operation, payload) =
                nonsense(&mut random, service, [before.key, open.key, after.key]);
            net.forge(Side::A, service, psn(random.u32(..6).wrapping_sub(1)), operation, payload);
            for _ in 0..random.u64(..3) * (seed % 2) {
                let header = Header::new(service, net.b.qpn, psn(0), Operation::Extension);
                net.forge_packet(Side::A, header, &nonsense_message(&mut random));
            }
            net.step();
        }
        net.run();
        net.b.modify(Transition::Error).unwrap();
        let mut ids: Vec<_> = net.b.completions().iter().map(|done| done.id).collect();
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..posted), "seed {seed}");
        assert!(guards == [before, after].map(|guard| net.b.bytes(guard)), "seed {seed}");
    }
}
