//! Memory accesses that fail, and do not crash, when their memory has been unmapped.
//!
//! Registering pins nothing, so a program can unmap what a peer then writes to. Each access here is
//! a leaf function in one block of code. If one faults, the signal handler makes it return a
//! failure. That costs nothing until it happens. Every other fault goes to the handler before ours.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm_sfence};
use std::arch::{asm, global_asm};
use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use anyrdma_protocol::memory::Fault;
use crc32fast::Hasher;

use super::CRC_BLOCK;

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];
/// A packet's payload. `rep movsb` is slow to start, and the CRC that follows must wait for its end.
const WIDE_COPIES: RangeInclusive<usize> = 257..=2048;
/// How far ahead a copy with a CRC asks for its cache lines, which may be in main memory.
const FOLD_PREFETCH: usize = 2048;
/// x^1056 and x^992 modulo CRC-32's polynomial, reflected. They move the halves of a lane a block on.
static FOLD_FACTORS: [[u64; 2]; 2] = [[0x1_E88E_F372, 0x1_4A7F_E880]; 2];

/// What a signal did before we took it, and before that. None is freed, as a handler may be reading.
struct Displaced {
    action: libc::sigaction,
    earlier: *const Displaced,
}

static DISPLACED: [AtomicPtr<Displaced>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; 2];

/// Comes back in rax and rdx.
#[repr(C)]
struct Outcome {
    value: u64,
    faulted: u64,
}

global_asm!(
    ".macro anyrdma_label name",
    ".globl \\name",
    ".hidden \\name",
    "\\name:",
    ".endm",
    ".pushsection .text.anyrdma_guarded, \"ax\", @progbits",
    "anyrdma_label anyrdma_copy",
    // From 16 to 256 bytes, vector moves are done before `rep movsb` has started.
    "    lea rcx, [rdx - 16]",
    "    cmp rcx, 240",
    "    ja 3f",
    "    xor eax, eax",
    "2:  movups xmm0, xmmword ptr [rsi + rax]",
    "    movups xmmword ptr [rdi + rax], xmm0",
    "    add rax, 16",
    "    cmp rax, rcx",
    "    jb 2b",
    "    movups xmm0, xmmword ptr [rsi + rcx]",
    "    movups xmmword ptr [rdi + rcx], xmm0",
    "    xor edx, edx",
    "    ret",
    "3:  mov rcx, rdx",
    "    rep movsb",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_copy_wide",
    "    sub rdx, 64",
    "    xor eax, eax",
    "4:  vmovups ymm0, ymmword ptr [rsi + rax]",
    "    vmovups ymm1, ymmword ptr [rsi + rax + 32]",
    "    vmovups ymmword ptr [rdi + rax], ymm0",
    "    vmovups ymmword ptr [rdi + rax + 32], ymm1",
    "    add rax, 64",
    "    cmp rax, rdx",
    "    jb 4b",
    "    vmovups ymm0, ymmword ptr [rsi + rdx]",
    "    vmovups ymm1, ymmword ptr [rsi + rdx + 32]",
    "    vmovups ymmword ptr [rdi + rdx], ymm0",
    "    vmovups ymmword ptr [rdi + rdx + 32], ymm1",
    "    vzeroupper",
    "    xor edx, edx",
    "    ret",
    // Folds each 128 bytes into the next as it copies them, in vectors of `width` bytes.
    ".macro anyrdma_folding name, store, v, width, sums:vararg",
    "anyrdma_label \\name",
    "    .irp n, \\sums",
    "    vxorps xmm\\n, xmm\\n, xmm\\n",
    "    .endr",
    "    vmovd xmm0, ecx",
    "    vmovups \\v\\()8, [r8]",
    "    jmp 7f",
    "6:  .irp n, \\sums",
    "    vpclmulqdq \\v\\()9, \\v\\n, \\v\\()8, 0x00",
    "    vpclmulqdq \\v\\n, \\v\\n, \\v\\()8, 0x11",
    "    vxorps \\v\\n, \\v\\n, \\v\\()9",
    "    .endr",
    "7:  .irp n, \\sums",
    "    vmovups \\v\\()9, [rsi + \\n * \\width]",
    "    \\store [rdi + \\n * \\width], \\v\\()9",
    "    vxorps \\v\\n, \\v\\n, \\v\\()9",
    "    .endr",
    "    .irp line, 0, 64",
    "    prefetcht0 [rsi + {ahead} + \\line]",
    "    .ifc \\store, vmovups",
    "    prefetchw [rdi + {ahead} + \\line]",
    "    .endif",
    "    .endr",
    "    add rsi, 128",
    "    add rdi, 128",
    "    sub rdx, 128",
    "    ja 6b",
    "    .irp n, \\sums",
    "    vmovups [r9 + \\n * \\width], \\v\\n",
    "    .endr",
    "    vzeroupper",
    "    xor edx, edx",
    "    ret",
    ".endm",
    "anyrdma_folding anyrdma_fold, vmovups, xmm, 16, 0, 1, 2, 3, 4, 5, 6, 7",
    "anyrdma_folding anyrdma_fold_stream, vmovntps, xmm, 16, 0, 1, 2, 3, 4, 5, 6, 7",
    "anyrdma_folding anyrdma_fold_wide, vmovups, ymm, 32, 0, 1, 2, 3",
    "anyrdma_folding anyrdma_fold_wide_stream, vmovntps, ymm, 32, 0, 1, 2, 3",
    "anyrdma_label anyrdma_stream",
    "5:  .irp offset, 0, 16, 32, 48",
    "    movups xmm0, xmmword ptr [rsi + \\offset]",
    "    movntps xmmword ptr [rdi + \\offset], xmm0",
    "    .endr",
    "    add rsi, 64",
    "    add rdi, 64",
    "    sub rdx, 64",
    "    ja 5b",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_store_byte",
    "    mov byte ptr [rdi], sil",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_load",
    "    mov rax, qword ptr [rdi]",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_store",
    "    mov qword ptr [rdi], rsi",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_fetch_add",
    "    mov rax, rsi",
    "    lock xadd qword ptr [rdi], rax",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_compare_swap",
    "    mov rax, rsi",
    "    lock cmpxchg qword ptr [rdi], rdx",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_faulted",
    "    mov edx, 1",
    "    ret",
    ".popsection",
    ahead = const FOLD_PREFETCH,
);

unsafe extern "C" {
    fn anyrdma_copy(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_copy_wide(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_stream(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_store_byte(to: *mut u8, byte: u8) -> Outcome;
    fn anyrdma_load(from: *const u64) -> Outcome;
    fn anyrdma_store(to: *mut u64, value: u64) -> Outcome;
    fn anyrdma_fetch_add(word: *mut u64, addend: u64) -> Outcome;
    fn anyrdma_compare_swap(word: *mut u64, expected: u64, new: u64) -> Outcome;
    fn anyrdma_faulted() -> Outcome;
}

macro_rules! folds {
    ($($name:ident)*) => {
        unsafe extern "C" {$(
            fn $name(
                to: *mut u8,
                from: *const u8,
                len: usize,
                register: u32,
                factors: &[[u64; 2]; 2],
                folded: *mut [u8; CRC_BLOCK],
            ) -> Outcome;
        )*}
    };
}

folds!(anyrdma_fold anyrdma_fold_stream anyrdma_fold_wide anyrdma_fold_wide_stream);

impl Outcome {
    #[inline]
    fn result(self) -> Result<u64, Fault> {
        if self.faulted == 0 { Ok(self.value) } else { Err(Fault) }
    }
}

#[inline]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
    let is_long = len > *WIDE_COPIES.end() && !has_quick_string_copy();
    let is_wide = (WIDE_COPIES.contains(&len) || is_long) && is_x86_feature_detected!("avx2");
    let copy = if is_wide { anyrdma_copy_wide } else { anyrdma_copy };
    // SAFETY: the caller's promise, here and below, is that the memory is ours to touch if mapped.
    unsafe { copy(to, from, len) }.result().map(drop)
}

/// Otherwise `rep movsb` is slow at any length, unless both ends are aligned alike.
#[inline]
fn has_quick_string_copy() -> bool {
    is_x86_feature_detected!("ermsb")
}

#[inline]
pub(crate) fn can_copy_with_crc() -> bool {
    is_x86_feature_detected!("avx") && is_x86_feature_detected!("pclmulqdq")
}

/// Copies one or more whole blocks, and returns `crc` continued over the bytes that it has stored.
/// The multiplier then works while the copy waits for its cache lines. See [`stream`] for `streams`.
#[inline]
pub(super) unsafe fn copy_with_crc(
    to: *mut u8,
    from: *const u8,
    len: usize,
    crc: u32,
    streams: bool,
) -> Result<u32, Fault> {
    assert!(can_copy_with_crc() && len > 0 && len.is_multiple_of(CRC_BLOCK));
    let fold = match (is_x86_feature_detected!("vpclmulqdq"), streams) {
        (false, false) => anyrdma_fold,
        (false, true) => anyrdma_fold_stream,
        (true, false) => anyrdma_fold_wide,
        (true, true) => anyrdma_fold_wide_stream,
    };
    let mut folded = [0; CRC_BLOCK];
    // SAFETY: see `copy`. The CPU has the instructions.
    unsafe { fold(to, from, len, !crc, &FOLD_FACTORS, &mut folded) }.result()?;
    // It has the remainder of all that came before it, so the CRC starts from a register of zeros.
    let mut hasher = Hasher::new_with_initial(u32::MAX);
    hasher.update(&folded);
    Ok(hasher.finalize())
}

/// Copies one or more whole cache lines past the caches. Only [`end_streams`] orders them.
#[inline]
pub(super) unsafe fn stream(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_stream(to, from, len) }.result().map(drop)
}

#[inline]
pub(super) fn end_streams() {
    // SAFETY: every x86-64 has it.
    unsafe { _mm_sfence() }
}

#[inline]
pub(super) fn prefetch(line: *const u8) {
    // SAFETY: a prefetch never faults, and every x86-64 has it.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) }
}

#[inline]
pub(super) fn claim(line: *const u8) {
    // SAFETY: as above. A CPU that lacks it does nothing.
    unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly)) }
}

/// Every earlier store shows before this one, as is the rule on x86.
#[inline]
pub(super) unsafe fn store_last(to: *mut u8, byte: u8) -> Result<(), Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_store_byte(to, byte) }.result().map(drop)
}

#[inline]
pub(super) unsafe fn load(from: *const u64) -> Result<u64, Fault> {
    let (value, faulted);
    // SAFETY: see `copy`. It changes no other register, so a loop that polls can keep its own.
    unsafe {
        asm!("call {}", sym anyrdma_load, in("rdi") from, out("rax") value, out("rdx") faulted)
    };
    Outcome { value, faulted }.result()
}

#[inline]
pub(super) unsafe fn store(to: *mut u64, value: u64) -> Result<(), Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_store(to, value) }.result().map(drop)
}

pub(super) unsafe fn fetch_add(word: *mut u64, addend: u64) -> Result<u64, Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_fetch_add(word, addend) }.result()
}

pub(super) unsafe fn compare_swap(word: *mut u64, expected: u64, new: u64) -> Result<u64, Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_compare_swap(word, expected, new) }.result()
}

/// Puts our handler in front, also of any that the program has installed since the last call.
pub(crate) fn catch_faults() {
    let _one_at_a_time = crate::fork::hold_off();
    for (signal, displaced) in SIGNALS.into_iter().zip(&DISPLACED) {
        // SAFETY: `sigaction` is plain data, and the handler lives as long as this library.
        unsafe {
            let mut current: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut current);
            if current.sa_sigaction != on_fault as *const () as usize {
                let entry =
                    Displaced { action: current, earlier: displaced.load(Ordering::Acquire) };
                displaced.store(Box::into_raw(Box::new(entry)), Ordering::Release);
                current.sa_sigaction = on_fault as *const () as usize;
                current.sa_flags = current.sa_flags & (libc::SA_NODEFER | libc::SA_RESTART)
                    | libc::SA_SIGINFO
                    | libc::SA_ONSTACK;
                libc::sigaction(signal, &current, ptr::null_mut());
            }
        }
    }
}

unsafe extern "C-unwind" fn on_fault(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    let (first, landing) = (anyrdma_copy as *const () as i64, anyrdma_faulted as *const () as i64);
    // SAFETY: the kernel passes both structs. The accesses leave the stack alone, so the landing's
    // `ret` returns from whichever faulted.
    unsafe {
        let instruction =
            &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs[libc::REG_RIP as usize];
        if (*info).si_code > 0 && (first..landing).contains(instruction) {
            *instruction = landing;
        } else {
            pass_on(signal, info, context);
        }
    }
}

unsafe fn pass_on(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    type Handler = unsafe extern "C-unwind" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: entries stay for good. A handler that takes one argument does not mind two more.
    unsafe {
        // A handler that once displaced ours passes faults back, meaning the one before. So the
        // last one tried is noted in the signal's own context, where the kernel leaves a null.
        let tried = &mut (*context.cast::<libc::ucontext_t>()).uc_link;
        let first = DISPLACED[usize::from(signal == libc::SIGBUS)].load(Ordering::Acquire);
        let next =
            tried.cast::<Displaced>().as_ref().map_or(first.cast_const(), |tried| tried.earlier);
        *tried = next.cast_mut().cast();
        let action = next.as_ref().map(|next| &next.action);
        let action =
            action.filter(|action| ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction));
        if action.is_none_or(|action| action.sa_flags & libc::SA_RESETHAND != 0) {
            libc::signal(signal, libc::SIG_DFL);
        }
        match action {
            Some(action) => {
                mem::transmute::<usize, Handler>(action.sa_sigaction)(signal, info, context)
            }
            // A real fault happens again on return, but a signal that was sent does not.
            None if (*info).si_code <= 0 => _ = libc::raise(signal),
            None => {}
        }
    }
}
