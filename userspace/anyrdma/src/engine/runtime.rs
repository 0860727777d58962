//! An engine with its lock and its thread: what every handle of the API holds on to.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyrdma_protocol::roce::{Completion, CqId, Device, RouteId};
use anyrdma_protocol::wire::ip::Envelope;
use anyrdma_protocol::wire::roce::Mtu;
use mio::{Poll, Waker};
use parking_lot::{Mutex, MutexGuard};

use super::slot::Slot;
use super::watch::{ANY, Watch};
use super::{Engine, background, exit};
use crate::capture::Capture;
use crate::host::{self, Interface, Netlink};
use crate::link::{Link, Links, XdpLink};
use crate::{Config, Error, Result};

/// After this long without traffic, each empty poll offers its CPU to other threads.
const YIELD_AFTER: Duration = Duration::from_micros(50);
/// After this long without a completion, a wait goes to sleep.
const SLEEP_AFTER: Duration = Duration::from_micros(500);

pub(crate) struct Runtime {
    pub(crate) config: Config,
    pub(crate) interface: Interface,
    pub(crate) mtu: Mtu,
    engine: Arc<Mutex<Engine>>,
    /// Apart from the engine, so that waiting for ARP holds up no traffic.
    netlink: Mutex<Netlink>,
    waker: Waker,
    thread: Option<JoinHandle<()>>,
    _slot: Slot,
}

impl Runtime {
    pub(crate) fn open(config: &Config, peer: Option<IpAddr>) -> Result<Self> {
        config.check()?;
        let mut netlink = Netlink::open().map_err(Error::system("open a netlink socket"))?;
        let interface = Interface::select(&mut netlink, config.iface.as_deref(), peer)?;
        let mtu = interface.path_mtu(config.mtu)?;
        let slot = Slot::claim()?;
        let link = XdpLink::open(&interface, config, mtu, slot.number)?;
        // Last, so that an endpoint that fails to open leaves an earlier capture alone.
        let capture = config.capture.as_deref().map(Capture::create).transpose()?;
        tracing::info!(
            "{}: {}, {} receive queue(s), path MTU {mtu}",
            interface.name,
            link.kind(),
            interface.receive_queues
        );
        let links = Links::new(vec![Box::new(link)], capture.unwrap_or_default());
        let device = Device::new(slot.number, links.max_window());

        let start = || {
            let poll = Poll::new()?;
            let waker = Waker::new(poll.registry(), ANY)?;
            let watch = Watch::new(poll.registry().try_clone()?, links.descriptors())?;
            let engine = Arc::new(Mutex::new(Engine::new(device, links, watch)));
            let (shared, spin) = (Arc::clone(&engine), config.spin);
            let thread = thread::Builder::new().name("anyrdma".to_owned());
            Ok::<_, io::Error>((
                engine,
                waker,
                thread.spawn(move || background::run(&shared, poll, spin))?,
            ))
        };
        let (engine, waker, thread) =
            start().map_err(Error::system("start the background thread"))?;
        exit::settle_at_exit(&engine);
        Ok(Self {
            config: config.clone(),
            interface,
            mtu,
            engine,
            netlink: Mutex::new(netlink),
            waker,
            thread: Some(thread),
            _slot: slot,
        })
    }

    /// Runs `action` under the engine's lock.
    #[inline]
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.engine.lock();
        let outcome = action(&mut engine);
        let _unmapped_after_unlocking = engine.tidy();
        // A thread that polls in a loop would otherwise win the lock back every time.
        MutexGuard::unlock_fair(engine);
        outcome
    }

    /// Asks the kernel for the way from `source` to `peer`, and records it.
    pub(crate) fn route(&self, source: IpAddr, peer: IpAddr, mtu: Mtu) -> Result<RouteId> {
        let mismatch = || {
            Error::unreachable(
                peer,
                format!("this end uses {source}; give both ends addresses of one IP version"),
            )
        };
        if source.is_ipv4() != peer.is_ipv4() {
            return Err(mismatch());
        }
        let mac = host::next_hop(&self.netlink, &self.interface, source, peer, mtu)?;
        let envelope =
            Envelope::new((self.interface.mac, source), (mac, peer)).ok_or_else(mismatch)?;
        self.with(|engine| engine.links.set_route(source, peer, envelope))
    }

    #[inline]
    pub(crate) fn poll(&self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        let (count, idle_time) = self.with(|engine| (engine.poll(cq, out), engine.idle_time()));
        if count == Ok(0) && idle_time > YIELD_AFTER {
            thread::yield_now();
        }
        Ok(count?)
    }

    /// Polls for a moment, and then sleeps while the background thread drives.
    pub(crate) fn wait(&self, cq: CqId, timeout: Duration) -> Result<Completion> {
        let (start, mut out) = (Instant::now(), [Completion::default()]);
        while self.poll(cq, &mut out)? == 0 {
            let waited = start.elapsed();
            if waited >= timeout {
                return Err(Error::Timeout(timeout));
            }
            if waited > SLEEP_AFTER {
                self.sleep(cq, timeout - waited);
            }
        }
        Ok(out[0])
    }

    fn sleep(&self, cq: CqId, timeout: Duration) {
        let me = thread::current();
        // If a completion has just come, leaving the lock unparks us, and parking returns at once.
        self.with(|engine| {
            engine.sleepers.push((cq, me.clone()));
            engine.watch.listen();
            engine.hand_over_leftovers();
        });
        thread::park_timeout(timeout);
        self.with(|engine| engine.sleepers.retain(|(_, sleeper)| sleeper.id() != me.id()));
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.with(|engine| {
            engine.settle_debts();
            engine.is_closing = true;
        });
        if let (Ok(()), Some(thread)) = (self.waker.wake(), self.thread.take()) {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}
