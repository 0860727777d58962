//! Gathers packets into bursts, each of which the kernel takes in one call and then segments.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use anyrdma_protocol::Instant;
use anyrdma_protocol::memory::Fault;
use anyrdma_protocol::roce::Transmit;
use anyrdma_protocol::wire::ChunksMut;
use anyrdma_protocol::wire::ip::{Envelope, Marking};
use anyrdma_protocol::wire::roce::{Bth, Mtu, Run};
use anyrdma_protocol::wire::ub;
use rustix::io::Errno;

use super::socket::{Headers, Socket};
use crate::capture::Capture;
use crate::host::Interface;
use crate::link::{Detours, Outline, Packet};
use crate::memory::{HostMemory, is_made_of_crc_blocks};

/// What every kernel with GSO takes in one call.
const MAX_SEGMENTS: u16 = 64;
const MAX_BURST_BYTES: usize = 65_487;
const MAX_BURSTS: usize = 256;
/// The ICRC covers headers that we do not send. They are built over the bytes before a packet.
/// The kernel copies a burst quicker from an aligned place.
const HEADROOM: usize = Envelope::MAX_LEN.next_multiple_of(16);
const BUFFER: usize = 256 << 10;
const MAX_PACKET: usize = (Mtu::MAX.bytes() + ub::OVERHEAD) as usize;
/// The BTH, an immediate or a key, padding and the ICRC.
const TAIL_OVERHEAD: usize = Bth::LEN + 4 + 3 + 4;
/// A socket that takes nothing for this long has filled up with packets for a dead neighbour.
const STALL_TIMEOUT: Duration = Duration::from_millis(20);

/// How many datagrams of `len` bytes make a full burst.
pub(super) fn full_burst(len: u32) -> u16 {
    (MAX_BURST_BYTES / len as usize).min(MAX_SEGMENTS.into()) as u16
}

#[derive(Clone, Copy)]
struct Burst {
    socket: usize,
    port: u16,
    /// A burst stays whole up to the receiving socket, so it must be for one process.
    slot: u8,
    headers: Headers,
    start: usize,
    len: usize,
    segments: u16,
}

pub(super) struct Transmitter {
    /// With their ports.
    sockets: Vec<(Socket, u16)>,
    /// The index of each interface. Link-local peers are on the first.
    rails: Vec<u32>,
    pub(super) detours: Detours,
    max_segments: u16,
    buffer: Box<[u8]>,
    used: usize,
    bursts: VecDeque<Burst>,
    stuck_since: Vec<Option<Instant>>,
    pub(super) refused: u64,
    pub(super) stalled: u64,
    last_error: Option<Errno>,
}

impl Transmitter {
    pub(super) fn open(rails: &[Interface], source_ports: u16) -> io::Result<Self> {
        let sockets: Vec<_> = (0..source_ports.clamp(1, 256))
            .map(|_| Socket::for_sending())
            .collect::<io::Result<_>>()?;
        for (socket, _) in &sockets {
            // Nothing reads these, so strangers must not fill them.
            socket.size_receive_buffer(Some(0))?;
        }
        Ok(Self {
            max_segments: if sockets[0].0.can_segment() { MAX_SEGMENTS } else { 1 },
            stuck_since: vec![None; sockets.len()],
            sockets,
            rails: rails.iter().map(|rail| rail.index).collect(),
            detours: Detours::default(),
            buffer: vec![0; BUFFER].into(),
            used: HEADROOM,
            bursts: VecDeque::with_capacity(MAX_BURSTS),
            refused: 0,
            stalled: 0,
            last_error: None,
        })
    }

    pub(super) fn source_port(&self, path: usize) -> u16 {
        self.sockets[path % self.sockets.len()].1
    }

    /// A full burst leaves before the next is begun, which a batch's end would cut in two.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        let is_full = |burst: &Burst| burst.len + burst.headers.segment > MAX_BURST_BYTES;
        self.can_stage() && !self.bursts.back().is_some_and(is_full)
    }

    /// A full burst may still take a short last segment, which saves that a call of its own.
    #[inline]
    pub(super) fn has_room_for_tail(&self, payload_len: u32) -> bool {
        let fits =
            |burst: &Burst| burst.len + payload_len as usize + TAIL_OVERHEAD <= MAX_BURST_BYTES;
        self.can_stage() && self.bursts.back().is_some_and(fits)
    }

    #[inline]
    fn can_stage(&self) -> bool {
        self.used + MAX_PACKET <= BUFFER && self.bursts.len() < MAX_BURSTS
    }

    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        !self.bursts.is_empty()
    }

    #[inline]
    pub(super) fn stage(
        &mut self,
        envelope: &Envelope,
        packet: &impl Packet,
        capture: &mut Capture,
    ) -> Result<(), Fault> {
        let Outline { port, slot, path, traffic_class, frame_len } = packet.outline(envelope);
        let (start, len) = (self.used, frame_len - envelope.header_len());
        let (source, destination) = envelope.addresses();
        // GRO would join packets for two processes again, unless some header field tells them apart.
        let hop_limit = slot.saturating_add(64);
        let mut alone = Burst {
            socket: usize::from(path.0) % self.sockets.len(),
            port,
            slot,
            headers: Headers {
                traffic_class,
                hop_limit,
                segment: len,
                ..Headers::between(source, destination)
            },
            start,
            len,
            segments: 1,
        };
        if let (Some(packet), Some(last)) = (packet.as_roce(), self.bursts.back())
            && packet.may_hitch
            && last.takes(&Burst { socket: last.socket, ..alone })
        {
            alone.socket = last.socket;
        }
        let joined = self
            .bursts
            .back_mut()
            .filter(|last| last.segments < self.max_segments && last.takes(&alone));
        let ip_id = joined.as_ref().map_or(0, |last| last.segments);
        let marking = Marking { source_port: self.sockets[alone.socket].1, traffic_class };

        let mut covered = [0; HEADROOM];
        covered.copy_from_slice(&self.buffer[start - HEADROOM..start]);
        let mut frame =
            ChunksMut::from(&mut self.buffer[start - envelope.header_len()..start + len]);
        let built = packet.emit(envelope, ip_id, marking, &mut frame);
        if built.is_ok() {
            capture.record(frame.as_chunks());
        }
        self.buffer[start - HEADROOM..start].copy_from_slice(&covered);
        built?;

        self.used += len;
        match joined {
            Some(last) => (last.len, last.segments) = (last.len + len, last.segments + 1),
            None => self.bursts.push_back(alone),
        }
        Ok(())
    }

    /// Adds as much of a run to the last burst as that takes, and says how many packets. The
    /// packet before them must be its last.
    pub(super) fn extend(
        &mut self,
        envelope: &Envelope,
        mut packet: Transmit<'_>,
        count: u32,
    ) -> Result<u32, Fault> {
        let Some(burst) = self.bursts.back_mut() else { return Ok(0) };
        let run = Run {
            envelope,
            source_port: self.sockets[burst.socket].1,
            ip_id: burst.segments,
            bth: packet.header.bth,
            payload_len: packet.payload.len(),
        };
        let len = run.datagram_len();
        if (burst.headers.segment, burst.len) != (len, len * usize::from(burst.segments)) {
            return Ok(0);
        }
        let room = (MAX_BURST_BYTES - burst.len).min(BUFFER - self.used) / len;
        let count =
            room.min(count as usize).min(self.max_segments.saturating_sub(burst.segments).into());
        let out = &mut self.buffer[self.used..][..count * len];
        let mut next_payload = || {
            let payload = packet.payload;
            packet.advance();
            payload
        };
        if is_made_of_crc_blocks(run.payload_len) {
            run.emit_with_crc(out, |part, crc| {
                HostMemory.read_with_crc(next_payload(), part, crc)
            })?;
        } else {
            run.emit(out, |part| next_payload().read(&HostMemory, part))?;
        }
        (burst.len, burst.segments) = (burst.len + count * len, burst.segments + count as u16);
        self.used += count * len;
        Ok(count as u32)
    }

    #[inline]
    pub(super) fn flush(&mut self, now: Instant) {
        while let Some(&burst) = self.bursts.front() {
            let bytes = &self.buffer[burst.start..][..burst.len];
            let hop = self.detours.hop(burst.headers.destination, burst.socket);
            let headers =
                Headers { interface: hop.map_or(0, |hop| self.rails[hop.rail]), ..burst.headers };
            match self.sockets[burst.socket].0.send(bytes, &headers, (burst.port, self.rails[0])) {
                Ok(()) => self.stuck_since[burst.socket] = None,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    if now - *self.stuck_since[burst.socket].get_or_insert(now) < STALL_TIMEOUT {
                        return;
                    }
                    self.stalled += u64::from(burst.segments);
                }
                Err(error) => self.note_refusal(&burst, &error),
            }
            self.bursts.pop_front();
        }
        self.used = HEADROOM;
    }

    /// The packets are lost, like any that the network drops.
    #[cold]
    fn note_refusal(&mut self, burst: &Burst, error: &io::Error) {
        self.refused += u64::from(burst.segments);
        let errno = Errno::from_io_error(error);
        if errno == Some(Errno::IO) && burst.segments > 1 {
            tracing::info!(
                "the route to {} takes no GSO, so packets now go one by one",
                burst.headers.destination
            );
            self.max_segments = 1;
        } else if std::mem::replace(&mut self.last_error, errno) != errno {
            let advice = match errno {
                Some(Errno::PERM) => {
                    &format!("let UDP port {} out through this host's firewall", burst.port)
                }
                Some(Errno::MSGSIZE) => {
                    "an MTU on the way is too small: raise it, or lower the mtu setting at both ends"
                }
                _ => "check that the interface still has its address and its route",
            };
            tracing::warn!("cannot send to {}: {error}; {advice}", burst.headers.destination);
        }
    }
}

impl Burst {
    /// Whether `next`, a single packet, can be this burst's next segment.
    #[inline]
    fn takes(&self, next: &Self) -> bool {
        let segment = self.headers.segment;
        (self.socket, self.port, self.slot, self.headers)
            == (next.socket, next.port, next.slot, Headers { segment, ..next.headers })
            && self.len == segment * usize::from(self.segments)
            && next.len <= segment
            && self.len + next.len <= MAX_BURST_BYTES
    }
}
