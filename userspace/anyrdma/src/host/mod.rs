//! What the kernel knows: interfaces, routes and neighbours.

mod changes;
pub(crate) mod ethtool;
mod interface;
mod neighbour;
mod netlink;
mod route;
mod xdp_features;

pub(crate) use changes::{Change, Changes};
pub(crate) use interface::{Interface, is_link_local};
pub(crate) use neighbour::Neighbour;
pub(crate) use netlink::Netlink;
pub(crate) use route::{hop_toward, hosts_toward, is_local, lock, next_hop};
pub(crate) use xdp_features::XdpFeatures;
