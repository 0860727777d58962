//! What the kernel knows: interfaces, routes and neighbours.

mod channels;
mod interface;
mod netlink;
mod route;

pub(crate) use interface::Interface;
pub(crate) use netlink::Netlink;
pub(crate) use route::next_hop;
