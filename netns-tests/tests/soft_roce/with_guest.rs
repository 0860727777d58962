//! Debian's programs through `anyrdma run`, against the same programs on Soft-RoCE.

use std::net::TcpListener;

use anyrdma_netns_tests::*;

use crate::guest::{GUEST_IPV4, launch, network};

/// Where the guest waits before each case, until we close its connection.
const GATE: u16 = 17000;

/// Both ends use the same command line, so ours must look like Soft-RoCE.
const LIKE_RXE: &str = "--device rxe0 --gids rxe";

fn examples() -> impl Iterator<Item = Program> {
    Program::pingpongs("-d rxe0 -g 1 -n 20").chain(Program::cm_examples())
}

fn perftests(options: &str) -> Vec<Program> {
    Program::perftests(&format!("-F -n 5 {options}")).collect()
}

/// Plays each program with the guest as server or not.
fn play(setting: Setting, cases: &[(Program, bool)]) {
    let (launcher, (switch, host)) = (Launcher::new(setting), network());
    let gate = host.namespace.run(|| TcpListener::bind((host.ipv4, GATE))).unwrap().unwrap();
    gate.set_nonblocking(true).unwrap();
    let listens = "netstat -tln | grep -q LISTEN || rdma resource show cm_id | grep -q LISTEN";
    let commands: Vec<_> = (0..).zip(cases).map(|(number, (program, guest_serves))| {
        let run = match guest_serves {
            true => format!("{} & until {listens} || ! kill -0 $!; do :; done; echo 'case {number} listens'; wait $!", program.server),
            false => program.client_of(host.ipv4),
        };
        format!("nc {} {GATE} -e cat; {run}; echo \"case {number} ended with $?.\"", host.ipv4)
    }).collect();
    let mut guest = launch(&switch, &host, None, &commands);
    for (number, (program, guest_serves)) in (0..).zip(cases) {
        let open_gate = || eventually("the guest is at the gate", || gate.accept().is_ok());
        let ours = if *guest_serves {
            open_gate();
            guest.wait_for(&format!("case {number} listens"));
            Process::spawn(&mut launcher.run(
                &host,
                &format!("{LIKE_RXE} {}", program.client_of(GUEST_IPV4.parse().unwrap())),
            ))
        } else {
            let server = launcher.serve(&host, &format!("{LIKE_RXE} {}", program.server));
            open_gate();
            server
        };
        let ours = ours.finish();
        assert!(
            ours.code == Some(0) && !ours.stdout.contains("invalid data"),
            "{program:?}, {guest_serves}: {ours:#?}"
        );
        guest.wait_for(&format!("case {number} ended"));
        assert!(
            guest.output().contains(&format!("case {number} ended with 0.")),
            "{program:?}, {guest_serves}"
        );
    }
    assert!(!guest.finish().success().contains("invalid data"));
}

fn in_both_roles(programs: impl Iterator<Item = Program>) -> Vec<(Program, bool)> {
    programs.flat_map(|program| [(program.clone(), false), (program, true)]).collect()
}

/// The two links between them play every program in both roles.
fn play_half(setting: Setting, first_role: bool) {
    let with_cm = perftests("-R").into_iter().step_by(3);
    let programs =
        Program::pingpongs("-d rxe0 -g 1 -n 20").chain(perftests("-d rxe0 -x 1")).chain(with_cm);
    let mut cases: Vec<_> = programs.zip([first_role, !first_role].into_iter().cycle()).collect();
    cases.extend(in_both_roles(Program::cm_examples()));
    play(setting, &cases);
}

#[test]
fn on_xdp() {
    play_half(Setting::Xdp, false);
}

#[test]
fn in_a_container() {
    play_half(Setting::Container, true);
}

/// Every other test here has the defaults, which offer the extension too.
#[test]
fn dcqcn_works_toward_a_standard_peer() {
    let [ours, theirs] = ["--cc dcqcn --paths spray ib_write_bw", "ib_write_bw"]
        .map(|command| format!("{command} -F -n 50 -x 1"));
    let served = Program { server: ours.clone(), client: format!("{theirs} {{}}") };
    play(
        Setting::Xdp,
        &[(served, false), (Program { server: theirs, client: format!("{ours} {{}}") }, true)],
    );
}

fn play_all(setting: Setting, options: &[&str]) {
    let perftests = options.iter().flat_map(|options| perftests(options));
    play(setting, &in_both_roles(examples().chain(perftests)));
}

#[test]
#[ignore = "for make test-long"]
fn everything_on_xdp() {
    play_all(Setting::Xdp, &["-x 1", "-R", "-x 1 -b", "-x 1 -q 8"]);
}

#[test]
#[ignore = "for make test-long"]
fn everything_on_udp_as_a_user() {
    play_all(Setting::User, &["-x 1", "-R", "-x 1 -b", "-x 1 -q 8"]);
}
