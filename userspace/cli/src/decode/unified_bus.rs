//! A Unified Bus packet as named values.

use anyrdma_protocol::wire::ub::setup::{Kind, Message};
use anyrdma_protocol::wire::ub::{
    Ack, Answer, Header, Initiator, Order, Packet, Request, Transaction, Verdict,
};

use super::fields::{Builder, hex};

/// The transaction's opcode if there is one, and else the kind of transport packet.
pub(super) fn name(header: &Header) -> String {
    let name = match header {
        _ if Message::is_in(header) => "SETUP",
        Header::Unreliable { transaction, .. }
        | Header::Reliable { transaction: Some(transaction), .. } => {
            &transaction.opcode().to_string()
        }
        Header::Reliable { .. } => "DUMMY",
        Header::Ack { ack: Ack::Gap, .. } => "TPNAK",
        Header::Ack { ack: Ack::Selective(_), .. } => "TPSACK",
        Header::Ack { .. } => "TPACK",
        Header::Notification { .. } => "CNP",
        Header::Extension { .. } => "EXTENSION",
    };
    format!("UB_{name}")
}

impl Builder {
    pub(super) fn unified_bus(&mut self, packet: &Packet<'_>) {
        if let Some(rtph) = packet.header.rtph() {
            self.put("source_tpn", rtph.source.0);
            self.put("msn", rtph.msn);
        }
        match &packet.header {
            Header::Unreliable { eids: Some((from, to)), .. } => {
                self.put("source_eid", from.to_string());
                self.put("dest_eid", to.to_string());
            }
            Header::Reliable { is_last, wants_ack, .. } => {
                self.put("last", *is_last);
                self.put("ack_request", *wants_ack);
            }
            Header::Ack { ack: Ack::Selective(bitmap), .. } => {
                self.put("max_psn", bitmap.highest.get());
                self.put("bitmap", hex(bitmap.as_bytes()));
            }
            _ => {}
        }
        if let Header::Ack { congestion: Some(cetph), .. } = &packet.header {
            self.put("cetph", hex(cetph));
        }
        match packet.header.transaction() {
            _ if Message::is_in(&packet.header) => self.setup(&packet.payload.to_vec()),
            Some(Transaction::Request(request)) => self.request(request),
            Some(Transaction::Answer(answer)) => self.answer(answer),
            None if packet.payload.is_empty() => {}
            None => self.extension(packet.payload.head()),
        }
    }

    fn setup(&mut self, payload: &[u8]) {
        let Ok(message) = Message::parse(payload) else { return self.put("setup", "unknown") };
        let kind = match message.kind {
            Kind::Request(_) => "request",
            Kind::Accept(_) => "accept",
            Kind::Busy => "busy",
            Kind::Restarted => "restarted",
            Kind::Reset => "reset",
            Kind::Mismatch => "mismatch",
        };
        self.put("setup", kind);
        self.put("source_tpn", message.source.0);
    }

    fn request(&mut self, request: &Request) {
        self.put("ta_opcode", request.opcode.0);
        self.put("tassn", request.tassn);
        match request.initiator {
            Initiator::Jetty(id) => self.put("jetty", id),
            Initiator::Context(id) => self.put("context", id),
        }
        self.put_some("vendor", request.vendor);
        let order = match request.order {
            Order::None => "NO",
            Order::Relaxed => "RO",
            Order::Strong => "SO",
        };
        self.put("order", order);
        self.put("in_order", request.completes_in_order);
        self.put("retry", request.is_retry);
        if let Some(target) = request.target {
            self.put(if target.is_group { "group" } else { "target" }, target.id);
            self.put_some("hint", target.is_group.then_some(target.hint));
        }
        self.put_some("offset_kib", request.offset);
        if let Some(range) = request.memory {
            self.put("address", range.address);
            self.put("token_id", range.token_id);
            self.put("length", range.len);
        }
        self.put_some("token", request.token);
        self.put_some("immediate", request.immediate.map(|immediate| immediate.value));
        self.put_some("notify_address", request.notify.map(|notify| notify.address));
        self.put_some("notify_value", request.notify.map(|notify| notify.value));
    }

    fn answer(&mut self, answer: &Answer) {
        self.put("ta_opcode", answer.opcode.0);
        self.put("tassn", answer.tassn);
        self.put("jetty", answer.initiator);
        let (verdict, more) = match answer.verdict {
            Verdict::Success { more } => ("success", more),
            Verdict::NotReady(_) => ("rnr", 0),
            Verdict::Early => ("early", 0),
            Verdict::Unsupported => ("unsupported", 0),
            Verdict::Abort => ("abort", 0),
            Verdict::Other(..) => ("other", 0),
        };
        self.put("answer", verdict);
        self.put_some("merged", Some(more).filter(|&more| more > 0));
        self.put_some("offset_kib", answer.offset);
    }
}
