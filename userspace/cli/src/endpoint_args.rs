//! The flags of every command that opens an endpoint.

use std::path::{Path, PathBuf};

use anyrdma::Config;

/// Each flag overrides its `ANYRDMA_*` variable, which overrides the settings file.
#[derive(clap::Args)]
#[command(next_help_heading = "Endpoint (also ANYRDMA_IFACE, ANYRDMA_LINK and so on)")]
pub(crate) struct EndpointArgs {
    /// The network interface [default: the one toward the peer, or the obvious one]
    #[arg(long, global = true, value_name = "NAME")]
    iface: Option<String>,
    /// Further interfaces to use as paths, such as eth1,eth2 [default: none]
    #[arg(long, global = true, value_name = "NAMES")]
    rails: Option<String>,
    /// An IPv4 address, an IPv6 one or both, for xdp to take as its own [default: the interface's]
    #[arg(long, global = true, value_name = "IPS")]
    address: Option<String>,
    /// The networks that peers may be in, such as 10.0.0.0/8,2001:db8::/32 [default: any]
    #[arg(long, global = true, value_name = "CIDRS")]
    allow: Option<String>,
    /// The link: auto, xdp, udp or shm [default: auto]
    #[arg(long, global = true, value_name = "NAME")]
    link: Option<String>,
    /// Insist on an XDP mode: zero-copy, native or generic [default: the fastest that works]
    #[arg(long, global = true, value_name = "MODE")]
    xdp_mode: Option<String>,
    /// The file or DAX device of shm, which then is the only link [default: /dev/shm/anyrdma-UID]
    #[arg(long, global = true, value_name = "FILE")]
    shm_path: Option<String>,
    /// Whether to poll that memory while idle, and not wait to be woken: on or off [default: off]
    #[arg(long, global = true, value_name = "SWITCH")]
    shm_poll: Option<String>,
    /// Congestion control: swift, dcqcn, eqds, nscc, ldcp, caqm or none, with parameters as in
    /// swift:delay=100us [default: swift]
    #[arg(long, global = true, value_name = "NAME")]
    cc: Option<String>,
    /// The path policy: two-choice, spray, reps or single [default: two-choice]
    #[arg(long, global = true, value_name = "NAME")]
    paths: Option<String>,
    /// Whether to offer peers the extension between anyrdma ends: on or off [default: on]
    #[arg(long, global = true, value_name = "SWITCH")]
    extension: Option<String>,
    /// The link rate that algorithms scale by, such as 25G [default: the interface's]
    #[arg(long, global = true, value_name = "BITS")]
    rate: Option<String>,
    /// Whether to send no faster than that rate: on or off [default: off]
    #[arg(long, global = true, value_name = "SWITCH")]
    pace: Option<String>,
    /// The round trip that algorithms scale by [default: 200us]
    #[arg(long, global = true, value_name = "TIME")]
    rtt: Option<String>,
    /// Packets per decision on pacing, credit and path [default: 1 on xdp, a burst on udp, 64 on shm]
    #[arg(long, global = true, value_name = "COUNT")]
    chunk: Option<String>,
    /// The source ports of udp, a power of two up to 256 [default: 8]
    #[arg(long, global = true, value_name = "COUNT")]
    source_ports: Option<String>,
    /// The EtherType of caqm's tag [default: 0x88b5]
    #[arg(long, global = true, value_name = "TYPE")]
    tag_type: Option<String>,
    /// The path MTU: 256, 512, 1024, 2048 or 4096 [default: the largest that fits]
    #[arg(long, global = true, value_name = "BYTES")]
    mtu: Option<String>,
    /// Receive buffers per queue for xdp, a power of two [default: 1024]
    #[arg(long, global = true, value_name = "COUNT")]
    ring_frames: Option<String>,
    /// The receive buffer for udp [default: all that the host grants, up to 8 MiB]
    #[arg(long, global = true, value_name = "BYTES")]
    socket_buffer: Option<String>,
    /// Unified Bus channels per peer, up to 16 [default: 1]
    #[arg(long, global = true, value_name = "COUNT")]
    ub_channels: Option<String>,
    /// How Unified Bus resends what this end sends: selective or go-back-n [default: selective]
    #[arg(long, global = true, value_name = "NAME")]
    ub_retransmit: Option<String>,
    /// How long Unified Bus first waits for an acknowledgement [default: 16ms]
    #[arg(long, global = true, value_name = "TIME")]
    ub_timeout: Option<String>,
    /// Have the background thread spin instead of sleeping; it needs a core of its own
    #[arg(long, global = true)]
    spin: bool,
    /// The threads that share the queues of xdp, up to 64 [default: 1, which is whoever calls]
    #[arg(long, global = true, value_name = "COUNT")]
    threads: Option<String>,
    /// The CPUs to pin the endpoint's threads to, such as 2,4-7 [default: any]
    #[arg(long, global = true, value_name = "LIST")]
    cpus: Option<String>,
    /// Whether xdp runs the driver on our threads while they poll: on or off [default: off]
    #[arg(long, global = true, value_name = "SWITCH")]
    busy_poll: Option<String>,
    /// Serve Prometheus on this port of loopback, or on ADDRESS:PORT [default: off]
    #[arg(long, global = true, value_name = "PORT")]
    metrics: Option<String>,
    /// Record every packet in a pcap file
    #[arg(long, global = true, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Read settings from a TOML file
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl EndpointArgs {
    pub(crate) fn resolve(&self) -> anyrdma::Result<Config> {
        let mut config = Config::load(self.file())?;
        self.given().try_for_each(|(key, value)| config.set(key, value))?;
        config.capture = self.capture.clone().or(config.capture);
        config.check().map(|()| config)
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    /// Whether `--capture` or `--config` was given. [`given`](Self::given) has neither.
    pub(crate) fn names_a_file(&self) -> bool {
        self.capture.is_some() || self.config.is_some()
    }

    /// The settings that were given as text.
    pub(crate) fn given(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let flags = [
            ("iface", &self.iface),
            ("rails", &self.rails),
            ("address", &self.address),
            ("allow", &self.allow),
            ("link", &self.link),
            ("xdp_mode", &self.xdp_mode),
            ("shm_path", &self.shm_path),
            ("shm_poll", &self.shm_poll),
            ("cc", &self.cc),
            ("paths", &self.paths),
            ("extension", &self.extension),
            ("rate", &self.rate),
            ("pace", &self.pace),
            ("rtt", &self.rtt),
            ("chunk", &self.chunk),
            ("source_ports", &self.source_ports),
            ("tag_type", &self.tag_type),
            ("mtu", &self.mtu),
            ("ring_frames", &self.ring_frames),
            ("socket_buffer", &self.socket_buffer),
            ("threads", &self.threads),
            ("cpus", &self.cpus),
            ("busy_poll", &self.busy_poll),
            ("metrics", &self.metrics),
            ("ub_channels", &self.ub_channels),
            ("ub_retransmit", &self.ub_retransmit),
            ("ub_timeout", &self.ub_timeout),
        ];
        let given = flags.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?)));
        given.chain(self.spin.then_some(("spin", "true")))
    }
}
