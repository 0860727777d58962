//! What the targets share: choices that are read from the fuzzer's bytes, and seeds.

use std::fs;
use std::path::{Path, PathBuf};

use arbitrary::{Arbitrary, Unstructured};

/// The algorithms that any peer can serve.
pub const STANDARD: &[&str] = &[
    "swift",
    "swift:delay=0us,range=0us,min_window=0.2",
    "none:window=1",
    "none:window=48",
    "dcqcn",
];
/// The algorithms for two ends that have the extension.
pub const EXTENDED: &[&str] = &[
    "swift",
    "none:window=3",
    "none:window=256",
    "dcqcn",
    "eqds",
    "eqds:speculative=0",
    "nscc",
    "ldcp",
];
/// The path policies.
pub const POLICIES: &[&str] = &["single", "spray", "two-choice", "reps"];

/// One input. Past its end, every choice is the first.
pub struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    /// A number under `end`, which is not 0.
    pub fn below(&mut self, end: usize) -> usize {
        self.0.int_in_range(0..=end - 1).unwrap_or(0)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Up to `most` bytes.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.0.len());
        self.0.bytes(len).unwrap_or_default()
    }

    /// Mostly small, or next to a power of two, where limits are.
    pub fn number(&mut self) -> u64 {
        match self.below(4) {
            0 => self.any::<u8>().into(),
            1 => self.any::<u16>().into(),
            2 => 2_u64.wrapping_pow(self.below(65) as u32).wrapping_sub(self.below(3) as u64),
            _ => self.any(),
        }
    }

    /// Changes up to three places in `bytes`.
    pub fn damage(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(4).min(bytes.len()) {
            let rest = bytes.split_at_mut(self.below(bytes.len())).1;
            match self.below(4) {
                0 => rest[0] ^= 1 << self.below(8),
                1 => rest[0] = rest[0].wrapping_add(self.any()),
                kind => {
                    let len = rest.len().min(1 + self.below(8));
                    rest[..len].fill(if kind == 2 { 0 } else { 0xFF });
                }
            }
        }
    }
}

/// The contents of the files with `extension` in a directory of the repository.
pub fn files_in(directory: &str, extension: &str) -> Vec<Vec<u8>> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(directory);
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|found| found == extension));
    paths.map(|path| fs::read(path).unwrap()).collect()
}

/// Adds inputs to the corpus, if `scripts/fuzz` has named one.
pub fn sow(seeds: fn() -> Vec<Vec<u8>>) {
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (nth, seed) in seeds().iter().enumerate() {
        fs::write(corpus.join(format!("seed-{nth}")), seed).unwrap();
    }
}
