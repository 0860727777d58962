//! What a manager reports.

use std::fmt;
use std::net::IpAddr;

use super::{Addresses, Id, Offer, Path, PrivateData, Reason};

/// Something that has happened to a connection or a listener.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A client has come to a listener.
    Request(Box<Request>),
    /// The server has accepted, and waits for our confirmation.
    Reply(Offer, PrivateData),
    /// A lookup has found its queue pair. Nothing follows.
    Resolved(Offer, PrivateData),
    /// The client has confirmed.
    Established,
    /// The peer has refused.
    Rejected(Reason, PrivateData),
    /// The peer could not be reached before the connection was established.
    Unreachable(Cause),
    /// Either end has disconnected, or the peer's process has gone.
    Disconnected,
    /// No packet of the connection is on its way any more, so its queue pair may be used again.
    Quiet,
}

/// A client's request. It must be accepted, rejected or closed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// The new connection.
    pub id: Id,
    /// Our address and the client's, as packets carry them.
    pub hosts: (IpAddr, IpAddr),
    /// The addresses as the application gave them.
    pub addresses: Addresses,
    /// Missing in a lookup, which is for UD.
    pub path: Option<Path>,
    /// The client's queue pair. A lookup says nothing of it.
    pub offer: Offer,
    /// The application's bytes.
    pub data: PrivateData,
}

/// Why a message did not get through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// Nothing came back.
    #[error(
        "nothing answers; check that the peer is running, and that UDP port 4791 is open both ways"
    )]
    Silence,
    /// The host answered that the port is closed.
    #[error(
        "its host says that UDP port 4791 is closed; start the server first, or open the port in its firewall"
    )]
    PortClosed,
    /// A firewall, here or on the way, said no.
    #[error("a firewall refuses UDP port 4791; open it both ways")]
    Prohibited,
    /// There is no way to the host.
    #[error("its host cannot be reached; check the address, and that the host and the link are up")]
    NoRoute,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::NO_RESOURCES => "it is out of resources",
            Self::TIMEOUT => "it gave up waiting",
            Self::NO_LISTENER => "nothing listens on that port; start the server first, and check the port",
            Self::WRONG_SERVICE => "its listener is for another kind of queue pair",
            Self::WRONG_MTU => "its MTU is smaller than ours; give both interfaces the same MTU, or lower the mtu setting here",
            Self::APPLICATION => "its application said no",
            Self(other) => return write!(f, "it gave reason {other} of the InfiniBand specification"),
        })
    }
}
