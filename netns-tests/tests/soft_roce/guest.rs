//! Boots the guest, and has it run one command per case.

use std::net::{IpAddr, TcpListener, TcpStream};
use std::path::Path;

use anyrdma::Endpoint;
use anyrdma_lab::Host;
use anyrdma_netns_tests::*;

pub(crate) const GUEST_IPV4: &str = "198.18.0.3";
pub(crate) const GUEST_IPV6: &str = "2001:2::3";
const FIRST_PORT: u16 = 18000;

/// What every kind of test varies.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    pub(crate) number: u16,
    pub(crate) ipv6: bool,
    pub(crate) lossy: bool,
    /// Which of its two parts the guest plays.
    pub(crate) guest_leads: bool,
}

impl Case {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..8).map(|number| Self {
            number,
            ipv6: number & 1 != 0,
            guest_leads: number & 2 != 0,
            lossy: number & 4 != 0,
        })
    }

    pub(crate) fn port(self) -> u16 {
        FIRST_PORT + self.number
    }

    pub(crate) fn gid_index(self) -> u8 {
        1 + u8::from(self.ipv6)
    }

    pub(crate) fn guest_ip(self) -> IpAddr {
        if self.ipv6 { GUEST_IPV6 } else { GUEST_IPV4 }.parse().unwrap()
    }
}

/// A host of ours, and a switch with a port for the guest.
pub(crate) fn network() -> (Switch, Host) {
    network_with_mtu(1500)
}

pub(crate) fn network_with_mtu(mtu: u32) -> (Switch, Host) {
    let pair = pair();
    let switch = Switch::between(&pair, mtu);
    ip(&switch.namespace, "tuntap add tap0 mode tap");
    ip(&switch.namespace, &format!("link set tap0 mtu {mtu} master br0 up"));
    (switch, pair.a)
}

/// Boots the guest, which runs `commands` in its shell, and may have a copy of `program`.
pub(crate) fn launch(
    switch: &Switch,
    host: &Host,
    program: Option<&Path>,
    commands: &[String],
) -> Process {
    // Connecting a queue pair fails if the guest's kernel is slow to resolve its peer.
    let greet = |us| format!("ping -c 1 -W 20 {us} || ping -c 1 -W 20 {us} || exit");
    let script = [&[host.ipv4, host.ipv6].map(greet)[..], commands].concat();
    let mut boot =
        switch.namespace.command(concat!(env!("CARGO_MANIFEST_DIR"), "/guest/rxe-guest"));
    boot.args(["run", "--tap", "tap0", "--timeout", "1200"]);
    boot.args(["--addr", &format!("{GUEST_IPV4}/24"), "--addr", &format!("{GUEST_IPV6}/64")]);
    boot.args(program.iter().flat_map(|program| [Path::new("--copy"), program]));
    Process::spawn(boot.args(["--", "sh", "-c", &script.join("; ")]))
}

pub(crate) struct Guest {
    pub(crate) host: Host,
    pub(crate) switch: Switch,
    pub(crate) endpoint: Endpoint,
    listeners: Vec<TcpListener>,
    process: Process,
}

impl Guest {
    /// `command` gets a case and our IPv4 address, on which the case's port is already open.
    pub(crate) fn boot(program: Option<&Path>, command: impl Fn(Case, IpAddr) -> String) -> Self {
        let (switch, host) = network();
        let listen = |case: Case| {
            host.namespace.run(|| TcpListener::bind((host.ipv4, case.port()))).unwrap().unwrap()
        };
        let listeners = Case::all().map(listen).collect();
        let cases: Vec<_> = Case::all()
            .map(|case| {
                format!(
                    "echo 'case {0} starts'; {1}; echo \"case {0} ended with $?.\"",
                    case.number,
                    command(case, host.ipv4)
                )
            })
            .collect();
        let process = launch(&switch, &host, program, &cases);
        Self { endpoint: open(&host), host, switch, listeners, process }
    }

    /// Waits for the guest to reach the case, sets up its network, and returns our end of it.
    pub(crate) fn begin(&mut self, case: Case, service: anyrdma::Service) -> End {
        self.process.wait_for(&format!("case {} starts", case.number));
        if case.lossy {
            self.switch.lose_one_percent();
        }
        let mut end = End::new(&self.endpoint, |options| options.service = service);
        end.qp.bind(if case.ipv6 { self.host.ipv6 } else { self.host.ipv4 }).unwrap();
        end
    }

    pub(crate) fn accept(&self, case: Case) -> TcpStream {
        let listener = &self.listeners[usize::from(case.number)];
        listener.set_nonblocking(true).unwrap();
        stream_from(|| listener.accept().map(|accepted| accepted.0))
    }

    pub(crate) fn dial(&self, case: Case) -> TcpStream {
        stream_from(|| {
            self.host.namespace.run(|| TcpStream::connect((GUEST_IPV4, case.port()))).unwrap()
        })
    }

    pub(crate) fn has_ended(&self, case: Case) -> bool {
        self.process.output().contains(&format!("case {} ended", case.number))
    }

    pub(crate) fn assert_succeeded(&self, case: Case) {
        eventually("the guest's program ends", || self.has_ended(case));
        assert!(
            self.process.output().contains(&format!("case {} ended with 0.", case.number)),
            "{case:?}"
        );
        let link = self.endpoint.counters().link;
        assert_eq!((link.dropped_malformed, link.dropped_bad_icrc), (0, 0));
    }
}

fn stream_from(attempt: impl Fn() -> std::io::Result<TcpStream>) -> TcpStream {
    let mut stream = None;
    eventually("there is a TCP connection with the guest", || {
        stream = attempt().ok();
        stream.is_some()
    });
    let stream = stream.unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// An address as a GID.
pub(crate) fn gid(ip: IpAddr) -> std::net::Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}
