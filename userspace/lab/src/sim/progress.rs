//! The hosts' memory. It holds no bytes, and counts those that are written to it.

use anyrdma_protocol::memory::{Access, Atomic, DomainId, Fault, Memory, Registration};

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

pub(super) fn address_of(flow: usize) -> u64 {
    (flow as u64) << 32
}

#[derive(Default)]
pub(super) struct Progress {
    /// By flow.
    pub(super) delivered: Vec<u64>,
    pub(super) bytes: u64,
    pub(super) packets: u64,
    /// The flow that was last written to.
    pub(super) touched: Option<usize>,
}

impl Memory for Progress {
    fn read(&self, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let flow = (address >> 32) as usize;
        *self.delivered.get_mut(flow).ok_or(Fault)? += bytes.len() as u64;
        (self.touched, self.packets) = (Some(flow), self.packets + 1);
        self.bytes += bytes.len() as u64;
        Ok(())
    }

    fn atomic(&mut self, _: u64, _: Atomic) -> Result<u64, Fault> {
        Err(Fault)
    }
}
