//! Memory accesses that fail, and do not crash, when their memory has been unmapped.
//!
//! Registering pins nothing, so a program can unmap what a peer then writes to. Each access here is
//! a leaf function in one block of code. If one faults, the signal handler makes it return a
//! failure. That costs nothing until it happens.

mod crc;
mod handler;

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm_sfence};
use std::arch::{asm, global_asm};
use std::ops::RangeInclusive;

use anyrdma_protocol::memory::Fault;

pub(super) use crc::copy_with_crc;
pub(crate) use crc::should_copy_with_crc;
pub(crate) use handler::catch_faults;

/// A packet's payload. `rep movsb` is slow to start, and the CRC that follows must wait for its end.
const WIDE_COPIES: RangeInclusive<usize> = 257..=2048;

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
    ".type \\name, @function",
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
    // Fewer bytes take two moves, which may overlap.
    ".macro anyrdma_ends width, first, last",
    "3:  cmp rdx, \\width",
    "    jb 3f",
    "    mov \\first, [rsi]",
    "    mov \\last, [rsi + rdx - \\width]",
    "    mov [rdi], \\first",
    "    mov [rdi + rdx - \\width], \\last",
    "    xor edx, edx",
    "    ret",
    ".endm",
    "3:  cmp rdx, 16",
    "    jb 3f",
    "    mov rcx, rdx",
    "    rep movsb",
    "    xor edx, edx",
    "    ret",
    "anyrdma_ends 8, rax, rcx",
    "anyrdma_ends 4, eax, ecx",
    "anyrdma_ends 2, ax, cx",
    "anyrdma_ends 1, al, cl",
    "3:  ret",
    "anyrdma_label anyrdma_copy_wide",
    "    sub rdx, 64",
    // Unaligned loads are cheap, but such stores can take five times as long. So only the ends are.
    "    vmovups ymm0, ymmword ptr [rsi]",
    "    vmovups ymmword ptr [rdi], ymm0",
    "    mov eax, edi",
    "    neg eax",
    "    and eax, 31",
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
    ".macro anyrdma_fold_into to, from",
    "    vpclmulqdq xmm9, xmm\\from, xmm8, 0x00",
    "    vpclmulqdq xmm\\from, xmm\\from, xmm8, 0x11",
    "    vxorps xmm\\to, xmm\\to, xmm9",
    "    vxorps xmm\\to, xmm\\to, xmm\\from",
    ".endm",
    // Copies, and takes the CRC register in ecx along, by the factors at r8.
    "anyrdma_label anyrdma_fold",
    "    .irp n, 1, 2, 3, 4, 5, 6, 7",
    "    vxorps xmm\\n, xmm\\n, xmm\\n",
    "    .endr",
    "    vmovd xmm0, ecx",
    "    vmovups xmm8, xmmword ptr [r8]",
    "    xor eax, eax",
    "    jmp 8f",
    "7:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7",
    "    vpclmulqdq xmm9, xmm\\n, xmm8, 0x00",
    "    vpclmulqdq xmm\\n, xmm\\n, xmm8, 0x11",
    "    vxorps xmm\\n, xmm\\n, xmm9",
    "    .endr",
    "8:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7",
    "    vmovups xmm9, xmmword ptr [rsi + rax + 16 * \\n]",
    "    vmovups xmmword ptr [rdi + rax + 16 * \\n], xmm9",
    "    vxorps xmm\\n, xmm\\n, xmm9",
    "    .endr",
    "    .irp line, 0, 64",
    "    prefetcht0 [rsi + rax + {ahead} + \\line]",
    "    prefetchw [rdi + rax + {ahead} + \\line]",
    "    .endr",
    "    add rax, 128",
    "    cmp rax, rdx",
    "    jb 7b",
    // Eight sums become four, two and one.
    "    vmovups xmm8, xmmword ptr [r8 + 16]",
    "    anyrdma_fold_into 4, 0",
    "    anyrdma_fold_into 5, 1",
    "    anyrdma_fold_into 6, 2",
    "    anyrdma_fold_into 7, 3",
    "    vmovups xmm8, xmmword ptr [r8 + 32]",
    "    anyrdma_fold_into 6, 4",
    "    anyrdma_fold_into 7, 5",
    "9:  vmovups xmm8, xmmword ptr [r8 + 48]",
    "    anyrdma_fold_into 7, 6",
    // That shrinks to 96 bits, whose remainder Barrett's method finds.
    "    vpclmulqdq xmm0, xmm7, xmm8, 0x10",
    "    vpsrldq xmm7, xmm7, 8",
    "    vxorps xmm7, xmm7, xmm0",
    "    vpclmulqdq xmm0, xmm7, xmmword ptr [r8 + 64], 0x00",
    "    vpclmulqdq xmm0, xmm0, xmmword ptr [r8 + 64], 0x10",
    "    vxorps xmm0, xmm0, xmm7",
    "    vpextrd eax, xmm0, 2",
    "    xor edx, edx",
    "    ret",
    ".macro anyrdma_fold_wide_into sum, addend",
    "    vpclmulqdq zmm9, zmm\\sum, zmm8, 0x00",
    "    vpclmulqdq zmm\\sum, zmm\\sum, zmm8, 0x11",
    "    vpternlogd zmm\\sum, zmm9, zmm\\addend, 0x96",
    ".endm",
    // The same with AVX-512, where two registers hold the eight sums.
    "anyrdma_label anyrdma_fold_wide",
    "    vbroadcasti32x4 zmm8, xmmword ptr [r8]",
    "    vmovups zmm7, zmmword ptr [rsi]",
    "    vmovups zmm1, zmmword ptr [rsi + 64]",
    "    vmovups zmmword ptr [rdi], zmm7",
    "    vmovups zmmword ptr [rdi + 64], zmm1",
    "    vmovd xmm0, ecx",
    "    vpxord zmm0, zmm0, zmm7",
    "    mov eax, 128",
    "7:  .irp line, 0, 64",
    "    prefetcht0 [rsi + rax + {ahead} - 128 + \\line]",
    "    prefetchw [rdi + rax + {ahead} - 128 + \\line]",
    "    .endr",
    "    .irp n, 0, 1",
    "    vmovups zmm7, zmmword ptr [rsi + rax + 64 * \\n]",
    "    vmovups zmmword ptr [rdi + rax + 64 * \\n], zmm7",
    "    anyrdma_fold_wide_into \\n, 7",
    "    .endr",
    "    add rax, 128",
    "    cmp rax, rdx",
    "    jb 7b",
    "    vbroadcasti32x4 zmm8, xmmword ptr [r8 + 16]",
    "    anyrdma_fold_wide_into 0, 1",
    "    vbroadcasti32x4 zmm8, xmmword ptr [r8 + 32]",
    "    vextracti64x4 ymm1, zmm0, 1",
    "    anyrdma_fold_wide_into 0, 1",
    "    vmovaps xmm6, xmm0",
    "    vextracti128 xmm7, ymm0, 1",
    "    vzeroupper",
    "    jmp 9b",
    // Copies, and puts at r8 each byte's sum with those that lie the lags before its place at rcx.
    ".macro anyrdma_division name, store",
    "anyrdma_label \\name",
    "    xor eax, eax",
    "6:  .irp half, 0, 32",
    "    vmovups ymm0, ymmword ptr [rsi + rax + \\half]",
    "    \\store ymmword ptr [rdi + rax + \\half], ymm0",
    "    .irp lag, {lag3}, {lag2}, {lag1}, {lag0}",
    "    vxorps ymm0, ymm0, ymmword ptr [rcx + rax + \\half - \\lag]",
    "    .endr",
    "    vmovups ymmword ptr [r8 + rax + \\half], ymm0",
    "    .endr",
    "    prefetcht0 [rsi + rax + {ahead}]",
    "    .ifc \\store, vmovups",
    "    prefetchw [rdi + rax + {ahead}]",
    "    .endif",
    "    add rax, 64",
    "    cmp rax, rdx",
    "    jb 6b",
    "    vzeroupper",
    "    xor edx, edx",
    "    ret",
    ".endm",
    "anyrdma_division anyrdma_divide, vmovups",
    "anyrdma_division anyrdma_divide_streaming, vmovntps",
    ".macro anyrdma_lines name, store",
    "anyrdma_label \\name",
    "5:  .irp offset, 0, 16, 32, 48",
    "    movups xmm0, xmmword ptr [rsi + \\offset]",
    "    \\store xmmword ptr [rdi + \\offset], xmm0",
    "    .endr",
    "    add rsi, 64",
    "    add rdi, 64",
    "    sub rdx, 64",
    "    ja 5b",
    "    xor edx, edx",
    "    ret",
    ".endm",
    "anyrdma_lines anyrdma_copy_lines, movups",
    "anyrdma_lines anyrdma_stream, movntps",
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
    ahead = const crc::PREFETCH,
    lag0 = const crc::LAGS[0],
    lag1 = const crc::LAGS[1],
    lag2 = const crc::LAGS[2],
    lag3 = const crc::LAGS[3],
);

unsafe extern "C" {
    fn anyrdma_copy(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_copy_wide(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_fold(
        to: *mut u8,
        from: *const u8,
        len: usize,
        register: u32,
        factors: &[[u64; 2]; 5],
    ) -> Outcome;
    fn anyrdma_fold_wide(
        to: *mut u8,
        from: *const u8,
        len: usize,
        register: u32,
        factors: &[[u64; 2]; 5],
    ) -> Outcome;
    fn anyrdma_divide(
        to: *mut u8,
        from: *const u8,
        len: usize,
        sums: *const u8,
        out: *mut u8,
    ) -> Outcome;
    fn anyrdma_divide_streaming(
        to: *mut u8,
        from: *const u8,
        len: usize,
        sums: *const u8,
        out: *mut u8,
    ) -> Outcome;
    fn anyrdma_copy_lines(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_stream(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_store_byte(to: *mut u8, byte: u8) -> Outcome;
    fn anyrdma_load(from: *const u64) -> Outcome;
    fn anyrdma_store(to: *mut u64, value: u64) -> Outcome;
    fn anyrdma_fetch_add(word: *mut u64, addend: u64) -> Outcome;
    fn anyrdma_compare_swap(word: *mut u64, expected: u64, new: u64) -> Outcome;
    fn anyrdma_faulted() -> Outcome;
}

impl Outcome {
    #[inline(always)]
    fn result(self) -> Result<u64, Fault> {
        if self.faulted == 0 { Ok(self.value) } else { Err(Fault) }
    }
}

#[inline(always)]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
    if matches!(len, 64 | 128 | 192 | 256) {
        // SAFETY: see below.
        return unsafe { anyrdma_copy_lines(to, from, len) }.result().map(drop);
    }
    let is_wide =
        len >= *WIDE_COPIES.start() && !is_string_copy(len) && is_x86_feature_detected!("avx2");
    let copy = if is_wide { anyrdma_copy_wide } else { anyrdma_copy };
    // SAFETY: the caller's promise, here and below, is that the memory is ours to touch if mapped.
    unsafe { copy(to, from, len) }.result().map(drop)
}

/// Whether `rep movsb` suits a copy of `len` bytes. Without ERMS it is slow at any length, unless both
/// ends are aligned alike.
#[inline]
pub(super) fn is_string_copy(len: usize) -> bool {
    len > *WIDE_COPIES.end() && is_x86_feature_detected!("ermsb")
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

#[inline(always)]
pub(super) unsafe fn load(from: *const u64) -> Result<u64, Fault> {
    let (value, faulted);
    // SAFETY: see `copy`. It changes no other register, so a loop that polls can keep its own.
    unsafe {
        asm!("call {}", sym anyrdma_load, in("rdi") from, out("rax") value, out("rdx") faulted)
    };
    Outcome { value, faulted }.result()
}

#[inline(always)]
pub(super) unsafe fn store(to: *mut u64, value: u64) -> Result<(), Fault> {
    let faulted;
    // SAFETY: see `load`.
    unsafe {
        asm!("call {}", sym anyrdma_store, in("rdi") to, in("rsi") value, out("rdx") faulted)
    };
    Outcome { value, faulted }.result().map(drop)
}

pub(super) unsafe fn fetch_add(word: *mut u64, addend: u64) -> Result<u64, Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_fetch_add(word, addend) }.result()
}

pub(super) unsafe fn compare_swap(word: *mut u64, expected: u64, new: u64) -> Result<u64, Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_compare_swap(word, expected, new) }.result()
}
