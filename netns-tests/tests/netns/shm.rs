//! The `shm` link: who uses it, how they wake each other, and how they join, leave and die.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyrdma::{
    Access, Config, Endpoint, Error, GRH_LEN, LinkChoice, LinkKind, Reason, Request, Service,
};
use anyrdma_lab::{Host, Pair};
use anyrdma_netns_tests::*;
use rustix::process::Signal;

use crate::connections::meet;

pub(crate) fn member(host: &Host) -> Endpoint {
    open_with(host, |config| config.link = LinkChoice::Shm)
}

pub(crate) fn try_to_join(host: &Host) -> anyrdma::Result<Endpoint> {
    let mut config = Config::default();
    config.shm_path = Some(memory());
    host.namespace.run(|| Endpoint::open(&config)).unwrap()
}

/// Writes to `far`, which only its background thread serves, and reads that back. Returns the link.
#[track_caller]
pub(crate) fn exchange(near: &Endpoint, far: &Endpoint, len: usize) -> LinkKind {
    let (a, b) = connect(near, far, |_| {});
    let bytes = random_bytes(len, 1);
    let (target, copy) = (b.region(&vec![0; len]), a.region(&vec![0; len]));
    a.qp.post(Request::write(&a.region(&bytes), target.remote())).unwrap();
    a.qp.post(Request::read(&copy, target.remote())).unwrap();
    (0..2).for_each(|_| _ = a.wait());
    assert!(copy.to_vec() == bytes && a.qp.link() == b.qp.link());
    a.qp.link().unwrap()
}

fn udp_datagrams_sent(host: &Host) -> u64 {
    let table = host.namespace.run(|| fs::read_to_string("/proc/thread-self/net/snmp"));
    let table = table.unwrap().unwrap();
    let row = table.lines().rfind(|row| row.starts_with("Udp:")).unwrap();
    row.split(' ').nth(4).unwrap().parse().unwrap()
}

#[test]
fn neighbours_share_memory_unless_a_link_is_named_and_others_get_the_network() {
    let pair = pair();
    let on = |host, link| open_with(host, |config| config.link = link);
    let [first, second, far] = [&pair.a, &pair.a, &pair.b].map(|host| on(host, LinkChoice::Auto));
    for peer in [&first, &second] {
        assert_eq!(exchange(&first, peer, 1 << 20), LinkKind::Shm);
    }
    let segment = second.domain().ub().unwrap().segment(8, Access::all()).unwrap();
    let remote = first.domain().ub().unwrap().import_segment(&segment.address()).unwrap();
    assert_eq!((remote.load::<u8>(0).unwrap(), remote.path().unwrap().link), (0, LinkKind::Shm));
    assert_eq!(udp_datagrams_sent(&pair.a), 0);
    assert_eq!(exchange(&first, &far, 1 << 20), LinkKind::Udp);
    assert_eq!(exchange(&first, &on(&pair.a, LinkChoice::Udp), 1 << 20), LinkKind::Udp);

    // Its seat is still marked as taken when an endpoint that does not use it gets the slot.
    let mut killed = serve(&pair.a, "--link auto");
    killed.signal(Signal::KILL);
    killed.finish();
    assert_eq!(exchange(&first, &on(&pair.a, LinkChoice::Udp), 100), LinkKind::Udp);
}

#[test]
fn one_address_handle_reaches_neighbours_on_either_link() {
    let (launcher, pair) = (Launcher::new(Setting::Udp), pair());
    let command = "ibv_ud_pingpong -c -g 0 -n 100";
    for (link, datagrams) in [("auto", 0), ("udp", 200)] {
        let server = launcher.serve(&pair.a, &format!("--link {link} {command}"));
        Process::run(&mut launcher.run(&pair.a, &format!("--link auto {command} localhost")))
            .success();
        server.finish().success();
        assert_eq!(udp_datagrams_sent(&pair.a), datagrams);
    }
}

#[test]
fn an_endpoint_that_cannot_map_the_memory_uses_udp_and_says_so() {
    let pair = pair();
    let mut limited = pair.a.namespace.command("prlimit");
    limited.arg("--fsize=1000000").arg(built("anyrdma")).args(["perf", "serve", "-v"]);
    let mut server = Process::spawn(&mut limited);
    server.wait_for("using udp within this host");
    let command = format!("perf write {} --link auto --json --verify --seconds 0.1", pair.a.ipv4);
    assert_eq!(Process::run(&mut anyrdma(&pair.a, &command)).json()["link"], "udp");
    server.finish().success();
}

#[test]
fn members_that_no_bell_reaches_work_by_polling() {
    let pair = pair_for(LinkChoice::Shm);
    let bells = || fs::read_dir(memory().parent().unwrap()).unwrap().count() - 1;
    let polling = [&pair.a, &pair.b].map(|host| {
        open_with(host, |config| (config.link, config.shm_poll) = (LinkChoice::Shm, true))
    });
    exchange(&polling[0], &polling[1], 1 << 20);
    assert_eq!(bells(), 0);

    // As between two containers that have only the file in common.
    let deaf = member(&pair.b);
    assert_eq!(bells(), 1);
    fs::remove_file(memory().with_extension("bell3")).unwrap();
    exchange(&polling[0], &deaf, 1 << 20);
}

#[test]
fn sixty_four_endpoints_join_and_the_seats_of_the_dead_are_free() {
    // The smallest memory, which one message fills many times over.
    fs::File::create(memory()).unwrap().set_len(66 << 20).unwrap();
    let pair = pair_for(LinkChoice::Shm);
    let mut process = serve(&pair.b, "--link shm");
    let mut all: Vec<_> = (1..64).map(|nth| member([&pair.a, &pair.b][nth % 2])).collect();
    for (near, far) in all.iter().zip(all.iter().rev()) {
        exchange(near, far, 100_000);
    }
    let refusal = try_to_join(&pair.a).unwrap_err().to_string();
    assert!(refusal.contains("has 64 endpoints, which is the limit"), "{refusal}");
    process.signal(Signal::KILL);
    process.finish();
    drop(all.remove(30));
    for newcomer in [member(&pair.a), member(&pair.b)] {
        exchange(&all[0], &newcomer, 100_000);
    }
}

#[test]
fn a_peer_that_is_killed_while_it_writes_is_reported_and_holds_up_nobody() {
    let pair = pair_for(LinkChoice::Shm);
    let (near, far) = (member(&pair.a), member(&pair.b));
    for (round, operation) in ["write", "send --protocol ub", "read"].into_iter().enumerate() {
        let written_before = bytes_ever_written();
        let server = serve(&pair.b, "--link shm");
        let command =
            format!("perf {operation} {} --link shm --size 1M --seconds 100", pair.b.ipv4);
        let client = Process::spawn(&mut anyrdma(&pair.a, &command));
        eventually("they are busy", || bytes_ever_written() > written_before + (20 << 20));
        let (mut writer, reader) = if round == 2 { (server, client) } else { (client, server) };
        writer.signal(Signal::KILL);
        exchange(&near, &far, 1 << 20);
        reader.finish().assert_failed(1, &["went away in mid-run"]);
        writer.finish();
    }
    perf(&pair, "--link shm", &format!("write {}", pair.b.ipv4));
}

/// The sum of all rings' heads.
pub(crate) fn bytes_ever_written() -> u64 {
    let mut positions = vec![0; 64 * 64 * 384];
    let file = fs::File::open(memory()).unwrap();
    std::os::unix::fs::FileExt::read_exact_at(&file, &mut positions, 1 << 19).unwrap();
    positions.chunks(384).map(|ring| u64::from_le_bytes(*ring.first_chunk().unwrap()) & !63).sum()
}

#[test]
fn a_full_ring_to_a_dead_peer_fails_its_connections_and_no_others() {
    let pair = pair_for(LinkChoice::Shm);
    let mut dead = serve(&pair.b, "--link shm");
    let (near, far) = (member(&pair.a), member(&pair.b));
    dead.signal(Signal::KILL);
    dead.finish();
    let ends = [(); 4].map(|()| End::new(&near, |options| options.retries = 2));
    for end in &ends {
        let mut address = End::new(&far, |_| {}).qp.address();
        address.qpn = anyrdma::Qpn::new(1 << 16 | 9);
        end.qp.connect(&address).unwrap();
        end.qp.post(Request::send(&end.region(&vec![0; 1 << 20]))).unwrap();
    }
    exchange(&near, &far, 1 << 20);
    for end in &ends {
        let message = end.completions.wait(PATIENCE).unwrap_err().to_string();
        assert!(message.contains("does not answer in the shared memory"), "{message}");
    }
    assert!(near.counters().link.dropped_link_stalled > 0);
}

#[test]
fn a_burst_of_datagrams_waits_for_room_and_loses_none() {
    let pair = pair_for(LinkChoice::Shm);
    let (near, far) = (member(&pair.a), member(&pair.b));
    let [a, b] = [&near, &far].map(|endpoint| {
        End::new(endpoint, |options| {
            (options.service, options.send_depth, options.receive_depth) = (Service::Ud, 500, 500)
        })
    });
    let (source, sink) = (a.region(&[7; 4096]), b.region(&[0; GRH_LEN + 4096]));
    let to = a.qp.destination(pair.b.ipv4, b.qp.address().qpn, 0x1111_1111).unwrap();
    (0..500).for_each(|id| b.qp.receive(id, &sink).unwrap());
    (0..500).for_each(|_| a.qp.post(Request::send_to(&source, &to)).unwrap());
    (0..500).for_each(|_| _ = a.wait());
    // Only a reader that is kept from its CPU for 100 ms is given up.
    let arrived = 500 - near.counters().link.dropped_link_stalled;
    (0..arrived).for_each(|id| assert_eq!(b.wait().id, id));
}

#[test]
fn bursts_of_short_writes_land_as_the_ring_wraps_and_stop_at_one_that_is_denied() {
    const COUNT: usize = 5000;
    let pair = pair_for(LinkChoice::Shm);
    let (near, far) = (member(&pair.a), member(&pair.b));
    for len in [4, 7, 64, 400, 948, 952] {
        let (a, b) = connect(&near, &far, |options| options.send_depth = COUNT as u32);
        let (bytes, denied) = (random_bytes(COUNT * len, len as u64), COUNT - 10);
        let (source, target) = (a.region(&bytes), b.region(&vec![0; bytes.len()]));
        for nth in 0..COUNT {
            let offset = if nth == denied { bytes.len() } else { nth * len };
            let (part, to) = (source.slice(nth * len..(nth + 1) * len), target.remote());
            a.qp.post(Request::write(part, to.at(offset as u64)).id(nth as u64).unsignalled())
                .unwrap();
        }
        let Err(Error::Failed(failure)) = a.completions.wait(PATIENCE) else {
            panic!("{len} bytes")
        };
        assert_eq!(failure.completion.map(|it| it.id), Some(denied as u64));
        let landed = target.to_vec();
        let (written, rest) = landed.split_at(denied * len);
        assert!(written == &bytes[..denied * len] && rest.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn listeners_are_found_by_address_and_port_and_their_absence_is_explained() {
    let pair = pair_for(LinkChoice::Shm);
    let [near, bystander, far] = [&pair.a, &pair.b, &pair.b].map(member);
    let _same_port = near.listen("0.0.0.0:7471".parse().unwrap(), Service::Rc).unwrap();
    let listener = far.listen("0.0.0.0:7471".parse().unwrap(), Service::Rc).unwrap();
    let address = SocketAddr::new(pair.b.ipv4, 7471);
    let [mut client, mut server] = [&near, &far].map(|endpoint| End::new(endpoint, |_| {}));
    let [ours, theirs] = meet(&near, &listener, address, &mut client, &mut server);
    assert!(!ours.wait_for_end(Duration::ZERO));
    drop((theirs, server, listener, far));
    assert!(ours.wait_for_end(PATIENCE));
    for address in [address, "198.18.0.9:7471".parse().unwrap()] {
        let refusal = near.connect(&mut End::new(&near, |_| {}).qp, address, &[]).unwrap_err();
        assert!(
            matches!(refusal, Error::Rejected { reason: Reason::NO_LISTENER, .. }),
            "{refusal}"
        );
    }
    let gone = End::new(&bystander, |_| {}).qp.address();
    drop(bystander);
    let refusal = End::new(&near, |_| {}).qp.connect(&gone).unwrap_err().to_string();
    assert!(refusal.contains("no endpoint in the shared memory"), "{refusal}");
}

#[test]
fn loopback_stands_for_this_host_whoever_else_is_in_the_memory() {
    let (wired, bare) = (pair(), pair_for(LinkChoice::Shm));
    let (_bystander, one) = (member(&bare.b), Pair { a: wired.a.clone(), b: wired.a.clone() });
    perf(&one, "--link shm", "write 127.0.0.1");
    let [near, far] = [&one.a, &one.b].map(member);
    let listener = far.listen("0.0.0.0:7471".parse().unwrap(), Service::Rc).unwrap();
    let [mut client, mut server] = [&near, &far].map(|endpoint| End::new(endpoint, |_| {}));
    meet(&near, &listener, "127.0.0.1:7471".parse().unwrap(), &mut client, &mut server);
}

#[test]
fn a_program_that_locks_all_its_memory_does_not_fill_the_rings_of_others() {
    let pair = pair();
    let server = serve(&pair.a, "--link auto");
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.id())).unwrap();
    let lockable = maps.lines().filter(|row| row.contains("memfd:anyrdma") && row.contains(" rw"));
    let bytes = lockable.map(|row| {
        let bounds: Vec<_> = row.split([' ', '-']).take(2).collect();
        let [start, end] = [0, 1].map(|nth| u64::from_str_radix(bounds[nth], 16).unwrap());
        end - start
    });
    assert_eq!(bytes.sum::<u64>(), 18 << 20);
}

#[test]
fn namespaces_with_nothing_but_127_0_0_1_reach_each_other() {
    let pair = pair();
    ip(&pair.a.namespace, "link del eth0");
    assert_eq!(perf(&pair, "--link shm", "write 127.0.0.1")["link"], "shm");

    let directory = tempfile::tempdir().unwrap();
    let (source, bytes) = (directory.path().join("source"), random_bytes(3 << 20, 1));
    fs::write(&source, &bytes).unwrap();
    let mut server = Process::spawn(anyrdma(&pair.b, "cp --link shm serve").arg(directory.path()));
    server.wait_for("waiting for a client");
    Process::run(anyrdma(&pair.a, "cp --link shm").arg(source).arg("127.0.0.1:copy")).success();
    assert!(fs::read(directory.path().join("copy")).unwrap() == bytes);
}
