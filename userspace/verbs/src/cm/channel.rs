//! Event channels, and the way from the engine's events to the program's.

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr;
use std::sync::{Arc, Mutex};

use anyrdma::raw::Origin;
use anyrdma::raw::cm::Sink;
use anyrdma_protocol::roce::cm::Event;

use super::{Id, device};
use crate::abi::*;
use crate::async_events::Live;
use crate::call::{Failure, Result, get, give, guard, lock, pointer, put, set_errno, sign};
use crate::events::{EventQueue, Poll, wait};
use crate::nic::Process;

#[repr(C)]
pub(super) struct Channel {
    c: UnsafeCell<rdma_event_channel>,
    origin: Origin,
    queue: Arc<EventQueue<Notice>>,
}

/// Programs such as rping destroy a channel while another thread is about to wait on it, which
/// upstream survives by luck. So the last few stay allocated.
#[derive(Default)]
pub(super) struct Retired(VecDeque<Box<Channel>>);

const RETIRED: usize = 64;

struct Notice {
    id: Live<Id>,
    news: News,
}

pub(super) enum News {
    /// An event's number and status, for a step that needs no peer.
    Local(u32, c_int),
    Remote(Event),
}

/// Where an identifier's events go: to its present channel, or nowhere once it is being destroyed.
pub(super) struct Inbox(Mutex<Option<Arc<EventQueue<Notice>>>>);

/// An event that the program has, with the private data that it points to.
#[repr(C)]
pub(super) struct Delivered {
    pub(super) c: rdma_cm_event,
    pub(super) data: Vec<u8>,
    /// Whose destruction waits for it. For a request, that is the listener.
    pub(super) owner: *const Id,
}

impl Channel {
    pub(super) fn create() -> Result<*mut rdma_event_channel> {
        let queue = Arc::new(EventQueue::new()?);
        let c = rdma_event_channel { fd: queue.descriptor() }.into();
        Ok(give(Box::new(Self { c, origin: Origin::here(), queue })))
    }

    pub(super) unsafe fn from_c<'a>(channel: *mut rdma_event_channel) -> Result<&'a Self> {
        match unsafe { get(channel.cast::<Self>(), "the channel") }? {
            channel if channel.origin.is_ancestor() => {
                Err(Failure::new(libc::EIO, "the channel is the parent process's"))
            }
            channel => Ok(channel),
        }
    }
}

impl Inbox {
    pub(super) fn new(channel: &Channel) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(Arc::clone(&channel.queue)))))
    }

    fn push(&self, id: Live<Id>, news: News) {
        if let Some(queue) = &*lock(&self.0) {
            queue.push(Notice { id, news });
        }
    }

    /// Events that wait go along, in order.
    fn redirect(&self, id: &Id, to: Option<&Channel>) {
        let mut queue = lock(&self.0);
        let waiting = queue
            .iter()
            .flat_map(|old| old.extract(|notice| ptr::eq(notice.id.as_ptr(), id)))
            .collect::<Vec<_>>();
        *queue = to.map(|channel| Arc::clone(&channel.queue));
        if let Some(new) = &*queue {
            waiting.into_iter().for_each(|notice| new.push(notice));
        }
    }

    pub(super) fn close(&self, id: &Id) {
        self.redirect(id, None);
    }
}

impl Id {
    /// Only for its own inbox.
    fn live(&self) -> Live<Self> {
        // SAFETY: `rdma_destroy_id` closes the inbox, which drops what waits there and takes no more.
        unsafe { Live::new(self) }
    }

    pub(super) fn announce(&self, event: u32, status: c_int) {
        self.inbox.push(self.live(), News::Local(event, status));
    }

    pub(super) fn sink(&self) -> Sink {
        let (inbox, id) = (Arc::clone(&self.inbox), self.live());
        Box::new(move |event| inbox.push(id.copy(), News::Remote(event)))
    }

    /// Acknowledges the event that a synchronous call has left in the C struct.
    pub(super) fn release_event(&self) {
        // SAFETY: see `Id::c`.
        let event = std::mem::take(unsafe { &mut (*self.c()).event });
        if !event.is_null() {
            // SAFETY: only our own calls leave an event there, and it has just been taken out.
            unsafe { rdma_ack_cm_event(event) };
        }
    }

    /// Without a channel it becomes synchronous.
    pub(super) unsafe fn migrate(&self, channel: *mut rdma_event_channel) -> Result {
        let (mut state, is_synchronous) = (self.state(), channel.is_null());
        if state.is_synchronous && is_synchronous {
            return Ok(());
        }
        let channel = if is_synchronous { Channel::create()? } else { channel };
        self.inbox.redirect(self, Some(unsafe { Channel::from_c(channel) }?));
        let old = std::mem::replace(unsafe { &mut (*self.c()).channel }, channel);
        if std::mem::replace(&mut state.is_synchronous, is_synchronous) {
            self.release_event();
            unsafe { rdma_destroy_event_channel(old) };
        }
        Ok(())
    }
}

impl Delivered {
    pub(super) fn new(id: &Id, event: u32, status: c_int) -> Box<Self> {
        let c = rdma_cm_event { id: id.c(), event, status, ..rdma_cm_event::default() };
        Box::new(Self { c, data: Vec::new(), owner: id })
    }

    /// Both kinds of parameters start with the private data.
    pub(super) fn with_data(mut self: Box<Self>, data: Vec<u8>) -> Box<Self> {
        self.data = data;
        (self.c.param.conn.private_data, self.c.param.conn.private_data_len) =
            (self.data.as_ptr(), self.data.len() as u8);
        self
    }

    /// Lets its owner be destroyed.
    pub(super) unsafe fn disown(&mut self) {
        if let Some(owner) = unsafe { std::mem::take(&mut self.owner).as_ref() }
            .filter(|owner| !owner.origin.is_ancestor())
        {
            owner.unacknowledged.acknowledge(1);
        }
    }
}

pub(crate) extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    pointer("rdma_create_event_channel", || device().and_then(|_| Channel::create()))
}

pub(crate) unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    let _ = guard("rdma_destroy_event_channel", || {
        if let Ok(Channel { queue, .. }) = unsafe { Channel::from_c(channel) } {
            queue.close();
            let retired = &mut lock(&Process::get().cm).retired_channels.0;
            retired.truncate(RETIRED - 1);
            retired.push_front(unsafe { Box::from_raw(channel.cast()) });
        }
        Ok(())
    });
}

pub(crate) unsafe extern "C" fn rdma_migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    sign("rdma_migrate_id", || unsafe { Id::from_c(id)?.migrate(channel) })
}

pub(crate) unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    wait("rdma_get_cm_event", || unsafe {
        let queue = &Channel::from_c(channel)?.queue;
        get(out, "event")?;
        loop {
            let Notice { id, news } = match queue.pop(|notice| notice.id.get().unacknowledged.add())
            {
                Poll::Ready(notice) => notice,
                Poll::Pending(bell) => return Ok(Poll::Pending(bell)),
            };
            let delivered = match news {
                News::Local(event, status) => Some(Delivered::new(id.get(), event, status)),
                News::Remote(event) => id.get().translate(event),
            };
            match delivered {
                Some(delivered) => return put(out, give(delivered)).map(Poll::Ready),
                None => id.get().unacknowledged.acknowledge(1),
            }
        }
    })
}

pub(crate) unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    sign("rdma_ack_cm_event", || unsafe {
        get(event, "the event")?;
        Box::from_raw(event.cast::<Delivered>()).disown();
        Ok(())
    })
}

/// Runs the body of a call. If that says that an event will come, and the identifier is
/// synchronous, waits for the event and fails as it says.
pub(super) unsafe fn call_and_wait(
    name: &str,
    c: *mut rdma_cm_id,
    body: impl FnOnce(&Id) -> Result<bool> + Copy,
) -> c_int {
    let started = guard(name, || {
        let id = unsafe { Id::from_c(c) }?;
        // Once the body has run, its event may lead another thread to destroy the identifier.
        let is_synchronous = id.state().is_synchronous;
        let waits = body(id)? && is_synchronous;
        if waits {
            id.release_event();
        }
        Ok(waits)
    });
    unsafe {
        match started {
            Ok(false) => 0,
            Ok(true) if rdma_get_cm_event((*c).channel, &raw mut (*c).event) == 0 => {
                match *(*c).event {
                    rdma_cm_event { status: 0, .. } => 0,
                    rdma_cm_event { event, status, .. } => {
                        set_errno(if event == RDMA_CM_EVENT_REJECTED || status > 0 {
                            libc::ECONNREFUSED
                        } else {
                            -status
                        });
                        -1
                    }
                }
            }
            _ => -1,
        }
    }
}

/// Waits as `poll` does. No descriptor here is an rsocket.
pub(crate) unsafe extern "C-unwind" fn rpoll(
    descriptors: *mut libc::pollfd,
    count: libc::nfds_t,
    timeout: c_int,
) -> c_int {
    unsafe extern "C-unwind" {
        fn poll(descriptors: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
    }
    unsafe { poll(descriptors, count, timeout) }
}
