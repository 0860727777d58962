//! Memory windows, invalidation and atomic WRITEs.

use anyrdma_protocol::memory::{Access, Binding, Denied, Key, Segment, WindowKind};
use anyrdma_protocol::roce::*;

use crate::host::{Buffer, DOMAIN, Options, SEND, write};
use crate::network::{Network, Side};

const NOTHING: Segment = Segment { address: 0, len: 0, key: Key(0) };

/// A window at B on bytes 100 to 199 of a region that peers cannot reach by its own key.
fn window(net: &mut Network, kind: WindowKind) -> (Buffer, Binding) {
    let region = net.b.register(1000, Access::LOCAL_WRITE | Access::BIND, DOMAIN);
    let window = net.b.device.create_window(DOMAIN, kind, || 0xABCD_EF00).unwrap();
    let Remote { address, key } = region.at(100);
    let access = Access::REMOTE_WRITE;
    (
        region,
        Binding {
            window: Key(window.0 + 1),
            region: key,
            address,
            len: 100,
            access,
            zero_based: false,
        },
    )
}

fn bound(kind: WindowKind, change: impl FnOnce(&mut Binding)) -> (Network, Buffer, Binding) {
    let mut net = Network::with(&Options::rc());
    let (region, mut binding) = window(&mut net, kind);
    change(&mut binding);
    net.b.post(1, Verb::Bind(binding), NOTHING);
    net.run();
    (net, region, binding)
}

/// What comes of A's WRITE of `len` bytes.
fn try_write(net: &mut Network, key: Key, address: u64, len: u32) -> Status {
    let local = net.a.buffer(len);
    net.a.post(9, write(Remote { address, key }), local.whole());
    net.run();
    net.a.outcomes().last().unwrap().1
}

#[test]
fn a_window_opens_its_range_under_its_key_and_no_more() {
    for kind in [WindowKind::Domain, WindowKind::QueuePair] {
        for (tag, start, len, status) in [
            (0, 0, 100, Status::Success),
            (0, 1, 100, Status::RemoteAccess),
            (0, -1, 1, Status::RemoteAccess),
            (1, 0, 1, Status::RemoteAccess),
        ] {
            let (mut net, region, binding) = bound(kind, |_| {});
            assert_eq!(net.b.outcomes(), [(1, Status::Success)]);
            assert!(net.b.device.has_windows(region.key) && net.b.device.is_open_to_peers());
            assert_eq!(
                try_write(
                    &mut net,
                    Key(binding.window.0 + tag),
                    binding.address.wrapping_add_signed(start),
                    len
                ),
                status
            );
        }
    }
    let (mut net, _, binding) = bound(WindowKind::QueuePair, |binding| binding.zero_based = true);
    assert_eq!(try_write(&mut net, binding.window, 0, 100), Status::Success);
}

#[test]
fn only_a_type_1_window_serves_other_queue_pairs() {
    for (kind, status) in
        [(WindowKind::Domain, Status::Success), (WindowKind::QueuePair, Status::RemoteAccess)]
    {
        let (mut net, _, binding) = bound(kind, |_| {});
        net.connect(&Options::rc(), &Options::rc());
        assert_eq!(try_write(&mut net, binding.window, binding.address, 1), status);
    }
}

#[test]
fn a_bad_bind_fails_with_its_cause() {
    let cases: [(fn(&mut Binding), _); 4] = [
        (|binding| binding.len = 901, Denied::Bounds),
        (|binding| binding.region.0 += 1, Denied::Key),
        (|binding| binding.window.0 += 0x100, Denied::Key),
        (|binding| binding.len = 0, Denied::Window),
    ];
    for (change, denied) in cases {
        let (mut net, ..) = bound(WindowKind::QueuePair, change);
        assert_eq!(
            (net.b.outcomes(), net.b.status().failure),
            (vec![(1, Status::Window)], Some(Failure::Window(denied)))
        );
    }
}

#[test]
fn every_way_to_close_a_window_closes_it() {
    let ways: [fn(&mut Network, Binding); 4] = [
        |net, binding| net.b.post(2, Verb::Invalidate(binding.window), NOTHING),
        |net, binding| net.b.device.destroy_window(binding.window),
        |net, binding| net.b.device.revoke(binding.region),
        |net, binding| {
            net.b.receive(2, NOTHING);
            // The SEND comes twice, and must invalidate once.
            net.drop_nth(Side::B, 0);
            net.a.post(2, Verb::SendInvalidate(binding.window), NOTHING);
            net.run();
            assert_eq!(net.b.completions().last().unwrap().invalidated, Some(binding.window));
            assert_eq!(net.a.outcomes(), [(2, Status::Success)]);
        },
    ];
    for close in ways {
        let (mut net, _, binding) = bound(WindowKind::QueuePair, |_| {});
        close(&mut net, binding);
        net.run();
        assert_eq!(try_write(&mut net, binding.window, binding.address, 1), Status::RemoteAccess);
    }
}

#[test]
fn a_bind_keeps_its_place_among_requests_that_are_lost() {
    for lost in 0..4 {
        let mut net = Network::with(&Options::rc());
        let (_, binding) = window(&mut net, WindowKind::QueuePair);
        let (local, remote) = (net.b.buffer(600), net.a.buffer(600));
        net.a.receive(0, remote.whole());
        net.drop_nth(Side::B, lost);
        net.b.post(1, write(remote.at(0)), local.whole());
        net.b.post(2, Verb::Bind(binding), NOTHING);
        net.b.post(3, SEND, NOTHING);
        net.b.post(4, Verb::Invalidate(binding.window), NOTHING);
        net.run();
        assert_eq!(net.b.outcomes(), [1, 2, 3, 4].map(|id| (id, Status::Success)));
    }
}

#[test]
fn an_atomic_write_is_not_repeated_when_its_answer_is_lost() {
    let mut net = Network::with(&Options::rc());
    let (local, remote) = (net.a.buffer(8), net.b.buffer(8));
    net.drop_nth(Side::B, 0);
    net.a.post(1, Verb::AtomicWrite(remote.at(0)), local.whole());
    net.run();
    assert_eq!(
        (net.a.outcomes(), net.b.bytes(remote), net.b.ram.written),
        (vec![(1, Status::Success)], net.a.bytes(local), 8)
    );
}
