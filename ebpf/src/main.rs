//! Steers the RoCEv2 and UB packets of one process into its AF_XDP sockets.
//!
//! Those from a source that is not allowed are dropped. For an endpoint with an address of its own,
//! ARP and ICMP are steered too. Every other frame reaches the kernel untouched. All offsets are
//! constants, because without CAP_PERFMON the verifier refuses a variable one.

#![no_std]
#![no_main]

mod verdict;

use aya_ebpf::Global;
use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use aya_ebpf::macros::{map, xdp};
use aya_ebpf::maps::lpm_trie::Key;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, PerCpuArray, XskMap};
use aya_ebpf::programs::XdpContext;
use aya_log_ebpf::debug;

use verdict::Verdict;

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_ARP: u16 = 0x0806;
const ETHERTYPE_IPV6: u16 = 0x86DD;
const ETHERTYPE_VLAN: u16 = 0x8100;
const PROTOCOL_ICMP: u8 = 1;
const PROTOCOL_UDP: u8 = 17;
const PROTOCOL_ICMPV6: u8 = 58;
const NEIGHBOUR_SOLICITATION: u8 = 135;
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

/// Whether the addresses are the endpoint's own, and unknown to the kernel. The loader sets it.
#[unsafe(no_mangle)]
static OWNS_ADDRESSES: Global<u8> = Global::new(0);

/// Whether there is an allow-list. The loader sets it.
#[unsafe(no_mangle)]
static HAS_ALLOW_LIST: Global<u8> = Global::new(0);

/// Whether each network is on that list. The loader sets the size.
#[map]
static ALLOWED: LpmTrie<Address, u8> = LpmTrie::with_max_entries(1, 0);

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
    let verdict = if is_usual(ctx) == Some(true) { Some(Verdict::Redirected) } else { judge(ctx) };
    match verdict {
        Some(Verdict::Redirected) => {}
        Some(Verdict::NotAllowed) => {
            count(Verdict::NotAllowed);
            return XDP_DROP;
        }
        _ => {
            count(Verdict::Passed);
            return XDP_PASS;
        }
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

/// Picks out most of what `judge` would redirect: a packet from another ring, in untagged IPv4, for
/// the first address. Here that takes one branch, and there a dozen jumps.
#[inline(always)]
fn is_usual(ctx: &XdpContext) -> Option<bool> {
    const IP: usize = 14;
    const UDP: usize = IP + 20;
    let differ = |offset, mask, value| {
        Some((load::<u32>(ctx, offset)? & u32::from_ne_bytes(mask)) ^ u32::from_ne_bytes(value))
    };
    let slot = load::<u8>(ctx, UDP + 8 + 5)?;
    let ([a, b, c, d], [e, f, g, h]) = (ipv4(ctx, IP + 16)?, FIRST_ADDRESS.load());
    let differences = differ(IP - 2, [0xFF, 0xFF, 0xFF, 0], [0x08, 0, 0x45, 0])?
        | differ(IP + 6, [0x3F, 0xFF, 0, 0xFF], [0, 0, 0, PROTOCOL_UDP])?
        | (a ^ e)
        | (b ^ f)
        | (c ^ g)
        | (d ^ h)
        | u32::from(load::<u16>(ctx, UDP + 6)?)
        | u32::from((slot ^ SLOT.load()) | HAS_ALLOW_LIST.load());
    let port = load_u16(ctx, UDP + 2)?;
    Some(
        differences == 0
            && (port == ROCE_PORT || (port == UB_PORT && load::<u8>(ctx, UDP + 8)? != 0)),
    )
}

#[inline(always)]
fn is_ours(address: Address) -> bool {
    let ([a, b, c, d], [e, f, g, h]) = (address, FIRST_ADDRESS.load());
    (a, b, c, d) == (e, f, g, h) || with_key(address, |key| ADDRESSES.get_ptr(key).is_some())
}

/// `None` for a frame that is the kernel's.
#[inline(always)]
fn judge(ctx: &XdpContext) -> Option<Verdict> {
    match load_u16(ctx, 12)? {
        ETHERTYPE_VLAN => judge_packet(ctx, load_u16(ctx, 16)?, 18),
        tag if tag == TAG_TYPE.load() => judge_packet(ctx, load_u16(ctx, 20)?, 22),
        ethertype => judge_packet(ctx, ethertype, 14),
    }
}

#[inline(always)]
fn judge_packet(ctx: &XdpContext, ethertype: u16, ip: usize) -> Option<Verdict> {
    let owns_addresses = OWNS_ADDRESSES.load() != 0;
    let if_ours = |address| is_ours(address).then_some(Verdict::Redirected);
    match ethertype {
        ETHERTYPE_ARP if owns_addresses => if_ours(ipv4(ctx, ip + 24)?),
        // Neither protocol allows IP options or fragments.
        ETHERTYPE_IPV4 if load::<u8>(ctx, ip)? == 0x45 && load_u16(ctx, ip + 6)? & 0x3FFF == 0 => {
            match load(ctx, ip + 9)? {
                PROTOCOL_ICMP if owns_addresses => if_ours(ipv4(ctx, ip + 16)?),
                protocol if is_for_rings(ctx, protocol, ip + 20)? => {
                    if_ours(ipv4(ctx, ip + 16)?).and(Some(judge_source(ipv4(ctx, ip + 12)?)))
                }
                _ => None,
            }
        }
        ETHERTYPE_IPV6 => match load(ctx, ip + 6)? {
            PROTOCOL_ICMPV6 if owns_addresses => match load(ctx, ip + 40)? {
                NEIGHBOUR_SOLICITATION => if_ours(ipv6(ctx, ip + 48)?),
                _ => if_ours(ipv6(ctx, ip + 24)?),
            },
            protocol if is_for_rings(ctx, protocol, ip + 40)? => {
                if_ours(ipv6(ctx, ip + 24)?).and(Some(judge_source(ipv6(ctx, ip + 8)?)))
            }
            _ => None,
        },
        _ => None,
    }
}

#[inline(always)]
fn judge_source(source: Address) -> Verdict {
    let [a, b, c, d] = source;
    let is_listed = |key: &[u32; 5]| {
        // SAFETY: a key is its prefix length and then its data, with no padding.
        let key = unsafe { &*key.as_ptr().cast::<Key<Address>>() };
        ALLOWED.get(key).is_some_and(|is| *is != 0)
    };
    if HAS_ALLOW_LIST.load() == 0 || with_key([128, a, b, c, d], is_listed) {
        Verdict::Redirected
    } else {
        Verdict::NotAllowed
    }
}

/// Puts a key on the stack word by word. The compiler would join two, which the verifier refuses as misaligned.
#[inline(always)]
fn with_key<const N: usize>(words: [u32; N], find: impl FnOnce(&[u32; N]) -> bool) -> bool {
    let mut key = core::mem::MaybeUninit::<[u32; N]>::uninit();
    // SAFETY: each word is written before the key is read.
    unsafe {
        (0..N).for_each(|nth| key.as_mut_ptr().cast::<u32>().add(nth).write_volatile(words[nth]));
        find(key.assume_init_ref())
    }
}

#[inline(always)]
fn ipv4(ctx: &XdpContext, offset: usize) -> Option<Address> {
    Some([0, 0, 0xFFFF_u32.to_be(), load(ctx, offset)?])
}

#[inline(always)]
fn ipv6(ctx: &XdpContext, offset: usize) -> Option<Address> {
    let word = |nth: usize| load(ctx, offset + 4 * nth);
    Some([word(0)?, word(1)?, word(2)?, word(3)?])
}

/// Other processes' packets, and those for queue pair 1, reach their UDP sockets. One too short to
/// say whose it is comes to us, to be counted. At our own addresses there is no other process.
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
    Some(OWNS_ADDRESSES.load() != 0 || !may_be_burst && slot.is_none_or(|slot| slot == SLOT.load()))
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
