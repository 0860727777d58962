//! Memory accesses that fail, and do not crash, when their memory has been unmapped.
//!
//! Registering pins nothing, so a program can unmap what a peer then writes to. Each access here is
//! a leaf function in one block of code. If one faults, the signal handler makes it return a
//! failure. That costs nothing until it happens. Every other fault goes to the handler before ours.

use std::arch::global_asm;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use anyrdma_protocol::memory::Fault;

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];

/// What each signal did before. Entries are never freed, since a handler may be reading one.
static DISPLACED: [AtomicPtr<libc::sigaction>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; 2];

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
    "    mov rcx, rdx",
    "    rep movsb",
    "    xor edx, edx",
    "    ret",
    "anyrdma_label anyrdma_store_byte",
    "    mov byte ptr [rdi], sil",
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
);

unsafe extern "C" {
    fn anyrdma_copy(to: *mut u8, from: *const u8, len: usize) -> Outcome;
    fn anyrdma_store_byte(to: *mut u8, byte: u8) -> Outcome;
    fn anyrdma_store(to: *mut u64, value: u64) -> Outcome;
    fn anyrdma_fetch_add(word: *mut u64, addend: u64) -> Outcome;
    fn anyrdma_compare_swap(word: *mut u64, expected: u64, new: u64) -> Outcome;
    fn anyrdma_faulted() -> Outcome;
}

impl Outcome {
    #[inline]
    fn result(self) -> Result<u64, Fault> {
        if self.faulted == 0 { Ok(self.value) } else { Err(Fault) }
    }
}

#[inline]
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) -> Result<(), Fault> {
    // SAFETY: the caller's promise, here and below, is that the memory is ours to touch if mapped.
    unsafe { anyrdma_copy(to, from, len) }.result().map(drop)
}

/// Every earlier store shows before this one, as is the rule on x86.
#[inline]
pub(super) unsafe fn store_last(to: *mut u8, byte: u8) -> Result<(), Fault> {
    // SAFETY: see `copy`.
    unsafe { anyrdma_store_byte(to, byte) }.result().map(drop)
}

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
                displaced.store(Box::into_raw(Box::new(current)), Ordering::Release);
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
    // SAFETY: the entry was stored before the handler was installed. A handler that takes one
    // argument does not mind two more.
    unsafe {
        let displaced = &*DISPLACED[usize::from(signal == libc::SIGBUS)].load(Ordering::Acquire);
        // A handler that once displaced ours passes faults back, and would do so for ever. The
        // mark is in the signal's own context, so it goes however that handler leaves.
        let mark = &mut (*context.cast::<libc::ucontext_t>()).uc_link;
        let has_come_back = mem::replace(mark, ptr::dangling_mut()) == ptr::dangling_mut();
        let is_handler = ![libc::SIG_DFL, libc::SIG_IGN].contains(&displaced.sa_sigaction);
        if !is_handler || has_come_back || displaced.sa_flags & libc::SA_RESETHAND != 0 {
            libc::signal(signal, libc::SIG_DFL);
        }
        if is_handler && !has_come_back {
            mem::transmute::<usize, Handler>(displaced.sa_sigaction)(signal, info, context);
        } else if (*info).si_code <= 0 {
            // A real fault happens again on return, but a signal that was sent does not.
            libc::raise(signal);
        }
    }
}
