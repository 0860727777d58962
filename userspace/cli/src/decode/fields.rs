//! A packet as named values.

use anyrdma_protocol::memory::Atomic;
use anyrdma_protocol::wire::ip::ECN_MARKED;
use anyrdma_protocol::wire::roce::{self, Aeth, Bth, Nak, Operation, Packet, Reth, Syndrome};
use anyrdma_protocol::wire::ub;
use serde_json::{Map, Value};

use super::file::Frame;
use super::unified_bus;

pub(super) type Fields = Map<String, Value>;

pub(super) struct Builder(Fields);

/// The fields of a frame, if it is for one of our ports. Those of the contract are always there.
pub(super) fn describe(frame: &Frame<'_>) -> Option<Fields> {
    let datagram = &frame.datagram;
    let is_roce = datagram.destination_port == roce::PORT;
    if !is_roce && datagram.destination_port != ub::PORT {
        return None;
    }
    let bth = datagram.payload.head().first_chunk().filter(|_| is_roce).map(Bth::parse);
    let mut fields = Builder(Fields::new());
    fields.put("frame", frame.number);
    fields.put("protocol", if is_roce { "roce" } else { "ub" });
    fields.put("source", datagram.source.to_string());
    fields.put("destination", datagram.destination.to_string());
    fields.put("source_port", datagram.source_port);
    let bus = (!is_roce).then(|| ub::Packet::parse(datagram));
    let header = bus.and_then(Result::ok).map(|packet| packet.header);
    let rtph = header.as_ref().and_then(ub::Header::rtph);
    let name = bth.map(|bth| bth.opcode.to_string()).or(header.as_ref().map(unified_bus::name));
    fields.put("opcode", bth.map(|bth| bth.opcode.0).or(header.as_ref().map(ub::Header::opcode)));
    fields.put("name", name.as_deref().unwrap_or(if is_roce { "RoCEv2" } else { "UB" }));
    fields.put("dest_qp", bth.map(|bth| bth.dest_qp.get()).or(rtph.map(|rtph| rtph.destination.0)));
    fields.put("psn", bth.map(|bth| bth.psn).or(rtph.map(|rtph| rtph.psn)).map(|psn| psn.get()));
    if let Some(bth) = bth {
        fields.put("p_key", bth.p_key);
        fields.put("ack_request", bth.ack_request);
        fields.put("solicited", bth.solicited);
    }
    let is_cut = frame.is_cut && datagram.check_length().is_err();
    let payload = match bus {
        Some(packet) => {
            packet.inspect(|packet| fields.unified_bus(packet)).map(|packet| packet.payload)
        }
        None => Packet::parse(datagram)
            .inspect(|packet| fields.operation(packet))
            .map(|packet| packet.payload),
    };
    let has_valid_icrc = if is_roce { roce::has_valid_icrc } else { ub::has_valid_icrc };
    fields.put_some("ce", (datagram.traffic_class & ECN_MARKED == ECN_MARKED).then_some(true));
    fields.put_some("cci", datagram.tag.map(|tag| tag.cci));
    match payload {
        _ if datagram.is_trimmed() && !is_cut && !has_valid_icrc(datagram) => {
            fields.put("problem", "trimmed by a switch")
        }
        Ok(payload) => fields.put("payload", payload.len()),
        Err(_) if is_cut => fields.put("problem", "cut short by the capture's snap length"),
        Err(malformed) => fields.put("problem", malformed.to_string()),
    }
    fields.put("icrc_ok", (!is_cut).then(|| has_valid_icrc(datagram)));
    Some(fields.0)
}

pub(super) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Builder {
    pub(super) fn put(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.to_owned(), value.into());
    }

    pub(super) fn put_some(&mut self, key: &str, value: Option<impl Into<Value>>) {
        value.into_iter().for_each(|value| self.put(key, value));
    }

    fn operation(&mut self, packet: &Packet<'_>) {
        match packet.header.operation {
            Operation::Extension => self.extension(packet.payload.head()),
            Operation::Send { immediate, invalidate, .. } => {
                self.put_some("immediate", immediate);
                self.put_some("invalidate", invalidate.map(|key| key.0));
            }
            Operation::Write { target, immediate, .. } => {
                target.into_iter().for_each(|target| self.reth(target));
                self.put_some("immediate", immediate);
            }
            Operation::Datagram { deth, immediate } => {
                self.put("q_key", deth.q_key);
                self.put("source_qp", deth.source_qp.get());
                self.put_some("immediate", immediate);
            }
            Operation::ReadRequest(target)
            | Operation::AtomicWrite(target)
            | Operation::Flush { target, .. } => self.reth(target),
            Operation::ReadResponse { aeth: Some(aeth), .. } | Operation::Acknowledge(aeth) => {
                self.aeth(aeth)
            }
            Operation::Atomic { address, key, atomic } => {
                self.put("address", address);
                self.put("r_key", key.0);
                match atomic {
                    Atomic::FetchAdd(addend) => self.put("add", addend),
                    Atomic::CompareSwap { expected, new } => {
                        self.put("compare", expected);
                        self.put("swap", new);
                    }
                    _ => {}
                }
            }
            Operation::AtomicAcknowledge { aeth, original } => {
                self.aeth(aeth);
                self.put("original", original);
            }
            _ => {}
        }
    }

    fn reth(&mut self, reth: Reth) {
        self.put("address", reth.address);
        self.put("r_key", reth.key.0);
        self.put("length", reth.len);
    }

    fn aeth(&mut self, aeth: Aeth) {
        let answer = match aeth.syndrome {
            Syndrome::Ack(_) => "ack",
            Syndrome::ReceiverNotReady(_) => "rnr",
            Syndrome::Nak(Nak::Sequence) => "nak-sequence",
            Syndrome::Nak(Nak::InvalidRequest) => "nak-invalid-request",
            Syndrome::Nak(Nak::RemoteAccess) => "nak-remote-access",
            Syndrome::Nak(Nak::RemoteOperation) => "nak-remote-operation",
            Syndrome::Reserved(_) => "reserved",
        };
        self.put("answer", answer);
        self.put("syndrome", aeth.syndrome.to_byte());
        self.put("msn", aeth.msn);
    }
}
