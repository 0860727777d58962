//! Socket addresses, to and from C.

use std::net::SocketAddr;

use rustix::net::SocketAddrAny;

use crate::call::{Failure, Result, get};

/// The size of an address of this family, if we have it.
pub(super) fn len_of(family: libc::sa_family_t) -> Option<libc::socklen_t> {
    match family.into() {
        libc::AF_INET => Some(size_of::<libc::sockaddr_in>() as _),
        libc::AF_INET6 => Some(size_of::<libc::sockaddr_in6>() as _),
        _ => None,
    }
}

pub(super) unsafe fn read(address: *const libc::sockaddr) -> Result<SocketAddr> {
    let family = unsafe { *get(address.cast::<libc::sa_family_t>(), "the address")? };
    let refusal = || {
        Failure::new(
            libc::EAFNOSUPPORT,
            format_args!("the address family is {family}, but must be AF_INET or AF_INET6"),
        )
    };
    let any = unsafe { SocketAddrAny::read(address.cast(), len_of(family).ok_or_else(refusal)?) };
    let address = SocketAddr::try_from(any)?;
    Ok(SocketAddr::new(address.ip().to_canonical(), address.port()))
}

/// A link-local address gets the interface with index `scope`.
pub(super) fn storage(mut address: SocketAddr, scope: u32) -> libc::sockaddr_storage {
    if let SocketAddr::V6(address) = &mut address
        && address.ip().is_unicast_link_local()
    {
        address.set_scope_id(scope);
    }
    let any = SocketAddrAny::from(address);
    // SAFETY: zeros are a valid storage, which has room for any address.
    unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        (&raw mut storage).cast::<u8>().copy_from(any.as_ptr().cast(), any.addr_len() as usize);
        storage
    }
}
