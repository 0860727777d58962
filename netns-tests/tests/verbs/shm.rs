//! Debian's programs on the `shm` link, between namespaces.

use anyrdma::LinkChoice;
use anyrdma_netns_tests::*;

#[test]
fn programs_that_meet_by_connection_management_need_no_network() {
    let (launcher, pair) = (Launcher::new(Setting::Shm), pair_for(LinkChoice::Shm));
    let perftests = ["ib_write_bw -R", "ib_read_lat -R", "ib_send_bw -R -q 4"];
    for program in Program::cm_examples().chain(perftests.map(Program::symmetric)) {
        launcher.play(&pair, &program);
    }
}

/// These swap their addresses over TCP, so they get a network that carries no RDMA.
fn play_beside_a_network(programs: impl Iterator<Item = Program>) {
    let (launcher, pair) = (Launcher::new(Setting::Shm), pair());
    let switch = Switch::between(&pair, 1500);
    switch.drop_where("");
    programs.for_each(|program| drop(launcher.play(&pair, &program)));
    assert_eq!(switch.heal(), 0);
}

#[test]
fn the_pingpongs_and_one_sided_latencies_pass() {
    let latencies = ["ib_write_lat", "ib_atomic_lat"].map(Program::symmetric);
    play_beside_a_network(Program::pingpongs("-g 0").chain(latencies));
}

#[test]
#[ignore = "for make test-long"]
fn every_perftest_passes_with_every_option() {
    play_beside_a_network(
        ["", "-a -n 5", "-b", "-q 8", "-R"].into_iter().flat_map(Program::perftests),
    );
}
