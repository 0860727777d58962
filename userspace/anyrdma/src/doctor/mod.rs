//! Checks whether a host, and the way to a peer, can carry RDMA. It changes nothing.

mod host;
mod peer;
mod sounder;
mod xdp;

use std::net::IpAddr;

use crate::host::{Interface, Netlink};
use crate::{Config, Error, Result};

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing needs doing.
    Ok,
    /// Transfers work with these settings, but not as well as they could.
    Warning,
    /// They do not.
    Problem,
}

/// The result of one check.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// A name that stays the same, such as `memlock` or `nat`.
    pub check: &'static str,
    /// How much it matters.
    pub verdict: Verdict,
    /// What was seen.
    pub detail: String,
    /// The command that mends it. Words in capitals stand for what only you know.
    pub fix: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Into<String>) -> Self {
        Self { check, verdict: Verdict::Ok, detail: detail.into(), fix: None }
    }
}

impl Verdict {
    fn on(self, check: &'static str, detail: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { check, verdict: self, detail: detail.into(), fix: Some(fix.into()) }
    }
}

/// Checks what an endpoint with these settings needs of this host, and of the network up to `peer`.
///
/// Any endpoint that is open there answers. This sends it under 200 datagrams, for up to 40 seconds.
pub fn examine(config: &Config, peer: Option<IpAddr>) -> Result<Vec<Finding>> {
    config.check()?;
    let mut netlink = Netlink::open()?;
    let mut findings = vec![host::kernel(config)];
    let (rails, mtu) = match Interface::rails(&mut netlink, config, peer) {
        Ok(found) => found,
        Err(error) => {
            findings.push(from_error("interface", &error));
            return Ok(findings);
        }
    };
    if let Some(path) = config.named_memory() {
        let detail = format!("these settings use {} and no network", path.display());
        findings.push(Finding::ok("interface", detail));
        return Ok(findings);
    }
    findings.extend(rails.iter().map(|rail| host::interface(rail, &netlink, mtu)));
    findings.extend(xdp::examine(&rails, &netlink, config));
    findings.extend(host::ports(config));
    findings.push(host::socket_buffer(config));
    if let Some(peer) = peer {
        findings.extend(peer::examine(netlink, &rails[0], config, (peer.to_canonical(), mtu)));
    }
    Ok(findings)
}

/// Our messages have the cause, a semicolon, and the fix, which often ends in a command.
fn from_error(check: &'static str, error: &Error) -> Finding {
    let message = error.to_string();
    let (detail, advice) =
        message.split_once("; ").unwrap_or((&message, "anyrdma doctor --iface NAME"));
    Verdict::Problem.on(check, detail, advice.rsplit("run: ").next().unwrap_or(advice))
}

/// As one word for a shell. An interface's name may have almost anything in it.
fn quoted(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c)) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
