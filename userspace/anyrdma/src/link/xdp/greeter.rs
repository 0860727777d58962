//! Answers ARP, neighbour solicitations and pings for addresses that the kernel does not have.
//!
//! smoltcp only answers here. An echo goes back to the MAC address that its request came from, so no
//! route or neighbour is needed, and a router on the way makes no difference.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use anyrdma_protocol::wire::Chunks;
use smoltcp::iface::{Config, Interface as Stack, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, HardwareAddress, IpCidr};

use crate::host::Interface;
use crate::link::udp::Socket;

const ETHERNET_HEADER: usize = 14;

pub(super) struct Greeter {
    mac: [u8; 6],
    neighbours: Stack,
    echoes: Stack,
    /// It has the interface take the multicast in which solicitations come.
    _membership: Socket,
}

impl Greeter {
    pub(super) fn new(interface: &Interface) -> io::Result<Self> {
        let membership = Socket::open()?;
        for ip in &interface.addresses {
            if let IpAddr::V6(ip) = ip {
                let group = Ipv6Addr::new(0xFF02, 0, 0, 0, 0, 1, 0xFF00, 0).to_bits()
                    | ip.to_bits() & 0xFF_FFFF;
                rustix::net::sockopt::set_ipv6_add_membership(
                    &membership,
                    &group.into(),
                    interface.index,
                )?;
            }
        }
        let stack = |medium, hardware| {
            let mut nothing = Exchange { medium, request: None, reply: Vec::new() };
            let mut stack = Stack::new(Config::new(hardware), &mut nothing, Instant::ZERO);
            // With no prefix, whoever asks is on the link.
            let networks = interface.addresses.iter().map(|&ip| IpCidr::new(ip.into(), 0));
            stack.update_ip_addrs(|all| networks.for_each(|network| _ = all.push(network)));
            stack
        };
        Ok(Self {
            mac: interface.mac,
            neighbours: stack(Medium::Ethernet, EthernetAddress(interface.mac).into()),
            echoes: stack(Medium::Ip, HardwareAddress::Ip),
            _membership: membership,
        })
    }

    pub(super) fn set_mac(&mut self, mac: [u8; 6]) {
        self.mac = mac;
        self.neighbours.set_hardware_addr(EthernetAddress(mac).into());
    }

    /// `None` unless it is ARP or ICMP, and then the frame to send back, which may be empty.
    #[inline]
    pub(super) fn answer(&mut self, frame: Chunks<'_>) -> Option<Vec<u8>> {
        let head = frame.head();
        let is_solicitation = match (head.get(12..ETHERNET_HEADER)?, head.get(20)?, head.get(23)?) {
            ([0x08, 0x06], ..) => true,
            ([0x08, 0x00], _, 1) => false,
            ([0x86, 0xDD], 58, _) => head.get(54) == Some(&135),
            _ => return None,
        };
        let frame = frame.to_vec();
        if is_solicitation {
            return Some(ask(&mut self.neighbours, Medium::Ethernet, &frame));
        }
        let (header, packet) = frame.split_at(ETHERNET_HEADER);
        Some(match ask(&mut self.echoes, Medium::Ip, packet) {
            nothing if nothing.is_empty() => nothing,
            reply => [&header[6..12], &self.mac, &header[12..], &reply].concat(),
        })
    }
}

fn ask(stack: &mut Stack, medium: Medium, request: &[u8]) -> Vec<u8> {
    let mut exchange = Exchange { medium, request: Some(request), reply: Vec::new() };
    stack.poll_ingress_single(Instant::ZERO, &mut exchange, &mut SocketSet::new(&mut [][..]));
    exchange.reply
}

/// A device that has one packet, and takes one.
struct Exchange<'a> {
    medium: Medium,
    request: Option<&'a [u8]>,
    reply: Vec<u8>,
}

struct Request<'a>(&'a [u8]);
struct Reply<'a>(&'a mut Vec<u8>);

impl Device for Exchange<'_> {
    type RxToken<'a>
        = Request<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Reply<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Request<'_>, Reply<'_>)> {
        Some((Request(self.request.take()?), Reply(&mut self.reply)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Reply<'_>> {
        None
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        // An echo is no longer than its request, which has fitted.
        (capabilities.medium, capabilities.max_transmission_unit) = (self.medium, u16::MAX.into());
        capabilities
    }
}

impl RxToken for Request<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for Reply<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.0.resize(len, 0);
        write(self.0)
    }
}
