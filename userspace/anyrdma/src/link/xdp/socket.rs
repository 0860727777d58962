//! Opens the AF_XDP socket of one queue, with packet buffers (a UMEM) of its own.

#![allow(unsafe_code, reason = "buffers that are shared with the kernel")]

use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use rustix::io::{FdFlags, fcntl_setfd};
use xsk_rs::config::{BindFlags, FrameSize, LibxdpFlags, QueueSize, SocketConfig, UmemConfig};
use xsk_rs::{CompQueue, FillQueue, FrameDesc, Socket, Umem};

use super::rings::{ReceiveRing, TransmitRing};
use super::shard::Dealer;
use super::{Receiver, Transmitter, XdpMode, transmitter};
use crate::error::os_error;
use crate::link::RECEIVE_BATCH;
use crate::link::udp::set_option;
use crate::memory::mappings;

/// The bytes of each buffer.
#[derive(Clone, Copy)]
pub(super) struct BufferSize(pub(super) u32);

impl BufferSize {
    /// A page, or half of one where that will do: a ring's lap then misses the TLB far less.
    pub(super) fn for_mtu(mtu: u32) -> Self {
        Self(if mtu <= 1500 { 2048 } else { 4096 })
    }

    /// The kernel keeps the first 256 bytes.
    pub(super) fn capacity(self) -> usize {
        self.0 as usize - 256
    }
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) mode: XdpMode,
    pub(super) multi_buffer: bool,
    pub(super) buffer_size: BufferSize,
    pub(super) ring_frames: u32,
    /// The first so many queues also transmit.
    pub(super) senders: u32,
    pub(super) busy_polls: bool,
}

/// A bound socket.
pub(super) struct Queue {
    umem: (Umem, BufferSize),
    inbound: ((ReceiveRing, FillQueue), Vec<FrameDesc>),
    outbound: Option<((TransmitRing, CompQueue), Vec<FrameDesc>)>,
}

impl Queue {
    pub(super) fn descriptor(&self) -> RawFd {
        self.inbound.0.0.descriptor()
    }

    pub(super) fn put_to_work(self, dealer: &mut Dealer) -> (Receiver, Option<Transmitter>) {
        let Self { umem, inbound: (rings, frames), outbound } = self;
        // SAFETY: all rings and frames are this UMEM's, and each frame goes to one owner.
        unsafe {
            let receiver = Receiver::new(umem.clone(), rings, &frames, dealer);
            (
                receiver,
                outbound.map(|(rings, frames)| Transmitter::new(umem, rings, frames, dealer)),
            )
        }
    }
}

pub(super) fn open(interface: &str, queue: u32, shape: Shape) -> io::Result<Queue> {
    let (sends, BufferSize(size)) = (queue < shape.senders, shape.buffer_size);
    let rx_size = QueueSize::new(shape.ring_frames).map_err(os_error)?;
    let tx_size = QueueSize::new(transmitter::FRAMES).map_err(os_error)?;
    let layout = UmemConfig::builder()
        .frame_size(FrameSize::new(size).map_err(os_error)?)
        .fill_queue_size(rx_size)
        .comp_queue_size(tx_size)
        .build()
        .map_err(os_error)?;
    let count = shape.ring_frames + if sends { transmitter::FRAMES } else { 0 };
    let count = NonZeroU32::new(count).ok_or(io::ErrorKind::InvalidInput)?;
    let (umem, mut rx_frames) = Umem::new(layout, count, false).map_err(os_error)?;
    // SAFETY: the buffer is this UMEM's, and no ring has it yet.
    let start = unsafe { umem.data(&rx_frames[0]) }.contents().as_ptr() as u64 / u64::from(size)
        * u64::from(size);
    mappings::keep_from_children(start..start + u64::from(count.get() * size));
    let tx_frames = rx_frames.split_off(shape.ring_frames as usize);

    let mut flags = BindFlags::XDP_USE_NEED_WAKEUP;
    flags |=
        if shape.mode == XdpMode::ZeroCopy { BindFlags::XDP_ZEROCOPY } else { BindFlags::XDP_COPY };
    flags.set(BindFlags::XDP_USE_SG, shape.multi_buffer);
    let config = SocketConfig::builder()
        .rx_queue_size(rx_size)
        .tx_queue_size(tx_size)
        .libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD)
        .bind_flags(flags)
        .build();
    let interface = interface.parse().map_err(os_error)?;
    let bind = || {
        // SAFETY: the hazard is libxdp detaching its own program twice, and it loads none here.
        let (tx, rx, rings) =
            unsafe { Socket::new(config, &umem, &interface, queue) }.map_err(os_error)?;
        // SAFETY: `rx` keeps the descriptor open for longer than this closure.
        let socket = unsafe { BorrowedFd::borrow_raw(rx.fd().as_raw_fd()) };
        // libxdp does neither, and a child would keep the queue bound after we are gone.
        fcntl_setfd(socket, FdFlags::CLOEXEC)?;
        mappings::keep_rings_from_children(socket);
        if shape.busy_polls {
            set_option(socket, libc::SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1)?;
            // Microseconds, of which a call that does not wait uses none.
            set_option(socket, libc::SOL_SOCKET, libc::SO_BUSY_POLL, 20)?;
            set_option(socket, libc::SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, RECEIVE_BATCH as i32)?;
        }
        Ok::<_, io::Error>((tx, rx, rings))
    };
    let (mut tx, rx, rings) = bind()?;
    // In copy mode the kernel receives on one core and sends on another. With one socket for both,
    // its state would move between them for every packet.
    if sends && shape.mode != XdpMode::ZeroCopy {
        (tx, ..) = bind()?;
    }
    let (fill, completions) =
        rings.ok_or_else(|| io::Error::other("a new UMEM came without its rings"))?;
    // SAFETY: the socket was bound with a ring of that size.
    let rx = unsafe { ReceiveRing::new(rx, rx_size.get(), shape.busy_polls) };
    Ok(Queue {
        umem: (umem, shape.buffer_size),
        inbound: ((rx, fill), rx_frames),
        outbound: sends.then(|| ((TransmitRing::new(tx), completions), tx_frames)),
    })
}
