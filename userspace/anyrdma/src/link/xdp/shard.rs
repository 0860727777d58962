//! The threads that share an endpoint's queues.
//!
//! A shard does what costs most and needs no connection: it checks the ICRC of what its queues
//! receive, and makes the system calls that transmit. Buffers cross to and from the engine through
//! lock-free queues, uncopied. So one connection's packets use as many shards as its paths do.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyrdma_protocol::wire::ip::Datagram;
use crossbeam_queue::ArrayQueue;
use rustix::event::{PollFd, PollFlags};
use xsk_rs::{FrameDesc, Umem};

use super::batch::{Batch, contents, ends_frame};
use super::rings::{ReceiveRing, TransmitRing};
use super::transmitter::FRAMES;
use crate::Config;
use crate::helper::{self, Flag, Helper};
use crate::link::inlet::has_valid_icrc;

/// Among the options of a frame's first buffer: its ICRC is right. The kernel never reads those back.
pub(super) const VERIFIED: u32 = 1 << 31;
/// A shard looks this long for more work, because waking it costs the waker too.
const LINGER: Duration = Duration::from_micros(50);
/// How soon it tries again with an interface that has taken nothing.
const RETRY: Duration = Duration::from_millis(1);

/// Buffers on their way between a shard and the engine.
pub(super) struct Crossing {
    /// It has a place for each of its socket's.
    buffers: ArrayQueue<FrameDesc>,
    /// The taker's, who lowers it only to sleep.
    flag: Arc<Flag>,
    /// Transmit buffers that have been given here, and that the kernel has yet to take.
    unsent: AtomicU32,
}

impl Crossing {
    fn new(capacity: u32, flag: &Arc<Flag>) -> Arc<Self> {
        let buffers = ArrayQueue::new(capacity as usize);
        Arc::new(Self { buffers, flag: Arc::clone(flag), unsent: AtomicU32::new(0) })
    }

    fn give(&self, buffers: &[FrameDesc]) {
        if !buffers.is_empty() {
            buffers.iter().for_each(|&buffer| _ = self.buffers.push(buffer));
            self.flag.raise();
        }
    }

    #[inline]
    pub(super) fn fetch(&self, buffers: &mut [FrameDesc]) -> usize {
        buffers.iter_mut().map_while(|place| self.buffers.pop().map(|next| *place = next)).count()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.buffers.is_empty()
    }

    /// Has the shard transmit `buffers`. Returns how many the kernel has yet to take, these included.
    pub(super) fn send(&self, buffers: &[FrameDesc]) -> u32 {
        let count = buffers.len() as u32;
        let unsent = self.unsent.fetch_add(count, Ordering::Relaxed) + count;
        self.give(buffers);
        unsent
    }
}

struct Shard {
    flag: Arc<Flag>,
    inbound: Vec<(ReceiveRing, Umem, Batch, Arc<Crossing>)>,
    outbound: Vec<(TransmitRing, Batch, Arc<Crossing>)>,
}

/// Deals rings out to shards that have yet to start. With one thread, it leaves them to the engine.
pub(super) struct Dealer {
    shards: Vec<Shard>,
    arrivals: Arc<Flag>,
    /// How many receive rings have been dealt.
    dealt: usize,
}

/// The running threads.
pub(super) struct Shards {
    _threads: Vec<Helper>,
    /// Raised when they have frames for the engine.
    pub(super) arrivals: Arc<Flag>,
}

/// A ring, or the way to the shard that has it.
pub(super) enum Held<R> {
    Here(R),
    ByShard(Arc<Crossing>),
}

impl Dealer {
    pub(super) fn new(threads: u16) -> io::Result<Self> {
        let shard = |_| {
            Ok(Shard { flag: Arc::new(Flag::new()?), inbound: Vec::new(), outbound: Vec::new() })
        };
        let shards = (0..threads).filter(|_| threads > 1).map(shard).collect::<io::Result<_>>()?;
        Ok(Self { shards, arrivals: Arc::new(Flag::new()?), dealt: 0 })
    }

    /// The next queue's receive ring, which has so many `buffers`.
    pub(super) fn deal(
        &mut self,
        ring: ReceiveRing,
        umem: &Umem,
        buffers: u32,
    ) -> Held<ReceiveRing> {
        self.dealt += 1;
        let crossing =
            Crossing::new(if self.shards.is_empty() { 1 } else { buffers }, &self.arrivals);
        let Some(shard) = self.latest() else { return Held::Here(ring) };
        shard.inbound.push((ring, umem.clone(), Batch::new(), Arc::clone(&crossing)));
        Held::ByShard(crossing)
    }

    /// The same queue's transmit ring.
    pub(super) fn deal_along(&mut self, ring: TransmitRing) -> Held<TransmitRing> {
        let Some(shard) = self.latest() else { return Held::Here(ring) };
        let crossing = Crossing::new(FRAMES, &shard.flag);
        shard.outbound.push((ring, Batch::new(), Arc::clone(&crossing)));
        Held::ByShard(crossing)
    }

    fn latest(&mut self) -> Option<&mut Shard> {
        let nth = (self.dealt - 1).checked_rem(self.shards.len())?;
        self.shards.get_mut(nth)
    }

    pub(super) fn start(mut self, config: &Config) -> io::Result<Option<Shards>> {
        if self.shards.len() > self.dealt {
            tracing::warn!(
                "{} threads share only {} receive queue(s), so fewer run; add queues with ethtool -L",
                self.shards.len(),
                self.dealt
            );
            self.shards.truncate(self.dealt);
        }
        let start = |(nth, shard): (usize, Shard)| {
            let (cpu, spin) = (config.cpus.iter().cycle().nth(nth).copied(), config.spin);
            Helper::spawn(&format!("anyrdma-xdp-{nth}"), move |stop| {
                helper::pin(cpu.as_slice());
                shard.run(stop, spin);
            })
        };
        let threads =
            self.shards.into_iter().enumerate().map(start).collect::<io::Result<Vec<_>>>()?;
        Ok((!threads.is_empty()).then_some(Shards { _threads: threads, arrivals: self.arrivals }))
    }
}

impl Shards {
    pub(super) fn descriptor(&self) -> RawFd {
        self.arrivals.as_fd().as_raw_fd()
    }
}

#[allow(unsafe_code, reason = "buffers that are shared with the kernel")]
impl Shard {
    fn run(mut self, stop: &Flag, spin: bool) {
        let flag = Arc::clone(&self.flag);
        // SAFETY: the rings keep their sockets open until this returns.
        let sockets = self
            .inbound
            .iter()
            .map(|(ring, ..)| unsafe { BorrowedFd::borrow_raw(ring.descriptor()) });
        let sockets = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN));
        let mut sources = Vec::from_iter(sockets.chain([stop.source(), flag.source()]));
        let mut last_work = Instant::now();
        while !stop.is_raised() {
            if self.work() {
                last_work = Instant::now();
            } else if spin || last_work.elapsed() < LINGER {
                std::thread::yield_now();
            } else {
                flag.lower();
                if !self.work() {
                    let is_stuck = self.outbound.iter().any(|(ring, ..)| ring.unsent > 0);
                    helper::wait(&mut sources, is_stuck.then_some(RETRY));
                }
            }
        }
    }

    /// Returns whether there was any.
    fn work(&mut self) -> bool {
        let mut moved = 0;
        for (ring, batch, crossing) in &mut self.outbound {
            let mut waiting = ring.unsent;
            let given = batch.pass(
                |buffers| crossing.fetch(buffers),
                |buffers| {
                    waiting += buffers.len() as u32;
                    // SAFETY: the engine gives only this socket's buffers, and waits for their completion.
                    unsafe { ring.send(buffers) }
                },
            );
            if given == 0 && waiting > 0 {
                // SAFETY: there are none.
                unsafe { ring.send(&[]) }
            }
            if waiting > ring.unsent {
                crossing.unsent.fetch_sub(waiting - ring.unsent, Ordering::Relaxed);
                moved += 1;
            }
            moved += given;
        }
        for (ring, umem, batch, crossing) in &mut self.inbound {
            let verify = |buffers: &mut [FrameDesc]| {
                for frame in buffers.split_inclusive_mut(ends_frame) {
                    // SAFETY: the kernel has handed them over, and the engine has yet to get them.
                    let datagram = Datagram::parse_ethernet(unsafe { contents(umem, frame) });
                    if datagram.is_ok_and(|datagram| has_valid_icrc(&datagram)) {
                        frame[0].set_options(frame[0].options() | VERIFIED);
                    }
                }
                crossing.give(buffers);
            };
            moved += batch.pass(|buffers| ring.fetch(buffers), verify);
        }
        moved > 0
    }
}
