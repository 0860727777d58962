//! The fuzzer's way in to this layer's parsers.

use super::Record;
use super::carrier::Message;
use super::limits::HEADER;
use super::wire::{Header, Reflection};

/// Reads `bytes` as an operation, as a record and as reflections.
pub fn parse(bytes: &[u8]) {
    if let Some(header) = Header::parse(0, bytes) {
        let again = [&header.emit(1, &bytes[HEADER..]), &bytes[HEADER..]].concat();
        assert_eq!(Header::parse(1, &again), Some(header));
    }
    assert!(Record::parse(0, bytes).is_none_or(|record| record.bytes.len() < bytes.len()));
    let mut rest = bytes;
    while let Some(reflection) = Reflection::parse(&mut rest) {
        let mut message = Message::new();
        assert!(reflection.emit(&mut message) && Reflection::parse(&mut &message[..]).is_some());
    }
}
