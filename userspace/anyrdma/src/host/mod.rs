//! What the kernel knows: interfaces, routes and neighbours.

mod ethtool;
mod interface;
mod netlink;
mod route;

pub(crate) use interface::{Interface, is_link_local};
pub(crate) use netlink::Netlink;
pub(crate) use route::{hosts_toward, is_local, next_hop};
