//! Tells the fabric's users which of their packets are control packets.

use anyrdma_protocol::wire::extension::Message;
use anyrdma_protocol::wire::{roce, ub};

pub(crate) fn is_roce_control(header: &roce::Header) -> bool {
    use roce::Operation::{Acknowledge, CongestionNotification, Extension};
    matches!(header.operation, Acknowledge(_) | CongestionNotification | Extension)
}

pub(crate) fn is_ub_control(header: &ub::Header) -> bool {
    !matches!(header, ub::Header::Reliable { .. })
}

/// Whether a control packet with this payload may overtake data. A probe stands in for a data
/// packet, and would have the ones that it overtook taken for lost.
pub(crate) fn may_overtake(payload: &[u8]) -> bool {
    !matches!(Message::parse(payload), Ok(Message::Probe(..)))
}
