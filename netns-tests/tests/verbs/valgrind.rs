//! The libraries under valgrind's memcheck, which must find no error and no block that is lost.

use anyrdma_netns_tests::*;

/// valgrind runs one thread at a time, and by default lets a polling one starve the others.
const MEMCHECK: &str = "valgrind --fair-sched=yes --error-exitcode=99 --leak-check=full \
                        --errors-for-leak-kinds=definite";

/// The summary also shows that valgrind has really run.
#[track_caller]
fn assert_clean(finished: Finished) {
    let is_clean = finished.code == Some(0) && finished.stderr.contains("ERROR SUMMARY: 0 errors");
    assert!(is_clean, "{:?}\n{}{}", finished.code, finished.stdout, finished.stderr);
}

fn check(setting: Setting, options: &str, programs: impl IntoIterator<Item = Program>) {
    let (launcher, pair) = (Launcher::new(setting), pair());
    for program in programs {
        let server = launcher.serve(&pair.b, &format!("{MEMCHECK} {options} {}", program.server));
        let client = format!("{MEMCHECK} {options} {}", program.client_of(pair.b.ipv4));
        assert_clean(Process::run(&mut launcher.run(&pair.a, &client)));
        assert_clean(server.finish());
    }
}

#[test]
fn rping_is_clean() {
    check(Setting::Udp, "", Program::cm_examples().take(1));
}

#[test]
#[ignore = "for make test-long"]
fn debians_examples_are_clean_on_udp_and_shm() {
    for setting in [Setting::Udp, Setting::Shm] {
        check(setting, "", Program::cm_examples().take(1).chain(Program::pingpongs("-g 0 -n 20")));
        // ucmatose and udaddy send buffers that they have never written, and the ICRC reads those.
        check(setting, "--undef-value-errors=no", Program::cm_examples().skip(1));
    }
}

/// The other scenes touch unmapped memory or abandon objects on purpose.
#[test]
#[ignore = "for make test-long"]
fn mistakes_events_and_cancelled_threads_are_clean_on_udp_and_shm() {
    for setting in [Setting::Udp, Setting::Shm] {
        let (launcher, pair) = (Launcher::new(setting), pair());
        launcher.compile("conduct");
        // Some of the mistakes are mistakes only on a network.
        let mistakes = (setting == Setting::Udp).then_some("mistakes");
        for scene in mistakes.into_iter().chain(["events", "batches", "cancel", "listeners"]) {
            let command = format!("{MEMCHECK} ./conduct {scene}");
            assert_clean(Process::run(&mut launcher.run(&pair.a, &command)));
        }
    }
}
