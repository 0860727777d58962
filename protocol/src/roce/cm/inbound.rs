//! What a manager does with each message that comes.

use std::net::IpAddr;
use std::time::Duration;

use super::connection::{Connection, Phase};
use super::{
    Addresses, Event, Id, Listener, MAX_BACKLOG, Manager, Message, Offer, Path, PortSpace,
    PrivateData, Reason, Request,
};
use crate::Instant;
use crate::wire::cm::{Body, Subject};

/// The time that we ask for while our application thinks, and the most that we grant: 69 s.
const THINKING_TIME: u8 = 24;

impl Manager {
    /// Takes a message that came to the first of `hosts` from the second.
    pub fn handle_message(&mut self, now: Instant, hosts: (IpAddr, IpAddr), message: Message) {
        match &message.body {
            Body::Request { addresses, path, offer, data, .. } => {
                self.handle_request(hosts, &message, addresses, (Some(*path), *offer), data)
            }
            Body::Lookup { addresses, data } => {
                self.handle_request(hosts, &message, addresses, (None, Offer::default()), data)
            }
            _ => match self.addressee(hosts.1, &message) {
                Some(id) => self.handle_answer(now, id, message),
                None => self.handle_stray(hosts, &message),
            },
        }
    }

    /// Says no to a message if it is a request, and keeps no record of it.
    pub fn refuse(&mut self, hosts: (IpAddr, IpAddr), message: &Message, reason: Reason) {
        let data = PrivateData::default();
        let body = match &message.body {
            Body::Request { .. } => Body::Reject { subject: Subject::Request, reason, data },
            Body::Lookup { addresses, .. } => {
                Body::refuse_lookup(addresses.service_id(), reason, data)
            }
            _ => return,
        };
        self.answer(hosts, message, body);
    }

    fn addressee(&self, source: IpAddr, message: &Message) -> Option<Id> {
        let id = match message.to {
            0 => *self.by_client.get(&(source, message.from))?,
            to => Id(to),
        };
        let connection = self.connections.get(&id)?;
        let is_peer = connection.peer_id == message.from || connection.peer_id == 0;
        (connection.hosts.1 == source && is_peer).then_some(id)
    }

    fn answer(&mut self, hosts: (IpAddr, IpAddr), question: &Message, body: Body) {
        let &Message { transaction, from, to, .. } = question;
        if self.outbox.has_time_for_strangers() {
            self.outbox.push(hosts, Message { transaction, from: to, to: from, body });
        }
    }

    fn handle_request(
        &mut self,
        hosts: (IpAddr, IpAddr),
        message: &Message,
        addresses: &Addresses,
        (path, offer): (Option<Path>, Offer),
        data: &PrivateData,
    ) {
        if let Some(id) = self.by_client.get(&(hosts.1, message.from)) {
            let connection = &self.connections[id];
            return match connection.phase {
                // A new request with a recent one's ID must wait until that is forgotten.
                _ if connection.transaction != message.transaction => {}
                _ if !self.outbox.has_time_for_strangers() => {}
                Phase::Deciding if !connection.is_lookup => {
                    connection.send(wait_for(Subject::Request), &mut self.outbox)
                }
                Phase::Accepting | Phase::Lingering => connection.repeat(&mut self.outbox),
                _ => {}
            };
        }
        let admitted = self
            .find_listener(hosts, addresses, path)
            .and_then(|listener| Ok((listener, self.new_id().map_err(|_| Reason::NO_RESOURCES)?)));
        let (listener, id) = match admitted {
            Ok(ids) => ids,
            Err(reason) => return self.refuse(hosts, message, reason),
        };
        match self.listeners.get_mut(&listener) {
            Some(Listener { undecided, .. }) if *undecided < MAX_BACKLOG => *undecided += 1,
            _ => return,
        }
        let mut connection =
            Connection::new(id, hosts, message.transaction, addresses, path.is_none());
        (connection.peer_id, connection.peer_qpn) = (message.from, offer.qpn);
        connection.listener = Some(listener);
        self.connections.insert(id, connection);
        self.by_client.insert((hosts.1, message.from), id);
        let request = Request { id, hosts, addresses: *addresses, path, offer, data: data.clone() };
        self.events.push_back((listener, Event::Request(Box::new(request))));
    }

    fn find_listener(
        &self,
        hosts: (IpAddr, IpAddr),
        addresses: &Addresses,
        path: Option<Path>,
    ) -> Result<Id, Reason> {
        let wanted = addresses.server;
        // The client writes these addresses, and must not pose as another host, or as a local one.
        let is_true =
            |named: IpAddr, real| named == real || (named.is_loopback() && hosts.0 == hosts.1);
        let is_honest = is_true(wanted.ip(), hosts.0) && is_true(addresses.client.ip(), hosts.1);
        let takes = |Listener { space, address, .. }: &Listener| {
            let is_wildcard =
                address.ip().is_unspecified() && (address.is_ipv6() || wanted.is_ipv4());
            (*space, address.port()) == (addresses.space, wanted.port())
                && (is_wildcard || address.ip() == wanted.ip())
        };
        let candidates = self.listeners.iter().filter(|(_, listener)| is_honest && takes(listener));
        let closest = candidates.min_by_key(|(_, listener)| {
            (listener.address.ip().is_unspecified(), listener.address.is_ipv6())
        });
        let (&id, _) = closest.ok_or(Reason::NO_LISTENER)?;
        match (addresses.space, path) {
            (PortSpace::TCP, None) | (PortSpace::UDP, Some(_)) => Err(Reason::WRONG_SERVICE),
            (_, Some(path)) if path.mtu > self.max_mtu => Err(Reason::WRONG_MTU),
            _ => Ok(id),
        }
    }

    fn handle_answer(&mut self, now: Instant, id: Id, message: Message) {
        let connection = &self.connections[&id];
        let (phase, hosts, is_lookup) = (connection.phase, connection.hosts, connection.is_lookup);
        let is_stale = connection.transaction != message.transaction;
        let is_missing = matches!(
            message.body,
            Body::Reject { reason: Reason::NO_LISTENER, .. } | Body::LookupReply { status: 1, .. }
        );
        if is_lookup != matches!(message.body, Body::LookupReply { .. })
            || (is_missing && self.waits_for_server(now, id))
        {
            return;
        }
        match (phase, message.body.clone()) {
            (Phase::Requesting, Body::Reply { .. } | Body::LookupReply { .. }) if is_stale => {}
            (Phase::Requesting, Body::Reply { offer, data }) => {
                self.change(id, |connection, _| {
                    (connection.peer_id, connection.peer_qpn) = (message.from, offer.qpn)
                });
                self.report(now, id, Phase::Confirming, Event::Reply(offer, data));
            }
            (Phase::Confirming, Body::Reply { .. }) => {
                self.answer(hosts, &message, wait_for(Subject::Reply))
            }
            (Phase::Established, Body::Reply { .. }) => self.answer(hosts, &message, Body::Ready),
            (Phase::Requesting, Body::LookupReply { status, offer, data, .. }) => {
                let event = match status {
                    0 => Event::Resolved(offer, data),
                    1 => Event::Rejected(Reason::NO_LISTENER, data),
                    _ => Event::Rejected(Reason::APPLICATION, data),
                };
                self.report(now, id, Phase::Over, event);
            }
            (Phase::Requesting | Phase::Accepting, Body::Wait { timeout, .. }) => {
                let wait = Duration::from_nanos(4096 << timeout.min(THINKING_TIME));
                self.change(id, |connection, _| {
                    if !std::mem::replace(&mut connection.is_extended, true) {
                        connection.gives_up_at = connection.gives_up_at.max(now + wait);
                    }
                });
            }
            (Phase::Accepting, Body::Ready) => {
                self.report(now, id, Phase::Established, Event::Established)
            }
            (Phase::Established | Phase::Disconnecting, Body::Reject { .. })
            | (Phase::Disconnecting, Body::Disconnected) => {
                self.report(now, id, Phase::Lingering, Event::Disconnected)
            }
            (Phase::Lingering, Body::Reply { .. }) if self.connections[&id].has_refused_reply() => {
                self.connections[&id].repeat(&mut self.outbox)
            }
            (Phase::Lingering | Phase::Over, _) => self.handle_stray(hosts, &message),
            (_, Body::Reject { reason, data, .. }) => {
                self.report(now, id, Phase::Lingering, Event::Rejected(reason, data))
            }
            (
                Phase::Accepting | Phase::Confirming | Phase::Established | Phase::Disconnecting,
                Body::Disconnect(_),
            ) => {
                self.answer(hosts, &message, Body::Disconnected);
                // The confirmation was lost, but the client did have its connection.
                if phase == Phase::Accepting {
                    self.report(now, id, Phase::Established, Event::Established);
                }
                self.report(now, id, Phase::Lingering, Event::Disconnected);
            }
            _ => {}
        }
    }

    /// Tells the sender of a question that its connection is no more.
    fn handle_stray(&mut self, hosts: (IpAddr, IpAddr), message: &Message) {
        let unknown = |subject| Body::Reject {
            subject,
            reason: Reason::UNKNOWN_CONNECTION,
            data: PrivateData::default(),
        };
        match message.body {
            Body::Disconnect(_) => self.answer(hosts, message, Body::Disconnected),
            Body::Reply { .. } => self.answer(hosts, message, unknown(Subject::Reply)),
            Body::Ready => self.answer(hosts, message, unknown(Subject::Other)),
            _ => {}
        }
    }
}

fn wait_for(subject: Subject) -> Body {
    Body::Wait { subject, timeout: THINKING_TIME }
}
