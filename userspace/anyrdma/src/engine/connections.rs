//! Connection management in the engine: sends the manager's messages, and hands out its events.

use anyrdma_protocol::Instant;
use anyrdma_protocol::roce::cm::{Event, Id, Manager};
use rustc_hash::FxHashMap;

use super::switchboard::send_in_memory;
use crate::link::udp::Courier;
use crate::link::{Links, management, shm};

/// Takes the events of one ID. It runs under the engine's lock, so it must not call the endpoint.
pub type Sink = Box<dyn FnMut(Event) + Send>;

enum Owner {
    Sink(Sink),
    /// A request that its listener's owner has yet to look at, with what has happened since.
    Unclaimed {
        listener: Id,
        events: Vec<Event>,
    },
}

pub(crate) struct Connections {
    pub(crate) manager: Manager,
    /// In a named memory there is none, and messages take the rings.
    pub(super) courier: Option<Courier>,
    owners: FxHashMap<Id, Owner>,
}

impl Connections {
    pub(super) fn new(manager: Manager, courier: Option<Courier>) -> Self {
        Self { manager, courier, owners: FxHashMap::default() }
    }

    pub(crate) fn set_sink(&mut self, id: Id, mut sink: Sink) {
        if let Some(Owner::Unclaimed { events, .. }) = self.owners.remove(&id) {
            events.into_iter().for_each(&mut sink);
        }
        self.owners.insert(id, Owner::Sink(sink));
    }

    pub(crate) fn close(&mut self, now: Instant, id: Id) {
        self.manager.close(now, id);
        self.owners.remove(&id);
    }

    /// Also refuses the requests that nobody has looked at.
    pub(crate) fn close_listener(&mut self, now: Instant, id: Id) {
        self.close(now, id);
        let is_orphan = |_: &Id, owner: &mut Owner| matches!(owner, Owner::Unclaimed { listener, .. } if *listener == id);
        self.owners.extract_if(is_orphan).for_each(|(orphan, _)| self.manager.close(now, orphan));
    }

    /// Does all that is due.
    pub(super) fn run(&mut self, now: Instant, links: &mut Links) {
        self.manager.handle_timeout(now);
        while let Some(datagram) = self.manager.poll_transmit(now) {
            let sent = match &self.courier {
                Some(courier) => courier.send(&datagram, &mut links.capture),
                None => management::frame(&datagram, shm::SOURCE_PORT, &mut links.capture)
                    .map(|frame| send_in_memory(&frame, datagram.hosts.1, links)),
            };
            if let Err(cause) = sent {
                self.manager.handle_refusal(now, datagram.id, datagram.hosts.1, cause);
            }
        }
        while let Some((id, event)) = self.manager.poll_event() {
            if let Event::Request(request) = &event {
                self.owners
                    .insert(request.id, Owner::Unclaimed { listener: id, events: Vec::new() });
            }
            match self.owners.get_mut(&id) {
                Some(Owner::Sink(sink)) => sink(event),
                Some(Owner::Unclaimed { events, .. }) => events.push(event),
                None => {}
            }
        }
    }
}
