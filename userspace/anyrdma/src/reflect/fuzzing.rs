//! The fuzzer's way in to this layer's parsers.

use super::Record;
use super::carrier::Message;
use super::limits::HEADER;
use super::wire::{Header, Reflection, digest};

/// Reads `bytes` as an operation, as a record and as reflections.
pub fn parse(bytes: &[u8]) {
    // No fuzzer finds the right digest by itself.
    if let Some((fields, payload)) = bytes.split_at_checked(HEADER - 8)
        && let Some(header) =
            Header::parse(0, &[&digest(0, fields, payload).to_le_bytes(), bytes].concat())
    {
        let again = [&header.emit(1, payload), payload].concat();
        assert_eq!(Header::parse(1, &again), Some(header));
    }
    assert!(Record::parse(0, bytes).is_none_or(|record| record.bytes.len() < bytes.len()));
    let mut rest = bytes;
    while let Some(reflection) = Reflection::parse(&mut rest) {
        let mut message = Message::new();
        assert!(reflection.emit(&mut message) && Reflection::parse(&mut &message[..]).is_some());
    }
}
