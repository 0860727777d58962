//! Two RoCE devices, with and without the extension, and a forger between them whose ICRCs are right.
//!
//! Whatever it sends, the devices fall silent, write only where they may, and complete each request once.

use std::convert::Infallible;
use std::time::Duration;

use anyrdma_fuzz::{EXTENDED, Input, POLICIES, STANDARD};
use anyrdma_protocol::congestion::Feedback;
use anyrdma_protocol::memory::{Access, Atomic, Binding, DomainId, Key, WindowKind};
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::extension::{Hello, Message, Mishap, Offer, Report, Stream};
use anyrdma_protocol::wire::ip::{Datagram, Envelope, Marking};
use anyrdma_protocol::wire::roce::{Header, Mtu, Operation, Outgoing, Packet, Psn, Service};

use crate::host::{Buffer, DOMAIN, Host, Options, Q_KEY};
use crate::network::{Faults, Network, Side};

const OPEN: u32 = 20_000;

/// What an application has on one host.
struct End {
    open: Buffer,
    /// Around `open`, and closed to a peer's writes each for another reason.
    guards: [(Buffer, Vec<u8>); 3],
    window: Key,
    srq: Option<SrqId>,
    /// Requests are numbered in the order of their posting.
    posted: u64,
    completed: Vec<u64>,
}

impl End {
    fn new(host: &mut Host, input: &mut Input<'_>) -> Self {
        let before = host.register(64, Access::REMOTE_READ, DOMAIN);
        let open = host.buffer(OPEN);
        let after = host.register(64, Access::LOCAL_WRITE, DOMAIN);
        let foreign = host.register(64, Access::all(), DomainId(2));
        let kind = input.pick(&[WindowKind::Domain, WindowKind::QueuePair]);
        let capacity = Capacity { depth: 16, segments: 4 };
        Self {
            open,
            guards: [before, after, foreign].map(|guard| (guard, host.bytes(guard).to_vec())),
            window: host.device.create_window(DOMAIN, kind, || 0xABCD_EF00).unwrap(),
            srq: (input.below(4) == 1).then(|| host.device.create_srq(DOMAIN, capacity).unwrap()),
            posted: 0,
            completed: Vec::new(),
        }
    }

    fn key(&self, input: &mut Input<'_>) -> Key {
        match input.below(16) {
            nth @ 11..14 => self.guards[nth - 11].0.key,
            14.. => Key(self.window.0 + input.below(3) as u32),
            _ => self.open.key,
        }
    }
}

struct Game<'a> {
    input: Input<'a>,
    net: Network,
    ends: [End; 2],
    service: Service,
    mtu: u32,
}

impl<'a> Game<'a> {
    fn new(mut input: Input<'a>) -> Self {
        let mut net = Network::new(input.any());
        let service = input.pick(&[[Service::Rc; 2], [Service::Rc; 2], [Service::Uc, Service::Ud]]);
        let (service, mtu) = (input.pick(&service), input.pick(&[256, 1024, 4096]));
        let ends = [End::new(&mut net.a, &mut input), End::new(&mut net.b, &mut input)];
        let [at_a, at_b] = ends.each_ref().map(|end| {
            Options::new(service).with(|options| {
                options.extension = input.below(4) > 0;
                options.cc = input.pick(if options.extension { EXTENDED } else { STANDARD }).into();
                (options.paths, options.srq) = (input.pick(POLICIES), end.srq);
                options.depth = input.pick(&[64, 2]);
                options.receive.mtu = Mtu::new(mtu).unwrap();
                options.receive.spread.chunk = input.pick(&[1, 4, 64]);
                (options.receive.max_reads, options.send.max_reads) = (4, input.pick(&[4, 1, 8]));
                options.send.timeout = Some(Duration::from_micros(input.pick(&[150, 5000])));
                options.send.rnr_retries = Some(3);
            })
        });
        (net.joins_runs, net.takes_plain_sends) = (input.any(), input.any());
        net.connect(&at_a, &at_b);
        Self { input, net, ends, service, mtu }
    }

    fn len(&mut self) -> u32 {
        let (packets, rest) = (self.input.pick(&[0, 0, 1, 1, 2, 3, 9, 70]), self.input.below(4));
        (packets * self.mtu + [0, 8, 1, self.mtu - 1][rest]).min(OPEN)
    }

    fn post(&mut self, side: Side) {
        let (len, peer_qpn) = (self.len(), self.net.host(other(side)).qpn);
        let (input, here, there) =
            (&mut self.input, &self.ends[side as usize], &self.ends[other(side) as usize]);
        let address = Buffer::BASE + input.pick(&[0, 0, 0, 8, 3, u64::from(OPEN) - 8]);
        let (to, immediate) =
            (Remote { address, key: there.key(input) }, input.pick(&[None, Some(1)]));
        let window = Key(here.window.0 + input.below(3) as u32);
        let (verb, len) = match input.below(12) {
            _ if self.service == Service::Ud => {
                let to = Destination { route: RouteId(0), qpn: peer_qpn, q_key: Q_KEY };
                (Verb::SendTo { to, immediate }, len)
            }
            0 | 1 => (Verb::Send { immediate }, len),
            2 | 3 => (Verb::Write { to, immediate }, len),
            4 | 5 => (Verb::Read(to), len),
            6 => (Verb::Atomic(to, Atomic::FetchAdd(1)), 8),
            7 => (Verb::Atomic(to, Atomic::CompareSwap { expected: 0, new: 1 }), 8),
            8 => (Verb::AtomicWrite(to), 8),
            9 => (Verb::SendInvalidate(to.key), len),
            10 => (Verb::Invalidate(window), 0),
            _ => {
                let (region, access, zero_based) = (here.open.key, Access::REMOTE, input.any());
                let binding =
                    Binding { window, region, address, len: len.into(), access, zero_based };
                (Verb::Bind(binding), 0)
            }
        };
        let flags = Flags::from_bits_truncate(input.any()) | Flags::SIGNALLED;
        let outcome =
            self.net.host(side).try_post(here.posted, verb, here.open.part(0, len), flags);
        self.ends[side as usize].posted += u64::from(outcome.is_ok());
    }

    fn receive(&mut self, side: Side) {
        let len = if self.input.any() { self.len() } else { OPEN };
        let (end, host) = (&mut self.ends[side as usize], self.net.host(side));
        let segments = [end.open.part(len / 3, len - len / 3), end.open.part(0, len / 3)];
        match end.srq {
            // A shared receive outlives the queue pair, so nothing says that it completes.
            Some(srq) => drop(host.device.post_shared_receive(srq, u64::MAX, &segments)),
            None => {
                end.posted +=
                    u64::from(host.device.post_receive(host.qpn, end.posted, &segments).is_ok())
            }
        }
    }

    /// A header that one of the devices has lately sent.
    fn recent(&mut self) -> Option<(Side, Header)> {
        let sent = self.net.log.iter().rev().nth(self.input.below(16)).or(self.net.log.first())?;
        Some((sent.from, sent.header))
    }

    /// Mostly a PSN near those in use.
    fn psn(&mut self) -> Psn {
        let base = self.recent().map_or(crate::network::psn(0), |(_, header)| header.bth.psn);
        let distance = match self.input.below(8) {
            7 => self.input.number() as u32,
            near => (near as u32).wrapping_sub(2),
        };
        Psn::new(base.get().wrapping_add(distance))
    }

    /// Damages a header on the wire, and sends what is still a packet with a new ICRC.
    fn forge(&mut self, from: Side, header: Header, payload_len: usize) {
        let envelope = Envelope::new(([2; 6], self.net.a.ip), ([4; 6], self.net.b.ip)).unwrap();
        let outgoing = Outgoing::new(&envelope, &header, payload_len);
        let (mut frame, marking) =
            (vec![0; outgoing.frame_len()], Marking { source_port: 0, traffic_class: 0 });
        let Ok(()) =
            outgoing.emit(&mut frame.as_mut_slice().into(), marking, |_| Ok::<_, Infallible>(()));
        self.input.damage(&mut frame[envelope.header_len()..][..header.wire_len()]);
        if let Ok(packet) = Packet::parse(&Datagram::parse_ethernet(frame[..].into()).unwrap()) {
            self.net.forge_header(from, packet.header, packet.payload.len());
        }
    }

    fn forge_message(&mut self, from: Side) {
        let (expected, newest, noted) = (self.psn(), self.psn(), self.psn());
        let (source, dest_qp) = (self.net.host(from).qpn.get(), self.net.host(other(from)).qpn);
        let input = &mut self.input;
        let stream = input.pick(&[Stream::Requests, Stream::Responses]);
        let feedback = Feedback::from_words([input.number(), input.number()]);
        let notes = [Mishap::Marked, Mishap::Trimmed].map(|mishap| Report::note(noted, mishap));
        let message = match input.below(8) {
            0 => Message::Probe(stream, input.any()),
            1 => Message::ToReceiver(stream, feedback),
            2 => Message::ToSender(stream, feedback),
            3 => Message::Hello(Hello {
                source,
                span: input.number() as u16,
                offer: Offer::new(
                    input.pick(&[None, Some("eqds"), Some("nscc"), Some("?")]),
                    input.any(),
                ),
                accepts: input.any(),
                is_asking: input.any(),
            }),
            _ => {
                let report = Report {
                    expected,
                    newest: input
                        .any::<bool>()
                        .then(|| (newest, Duration::from_nanos(input.number()))),
                    room: input.number() as u16,
                    marks: input.number() as u16,
                    duplicates: input.any(),
                    probe: input.any(),
                    notes: &notes[input.below(3)..],
                    feedback,
                    bitmap: input.bytes(12),
                };
                Message::Report(stream, report)
            }
        };
        let mut bytes = message.emit(&mut [0; _]).to_vec();
        input.damage(&mut bytes);
        let header = Header::new(self.service, dest_qp, expected, Operation::Extension);
        self.net.forge_packet(from, header, &bytes);
    }

    fn interfere(&mut self, side: Side) {
        let (input, end, host) = (&mut self.input, &self.ends[side as usize], self.net.host(side));
        match input.below(8) {
            nth @ 0..3 => {
                _ = host.modify([Transition::Drain, Transition::Resume, Transition::Error][nth])
            }
            3 => host.device.revoke(end.open.key),
            4 => host.device.destroy_window(end.window),
            5 => host.device.hurry(None),
            6 => host.device.start_metering(),
            _ => self.net.now += Duration::from_micros(1 << input.below(26)),
        }
    }

    fn act(&mut self) {
        let choice = self.input.below(32);
        let side = [Side::A, Side::B][choice % 2];
        match choice / 2 {
            0..3 => (0..=self.input.below(12)).for_each(|_| _ = self.net.step()),
            3..6 => self.post(side),
            6 => self.receive(side),
            7 => {
                let mut lost: u32 = self.input.any();
                self.net.drop_when(move |_| {
                    lost >>= 1;
                    lost & 1 == 1
                });
            }
            8 => {
                let [loss, duplication, reordering, corruption, marking, trimming] =
                    [(); 6].map(|()| self.input.pick(&[0.0, 0.0, 0.05, 0.5]));
                self.net.faults =
                    Faults { loss, duplication, reordering, corruption, marking, trimming };
                self.net.random.seed(self.input.any::<u8>().into());
            }
            9 | 10 => {
                let Some((from, mut header)) = self.recent() else { return };
                if self.input.any() {
                    header.bth.psn = self.psn();
                }
                let len = self.input.pick(&[0, self.mtu, 8, 1, self.mtu + 4]);
                self.forge(from, header, len as usize);
            }
            11 | 12 => {
                let keys = [(); 3].map(|()| self.ends[other(side) as usize].key(&mut self.input));
                let random = &mut fastrand::Rng::with_seed(self.input.any::<u16>().into());
                let (operation, len) = crate::hostile::nonsense(random, self.service, keys);
                let (dest_qp, psn) = (self.net.host(other(side)).qpn, self.psn());
                let len = self.input.pick(&[len, self.mtu as usize]);
                self.forge(side, Header::new(self.service, dest_qp, psn, operation), len);
            }
            13 | 14 => self.forge_message(side),
            _ => self.interfere(side),
        }
    }

    fn poll(&mut self) {
        for (end, host) in self.ends.iter_mut().zip([&mut self.net.a, &mut self.net.b]) {
            let ids = host.completions().into_iter().map(|done| done.id);
            end.completed.extend(ids.filter(|&id| id != u64::MAX));
            host.events();
        }
    }

    fn finish(mut self) {
        self.net.faults = Faults::default();
        self.net.drop_when(|_| false);
        let falls_silent = (0..200_000).any(|_| !self.net.step());
        assert!(falls_silent, "at {:?} still: {:#?}", self.net.now, self.net.log.last_chunk::<4>());
        for side in [Side::A, Side::B] {
            let host = self.net.host(side);
            let is_stuck =
                host.device.has_outstanding_requests() && host.status().state == State::ReadyToSend;
            assert!(!is_stuck, "{side:?} has requests, and nothing that would move them");
            host.modify(Transition::Error).unwrap();
            host.device.destroy_window(self.ends[side as usize].window);
        }
        self.poll();
        for (end, host) in self.ends.iter_mut().zip([&self.net.a, &self.net.b]) {
            end.completed.sort_unstable();
            assert!(
                end.completed.iter().copied().eq(0..end.posted),
                "completed: {:?}",
                end.completed
            );
            assert!(end.guards.iter().all(|(guard, bytes)| host.bytes(*guard) == bytes));
            assert!(
                end.srq.is_some() || !host.device.is_in_use(end.open.key),
                "a region stays pinned"
            );
        }
    }
}

fn other(side: Side) -> Side {
    if side == Side::A { Side::B } else { Side::A }
}

pub(crate) fn run(bytes: &[u8]) {
    let mut game = Game::new(Input::new(bytes));
    while !game.input.is_empty() {
        game.act();
        game.poll();
    }
    game.finish();
}
