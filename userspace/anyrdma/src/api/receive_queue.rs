//! Receive buffers that several queue pairs share.

use std::sync::Arc;

use anyrdma_protocol::roce::{Capacity, SrqId};

use super::Handle;
use crate::{Data, Domain, Result};

/// Receives for whichever of its queue pairs next gets a message. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue(Arc<Owner>);

#[derive(Debug)]
struct Owner {
    handle: Handle,
    id: SrqId,
}

impl SharedReceiveQueue {
    pub(super) fn new(domain: &Domain, capacity: Capacity) -> Result<Self> {
        let id = domain.handle.with(|engine| engine.device.create_srq(domain.id, capacity))?;
        Ok(Self(Arc::new(Owner { handle: domain.handle.clone(), id })))
    }

    pub(super) fn id_on(&self, handle: &Handle) -> Result<SrqId> {
        self.0.handle.check_same(handle).map(|()| self.0.id)
    }

    /// Posts a buffer. It completes, with `id`, on the queue of the queue pair that takes it.
    #[inline]
    pub fn receive<'a>(&self, id: u64, buffer: impl Into<Data<'a>>) -> Result<()> {
        let Owner { handle, id: srq } = &*self.0;
        buffer.into().as_buffer(|segments| {
            handle.with(|engine| engine.device.post_shared_receive(*srq, id, segments))
        })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.handle.release(|engine| {
            let destroyed = engine.device.destroy_srq(self.id);
            debug_assert!(destroyed.is_ok(), "every queue pair keeps its queues alive");
        });
    }
}
