//! One packet socket for all of the switch's ports.
//!
//! Frames arrive in a mapped ring, whose size needs no privilege, with the time at which they did.

#![allow(unsafe_code, reason = "a ring that is shared with the kernel")]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};

use libc::{SOL_PACKET, c_int, sockaddr_ll, tpacket_req, tpacket_stats, tpacket2_hdr};
use memmap2::{MmapOptions, MmapRaw};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with};

const RING_BYTES: u32 = 32 << 20;
const BLOCK_BYTES: u32 = 1 << 16;

pub(crate) struct Arrival {
    pub(crate) frame: Vec<u8>,
    pub(crate) at: Instant,
    /// Whether its sender has left the TCP or UDP checksum to the NIC.
    pub(crate) lacks_checksum: bool,
}

pub(super) struct Wire {
    socket: OwnedFd,
    ring: MmapRaw,
    slot_bytes: usize,
    next: usize,
}

impl Wire {
    /// Takes every frame that comes into the calling thread's namespace.
    pub(super) fn open(mtu: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = socket_with(AddressFamily::PACKET, SocketType::RAW, flags, Some(eth::ALL))?;
        let slot_bytes = (mtu + 128).next_power_of_two();
        let ring = tpacket_req {
            tp_block_size: BLOCK_BYTES,
            tp_block_nr: RING_BYTES / BLOCK_BYTES,
            tp_frame_size: slot_bytes,
            tp_frame_nr: RING_BYTES / slot_bytes,
        };
        set(&socket, libc::PACKET_VERSION, &(libc::tpacket_versions::TPACKET_V2 as c_int))?;
        set(&socket, libc::PACKET_IGNORE_OUTGOING, &1)?;
        set(&socket, libc::PACKET_RX_RING, &ring)?;
        let ring = MmapOptions::new().len(RING_BYTES as usize).map_raw(&socket)?;
        Ok(Self { socket, ring, slot_bytes: slot_bytes as usize, next: 0 })
    }

    pub(super) fn receive(&mut self) -> Option<Arrival> {
        // SAFETY: `next` is the start of an aligned slot inside the ring, and a slot starts with its
        // status. While that says that the slot is ours, the kernel leaves it alone, and its header
        // describes bytes inside it.
        let (header, frame) = unsafe {
            let slot = self.ring.as_mut_ptr().add(self.next);
            let status = AtomicU32::from_ptr(slot.cast());
            if status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
                return None;
            }
            let header = slot.cast::<tpacket2_hdr>().read();
            let frame = std::slice::from_raw_parts(
                slot.add(header.tp_mac.into()),
                header.tp_snaplen as usize,
            )
            .to_vec();
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
            (header, frame)
        };
        self.next = (self.next + self.slot_bytes) % self.ring.len();
        let stamp = SystemTime::UNIX_EPOCH + Duration::new(header.tp_sec.into(), header.tp_nsec);
        let (age, now) = (stamp.elapsed().unwrap_or_default(), Instant::now());
        let lacks_checksum = header.tp_status & libc::TP_STATUS_CSUMNOTREADY != 0;
        Some(Arrival { frame, at: now.checked_sub(age).unwrap_or(now), lacks_checksum })
    }

    pub(super) fn send(&self, interface: u32, frame: &[u8]) -> io::Result<()> {
        // SAFETY: the address is plain data, and both buffers come with their sizes.
        check(unsafe {
            let mut to: sockaddr_ll = std::mem::zeroed();
            (to.sll_family, to.sll_ifindex) = (libc::AF_PACKET as u16, interface as c_int);
            let (socket, size) = (self.socket.as_raw_fd(), size_of_val(&to) as u32);
            libc::sendto(
                socket,
                frame.as_ptr().cast(),
                frame.len(),
                0,
                (&raw const to).cast(),
                size,
            )
        })
    }

    /// The frames that have found the ring full since the last call.
    pub(super) fn take_overflows(&self) -> u32 {
        let (mut counts, mut size) =
            (tpacket_stats { tp_packets: 0, tp_drops: 0 }, size_of::<tpacket_stats>() as u32);
        // SAFETY: the buffer comes with its size.
        unsafe {
            libc::getsockopt(
                self.socket.as_raw_fd(),
                SOL_PACKET,
                libc::PACKET_STATISTICS,
                (&raw mut counts).cast(),
                &mut size,
            )
        };
        counts.tp_drops
    }

    /// Something that sleeps until a frame is there, or for as long as it is told.
    pub(super) fn bell(&self) -> io::Result<impl Fn(Duration) + use<>> {
        let socket = self.socket.try_clone()?;
        Ok(move |timeout: Duration| {
            _ = poll(&mut [PollFd::new(&socket, PollFlags::IN)], timeout.try_into().ok().as_ref())
        })
    }
}

fn set<T>(socket: &OwnedFd, option: c_int, value: &T) -> io::Result<()> {
    // SAFETY: the value comes with its size.
    check(unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            SOL_PACKET,
            option,
            std::ptr::from_ref(value).cast(),
            size_of::<T>() as u32,
        )
    } as isize)
}

fn check(status: isize) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
