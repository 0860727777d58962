//! What peers must tell each other. Each has a one-line text form, so any channel can carry it.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use anyrdma_protocol::ub::{Place, Recipient};

use super::{Eid, JettyId, Mode};
use crate::api::{field, not_a};
use crate::{Error, Mtu, Result};

/// Which endpoint, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Home {
    pub(super) ip: IpAddr,
    pub(super) eid: Eid,
    pub(super) mtu: Mtu,
}

/// How to reach a jetty or a jetty group, for as long as its endpoint stays open:
/// `ip=192.0.2.1 eid=5c::1 mtu=1024 jetty=1025 token=7 mode=ROI group=false`.
///
/// Whoever has it can send there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JettyAddress {
    pub(super) home: Home,
    pub(super) recipient: Recipient,
}

/// How to reach a segment, for as long as its endpoint stays open:
/// `ip=192.0.2.1 eid=5c::1 mtu=1024 segment=9 token=7 address=0 len=4096`.
///
/// Whoever has it has the segment's rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentAddress {
    pub(super) home: Home,
    pub(super) start: Place,
}

impl JettyAddress {
    /// What completions name as their source.
    pub fn name(&self) -> (Eid, JettyId) {
        (self.home.eid, self.recipient.id)
    }
}

impl Home {
    fn parse(text: &str) -> Option<Self> {
        Some(Self {
            ip: field::<IpAddr>(text, "ip")?.to_canonical(),
            eid: Eid(field::<Ipv6Addr>(text, "eid")?.octets()),
            mtu: Mtu::new(field(text, "mtu")?).filter(|mtu| mtu.bytes() >= 1024)?,
        })
    }
}

impl fmt::Display for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ip={} eid={} mtu={}", self.ip, self.eid, self.mtu)
    }
}

impl fmt::Display for JettyAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Recipient { id, token, mode, is_group, .. } = self.recipient;
        write!(f, "{} jetty={} token={token} mode={mode} group={is_group}", self.home, id.0)
    }
}

impl fmt::Display for SegmentAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { address, room, token_id, token } = self.start;
        write!(f, "{} segment={token_id} token={token} address={address} len={room}", self.home)
    }
}

fn id_field(text: &str, key: &str) -> Option<u32> {
    field(text, key).filter(|id: &u32| id >> 20 == 0)
}

impl FromStr for JettyAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let mode: String = field(text, "mode")?;
            let recipient = Recipient {
                id: JettyId(id_field(text, "jetty").filter(|&id| id > 0)?),
                token: field(text, "token")?,
                mode: Mode::ALL.into_iter().find(|known| known.to_string() == mode)?,
                is_group: field(text, "group")?,
                hint: 0,
            };
            Some(Self { home: Home::parse(text)?, recipient })
        };
        parse().ok_or_else(|| not_a("jetty address", text))
    }
}

impl FromStr for SegmentAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let start = Place {
                address: field(text, "address")?,
                room: field(text, "len")?,
                token_id: id_field(text, "segment")?,
                token: field(text, "token")?,
            };
            Some(Self { home: Home::parse(text)?, start })
        };
        parse().ok_or_else(|| not_a("segment address", text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const JETTY: &str = "ip=192.0.2.1 eid=5c::1 mtu=1024 jetty=1025 token=7 mode=ROL group=false";
    const SEGMENT: &str = "ip=2001:db8::1 eid=5c::1 mtu=4096 segment=9 token=7 address=0 len=4096";

    #[test]
    fn the_text_forms_are_stable_and_tolerate_new_fields() {
        assert_eq!(
            format!("later=1 {JETTY}\r\n").parse::<JettyAddress>().unwrap().to_string(),
            JETTY
        );
        assert_eq!(
            format!("{SEGMENT} later=1\n").parse::<SegmentAddress>().unwrap().to_string(),
            SEGMENT
        );
    }

    #[test]
    fn other_text_is_refused() {
        for text in
            [SEGMENT, &JETTY.replace("1025", "1048576"), &JETTY.replace("mtu=1024", "mtu=512"), ""]
        {
            assert!(text.parse::<JettyAddress>().is_err(), "{text}");
        }
        assert!(
            JETTY.parse::<SegmentAddress>().unwrap_err().to_string().contains("segment address")
        );
    }
}
