//! What the command does without a network: usage errors, and `decode` on all sorts of files.

use std::io::Write;
use std::process::{Command, Stdio};

use anyrdma_protocol::wire::extension::{Hello, Message, Offer};
use anyrdma_protocol::wire::roce::Opcode;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapWriter};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_description::InterfaceDescriptionBlock;
use pcap_file::{DataLink, Endianness};
use serde_json::{Value, json};

const CAPTURE: &[u8] = include_bytes!("../../../vectors/rxe/rc-write.pcap");

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

fn run(arguments: &str, variables: &[(&str, &str)], input: &[u8]) -> Outcome {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(input).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_anyrdma"));
    command.args(
        arguments
            .split(' ')
            .map(|word| if word == "FILE" { file.path().as_os_str() } else { word.as_ref() }),
    );
    // Should a check let something through, it must still find no interface to attach to.
    command.env_clear().env("ANYRDMA_IFACE", "no-such-name").envs(variables.iter().copied());
    let output = command.stdin(Stdio::from(file.reopen().unwrap())).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { code: output.status.code().unwrap(), stdout, stderr }
}

fn decode(capture: &[u8]) -> Vec<Value> {
    let outcome = run("decode --json FILE", &[], capture);
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    outcome.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn frames() -> Vec<Vec<u8>> {
    let mut reader = PcapReader::new(CAPTURE).unwrap();
    std::iter::from_fn(|| Some(reader.next_raw_packet()?.unwrap().data.into_owned())).collect()
}

fn pcap(datalink: DataLink, endianness: Endianness, change: impl Fn(&[u8]) -> Vec<u8>) -> Vec<u8> {
    let mut writer = PcapWriter::with_header(
        Vec::new(),
        PcapHeader { datalink, endianness, ..PcapHeader::default() },
    )
    .unwrap();
    for frame in frames() {
        let changed = change(&frame);
        writer
            .write_packet(
                &PcapPacket::new(Default::default(), frame.len() as u32 + 20, changed).unwrap(),
            )
            .unwrap();
    }
    writer.into_inner()
}

fn pcapng() -> Vec<u8> {
    let mut writer = PcapNgWriter::new(Vec::new()).unwrap();
    for link in [DataLink::RAW, DataLink::ETHERNET] {
        writer.write_pcapng_block(InterfaceDescriptionBlock::new(link, 0)).unwrap();
    }
    for frame in frames() {
        let packet = EnhancedPacketBlock {
            interface_id: 1,
            original_len: frame.len() as u32,
            data: frame.into(),
            ..Default::default()
        };
        writer.write_pcapng_block(packet).unwrap();
    }
    writer.into_inner()
}

#[test]
fn a_capture_reads_the_same_however_it_was_taken() {
    let clean = decode(CAPTURE);
    assert_eq!(clean.len(), frames().len());
    let first = &clean[0];
    assert_eq!(
        json!([
            first["frame"],
            first["opcode"],
            first["length"],
            first["payload"],
            first["icrc_ok"]
        ]),
        json!([1, 6, 3001, 1024, true])
    );
    let little = |link, change: fn(&[u8]) -> Vec<u8>| pcap(link, Endianness::Little, change);
    for variant in [
        pcapng(),
        pcap(DataLink::ETHERNET, Endianness::Big, <[u8]>::to_vec),
        little(DataLink::ETHERNET, |frame| [frame, b"FCS!"].concat()),
        little(DataLink::ETHERNET, |frame| [&frame[..12], &[0x81, 0, 0, 9], &frame[12..]].concat()),
        little(DataLink::LINUX_SLL, |frame| [&[0, 0], frame].concat()),
        little(DataLink::LINUX_SLL2, |frame| [&frame[12..14], &[0; 18], &frame[14..]].concat()),
        little(DataLink::RAW, |frame| frame[14..].to_vec()),
    ] {
        assert_eq!(decode(&variant), clean);
    }
    assert_eq!(run("decode -", &[], CAPTURE).stdout, run("decode FILE", &[], CAPTURE).stdout);
}

#[test]
fn a_damaged_packet_fails_its_icrc_and_a_cut_one_is_not_judged() {
    let damaged = decode(&pcap(DataLink::ETHERNET, Endianness::Little, |frame| {
        [&frame[..56], &[!frame[56]], &frame[57..]].concat()
    }));
    assert!(damaged.iter().all(|packet| packet["icrc_ok"] == false));
    let cut =
        &decode(&pcap(DataLink::ETHERNET, Endianness::Little, |frame| frame[..60].to_vec()))[0];
    assert!(
        cut["opcode"] == 6
            && cut["icrc_ok"].is_null()
            && cut["problem"].as_str().unwrap().contains("snap length")
    );
}

#[test]
fn text_from_a_packet_neither_breaks_its_line_nor_steers_the_terminal() {
    let offer = Offer::new(Some("a\n\x1B[2J"), false);
    let hello = Hello { source: 1, span: 0, offer, accepts: None, is_asking: true };
    let mut buffer = [0; Message::MAX_LEN];
    let hello = Message::Hello(hello).emit(&mut buffer);
    let capture = pcap(DataLink::ETHERNET, Endianness::Little, |frame| {
        let mut frame = frame.to_vec();
        if let Some(payload) = frame.get_mut(54..54 + hello.len()) {
            payload.copy_from_slice(hello);
            frame[42] = Opcode::EXTENSION.0;
        }
        frame
    });
    let text = run("decode FILE", &[], &capture).stdout;
    assert!(text.contains(" cc=a??[2J "), "{text:?}");
    assert_eq!(text.lines().count(), frames().len());
}

#[test]
fn a_file_that_is_no_whole_capture_is_explained() {
    let mut crowded = PcapNgWriter::new(Vec::new()).unwrap();
    for _ in 0..=4096 {
        crowded.write_pcapng_block(InterfaceDescriptionBlock::new(DataLink::RAW, 0)).unwrap();
    }
    for (input, advice, lines) in [
        (&b""[..], "empty", 0),
        (b"hello, world", "not a pcap or pcapng file", 0),
        (b"\x1F\x8B\x08\x00", "zcat", 0),
        (&CAPTURE[..10], "header is damaged", 0),
        (&CAPTURE[..1500], "cut short after frame 1", 1),
        (&pcapng()[..1500], "cut short after frame 1", 1),
        (&pcap(DataLink::USB_LINUX, Endianness::Little, <[u8]>::to_vec), "link type", 0),
        (&crowded.into_inner(), "over 4096 interfaces", 0),
    ] {
        let outcome = run("decode FILE", &[], input);
        assert!(outcome.stderr.contains(advice), "{}", outcome.stderr);
        assert_eq!((outcome.code, outcome.stdout.lines().count()), (1, lines));
    }
}

#[test]
fn no_damage_to_a_capture_makes_decode_panic() {
    let mut random = fastrand::Rng::with_seed(1);
    for original in [CAPTURE.to_vec(), pcapng()] {
        for _ in 0..200 {
            let mut damaged = original.clone();
            (0..3).for_each(|_| {
                damaged[random.usize(4..160)] = random.choice([0, 1, 0x7F, 0xFF]).unwrap()
            });
            let outcome = run("decode FILE", &[], &damaged);
            assert!(outcome.code <= 1, "{}", outcome.stderr);
        }
    }
}

#[test]
fn bad_usage_or_settings_exit_with_2_and_name_the_fix() {
    for (arguments, advice) in [
        ("perf serve --cc swfit", "did you mean `swift`?"),
        ("perf serve --cc swift:beta=2", "from 0 to 1"),
        ("perf serve --paths sprey", "did you mean `spray`?"),
        ("perf serve --rate 25", "such as 25G"),
        ("perf serve --tag-type 0x0800", "EtherType"),
        ("perf serve --cc eqds --extension off", "needs the extension"),
        ("run --cc caqm true", "RoCE lacks"),
        ("perf serve --link shn", "did you mean `shm`"),
        ("perf serve --config /no/such/file", "/no/such/file"),
        ("perf serve", "unknown interface \"no-such-name\""),
        ("perf write nowhere", "invalid IP address"),
        ("perf write 127.0.0.1 --size 3G", "at most 2 GiB"),
        ("perf write 127.0.0.1 --seconds 0", "from 0.001"),
        ("perf atomic 127.0.0.1 --size 64", "always 8 bytes"),
        ("perf load 127.0.0.1 --protocol roce", "only Unified Bus has load"),
        ("perf store 127.0.0.1 --size 2K", "at most 1024 bytes"),
        ("perf load 127.0.0.1 --order so", "has no axes"),
        ("perf write 127.0.0.1 --mode rot", "need --protocol ub"),
        ("perf write 127.0.0.1 --protocol ub --mode uno", "has only send"),
        ("perf send 127.0.0.1 --protocol ub --mode uno --fence", "has no --order"),
        ("perf send 127.0.0.1 --ub-channels 17", "from 1 to 16"),
        ("probe --simulate FILE --config FILE", "are for real packets"),
        ("probe --simulate FILE --capture FILE", "are for real packets"),
        ("decode /no/such/file", "could not open /no/such/file"),
    ] {
        let outcome = run(&format!("{arguments} --json"), &[], b"");
        assert!(
            outcome.code == 2 && outcome.stdout.is_empty() && outcome.stderr.contains(advice),
            "{arguments}: {}",
            outcome.stderr
        );
    }
}

#[test]
fn a_flag_overrides_a_variable_which_overrides_the_file() {
    let blamed = |flags: &str, variables| {
        run(&format!("perf serve --config FILE{flags}"), variables, b"cc = 'file'").stderr
    };
    assert!(blamed("", &[]).contains("\"file\""));
    assert!(blamed("", &[("ANYRDMA_CC", "variable")]).contains("\"variable\""));
    assert!(blamed(" --cc flag", &[("ANYRDMA_CC", "variable")]).contains("\"flag\""));
    assert!(blamed("", &[("ANYRDMA_MTU", "1500")]).contains("ANYRDMA_MTU: mtu must be"));
}
