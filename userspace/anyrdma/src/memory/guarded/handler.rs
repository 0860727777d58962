//! The signal handler that makes a guarded access fail. Every other fault goes to the one before ours.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{mem, ptr};

use super::{anyrdma_copy, anyrdma_faulted};

const SIGNALS: [c_int; 2] = [libc::SIGSEGV, libc::SIGBUS];

/// What a signal did before we took it, and before that. None is freed, as a handler may be reading.
struct Displaced {
    action: libc::sigaction,
    earlier: *const Displaced,
}

static DISPLACED: [AtomicPtr<Displaced>; 2] = [const { AtomicPtr::new(ptr::null_mut()) }; 2];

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
