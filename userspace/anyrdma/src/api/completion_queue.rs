//! Waiting for work to finish.

use std::sync::Arc;
use std::time::Duration;

use anyrdma_protocol::roce::CqId;

use super::Handle;
use super::queue_pair::explain;
use crate::engine::Awaited;
use crate::{Completion, Result, Status};

/// Where finished work is reported, in the order in which each queue was given it.
///
/// Polling it is also what drives the endpoint at the lowest latency. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<Owner>);

#[derive(Debug)]
struct Owner {
    handle: Handle,
    id: CqId,
}

impl CompletionQueue {
    pub(crate) fn new(handle: &Handle, capacity: u32) -> Result<Self> {
        let id = handle.with(|engine| engine.device.create_cq(capacity))?;
        Ok(Self(Arc::new(Owner { handle: handle.clone(), id })))
    }

    pub(super) fn id_on(&self, handle: &Handle) -> Result<CqId> {
        self.0.handle.check_same(handle).map(|()| self.0.id)
    }

    /// Fills the start of `out` with what has finished, and returns that part. It never blocks.
    ///
    /// Failed work is returned too: see [`check`](Self::check).
    #[inline]
    pub fn poll<'a>(&self, out: &'a mut [Completion]) -> Result<&'a [Completion]> {
        let count = self.0.handle.poll(self.0.id, out)?;
        Ok(&out[..count])
    }

    /// Waits for one completion, polling at first and then asleep. A failed one becomes an error.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let completion = self.0.handle.wait(self.0.id, timeout)?;
        self.check(&completion).map(|()| completion)
    }

    /// Sleeps until something has finished, for at most `timeout`, while the background thread drives.
    /// It may return early. Unlike [`wait`](Self::wait) it never spins, and takes no completion.
    pub fn sleep(&self, timeout: Duration) {
        self.0.handle.sleep(Awaited::Cq(self.0.id), timeout);
    }

    /// Turns a failed completion into an error that names the root cause.
    #[inline]
    pub fn check(&self, completion: &Completion) -> Result<()> {
        match completion.status {
            Status::Success => Ok(()),
            _ => Err(explain(&self.0.handle, completion.qpn, Some(*completion))),
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.handle.release(|engine| {
            let destroyed = engine.device.destroy_cq(self.id);
            debug_assert!(destroyed.is_ok(), "every queue pair keeps its queues alive");
        });
    }
}
