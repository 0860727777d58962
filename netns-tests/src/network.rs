//! Topologies: a plain pair, one with a switch that can lose packets, and one with only memory in common.

use std::path::PathBuf;

use anyrdma::LinkChoice;
use anyrdma_lab::{Host, Namespace, Pair, Wiring};

use crate::Process;

/// Two hosts on a veth pair.
pub fn pair() -> Pair {
    pair_with(|_| {})
}

/// Two hosts on a veth pair that differs from the default.
pub fn pair_with(change: impl FnOnce(&mut Wiring)) -> Pair {
    let mut wiring = Wiring::default();
    change(&mut wiring);
    Pair::new(&wiring).unwrap_or_else(|error| panic!("{error}"))
}

/// Two hosts that `link` can join. For `shm`, each has its addresses on loopback and no other device.
pub fn pair_for(link: LinkChoice) -> Pair {
    let pair = pair();
    if link == LinkChoice::Shm {
        ip(&pair.a.namespace, "link del eth0");
        for host in [&pair.a, &pair.b] {
            ip(&host.namespace, &format!("address add {} dev lo", host.ipv4));
            ip(&host.namespace, &format!("address add {} dev lo", host.ipv6));
        }
    }
    pair
}

/// The file that the helpers give to this test's endpoints on `shm`. It goes with the test's thread.
pub fn memory() -> PathBuf {
    thread_local! {
        static DIRECTORY: tempfile::TempDir = tempfile::tempdir_in("/dev/shm").unwrap();
    }
    DIRECTORY.with(|directory| directory.path().join("memory"))
}

/// Runs `ip` with space-separated arguments.
#[track_caller]
pub fn ip(namespace: &Namespace, arguments: &str) -> String {
    namespace.ip(arguments.split_whitespace()).unwrap()
}

/// A Linux bridge in a namespace of its own.
pub struct Switch {
    /// Where the bridge, `br0`, lives.
    pub namespace: Namespace,
}

impl Switch {
    /// A switch in place of the cable between a pair's hosts.
    pub fn between(pair: &Pair, mtu: u32) -> Self {
        let switch = Self { namespace: Namespace::new().unwrap() };
        ip(&switch.namespace, "link add br0 up type bridge mcast_snooping 0");
        ip(&pair.a.namespace, "link del eth0");
        switch.plug(&pair.a, "a", mtu);
        switch.plug(&pair.b, "b", mtu);
        switch
    }

    fn plug(&self, host: &Host, port: &str, mtu: u32) {
        let far_side = host.namespace.path();
        ip(
            &self.namespace,
            &format!(
                "link add name {port} mtu {mtu} master br0 up type veth peer name eth0 mtu {mtu} netns {far_side}"
            ),
        );
        ip(&host.namespace, &format!("address add {}/24 dev eth0", host.ipv4));
        ip(&host.namespace, &format!("address add {}/64 dev eth0 nodad", host.ipv6));
        ip(&host.namespace, "link set eth0 up");
        crate::eventually("the port forwards", || {
            ip(&self.namespace, &format!("-d link show dev {port}")).contains("state forwarding")
        });
    }

    /// From now on, drops the RDMA packets that match an nftables expression.
    pub fn drop_where(&self, condition: &str) {
        self.apply(&format!("{condition} counter drop"));
    }

    /// From now on, runs an nftables rule on the RDMA packets.
    pub fn apply(&self, rule: &str) {
        self.nft(&format!(
            "flush ruleset; add table bridge faults; add chain bridge faults forward {{ type filter hook forward priority 0; }}; \
             add rule bridge faults forward udp dport 4791-4792 {rule}"
        ));
    }

    /// From now on, drops one RDMA packet in a hundred.
    pub fn lose_one_percent(&self) {
        // Not every hundredth: a resend of a hundred packets would lose the same one for ever.
        let mut random = fastrand::Rng::with_seed(1);
        let victims: Vec<_> =
            (0..100).map(|block| (100 * block + random.u32(..100)).to_string()).collect();
        self.drop_where(&format!("numgen inc mod 10000 {{ {} }}", victims.join(", ")));
    }

    /// Stops dropping, and returns how many packets were dropped.
    pub fn heal(&self) -> u64 {
        let rules = self.nft("list ruleset");
        self.nft("flush ruleset");
        rules
            .split_whitespace()
            .skip_while(|word| *word != "packets")
            .nth(1)
            .map_or(0, |count| count.parse().unwrap())
    }

    fn nft(&self, script: &str) -> String {
        Process::run(self.namespace.command("nft").arg(script)).success()
    }
}
