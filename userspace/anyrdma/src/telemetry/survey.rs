//! Finds endpoints by their status sockets, and asks each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::geteuid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::Status;
use super::reporter::PREFIX;
use super::stream::Stream;
use crate::helper::Flag;
use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(2);
/// Several times the longest that an endpoint writes.
const MAX_BYTES: u64 = 16 << 20;
/// Several times what a namespace's slots and a few named memories allow.
const MAX_ENDPOINTS: usize = 512;
const OURS: &str = "/proc/thread-self";

/// The endpoints that were found.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Survey {
    /// Those that answered.
    pub endpoints: Vec<Status>,
    /// How many did not: stopped ones, and unless we are root, other users' and other namespaces'.
    pub silent: usize,
}

/// Asks every endpoint that `/proc` shows, in all network namespaces.
pub fn survey_host() -> Result<Survey> {
    let stop = Flag::new().map_err(Error::system("open an eventfd"))?;
    let ours = namespace_of(Path::new(OURS)).map_err(Error::system("read /proc"))?;
    let mut survey = Survey::default();
    for (namespace, task) in namespaces() {
        let names = sockets_of(&task);
        let ask = || {
            if namespace != ours {
                let file = File::open(task.join("ns/net")).ok()?;
                move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
            }
            Some(ask_all(&names, &stop, |_| true))
        };
        if !names.is_empty() {
            let found = std::thread::scope(|scope| scope.spawn(ask).join())
                .ok()
                .flatten()
                .unwrap_or_default();
            survey.silent += names.len() - found.len();
            survey.endpoints.extend(found);
        }
    }
    survey.endpoints.sort_by(|one, other| (one.pid, &one.id).cmp(&(other.pid, &other.id)));
    Ok(survey)
}

/// Those of this user in the calling thread's network namespace.
pub(super) fn neighbours(stop: &Flag) -> Vec<Status> {
    ask_all(&sockets_of(Path::new(OURS)), stop, |user| user == geteuid().as_raw())
}

fn namespace_of(task: &Path) -> io::Result<u64> {
    Ok(fs::metadata(task.join("ns/net"))?.ino())
}

/// A thread of each. One process may be in several.
fn namespaces() -> BTreeMap<u64, PathBuf> {
    let list = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let tasks = list("/proc".into()).flat_map(|process| list(process.path().join("task")));
    // A thread of an endpoint's own is the least likely to leave before it has been asked.
    let is_endpoint =
        |task: &PathBuf| fs::read(task.join("comm")).is_ok_and(|name| name == b"anyrdma-status\n");
    // Ours in any case, since that of a process with file capabilities cannot be read.
    let tasks = tasks.map(|task| task.path()).filter(is_endpoint).chain([OURS.into()]);
    tasks.filter_map(|task| Some((namespace_of(&task).ok()?, task))).collect()
}

fn sockets_of(task: &Path) -> BTreeSet<String> {
    let table = fs::read(task.join("net/unix")).unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| line.rsplit(' ').next()?.strip_prefix('@'));
    names.filter(|name| name.starts_with(PREFIX)).take(MAX_ENDPOINTS).map(str::to_owned).collect()
}

fn ask_all(names: &BTreeSet<String>, stop: &Flag, trusts: impl Fn(u32) -> bool) -> Vec<Status> {
    let read = |mut stream: Stream<'_>| {
        let (_, pid) = stream.peer().filter(|&(user, _)| trusts(user))?;
        // Waiting for a stopped one may have used up the time in which this one would send the rest.
        stream.deadline = stream.deadline.max(Instant::now() + PATIENCE / 10);
        let mut bytes = Vec::new();
        stream.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
        let status: Status = serde_json::from_slice(&bytes).ok()?;
        // The kernel gives its number as our PID namespace has it.
        Some(Status { pid: pid.unwrap_or(status.pid), ..status })
    };
    // All are asked before any is waited for.
    let streams =
        Vec::from_iter(names.iter().filter_map(|name| Stream::connect(name, stop, PATIENCE).ok()));
    streams.into_iter().filter_map(read).collect()
}
