//! Headers against bytes that were worked out from the specification's field lists, without our
//! encoder. The ICRCs are zlib's CRC-32.

use anyrdma_protocol::wire::Reframer;
use anyrdma_protocol::wire::ip::{Datagram, Envelope, Marking};
use anyrdma_protocol::wire::roce::Psn;
use anyrdma_protocol::wire::ub::*;

use crate::host::pattern;
use crate::network::{envelope, frame};

const RTPH: Rtph = Rtph {
    source: Tpn(0x01_0203),
    destination: Tpn(0x04_0506),
    psn: Psn::new(0x07_0809),
    msn: 0x0A_0B0C,
};

fn bytes(hex: &str) -> Vec<u8> {
    let digits: Vec<_> = hex.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
}

fn reliable(transaction: Transaction) -> Header {
    Header::Reliable { rtph: RTPH, is_last: true, wants_ack: true, transaction: Some(transaction) }
}

fn examples() -> Vec<(Header, &'static [u8], String)> {
    const DATA: &str = "81000102 03040506 80070809 000a0b0c";
    let plain = Request {
        tassn: 0x1234,
        initiator: Initiator::Jetty(0xA_BCDE),
        token: Some(0xDEAD_BEEF),
        ..Request::default()
    };
    let memory = Some(Range { address: 0x1122_3344_5566_7788, token_id: 0x9_8765, len: 4 });
    let target = Some(Target { id: 0x1_2345, is_group: true, hint: 0x77 });
    let immediate = Some(Immediate { value: 0x0102_0304_0506_0708, token: 0xCAFE_F00D, len: 4 });
    let request = |request| reliable(Transaction::Request(request));
    let answer = |opcode, verdict, offset| {
        reliable(Transaction::Answer(Answer {
            opcode,
            tassn: 0x1234,
            initiator: 0xA_BCDE,
            verdict,
            offset,
        }))
    };
    let ack = |ack| Header::Ack { rtph: RTPH, ack, congestion: None };
    let range = "11223344 55667788 09876500 00000004";
    vec![
        (
            request(Request { opcode: Opcode::WRITE, order: Order::Strong, memory, ..plain }),
            b"data",
            format!("{DATA} 03181234 200abcde {range} deadbeef 64617461"),
        ),
        (
            request(Request {
                opcode: Opcode::WRITE_WITH_IMMEDIATE,
                order: Order::Relaxed,
                completes_in_order: true,
                target,
                memory,
                immediate,
                ..plain
            }),
            b"data",
            format!(
                "{DATA} 04181234 580abcde 77212345 {range} 01020304 05060708 cafef00d 00000004 deadbeef 64617461"
            ),
        ),
        (
            request(Request {
                opcode: Opcode::WRITE_WITH_NOTIFY,
                memory,
                notify: Some(Notify { address: 8, token_id: 1, token: 2, value: 3 }),
                ..plain
            }),
            b"data",
            format!(
                "{DATA} 05181234 000abcde {range} 00000000 00000008 00000100 00000002 00000000 00000003 deadbeef 64617461"
            ),
        ),
        (
            request(Request {
                opcode: Opcode::READ,
                initiator: Initiator::Context(5),
                vendor: Some(6),
                is_retry: true,
                offset: Some(64),
                memory,
                ..plain
            }),
            b"",
            format!("{DATA} 06191234 02200005 00000006 00000040 {range} deadbeef"),
        ),
        (
            Header::Unreliable {
                eids: Some((Eid([1; 16]), Eid([2; 16]))),
                transaction: Transaction::Request(Request { target, offset: Some(0), ..plain }),
            },
            b"x",
            format!(
                "00310000 {} 00000000 {} {} 00181234 080abcde 77212345 00000000 deadbeef 78000000",
                "00".repeat(12),
                "01".repeat(16),
                "02".repeat(16)
            ),
        ),
        (
            answer(Opcode::TAACK, Verdict::Success { more: 31 }, None),
            b"",
            format!("{DATA} 11001234 1f0abcde"),
        ),
        (
            answer(Opcode::TAACK, Verdict::NotReady(8), None),
            b"",
            format!("{DATA} 11001234 280abcde"),
        ),
        (answer(Opcode::TAACK, Verdict::Abort, None), b"", format!("{DATA} 11001234 620abcde")),
        (
            answer(Opcode::READ_RESPONSE, Verdict::Success { more: 0 }, Some(3)),
            b"data",
            format!("{DATA} 12001234 000abcde 00000003 64617461"),
        ),
        (
            Header::Reliable { rtph: RTPH, is_last: false, wants_ack: false, transaction: None },
            b"",
            "01000102 03040506 40070809 000a0b0c".into(),
        ),
        (ack(Ack::Plain), b"", "02000102 03040506 00070809 000a0b0c".into()),
        (ack(Ack::Gap), b"", "02000102 03040506 00070809 600a0b0c".into()),
        (
            Header::Ack { rtph: RTPH, ack: Ack::Plain, congestion: Some([9; 8]) },
            b"",
            "03000102 03040506 00070809 000a0b0c 09090909 09090909".into(),
        ),
        (
            ack(Ack::Selective(Bitmap::new(Psn::new(0x07_0849), [0, 2, 3, 64]))),
            b"",
            "05000102 03040506 00070809 000a0b0c 01070849 0d000000 00000000 01000000 00000000"
                .into(),
        ),
        (
            Header::Notification { rtph: RTPH, severity: 3 },
            b"",
            format!("08000102 03040506 00070809 000a0b0c c0{}", "00".repeat(15)),
        ),
    ]
}

#[test]
fn each_header_has_its_fields_where_the_specification_puts_them() {
    for (header, payload, hex) in examples() {
        let frame = frame(&envelope(0, 1), &header, payload);
        assert_eq!(frame[42..frame.len() - 4], bytes(&hex), "{header:?}");
        let datagram = Datagram::parse_ethernet(frame[..].into()).unwrap();
        let packet = Packet::parse(&datagram).unwrap();
        assert_eq!(
            (packet.header, &packet.payload.to_vec()[..], datagram.destination_port),
            (header, payload, 4792)
        );
    }
}

#[test]
fn the_icrc_is_plain_crc_32_over_all_but_what_routers_change() {
    let ipv6 = Envelope::new(
        ([2; 6], "2001:2::1".parse().unwrap()),
        ([4; 6], "2001:2::2".parse().unwrap()),
    );
    for (envelope, icrc, free) in [
        (envelope(0, 1), "a538eb54", &[15, 22, 24, 25, 40, 41][..]),
        (ipv6.unwrap(), "ea202d38", &[15, 16, 17, 21, 60, 61]),
    ] {
        let frame =
            frame(&envelope, &Header::Ack { rtph: RTPH, ack: Ack::Plain, congestion: None }, &[]);
        assert_eq!(frame[frame.len() - 4..], bytes(icrc));
        for place in 14..frame.len() {
            let mut changed = frame.clone();
            changed[place] ^= 0x10;
            let is_valid = Datagram::parse_ethernet(changed[..].into())
                .is_ok_and(|datagram| has_valid_icrc(&datagram));
            assert_eq!(is_valid, free.contains(&place), "byte {place}");
        }
    }
}

#[test]
fn a_socket_finds_the_ipv4_id_from_the_icrc() {
    let (envelope, header, marking) =
        (envelope(0, 1), examples()[0].0, Marking { source_port: 9, traffic_class: 0 });
    let outgoing = Outgoing::new(&envelope, &header, 0).with_ip_id(0xBEEF);
    let mut frame = vec![0; outgoing.frame_len()];
    outgoing.emit(&mut frame.as_mut_slice().into(), marking, |_| Ok::<_, ()>(())).unwrap();
    assert_eq!(Reframer::for_ub().reframe(&envelope, marking, &mut frame, 0), Some(0xBEEF));
    assert_eq!(Reframer::default().reframe(&envelope, marking, &mut frame, 0), None);
}

#[test]
fn no_bytes_make_a_parser_panic() {
    let (mut parsed, empty) =
        (0, Header::Reliable { rtph: RTPH, is_last: true, wants_ack: true, transaction: None });
    for seed in 0..100_000 {
        let mut junk = pattern(seed as usize % 200, seed);
        assert!(setup::Message::parse(&junk).is_err());
        let _ = setup::Message::parse(&[b"anyU", &junk[..]].concat());
        // Most of it gets a known opcode and version.
        junk.iter_mut().zip([0x87, 0x31]).for_each(|(byte, mask)| *byte &= mask);
        junk.iter_mut().skip(16).zip([0x1F, 0x3F]).for_each(|(byte, mask)| *byte &= mask);
        let mut frame = frame(&envelope(0, 1), &empty, &vec![0; junk.len()]);
        frame[42..][..junk.len()].copy_from_slice(&junk);
        parsed +=
            u32::from(Packet::parse(&Datagram::parse_ethernet(frame[..].into()).unwrap()).is_ok());
    }
    assert!(parsed > 5000, "{parsed}");
}
