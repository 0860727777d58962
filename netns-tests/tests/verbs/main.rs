//! Unmodified verbs programs, through `anyrdma run`.

/// Makes a test of `$check` in each setting. For a `heavy` one, `make test` runs one on each link.
macro_rules! in_each_setting {
    (heavy $check:ident) => {
        in_each_setting!($check, #[ignore = "for make test-long"]);
    };
    ($(#[$attribute:meta])* $check:ident $(, #[$on_two:meta])?) => {
        mod $check {
            use anyrdma_netns_tests::{Launcher, Setting};

            in_each_setting!(@each $(#[$attribute])* $check: on_xdp Xdp);
            in_each_setting!(@each $(#[$attribute])* $(#[$on_two])? $check: on_udp Udp);
            in_each_setting!(@each $(#[$attribute])* $(#[$on_two])? $check: as_a_user User);
            in_each_setting!(@each $(#[$attribute])* $check: in_a_container Container);
        }
    };
    (@each $(#[$attribute:meta])* $check:ident: $name:ident $setting:ident) => {
        #[test]
        $(#[$attribute])*
        fn $name() {
            super::$check(&Launcher::new(Setting::$setting));
        }
    };
}

mod conduct;
mod launcher;
mod plugins;
mod programs;
mod rdma_core;
mod scale;
mod sharing;
mod shm;
mod stacks;
mod valgrind;
