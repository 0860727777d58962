//! One host's endpoint, and its ends of the flows, in either protocol.

use std::ops::Range;
use std::time::Duration;

use anyrdma::{
    Access, CompletionKind, CompletionQueue, Endpoint, QpOptions, QueuePair, Region, RemoteRegion,
    Request, ub,
};

use super::{Failure, Job};
use crate::pattern;
use crate::scenario::Protocol;
use crate::workload::{DEPTH, Flow};

/// What one end of a flow tells the other: the addresses of its queue and of its memory.
pub(super) type Card = [String; 2];

/// A completion, and the place of the end that it is for.
pub(super) enum Done {
    Request(usize, Result<(), Failure>),
    /// One of the peer's messages has landed.
    Arrival(usize),
}

enum Completions {
    Roce(CompletionQueue),
    Ub(ub::Context, ub::Jfc),
}

/// Each has its peer once it is connected.
enum Queues {
    Roce(QueuePair, Region, Option<RemoteRegion>),
    Ub(ub::Jetty, ub::Segment, Option<(ub::RemoteJetty, ub::RemoteSegment)>),
}

pub(super) struct End {
    /// Its flow's place among all.
    pub(super) index: usize,
    pub(super) flow: Flow,
    queues: Queues,
}

pub(super) struct Station {
    /// In the order of their flows.
    pub(super) ends: Vec<End>,
    completions: Completions,
    pub(super) endpoint: Endpoint,
}

/// No two flows have the same, and nor have two seeds in a row.
pub(super) fn content(job: &Job<'_>, flow: usize) -> u64 {
    job.seed << 16 | flow as u64
}

impl Station {
    pub(super) fn open(job: &Job<'_>) -> Result<Self, Failure> {
        let (endpoint, setup) = (Endpoint::open(job.config)?, job.setup);
        let ours = || {
            job.flows.iter().enumerate().filter(|(_, flow)| flow.ends(false).contains(&job.host))
        };
        let (domain, capacity) = (endpoint.domain(), DEPTH * (ours().count() as u32 + 1));
        let completions = match setup.endpoint.protocol {
            Protocol::Roce => Completions::Roce(endpoint.completion_queue(capacity)?),
            Protocol::Ub => {
                let mut context = domain.ub()?;
                context.bind(job.address)?;
                let jfc = context.jfc(capacity)?;
                Completions::Ub(context, jfc)
            }
        };
        let algorithms = setup.choices("cc").map(|cc| job.config.algorithms.slowed(cc, job.scale));
        let algorithms = algorithms.collect::<Result<Vec<_>, _>>().map_err(Failure::mistake)?;
        let end = |(index, &flow): (usize, &Flow)| {
            let (len, depth) = (flow.total_bytes() as usize, flow.messages.min(DEPTH));
            let region = domain.region(len, Access::all())?;
            if flow.source == job.host {
                pattern::fill(&region, len, content(job, index));
            } else {
                // The page faults come now, and not during the run.
                (0..len).step_by(4096).for_each(|offset| region.write(offset, &[0]));
            }
            let queues = match &completions {
                Completions::Roce(completions) => {
                    let mut options = QpOptions::default();
                    (options.send_depth, options.receive_depth) = (depth, depth);
                    options.cc = Some(algorithms[index % algorithms.len()].clone());
                    options.timeout = Some(job.config.ub_timeout);
                    let mut qp = domain.queue_pair(completions, options)?;
                    qp.bind(job.address)?;
                    Queues::Roce(qp, region, None)
                }
                Completions::Ub(context, jfc) => {
                    let mut options = ub::JettyOptions::default();
                    (options.send_depth, options.receive_depth) = (depth, depth);
                    Queues::Ub(context.jetty(jfc, options)?, context.export(region)?, None)
                }
            };
            Ok(End { index, flow, queues })
        };
        let ends = ours().map(end).collect::<Result<_, Failure>>()?;
        Ok(Self { ends, completions, endpoint })
    }

    pub(super) fn connect(&mut self, place: usize, [queue, memory]: &Card) -> anyrdma::Result<()> {
        match (&mut self.ends[place].queues, &self.completions) {
            (Queues::Roce(qp, _, peer), _) => {
                *peer = Some(memory.parse()?);
                qp.connect(&queue.parse()?)?;
            }
            (Queues::Ub(_, _, peer), Completions::Ub(context, _)) => {
                *peer = Some((
                    context.import_jetty(&queue.parse()?)?,
                    context.import_segment(&memory.parse()?)?,
                ));
            }
            (Queues::Ub(..), Completions::Roce(_)) => unreachable!("a station has one protocol"),
        }
        Ok(())
    }

    /// Posts a WRITE or a READ of that part of a connected end's memory. The peer hears of a WRITE
    /// if its flow feeds another.
    pub(super) fn post(
        &self,
        place: usize,
        part: Range<usize>,
        is_read: bool,
    ) -> anyrdma::Result<()> {
        let (end, id, offset) = (&self.ends[place], place as u64, part.start as u64);
        let (tells, data) =
            (end.flow.feeds.is_some() && !part.is_empty(), end.memory().slice(part));
        match &end.queues {
            Queues::Roce(qp, _, Some(memory)) => qp.post(match memory.at(offset) {
                from if is_read => Request::read(data, from).id(id),
                to if tells => Request::write(data, to).immediate(0).id(id),
                to => Request::write(data, to).id(id),
            }),
            Queues::Ub(jetty, _, Some((peer, memory))) => jetty.post(match memory.at(offset) {
                from if is_read => ub::Request::read(data, from).id(id),
                to if tells => ub::Request::write_with_immediate(data, to, peer, 0).id(id),
                to => ub::Request::write(data, to).id(id),
            }),
            _ => unreachable!("every end is connected before any posts"),
        }
    }

    /// Makes room for one [`Done::Arrival`].
    pub(super) fn expect(&self, place: usize) -> anyrdma::Result<()> {
        match &self.ends[place].queues {
            Queues::Roce(qp, region, _) => qp.receive(place as u64, region.slice(..0)),
            Queues::Ub(jetty, segment, _) => jetty.receive(place as u64, segment.slice(..0)),
        }
    }

    pub(super) fn poll(&self) -> anyrdma::Result<Option<Done>> {
        let done = |id: u64, is_arrival, outcome: anyrdma::Result<()>| match outcome {
            Ok(()) if is_arrival => Done::Arrival(id as usize),
            outcome => Done::Request(id as usize, outcome.map_err(Failure::from)),
        };
        Ok(match &self.completions {
            Completions::Roce(queue) => {
                queue.poll(&mut [Default::default()])?.first().map(|completion| {
                    done(
                        completion.id,
                        completion.kind == CompletionKind::ReceiveWrite,
                        queue.check(completion),
                    )
                })
            }
            Completions::Ub(_, jfc) => {
                jfc.poll(&mut [Default::default()])?.first().map(|completion| {
                    done(
                        completion.id,
                        completion.kind == ub::CompletionKind::ReceiveWrite,
                        jfc.check(completion),
                    )
                })
            }
        })
    }

    /// Until there is something to poll. Many ranks may share a core, so it never spins.
    pub(super) fn sleep(&self, timeout: Duration) {
        match &self.completions {
            Completions::Roce(queue) => queue.sleep(timeout),
            Completions::Ub(_, jfc) => jfc.sleep(timeout),
        }
    }
}

impl End {
    pub(super) fn card(&self) -> Card {
        match &self.queues {
            Queues::Roce(qp, region, _) => [qp.address().to_string(), region.remote().to_string()],
            Queues::Ub(jetty, segment, _) => {
                [jetty.address().to_string(), segment.address().to_string()]
            }
        }
    }

    pub(super) fn memory(&self) -> &Region {
        match &self.queues {
            Queues::Roce(_, region, _) => region,
            Queues::Ub(_, segment, _) => segment,
        }
    }

    /// In packets.
    pub(super) fn window(&self) -> Option<u32> {
        match &self.queues {
            Queues::Roce(qp, ..) => qp.status().ok()?.window,
            Queues::Ub(.., peer) => Some(peer.as_ref()?.1.path().ok()?.window),
        }
    }
}
