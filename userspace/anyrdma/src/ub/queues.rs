//! Completion queues and receive queues.

use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::ub::{JfcId, JfrId};

use super::{Completion, Context, Status};
use crate::api::Handle;
use crate::engine::Awaited;
use crate::{Data, Error, Result};

/// A completion queue: where finished work is reported.
///
/// Polling it is also what drives the endpoint at the lowest latency. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct Jfc(Arc<JfcOwner>);

#[derive(Debug)]
struct JfcOwner {
    handle: Handle,
    id: JfcId,
}

impl Jfc {
    pub(super) fn new(handle: &Handle, capacity: u32) -> Result<Self> {
        let id = handle.with_ub(|ub, _| ub.create_jfc(capacity))?;
        Ok(Self(Arc::new(JfcOwner { handle: handle.clone(), id })))
    }

    pub(super) fn id_on(&self, handle: &Handle) -> Result<JfcId> {
        self.0.handle.check_same(handle).map(|()| self.0.id)
    }

    #[inline]
    fn take(&self, out: &mut [Completion]) -> Result<usize> {
        let JfcOwner { handle, id } = &*self.0;
        Ok(handle.poll_for(Awaited::Jfc(*id), |engine| engine.ub_parts().0.poll_jfc(*id, out))?)
    }

    /// Fills the start of `out` with what has finished, and returns that part. It never blocks.
    ///
    /// Failed work is returned too: see [`check`](Self::check).
    #[inline]
    pub fn poll<'a>(&self, out: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let count = self.take(out)?;
        Ok(&out[..count])
    }

    /// Waits for one completion, polling at first and then asleep. A failed one becomes an error.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let mut out = [Completion::default()];
        self.0.handle.wait_for(Awaited::Jfc(self.0.id), timeout, || self.take(&mut out))?;
        self.check(&out[0]).map(|()| out[0])
    }

    /// Sleeps until something has finished, for at most `timeout`, while the background thread drives.
    /// It may return early. Unlike [`wait`](Self::wait) it never spins, and takes no completion.
    pub fn sleep(&self, timeout: Duration) {
        self.0.handle.sleep(Awaited::Jfc(self.0.id), timeout);
    }

    /// Turns a failed completion into an error.
    #[inline]
    pub fn check(&self, completion: &Completion) -> Result<()> {
        match completion.status {
            Status::Success => Ok(()),
            status => Err(Error::UbFailed { status, id: Some(completion.id) }),
        }
    }
}

impl Drop for JfcOwner {
    fn drop(&mut self) {
        self.handle.release(|engine| engine.ub_parts().0.destroy_jfc(self.id));
    }
}

/// A receive queue, which jetties may share. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct Jfr(Arc<JfrOwner>);

#[derive(Debug)]
struct JfrOwner {
    jfc: Jfc,
    id: JfrId,
}

impl Jfr {
    pub(super) fn new(context: &Context, jfc: &Jfc, depth: u32) -> Result<Self> {
        let completions = jfc.id_on(context.handle())?;
        let id = context
            .handle()
            .with_ub(|ub, _| ub.create_jfr(context.domain.id, completions, depth))?;
        Ok(Self(Arc::new(JfrOwner { jfc: jfc.clone(), id })))
    }

    pub(super) fn id_on(&self, handle: &Handle) -> Result<JfrId> {
        self.0.jfc.id_on(handle).map(|_| self.0.id)
    }

    /// Posts a buffer for a message, which will complete with `id`. Messages that overtake each
    /// other take buffers in the order in which they come.
    #[inline]
    pub fn receive<'a>(&self, id: u64, buffer: impl Into<Data<'a>>) -> Result<()> {
        buffer.into().as_buffer(|slices| {
            self.0
                .jfc
                .0
                .handle
                .with_ub(|ub, regions| ub.post_receive(regions, self.0.id, id, slices))
        })
    }
}

impl Drop for JfrOwner {
    fn drop(&mut self) {
        self.jfc.0.handle.release(|engine| {
            let (ub, regions) = engine.ub_parts();
            ub.destroy_jfr(regions, self.id);
        });
    }
}
