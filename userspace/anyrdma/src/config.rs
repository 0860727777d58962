//! Settings, from a TOML file, `ANYRDMA_*` variables and flags, each overriding the one before.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyrdma_protocol::plugin::unknown;
use anyrdma_protocol::wire::roce::Mtu;
use anyrdma_protocol::{congestion, multipath};
use toml::de::{DeTable, DeValue};

use crate::ub::{Retransmission, limits};
use crate::{Error, GidLayout, Result, XdpMode};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Which link an endpoint uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkChoice {
    /// `xdp` where it is allowed and faster, which takes a NIC with native XDP, and else `udp`.
    #[default]
    Auto,
    /// AF_XDP, or an error. Only if another anyrdma process has the interface's queues is it `udp`.
    Xdp,
    /// Ordinary UDP sockets, which need no privilege.
    Udp,
}

/// How to open an [`Endpoint`](crate::Endpoint). The fields are named like their settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The interface. By default, the one with the default route, or else the only one that fits.
    pub iface: Option<String>,
    /// The link.
    pub link: LinkChoice,
    /// The XDP mode to insist on, which turns `auto` into `xdp`. By default, the fastest that works.
    pub xdp_mode: Option<XdpMode>,
    /// The congestion algorithm, as `NAME` or `NAME:KEY=VALUE,...`.
    pub cc: String,
    /// The path policy, in the same form.
    pub paths: String,
    /// The path MTU. By default, the largest that the interface carries. Lower it if a hop on the
    /// way carries less.
    pub mtu: Option<Mtu>,
    /// Receive buffers per queue, of 4 KiB of locked memory each. More of them absorb longer bursts
    /// and allow larger windows. By default 1024, and fewer on an interface with over eight queues.
    pub ring_frames: Option<u32>,
    /// Whether the background thread spins. That answers one-sided operations sooner, but takes a
    /// core, and is far slower than sleeping when no core is spare.
    pub spin: bool,
    /// The bytes of receive buffer for `udp`, which limit its window. By default, all that the
    /// host grants, up to 8 MiB.
    pub socket_buffer: Option<u32>,
    /// The name by which verbs programs know the device: `anyrdma0` by default.
    pub device: String,
    /// Which address has which GID index.
    pub gids: GidLayout,
    /// Unified Bus channels per peer, from 1 to 16. Each has its own source port and window.
    pub ub_channels: u8,
    /// How Unified Bus recovers what this end sends from loss: selectively by default.
    pub ub_retransmit: Retransmission,
    /// A pcap file to record every packet in, with `%p` for the process ID. An existing file is
    /// replaced.
    pub capture: Option<PathBuf>,
    /// The algorithms that `cc` can name. Register your own here.
    pub algorithms: congestion::Registry,
    /// The policies that `paths` can name.
    pub path_policies: multipath::Registry,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            iface: None,
            link: LinkChoice::Auto,
            xdp_mode: None,
            cc: congestion::DEFAULT.to_owned(),
            paths: multipath::DEFAULT.to_owned(),
            mtu: None,
            ring_frames: None,
            spin: false,
            capture: None,
            socket_buffer: None,
            device: "anyrdma0".to_owned(),
            gids: GidLayout::default(),
            ub_channels: 1,
            ub_retransmit: Retransmission::default(),
            algorithms: congestion::Registry::default(),
            path_policies: multipath::Registry::default(),
        }
    }
}

impl Config {
    const KEYS: [&str; 14] = [
        "iface",
        "link",
        "xdp_mode",
        "cc",
        "paths",
        "mtu",
        "ring_frames",
        "spin",
        "capture",
        "socket_buffer",
        "device",
        "gids",
        "ub_channels",
        "ub_retransmit",
    ];

    /// The defaults, overridden by `file` (or else `ANYRDMA_CONFIG`), then by `ANYRDMA_*` variables.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let mut config = Self::default();
        if let Some(file) =
            file.map(PathBuf::from).or(variable("ANYRDMA_CONFIG").map(PathBuf::from))
        {
            let applied = read_text(&file).and_then(|text| config.apply_toml(&text));
            applied.map_err(|problem| Error::Config(format!("{}: {problem}", file.display())))?;
        }
        for key in Self::KEYS {
            let name = format!("ANYRDMA_{}", key.to_uppercase());
            if let Some(value) = variable(&name) {
                let value = value.to_str().ok_or_else(|| "not valid UTF-8".to_owned());
                let applied = value.and_then(|value| config.apply(key, value));
                applied.map_err(|problem| Error::Config(format!("{name}: {problem}")))?;
            }
        }
        Ok(config)
    }

    /// Changes the setting `key` to `value`, written as in a flag or a variable.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.apply(key, value).map_err(Error::Config)
    }

    /// Checks what [`set`](Self::set) cannot: that `cc` and `paths` name something registered.
    pub fn check(&self) -> Result<()> {
        self.algorithms.build(&self.cc)?;
        self.path_policies.build(&self.paths)?;
        self.ring_frames
            .map_or(Ok(0), |frames| ring_frames(Some(frames)))
            .map_err(Error::Config)?;
        Ok(())
    }

    fn apply(&mut self, key: &str, value: &str) -> Result<(), String> {
        let word = value.trim().to_lowercase();
        let is_auto = word == "auto";
        let invalid = |expected: &str| format!("{key} must be {expected}, not {value:?}");
        match key {
            "iface" => self.iface = Some(value.trim().to_owned()),
            "cc" => self.cc = value.to_owned(),
            "paths" => self.paths = value.to_owned(),
            "capture" => self.capture = Some(value.into()),
            "link" => {
                self.link = match word.as_str() {
                    "auto" => LinkChoice::Auto,
                    "xdp" => LinkChoice::Xdp,
                    "udp" => LinkChoice::Udp,
                    "shm" => return Err("this version has no shm link; use udp or xdp".to_owned()),
                    _ => return Err(unknown("link", value, ["auto", "xdp", "udp"])),
                }
            }
            "xdp_mode" => {
                self.xdp_mode = XdpMode::ALL.into_iter().find(|mode| mode.name() == word);
                if self.xdp_mode.is_none() && !is_auto {
                    return Err(unknown(
                        "XDP mode",
                        value,
                        XdpMode::ALL.map(XdpMode::name).into_iter().chain(["auto"]),
                    ));
                }
            }
            "mtu" if is_auto => self.mtu = None,
            "mtu" => {
                let mtu = word.parse().ok().and_then(Mtu::new);
                self.mtu = Some(
                    mtu.ok_or_else(|| invalid("a RoCE path MTU: 256, 512, 1024, 2048 or 4096"))?,
                );
            }
            "ring_frames" if is_auto => self.ring_frames = None,
            "ring_frames" => self.ring_frames = Some(ring_frames(word.parse().ok())?),
            "socket_buffer" if is_auto => self.socket_buffer = None,
            "socket_buffer" => {
                let bytes = word.parse().ok().filter(|bytes| (1 << 16..=1 << 30).contains(bytes));
                self.socket_buffer = Some(
                    bytes.ok_or_else(|| invalid("a number of bytes from 65536 to 1073741824"))?,
                );
            }
            "device" => {
                let name = value.trim();
                let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
                if !(1..64).contains(&name.len()) || !name.chars().all(is_plain) {
                    return Err(invalid("1 to 63 letters, digits, _ or -"));
                }
                self.device = name.to_owned();
            }
            "gids" => self.gids = GidLayout::parse(&word)?,
            "ub_channels" => {
                let count = word
                    .parse()
                    .ok()
                    .filter(|&count: &u8| (1..=limits::GROUP_CHANNELS).contains(&count.into()));
                self.ub_channels = count.ok_or_else(|| invalid("a number from 1 to 16"))?;
            }
            "ub_retransmit" => {
                self.ub_retransmit = match word.replace('_', "-").as_str() {
                    "selective" => Retransmission::Selective,
                    "go-back-n" => Retransmission::GoBackN,
                    _ => {
                        return Err(unknown(
                            "way to retransmit",
                            value,
                            ["selective", "go-back-n"],
                        ));
                    }
                }
            }
            "spin" => {
                self.spin = match word.as_str() {
                    "true" | "yes" | "on" | "1" => true,
                    "false" | "no" | "off" | "0" => false,
                    _ => return Err(invalid("true or false")),
                }
            }
            _ => return Err(unknown("setting", key, Self::KEYS)),
        }
        Ok(())
    }

    fn apply_toml(&mut self, text: &str) -> Result<(), String> {
        let at = |offset: usize, problem: &str| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            format!("line {line}: {problem}")
        };
        let table = DeTable::parse(text).map_err(|error| {
            let problem = format!(
                "{}; write each setting as key = \"value\", with straight quotes",
                error.message()
            );
            at(error.span().map_or(0, |span| span.start), &problem)
        })?;
        for (key, value) in table.get_ref() {
            let value = match value.get_ref() {
                DeValue::String(text) => Ok(text.to_string()),
                DeValue::Integer(number) => Ok(number.to_string()),
                DeValue::Boolean(flag) => Ok(flag.to_string()),
                DeValue::Table(_) => {
                    Err(format!("there are no sections; remove [{}]", key.get_ref()))
                }
                _ => Err(format!("{} takes one string, whole number or boolean", key.get_ref())),
            };
            let applied =
                value.and_then(|value| self.apply(&key.get_ref().replace('-', "_"), &value));
            applied.map_err(|problem| at(key.span().start, &problem))?;
        }
        Ok(())
    }
}

fn ring_frames(frames: Option<u32>) -> Result<u32, String> {
    let frames = frames.filter(|frames| frames.is_power_of_two() && (64..=65536).contains(frames));
    frames.ok_or_else(|| "ring_frames must be a power of two from 64 to 65536".to_owned())
}

/// Reads a file as editors save it: UTF-8, or UTF-16 with a byte order mark, with any line ending.
fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > MAX_FILE_BYTES {
        return Err("over 1 MiB, so not a settings file".to_owned());
    }
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => str::from_utf8(rest).ok().map(str::to_owned),
    };
    let text =
        text.filter(|text| !text.contains('\0')).ok_or("not UTF-8 text; save it as UTF-8")?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

impl From<anyrdma_protocol::plugin::Error> for Error {
    fn from(error: anyrdma_protocol::plugin::Error) -> Self {
        Self::Config(error.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "# für eth1\niface = \"eth1\"\nmtu = 2048\nxdp-mode = \"Generic\"\nspin = true\n";

    fn load(bytes: &[u8]) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let mut config = Config::default();
        config.apply_toml(&read_text(file.path())?).map(|()| config)
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let utf16 = |order: fn(u16) -> [u8; 2]| {
            format!("\u{FEFF}{CLEAN}").encode_utf16().flat_map(order).collect()
        };
        let variants: [Vec<u8>; 6] = [
            CLEAN.into(),
            format!("\u{FEFF}{CLEAN}").into(),
            CLEAN.replace('\n', "\r\n").into(),
            CLEAN.replace('\n', "\r").into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        for bytes in variants {
            let Config { iface, mtu, xdp_mode, spin, .. } = load(&bytes).unwrap();
            assert_eq!((iface.as_deref(), mtu), (Some("eth1"), Mtu::new(2048)));
            assert_eq!((xdp_mode, spin), (Some(XdpMode::Generic), true));
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_its_fix() {
        for (text, advice) in [
            (
                &b"\n\nifcae = 'eth0'"[..],
                "line 3: unknown setting \"ifcae\" (did you mean `iface`?)",
            ),
            (b"mtu = 1500", "line 1: mtu must be a RoCE path MTU"),
            (b"link = 'xpd'", "did you mean `xdp`?"),
            (b"ring_frames = 1000", "power of two"),
            (b"spin = 'maybe'", "true or false"),
            (b"\niface = eth0", "line 2: "),
            (b"[endpoint]\niface = 'eth0'", "remove [endpoint]"),
            (b"cc = ['swift']", "takes one string"),
            (b"# f\xFCr eth0", "save it as UTF-8"),
            (&vec![b'#'; 1 << 21], "over 1 MiB"),
        ] {
            let message = load(text).unwrap_err();
            assert!(message.contains(advice), "{message}");
        }
    }
}
