//! Frames built by hand and put straight on the wire: what XDP steers, and what is dropped.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};

use anyrdma::{Endpoint, Mtu, Psn, QpAddress, Qpn, Region, Service};
use anyrdma_lab::Pair;
use anyrdma_netns_tests::*;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::roce::{Header, Operation, Outgoing, Position, Reth};
use rustix::net::{AddressFamily, SendFlags, SocketType};

/// Host A sends raw frames to a connected queue pair on host B.
struct Rig {
    pair: Pair,
    wire: OwnedFd,
    endpoint: Endpoint,
    end: End,
    memory: Region,
    addresses: (IpAddr, IpAddr),
}

pub(crate) fn raw_socket() -> OwnedFd {
    let socket = rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    // SAFETY: zeros are a valid `sockaddr_ll`, and both pointers outlive their calls.
    let bound = unsafe {
        let mut address: libc::sockaddr_ll = std::mem::zeroed();
        (address.sll_family, address.sll_ifindex) =
            (libc::AF_PACKET as u16, libc::if_nametoindex(c"eth0".as_ptr()) as i32);
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32)
    };
    assert_eq!(bound, 0, "{}", io::Error::last_os_error());
    socket
}

impl Rig {
    fn new(ipv6: bool) -> Self {
        let pair = pair();
        ip(&pair.b.namespace, "link set eth0 address 02:02:02:02:02:02");
        let addresses = if ipv6 { (pair.a.ipv6, pair.b.ipv6) } else { (pair.a.ipv4, pair.b.ipv4) };
        let endpoint = open(&pair.b);
        let mut end = End::new(&endpoint, |_| {});
        end.qp.bind(addresses.1).unwrap();
        end.qp
            .connect(&QpAddress::new(
                addresses.0,
                Qpn::new(17),
                Psn::new(0),
                Mtu::new(1024).unwrap(),
            ))
            .unwrap();
        Self {
            wire: pair.a.namespace.run(raw_socket).unwrap(),
            memory: end.region(&[0; 8]),
            pair,
            endpoint,
            end,
            addresses,
        }
    }

    /// The first request of the connection: a WRITE of eight ones.
    fn frame(&self, to: IpAddr, qpn: Qpn) -> Vec<u8> {
        let target = Some(Reth { address: 0, key: self.memory.remote().key, len: 8 });
        let header = Header::new(
            Service::Rc,
            qpn,
            Psn::new(0),
            Operation::Write { position: Position::Only, target, immediate: None },
        );
        let envelope = Envelope::new(([4; 6], self.addresses.0), ([2; 6], to)).unwrap();
        let outgoing = Outgoing::new(&envelope, &header, 8);
        let mut frame = vec![0; outgoing.frame_len()];
        let Ok(()) = outgoing.emit(
            &mut frame.as_mut_slice().into(),
            Marking { source_port: 1, traffic_class: 0 },
            |payload| {
                payload.fill(1);
                Ok::<_, Infallible>(())
            },
        );
        frame
    }

    fn valid_frame(&self) -> Vec<u8> {
        self.frame(self.addresses.1, self.end.qp.address().qpn)
    }

    fn udp_offset(&self) -> usize {
        if self.addresses.0.is_ipv4() { 34 } else { 54 }
    }

    fn send(&self, frame: &[u8]) {
        rustix::net::send(&self.wire, frame, SendFlags::empty()).unwrap();
    }

    fn counter(&self, name: &str) -> u64 {
        self.endpoint.counters().iter().find(|counter| counter.0 == name).unwrap().1
    }

    #[track_caller]
    fn assert_counted_as(&self, name: &str, frame: &[u8]) {
        let before = self.counter(name);
        self.send(frame);
        eventually(&format!("{name} goes up"), || self.counter(name) > before);
        assert_eq!(self.memory.to_vec(), [0; 8]);
    }
}

fn patched(frame: &[u8], offset: usize, bytes: &[u8]) -> Vec<u8> {
    [&frame[..offset], bytes, &frame[offset + bytes.len()..]].concat()
}

fn tagged(frame: &[u8]) -> Vec<u8> {
    [&frame[..12], &[0x81, 0, 0x60, 100], &frame[12..]].concat()
}

#[test]
fn bad_packets_are_dropped_and_counted_and_a_good_one_still_works() {
    for rig in [false, true].map(Rig::new) {
        let (frame, udp) = (rig.valid_frame(), rig.udp_offset());
        for len in udp + 8..frame.len() {
            rig.assert_counted_as("dropped_malformed", &frame[..len]);
        }
        for (offset, bytes, counter) in [
            (udp + 4, &[0, 7][..], "dropped_malformed"),
            (udp + 8, &[0x1F], "dropped_malformed"),
            (udp + 9, &[0x01], "dropped_malformed"),
            (udp + 36, &[2], "dropped_bad_icrc"),
            (udp, &[0, 2], "dropped_bad_icrc"),
            (udp + 2, &4792u16.to_be_bytes(), "dropped_unsupported"),
        ] {
            rig.assert_counted_as(counter, &patched(&frame, offset, bytes));
        }
        rig.assert_counted_as(
            "dropped_unknown_qp",
            &rig.frame(rig.addresses.1, Qpn::new(0x12_3456)),
        );
        rig.send(&tagged(&frame));
        eventually("the tagged WRITE lands", || rig.memory.to_vec() == [1; 8]);
    }
}

#[test]
fn frames_that_are_not_ours_are_left_to_the_kernel() {
    for rig in [false, true].map(Rig::new) {
        let (frame, udp, is_ipv4) =
            (rig.valid_frame(), rig.udp_offset(), rig.addresses.0.is_ipv4());
        let elsewhere = if is_ipv4 { "198.18.0.9" } else { "2001:2::9" };
        let mut others = vec![
            rig.frame(elsewhere.parse().unwrap(), rig.end.qp.address().qpn),
            tagged(&tagged(&frame)),
            patched(&frame, if is_ipv4 { 23 } else { 20 }, &[6]),
            patched(&frame, udp + 2, &4790u16.to_be_bytes()),
            frame[..udp + 3].to_vec(),
        ];
        // Options, a first fragment and a later one.
        others.extend(
            [(14, 0x46), (20, 0x20), (21, 1)]
                .iter()
                .filter(|_| is_ipv4)
                .map(|&(offset, byte)| patched(&frame, offset, &[byte])),
        );
        others.iter().for_each(|other| rig.assert_counted_as("xdp_passed", other));

        let socket =
            rig.pair.b.namespace.run(|| UdpSocket::bind((rig.addresses.1, 4793))).unwrap().unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        rig.pair
            .a
            .namespace
            .run(|| {
                UdpSocket::bind((rig.addresses.0, 4791))?.send_to(b"hello", (rig.addresses.1, 4793))
            })
            .unwrap()
            .unwrap();
        assert_eq!(socket.recv(&mut [0; 9]).unwrap(), 5);
        assert_eq!(rig.counter("xdp_redirected"), 0);
    }
}

#[test]
fn a_frame_longer_than_any_packet_is_dropped_and_counted() {
    let pair = pair_with(|wiring| wiring.mtu = 16_000);
    let endpoint = open(&pair.b);
    // The ones make it a packet for the first process on the host.
    let send = || UdpSocket::bind("0.0.0.0:0")?.send_to(&[1; 15_000], (pair.b.ipv4, 4791));
    for count in 1..=40 {
        pair.a.namespace.run(send).unwrap().unwrap();
        eventually("it is counted", || endpoint.counters().link.dropped_malformed == count);
    }
}
