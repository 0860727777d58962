//! The one endpoint that all of a process's contexts share.

use std::net::IpAddr;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex, Weak};

use anyrdma::raw::{Origin, Raw, Survey, without_forks};
use anyrdma::{Config, GidLayout};

use crate::async_events::Targets;
use crate::call::{Failure, Result, lock};
use crate::{cm, log};

/// The device as the settings and the host describe it, which needs no endpoint.
#[derive(Clone)]
pub(crate) struct Description {
    pub(crate) config: Config,
    pub(crate) interface: Survey,
    pub(crate) gids: [Option<IpAddr>; GidLayout::TABLE_LEN],
}

pub(crate) struct Nic {
    pub(crate) description: Description,
    pub(crate) targets: Arc<Mutex<Targets>>,
    raw: Raw,
}

/// What there is one of in a process. A forked child starts afresh.
pub(crate) struct Process {
    origin: Origin,
    nic: Mutex<Weak<Nic>>,
    pub(crate) cm: Mutex<cm::Shared>,
}

impl Description {
    pub(crate) fn load() -> anyrdma::Result<Self> {
        let config = Config::load(None)?;
        let interface = Survey::of(&config)?;
        Ok(Self { gids: config.gids.table(&interface.addresses), config, interface })
    }

    /// The MAC address as an EUI-64.
    pub(crate) fn guid(&self) -> u64 {
        let [a, b, c, d, e, f] = self.interface.mac;
        u64::from_be_bytes([a ^ 2, b, c, 0xFF, 0xFE, d, e, f])
    }

    pub(crate) fn gid_index(&self, ip: IpAddr) -> Option<u8> {
        self.gids.iter().position(|&gid| gid == Some(ip)).map(|index| index as u8)
    }
}

impl Process {
    pub(crate) fn get() -> &'static Self {
        static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
        // This also lets only one thread in. A parent's is leaked, as its locks may be taken.
        // SAFETY: it is null, or a box that was leaked below.
        without_forks(|| match unsafe { CURRENT.load(Ordering::Relaxed).as_ref() } {
            Some(process) if !process.origin.is_ancestor() => process,
            _ => {
                log::start();
                let process =
                    Self { origin: Origin::here(), nic: Mutex::default(), cm: Mutex::default() };
                let process = Box::leak(Box::new(process));
                CURRENT.store(process, Ordering::Relaxed);
                process
            }
        })
    }

    /// That of the open endpoint, if there is one.
    pub(crate) fn description(&self) -> anyrdma::Result<Description> {
        // A thread that opens the endpoint may come here through a path that we answer.
        let open = self.nic.try_lock().ok().and_then(|nic| nic.upgrade());
        open.map_or_else(Description::load, |nic| Ok(nic.description.clone()))
    }

    pub(crate) fn nic(&self) -> Result<Arc<Nic>> {
        let mut current = lock(&self.nic);
        if let Some(nic) = current.upgrade() {
            return Ok(nic);
        }
        let (description, targets) =
            (Description::load()?, Arc::new(Mutex::new(Targets::default())));
        let (mut config, observed) = (description.config.clone(), Arc::clone(&targets));
        config.iface = Some(description.interface.name.clone());
        // SAFETY: the program registers only its own memory, and every range is checked first.
        let raw = unsafe { Raw::open(&config, move |event| lock(&observed).notify(event)) }?;
        let nic = Arc::new(Nic { description, targets, raw });
        *current = Arc::downgrade(&nic);
        Ok(nic)
    }
}

impl Nic {
    #[inline]
    pub(crate) fn raw(&self) -> Result<&Raw> {
        if self.is_inherited() {
            return Err(Failure::new(
                libc::EIO,
                "the object is the parent process's; after a fork, open the device again",
            ));
        }
        Ok(&self.raw)
    }

    /// If so, destroying an object succeeds and does nothing.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.raw.is_inherited()
    }
}
