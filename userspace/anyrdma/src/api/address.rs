//! What peers must tell each other. Each has a one-line text form, so any channel can carry it.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyrdma_protocol::roce;

use super::Handle;
use crate::{Error, Key, Mtu, Psn, Qpn, Result};

/// How to connect to a queue pair: `ip=192.0.2.1 qpn=65536 psn=7 mtu=1024 reads=16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpAddress {
    /// Its host.
    pub ip: IpAddr,
    /// Its number.
    pub qpn: Qpn,
    /// The PSN of its first request.
    pub psn: Psn,
    /// The largest path MTU that it takes. A connection uses the smaller of its two ends'.
    pub mtu: Mtu,
    /// How many READs and atomics it lets a peer have outstanding.
    pub max_reads: u8,
}

impl QpAddress {
    /// The address of another implementation's queue pair, which is taken to allow one READ.
    pub fn new(ip: IpAddr, qpn: Qpn, psn: Psn, mtu: Mtu) -> Self {
        Self { ip, qpn, psn, mtu, max_reads: 1 }
    }
}

impl fmt::Display for QpAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { ip, qpn, psn, mtu, max_reads } = self;
        write!(f, "ip={ip} qpn={} psn={} mtu={mtu} reads={max_reads}", qpn.get(), psn.get())
    }
}

impl FromStr for QpAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bits24 = |key| field(text, key).filter(|number: &u32| number >> 24 == 0);
        let parse = || {
            Some(Self {
                ip: field(text, "ip")?,
                qpn: Qpn::new(bits24("qpn")?),
                psn: Psn::new(bits24("psn")?),
                mtu: Mtu::new(field(text, "mtu")?)?,
                max_reads: field(text, "reads")?,
            })
        };
        parse().ok_or_else(|| not_a("queue pair address", text))
    }
}

/// A range of a peer's memory, with the key to it: `address=0 len=4096 key=3735928559`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteRegion {
    /// The first byte.
    pub address: u64,
    /// The number of bytes. It only informs: the peer checks every access against its own record.
    pub len: u64,
    /// The key.
    pub key: Key,
}

impl RemoteRegion {
    /// The part from `offset` on.
    #[inline]
    pub fn at(self, offset: u64) -> Self {
        Self {
            address: self.address.wrapping_add(offset),
            len: self.len.saturating_sub(offset),
            ..self
        }
    }
}

impl From<RemoteRegion> for roce::Remote {
    #[inline]
    fn from(RemoteRegion { address, key, .. }: RemoteRegion) -> Self {
        Self { address, key }
    }
}

impl fmt::Display for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "address={} len={} key={}", self.address, self.len, self.key.0)
    }
}

impl FromStr for RemoteRegion {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            Some(Self {
                address: field(text, "address")?,
                len: field(text, "len")?,
                key: Key(field(text, "key")?),
            })
        };
        parse().ok_or_else(|| not_a("remote region", text))
    }
}

/// The recipient of datagrams, from [`QueuePair::destination`](crate::QueuePair::destination).
#[derive(Clone, Debug)]
pub struct Destination {
    pub(super) handle: Handle,
    pub(super) inner: roce::Destination,
}

/// Fields that we do not know are skipped, so that later versions can add some.
pub(crate) fn field<T: FromStr>(text: &str, key: &str) -> Option<T> {
    let mut pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.find(|pair| pair.0 == key)?.1.parse().ok()
}

pub(crate) fn not_a(kind: &str, text: &str) -> Error {
    let start: String = text.chars().take(80).collect();
    Error::Handshake(format!(
        "{start:?} is not an anyrdma {kind}; check that the other end is the right program"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_forms_are_stable_and_tolerate_new_fields() {
        let text = "ip=2001:db8::1 qpn=65536 psn=7 mtu=1024 reads=1";
        let address = QpAddress::new(
            "2001:db8::1".parse().unwrap(),
            Qpn::new(65536),
            Psn::new(7),
            Mtu::new(1024).unwrap(),
        );
        assert_eq!(address.to_string(), text);
        assert_eq!(format!("later=1 {text}\r\n").parse::<QpAddress>().unwrap(), address);

        let region = RemoteRegion { address: 8, len: 4096, key: Key(9) };
        assert_eq!(region.to_string(), "address=8 len=4096 key=9");
        assert_eq!(region.to_string().parse::<RemoteRegion>().unwrap(), region);
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "GET / HTTP/1.1",
            "ip=::1 qpn=16777216 psn=0 mtu=1024 reads=1",
            "ip=::1 qpn=1 psn=0 mtu=1500 reads=1",
        ] {
            assert!(text.parse::<QpAddress>().is_err(), "{text}");
        }
    }
}
