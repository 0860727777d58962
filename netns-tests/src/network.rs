//! Topologies: a plain pair, one with a switch that can lose packets, one with a router, and one with only memory in common.

use std::path::PathBuf;
use std::process::Command;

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

/// Runs an nftables script.
#[track_caller]
pub fn nft(namespace: &Namespace, script: &str) -> String {
    Process::run(namespace.command("nft").arg(script)).success()
}

/// Writes a file under `/proc/sys/net`.
pub fn sysctl(namespace: &Namespace, name: &str, value: &str) {
    namespace.run(|| std::fs::write(format!("/proc/sys/net/{name}"), value)).unwrap().unwrap();
}

/// Attaches somebody else's XDP program, which passes everything.
pub fn attach_foreign_xdp(namespace: &Namespace, interface: &str) {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/programs/pass.c");
    let object = tempfile::NamedTempFile::new().unwrap();
    Process::run(
        Command::new("clang")
            .args(["-O2", "-target", "bpf", "-c", source, "-o"])
            .arg(object.path()),
    )
    .success();
    ip(
        namespace,
        &format!("link set {interface} xdpgeneric obj {} sec xdp", object.path().display()),
    );
}

/// A Linux router in a namespace of its own.
pub struct Router {
    /// Its interfaces are `a` and `b`.
    pub namespace: Namespace,
}

impl Router {
    /// A router in place of the cable between a pair's hosts. Host B moves to 198.18.1.2 and 2001:2:1::2.
    pub fn between(pair: &mut Pair) -> Self {
        let router = Self { namespace: Namespace::new().unwrap() };
        ip(&pair.a.namespace, "link del eth0");
        (pair.b.ipv4, pair.b.ipv6) =
            ("198.18.1.2".parse().unwrap(), "2001:2:1::2".parse().unwrap());
        for (host, port, network) in [(&pair.a, "a", 0), (&pair.b, "b", 1)] {
            let gateways = [format!("198.18.{network}.254"), format!("2001:2:{network}::fe")];
            // Neighbour discovery for forwarded packets would wait for a link-local address to be checked.
            sysctl(&router.namespace, "ipv6/conf/default/accept_dad", "0");
            let far_side = host.namespace.path();
            ip(
                &router.namespace,
                &format!("link add name {port} up type veth peer name eth0 netns {far_side}"),
            );
            ip(&host.namespace, "link set eth0 up");
            for ((own, gateway), prefix) in
                [host.ipv4, host.ipv6].iter().zip(gateways).zip(["24", "64 nodad"])
            {
                ip(&router.namespace, &format!("address add dev {port} {gateway}/{prefix}"));
                ip(&host.namespace, &format!("address add dev eth0 {own}/{prefix}"));
                ip(&host.namespace, &format!("route add default via {gateway}"));
            }
        }
        sysctl(&router.namespace, "ipv4/ip_forward", "1");
        sysctl(&router.namespace, "ipv6/conf/all/forwarding", "1");
        router
    }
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
        nft(&self.namespace, script)
    }
}
