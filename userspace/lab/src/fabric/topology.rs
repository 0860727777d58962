//! Which port leads where, and which one a packet takes.
//!
//! A leaf-spine fabric is a fat tree with one pod and no core. Ports are numbered by cable: port
//! `2 n` leads up cable `n`, and `2 n + 1` down. The first cables are the hosts'.

use super::{Shape, Spec};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Topology {
    pub(crate) hosts: u32,
    hosts_per_leaf: u32,
    leaves_per_pod: u32,
    pods: u32,
    /// The uplinks of a leaf, each to another spine of its pod.
    pub(crate) spines: u32,
    /// The uplinks of a spine.
    cores: u32,
}

impl Topology {
    /// A fat tree is the smallest that holds the hosts.
    pub(crate) fn new(spec: &Spec) -> Self {
        let Spec { hosts, oversubscription, .. } = *spec;
        let (hosts_per_leaf, leaves_per_pod, spines, cores) = match spec.topology {
            Shape::LeafSpine => {
                let spines = spec.spines.unwrap_or(spec.hosts_per_leaf.div_ceil(oversubscription));
                (spec.hosts_per_leaf, hosts.div_ceil(spec.hosts_per_leaf), spines, 0)
            }
            Shape::FatTree => {
                let half = (1..)
                    .find(|half: &u32| 2 * half.pow(3) * oversubscription >= hosts)
                    .unwrap_or(1);
                (half * oversubscription, half, half, half)
            }
        };
        Self {
            hosts,
            hosts_per_leaf,
            leaves_per_pod,
            pods: hosts.div_ceil(hosts_per_leaf * leaves_per_pod),
            spines,
            cores,
        }
    }

    pub(super) fn leaves(&self) -> u32 {
        self.pods * self.leaves_per_pod
    }

    fn first_spine_cable(&self) -> u32 {
        self.hosts + self.leaves() * self.spines
    }

    pub(crate) fn ports(&self) -> usize {
        2 * (self.first_spine_cable() + self.pods * self.spines * self.cores) as usize
    }

    pub(crate) fn leaf_cable(&self, leaf: u32, spine: u32) -> u32 {
        self.hosts + leaf * self.spines + spine
    }

    fn spine_cable(&self, pod: u32, spine: u32, core: u32) -> u32 {
        self.first_spine_cable() + (pod * self.spines + spine) * self.cores + core
    }

    /// A host's leaf and pod.
    fn place(&self, host: u32) -> (u32, u32) {
        let leaf = host / self.hosts_per_leaf;
        (leaf, leaf / self.leaves_per_pod)
    }

    /// The links between two hosts.
    pub(crate) fn hops(&self, from: u32, to: u32) -> u32 {
        let (from, to) = (self.place(from), self.place(to));
        2 + 2 * u32::from(from.0 != to.0) + 2 * u32::from(from.1 != to.1)
    }

    /// The ports that a packet leaves by, last first. Switches choose by the `hash` of its 5-tuple,
    /// and know nothing of faults.
    pub(super) fn route(&self, from: u32, to: u32, hash: u64) -> ([u32; 6], u8) {
        let ((from_leaf, from_pod), (to_leaf, to_pod)) = (self.place(from), self.place(to));
        let (spine, core) = (hash as u32 % self.spines, (hash >> 32) as u32 % self.cores.max(1));
        let ups =
            [from, self.leaf_cable(from_leaf, spine), self.spine_cable(from_pod, spine, core)];
        let downs = [to, self.leaf_cable(to_leaf, spine), self.spine_cable(to_pod, spine, core)];
        let (hops, mut ports) = (self.hops(from, to) as usize, [0; 6]);
        for tier in 0..hops / 2 {
            (ports[tier], ports[hops - 1 - tier]) = (2 * downs[tier] + 1, 2 * ups[tier]);
        }
        (ports, hops as u8)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// A fat tree of k-port switches has k^3 / 4 hosts, three times as many cables, and k^2 / 4
    /// paths between pods (Al-Fares et al., SIGCOMM 2008).
    #[test]
    fn a_fat_tree_has_the_published_numbers_of_cables_and_paths() {
        for k in [4_u32, 8, 16] {
            let hosts = k.pow(3) / 4;
            let tree = Topology::new(&Spec { hosts, oversubscription: 1, ..Spec::default() });
            let mut random = fastrand::Rng::with_seed(1);
            let paths =
                BTreeSet::from_iter((0..5000).map(|_| tree.route(0, hosts - 1, random.u64(..))));
            assert_eq!((tree.ports(), paths.len()), (6 * hosts as usize, (k * k / 4) as usize));
            assert_eq!([1, k / 2, hosts - 1].map(|to| tree.hops(0, to)), [2, 4, 6]);
        }
    }
}
