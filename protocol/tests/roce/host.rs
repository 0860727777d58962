//! One device, with memory and the shorthand that tests need.

use std::net::IpAddr;
use std::time::Duration;

use anyrdma_protocol::delivery::Tuning;
use anyrdma_protocol::memory::{
    Access, Atomic, DomainId, Fault, Key, Memory, Registration, Segment,
};
use anyrdma_protocol::roce::*;
use anyrdma_protocol::wire::roce::{Mtu, Psn, Qpn, Service};
use anyrdma_protocol::{congestion, multipath};

pub(crate) const DOMAIN: DomainId = DomainId(1);
pub(crate) const Q_KEY: u32 = 0x1234;
pub(crate) const MAX_WINDOW: u32 = 512;

/// Host addresses are offsets in a vector. It counts what is done to it, to catch a second execution.
#[derive(Default)]
pub(crate) struct Ram {
    bytes: Vec<u8>,
    pub(crate) written: u64,
    pub(crate) atomics: u64,
}

impl Memory for Ram {
    fn read(&self, address: u64, out: &mut [u8]) -> Result<(), Fault> {
        out.copy_from_slice(&self.bytes[address as usize..][..out.len()]);
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.bytes[address as usize..][..bytes.len()].copy_from_slice(bytes);
        self.written += bytes.len() as u64;
        Ok(())
    }

    fn atomic(&mut self, address: u64, atomic: Atomic) -> Result<u64, Fault> {
        let word = self.bytes[address as usize..].first_chunk_mut().unwrap();
        let original = u64::from_ne_bytes(*word);
        *word = atomic.apply(original).to_ne_bytes();
        self.atomics += 1;
        Ok(original)
    }
}

/// A registered range. Requests know it by other addresses than the host does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    start: usize,
    pub(crate) len: u32,
    pub(crate) key: Key,
}

impl Buffer {
    pub(crate) const BASE: u64 = 0x7F00_0000_0000;

    pub(crate) fn part(self, offset: u32, len: u32) -> Segment {
        Segment { address: Self::BASE + u64::from(offset), len, key: self.key }
    }

    pub(crate) fn whole(self) -> Segment {
        self.part(0, self.len)
    }

    pub(crate) fn at(self, offset: u32) -> Remote {
        Remote { address: Self::BASE + u64::from(offset), key: self.key }
    }
}

/// Everything about a queue pair that a test may want to vary.
#[derive(Clone)]
pub(crate) struct Options {
    pub(crate) service: Service,
    pub(crate) cc: String,
    pub(crate) paths: &'static str,
    pub(crate) extension: bool,
    pub(crate) algorithms: congestion::Registry,
    pub(crate) depth: u32,
    pub(crate) srq: Option<SrqId>,
    pub(crate) cq: Option<CqId>,
    pub(crate) access: Access,
    pub(crate) receive: ReceiveSettings,
    pub(crate) send: SendSettings,
}

impl Options {
    /// Both directions start just short of the PSN wrap.
    pub(crate) fn new(service: Service) -> Self {
        let psn = Psn::new(0xFF_FFFE);
        Self {
            service,
            cc: "none:window=256".to_owned(),
            paths: "single",
            extension: false,
            algorithms: congestion::Registry::default(),
            depth: 256,
            srq: None,
            cq: None,
            access: Access::REMOTE,
            receive: ReceiveSettings::new(None, Mtu::MIN, psn),
            send: SendSettings::new(psn),
        }
    }

    pub(crate) fn rc() -> Self {
        Self::new(Service::Rc)
    }

    pub(crate) fn extended(cc: &str, paths: &'static str) -> Self {
        Self { cc: cc.to_owned(), paths, extension: true, ..Self::rc() }
    }

    pub(crate) fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}

pub(crate) struct Host {
    pub(crate) device: Device,
    pub(crate) ram: Ram,
    pub(crate) ip: IpAddr,
    pub(crate) cq: CqId,
    /// The latest queue pair, which the shorthand below acts on.
    pub(crate) qpn: Qpn,
    random: fastrand::Rng,
}

impl Host {
    pub(crate) fn new(slot: u8, ip: IpAddr) -> Self {
        let mut device = Device::new(slot, MAX_WINDOW);
        let cq = device.create_cq(4096).unwrap();
        Self {
            device,
            ram: Ram::default(),
            ip,
            cq,
            qpn: Qpn::default(),
            random: fastrand::Rng::with_seed(slot.into()),
        }
    }

    /// A buffer of random bytes with every right.
    pub(crate) fn buffer(&mut self, len: u32) -> Buffer {
        self.register(len, Access::all(), DOMAIN)
    }

    pub(crate) fn register(&mut self, len: u32, access: Access, domain: DomainId) -> Buffer {
        let start = self.ram.bytes.len().next_multiple_of(8);
        self.ram.bytes.resize(start + len as usize, 0);
        self.random.fill(&mut self.ram.bytes[start..]);
        let registration = Registration {
            domain,
            address: Buffer::BASE,
            host_address: start as u64,
            len: len.into(),
            access,
        };
        let key = self.device.register(registration, || self.random.u32(..)).unwrap();
        Buffer { start, len, key }
    }

    pub(crate) fn bytes(&self, buffer: Buffer) -> &[u8] {
        &self.ram.bytes[buffer.start..][..buffer.len as usize]
    }

    pub(crate) fn create_qp(&mut self, options: &Options) -> Qpn {
        let (capacity, cq) =
            (Capacity { depth: options.depth, segments: 4 }, options.cq.unwrap_or(self.cq));
        let spec = QpSpec {
            service: options.service,
            domain: DOMAIN,
            send_cq: cq,
            receive_cq: cq,
            sends: capacity,
            max_inline: 300,
            receives: options.srq.map_or(Receives::Own(capacity), Receives::Shared),
            congestion: options.algorithms.build(&options.cc).unwrap(),
            paths: multipath::Registry::default().build(options.paths).unwrap(),
        };
        self.qpn = self.device.create_qp(spec).unwrap();
        self.qpn
    }

    pub(crate) fn modify(&mut self, transition: Transition) -> Result<(), Error> {
        self.device.modify_qp(self.qpn, transition)
    }

    pub(crate) fn start(&mut self, options: &Options, ip: IpAddr, qpn: Qpn) -> Result<(), Error> {
        let (mut receive, mut tuning) = (options.receive, Tuning::default());
        (tuning.extension, tuning.algorithms) = (options.extension, options.algorithms.clone());
        (tuning.rtt, tuning.host_delay) = (2 * crate::network::LATENCY, Duration::from_micros(8));
        self.device.tune(if options.extension { tuning } else { Tuning::default() });
        receive.peer = Some(Peer { route: RouteId(0), ip, qpn });
        self.modify(Transition::Init { access: options.access, q_key: Q_KEY })?;
        self.modify(Transition::ReadyToReceive(receive))?;
        self.modify(Transition::ReadyToSend(options.send))
    }

    pub(crate) fn try_post(
        &mut self,
        id: u64,
        verb: Verb,
        segment: Segment,
        flags: Flags,
    ) -> Result<(), Error> {
        self.device
            .post_send(self.qpn, &SendRequest { id, verb, data: Data::Segments(&[segment]), flags })
            .map(drop)
    }

    pub(crate) fn post(&mut self, id: u64, verb: Verb, segment: Segment) {
        self.try_post(id, verb, segment, Flags::SIGNALLED).unwrap();
    }

    pub(crate) fn receive(&mut self, id: u64, segment: Segment) {
        self.device.post_receive(self.qpn, id, &[segment]).unwrap();
    }

    pub(crate) fn completions(&mut self) -> Vec<Completion> {
        let mut out = vec![Completion::default(); self.device.peek_cq(self.cq).count()];
        self.device.poll_cq(self.cq, &mut out).unwrap();
        out
    }

    /// The ID and status of each new completion.
    pub(crate) fn outcomes(&mut self) -> Vec<(u64, Status)> {
        self.completions().iter().map(|done| (done.id, done.status)).collect()
    }

    pub(crate) fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.device.poll_event()).collect()
    }

    pub(crate) fn status(&self) -> QpStatus {
        self.device.query_qp(self.qpn).unwrap()
    }
}

pub(crate) const SEND: Verb = Verb::Send { immediate: None };

pub(crate) fn write(to: Remote) -> Verb {
    Verb::Write { to, immediate: None }
}

pub(crate) fn add(to: Remote, addend: u64) -> Verb {
    Verb::Atomic(to, Atomic::FetchAdd(addend))
}
