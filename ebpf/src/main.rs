//! Steers the RoCEv2 and UB packets of one process into its AF_XDP sockets.
//!
//! Every other frame reaches the kernel untouched. All offsets are constants, because without
//! CAP_PERFMON the verifier refuses a variable one.

#![no_std]
#![no_main]

mod verdict;

use aya_ebpf::Global;
use aya_ebpf::bindings::xdp_action::XDP_PASS;
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::{Array, HashMap, PerCpuArray, XskMap};
use aya_ebpf::programs::XdpContext;
use aya_log_ebpf::debug;

use verdict::Verdict;

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86DD;
const ETHERTYPE_VLAN: u16 = 0x8100;
const PROTOCOL_UDP: u8 = 17;
const ROCE_PORT: u16 = 4791;
const UB_PORT: u16 = 4792;

/// An IPv6 address, or an IPv4 one as `::ffff:a.b.c.d`, in words of network byte order.
type Address = [u32; 4];

/// The interface's first address, which the loader sets. Most packets are for it, and comparing
/// with a constant is far cheaper than a hash lookup.
#[unsafe(no_mangle)]
static FIRST_ADDRESS: Global<Address> = Global::new([0; 4]);

/// The top byte of the process's queue pair and channel numbers, which the loader sets.
#[unsafe(no_mangle)]
static SLOT: Global<u8> = Global::new(0);

/// The EtherType of Unified Bus's 8-byte tag, which the loader sets.
#[unsafe(no_mangle)]
static TAG_TYPE: Global<u16> = Global::new(0);

/// Set in generic mode, if a socket takes what is passed. The mode is known only on attaching.
#[map]
static PASSES_BURSTS: Array<u8> = Array::with_max_entries(1, 0);

/// One socket per receive queue. The loader sets the size.
#[map]
static SOCKETS: XskMap = XskMap::with_max_entries(1, 0);

/// The interface's addresses. The loader sets the size.
#[map]
static ADDRESSES: HashMap<Address, u8> = HashMap::with_max_entries(1, 0);

#[map]
static VERDICTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(Verdict::COUNT, 0);

#[xdp]
pub fn anyrdma(ctx: XdpContext) -> u32 {
    steer(&ctx)
}

/// The same program for MTUs at which a frame spans several buffers.
#[xdp(frags)]
pub fn anyrdma_frags(ctx: XdpContext) -> u32 {
    steer(&ctx)
}

#[inline(always)]
fn steer(ctx: &XdpContext) -> u32 {
    if !rdma_destination(ctx).is_some_and(is_ours) {
        count(Verdict::Passed);
        return XDP_PASS;
    }
    let queue = ctx.rx_queue_index();
    if let Ok(redirect) = SOCKETS.redirect(queue, u64::from(XDP_PASS)) {
        count(Verdict::Redirected);
        return redirect;
    }
    debug!(ctx, "receive queue {} has no AF_XDP socket", queue);
    count(Verdict::NoSocket);
    XDP_PASS
}

#[inline(always)]
fn is_ours(address: Address) -> bool {
    let ([a, b, c, d], [e, f, g, h]) = (address, FIRST_ADDRESS.load());
    (a, b, c, d) == (e, f, g, h) || ADDRESSES.get_ptr([a, b, c, d]).is_some()
}

/// The destination address, if the frame is a whole UDP datagram that our rings should get.
#[inline(always)]
fn rdma_destination(ctx: &XdpContext) -> Option<Address> {
    match load_u16(ctx, 12)? {
        ETHERTYPE_VLAN => network_destination(ctx, load_u16(ctx, 16)?, 18),
        tag if tag == TAG_TYPE.load() => network_destination(ctx, load_u16(ctx, 20)?, 22),
        ethertype => network_destination(ctx, ethertype, 14),
    }
}

#[inline(always)]
fn network_destination(ctx: &XdpContext, ethertype: u16, ip: usize) -> Option<Address> {
    match ethertype {
        ETHERTYPE_IPV4 => {
            // Neither protocol allows IP options or fragments.
            let plain = load::<u8>(ctx, ip)? == 0x45 && load_u16(ctx, ip + 6)? & 0x3FFF == 0;

            (plain && is_for_rings(ctx, load(ctx, ip + 9)?, ip + 20)?).then_some([
                0,
                0,
                0xFFFF_u32.to_be(),
                load(ctx, ip + 16)?,
            ])
        }
        ETHERTYPE_IPV6 if is_for_rings(ctx, load(ctx, ip + 6)?, ip + 40)? => Some([
            load(ctx, ip + 24)?,
            load(ctx, ip + 28)?,
            load(ctx, ip + 32)?,
            load(ctx, ip + 36)?,
        ]),
        _ => None,
    }
}

/// Other processes' packets, and those for queue pair 1, reach their UDP sockets. One too short to
/// say whose it is comes to us, to be counted.
#[inline(always)]
fn is_for_rings(ctx: &XdpContext, protocol: u8, udp: usize) -> Option<bool> {
    let slot = match (protocol, load_u16(ctx, udp + 2)?) {
        // An unreliable packet has no channel number, but the recipient's EID.
        (PROTOCOL_UDP, UB_PORT) if load::<u8>(ctx, udp + 8) == Some(0) => {
            load::<u8>(ctx, udp + 8 + 51)
        }
        (PROTOCOL_UDP, ROCE_PORT | UB_PORT) => load(ctx, udp + 8 + 5),
        _ => return Some(false),
    };
    // Only a sender with a UDP socket fills in the checksum. In generic mode its bursts come as
    // one datagram that no ring takes, and its other packets must not overtake them.
    let may_be_burst =
        load::<u16>(ctx, udp + 6)? != 0 && PASSES_BURSTS.get(0).is_some_and(|is| *is != 0);
    Some(!may_be_burst && slot.is_none_or(|slot| slot == SLOT.load()))
}

#[inline(always)]
fn load_u16(ctx: &XdpContext, offset: usize) -> Option<u16> {
    load(ctx, offset).map(u16::from_be)
}

/// Reads an integer from the frame.
#[inline(always)]
fn load<T: Copy>(ctx: &XdpContext, offset: usize) -> Option<T> {
    let start = ctx.data() + offset;
    if start + size_of::<T>() > ctx.data_end() {
        return None;
    }
    // SAFETY: the bytes lie inside the frame, and any bytes make a valid integer.
    Some(unsafe { (start as *const T).read_unaligned() })
}

#[inline(always)]
fn count(verdict: Verdict) {
    if let Some(counter) = VERDICTS.get_ptr_mut(verdict as u32) {
        // SAFETY: the slot belongs to this CPU, and XDP programs do not preempt each other.
        unsafe { *counter += 1 };
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects any program that can reach this loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
