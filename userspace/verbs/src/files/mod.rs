//! The entries of `/sys` and `/dev` that programs read behind libibverbs' back.
//!
//! A default container may neither mount nor unshare. So no file exists: `interpose` stands in for
//! the C library's functions, and answers for these paths.

mod interpose;

use std::ffi::CString;
use std::io;
use std::net::Ipv6Addr;
use std::path::{Component, Path, PathBuf};

use anyrdma_protocol::wire::cm::gid;

use crate::nic::{Description, Process};

pub(crate) const CLASS: &str = "/sys/class/infiniband";
pub(crate) const VERBS_CLASS: &str = "/sys/class/infiniband_verbs";
const DEVICES: &str = "/dev/infiniband";
/// The device's name in the last two.
pub(crate) const NODE: &str = "uverbs0";

#[derive(Clone)]
enum Entry {
    File(String),
    /// A character device.
    Node,
    /// With the name and the `d_type` of each entry.
    Directory(Vec<(CString, u8)>),
    Missing,
}

/// Every entry that has none below it.
fn leaves(description: &Description) -> Vec<(String, Entry)> {
    let Description { config, interface, gids } = description;
    let (device, port) =
        (format!("{CLASS}/{}", config.device), format!("{CLASS}/{}/ports/1", config.device));
    let groups = |words: &[u16]| {
        words.iter().map(|word| format!("{word:04x}")).collect::<Vec<_>>().join(":")
    };
    let guid = groups(&Ipv6Addr::from_bits(description.guid().into()).segments()[4..]);
    let mut files: Vec<_> = [
        (&*device, "node_type", "1: CA"),
        (&device, "node_guid", &guid),
        (&device, "sys_image_guid", &guid),
        (&device, "node_desc", "anyrdma"),
        (&device, "board_id", "anyrdma"),
        (&device, "fw_ver", env!("CARGO_PKG_VERSION")),
        (&device, "device/numa_node", "-1"),
        (&device, &format!("device/net/{}/ifindex", interface.name), &interface.index.to_string()),
        (&port, "state", "4: ACTIVE"),
        (&port, "phys_state", "5: LinkUp"),
        (&port, "link_layer", "Ethernet"),
        (&port, "rate", "25 Gb/sec (1X EDR)"),
        (&port, "lid", "0x0"),
        (&port, "pkeys/0", "0xffff"),
        (VERBS_CLASS, "abi_version", "6"),
        (VERBS_CLASS, &format!("{NODE}/ibdev"), &config.device),
    ]
    .map(|(directory, name, text)| (format!("{directory}/{name}"), text.to_owned()))
    .into();
    for (index, ip) in gids.iter().enumerate() {
        files.push((
            format!("{port}/gids/{index}"),
            groups(&ip.map_or(Ipv6Addr::UNSPECIFIED, gid).segments()),
        ));
        if ip.is_some() {
            files.push((format!("{port}/gid_attrs/types/{index}"), "RoCE v2".to_owned()));
            files.push((format!("{port}/gid_attrs/ndevs/{index}"), interface.name.clone()));
        }
    }
    let nodes = [NODE, "rdma_cm"].map(|name| (format!("{DEVICES}/{name}"), Entry::Node));
    files.into_iter().map(|(path, text)| (path, Entry::File(text + "\n"))).chain(nodes).collect()
}

/// The path without `.` and `..`, if it is ours to answer for. No link here leads anywhere else.
fn ours(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            part => plain.push(part),
        }
    }
    [CLASS, VERBS_CLASS, DEVICES].iter().any(|root| plain.starts_with(root)).then_some(plain)
}

fn look_up(path: &Path) -> Entry {
    let Ok(description) = Process::get().description() else { return Entry::Missing };
    let mut children = Vec::new();
    for (leaf, entry) in leaves(&description) {
        let Ok(below) = Path::new(&leaf).strip_prefix(path) else { continue };
        let mut names = below.iter();
        let Some(name) = names.next() else { return entry };
        let kind = match (names.next(), entry) {
            (Some(_), _) => libc::DT_DIR,
            (None, Entry::Node) => libc::DT_CHR,
            (None, _) => libc::DT_REG,
        };
        children.extend(CString::new(name.as_encoded_bytes()).ok().map(|name| (name, kind)));
    }
    children.sort();
    children.dedup();
    if children.is_empty() { Entry::Missing } else { Entry::Directory(children) }
}

/// Reads one of our files, or a real one. This works even where the library is not preloaded.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    match ours(path).map(|path| look_up(&path)) {
        Some(Entry::File(text)) => Ok(text.into()),
        Some(_) => Err(io::Error::from_raw_os_error(libc::ENOENT)),
        None => std::fs::read(path),
    }
}
