//! anyrdma against itself, the kernel and Wireshark, across real network namespaces.

mod api;
mod bad_packets;
mod connections;
mod diagnostics;
mod dissector;
mod extension;
mod lifecycle;
mod progress;
mod shm;
mod shm_damage;
mod transfers;
mod udp;
mod unified_bus;
mod wireshark;
