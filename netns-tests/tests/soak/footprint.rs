//! What a process holds of its host, and whether that stays flat.

use std::fs;

/// What a process may gain once it is warm. A session that leaves its memory behind is over this
/// after one kill, and so is a long run that leaks a few bytes for each request.
const SLACK_KIB: u64 = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    /// Resident, without the pages of files, which come and go with the page cache.
    pub(crate) kib: u64,
    pub(crate) descriptors: usize,
    pub(crate) threads: u64,
}

impl Footprint {
    pub(crate) fn of(process: u32) -> Self {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let field = |name| -> u64 {
            let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            line.split_whitespace().next().unwrap().parse().unwrap()
        };
        // The board's files are open for a moment at a time, and are not the library's.
        let open = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
        let targets = open.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let is_board = |path: &std::path::Path| path.to_string_lossy().contains(BOARD);
        Self {
            kib: field("RssAnon:") + field("RssShmem:"),
            descriptors: targets.filter(|path| !is_board(path)).count(),
            threads: field("Threads:"),
        }
    }
}

/// What the name of the board's directory starts with.
pub(crate) const BOARD: &str = "anyrdma-soak-";

/// Each of `samples` was taken with every session at work. Descriptors and threads must never
/// differ. Memory is compared once the first third has warmed the allocator up.
pub(crate) fn assert_flat(host: usize, samples: &[Footprint]) {
    let (first, warm) = (samples[0], &samples[samples.len().div_ceil(3)..]);
    let (base, last) = (warm[0].kib, samples[samples.len() - 1]);
    let most = warm.iter().map(|sample| sample.kib).max().unwrap();
    println!(
        "host {host}, {} samples: {} KiB at first, {base} warm, {most} at most, {} at last; {} descriptors, {} threads",
        samples.len(),
        first.kib,
        last.kib,
        last.descriptors,
        last.threads
    );
    let counts = |sample: &Footprint| (sample.descriptors, sample.threads);
    assert!(samples.iter().all(|sample| counts(sample) == counts(&first)), "{samples:?}");
    assert!(warm.len() > 1 && most <= base + SLACK_KIB, "host {host} grows: {samples:?}");
}
