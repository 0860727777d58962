//! What comes from a peer: packets, the messages in them, and the lines that set connections up.
//!
//! The first byte chooses the parser. What it takes must read the same once it is written again.

#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../../userspace/cli/src"]
mod cli {
    pub(crate) mod output;
    pub(crate) mod tcp;

    pub(crate) mod cp {
        mod destination;
        mod steps;

        pub(crate) fn check(bytes: &[u8]) {
            use std::os::unix::ffi::OsStrExt;
            _ = destination::Destination::parse(
                std::ffi::OsStr::from_bytes(bytes),
                "file".as_ref(),
            );
            _ = serde_json::from_slice::<steps::Offer>(bytes);
            _ = serde_json::from_slice::<steps::Answer>(bytes);
            let Some((&tag, bytes)) = bytes.split_first() else { return };
            let schema = anyrdma::reflect::Schema { tag: tag.into(), version: 1 };
            if let Some(step) = steps::Step::parse(schema, bytes) {
                let mut again = Vec::new();
                assert_eq!(steps::Step::parse(step.emit(&mut again), &again), Some(step));
            }
        }
    }

    pub(crate) mod perf {
        mod connection;
        mod control;
        mod histograms;
        mod plan;
        mod report;
        mod staged;
        mod unified_bus;

        use plan::{Operation, Plan};
        use report::Report;
        use unified_bus::Axes;

        pub(crate) fn check(line: &[u8]) {
            if let Ok(control::Message::Hello { plan, .. }) = serde_json::from_slice(line)
                && plan.check().is_ok()
            {
                assert!(plan.slot(u64::MAX).end <= plan.bytes(plan.slots()));
                assert!(plan.bytes(plan.slots().max(plan.depth())) <= 1 << 31);
                assert!(plan.patience_in_flight().as_secs() < 3600);
            }
        }
    }
}

use std::convert::Infallible;
use std::fmt::{Debug, Display};
use std::str::FromStr;

use anyrdma_protocol::wire::ip::{Datagram, Envelope, Marking};
use anyrdma_protocol::wire::roce::Run;
use anyrdma_protocol::wire::sounding::Sounding;
use anyrdma_protocol::wire::{Chunks, Reframer, check_icrc_while, cm, extension, roce, ub};
use cli::{output, tcp};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

const MARKING: Marking = Marking { source_port: 50_000, traffic_class: 0 };

fn envelope(is_ipv6: bool) -> Envelope {
    let ip = if is_ipv6 { [1; 16].into() } else { [1; 4].into() };
    Envelope::new(([2, 0, 0, 0, 0, 1], ip), ([2, 0, 0, 0, 0, 2], ip)).unwrap()
}

/// Parses a datagram as `$protocol`, and does so again after building a frame from the outcome.
macro_rules! check_packet {
    ($protocol:ident, $datagram:expr) => {
        $protocol::has_valid_icrc($datagram);
        $protocol::trimmed($datagram);
        if let Ok(packet) = $protocol::Packet::parse($datagram) {
            let (envelope, payload) =
                (envelope($datagram.source.is_ipv6()), packet.payload.to_vec());
            let outgoing = $protocol::Outgoing::new(&envelope, &packet.header, payload.len());
            let outgoing = outgoing.with_tag($datagram.tag);
            let mut frame = vec![0; outgoing.frame_len()];
            let Ok(()) = outgoing.emit(&mut frame.as_mut_slice().into(), MARKING, |part| {
                part.copy_from_slice(&payload);
                Ok::<_, Infallible>(())
            });
            let datagram = Datagram::parse_ethernet(frame[..].into()).unwrap();
            let again = $protocol::Packet::parse(&datagram).unwrap();
            assert_eq!((again.header, again.payload.head()), (packet.header, &payload[..]));
            assert!($protocol::has_valid_icrc(&datagram));
        }
    };
}

fn check_frame(frame: &[u8], split: usize) {
    let (head, tail) = frame.split_at_checked(split).unwrap_or((frame, &[]));
    if let Ok(datagram) = Datagram::parse_ethernet(Chunks::new([head, tail, &[]])) {
        check_packet!(roce, &datagram);
        check_packet!(ub, &datagram);
    }
    if let Some(usual) = Datagram::parse_usual(frame) {
        let general = Datagram::parse_ethernet(frame.into()).unwrap();
        assert!(general.check_length().is_ok() && general.payload.head() == usual.payload.head());
    }
    check_icrc_while(&mut frame.to_vec(), split, |_, crc| crc);
}

/// As the `udp` link gets it: with no outer headers, and perhaps as the start of a run.
fn check_datagram(payload: &[u8], choice: u8) {
    let envelope = envelope(choice & 1 == 1);
    for (mut reframer, is_ub) in [(Reframer::default(), false), (Reframer::for_ub(), true)] {
        let mut frame = [&vec![0; envelope.header_len()], payload].concat();
        let id = reframer.reframe(&envelope, MARKING, &mut frame, choice.into());
        let datagram = Datagram::parse_ethernet(frame[..].into()).unwrap();
        if id.is_some() && payload.len() >= 16 {
            assert!(if is_ub {
                ub::has_valid_icrc(&datagram)
            } else {
                roce::has_valid_icrc(&datagram)
            });
        }
        check_frame(&frame, usize::MAX);
        anyrdma_lab::fuzzing::switch_frame(&frame, choice);
    }
    if let Some((last, rest)) = payload.split_at_checked(choice.into())
        && let Some(run) = Run::after(&envelope, 1, 0, last)
    {
        assert!(run.payloads(rest).all(|payload| payload.len() == run.payload_len));
    }
}

fn check_message(bytes: &[u8]) {
    if let Ok(message) = cm::Message::parse(bytes) {
        assert_eq!(cm::Message::parse(&message.emit(1)), Ok(message));
    }
    if let Ok(message) = ub::setup::Message::parse(bytes) {
        assert_eq!(ub::setup::Message::parse(&message.to_bytes()), Ok(message));
    }
    if let Some(sounding) = Sounding::parse(bytes) {
        assert_eq!(Sounding::parse(&sounding.to_bytes(sounding.min_len())), Some(sounding));
    }
    // A peer's report may be longer than any of ours.
    if let Ok(message) = extension::Message::parse(bytes)
        && bytes.len() <= extension::Message::MAX_LEN
    {
        assert_eq!(extension::Message::parse(message.emit(&mut [0; _])), Ok(message));
    }
}

fn check_line<T: FromStr + Display + Debug + PartialEq>(line: &str) {
    if let Ok(value) = line.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for capture in anyrdma_fuzz::files_in("vectors/rxe", "pcap") {
        let mut reader = pcap_file::pcap::PcapReader::new(&capture[..]).unwrap();
        while let Some(Ok(packet)) = reader.next_raw_packet() {
            let payload = Datagram::parse_ethernet(packet.data[..].into()).unwrap().payload.head();
            seeds.push([&[0, 0], &packet.data[..]].concat());
            seeds.push([&[1, 0], payload].concat());
            seeds.extend(payload.get(20..20 + cm::LEN).map(|message| [&[2, 0], message].concat()));
        }
    }
    let lines: [&[u8]; _] = [
        b"\x04\0ip=::1 qpn=9 psn=7 mtu=1024 reads=16 address=0 len=4096 key=3",
        b"\x04\0ip=1.2.3.4 eid=::1 mtu=1024 jetty=1 segment=1 token=2 mode=ROI group=false address=0 len=1",
        br#"50{"name":[97],"size":1,"mode":420,"force":false}"#,
        br#"60{"hello":{"plan":{"operation":"write","size":64,"latency":false,"verify":true,"stage":"committed","ub":{"mode":"roi","order":"no","fence":false,"in_order":"none"}},"address":""}}"#,
    ];
    seeds.extend(lines.map(Vec::from));
    // A fuzzer does not guess these magic numbers.
    let starts: [&[u8]; _] =
        [b"anyU\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x04", b"\x01\0\0\0anyR", b"\xFFecho\0\0\x01\x01"];
    seeds.extend(starts.map(|start| [&[2, 0], start, &[0; 64]].concat()));
    seeds
}

libfuzzer_sys::fuzz_target!(init: anyrdma_fuzz::sow(seeds), |bytes: &[u8]| {
    let &[parser, choice, ref bytes @ ..] = bytes else { return };
    match parser % 8 {
        1 => check_datagram(bytes, choice),
        2 => check_message(bytes),
        3 => anyrdma::reflect::fuzzing::parse(bytes),
        4 => {
            let line = &String::from_utf8_lossy(bytes);
            check_line::<anyrdma::QpAddress>(line);
            check_line::<anyrdma::RemoteRegion>(line);
            check_line::<anyrdma::ub::JettyAddress>(line);
            check_line::<anyrdma::ub::SegmentAddress>(line);
            check_line::<anyrdma::reflect::OperationId>(line);
        }
        5 => cli::cp::check(bytes),
        6 => cli::perf::check(bytes),
        _ => {
            check_frame(bytes, usize::from(choice).wrapping_sub(1));
            anyrdma_lab::fuzzing::switch_frame(bytes, choice);
        }
    }
});
