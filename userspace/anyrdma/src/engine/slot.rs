//! The number that keeps one endpoint's queue pair numbers apart from every other's on the host.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use anyrdma_protocol::roce;

use crate::{Error, Result};

/// Slot 0 holds the well-known queue pairs, and slot 255 the multicast one.
const LAST: u8 = 254;

/// An abstract socket name is the claim: it is per network namespace, and dies with its process.
pub(super) struct Slot {
    pub(super) number: u8,
    _claim: UnixDatagram,
}

impl Slot {
    pub(super) fn claim() -> Result<Self> {
        for number in 1..=LAST {
            let name = SocketAddr::from_abstract_name(format!("anyrdma/slot/{number}"));
            match name.and_then(|name| UnixDatagram::bind_addr(&name)) {
                Ok(claim) => return Ok(Self { number, _claim: claim }),
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                Err(error) => return Err(Error::system("claim a slot")(error)),
            }
        }
        let what = "endpoints in one network namespace";
        Err(roce::Error::Limit { what, asked: u64::from(LAST) + 1, limit: LAST.into() }.into())
    }
}
