//! What an operator relies on: queues and rails, a host that changes, the allow-list, telemetry and the doctor.

mod allow_list;
mod changes;
mod doctor;
mod networks;
mod scale;
mod telemetry;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyrdma::{Access, Endpoint, LinkChoice, Request, ub};
use anyrdma_lab::Host;
use anyrdma_netns_tests::*;

const LINKS: [LinkChoice; 2] = [LinkChoice::Xdp, LinkChoice::Udp];

/// An endpoint with settings such as `link=udp threads=2`.
fn open_as(host: &Host, settings: &str) -> Endpoint {
    let pairs = settings.split_whitespace().map(|setting| setting.split_once('=').unwrap());
    open_with(host, |config| pairs.for_each(|(key, value)| config.set(key, value).unwrap()))
}

fn name(link: LinkChoice) -> String {
    format!("{link:?}").to_lowercase()
}

/// WRITEs so many new bytes, and checks that they have arrived.
#[track_caller]
fn transfer((near, far): &(End, End), len: usize) {
    let bytes = random_bytes(len, fastrand::u64(..));
    let (source, target) = (near.region(&bytes), far.region(&vec![0; len]));
    near.qp.post(Request::write(&source, target.remote())).unwrap();
    near.wait();
    assert!(target.to_vec() == bytes);
}

/// Runs `disturb` while verified WRITEs of both protocols go on, none of which may fail. It gets a
/// function that waits until each protocol has finished several more.
fn under_traffic(near: &Endpoint, far: &Endpoint, disturb: impl FnOnce(&dyn Fn())) {
    const LEN: usize = 256 << 10;
    let (is_over, counts) = (AtomicBool::new(false), [AtomicU64::new(0), AtomicU64::new(0)]);
    // The disturbances take as long as a busy machine makes them.
    let ends = connect(near, far, |options| options.retries = 60);
    let [near, far] = [near, far].map(|end| end.domain().ub().unwrap());
    let [source, target] = [&near, &far].map(|end| end.segment(LEN, Access::all()).unwrap());
    let (jfc, remote) = (near.jfc(1).unwrap(), near.import_segment(&target.address()).unwrap());
    let jetty = near.jetty(&jfc, ub::JettyOptions::default()).unwrap();
    let on_ub = || {
        let bytes = random_bytes(LEN, fastrand::u64(..));
        source.write(0, &bytes);
        jetty.post(ub::Request::write(&source, &remote)).unwrap();
        jfc.wait(PATIENCE).unwrap_or_else(|error| panic!("{error}"));
        assert!(target.to_vec() == bytes);
    };
    let repeat = |count: &AtomicU64, write: &dyn Fn()| {
        while !is_over.load(Ordering::Relaxed) {
            write();
            count.fetch_add(1, Ordering::Relaxed);
        }
    };
    std::thread::scope(|scope| {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let _also_on_a_panic = Stop(&is_over);
        let writers = [
            scope.spawn(|| repeat(&counts[0], &|| transfer(&ends, LEN))),
            scope.spawn(|| repeat(&counts[1], &on_ub)),
        ];
        let goes_on = || {
            for (count, writer) in counts.iter().zip(&writers) {
                let goal = count.load(Ordering::Relaxed) + 8;
                eventually("the WRITEs go on", || {
                    count.load(Ordering::Relaxed) >= goal || writer.is_finished()
                });
                assert!(!writer.is_finished(), "a WRITE has failed");
            }
        };
        goes_on();
        disturb(&goes_on);
        goes_on();
    });
}

/// The bytes that the kernel has seen leave an interface.
fn bytes_sent(host: &Host, interface: &str) -> u64 {
    let links: serde_json::Value =
        serde_json::from_str(&ip(&host.namespace, &format!("-j -s link show {interface}")))
            .unwrap();
    links[0]["stats64"]["tx"]["bytes"].as_u64().unwrap()
}
