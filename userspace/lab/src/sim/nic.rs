//! What the simulator asks of a host's devices, in either protocol.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr};

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::{Fault, Source};
use anyrdma_protocol::wire::Chunks;

use super::progress::{Progress, ZEROS};
use crate::fabric::{self, Packet};
use crate::scenario::Setup;

/// What a packet takes besides its transport headers and payload: IPv4, UDP, the ICRC, and
/// Ethernet with its preamble, checksum and gap.
const FRAMING: usize = 20 + 8 + 4 + 38;
const FIRST_ADDRESS: u32 = 0x0A00_0000;

pub(super) const SILENCE: &str =
    "the peer does not answer in time; see that a path is left, or raise endpoint.timeout";

pub(super) type Fallible<T> = Result<T, Box<dyn Error>>;

pub(super) fn ip(host: u32) -> IpAddr {
    Ipv4Addr::from_bits(FIRST_ADDRESS + host).into()
}

pub(super) fn host_at(ip: IpAddr) -> u32 {
    if let IpAddr::V4(ip) = ip { ip.to_bits() - FIRST_ADDRESS } else { 0 }
}

/// A packet as its device has made it. Only a control packet's payload is carried.
#[derive(Debug)]
pub(super) struct Cargo<H> {
    pub(super) header: H,
    bytes: Vec<u8>,
}

pub(super) type Frame<H> = Packet<Cargo<H>>;

impl<H> Frame<H> {
    /// Its source port and marks are left to the caller.
    pub(super) fn new(
        (source, destination): (u32, u32),
        (header, header_len): (H, usize),
        mut payload: Source<'_>,
        is_control: bool,
    ) -> Result<Self, Fault> {
        let (len, mut bytes) = (payload.len(), vec![0; if is_control { payload.len() } else { 0 }]);
        payload.read(&Progress::default(), &mut bytes)?;
        Ok(Self {
            source,
            destination,
            source_port: 0,
            bytes: (FRAMING + header_len + len.next_multiple_of(4)) as u32,
            payload: len as u32,
            is_control,
            may_overtake: is_control && fabric::may_overtake(&bytes),
            traffic_class: 0,
            cci: None,
            cargo: Cargo { header, bytes },
        })
    }

    pub(super) fn contents(&self) -> Chunks<'_> {
        if self.is_control {
            self.cargo.bytes[..].into()
        } else {
            ZEROS[..self.payload as usize].into()
        }
    }
}

pub(super) trait Nic: Sized {
    type Header;
    /// One end of a flow.
    type Connection: Copy;

    /// It will have at most `requests` unfinished at once.
    fn new(setup: &Setup, host: u32, seed: u64, requests: u32) -> Fallible<Self>;

    /// Connects two hosts, with the setup's `nth` algorithm. Returns the end of the first.
    fn connect(
        setup: &Setup,
        ends: [&mut Self; 2],
        nth: usize,
        depth: u32,
    ) -> Fallible<Self::Connection>;

    /// Posts a WRITE or a READ of a flow's memory.
    fn post(
        &mut self,
        connection: Self::Connection,
        flow: usize,
        bytes: u32,
        is_read: bool,
    ) -> Fallible<()>;

    /// The next request that has finished: its flow, and why it has failed, if it has.
    fn poll_completion(&mut self) -> Option<(usize, Option<String>)>;

    fn handle_packet(&mut self, now: Instant, frame: &Frame<Self::Header>, memory: &mut Progress);

    fn poll_timeout(&self) -> Option<Instant>;

    /// Runs the timers, and sends all that is owed. Of data it sends one packet, if the link `has_room`.
    fn poll(&mut self, now: Instant, has_room: bool, out: &mut Vec<Frame<Self::Header>>);

    /// The congestion window in packets.
    fn window(&mut self, now: Instant, connection: Self::Connection) -> Option<u32>;

    fn retransmits(&self) -> u64;
}
