//! What a scenario has planted in the fabric.

use super::{Fabric, Time, time};

/// What a packet takes on the wire besides its IP packet: Ethernet, with preamble, checksum and gap.
const FRAMING: u32 = 38;

impl<T> Fabric<T> {
    /// The links that fail are the last ones up from the first leaf, and the lossy and narrow ones the first.
    pub(super) fn plant_faults(&mut self, now: Time) {
        let spec = &self.spec;
        let [first, end] = [0, 1].map(|leaf| 2 * self.topology.leaf_cable(leaf, 0) as usize);
        let up = &mut self.ports[first..end];
        for port in up.iter_mut().rev().take(2 * spec.failed_links as usize) {
            port.outage =
                now + time(spec.fail_at)..spec.repair_at.map_or(Time::MAX, |at| now + time(at));
        }
        up.iter_mut()
            .take(2 * spec.lossy_links as usize)
            .for_each(|port| port.loss = spec.link_loss);
        for port in up.iter_mut().take(2 * spec.narrow_links as usize) {
            port.longest = Some(spec.link_mtu + FRAMING);
        }
        self.until_stall = spec.stalled_host.map(|host| (2 * host + 1, spec.stall_after));
    }

    /// Whether the link of a port loses a packet of so many `bytes`. A packet `is_exposed` to the
    /// faults of the whole fabric once, on its last link.
    pub(super) fn loses(&mut self, now: Time, port: u32, bytes: u32, is_exposed: bool) -> bool {
        let port = &self.ports[port as usize];
        let phase = match (self.spec.flap_every, now.checked_sub(port.outage.start)) {
            (Some(period), Some(since)) => port.outage.start + since % time(period),
            _ => now,
        };
        if is_exposed && self.random.f64() < self.spec.loss {
            self.counts.random_drops += 1;
        } else if port.outage.contains(&phase) {
            self.counts.outage_drops += 1;
        } else if port.longest.is_none_or(|longest| bytes <= longest) {
            let is_lost = port.loss > 0.0 && self.random.f64() < port.loss;
            self.counts.random_drops += u64::from(is_lost);
            return is_lost;
        }
        true
    }

    /// May corrupt a packet or hold it back. Returns for how long, or `None` if it is lost.
    pub(super) fn disturb(&mut self, key: u32) -> Option<Time> {
        // A fault that is off draws no number, and so changes no other choice of a seed.
        let mut strikes = |share: f64| share > 0.0 && self.random.f64() < share;
        let (is_corrupted, is_held) =
            (strikes(self.spec.corruption), strikes(self.spec.reordering));
        if is_corrupted {
            self.counts.corruptions += 1;
            self.corrupter?(&mut self.packets[key as usize].packet.cargo, self.random.u32(..));
        }
        self.counts.reorderings += u64::from(is_held);
        Some(if is_held { self.random.u64(..=time(self.spec.reorder_delay)) } else { 0 })
    }

    /// A port has sent `payload`. A stall goes by that and not by the clock, so that it meets a
    /// program at the same point whenever that starts.
    pub(super) fn count_toward_stall(&mut self, port: u32, payload: u32) {
        let Some((_, left)) = self.until_stall.as_mut().filter(|(down, _)| *down == port) else {
            return;
        };
        *left = left.saturating_sub(payload);
        if *left == 0 {
            self.until_stall = None;
            let end = self.ports[port as usize].busy_until + time(self.spec.stall_for);
            self.ports[port as usize - 1..][..2].iter_mut().for_each(|port| port.busy_until = end);
            self.watch(port - 1);
        }
    }
}
