//! Settings from a TOML file, `ANYRDMA_*` variables and flags, each overriding the one before.

use std::fs::File;
use std::io::Read;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyrdma_protocol::plugin::unknown;
use anyrdma_protocol::text;
use anyrdma_protocol::wire::roce::Mtu;
use toml::de::{DeTable, DeValue};

use super::{AllowList, Config, LinkChoice, lists, ring_frames, threads};
use crate::ub::{Retransmission, limits};
use crate::{Error, GidLayout, Result, XdpMode};

const TAKEN_ETHER_TYPES: [u16; 5] = [0x0800, 0x0806, 0x8100, 0x86DD, 0x88A8];

impl Config {
    const KEYS: [&str; 31] = [
        "iface",
        "rails",
        "address",
        "allow",
        "link",
        "xdp_mode",
        "shm_path",
        "shm_poll",
        "cc",
        "paths",
        "extension",
        "rate",
        "pace",
        "rtt",
        "chunk",
        "source_ports",
        "tag_type",
        "mtu",
        "ring_frames",
        "spin",
        "threads",
        "cpus",
        "busy_poll",
        "metrics",
        "capture",
        "socket_buffer",
        "device",
        "gids",
        "ub_channels",
        "ub_retransmit",
        "ub_timeout",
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

    fn apply(&mut self, key: &str, value: &str) -> Result<(), String> {
        let word = value.trim().to_lowercase();
        let is_auto = word == "auto";
        let invalid = |expected: &str| format!("{key} must be {expected}, not {value:?}");
        let flag = || text::flag(value).ok_or_else(|| invalid("true or false"));
        match key {
            "iface" => self.iface = Some(value.trim().to_owned()),
            "rails" => self.rails = lists::rails(value)?,
            "address" => self.address = lists::addresses(&word)?,
            "allow" => self.allow = AllowList::parse(lists::words(&word))?,
            "cpus" => self.cpus = lists::cpus(&word)?,
            "threads" => self.threads = threads(word.parse().ok())?,
            "busy_poll" => self.busy_poll = flag()?,
            "metrics" if text::flag(value) == Some(false) => self.metrics = None,
            "metrics" => {
                let on_loopback = word.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
                let address =
                    on_loopback.or(word.parse()).ok().filter(|it: &SocketAddr| it.port() > 0);
                self.metrics = Some(address.ok_or_else(|| {
                    invalid("off, a port on loopback such as 9791, or ADDRESS:PORT")
                })?);
            }
            "cc" => self.cc = value.to_owned(),
            "paths" => self.paths = value.to_owned(),
            "capture" => self.capture = Some(value.into()),
            "shm_path" if word.is_empty() => return Err(invalid("the path of a file or a device")),
            "shm_path" => self.shm_path = (!is_auto).then(|| value.trim().into()),
            "shm_poll" => self.shm_poll = flag()?,
            "link" => {
                self.link = match word.as_str() {
                    "auto" => LinkChoice::Auto,
                    "xdp" => LinkChoice::Xdp,
                    "udp" => LinkChoice::Udp,
                    "shm" => LinkChoice::Shm,
                    _ => return Err(unknown("link", value, ["auto", "xdp", "udp", "shm"])),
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
            "ub_timeout" => {
                let time = text::duration(value).filter(|time| time.as_micros() >= 1);
                self.ub_timeout =
                    time.ok_or_else(|| invalid("a time from 1us to 60s, with its unit"))?;
            }
            "pace" => self.pace = flag()?,
            "spin" => self.spin = flag()?,
            "extension" => self.extension = flag()?,
            "rate" if is_auto => self.rate = None,
            "rate" => self.rate = Some(text::rate(value).ok_or_else(|| invalid(text::RATE))?),
            "rtt" => {
                let rtt =
                    text::duration(value).filter(|rtt| (1..=1_000_000).contains(&rtt.as_micros()));
                self.rtt = rtt.ok_or_else(|| invalid("a time from 1us to 1s, with its unit"))?;
            }
            "chunk" if is_auto => self.chunk = None,
            "chunk" => {
                let packets = word.parse().ok().filter(|packets| (1..=1024).contains(packets));
                self.chunk =
                    Some(packets.ok_or_else(|| invalid("a number of packets from 1 to 1024"))?);
            }
            "source_ports" => {
                let count = word
                    .parse()
                    .ok()
                    .filter(|&count: &u16| count.is_power_of_two() && count <= 256);
                self.source_ports = count.ok_or_else(|| invalid("a power of two up to 256"))?;
            }
            "tag_type" => {
                let number = word
                    .strip_prefix("0x")
                    .map_or(word.parse(), |hex| u16::from_str_radix(hex, 16));
                let is_free =
                    |number: &u16| *number >= 0x600 && !TAKEN_ETHER_TYPES.contains(number);
                self.tag_type = number.ok().filter(is_free).ok_or_else(|| invalid("an EtherType from 0x0600 that IP, ARP and VLANs do not use, such as 0x88b5"))?;
            }
            _ => return Err(unknown("setting", key, Self::KEYS)),
        }
        Ok(())
    }

    fn apply_toml(&mut self, text: &str) -> Result<(), String> {
        let at = |offset, problem: &str| format!("line {}: {problem}", text::line_at(text, offset));
        let table = DeTable::parse(text).map_err(|error| {
            let problem = format!(
                "{}; write each setting as key = \"value\", with straight quotes",
                error.message()
            );
            at(error.span().map_or(0, |span| span.start), &problem)
        })?;
        for (key, value) in table.get_ref() {
            let name = key.get_ref().replace('-', "_");
            let value = match value.get_ref() {
                DeValue::Table(_) => {
                    Err(format!("there are no sections; remove [{}]", key.get_ref()))
                }
                DeValue::Array(items) if lists::KEYS.contains(&&*name) => {
                    let items = items.iter().map(|item| scalar(item.get_ref()));
                    let items = items.collect::<Option<Vec<_>>>().map(|items| items.join(","));
                    items.ok_or_else(|| format!("{name} takes a list of strings or whole numbers"))
                }
                other => scalar(other).ok_or_else(|| {
                    format!("{} takes one string, whole number or boolean", key.get_ref())
                }),
            };
            let applied = value.and_then(|value| self.apply(&name, &value));
            applied.map_err(|problem| at(key.span().start, &problem))?;
        }
        Ok(())
    }
}

fn scalar(value: &DeValue<'_>) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => Some(number.to_string()),
        DeValue::Boolean(flag) => Some(flag.to_string()),
        _ => None,
    }
}

fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(text::MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(|error| error.to_string())?;
    Ok(text::decode(&bytes)?)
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
    fn a_list_reads_the_same_as_an_array_and_as_text() {
        for text in [
            "cpus = [2, '4-5']\nrails = ['eth1', 'Eth2']\nallow = [\n '10.0.0.0/8', # ours\n '::1',\n]",
            "cpus = '2,4-5'\nrails = ' eth1, Eth2'\nallow = '::1 10.0.0.0/9 10.128.0.0/9'",
        ] {
            let Config { cpus, rails, allow, .. } = load(text.as_bytes()).unwrap();
            assert_eq!((cpus, rails.join(" ")), (vec![2, 4, 5], "eth1 Eth2".to_owned()));
            assert_eq!(allow, AllowList::parse(["10.0.0.0/8", "::1"].into_iter()).unwrap());
        }
        for text in ["gids = ['link-local', 'IPv4']", "gids = 'link-local, ipv4'", "gids = ['rxe']"]
        {
            assert_eq!(load(text.as_bytes()).unwrap().gids, GidLayout::parse("rxe").unwrap());
        }
        let port = load(b"metrics = 9791").unwrap().metrics;
        assert_eq!(port, "127.0.0.1:9791".parse().ok());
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
            (b"allow = []", "everyone or no one"),
            (b"allow = ['10.1.2.3/8']", "write 10.1.2.3 or 10.0.0.0/8"),
            (b"allow = '10.0.0.0/33'", "networks such as"),
            (b"address = '192.0.2.9/24'", "write 192.0.2.9"),
            (b"address = ['192.0.2.9', '192.0.2.8']", "one address of each"),
            (b"address = '224.0.0.1'", "cannot be 224.0.0.1"),
            (b"cpus = '7-4'", "as in 2,4-7"),
            (b"threads = 0", "from 1 to 64"),
            (b"metrics = true", "a port on loopback"),
            (b"# f\xFCr eth0", "save it as UTF-8"),
            (&vec![b'#'; 1 << 21], "over 1 MiB"),
        ] {
            let message = load(text).unwrap_err();
            assert!(message.contains(advice), "{message}");
        }
    }
}
