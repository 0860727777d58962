//! One end of a session, on either protocol, behind the same few calls.

use std::time::Duration;

use anyrdma::ub::{self, Jetty, JettyOptions, Jfc, Jfr, Mode, Order, RemoteJetty, RemoteSegment};
use anyrdma::{
    Access, CompletionKind, CompletionQueue, Data, Domain, Endpoint, QpOptions, QueuePair,
    RemoteRegion, Request, Result, Slice, Status,
};

use crate::host::NAP;
use crate::message::MEMORY;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Roce,
    Ub,
}

impl Protocol {
    pub(crate) const ALL: [Self; 2] = [Self::Roce, Self::Ub];
}

/// Each place is an offset in the peer's memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Verb {
    Send { immediate: Option<u32> },
    Write { to: usize, immediate: Option<u32> },
    Read { from: usize },
    FetchAdd { at: usize, addend: u64 },
    CompareSwap { at: usize, expected: u64, new: u64 },
}

/// A completion.
#[derive(Debug)]
pub(crate) struct Done {
    pub(crate) id: u64,
    /// Its status, unless that is success.
    pub(crate) failure: Option<String>,
    pub(crate) len: usize,
    pub(crate) immediate: Option<u32>,
    pub(crate) is_write: bool,
}

pub(crate) struct Queues {
    /// A session on Unified Bus only starts with it.
    pub(crate) qp: QueuePair,
    pub(crate) domain: Domain,
    completions: CompletionQueue,
    pub(crate) memory: ub::Segment,
    theirs: Option<RemoteRegion>,
    bus: Option<Bus>,
}

struct Bus {
    context: ub::Context,
    jfc: Jfc,
    jfr: Jfr,
    /// One of each reliable mode, and their partners.
    jetties: [Jetty; 3],
    partners: Vec<RemoteJetty>,
    theirs: Option<RemoteSegment>,
}

impl Queues {
    pub(crate) fn new(endpoint: &Endpoint, protocol: Protocol) -> Self {
        let (domain, completions) = (endpoint.domain(), endpoint.completion_queue(64).unwrap());
        let mut options = QpOptions::default();
        // A peer then has 3.6 s to answer, as a process on a busy machine may need.
        options.timeout = Some(Duration::from_millis(134));
        let (qp, context) =
            (domain.queue_pair(&completions, options).unwrap(), domain.ub().unwrap());
        let memory = context.segment(MEMORY, Access::all()).unwrap();
        // All of it is resident from the start, so that it cannot pass for growth.
        memory.write(0, &vec![0; MEMORY]);
        let bus = (protocol == Protocol::Ub).then(|| {
            let jfc = context.jfc(64).unwrap();
            let jfr = context.jfr(&jfc, 16).unwrap();
            let jetties = [Mode::Roi, Mode::Rot, Mode::Rol].map(|mode| {
                let mut options = JettyOptions::from(mode);
                options.jfr = Some(jfr.clone());
                context.jetty(&jfc, options).unwrap()
            });
            Bus { context, jfc, jfr, jetties, partners: Vec::new(), theirs: None }
        });
        Self { qp, domain, completions, memory, theirs: None, bus }
    }

    /// What the peer needs in order to [`meet`](Self::meet) this end.
    pub(crate) fn card(&self) -> String {
        let Some(bus) = &self.bus else { return self.memory.remote().to_string() };
        let jetties = bus.jetties.iter().map(|jetty| format!("\n{}", jetty.address()));
        self.memory.address().to_string() + &String::from_iter(jetties)
    }

    pub(crate) fn meet(&mut self, card: &str) {
        let Some(bus) = &mut self.bus else { return self.theirs = Some(card.parse().unwrap()) };
        let mut lines = card.lines();
        let segment = lines.next().unwrap().parse().unwrap();
        bus.theirs = Some(bus.context.import_segment(&segment).unwrap());
        bus.partners =
            lines.map(|line| bus.context.import_jetty(&line.parse().unwrap()).unwrap()).collect();
        for (jetty, partner) in bus.jetties.iter().zip(&bus.partners).skip(1) {
            jetty.bind(partner).unwrap();
        }
    }

    /// The peer's memory for loads and stores, which only Unified Bus has.
    pub(crate) fn segment(&self) -> Option<&RemoteSegment> {
        self.bus.as_ref()?.theirs.as_ref()
    }

    /// `random` chooses the jetty and the order.
    pub(crate) fn post(
        &self,
        id: u64,
        verb: Verb,
        data: Data<'_>,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let is_fenced = random.u8(..16) == 0;
        let Some(bus) = &self.bus else {
            let request = roce_request(verb, data, self.theirs.unwrap()).id(id);
            return self.qp.post(if is_fenced { request.fenced() } else { request });
        };
        let nth = random.usize(..bus.jetties.len());
        let order = random.choice([Order::None, Order::Relaxed, Order::Strong]).unwrap();
        let request = ub_request(verb, data, self.segment().unwrap(), &bus.partners[nth]);
        let request = request.id(id).order(order);
        bus.jetties[nth].post(if is_fenced { request.fenced() } else { request })
    }

    pub(crate) fn receive(&self, id: u64, buffer: Slice<'_>) -> Result<()> {
        match &self.bus {
            Some(bus) => bus.jfr.receive(id, buffer),
            None => self.qp.receive(id, buffer),
        }
    }

    pub(crate) fn poll(&self) -> Option<Done> {
        let Some(bus) = &self.bus else {
            let done = *self.completions.poll(&mut [Default::default()]).unwrap().first()?;
            return Some(Done {
                id: done.id,
                failure: (done.status != Status::Success)
                    .then(|| format!("{:?}, {:?}", done.status, self.qp.check())),
                len: done.len as usize,
                immediate: done.immediate,
                is_write: done.kind == CompletionKind::ReceiveWrite,
            });
        };
        let done = *bus.jfc.poll(&mut [Default::default()]).unwrap().first()?;
        Some(Done {
            id: done.id,
            failure: (done.status != ub::Status::Success).then(|| format!("{:?}", done.status)),
            len: done.len as usize,
            immediate: done.immediate.map(|value| value.try_into().unwrap()),
            is_write: done.kind == ub::CompletionKind::ReceiveWrite,
        })
    }

    /// Returns when something has completed, or after a nap.
    pub(crate) fn sleep(&self) {
        match &self.bus {
            Some(bus) => bus.jfc.sleep(NAP),
            None => self.completions.sleep(NAP),
        }
    }
}

fn roce_request(verb: Verb, data: Data<'_>, theirs: RemoteRegion) -> Request<'_> {
    let place = |offset: usize| theirs.at(offset as u64);
    let (request, immediate) = match verb {
        Verb::Send { immediate } => (Request::send(data), immediate),
        Verb::Write { to, immediate } => (Request::write(data, place(to)), immediate),
        Verb::Read { from } => (Request::read(data, place(from)), None),
        Verb::FetchAdd { at, addend } => (Request::fetch_add(data, place(at), addend), None),
        Verb::CompareSwap { at, expected, new } => {
            (Request::compare_swap(data, place(at), expected, new), None)
        }
    };
    immediate.map_or(request, |value| request.immediate(value))
}

fn ub_request<'a>(
    verb: Verb,
    data: Data<'a>,
    theirs: &'a RemoteSegment,
    partner: &'a RemoteJetty,
) -> ub::Request<'a> {
    use ub::{Atomic, Request};
    let place = |offset: usize| theirs.at(offset as u64);
    match verb {
        Verb::Send { immediate: None } => Request::send(data, partner),
        Verb::Send { immediate: Some(value) } => {
            Request::send_with_immediate(data, partner, value.into())
        }
        Verb::Write { to, immediate: None } => Request::write(data, place(to)),
        Verb::Write { to, immediate: Some(value) } => {
            Request::write_with_immediate(data, place(to), partner, value.into())
        }
        Verb::Read { from } => Request::read(data, place(from)),
        Verb::FetchAdd { at, addend } => Request::atomic(data, place(at), Atomic::Add(addend)),
        Verb::CompareSwap { at, expected, new } => {
            Request::atomic(data, place(at), Atomic::CompareSwap { expected, new })
        }
    }
}
