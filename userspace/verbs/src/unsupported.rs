//! The bodies of the exports that `build/exports.txt` does not call `code`.

use crate::call::{Failure, status};

/// Programs probe for these, so saying no is not worth a warning.
pub(crate) fn errno(name: &str) -> isize {
    status(name, || {
        tracing::info!("{name} is not supported");
        Err(Failure::quiet(libc::EOPNOTSUPP))
    }) as isize
}

pub(crate) fn minus(name: &str) -> isize {
    errno(name);
    -1
}

pub(crate) fn null(name: &str) -> isize {
    errno(name);
    0
}

pub(crate) fn inert(_: &str) -> isize {
    0
}
