//! Sending what a queue pair, a jetty or the whole endpoint owes before it goes.

use std::time::Duration;

use anyrdma_protocol::ub;
use anyrdma_protocol::wire::roce::Qpn;

use super::switchboard::Switchboard;
use super::{Engine, now};

/// The longest that a queue pair or an endpoint holds up its own end, to send what it owes.
const SETTLE_TIMEOUT: Duration = Duration::from_millis(100);

impl Engine {
    /// Sends the posts that wait, and the ACK and the responses that a queue pair owes before it goes.
    pub(crate) fn settle_debts(&mut self, closing: Option<Qpn>) {
        let Some(qpn) = closing else { return self.settle_while(|_| false) };
        self.device.hurry(Some(qpn));
        self.settle_while(|engine| engine.device.owes_peer(qpn));
    }

    /// Sends the TAACKs that are being held, before a jetty goes.
    pub(crate) fn settle_ub_debts(&mut self) {
        self.settle_while(|engine| engine.ub.as_ref().is_some_and(ub::Device::has_replies));
    }

    /// Does that for all queue pairs, and ends every managed connection. The background thread then
    /// stops, so as not to take along what it reads for other processes.
    pub(super) fn say_goodbye(&mut self) {
        self.is_closing = true;
        self.device.hurry(None);
        self.settle_while(|Self { device, .. }| device.has_responses() || device.has_replies());
        self.settle_ub();
        if let Ok(Switchboard { connections, .. }) = &mut self.switchboard {
            let deadline = now() + SETTLE_TIMEOUT;
            connections.manager.close_all(now());
            while connections.manager.has_messages() && now() < deadline {
                connections.run(now(), &mut self.links);
                std::thread::yield_now();
            }
        }
        self.links.capture.flush();
        let counts = self.counters().iter().filter(|(_, count)| *count > 0);
        tracing::info!(
            "counted:{}",
            counts.map(|(name, count)| format!(" {name}={count}")).collect::<String>()
        );
    }

    /// Answers on Unified Bus take window and may be lost, so this goes on receiving until the peers have them.
    fn settle_ub(&mut self) {
        let deadline = now() + SETTLE_TIMEOUT;
        while let Some(ub) = &mut self.ub {
            ub.hurry();
            if !(ub.owes_peers() || self.links.has_backlog()) || now() > deadline {
                break;
            }
            self.send_acks(now());
            self.drive(now(), None);
            std::thread::yield_now();
        }
    }

    fn settle_while(&mut self, is_owing: impl Fn(&Self) -> bool) {
        let deadline = now() + SETTLE_TIMEOUT;
        // A NIC would have sent what waits here for a batch to fill.
        let mut is_due = self.posts.are_waiting();
        while (is_due || is_owing(self) || self.links.has_backlog()) && now() < deadline {
            self.send_all(now());
            is_due = false;
        }
        self.links.capture.flush();
    }
}
