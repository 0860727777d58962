//! The engine's part in connection management: what callers ask of it, and the background thread's duties.

use anyrdma_protocol::Instant;

use super::switchboard::Switchboard;
use super::{Engine, now};
use crate::share::name::{Mailbox, Name};
use crate::{Error, Result};

impl Engine {
    /// Runs `action` on connection management, and sends what that gives rise to.
    pub(crate) fn manage<T>(
        &mut self,
        action: impl FnOnce(&mut Switchboard, Instant) -> T,
    ) -> Result<T> {
        let now = now();
        // A goodbye must not overtake the ACKs that are being held.
        if self.send_acks(now) > 0 {
            self.links.flush(now);
            self.last_traffic = now;
        }
        let switchboard =
            self.switchboard.as_mut().map_err(|problem| Error::Port(problem.clone()))?;
        let outcome = action(switchboard, now);
        switchboard.connections.run(now, &mut self.links);
        let due = Instant::earliest(self.next_duty, switchboard.connections.manager.poll_timeout());
        if std::mem::replace(&mut self.next_duty, due) != due || self.links.intake.has_duties() {
            self.watch.summon();
        }
        Ok(outcome)
    }

    /// Has the requests for these ports come here.
    pub(crate) fn open_ports(&mut self, claims: Vec<(Name, Mailbox)>) -> Result<()> {
        for (name, mailbox) in claims {
            match (self.links.named_memory(), name) {
                (Some(member), Name::Port(space, address)) => member.open_port(space, address)?,
                _ => self
                    .watch
                    .always(mailbox.descriptor())
                    .map_err(Error::system("watch a port"))?,
            }
            self.manage(|board, _| board.claims.insert(name, mailbox))?;
        }
        Ok(())
    }

    pub(crate) fn close_ports(&mut self, names: &[Name]) {
        for &name in names {
            if let (Some(member), Name::Port(space, address)) = (self.links.named_memory(), name) {
                member.close_port(space, address);
            }
            let _ = self.manage(|board, _| board.claims.remove(&name));
        }
    }

    /// What only the background thread does. Returns when more is due.
    pub(super) fn do_duties(&mut self, now: Instant) -> Option<Instant> {
        self.errands.drain(..).for_each(|errand| errand());
        let Ok(switchboard) = &mut self.switchboard else {
            self.links.intake.soundings.clear();
            self.links.intake.strays.clear();
            return None;
        };
        let due = switchboard.run(
            now,
            self.mailbox.as_ref(),
            &mut self.links,
            &mut self.device,
            self.ub.as_mut(),
        );
        self.next_duty = if self.links.intake.has_duties() { Some(now) } else { due };
        self.next_duty
    }
}
