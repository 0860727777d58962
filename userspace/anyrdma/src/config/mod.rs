//! An endpoint's settings.

mod allow;
mod lists;
mod read;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyrdma_protocol::congestion::{self, Needs};
use anyrdma_protocol::delivery::Tuning;
use anyrdma_protocol::multipath;
use anyrdma_protocol::ub::Settings;
use anyrdma_protocol::wire::ip::Tag;
use anyrdma_protocol::wire::roce::Mtu;

use crate::link::shm;
use crate::ub::Retransmission;
use crate::{Error, GidLayout, Result, XdpMode};

pub use allow::AllowList;

const MAX_THREADS: u16 = 64;

/// Which link an endpoint uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChoice {
    /// `xdp` where it is allowed and faster, which takes a NIC with native XDP, and else `udp`.
    /// Between the endpoints of one network namespace that have this setting, `shm`.
    #[default]
    Auto,
    /// AF_XDP, or an error. Only if another anyrdma process has the interface's queues is it `udp`.
    Xdp,
    /// Ordinary UDP sockets, which need no privilege.
    Udp,
    /// Only the shared memory at `shm_path`, and no network.
    Shm,
}

/// How to open an [`Endpoint`](crate::Endpoint). The fields are named like their settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The interface. By default, the one with the default route, or else the only one that fits.
    pub iface: Option<String>,
    /// Up to seven further interfaces, which carry the first one's addresses as further paths.
    pub rails: Vec<String>,
    /// Addresses of the endpoint's own, which the kernel does not have: one of each IP version at
    /// most. They turn `auto` into `xdp`. By default it shares the interface's.
    pub address: Vec<IpAddr>,
    /// The sources whose packets are taken. By default, any.
    pub allow: AllowList,
    /// The link.
    pub link: LinkChoice,
    /// The XDP mode to insist on, which turns `auto` into `xdp`. By default, the fastest that works.
    pub xdp_mode: Option<XdpMode>,
    /// The file or DAX device of the `shm` link, which turns `auto` into `shm`. By default
    /// `/dev/shm/anyrdma-UID`. A missing file is made.
    pub shm_path: Option<PathBuf>,
    /// Whether to poll that memory on a timer while idle, and not wait for peers to wake us. It
    /// happens by itself on a device, and once a peer has failed to.
    pub shm_poll: bool,
    /// The congestion algorithm, as `NAME` or `NAME:KEY=VALUE,...`.
    pub cc: String,
    /// The path policy, in the same form.
    pub paths: String,
    /// Whether to offer peers the extension between anyrdma ends. Without it there is one path.
    pub extension: bool,
    /// The bits per second that algorithms scale their defaults by. By default, the interface's speed.
    pub rate: Option<u64>,
    /// Whether to send no faster than that rate. It helps behind a virtual interface whose real limit is lower.
    pub pace: bool,
    /// The round trip that they scale them by, the hosts' usual batching included: 200 us by default.
    pub rtt: Duration,
    /// The packets per decision on pacing, credit and path. By default one on `xdp`, one burst on `udp`, and 64 on `shm`.
    pub chunk: Option<u16>,
    /// The sockets that `udp` sends through, and so its paths: a power of two up to 256, and 8 by default.
    pub source_ports: u16,
    /// The EtherType of the tag in which `caqm` asks switches for more window.
    pub tag_type: u16,
    /// The path MTU. By default, the largest that the interface carries. Lower it if a hop on the
    /// way carries less.
    pub mtu: Option<Mtu>,
    /// Receive buffers per queue, of 2 or 4 KiB of locked memory each. More of them absorb longer bursts
    /// and allow larger windows. By default 1024, and fewer on an interface with over eight queues.
    pub ring_frames: Option<u32>,
    /// Whether the background thread spins. That answers one-sided operations sooner, but takes a
    /// core, and is far slower than sleeping when no core is spare.
    pub spin: bool,
    /// From 2 up to 64, so many threads share the queues of `xdp`. With 1, whoever calls serves them.
    pub threads: u16,
    /// The CPUs of the endpoint's threads. Those that serve queues take one each, in this order.
    pub cpus: Vec<u16>,
    /// Whether `xdp` has the kernel run the driver on our threads while they poll, not on interrupts.
    pub busy_poll: bool,
    /// Where to serve Prometheus. By default, nowhere.
    pub metrics: Option<SocketAddr>,
    /// The bytes of receive buffer for `udp`, which limit its window. By default, all that the
    /// host grants, up to 8 MiB.
    pub socket_buffer: Option<u32>,
    /// The name by which verbs programs know the device: `anyrdma0` by default.
    pub device: String,
    /// Which address has which GID index.
    pub gids: GidLayout,
    /// Unified Bus channels per peer, from 1 to 16. Each has its own source port and window.
    pub ub_channels: u8,
    /// How Unified Bus recovers what this end sends from loss: selectively by default.
    pub ub_retransmit: Retransmission,
    /// How long a channel first waits for an acknowledgement: 16 ms by default. Raise it for a long path.
    pub ub_timeout: Duration,
    /// A pcap file to record every packet in, with `%p` for the process ID. An existing file is
    /// replaced.
    pub capture: Option<PathBuf>,
    /// The algorithms that `cc` can name. Register your own here.
    pub algorithms: congestion::Registry,
    /// The policies that `paths` can name.
    pub path_policies: multipath::Registry,
}

impl Default for Config {
    fn default() -> Self {
        let (mut algorithms, mut path_policies) = Default::default();
        anyrdma_plugin::register(&mut algorithms, &mut path_policies);
        Self {
            extension: true,
            rate: None,
            pace: false,
            rtt: Tuning::default().rtt,
            chunk: None,
            source_ports: 8,
            tag_type: Tag::USUAL_TYPE,
            iface: None,
            rails: Vec::new(),
            address: Vec::new(),
            allow: AllowList::default(),
            threads: 1,
            cpus: Vec::new(),
            busy_poll: false,
            metrics: None,
            link: LinkChoice::Auto,
            xdp_mode: None,
            shm_path: None,
            shm_poll: false,
            cc: congestion::DEFAULT.to_owned(),
            paths: multipath::DEFAULT.to_owned(),
            mtu: None,
            ring_frames: None,
            spin: false,
            capture: None,
            socket_buffer: None,
            device: "anyrdma0".to_owned(),
            gids: GidLayout::default(),
            ub_channels: 1,
            ub_retransmit: Retransmission::default(),
            ub_timeout: Settings::USUAL_TIMEOUT,
            algorithms,
            path_policies,
        }
    }
}

impl Config {
    /// Checks what [`set`](Self::set) cannot: that `cc` and `paths` name something registered, which
    /// the other settings allow.
    pub fn check(&self) -> Result<()> {
        let algorithm = self.algorithms.build(&self.cc)?;
        let (name, needs) = (algorithm.name(), algorithm.needs());
        if needs.contains(Needs::FEEDBACK) && !self.extension {
            return Err(Error::Config(format!(
                "{name} needs the extension; turn that on, or choose swift or dcqcn"
            )));
        }
        if self.link == LinkChoice::Udp {
            self.check_for_udp()?;
        }
        self.path_policies.build(&self.paths)?;
        self.ring_frames
            .map_or(Ok(0), |frames| ring_frames(Some(frames)))
            .and(threads(Some(self.threads)))
            .and(lists::check_rails(&self.rails))
            .and(lists::check_addresses(&self.address))
            .map_err(Error::Config)?;
        if !self.address.is_empty() && !self.demands_xdp() {
            return Err(Error::Config(
                "an address of the endpoint's own needs the xdp link; use --link xdp, or leave address at auto".to_owned(),
            ));
        }
        Ok(())
    }

    /// The memory that is the endpoint's only link, if these settings choose one.
    pub fn named_memory(&self) -> Option<PathBuf> {
        match self.link {
            LinkChoice::Shm => Some(self.shm_path.clone().unwrap_or_else(shm::usual_path)),
            _ => self.shm_path.clone().filter(|_| self.is_link_open()),
        }
    }

    /// Whether no setting asks for a particular network link.
    pub(crate) fn is_link_open(&self) -> bool {
        self.link == LinkChoice::Auto && self.xdp_mode.is_none() && self.address.is_empty()
    }

    pub(crate) fn demands_xdp(&self) -> bool {
        self.link == LinkChoice::Xdp || (self.link == LinkChoice::Auto && !self.is_link_open())
    }

    /// Checks that `cc` works for RoCE.
    pub fn check_for_roce(&self) -> Result<()> {
        self.check_untagged("RoCE lacks", "use Unified Bus")
    }

    pub(crate) fn check_for_udp(&self) -> Result<()> {
        self.check_untagged("the udp link cannot send", "use --link xdp between two hosts")
    }

    fn check_untagged(&self, obstacle: &str, advice: &str) -> Result<()> {
        let algorithm = self.algorithms.build(&self.cc)?;
        if algorithm.needs().contains(Needs::TAG) {
            let name = algorithm.name();
            return Err(Error::Config(format!(
                "{name} needs a tag before the IP header, which {obstacle}; {advice}, or choose ldcp, which needs only ECN"
            )));
        }
        Ok(())
    }

    /// `speed` is the interface's, if it has one.
    pub(crate) fn tuning(&self, speed: Option<u64>) -> Tuning {
        let mut tuning = Tuning::default();
        (tuning.extension, tuning.rate, tuning.rtt) =
            (self.extension, self.rate.or(speed), self.rtt);
        tuning.algorithms = self.algorithms.clone();
        tuning
    }
}

fn ring_frames(frames: Option<u32>) -> Result<u32, String> {
    let frames = frames.filter(|frames| frames.is_power_of_two() && (64..=65536).contains(frames));
    frames.ok_or_else(|| "ring_frames must be a power of two from 64 to 65536".to_owned())
}

fn threads(count: Option<u16>) -> Result<u16, String> {
    let count = count.filter(|count| (1..=MAX_THREADS).contains(count));
    count.ok_or_else(|| format!("threads must be a number from 1 to {MAX_THREADS}"))
}

impl From<anyrdma_protocol::plugin::Error> for Error {
    fn from(error: anyrdma_protocol::plugin::Error) -> Self {
        Self::Config(error.0)
    }
}
