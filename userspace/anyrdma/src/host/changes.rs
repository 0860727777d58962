//! The kernel's announcements of changed links, addresses, routes and neighbours.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use libc::{RTM_DELADDR, RTM_DELLINK, RTM_DELNEIGH, RTM_NEWADDR, RTM_NEWLINK, RTM_NEWNEIGH};
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use crate::fork::Private;

/// How much may have changed. The greater includes the less.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Change {
    Neighbours,
    Anything,
}

pub(crate) struct Changes(Private);

impl Changes {
    pub(crate) fn subscribe() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = Private::new(|| {
            net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)
        })?;
        let groups = libc::RTMGRP_LINK
            | libc::RTMGRP_NEIGH
            | libc::RTMGRP_IPV4_IFADDR
            | libc::RTMGRP_IPV6_IFADDR
            | libc::RTMGRP_IPV4_ROUTE
            | libc::RTMGRP_IPV6_ROUTE;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// Reads what has come, and says what it means for the interfaces that `is_ours` knows by index.
    pub(crate) fn take(&self, is_ours: impl Fn(u32) -> bool) -> Option<Change> {
        let mut greatest = None;
        for _ in 0..4096 {
            // The header, and the index that links, addresses and neighbours all have at one place.
            let mut start = [0; 24];
            let change = match net::recv(&self.0, &mut start, RecvFlags::empty()) {
                Ok(_) => {
                    let [_, _, _, _, a, b, .., c, d, e, f] = start;
                    let if_ours =
                        |change| is_ours(u32::from_ne_bytes([c, d, e, f])).then_some(change);
                    match u16::from_ne_bytes([a, b]) {
                        RTM_NEWNEIGH | RTM_DELNEIGH => if_ours(Change::Neighbours),
                        RTM_NEWLINK | RTM_DELLINK | RTM_NEWADDR | RTM_DELADDR => {
                            if_ours(Change::Anything)
                        }
                        _ => Some(Change::Anything),
                    }
                }
                // Some were lost.
                Err(Errno::NOBUFS) => Some(Change::Anything),
                Err(_) => break,
            };
            greatest = greatest.max(change);
        }
        greatest
    }
}

impl AsFd for Changes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
