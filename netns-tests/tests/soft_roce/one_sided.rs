//! WRITE, READ, immediates, atomics and NAKs, both ways at once, against `guest/one_sided.c`.

use std::io::{BufRead, BufReader, Write};
use std::process::Command;

use anyrdma::{
    CompletionKind, Error, Failure, Key, Mtu, Psn, QpAddress, Qpn, RemoteRegion, Request, Service,
    Status,
};
use anyrdma_netns_tests::*;

use crate::guest::{Case, Guest, gid};

/// The layout of `struct memory`, and the other constants of the C side.
const AREA: usize = 300_001;
const SOURCE: usize = 16;
const TARGET: usize = SOURCE + AREA;
const COPY: usize = TARGET + AREA;
const IMMEDIATE: u32 = 0x0102_0304;

fn counting_to(modulus: usize) -> Vec<u8> {
    (0..AREA).map(|index| (index % modulus) as u8).collect()
}

#[test]
fn every_one_sided_operation_works_in_both_directions() {
    let directory = tempfile::tempdir().unwrap();
    let program = directory.path().join("one_sided");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/guest/one_sided.c");
    Process::run(
        Command::new("cc")
            .args(["-O2", "-Wall", "-Werror", source, "-libverbs", "-o"])
            .arg(&program),
    )
    .success();
    let mut guest = Guest::boot(Some(&program), |case, us| {
        format!(
            "one_sided {us} {} {} {}",
            case.port(),
            case.gid_index(),
            if case.guest_leads { "trespass" } else { "endure" }
        )
    });
    for case in Case::all() {
        let end = guest.begin(case, Service::Rc);
        play(&guest, case, &end);
    }
}

fn play(guest: &Guest, case: Case, end: &End) {
    let memory = end.region(&[&[0; SOURCE][..], &counting_to(241), &[0; 2 * AREA]].concat());
    (0..2).for_each(|id| end.qp.receive(id, memory.slice(..0)).unwrap());
    let (ours, mut stream) = (end.qp.address(), guest.accept(case));
    let mut lines = BufReader::new(stream.try_clone().unwrap()).lines().map(Result::unwrap);
    writeln!(
        stream,
        "{} {} {} 0 {}",
        gid(ours.ip),
        ours.qpn.get(),
        ours.psn.get(),
        memory.remote().key.0
    )
    .unwrap();
    let theirs: Vec<u64> =
        lines.next().unwrap().split(' ').map(|field| field.parse().unwrap()).collect();
    let mut address = QpAddress::new(
        case.guest_ip(),
        Qpn::new(theirs[0] as u32),
        Psn::new(theirs[1] as u32),
        Mtu::new(1024).unwrap(),
    );
    address.max_reads = 4;
    end.qp.connect(&address).unwrap();
    writeln!(stream, "connected").unwrap();

    let remote =
        RemoteRegion { address: theirs[2], len: memory.len() as u64, key: Key(theirs[3] as u32) };
    let olds = end.region(&[0xFF; 16]);
    for request in [
        Request::write(memory.slice(SOURCE..TARGET), remote.at(TARGET as u64)).immediate(IMMEDIATE),
        Request::read(memory.slice(COPY..), remote.at(TARGET as u64)),
        Request::fetch_add(olds.slice(..8), remote, 5),
        Request::compare_swap(olds.slice(8..), remote, 5, 77),
        Request::send(b"").fenced(),
    ] {
        end.qp.post(request).unwrap();
    }
    let completions: Vec<_> = (0..7).map(|_| end.wait()).collect();
    let written =
        completions.iter().find(|done| done.kind == CompletionKind::ReceiveWrite).unwrap();
    assert_eq!((written.immediate, written.len), (Some(IMMEDIATE), AREA as u32));
    assert_eq!(olds.to_vec(), [0u64, 5].map(u64::to_ne_bytes).concat());
    let expected = [
        &77u64.to_ne_bytes()[..],
        &[0; 8],
        &counting_to(241),
        &counting_to(251),
        &counting_to(241),
    ]
    .concat();
    assert!(memory.to_vec() == expected, "{case:?}");

    assert_eq!(lines.next().unwrap(), "checked");
    // A fatal NAK is sent only once, so it must not be lost.
    assert_eq!(guest.switch.heal() > 0, case.lossy);
    if !case.guest_leads {
        end.qp
            .post(Request::write(b"trespass", RemoteRegion { key: Key(!remote.key.0), ..remote }))
            .unwrap();
        let Err(Error::Failed(failure)) = end.completions.wait(PATIENCE) else {
            panic!("{case:?}")
        };
        assert_eq!(failure.completion.unwrap().status, Status::RemoteAccess);
    }
    writeln!(stream, "over").unwrap();
    guest.assert_succeeded(case);
    assert_eq!(
        matches!(end.qp.status().unwrap().failure, Some(Failure::Denied(_))),
        case.guest_leads
    );
    assert!(memory.to_vec() == expected, "{case:?}");
}
