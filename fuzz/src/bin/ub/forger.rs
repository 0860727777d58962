//! Two Unified Bus devices, and a forger between them whose ICRCs are right.
//!
//! Whatever it sends, the devices write only where they may, complete each request once, and in the
//! end hold no channel and no memory.

use std::convert::Infallible;
use std::time::Duration;

use anyrdma_fuzz::{EXTENDED, Input, POLICIES, STANDARD};
use anyrdma_protocol::memory::Access;
use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::ip::{Datagram, ECN_MARKED, Marking, Tag};
use anyrdma_protocol::wire::roce::Psn;
use anyrdma_protocol::wire::ub::{Header, Outgoing, Packet, Transaction, Verdict};
use anyrdma_protocol::{congestion, multipath};

use crate::host::{Area, Host, Job};
use crate::network::{A, B, LATENCY, Net, Pair, envelope, frame, ip, link};

const OPEN: usize = 70_000;

struct Game<'a> {
    input: Input<'a>,
    net: Net,
    pairs: [Pair; 4],
    /// Of B's jetties of the first and the last mode.
    group: Option<Recipient>,
    /// By host.
    open: [Area; 2],
    guards: [[Area; 2]; 2],
    accesses: Vec<(AccessId, usize)>,
    posted: u64,
    receives: u64,
}

impl<'a> Game<'a> {
    fn new(mut input: Input<'a>) -> Self {
        let mut net = Net::with(2, |settings| {
            settings.tuning.extension = input.any();
            let algorithm = match settings.tuning.extension {
                true => input.pick(&[EXTENDED, &["caqm"]].concat()),
                false => input.pick(STANDARD),
            };
            settings.congestion = congestion::Registry::default().build(algorithm).unwrap();
            settings.paths = multipath::Registry::default().build(input.pick(POLICIES)).unwrap();
            settings.channels = input.pick(&[1, 2]);
            settings.retransmission =
                input.pick(&[Retransmission::Selective, Retransmission::GoBackN]);
            settings.timeout = Duration::from_millis(1);
            settings.idle = Duration::from_millis(500);
        });
        (net.link.spread.chunk, net.joins_runs) = (input.pick(&[1, 16]), input.any());
        let suspends = input.any();
        let pairs = Mode::ALL.map(|mode| {
            net.pair_with(B, mode, |spec| {
                (spec.depth, spec.rnr_retries, spec.suspends) = (64, Some(2), suspends)
            })
        });
        let members = [pairs[0].theirs.id, net[B].jetty(Mode::Roi, |spec| spec.depth = 1).0.id];
        let policy = input.pick(&[GroupPolicy::Hint, GroupPolicy::RoundRobin, GroupPolicy::Depth]);
        let group =
            input.any::<bool>().then(|| net[B].device.create_group(&members, policy).unwrap());
        let guard = |net: &mut Net, rights| [A, B].map(|it| net[it].area_with(&[7; 64], rights));
        let before = guard(&mut net, Access::REMOTE_READ);
        let open = [A, B].map(|host| net[host].area(&[1; OPEN]));
        let guards = [before, guard(&mut net, Access::LOCAL_WRITE)];
        Self {
            input,
            net,
            pairs,
            group,
            open,
            guards,
            accesses: Vec::new(),
            posted: 0,
            receives: 0,
        }
    }

    fn place(&mut self) -> Place {
        match self.input.below(16) {
            nth @ 14.. => self.guards[nth - 14][B].place,
            13 => Place { room: u64::MAX, ..self.open[B].at(OPEN as u64 - 8) },
            12 => self.open[B].at(3),
            _ => self.open[B].place,
        }
    }

    fn verb(&mut self, to: Recipient) -> Verb {
        let to = self.group.filter(|_| self.input.any()).unwrap_or(to);
        match self.input.below(7) {
            0 => Verb::Send(to, self.input.pick(&[None, Some(1)])),
            1 => Verb::Write(self.place(), Then::Nothing),
            2 => Verb::Write(self.place(), Then::Immediate(to, 1)),
            3 => Verb::Write(self.place(), Then::Notify(self.place(), 1)),
            4 => Verb::Read(self.place()),
            5 => Verb::Atomic(self.place(), Atomic::Add(1)),
            _ => Verb::Atomic(self.place(), Atomic::CompareSwap { expected: 1, new: 2 }),
        }
    }

    fn len(&mut self) -> u32 {
        self.input.pick(&[8, 8, 8, 0, 1, 1024, 1025, 2048, 3000, 3000, 9000, OPEN as u32])
    }

    fn post(&mut self) {
        let pair = self.input.pick(&self.pairs);
        let (verb, mut local) = (self.verb(pair.theirs), self.open[A].local);
        local.len = self.len();
        let order = self.input.pick(&[Order::None, Order::Relaxed, Order::Strong]);
        let flags = Flags::from_bits_truncate(self.input.any()) | Flags::SIGNALLED;
        let job = Job { id: self.posted, verb, local, order, flags };
        self.posted += u64::from(self.net.try_post(pair, job).is_ok());
    }

    fn access(&mut self) {
        let pair = self.pairs[0];
        let (verb, len) = (self.verb(pair.theirs), self.len() as usize);
        self.net.takes_shortcuts = self.input.any();
        let access = self.net.begin_access(pair.peer, verb, &vec![1; len]);
        self.accesses.extend(access.map(|access| (access, len)));
    }

    fn receive(&mut self) {
        let (jfr, mut slice) = (self.input.pick(&self.pairs).jfr, self.open[B].local);
        slice.len = if self.input.any() { self.len() } else { slice.len };
        let Host { device, regions, .. } = &mut self.net[B];
        self.receives +=
            u64::from(device.post_receive(regions, jfr, self.receives, &[slice]).is_ok());
    }

    /// Sends one of the latest packets again, changed.
    fn forge(&mut self) {
        let input = &mut self.input;
        let Some(seen) =
            self.net.trace.iter().rev().nth(input.below(16)).or(self.net.trace.first())
        else {
            return;
        };
        let (mut from, mut header, mut payload) = (seen.from, seen.header, seen.payload.clone());
        let (is_reflected, ahead) =
            (input.below(8) == 7, input.pick(&[0, 1, 1, 2, 5, 1023, u32::MAX]));
        if let Header::Reliable { rtph, .. }
        | Header::Ack { rtph, .. }
        | Header::Extension { rtph } = &mut header
        {
            rtph.psn = Psn::new(rtph.psn.get().wrapping_add(ahead));
            rtph.msn = rtph.msn.wrapping_add(input.pick(&[0, ahead])) & 0xFF_FFFF;
            if is_reflected {
                (from, rtph.source, rtph.destination) = (1 - from, rtph.destination, rtph.source);
            }
        }
        match (input.below(8), &mut header) {
            (1, _) => payload.resize(input.pick(&[0, 2, 8, 16, 1024, 1028]), 1),
            (2, _) => payload = input.bytes(64).to_vec(),
            (3 | 4, _) => input.damage(payload.get_mut(..72).unwrap_or_default()),
            (5, _) => input.damage(&mut payload),
            (6, Header::Reliable { transaction: Some(Transaction::Answer(answer)), .. }) => {
                answer.verdict = Verdict::new(input.below(8) as u8, input.below(32) as u8)
            }
            (6, Header::Reliable { rtph, .. }) => {
                let now = self.net.now;
                return self.net[1 - from].device.handle_trimmed(now, ip(from), rtph);
            }
            (7, Header::Ack { rtph, .. }) => header = Header::Extension { rtph: *rtph },
            (7, Header::Reliable { rtph, .. }) => {
                header = Header::Notification { rtph: *rtph, severity: 1 }
            }
            _ => {}
        }
        let envelope = envelope(from, 1 - from);
        let mut bytes = frame(&envelope, &header, &payload);
        input.damage(&mut bytes[envelope.header_len()..][..header.wire_len()]);
        let Ok(packet) = Packet::parse(&Datagram::parse_ethernet(bytes[..].into()).unwrap()) else {
            return;
        };
        if input.below(4) == 3 {
            let payloads = std::iter::repeat_n(packet.payload.head(), input.below(100));
            let run = IncomingRun {
                header: &packet.header,
                source: ip(from),
                traffic_class: 0,
                payloads,
            };
            let (now, Host { device, regions, ram, .. }) = (self.net.now, &mut self.net[1 - from]);
            device.handle_run(now, regions, run, ram);
            return;
        }
        let tag =
            input.any::<bool>().then(|| Tag { ether_type: link().tag_type, cci: input.any() });
        let outgoing = Outgoing::new(&envelope, &packet.header, packet.payload.len()).with_tag(tag);
        let marking = Marking { source_port: 0, traffic_class: input.pick(&[0, ECN_MARKED]) };
        let mut sealed = vec![0; outgoing.frame_len()];
        let Ok(()) = outgoing.emit(&mut sealed.as_mut_slice().into(), marking, |part| {
            part.copy_from_slice(packet.payload.head());
            Ok::<_, Infallible>(())
        });
        self.net.inject(1 - from, &sealed);
    }

    /// Decides the fate of the next packets.
    fn hinder(&mut self) {
        let mut fates = self.input.bytes(12).to_vec().into_iter();
        let is_cut = self.input.below(4) == 3;
        self.net.fate = Box::new(move |_| {
            let fate = fates.next().unwrap_or(is_cut.into());
            let late = Duration::from_micros(1 << (fate / 16));
            [vec![Duration::ZERO], vec![], vec![late], vec![Duration::ZERO, late]]
                [usize::from(fate % 4)]
            .clone()
        });
    }

    fn interfere(&mut self) {
        let (pair, host) = (self.input.pick(&self.pairs), self.input.pick(&[A, B]));
        match self.input.below(8) {
            0 => self.net[B].device.unexport(self.open[B].export),
            1 => {
                let Host { device, regions, .. } = &mut self.net[B];
                device.destroy_jetty(regions, pair.theirs.id);
            }
            2 => self.net[host].device.start_metering(),
            3 => self.net[host].device.hurry(),
            4 => self.net[host].regions.revoke(self.open[host].local.key),
            5 => {
                if let Some((access, len)) = self.accesses.pop() {
                    self.net[A].device.end_access(access, &mut vec![0; len]);
                }
            }
            _ => _ = self.net[A].device.resume(pair.ours.id),
        }
    }

    fn act(&mut self) {
        match self.input.below(16) {
            0..3 => self.net.run_for(LATENCY * self.input.pick(&[0, 1, 2, 3, 5, 20, 300, 60_000])),
            3..6 => self.post(),
            6 => self.receive(),
            7 => self.access(),
            8 => self.hinder(),
            9 => self.interfere(),
            _ => self.forge(),
        }
    }

    fn finish(mut self) {
        let net = &mut self.net;
        net.heal();
        net.is_traced = false;
        // A forger can have a channel waited for, and then kept, for ten minutes each. Every failure
        // may also suspend its jetty anew.
        for _ in 0..self.posted + 3 {
            net.run_for(Duration::from_secs(700));
            self.pairs.iter().for_each(|pair| _ = net[A].device.resume(pair.ours.id));
        }
        for (access, len) in self.accesses {
            assert!(
                net[A].device.end_access(access, &mut vec![0; len]).is_some(),
                "an access hangs"
            );
        }
        let [mut requests, mut receives] = [A, B].map(|host| net[host].ids());
        requests.sort_unstable();
        assert!(requests.iter().copied().eq(0..self.posted), "of {}: {requests:?}", self.posted);
        receives.sort_unstable();
        assert!(receives.is_sorted_by(|a, b| a < b), "a receive completes twice: {receives:?}");
        let Host { device, regions, .. } = &mut net[B];
        self.pairs.iter().for_each(|pair| device.destroy_jfr(regions, pair.jfr));
        for (index, open) in self.open.iter().enumerate() {
            let (host, open_range) = (&net[index], open.range());
            let log = host.ram.log.borrow();
            let mut writes = log.iter().filter(|it| it.wrote.is_some()).map(|it| &it.range);
            assert!(writes.all(|it| open_range.start <= it.start && it.end <= open_range.end));
            assert!(!host.regions.is_pinned(open.local.key), "a region stays pinned");
            assert_eq!(host.device.channels(), (0, 0));
        }
    }
}

pub(crate) fn run(bytes: &[u8]) {
    let mut game = Game::new(Input::new(bytes));
    while !game.input.is_empty() {
        game.act();
    }
    game.finish();
}
