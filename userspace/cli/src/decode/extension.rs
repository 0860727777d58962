//! A message of the extension between anyrdma ends, as named values.

use anyrdma_protocol::congestion::Feedback;
use anyrdma_protocol::wire::extension::{Message, Mishap, Stream};

use super::fields::{Builder, hex};

impl Builder {
    pub(super) fn extension(&mut self, payload: &[u8]) {
        let (kind, stream, feedback) = match Message::parse(payload) {
            Err(_) => return self.put("message", "unknown"),
            Ok(Message::Hello(hello)) => {
                self.put_some("cc", hello.offer.receiver());
                self.put("sprays", hello.offer.sprays);
                self.put_some("accepts", hello.accepts);
                return self.put("message", "hello");
            }
            Ok(Message::Report(stream, report)) => {
                self.put("expected", report.expected.get());
                self.put_some("newest", report.newest.map(|newest| newest.0.get()));
                self.put_some("held_ns", report.newest.map(|newest| newest.1.as_nanos() as u64));
                self.put_some("early", Some(report.early().count()).filter(|&count| count > 0));
                self.put_some("marks", Some(report.marks).filter(|&count| count > 0));
                self.put_some(
                    "trims",
                    Some(report.noted(Mishap::Trimmed).count()).filter(|&count| count > 0),
                );
                ("report", stream, report.feedback)
            }
            Ok(Message::Probe(stream, _)) => ("probe", stream, Feedback::default()),
            Ok(Message::ToReceiver(stream, bytes)) => ("to-receiver", stream, bytes),
            Ok(Message::ToSender(stream, bytes)) => ("to-sender", stream, bytes),
        };
        self.put("message", kind);
        self.put_some("responses", (stream == Stream::Responses).then_some(true));
        self.put_some("feedback", (feedback != Feedback::default()).then(|| hex(&feedback.0)));
    }
}
