//! Both ends of a run of reflected writes, whose server accepts each.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use anyrdma::reflect::{
    self, Initiator, InitiatorOptions, OperationId, Outcomes, Target, TargetOptions,
};
use anyrdma::{Access, Endpoint, LinkKind, Mtu};
use anyrdma_lab::pattern;
use serde::{Deserialize, Serialize};

use super::control::{Control, Message};
use super::histograms::{self, Histograms};
use super::report::{Summary, Transport, counted, retransmits};
use super::{Axes, Operation, Plan, Report};

const MAX_SIZE: u32 = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Stage {
    /// The transport has acknowledged it
    Delivered,
    /// The server's memory matches the source
    Visible,
    /// The server has examined and accepted it
    Committed,
}

pub(super) fn problem(plan: &Plan) -> Option<&'static str> {
    if plan.operation != Operation::Write {
        Some("only write has --stage")
    } else if plan.ub.is_some_and(|axes| axes != Axes::default()) {
        Some("--stage chooses its own order; leave out --mode, --order, --fence and --in-order")
    } else {
        (plan.size > MAX_SIZE)
            .then_some("with --stage a message holds at most 64 MiB; lower --size")
    }
}

fn transport(plan: &Plan, (link, mtu): (LinkKind, Mtu)) -> Transport {
    Transport::new(if plan.ub.is_some() { "ub" } else { "roce" }, link, mtu)
}

/// A buffer for the content of one message at a time.
struct Content(Vec<u8>, usize);

impl Content {
    fn new(plan: &Plan) -> Self {
        let size = plan.size as usize;
        let mut content = Self(vec![0; size.next_multiple_of(8)], size);
        pattern::generate(&mut content.0, 0, 0);
        content
    }

    fn of(&mut self, plan: &Plan, nth: u64) -> &[u8] {
        if plan.verify {
            pattern::generate(&mut self.0, nth, 0);
        }
        &self.0[..self.1]
    }
}

pub(super) fn measure(
    endpoint: &Endpoint,
    control: &Control,
    (plan, stage): (&Plan, Stage),
    duration: Duration,
) -> Result<Report> {
    use reflect::Stage::{Committed, Delivered, Visible};
    let (stage, patience) =
        ([Delivered, Visible, Committed][stage as usize], plan.patience_in_flight());
    control.send(&Message::Hello { plan: *plan, address: String::new() })?;
    ensure!(matches!(control.receive(patience)?, Message::Ready { .. }), control.confused());
    let mut options = InitiatorOptions::default();
    options.transport = plan.ub.map_or(reflect::Transport::Rc, |_| reflect::Transport::Ub);
    options.patience = patience;
    let mut initiator = Initiator::connect(&endpoint.domain(), &control.stream, options)?;

    let (mut round_trips, mut stage_us) = (histograms::of_times()?, Histograms::new()?);
    let (mut unfinished, mut undecided) = (VecDeque::new(), VecDeque::<OperationId>::new());
    let (mut content, mut messages, before) = (Content::new(plan), 0, endpoint.counters());
    let start = Instant::now();
    let mut now = start;
    while messages == 0 || now - start < duration || !unfinished.is_empty() {
        if (messages == 0 || now - start < duration) && unfinished.len() < plan.depth() as usize {
            // A round trip must not include the wait for an earlier write's room.
            while let Some(id) = undecided.pop_front_if(|_| plan.latency) {
                conclude(&mut initiator, id, patience, &mut stage_us)?;
            }
            let write = reflect::Operation::write(content.of(plan, messages), 0);
            unfinished.push_back((Instant::now(), initiator.post(write)?));
            messages += 1;
        } else if let Some((posted_at, id)) = unfinished.pop_front() {
            initiator.wait(id, stage, patience).into_result()?;
            now = Instant::now();
            round_trips.saturating_record((now - posted_at).as_nanos() as u64);
            undecided.push_back(id);
        }
        while let Some(id) = undecided.pop_front_if(|id| initiator.timeline(*id).is_some()) {
            conclude(&mut initiator, id, patience, &mut stage_us)?;
        }
    }
    undecided
        .into_iter()
        .try_for_each(|id| conclude(&mut initiator, id, patience, &mut stage_us))?;

    let transport = transport(plan, initiator.path()?);
    drop(initiator);
    control.send(&Message::Finish { messages })?;
    let Message::Done { retransmits: theirs, .. } = control.receive(patience)? else {
        return Err(control.confused());
    };
    let counters = counted(&before, &endpoint.counters());
    let (seconds, bytes) = ((now - start).as_secs_f64(), messages * u64::from(plan.size));
    Ok(Report {
        plan: *plan,
        transport,
        messages,
        seconds,
        gbit_per_s: bytes as f64 * 8.0 / 1e9 / seconds,
        msg_per_s: messages as f64 / seconds,
        rtt_us_p50: histograms::micros(&round_trips, 0.5),
        rtt_us_p99: histograms::micros(&round_trips, 0.99),
        retransmits: retransmits(&counters).saturating_add(theirs),
        verified_bytes: if plan.verify { bytes } else { 0 },
        stage_us: Some(stage_us),
        counters,
    })
}

/// Whatever stage is timed, every write must be committed in the end.
fn conclude(
    initiator: &mut Initiator,
    id: OperationId,
    patience: Duration,
    times: &mut Histograms,
) -> Result<()> {
    initiator.wait(id, reflect::Stage::Committed, patience).into_result()?;
    initiator.timeline(id).into_iter().for_each(|timeline| times.record(timeline));
    Ok(())
}

pub(super) fn serve(endpoint: &Endpoint, control: &Control, plan: &Plan) -> Result<Summary> {
    let (domain, before, mut options) =
        (endpoint.domain(), endpoint.counters(), TargetOptions::default());
    options.memory = Some(Arc::new(domain.region(plan.size as usize, Access::empty())?));
    options.staging = (plan.depth() as usize + 1) * (plan.size as usize + 128);
    control.send(&Message::Ready { address: String::new(), region: String::new() })?;
    let mut target = Target::accept(&domain, &control.stream, &Outcomes::new(), options)?;
    let (transport, mut content, mut accepted) =
        (transport(plan, target.path()?), Content::new(plan), 0);
    while let Some(delivery) = target.receive(plan.patience_in_flight())? {
        if plan.verify && delivery.bytes() != content.of(plan, accepted) {
            delivery.reject(&format!("verification failed: message {accepted} is wrong"));
        } else {
            delivery.accept();
            accepted += 1;
        }
    }
    let Message::Finish { messages } = control.receive(plan.patience())? else {
        return Err(control.confused());
    };
    ensure!(
        accepted == messages,
        "verification failed: {messages} messages completed, but {accepted} took effect"
    );
    let counters = counted(&before, &endpoint.counters());
    let retransmits = retransmits(&counters);
    control.send(&Message::Done { retransmits, received: 0 })?;
    let verified_bytes = if plan.verify { messages * u64::from(plan.size) } else { 0 };
    Ok(Summary { plan: *plan, transport, messages, retransmits, verified_bytes, counters })
}
