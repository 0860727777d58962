//! A shared memory that holds what it should not, before or while endpoints use it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyrdma::{LinkChoice, Request};
use anyrdma_netns_tests::*;

use crate::shm::{bytes_ever_written, exchange, member, try_to_join};

/// That of the smallest memory.
const LEN: usize = 66 << 20;
const SEATS: u64 = 4096;
const POSITIONS: u64 = 1 << 19;

fn smallest_memory() -> File {
    let file = File::create(memory()).unwrap();
    file.set_len(LEN as u64).map(|()| file).unwrap()
}

#[test]
fn a_file_that_is_not_ours_is_refused_and_left_as_it_was() {
    let (pair, random) = (pair_for(LinkChoice::Shm), random_bytes(LEN, 1));
    let starting = |header: &[u8]| [header, &random[header.len()..]].concat();
    for (content, advice) in [
        (random.clone(), "holds other data"),
        (starting(&[0; 65536]), "holds other data"),
        (starting(b"anyshm\x01\x0e"), "has layout version 1, and this anyrdma has version 3"),
        (starting(b"anyshm\x03\x3f"), "holds other data"),
        (starting(b"anyshm\x03\x12"), "needs 1026 MiB"),
        (b"my notes".to_vec(), "has 8 bytes, and needs 66 MiB"),
    ] {
        fs::write(memory(), &content).unwrap();
        let path = memory().display().to_string();
        Process::run(&mut anyrdma(&pair.a, "perf serve --link shm"))
            .assert_failed(1, &[&path, advice, "shm_path"]);
        assert!(fs::read(memory()).unwrap() == content, "{advice}");
    }
    for (path, advice) in [
        ("/dev/null", "neither a regular file nor a DAX device"),
        ("/dev/dax999.0", "does not exist"),
        ("/dev/shm", "cannot be opened"),
        ("/nowhere/memory", "cannot be opened"),
    ] {
        Process::run(&mut anyrdma(&pair.a, &format!("perf serve --link shm --shm-path {path}")))
            .assert_failed(1, &[path, advice]);
    }
}

/// All seats then seem taken by members on other hosts, whose beats have stopped.
#[test]
fn random_bytes_behind_a_good_header_are_cleared_away() {
    let pair = pair_for(LinkChoice::Shm);
    fs::write(memory(), [&b"anyshm\x03\x0e"[..], &random_bytes(LEN - 8, 2)].concat()).unwrap();
    exchange(&member(&pair.a), &member(&pair.b), 1 << 20);
}

#[test]
fn a_memory_that_is_overwritten_or_cut_short_in_use_ends_both_programs_with_the_cause() {
    type Spoil = fn(&File);
    let cases: [(Spoil, &str); 3] = [
        (|file| file.write_all_at(&random_bytes(LEN, 3), 0).unwrap(), "has been overwritten"),
        (|file| file.write_all_at(&[0; 8], SEATS).unwrap(), "no longer has our seat"),
        (|file| file.set_len(0).unwrap(), "has been cut short"),
    ];
    let pair = pair_for(LinkChoice::Shm);
    for ((spoil, cause), protocol) in cases.into_iter().zip(["roce", "roce", "ub"]) {
        let (file, server) = (smallest_memory(), serve(&pair.b, "--link shm"));
        let command = format!("perf write --link shm --verify --seconds 100 --protocol {protocol}");
        let client = Process::spawn(anyrdma(&pair.a, &command).arg(pair.b.ipv4.to_string()));
        eventually("they are busy", || bytes_ever_written() > 1 << 20);
        spoil(&file);
        let [client, server] = [client.finish(), server.finish()];
        assert_eq!([client.code, server.code], [Some(1); 2], "{client:?} {server:?}");
        assert!(server.stderr.contains(cause), "{server:?}");
        assert!(!client.stderr.contains("verification failed"), "{client:?}");
    }
}

#[test]
fn a_broken_memory_is_not_written_again_and_refuses_new_connections() {
    let (pair, file) = (pair_for(LinkChoice::Shm), smallest_memory());
    let (near, far) = (member(&pair.a), member(&pair.b));
    let (a, b) = connect(&near, &far, |options| options.retries = 1);
    file.write_all_at(b"not ours", 0).unwrap();
    for (endpoint, peer) in [(&near, &b), (&far, &a)] {
        let refusal = End::new(endpoint, |_| {}).qp.connect(&peer.qp.address()).unwrap_err();
        assert!(refusal.to_string().contains("has been overwritten"), "{refusal}");
    }
    let before = fs::read(memory()).unwrap();
    a.qp.post(Request::send(b"lost")).unwrap();
    assert!(a.completions.wait(PATIENCE).is_err() && try_to_join(&pair.a).is_err());
    drop((a, b, near, far));
    assert!(fs::read(memory()).unwrap() == before);
}

/// That is also what a writer leaves that dies between clearing the flag and ringing.
#[test]
fn a_sleeper_whose_flag_has_been_cleared_still_answers() {
    let pair = pair();
    let (launcher, one) = (Launcher::new(Setting::Udp), &pair.a);
    let server = launcher.serve(one, "--link auto rping -s -V -C 20");
    let descriptors = fs::read_dir(format!("/proc/{}/fd", server.id())).unwrap().flatten();
    let is_memory = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|it| it.starts_with("/memfd:anyrdma (deleted)"))
    };
    let path = descriptors.map(|entry| entry.path()).find(is_memory).unwrap();
    let file = File::options().write(true).open(path).unwrap();
    let mut client =
        Process::spawn(&mut launcher.run(one, "--link auto rping -c -V -C 20 -a 127.0.0.1"));
    eventually("the client has ended", || {
        file.write_all_at(&[0; 8], SEATS + 264).unwrap();
        !client.is_running()
    });
    client.finish().success();
}

#[test]
fn scribbles_in_the_rings_put_no_wrong_byte_anywhere() {
    let (pair, file) = (pair_for(LinkChoice::Shm), smallest_memory());
    let (near, far) = (member(&pair.a), member(&pair.b));
    let (a, b) = connect(&near, &far, |_| {});
    let (len, margin, mut random) = (100_000, 4096, fastrand::Rng::with_seed(4));
    let target = b.region(&vec![7; len + 2 * margin]);
    let has_noticed = || {
        let counted = far.counters().link;
        counted.shm_damaged > 10 && counted.dropped_bad_icrc + counted.dropped_malformed > 10
    };
    eventually("both kinds of damage have been seen", || {
        let bytes = random_bytes(len, random.u64(..));
        a.qp.post(Request::write(&a.region(&bytes), target.remote().at(margin as u64))).unwrap();
        // The ring from the first seat to the second: its head, its tray, its tail, or its bytes.
        for _ in 0..8 {
            let (head, ring) = (POSITIONS + 64 * 384, (2 << 20) + (64 << 14));
            let inside = ring + random.u64(..16_376);
            let offset = random.choice([head, head + 64, head + 256, inside, inside, inside]);
            file.write_all_at(&random.u64(..).to_le_bytes(), offset.unwrap()).unwrap();
        }
        a.wait();
        assert!(target.to_vec() == [&vec![7; margin][..], &bytes, &vec![7; margin]].concat());
        has_noticed()
    });
}
