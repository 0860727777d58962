//! Records an endpoint's frames. XDP takes them before tcpdump can see them.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyrdma_protocol::wire::Chunks;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};

use crate::{Error, Result};

/// A pcap file, or nothing.
#[derive(Default)]
pub(crate) struct Capture(Option<Recorder>);

struct Recorder {
    path: PathBuf,
    writer: PcapWriter<BufWriter<File>>,
    frame: Vec<u8>,
    is_flushed: bool,
}

impl Capture {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let with_pid =
            path.to_str().map(|text| text.replace("%p", &std::process::id().to_string()));
        let path = with_pid.as_ref().map_or(path, Path::new);
        let header =
            PcapHeader { ts_resolution: PcapTsResolution::NanoSecond, ..PcapHeader::default() };
        let create = || {
            let mut writer = PcapWriter::with_header(BufWriter::new(File::create(path)?), header)
                .map_err(io::Error::other)?;
            writer.flush().map_err(io::Error::other)?;
            Ok::<_, io::Error>(writer)
        };
        let writer = create()
            .map_err(Error::system(format!("write the capture file {}", path.display())))?;
        Ok(Self(Some(Recorder {
            path: path.to_owned(),
            writer,
            frame: Vec::with_capacity(1 << 14),
            is_flushed: true,
        })))
    }

    pub(crate) fn is_on(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(crate) fn record(&mut self, frame: Chunks<'_>) {
        if self.0.is_some() {
            self.attempt(|recorder| recorder.write(frame));
        }
    }

    /// The same for a frame in one buffer.
    #[inline(always)]
    pub(crate) fn record_whole(&mut self, frame: &[u8]) {
        if self.is_on() {
            self.record(frame.into());
        }
    }

    /// Writes out what is buffered, so that a process killed while idle leaves a whole file.
    #[inline]
    pub(crate) fn flush(&mut self) {
        if self.0.as_ref().is_some_and(|recorder| !recorder.is_flushed) {
            self.attempt(|recorder| {
                recorder.is_flushed = true;
                recorder.writer.flush().map_err(io::Error::other)
            });
        }
    }

    /// A full disk ends the capture, not the transfer.
    #[cold]
    fn attempt(&mut self, action: impl FnOnce(&mut Recorder) -> io::Result<()>) {
        if let Some(recorder) = &mut self.0
            && let Err(error) = action(recorder)
        {
            tracing::error!(
                "the capture in {} ends early: {}",
                recorder.path.display(),
                crate::error::chain(&error)
            );
            self.0 = None;
        }
    }
}

impl Recorder {
    fn write(&mut self, frame: Chunks<'_>) -> io::Result<()> {
        self.frame.clear();
        frame.parts().try_for_each(|part| self.frame.write_all(part))?;
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let packet =
            PcapPacket::new(time, frame.len() as u32, &self.frame[..]).map_err(io::Error::other)?;
        self.is_flushed = false;
        self.writer.write_packet(&packet).map(drop).map_err(io::Error::other)
    }
}
