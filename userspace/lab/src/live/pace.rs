//! How slowly a fabric must run, and whether the machine has kept up with it.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::time::Duration;

use super::Tally;
use crate::real::Failure;
use crate::scenario::Setup;
use crate::{Run, sim};

/// The data packets per second that one core carries with room to spare, their ACKs included.
const PACKETS_PER_CORE: f64 = 6000.0;
/// There is one switch, so more cores than this are no help.
const USEFUL_CORES: usize = 4;
/// Hosts take tens of microseconds to wake, which must be a small part of a round trip.
const LEAST_RTT: Duration = Duration::from_millis(1);
const MOST_RTT: Duration = Duration::from_secs(1);
const MOST_LATE: f64 = 0.05;
const MOST_BUSY: f64 = 0.8;

/// One at which all of the workload's busy links can be full at once.
pub(super) fn scale_for(setup: &Setup) -> u32 {
    let flows = setup.flows(setup.seed.into());
    let distinct =
        |end: usize| BTreeSet::from_iter(flows.iter().map(|flow| flow.ends(false)[end])).len();
    let link = setup.switch_link();
    let packets =
        distinct(0).min(distinct(1)) as f64 * link.bytes_per_second() / link.packet_bytes();
    (packets / capacity()).max(LEAST_RTT.div_duration_f64(link.rtt)).ceil().max(1.0) as u32
}

/// One at which all packets of a simulated run fit. A flood of resends has many more than the links' rates suggest.
pub(super) fn scale_for_resends(setup: &Setup) -> u32 {
    let Run { figures, trace, .. } = sim::run(setup, setup.seed.into());
    let seconds =
        trace.and_then(|trace| Some(trace.delivered.0.last()?.0 / 1e6)).unwrap_or(f64::MAX);
    ((figures.data_packets + figures.retransmits) as f64 / seconds / capacity()).ceil() as u32
}

fn capacity() -> f64 {
    PACKETS_PER_CORE
        * std::thread::available_parallelism().map_or(1, NonZero::get).min(USEFUL_CORES) as f64
}

pub(super) fn check_scale(setup: &Setup, scale: u32) -> Result<(), Failure> {
    let rtt = setup.longest_rtt().max(setup.tuning().rtt).saturating_mul(scale);
    if rtt <= MOST_RTT && setup.fabric.rate / u64::from(scale) >= 1000 {
        return Ok(());
    }
    let problem = format!(
        "at scale {scale} a round trip takes {rtt:.1?}, but the limit is {MOST_RTT:?}; use fewer hosts, a shorter fabric.delay or a lower --scale"
    );
    Err(Failure::mistake(problem).within(&setup.name))
}

/// Why a run shows the machine, and not the fabric.
pub(super) fn complaint(tally: &Tally, busiest: Option<f64>) -> Option<String> {
    let Tally { late_share, overflows, .. } = *tally;
    if overflows > 0 {
        Some(format!("{overflows} packets were lost outside the model"))
    } else if late_share > MOST_LATE {
        Some(format!("the switch was late for {:.0}% of the time", 100.0 * late_share))
    } else {
        let share = busiest.filter(|&share| share > MOST_BUSY)?;
        Some(format!("a thread wanted a core for {:.0}% of the time", 100.0 * share))
    }
}
