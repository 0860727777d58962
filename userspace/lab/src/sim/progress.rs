//! The hosts' memory. It holds no bytes, and counts those that are written to it.

use anyrdma_protocol::memory::{Access, Atomic, DomainId, Fault, Memory, Registration};

use crate::fabric::Time;
use crate::results::{Timeline, micros};

pub(super) const DOMAIN: DomainId = DomainId(1);
/// Every host registers all of it. Each flow has 4 GiB.
pub(super) const EVERYTHING: Registration = Registration {
    domain: DOMAIN,
    address: 0,
    host_address: 0,
    len: 1 << 56,
    access: Access::all(),
};
/// What every payload is cut from.
pub(super) static ZEROS: [u8; 4096] = [0; _];
const MAX_STEPS: usize = 4096;

pub(super) fn address_of(flow: usize) -> u64 {
    (flow as u64) << 32
}

pub(super) struct Progress {
    /// Since the start of the workload.
    pub(super) elapsed: Time,
    /// By flow.
    pub(super) delivered: Vec<u64>,
    pub(super) packets: u64,
    /// The flow that was last written to.
    pub(super) touched: Option<usize>,
    step: Time,
    steps: Vec<u64>,
}

impl Progress {
    pub(super) fn new(flows: usize, step: Time) -> Self {
        Self {
            elapsed: 0,
            delivered: vec![0; flows],
            packets: 0,
            touched: None,
            step: step.max(1),
            steps: Vec::new(),
        }
    }

    pub(super) fn timeline(self) -> Timeline {
        Timeline { step_us: micros(self.step), bytes: self.steps }
    }
}

impl Memory for Progress {
    fn read(&self, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let flow = (address >> 32) as usize;
        *self.delivered.get_mut(flow).ok_or(Fault)? += bytes.len() as u64;
        (self.touched, self.packets) = (Some(flow), self.packets + 1);
        while self.elapsed / self.step >= MAX_STEPS as u64 {
            (self.step, self.steps) =
                (2 * self.step, self.steps.chunks(2).map(|pair| pair.iter().sum()).collect());
        }
        let step = (self.elapsed / self.step) as usize;
        self.steps.resize(self.steps.len().max(step + 1), 0);
        self.steps[step] += bytes.len() as u64;
        Ok(())
    }

    fn atomic(&mut self, _: u64, _: Atomic) -> Result<u64, Fault> {
        Err(Fault)
    }
}
