//! What the `xdp` link needs.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Finding, Verdict, quoted};
use crate::host::{Interface, Netlink, XdpFeatures, ethtool};
use crate::link::reason_against;
use crate::link::xdp::{SINGLE_BUFFER_MTU, check_capabilities, locked_kib};
use crate::share::name::Name;
use crate::{Config, Error, LinkChoice, XdpMode};

/// Without XDP, `auto` still has `udp`.
pub(super) fn weight(config: &Config) -> Verdict {
    if config.demands_xdp() { Verdict::Problem } else { Verdict::Warning }
}

pub(super) fn examine(rails: &[Interface], netlink: &Netlink, config: &Config) -> Vec<Finding> {
    if config.link == LinkChoice::Udp {
        return vec![Finding::ok("xdp_mode", "these settings use udp, which needs no privilege")];
    }
    let mut findings = vec![privileges(config), memlock(rails, config)];
    for rail in rails {
        let driver = ethtool::driver(netlink, &rail.name).unwrap_or_default();
        findings.extend([program(rail, config), mode(rail, &driver, config)]);
        findings.push(queues(rail, &driver, ethtool::max_queues(netlink, &rail.name), config));
    }
    findings
}

fn privileges(config: &Config) -> Finding {
    match check_capabilities() {
        Err(Error::Capability { missing, program }) => weight(config).on(
            "capabilities",
            format!("xdp needs {missing}, which this process lacks"),
            format!("sudo setcap cap_net_admin,cap_net_raw,cap_bpf,cap_ipc_lock+ep {program}"),
        ),
        Err(error) => super::from_error("capabilities", &error),
        Ok(()) => Finding::ok("capabilities", "CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF are there"),
    }
}

fn memlock(rails: &[Interface], config: &Config) -> Finding {
    let needed = locked_kib(rails, config);
    let is_exempt =
        capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
    let detail = format!("xdp locks {needed} KiB");
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt).map(|bytes| bytes >> 10) {
        None => Finding::ok("memlock", format!("{detail}, and has no limit")),
        Some(limit) if limit >= needed => {
            Finding::ok("memlock", format!("{detail}, of {limit} allowed"))
        }
        Some(limit) => weight(config).on(
            "memlock",
            format!("{detail}, but the memlock limit is {limit} KiB"),
            "sudo prlimit --pid $$ --memlock=unlimited",
        ),
    }
}

fn program(rail: &Interface, config: &Config) -> Finding {
    let name = &rail.name;
    if Name::Queues(rail.index).is_claimed().is_ok_and(|is| is) {
        Finding::ok(
            "xdp_program",
            format!("an anyrdma process has the queues of {name}, so others use udp"),
        )
    } else if rail.has_xdp_program {
        let word = quoted(name);
        weight(config).on(
            "xdp_program",
            format!("{name} already has another XDP program, which we never replace, so auto uses udp"),
            format!("sudo ip link set dev {word} xdp off && sudo ip link set dev {word} xdpgeneric off  # or stop its owner"),
        )
    } else {
        Finding::ok("xdp_program", format!("{name} has no XDP program"))
    }
}

fn mode(rail: &Interface, driver: &str, config: &Config) -> Finding {
    let (name, ok) = (&rail.name, |detail| Finding::ok("xdp_mode", detail));
    let use_udp = "export ANYRDMA_LINK=udp";
    // Another program has a finding of its own.
    match reason_against(rail).filter(|_| !rail.has_xdp_program) {
        Some(reason) if !config.demands_xdp() => {
            return ok(format!("on {name} auto uses udp, because {reason}"));
        }
        Some(reason) if !rail.is_ethernet => {
            return Verdict::Problem.on(
                "xdp_mode",
                format!("{name} cannot have xdp: {reason}"),
                use_udp,
            );
        }
        _ => {}
    }
    let Some(features) = XdpFeatures::of(rail.index) else {
        return ok(format!(
            "this kernel does not tell the XDP modes of {name}; `anyrdma perf serve -v` shows which it gets"
        ));
    };
    let limit = if driver == "gve" { 2032 } else { SINGLE_BUFFER_MTU };
    let best = match features {
        XdpFeatures { zero_copy: true, .. } => XdpMode::ZeroCopy,
        XdpFeatures { native: true, .. } => XdpMode::Native,
        _ => XdpMode::Generic,
    };
    let rank = |mode| XdpMode::ALL.iter().position(|&other| other == mode);
    // ENA offers XDP only once its MTU and its queues allow that.
    let may_be_native = best != XdpMode::Generic || driver == "ena";
    if may_be_native && rail.mtu > limit && !features.multi_buffer {
        let detail = format!("{name} has native XDP only up to MTU {limit}, not {}", rail.mtu);
        let weight = if config.xdp_mode.is_some() { weight(config) } else { Verdict::Warning };
        weight.on("xdp_mode", detail, format!("sudo ip link set dev {} mtu {limit}", quoted(name)))
    } else if let Some(wanted) = config.xdp_mode.filter(|&wanted| rank(wanted) < rank(best)) {
        let detail = format!("{name} has no {} mode, only {}", wanted.name(), best.name());
        Verdict::Problem.on("xdp_mode", detail, "export ANYRDMA_XDP_MODE=auto")
    } else if best == XdpMode::Generic && config.xdp_mode.is_none() {
        Verdict::Warning.on(
            "xdp_mode",
            format!("{name} has only generic XDP, which is slower than udp"),
            use_udp,
        )
    } else {
        ok(format!("{name} offers {} XDP", best.name()))
    }
}

fn queues(rail: &Interface, driver: &str, most: Option<u32>, config: &Config) -> Finding {
    let (name, queues, threads) =
        (quoted(&rail.name), rail.receive_queues, u32::from(config.threads));
    // These drivers keep a transmit queue for XDP beside each that is in use.
    let is_halved = matches!(driver, "ena" | "gve");
    let allowed = most.map_or(queues, |most| if is_halved { (most / 2).max(1) } else { most });
    let set = |count: u32| match driver {
        "gve" | "veth" => format!("sudo ethtool -L {name} rx {count} tx {count}"),
        _ => format!("sudo ethtool -L {name} combined {count}"),
    };
    let detail = format!("{} has {queues} receive queue(s)", rail.name);
    if queues > allowed && is_halved {
        Verdict::Warning.on(
            "queues",
            format!("{detail}, but {driver} may take XDP only with up to {allowed}"),
            set(allowed),
        )
    } else if queues < threads && config.rails.is_empty() {
        let fix = if allowed > queues {
            set(allowed.min(threads))
        } else {
            format!("export ANYRDMA_THREADS={queues}")
        };
        Verdict::Warning.on("queues", format!("{detail} for {threads} threads"), fix)
    } else {
        Finding::ok("queues", detail)
    }
}
