//! Large writes, chunk by chunk.

use std::time::Duration;

use anyrdma::reflect::Transport;
use anyrdma::reflect::partial::{Landing, Sender, SenderOptions};
use anyrdma::{Access, Error, LinkChoice, Region};
use anyrdma_lab::pattern;
use anyrdma_netns_tests::PATIENCE;

use crate::Rig;

/// Sixteen packets.
const CHUNK: usize = 16 << 10;

fn ends(rig: &Rig, len: usize, chunk: usize) -> (Region, Landing) {
    let source = rig.domains[0].region(len, Access::empty()).unwrap();
    pattern::fill(&source, len, 1);
    (
        source,
        Landing::new(rig.domains[1].region(len, Access::REMOTE_WRITE).unwrap(), chunk).unwrap(),
    )
}

fn options(transport: Transport, rate: Option<u64>) -> SenderOptions {
    let mut options = SenderOptions::default();
    (options.transport, options.rate, options.patience) = (transport, rate, PATIENCE);
    options
}

/// Checks each chunk the moment that it lands. Returns the bytes sent, and those that were reported.
fn finish(
    rig: &Rig,
    source: &Region,
    landing: &mut Landing,
    options: SenderOptions,
) -> (usize, usize) {
    let counts = rig.meet(
        |stream| {
            let mut sender = Sender::connect(source, stream, options).unwrap();
            assert!(sender.advance(5 * PATIENCE).unwrap() && sender.landed().is_full());
            sender.bytes_sent() as usize
        },
        |stream| {
            let (mut receiver, mut reported) = (landing.accept(stream).unwrap(), 0);
            while let Some(bytes) = receiver.next(PATIENCE).unwrap() {
                let [found, expected] = [receiver.landing().region(), source].map(|region| {
                    let mut copy = vec![0; bytes.len()];
                    region.read(bytes.start, &mut copy);
                    copy
                });
                assert!(found == expected, "{bytes:?}");
                reported += bytes.len();
            }
            reported
        },
    );
    pattern::check(landing.region(), source.len(), 1).unwrap();
    counts
}

/// Returns the packets lost, and the share that was sent again: on average one per MiB, and 1.6%.
fn pace_through_a_loss_of_one_in_a_thousand(len: usize) -> (u64, f64) {
    let rig = Rig::new(LinkChoice::Xdp);
    let (source, mut landing) = ends(&rig, len, CHUNK);
    rig.switch.drop_where("numgen random mod 1000 0");
    let (sent, reported) =
        finish(&rig, &source, &mut landing, options(Transport::Uc, Some(1_000_000_000)));
    let (lost, again) = (rig.switch.heal(), (sent - len) as f64 / len as f64);
    println!("{lost} packets lost, and {:.2}% sent again", 100.0 * again);
    assert_eq!(reported, len);
    (lost, again)
}

#[test]
fn a_paced_unreliable_write_at_a_loss_of_one_in_a_thousand_sends_little_again() {
    let (lost, again) = pace_through_a_loss_of_one_in_a_thousand(128 << 20);
    // Both lower bounds are seven standard deviations under the mean.
    assert!(lost > 50 && (0.006..0.1).contains(&again));
}

#[test]
#[ignore = "for make test-long"]
fn a_paced_unreliable_gibibyte_at_a_loss_of_one_in_a_thousand_sends_under_five_percent_again() {
    let (lost, again) = pace_through_a_loss_of_one_in_a_thousand(1 << 30);
    assert!(lost > 800 && (0.01..0.05).contains(&again));
}

#[test]
fn any_size_lands_on_any_transport_under_heavy_loss() {
    let rig = Rig::new(LinkChoice::Udp);
    rig.switch.drop_where("numgen random mod 20 0");
    for transport in [Transport::Rc, Transport::Uc, Transport::Ub] {
        for (len, chunk) in
            [(0, 1), (1, CHUNK), (3 * CHUNK + 1, CHUNK), (50_001, 10), (1_000_003, 5000)]
        {
            let (source, mut landing) = ends(&rig, len, chunk);
            let (sent, reported) = finish(&rig, &source, &mut landing, options(transport, None));
            assert!(reported == len && (sent == len || transport == Transport::Uc));
        }
    }
}

#[test]
fn a_new_connection_sends_only_what_is_missing_and_only_from_the_same_source() {
    let (rig, len) = (Rig::new(LinkChoice::Xdp), 16 << 20);
    for (first, second) in [
        (Transport::Uc, Transport::Rc),
        (Transport::Rc, Transport::Ub),
        (Transport::Ub, Transport::Uc),
    ] {
        let (source, mut landing) = ends(&rig, len, CHUNK);
        rig.switch.lose_one_percent();
        let (known, ()) = rig.meet(
            |stream| {
                let mut options = options(first, None);
                options.patience = Duration::from_secs(3);
                let mut sender = Sender::connect(&source, stream, options).unwrap();
                assert!(matches!(sender.advance(PATIENCE), Err(Error::Ended(_))));
                sender.landed().clone()
            },
            |stream| {
                let mut receiver = landing.accept(stream).unwrap();
                (0..400).for_each(|_| assert!(receiver.next(PATIENCE).unwrap().is_some()));
                rig.switch.drop_where("");
            },
        );
        rig.switch.heal();
        let landed = landing.landed().clone();
        assert!(
            known.count() > 0
                && !landed.is_full()
                && landed.missing().all(|chunk| !known.contains(chunk))
        );

        let other = rig.domains[0].region(len, Access::empty()).unwrap();
        let (ours, theirs) = rig.meet(
            |stream| Sender::connect(&other, stream, options(second, None)).unwrap_err(),
            |stream| landing.accept(stream).unwrap_err(),
        );
        assert!(
            [ours, theirs].iter().all(|error| error.to_string().contains("start a new landing"))
        );

        let missing = landed.missing().count() * CHUNK;
        assert_eq!(
            finish(&rig, &source, &mut landing, options(second, None)),
            (missing, len - 400 * CHUNK)
        );
    }
}
