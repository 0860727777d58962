//! Protection domains, memory regions and memory windows.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyrdma::raw::{Raw, random};
use anyrdma::{Access, Key, Refusal};
use anyrdma_protocol::memory::{Binding, DomainId, Registration, WindowKind};

use crate::abi::*;
use crate::call::{Failure, Result, get, give, invalid, lock, pointer, sign, status, unsupported};
use crate::device::Context;

/// Each object of a domain holds this, which is how the domain knows that it is in use.
pub(crate) struct Domain {
    pub(crate) id: DomainId,
    pub(crate) context: Arc<Context>,
}

#[repr(C)]
struct Pd {
    c: ibv_pd,
    domain: Arc<Domain>,
}

#[repr(C)]
struct Mr {
    c: ibv_mr,
    domain: Arc<Domain>,
    key: Key,
    registration: Registration,
}

#[repr(C)]
struct Mw {
    c: UnsafeCell<ibv_mw>,
    domain: Arc<Domain>,
    key: Key,
}

impl Domain {
    pub(crate) unsafe fn from_c<'a>(pd: *mut ibv_pd) -> Result<&'a Arc<Self>> {
        unsafe { get(pd.cast::<Pd>(), "the protection domain") }.map(|pd| &pd.domain)
    }

    #[inline]
    pub(crate) fn raw(&self) -> Result<&Raw> {
        self.context.nic.raw()
    }
}

pub(crate) unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    pointer("ibv_alloc_pd", || {
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let domain =
            Domain { id: DomainId(id), context: Arc::clone(unsafe { Context::from_c(context) }?) };
        domain.raw()?;
        Ok(give(Box::new(Pd {
            c: ibv_pd { context, handle: id as u32 },
            domain: Arc::new(domain),
        })))
    })
}

pub(crate) unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    status("ibv_dealloc_pd", || {
        let domain = unsafe { Domain::from_c(pd) }?;
        match Arc::strong_count(domain) - 1 {
            _ if domain.context.nic.is_inherited() => {}
            0 => drop(unsafe { Box::from_raw(pd.cast::<Pd>()) }),
            users => {
                return Err(Failure::new(
                    libc::EBUSY,
                    format_args!("{users} object(s) still use the domain; destroy them first"),
                ));
            }
        }
        Ok(())
    })
}

pub(crate) fn access_of(flags: u32) -> Access {
    let rights = [
        (IBV_ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
        (IBV_ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
        (IBV_ACCESS_REMOTE_READ, Access::REMOTE_READ),
        (IBV_ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
        (IBV_ACCESS_MW_BIND, Access::BIND),
    ];
    rights.into_iter().filter(|(flag, _)| flags & flag != 0).map(|(_, right)| right).collect()
}

fn region_access(flags: u32) -> Result<Access> {
    let (access, known) = (access_of(flags), (IBV_ACCESS_HUGETLB << 1) - 1);
    if flags & IBV_ACCESS_ON_DEMAND != 0 {
        return Err(unsupported("IBV_ACCESS_ON_DEMAND"));
    }
    if flags & !(known | IBV_ACCESS_OPTIONAL_RANGE) != 0 {
        return Err(invalid(format_args!(
            "access is {flags:#x}, but only the flags in {known:#x} exist"
        )));
    }
    if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
        && !access.contains(Access::LOCAL_WRITE)
    {
        return Err(invalid(
            "access allows remote writes or atomics, so it needs IBV_ACCESS_LOCAL_WRITE too",
        ));
    }
    Ok(access)
}

fn check(&Registration { address, host_address, len, access, .. }: &Registration) -> Result {
    let end = address.checked_add(len).and(host_address.checked_add(len));
    let end = end.ok_or_else(|| {
        invalid(format_args!("a length of {len} runs past the end of the address space"))
    })?;
    Ok(Raw::check_memory(host_address..end, access.contains(Access::LOCAL_WRITE))?)
}

/// Enough draws that one is all but certain to be free.
fn key_source() -> Result<impl FnMut() -> u32> {
    let mut keys = random::<8>()?.into_iter();
    Ok(move || keys.next().unwrap_or(0))
}

pub(crate) unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    flags: u32,
) -> *mut ibv_mr {
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr as u64, flags) }
}

pub(crate) use ibv_reg_mr_iova2 as ibv_reg_mr_iova;

pub(crate) unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
) -> *mut ibv_mr {
    pointer("ibv_reg_mr", || {
        let domain = Arc::clone(unsafe { Domain::from_c(pd) }?);
        let registration = Registration {
            domain: domain.id,
            address: if flags & IBV_ACCESS_ZERO_BASED == 0 { iova } else { 0 },
            host_address: addr.expose_provenance() as u64,
            len: length as u64,
            access: region_access(flags)?,
        };
        check(&registration)?;
        let keys = key_source()?;
        let key = domain.raw()?.with(|device| device.register(registration, keys))?;
        lock(&domain.context.regions).insert(key);
        let c = ibv_mr {
            context: unsafe { (*pd).context },
            pd,
            addr,
            length,
            handle: key.0,
            lkey: key.0,
            rkey: key.0,
        };
        Ok(give(Box::new(Mr { c, domain, key, registration })))
    })
}

/// The keys stay the same. After a failure, the region is as it was.
pub(crate) unsafe extern "C" fn ibv_rereg_mr(
    mr: *mut ibv_mr,
    changes: u32,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    flags: u32,
) -> c_int {
    sign("ibv_rereg_mr", || {
        let old = unsafe { get(mr.cast::<Mr>(), "the region") }?;
        let mut new = Mr { domain: Arc::clone(&old.domain), ..*old };
        if changes == 0 || changes >= IBV_REREG_MR_CHANGE_ACCESS << 1 {
            return Err(invalid(format_args!(
                "flags is {changes:#x}, but must be IBV_REREG_MR_CHANGE_* flags"
            )));
        }
        if changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            (new.c.addr, new.c.length) = (addr, length);
            let address = addr.expose_provenance() as u64;
            new.registration = Registration {
                address,
                host_address: address,
                len: length as u64,
                ..new.registration
            };
        }
        if changes & IBV_REREG_MR_CHANGE_PD != 0 {
            (new.c.pd, new.domain) = (pd, Arc::clone(unsafe { Domain::from_c(pd) }?));
            new.registration.domain = new.domain.id;
            if !Arc::ptr_eq(&new.domain.context, &old.domain.context) {
                return Err(invalid("the new domain belongs to another context"));
            }
        }
        if changes & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            new.registration.access = region_access(flags)?;
        }
        check(&new.registration)?;
        new.domain.raw()?.with(|device| device.reregister(new.key, new.registration))?;
        unsafe { *mr.cast::<Mr>() = new };
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    status("ibv_dereg_mr", || {
        let Mr { domain, key, .. } = unsafe { get(mr.cast::<Mr>(), "the region") }?;
        let Ok(raw) = domain.raw() else { return Ok(()) };
        raw.with(|device| {
            (!device.has_windows(*key)).then(|| device.revoke(*key)).ok_or(Refusal::Bound)
        })?;
        lock(&domain.context.regions).remove(key);
        drop(unsafe { Box::from_raw(mr.cast::<Mr>()) });
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    pointer("ibv_alloc_mw", || {
        let domain = Arc::clone(unsafe { Domain::from_c(pd) }?);
        let window_kind = match kind {
            IBV_MW_TYPE_1 => WindowKind::Domain,
            IBV_MW_TYPE_2 => WindowKind::QueuePair,
            _ => return Err(invalid(format_args!("the type is {kind}, but must be 1 or 2"))),
        };
        let keys = key_source()?;
        let key =
            domain.raw()?.with(|device| device.create_window(domain.id, window_kind, keys))?;
        let c = ibv_mw { context: unsafe { (*pd).context }, pd, rkey: key.0, handle: key.0, kind };
        Ok(give(Box::new(Mw { c: c.into(), domain, key })))
    })
}

pub(crate) unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    status("ibv_dealloc_mw", || {
        let Mw { domain, key, .. } = unsafe { get(mw.cast::<Mw>(), "the window") }?;
        let Ok(raw) = domain.raw() else { return Ok(()) };
        raw.with(|device| device.destroy_window(*key));
        drop(unsafe { Box::from_raw(mw.cast::<Mw>()) });
        Ok(())
    })
}

/// A binding of `mw`, which must be of type `kind`. Of `rkey`, only the low byte counts.
pub(crate) unsafe fn binding(
    mw: *mut ibv_mw,
    kind: u32,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Binding> {
    let window = unsafe { get(mw.cast::<Mw>(), "the window") }?;
    if unsafe { (*mw).kind } != kind {
        return Err(invalid(
            "a window of type 1 is bound by ibv_bind_mw, and one of type 2 by a posted request",
        ));
    }
    Ok(Binding {
        window: Key(window.key.0 & !0xFF | rkey & 0xFF),
        region: unsafe { info.mr.cast::<Mr>().as_ref() }.map_or(Key(0), |mr| mr.key),
        address: info.addr,
        len: info.length,
        access: access_of(info.mw_access_flags) & Access::REMOTE,
        zero_based: info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0,
    })
}
