//! One device with its memory, and short ways to say what tests do with it.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use anyrdma_protocol::memory::{
    self, Access, DomainId, Fault, Key, Memory, Regions, Registration, Segment,
};
use anyrdma_protocol::ub::*;
use anyrdma_protocol::wire::roce::Mtu;
use anyrdma_protocol::{congestion, multipath};

pub(crate) const DOMAIN: DomainId = DomainId(1);
pub(crate) const WINDOW: u32 = 512;

/// Puts all that happens on all hosts of a test in one order.
pub(crate) fn tick() -> u64 {
    thread_local!(static TICKS: Cell<u64> = const { Cell::new(0) });
    TICKS.replace(TICKS.get() + 1)
}

pub(crate) struct Touch {
    pub(crate) tick: u64,
    pub(crate) range: Range<usize>,
    /// For a write, its first byte.
    pub(crate) wrote: Option<u8>,
}

/// Memory that remembers every access.
#[derive(Default)]
pub(crate) struct Ram {
    pub(crate) bytes: Vec<u8>,
    pub(crate) log: RefCell<Vec<Touch>>,
    pub(crate) is_quiet: bool,
    /// Reads fail, as if it had been unmapped.
    pub(crate) is_gone: bool,
}

impl Ram {
    fn touch(&self, address: u64, len: usize, wrote: Option<u8>) -> Range<usize> {
        let range = address as usize..address as usize + len;
        if !self.is_quiet {
            self.log.borrow_mut().push(Touch { tick: tick(), range: range.clone(), wrote });
        }
        range
    }

    pub(crate) fn is_unwritten(&self) -> bool {
        self.log.borrow().iter().all(|touch| touch.wrote.is_none())
    }
}

impl Memory for Ram {
    fn read(&self, address: u64, out: &mut [u8]) -> Result<(), Fault> {
        if self.is_gone {
            return Err(Fault);
        }
        out.copy_from_slice(&self.bytes[self.touch(address, out.len(), None)]);
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let range = self.touch(address, bytes.len(), bytes.first().copied());
        self.bytes[range].copy_from_slice(bytes);
        Ok(())
    }

    fn atomic(&mut self, _: u64, _: memory::Atomic) -> Result<u64, Fault> {
        unreachable!("only RoCE asks for this")
    }
}

pub(crate) fn settings() -> Settings {
    let congestion = congestion::Registry::default().build("none:window=256").unwrap();
    Settings::new(
        Mtu::new(1024).unwrap(),
        congestion,
        multipath::Registry::default().build("single").unwrap(),
    )
}

/// A registered and exported range. Requests name it by its place in the host's RAM.
#[derive(Clone, Copy)]
pub(crate) struct Area {
    pub(crate) local: Segment,
    pub(crate) place: Place,
    pub(crate) export: Export,
}

impl Area {
    pub(crate) fn range(&self) -> Range<usize> {
        self.local.address as usize..(self.local.address + u64::from(self.local.len)) as usize
    }

    pub(crate) fn at(&self, offset: u64) -> Place {
        Place {
            address: self.place.address + offset,
            room: self.place.room.saturating_sub(offset),
            ..self.place
        }
    }
}

pub(crate) struct Host {
    pub(crate) device: Device,
    pub(crate) regions: Regions,
    pub(crate) ram: Ram,
    pub(crate) jfc: JfcId,
    /// With their ticks. The network polls after every event, unless `polls` is off.
    pub(crate) completions: Vec<(u64, Completion)>,
    pub(crate) polls: bool,
}

impl Host {
    pub(crate) fn new(seed: u64, settings: Settings) -> Self {
        let mut device = Device::new(1, u128::from(seed).to_le_bytes(), settings).unwrap();
        let jfc = device.create_jfc(4096).unwrap();
        Self {
            device,
            regions: Regions::default(),
            ram: Ram::default(),
            jfc,
            completions: Vec::new(),
            polls: true,
        }
    }

    pub(crate) fn area(&mut self, bytes: &[u8]) -> Area {
        self.area_with(bytes, Access::all())
    }

    pub(crate) fn area_with(&mut self, bytes: &[u8], access: Access) -> Area {
        let address = self.ram.bytes.len().next_multiple_of(8) + 8;
        self.ram.bytes.resize(address, 0);
        self.ram.bytes.extend_from_slice(bytes);
        let (address, len) = (address as u64, bytes.len() as u64);
        let registration =
            Registration { domain: DOMAIN, address, host_address: address, len, access };
        let key: Key = self.regions.insert(registration, || address as u32).unwrap();
        let export @ Export { token_id, token } = self.device.export(DOMAIN, key).unwrap();
        Area {
            local: Segment { address, len: len as u32, key },
            place: Place { address, room: len, token_id, token },
            export,
        }
    }

    pub(crate) fn bytes(&self, area: Area) -> &[u8] {
        &self.ram.bytes[area.range()]
    }

    pub(crate) fn jfr(&mut self) -> JfrId {
        self.device.create_jfr(DOMAIN, self.jfc, 2048).unwrap()
    }

    pub(crate) fn jetty(
        &mut self,
        mode: Mode,
        change: impl FnOnce(&mut JettySpec),
    ) -> (Recipient, JfrId) {
        let (mut spec, jfr) = (JettySpec::new(DOMAIN, self.jfc, 2048), self.jfr());
        (spec.mode, spec.jfr) = (mode, Some(jfr));
        change(&mut spec);
        (self.device.create_jetty(spec).unwrap(), spec.jfr.unwrap_or(jfr))
    }

    /// Posts a new buffer, whose ID is its address.
    pub(crate) fn receive(&mut self, jfr: JfrId, len: usize) -> Area {
        let area = self.area(&vec![0; len]);
        self.device
            .post_receive(&mut self.regions, jfr, area.local.address, &[area.local])
            .unwrap();
        area
    }

    pub(crate) fn received(&self, completion: &Completion) -> &[u8] {
        &self.ram.bytes[completion.id as usize..][..completion.len as usize]
    }

    pub(crate) fn poll(&mut self) {
        let mut out = [Completion::default()];
        while self.device.poll_jfc(self.jfc, &mut out).unwrap() > 0 {
            self.completions.push((tick(), out[0]));
        }
    }

    pub(crate) fn done(&self) -> Vec<Completion> {
        self.completions.iter().map(|entry| entry.1).collect()
    }

    pub(crate) fn ids(&self) -> Vec<u64> {
        self.done().iter().map(|completion| completion.id).collect()
    }

    pub(crate) fn statuses(&self) -> Vec<(u64, Status)> {
        self.done().iter().map(|completion| (completion.id, completion.status)).collect()
    }

    pub(crate) fn immediates(&self) -> Vec<u64> {
        self.done().iter().filter_map(|completion| completion.immediate).collect()
    }
}

/// A request without its jetty and its peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job {
    pub(crate) id: u64,
    pub(crate) verb: Verb,
    pub(crate) local: Segment,
    pub(crate) order: Order,
    pub(crate) flags: Flags,
}

pub(crate) fn job(id: u64, verb: Verb, local: Area) -> Job {
    Job { id, verb, local: local.local, order: Order::None, flags: Flags::SIGNALLED }
}

pub(crate) fn write(id: u64, from: Area, to: Area) -> Job {
    job(id, Verb::Write(to.place, Then::Nothing), from)
}

pub(crate) fn read(id: u64, to: Area, from: Area) -> Job {
    job(id, Verb::Read(from.place), to)
}

/// Its immediate is its ID.
pub(crate) fn send(id: u64, from: Area, to: Recipient) -> Job {
    job(id, Verb::Send(to, Some(id)), from)
}

impl Job {
    pub(crate) fn relaxed(self) -> Self {
        Self { order: Order::Relaxed, ..self }
    }

    pub(crate) fn strong(self) -> Self {
        Self { order: Order::Strong, ..self }
    }

    pub(crate) fn with(self, flags: Flags) -> Self {
        Self { flags: self.flags | flags, ..self }
    }
}

pub(crate) fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
