//! The fuzzer's ways in to the lab's parsers. None opens a file or a socket.

use std::path::Path;
use std::time::Instant;

use crate::live::frame;
use crate::live::wire::Arrival;
use crate::scenario::entries::Entries;
use crate::scenario::{Drafts, Setup};
use crate::workload::Sizes;
use crate::{Choices, Mistake, Plugins, Results, real, report};

/// Passes a frame through the live switch. The bits of `choice` say what the fabric does to it.
pub fn switch_frame(bytes: &[u8], choice: u8) {
    let is_chosen = |bit: u8| choice >> bit & 1 == 1;
    let arrival =
        Arrival { frame: bytes.to_vec(), at: Instant::now(), lacks_checksum: is_chosen(0) };
    let Some(mut packet) = frame::admit(arrival) else { return };
    packet.traffic_class ^= choice & 0b110;
    packet.bytes -= u32::from(is_chosen(3));
    if is_chosen(4) {
        packet.cargo.corrupt(choice.into());
    }
    let released = frame::release(packet);
    assert!(choice != 0 || released.as_deref() == Some(bytes));
}

/// Reads a scenario, and draws its flows if they are few.
pub fn scenario(text: &str) {
    let Ok(Entries { common, variants }) = Entries::parse("", text) else { return };
    let entries = common.iter().chain(variants.iter().flat_map(|variant| &variant.1));
    set_up(entries.map(|entry| &entry.value), |drafts| drafts.read("scenario", text));
}

/// Does all that is done with saved results: judge, report, and make ready to run again.
pub fn results(results: &Results) {
    _ = (results.flaws(), results.since(results, results.metric), results.changes_since(results));
    _ = (report::table::csv(results), report::page::render(results));
    let values = results.variants.iter().flat_map(|variant| variant.settings.values());
    set_up(values, |drafts| drafts.recall("results", results));
}

fn set_up<'a>(
    mut values: impl Iterator<Item = &'a String>,
    read: impl FnOnce(&mut Drafts<'_>) -> Result<(), Mistake>,
) {
    let (choices, plugins) = (Choices::default(), Plugins::default());
    // A value may name a file. Nothing is under this directory, so only an absolute path leads to one.
    let mut drafts = Drafts::new(Path::new("/dev/null"), &choices, &plugins);
    if values.any(|value| value.starts_with('/')) || read(&mut drafts).is_err() {
        return;
    }
    let is_small = |it: &&Setup| it.fabric.hosts <= 32 && it.workload.count(&it.fabric) <= 1000;
    for setup in drafts.finish().unwrap_or_default().iter().take(1).filter(is_small) {
        let hosts = setup.fabric.hosts;
        assert!(setup.flows(1).iter().all(|flow| flow.source.max(flow.destination) < hosts));
    }
}

/// Reads a distribution of sizes, and draws from it.
pub fn sizes(text: &str) {
    if let Ok(sizes) = Sizes::parse(text) {
        assert!(sizes.mean().is_finite() && [0.0, 0.5, 0.999].map(|it| sizes.at(it)).is_sorted());
        assert_eq!(Sizes::parse(&sizes.to_string()), Ok(sizes));
    }
}

/// Reads a list of hosts, and looks none up.
pub fn host_list(text: &str) {
    if let Ok(names) = real::hosts::names(text) {
        assert!(names.iter().all(|(_, name)| !name.contains(char::is_whitespace)));
    }
}
