//! The end that sends a file.

use std::collections::VecDeque;
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use anyrdma::reflect::{
    Doubt, Initiator, InitiatorOptions, Operation, OperationId, Outcome, Stage, Transport,
};
use anyrdma::{Config, Endpoint};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use twox_hash::XxHash3_128;

use super::steps::{
    Answer, BLOCK, GLANCE, LACKING, Offer, PATIENCE, STRETCH, Step, WINDOW, block_len,
};
use super::{Args, Destination};
use crate::{output, tcp};

/// A busy server leaves a client waiting until another has finished.
const TURN_TIMEOUT: Duration = Duration::from_secs(600);
const CHANGED: &str = "the file has changed during the copy; copy it again once it is at rest";
const GONE: &str = "the server went away";

struct Copy<'a> {
    file: File,
    size: u64,
    stream: &'a TcpStream,
    initiator: Initiator,
    /// The steps under way, with the offset and the length that each is for.
    pending: VecDeque<(OperationId, u64, u64)>,
    /// Offsets of the blocks that the server turned out to lack.
    lacking: Vec<u64>,
    bar: ProgressBar,
    sent: u64,
    scratch: Vec<u8>,
    is_finishing: bool,
}

pub(super) fn copy(
    config: &Config,
    to: &Destination,
    (args, transport): (&Args, Transport),
    json: bool,
) -> Result<()> {
    let (file, before) =
        open(&args.source).with_context(|| format!("cannot copy {:?}", args.source))?;
    let (size, endpoint) = (before.len(), Endpoint::open_toward(config, to.peer)?);
    let stream =
        &tcp::dial(SocketAddr::new(to.peer, args.port), config.named_memory().as_deref(), "cp")?;
    let name = to.name.as_os_str().as_bytes().to_vec();
    let failure = || format!("could not copy to {:?} on {}", to.name, to.peer);
    let kept = offer(stream, &Offer { name, size, mode: before.mode(), force: args.force })
        .with_context(failure)?;

    let (start, mut options) = (Instant::now(), InitiatorOptions::default());
    (options.transport, options.mandatory, options.patience) = (transport, true, PATIENCE);
    let initiator =
        Initiator::connect(&endpoint.domain(), stream, options).with_context(failure)?;
    let style = ProgressStyle::with_template(
        "{msg:9} {wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} to go",
    )?;
    let bar = ProgressBar::new(size).with_style(style).with_finish(ProgressFinish::AndClear);
    let (link, (pending, lacking, scratch)) = (initiator.path()?.0, Default::default());
    let mut copy = Copy {
        file,
        size,
        stream,
        initiator,
        pending,
        lacking,
        bar,
        sent: 0,
        scratch,
        is_finishing: false,
    };
    let digest = format!("{:032x}", copy.run(kept, &before).with_context(failure)?);
    let (sent, seconds) = (copy.sent, start.elapsed().as_secs_f64());
    drop(copy);

    let gbit_per_s = sent as f64 * 8.0 / 1e9 / seconds;
    if json {
        return output::json(&serde_json::json!({
            "name": to.name.to_string_lossy(), "bytes": size, "sent_bytes": sent, "xxh128": digest,
            "seconds": seconds, "gbit_per_s": gbit_per_s, "link": link.name(),
        }));
    }
    let resumed = if sent < size {
        format!(", {} of it there already,", HumanBytes(size - sent))
    } else {
        String::new()
    };
    output::line(format_args!(
        "committed {:?} on {}: {}{resumed} in {seconds:.2} s, at {gbit_per_s:.2} Gbit/s",
        to.name,
        to.peer,
        HumanBytes(size)
    ))
}

fn open(path: &Path) -> Result<(File, Metadata)> {
    // Opening a FIFO would block.
    ensure!(
        path.metadata()?.is_file(),
        "it is not a regular file; copy one file at a time, or an archive"
    );
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

/// Returns how much the server has kept from before.
fn offer(stream: &TcpStream, offer: &Offer) -> Result<u64> {
    ensure!(offer.name.len() <= 4096, "the name has over 4096 bytes");
    let exchange = || {
        tcp::send(stream, offer)?;
        stream.set_read_timeout(Some(Duration::from_secs(10)))?;
        if stream.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            tracing::warn!("the server is busy; waiting for a turn");
        }
        tcp::read_line(stream, TURN_TIMEOUT)
    };
    let answer = exchange().map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => anyhow!("the server has not answered for {TURN_TIMEOUT:?}"),
        _ => anyhow!("{GONE}; check that the port is that of `anyrdma cp serve`"),
    })?;
    match serde_json::from_slice(&answer) {
        Ok(Answer::Ready { kept }) => Ok(kept),
        Ok(Answer::Refused { reason }) => bail!(reason.replace(char::is_control, " ")),
        Err(_) => bail!("the server is not `anyrdma cp serve`; check the port"),
    }
}

impl Copy<'_> {
    /// Returns the file's digest.
    fn run(&mut self, kept: u64, before: &Metadata) -> Result<u128> {
        let (mut whole, mut buffer) = (XxHash3_128::new(), vec![0; BLOCK]);
        self.bar.set_message("copying");
        for offset in (0..self.size).step_by(BLOCK) {
            let block = self.read(offset, &mut buffer)?;
            whole.write(block);
            let may_be_there = offset + block.len() as u64 <= kept;
            let step = if may_be_there {
                Step::Have(offset, XxHash3_128::oneshot(block))
            } else {
                Step::Block(offset, block)
            };
            self.post(step, offset, block.len() as u64)?;
            self.make_up(&mut buffer)?;
        }
        while !self.pending.is_empty() {
            self.settle_oldest()?;
            self.make_up(&mut buffer)?;
        }

        // The digest is of what was read, which must be one state of the file.
        let (after, state) =
            (self.file.metadata()?, |file: &Metadata| (file.len(), file.modified().ok()));
        ensure!(
            state(before) == state(&after) && self.file.read_at(&mut [0], self.size)? == 0,
            CHANGED
        );
        self.bar.reset();
        self.bar.set_message("verifying");
        for offset in (0..self.size).step_by(STRETCH as usize) {
            self.post(Step::Verify, offset, STRETCH.min(self.size - offset))?;
        }
        self.post(Step::Finish(whole.finish_128()), 0, 0)?;
        self.is_finishing = true;
        while !self.pending.is_empty() {
            self.settle_oldest()?;
        }
        ensure!(self.lacking.is_empty(), "the server has not put the file in place");
        Ok(whole.finish_128())
    }

    fn read<'b>(&self, offset: u64, buffer: &'b mut [u8]) -> Result<&'b [u8]> {
        let block = &mut buffer[..block_len(self.size, offset)];
        match self.file.read_exact_at(block, offset) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!(CHANGED),
            read => read.map(|()| &*block).context("could not read the file"),
        }
    }

    fn make_up(&mut self, buffer: &mut [u8]) -> Result<()> {
        while let Some(offset) = self.lacking.pop() {
            let block = self.read(offset, buffer)?;
            self.post(Step::Block(offset, block), offset, block.len() as u64)?;
            ensure!(self.sent <= self.size, "the server keeps asking for the same blocks");
        }
        Ok(())
    }

    fn post(&mut self, step: Step<'_>, offset: u64, len: u64) -> Result<()> {
        if self.pending.len() == WINDOW {
            self.settle_oldest()?;
        }
        let schema = step.emit(&mut self.scratch);
        match self.initiator.post(Operation::send(&self.scratch).schema(schema)) {
            Ok(id) => self.pending.push_back((id, offset, len)),
            Err(error) => {
                // A server that gives up has first rejected a step, with the reason.
                while !self.pending.is_empty() {
                    self.settle_oldest()?;
                }
                return Err(self.interrupted(&error.to_string()));
            }
        }
        self.sent += if matches!(step, Step::Block(..)) { len } else { 0 };
        Ok(())
    }

    fn settle_oldest(&mut self) -> Result<()> {
        let Some((id, offset, len)) = self.pending.pop_front() else { return Ok(()) };
        let (start, mut was_closed) = (Instant::now(), false);
        loop {
            match self.initiator.wait(id, Stage::Committed, GLANCE) {
                Outcome::Reached(_) => self.bar.inc(len),
                Outcome::Rejected(reason) if reason == LACKING => self.lacking.push(offset),
                Outcome::Rejected(reason) => bail!(reason.replace(char::is_control, " ")),
                // The verdict may have left just before the server hung up, so look once more.
                Outcome::Unknown(Doubt::Deadline) if !was_closed && start.elapsed() < PATIENCE => {
                    was_closed = tcp::is_closed(self.stream);
                    continue;
                }
                Outcome::Unknown(Doubt::Deadline) if was_closed => {
                    return Err(self.interrupted(GONE));
                }
                Outcome::Unknown(Doubt::Deadline) => {
                    return Err(
                        self.interrupted(&format!("the server has been silent for {PATIENCE:?}"))
                    );
                }
                Outcome::Unknown(doubt) => return Err(self.interrupted(&doubt.to_string())),
                _ => return Err(self.interrupted("a block was damaged in the server's memory")),
            }
            return Ok(());
        }
    }

    fn interrupted(&self, cause: &str) -> anyhow::Error {
        if self.is_finishing {
            anyhow!(
                "{cause}. It is unknown whether the file is in place; copy again to find out, and to finish"
            )
        } else {
            anyhow!("{cause}. Copy again to resume")
        }
    }
}
