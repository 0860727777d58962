//! The wire format against packets that Linux Soft-RoCE sent.

use std::convert::Infallible;
use std::fs::{self, File};

use anyrdma_protocol::wire::cm::{Body, Message, PortSpace};
use anyrdma_protocol::wire::ip::{Datagram, Envelope, Marking};
use anyrdma_protocol::wire::roce::{Outgoing, PORT, Packet, Qpn, Reframer, has_valid_icrc};
use anyrdma_protocol::wire::{Chunks, ChunksMut, check_icrc_while};
use pcap_file::pcap::PcapReader;

fn frames() -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    let directory = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../vectors/rxe")).unwrap();
    let mut paths: Vec<_> = directory.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    for path in paths.iter().filter(|path| path.extension().unwrap() == "pcap") {
        let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
        while let Some(packet) = reader.next_raw_packet() {
            frames.push(packet.unwrap().data.into_owned());
        }
    }
    assert!(frames.len() > 400, "only {} frames", frames.len());
    frames
}

/// It also checks that the shortcuts say the same, where they say anything.
fn is_accepted(frame: Chunks<'_>) -> bool {
    let parsed = Datagram::parse_ethernet(frame).ok();
    if frame.head().len() == frame.len() {
        if let Some(usual) = Datagram::parse_usual(frame.head()) {
            let fields = |it: Datagram<'_>| {
                let outer = (it.source, it.destination, it.source_port, it.destination_port);
                (
                    outer,
                    it.traffic_class,
                    it.tag,
                    it.check_length(),
                    it.payload.to_vec(),
                    has_valid_icrc(&it),
                )
            };
            assert_eq!(Some(fields(usual)), parsed.map(fields));
        }
        if let Some(datagram) =
            parsed.filter(|it| it.destination_port == PORT && it.check_length().is_ok())
        {
            assert!(
                check_late(frame.head()).is_none_or(|holds| holds == has_valid_icrc(&datagram))
            );
        }
    }
    parsed.is_some_and(|datagram| Packet::parse(&datagram).is_ok() & has_valid_icrc(&datagram))
}

fn check_late(frame: &[u8]) -> Option<bool> {
    check_icrc_while(&mut frame.to_vec(), frame.len() / 2, |rest, crc| {
        let mut hasher = crc32fast::Hasher::new_with_initial(crc);
        hasher.update(rest);
        hasher.finalize()
    })
}

/// Parses a frame and builds it again, in two buffers that meet at `split`.
fn rebuild(frame: &[u8], split: usize) -> Vec<u8> {
    let datagram = Datagram::parse_ethernet(frame.into()).unwrap();
    let packet = Packet::parse(&datagram).unwrap();
    let mac = |offset: usize| frame[offset..][..6].try_into().unwrap();
    let envelope =
        Envelope::new((mac(6), datagram.source), (mac(0), datagram.destination)).unwrap();
    let outgoing = Outgoing::new(&envelope, &packet.header, packet.payload.len());
    let mut rebuilt = vec![0xEE; outgoing.frame_len()];
    let (head, tail) = rebuilt.split_at_mut(split.min(frame.len()));
    let marking =
        Marking { source_port: datagram.source_port, traffic_class: datagram.traffic_class };
    let mut payload = packet.payload.to_vec().into_iter();
    let Ok(()) = outgoing.emit(&mut ChunksMut::new([head, tail, &mut []]), marking, |part| {
        part.fill_with(|| payload.next().unwrap());
        Ok::<_, Infallible>(())
    });
    rebuilt
}

#[test]
fn what_soft_roce_sent_we_accept_and_would_send_the_same_way() {
    for frame in frames() {
        assert!(is_accepted(frame[..].into()));
        assert_eq!(check_late(&frame), Some(true));
        assert_eq!(Datagram::parse_usual(&frame).is_some(), frame[14] >> 4 == 4);
        let mut rebuilt = rebuild(&frame, usize::MAX);
        assert!(is_accepted(rebuilt[..].into()));
        if frame[14] >> 4 == 4 {
            // Our IPv4 ID is zero, which changes the two checksums.
            for range in [18..20, 24..26, frame.len() - 4..frame.len()] {
                rebuilt[range.clone()].copy_from_slice(&frame[range]);
            }
        }
        assert_eq!(rebuilt, frame);
    }
}

#[test]
fn a_frame_may_be_split_anywhere_after_its_headers() {
    for frame in frames().iter().filter(|frame| frame.len() > 200).step_by(20) {
        let whole = rebuild(frame, usize::MAX);
        for split in 102..frame.len() {
            assert_eq!(rebuild(frame, split), whole);
            assert!(is_accepted(Chunks::new([&frame[..split], &frame[split..], &[]])));
        }
    }
}

#[test]
fn the_icrc_covers_exactly_the_invariant_bits() {
    for frame in frames().iter().step_by(40) {
        let variant_bits = |offset: usize| match (frame[14] >> 4, offset - 14) {
            (4, 1 | 8 | 10 | 11 | 26 | 27 | 32) | (6, 1..=3 | 7 | 46 | 47 | 52) => 0xFF,
            (6, 0) => 0x0F,
            _ => 0,
        };
        for (offset, bit) in
            (14..frame.len()).flat_map(|offset| (0..8).map(move |bit| (offset, 1 << bit)))
        {
            let mut damaged = frame.clone();
            damaged[offset] ^= bit;
            assert_eq!(
                is_accepted(damaged[..].into()),
                variant_bits(offset) & bit != 0,
                "byte {offset}, bit {bit:#x}"
            );
        }
    }
}

#[test]
fn a_truncated_frame_is_refused_but_a_padded_or_tagged_one_is_not() {
    for frame in frames().iter().step_by(10) {
        assert!((0..frame.len()).all(|len| !is_accepted(frame[..len].into())));
        assert!(is_accepted([frame, &[0xAB; 7][..]].concat()[..].into()));
        assert!(is_accepted([&frame[..12], &[0x81, 0, 0, 5], &frame[12..]].concat()[..].into()));
    }
}

#[test]
fn scrambled_headers_are_refused_without_a_panic() {
    let (frames, mut random) = (frames(), fastrand::Rng::with_seed(1));
    for _ in 0..200_000 {
        let original = &frames[random.usize(..frames.len())];
        let mut frame = original.clone();
        for _ in 0..random.usize(..4) {
            frame[random.usize(12..original.len().min(100))] = random.u8(..);
        }
        // The last byte is the ICRC's, so no scrambling can make up for it.
        *frame.last_mut().unwrap() = !original.last().unwrap();
        let (head, tail) = frame.split_at(random.usize(..=frame.len()));
        assert!(!is_accepted(Chunks::new([head, tail, &[]])));
    }
}

/// Takes the headers off a frame as a socket does, and has them put back.
fn reframe(reframer: &mut Reframer, frame: &[u8], guess: u16) -> (Option<u16>, Vec<u8>) {
    let datagram = Datagram::parse_ethernet(frame.into()).unwrap();
    let envelope =
        Envelope::new(([0; 6], datagram.source), ([0; 6], datagram.destination)).unwrap();
    let marking =
        Marking { source_port: datagram.source_port, traffic_class: datagram.traffic_class };
    let mut rebuilt = [vec![0xEE; envelope.header_len()], datagram.payload.to_vec()].concat();
    (reframer.reframe(&envelope, marking, &mut rebuilt, guess), rebuilt)
}

#[test]
fn the_ipv4_id_that_soft_roce_used_is_found_from_the_icrc() {
    let (mut reframer, mut random) = (Reframer::default(), fastrand::Rng::with_seed(1));
    let mut ids = std::collections::BTreeSet::new();
    for mut frame in frames() {
        let (id, rebuilt) = reframe(&mut reframer, &frame, random.u16(..));
        assert!(id.is_some() && is_accepted(rebuilt[..].into()));
        if frame[14] >> 4 == 4 {
            assert_eq!(id, Some(u16::from_be_bytes([frame[18], frame[19]])));
            ids.insert(id);
        }
        let offset = frame.len() - 1 - random.usize(..8);
        frame[offset] ^= 1 << random.u8(..8);
        assert_eq!(reframe(&mut reframer, &frame, 0).0, None);
    }
    assert!(ids.len() > 100);
}

#[test]
fn linuxs_connection_messages_mean_what_they_should_and_are_rebuilt_alike() {
    let mut kinds = std::collections::BTreeSet::new();
    for frame in frames() {
        let datagram = Datagram::parse_ethernet(frame[..].into()).unwrap();
        let packet = Packet::parse(&datagram).unwrap();
        if packet.header.bth.dest_qp != Qpn::MANAGEMENT {
            continue;
        }
        let (mut bytes, message) =
            (packet.payload.to_vec(), Message::parse(packet.payload.head()).unwrap());
        // Where the GUID is, and what we leave at zero or choose otherwise: vendor IDs, timeouts,
        // the flow label and the rate.
        let (guid, ours): (usize, &[usize]) = match &message.body {
            Body::Request { addresses, hosts, path, .. } => {
                assert_eq!(
                    (addresses.space, addresses.server.ip()),
                    (PortSpace::TCP, datagram.destination)
                );
                assert_eq!(
                    (*hosts, path.mtu.bytes()),
                    ((datagram.source, datagram.destination), 1024)
                );
                (16, &[5, 6, 7, 47, 88, 89, 90, 91])
            }
            Body::Reply { .. } => (28, &[15, 19, 23, 26]),
            _ => (0, &[]),
        };
        let rebuilt = message.emit(u64::from_be_bytes(bytes[24 + guid..][..8].try_into().unwrap()));
        ours.iter().for_each(|offset| bytes[24 + offset] = rebuilt[24 + offset]);
        assert_eq!(bytes, rebuilt, "{message:?}");
        assert_eq!(Message::parse(&rebuilt).as_ref(), Ok(&message));
        kinds.insert(bytes[17]);
    }
    assert_eq!(Vec::from_iter(kinds), [0x10, 0x12, 0x13, 0x14, 0x15, 0x16]);
}
