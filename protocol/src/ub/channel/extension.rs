//! A channel's side of the extension, which both ends have agreed on when they set it up.
//!
//! Its acknowledgements stay those of the specification, with a report behind their headers.

use super::{Channel, Ends};
use crate::Instant;
use crate::congestion::{Control, Feedback, FlowId, Receivers};
use crate::memory::Source;
use crate::multipath::PathId;
use crate::ub::Outlet;
use crate::ub::port::Step;
use crate::ub::shared::Context;
use crate::wire::extension::{Message, Report, Stream};
use crate::wire::ub::Header;

/// The severity of a CNP that tells of light congestion.
const LIGHT: u8 = 1;

/// The first half of an algorithm's feedback is the CETPH, and the report has the other.
#[inline]
pub(super) fn split(feedback: Feedback) -> (Option<[u8; 8]>, Feedback) {
    let [cetph, rest] = feedback.words();
    (
        (feedback != Feedback::default()).then(|| cetph.to_be_bytes()),
        Feedback::from_words([0, rest]),
    )
}

/// The report behind an acknowledgement's headers, with its feedback whole again.
#[inline]
pub(super) fn report_in(payload: &[u8], cetph: Option<[u8; 8]>) -> Option<Report<'_>> {
    let Ok(Message::Report(_, mut report)) = Message::parse(payload) else { return None };
    report.feedback.0[..8].copy_from_slice(&cetph.unwrap_or_default());
    Some(report)
}

impl Ends {
    fn send_message(&self, path: PathId, message: &Message<'_>, outlet: &mut impl Outlet) -> Step {
        let header = Header::Extension { rtph: self.rtph(0, 0) };
        self.send_on(path, outlet, header, message.emit(&mut [0; _]).into())
    }
}

impl Channel {
    pub(super) fn handle_message(&mut self, now: Instant, observers: &mut Receivers, bytes: &[u8]) {
        match Message::parse(bytes) {
            _ if !self.sender.ledger.is_extended() => {}
            Ok(Message::Probe(_, number)) => {
                self.receiver.on_probe(number);
                // The sender has had to ask, perhaps because the path of our answers is dead.
                self.ends.home = PathId(self.ends.home.0.wrapping_add(1));
            }
            Ok(Message::ToReceiver(_, bytes)) => {
                if let Some(half) = self.observer {
                    observers.get(half.into()).on_control(now, FlowId(self.ends.index), bytes);
                }
            }
            Ok(Message::ToSender(_, bytes)) => self.sender.handle_control(now, bytes),
            _ => {}
        }
    }

    /// Sends any probe, and what the sender half has to say. Returns how many packets.
    #[inline]
    pub(super) fn send_messages(
        &mut self,
        cx: &mut Context<'_>,
        outlet: &mut impl Outlet,
    ) -> usize {
        let mut sent = 0;
        while self.sender.ledger.has_message()
            && outlet.has_room(&self.ends.route)
            && let Some((path, message)) = self.sender.ledger.poll_message(cx.now, Stream::Requests)
        {
            cx.shared.counters.ub_tail_probes += u64::from(matches!(message, Message::Probe(..)));
            self.ends.send_message(path, &message, outlet);
            sent += 1;
        }
        sent
    }

    /// Sends what the receiver half says, if the link has room. It will say it again.
    pub(super) fn send_control(&self, control: Control, outlet: &mut impl Outlet) -> Step {
        match control {
            Control::Notification => {
                let header = Header::Notification { rtph: self.ends.rtph(0, 0), severity: LIGHT };
                self.ends.send(outlet, header, Source::default())
            }
            Control::Custom(bytes) if self.sender.ledger.is_extended() => self.ends.send_message(
                self.ends.home,
                &Message::ToSender(Stream::Requests, bytes),
                outlet,
            ),
            Control::Custom(_) => Step::Idle,
        }
    }
}
