//! An engine with its lock and its thread: what every handle of the API holds on to.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyrdma_protocol::congestion::Algorithm;
use anyrdma_protocol::memory::Regions;
use anyrdma_protocol::multipath::Policy;
use anyrdma_protocol::roce::{Completion, CqId};
use anyrdma_protocol::ub::{self, Eid};
use anyrdma_protocol::wire;
use anyrdma_protocol::wire::roce::Mtu;

use super::follower::Follower;
use super::{Awaited, Engine, Shared, background, exit};
use crate::fork::Origin;
use crate::helper::Helper;
use crate::host::{Changes, Interface, Netlink};
use crate::lock::FairLock;
use crate::telemetry::Reporter;
use crate::{Config, Error, LinkKind, Result};

/// After this long without traffic, each empty poll offers its CPU to other threads.
const YIELD_AFTER: Duration = Duration::from_micros(50);
/// After this long without a completion, a wait goes to sleep.
const SLEEP_AFTER: Duration = Duration::from_micros(500);

pub(crate) struct Runtime {
    pub(crate) config: Config,
    /// Those that it names, which connections share.
    pub(crate) algorithm: Arc<dyn Algorithm>,
    pub(crate) policy: Arc<dyn Policy>,
    /// As it was at the opening, and as it is.
    pub(crate) interface: Interface,
    present: Arc<Mutex<Interface>>,
    /// The path MTU at the opening.
    mtu: Mtu,
    /// That of all rails together, in bits per second.
    speed: Option<u64>,
    pub(crate) reporter: Reporter,
    pub(crate) origin: Origin,
    /// The link to other hosts.
    pub(super) link: LinkKind,
    engine: Shared,
    /// Apart from the engine, so that waiting for ARP holds up no traffic.
    pub(super) netlink: Mutex<Netlink>,
    thread: Option<JoinHandle<()>>,
    helpers: Vec<Helper>,
}

impl Runtime {
    pub(crate) fn open(config: &Config, peer: Option<IpAddr>) -> Result<Self> {
        config.check()?;
        let algorithm = config.algorithms.build(&config.cc)?;
        let policy = config.path_policies.build(&config.paths)?;
        let mut netlink = Netlink::open()?;
        let changes = config.named_memory().is_none().then(Changes::subscribe).transpose();
        let changes = changes.map_err(Error::system("open a netlink socket"))?;
        let (rails, mtu) = Interface::rails(&mut netlink, config, peer)?;
        let (engine, poll) = Engine::open(&rails, config, mtu)?;
        let (link, engine) = (engine.links.kinds()[0], Shared(Arc::new(FairLock::new(engine))));
        let thread = background::spawn(&engine.0, poll, config);
        let thread = thread.map_err(Error::system("start the background thread"))?;
        exit::settle_at_exit(&engine.0);
        let mut runtime = Self {
            config: config.clone(),
            algorithm,
            policy,
            interface: rails[0].clone(),
            present: Arc::new(Mutex::new(rails[0].clone())),
            mtu,
            speed: rails.iter().map(|rail| rail.speed).sum(),
            reporter: Reporter::new(&engine, &rails[0], config),
            origin: Origin::here(),
            link,
            engine,
            netlink: Mutex::new(netlink),
            thread: Some(thread),
            helpers: Vec::new(),
        };
        runtime.helpers = runtime.reporter.publish(config.metrics)?;
        if let Some(changes) = changes {
            let follower =
                Follower::spawn(&runtime.engine, (changes, rails), &runtime.present, (link, mtu));
            runtime.helpers.push(follower?);
        }
        Ok(runtime)
    }

    /// The interface as it is now. Let go of it before anything that waits.
    pub(crate) fn present(&self) -> MutexGuard<'_, Interface> {
        self.assert_ours();
        self.present.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The largest path MTU for a new connection.
    pub(crate) fn mtu(&self) -> Mtu {
        super::present_mtu(&self.present(), self.mtu)
    }

    /// Runs `action` under the engine's lock.
    #[inline]
    pub(crate) fn with<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        self.assert_ours();
        self.engine.with(action)
    }

    /// The same for an action that may fail. An error is large, so even moving its empty place out
    /// of the lock would stall.
    #[inline(always)]
    pub(crate) fn try_with<T, E>(
        &self,
        action: impl FnOnce(&mut Engine) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut failure = None;
        let outcome = self.with(|engine| action(engine).map_err(|error| failure = Some(error)));
        outcome.map_err(|()| failure.expect("it has just been set"))
    }

    /// Like `with`, for destructors. In a forked child they have nothing to do.
    pub(crate) fn release(&self, action: impl FnOnce(&mut Engine)) {
        if !self.origin.is_ancestor() {
            self.with(action);
        }
    }

    #[inline]
    pub(crate) fn assert_ours(&self) {
        assert!(!self.origin.is_ancestor(), "a forked child must open an endpoint of its own");
    }

    /// Runs `errand` in the endpoint's network namespace, which need not be the caller's.
    pub(crate) fn at_home<T: Send + 'static>(
        &self,
        errand: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, outcome) = mpsc::channel();
        self.with(|engine| {
            engine.errands.push(Box::new(move || drop(sender.send(errand()))));
            engine.watch.summon();
        });
        outcome.recv().ok()
    }

    /// Starts Unified Bus unless it runs, and returns its EID and its MTU.
    pub(crate) fn start_ub(&self) -> Result<(Eid, Mtu)> {
        let (Interface { name, mtu, .. }, config) = (self.present().clone(), &self.config);
        // Offsets count KiB, so a packet must be able to carry one.
        let fitting = Mtu::fitting(mtu.saturating_sub(wire::ub::OVERHEAD - Mtu::OVERHEAD));
        let Some(mtu) = fitting.min(Some(self.mtu)).filter(|mtu| mtu.bytes() >= 1024) else {
            let needed = 1024 + wire::ub::OVERHEAD;
            return Err(Error::Config(format!(
                "Unified Bus needs a path MTU from 1024; leave the mtu setting at that or more, and give {name} an MTU from {needed}"
            )));
        };
        self.check_tags(self.link)?;
        // Otherwise the specification leaves every loss of a sprayed packet to the timer.
        let may_spray = config.extension && config.ub_retransmit == ub::Retransmission::Selective;
        let paths = match may_spray || !self.policy.reorders() {
            true => self.policy.clone(),
            false => config.path_policies.build("single")?,
        };
        let mut settings = ub::Settings::new(mtu, self.algorithm.clone(), paths);
        settings.tuning = config.tuning(self.speed);
        settings.timeout = config.ub_timeout;
        (settings.channels, settings.retransmission) = (config.ub_channels, config.ub_retransmit);
        let secret = crate::raw::random::<16>()?.map(|word| word as u8);
        self.with(|engine| {
            if !engine.links.carries_ub(self.link) {
                return Err(Error::UbPort);
            }
            if engine.ub.is_none() {
                engine.ub = Some(ub::Device::new(engine.links.intake.slot, secret, settings)?);
                engine
                    .ub
                    .iter_mut()
                    .filter(|_| engine.is_metered)
                    .for_each(ub::Device::start_metering);
                // Its socket may have filled up unread, and would then never signal again.
                engine.watch.summon();
            }
            Ok((engine.ub_parts().0.eid(), mtu))
        })
    }

    #[inline]
    pub(crate) fn with_ub<T>(&self, action: impl FnOnce(&mut ub::Device, &mut Regions) -> T) -> T {
        self.with(|engine| {
            let (ub, regions) = engine.ub_parts();
            action(ub, regions)
        })
    }

    /// Drives the engine unless `take` finds something at once. Returns how much it has found.
    #[inline]
    pub(crate) fn poll_for<E>(
        &self,
        awaited: Awaited,
        take: impl FnMut(&mut Engine) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let (count, is_idle) = self.try_with(|engine| {
            engine.poll(awaited, take).map(|count| (count, engine.has_idled(YIELD_AFTER)))
        })?;
        if count == 0 && is_idle {
            thread::yield_now();
        }
        Ok(count)
    }

    #[inline]
    pub(crate) fn poll(&self, cq: CqId, out: &mut [Completion]) -> Result<usize> {
        Ok(self.poll_for(Awaited::Cq(cq), |engine| engine.device.poll_cq(cq, out))?)
    }

    /// Polls for a moment, and then sleeps while the background thread drives.
    #[inline]
    pub(crate) fn wait_for(
        &self,
        awaited: Awaited,
        timeout: Duration,
        mut poll: impl FnMut() -> Result<usize>,
    ) -> Result<()> {
        let (start, mut polls) = (Instant::now(), 0_u32);
        while poll()? == 0 {
            // The clock costs a good part of a poll.
            polls = polls.wrapping_add(1);
            if polls % 8 != 1 {
                continue;
            }
            let waited = start.elapsed();
            if waited >= timeout {
                return Err(Error::Timeout(timeout));
            }
            if waited > SLEEP_AFTER {
                self.sleep(awaited, timeout - waited);
            }
        }
        Ok(())
    }

    pub(crate) fn wait(&self, cq: CqId, timeout: Duration) -> Result<Completion> {
        let mut out = [Completion::default()];
        self.wait_for(Awaited::Cq(cq), timeout, || self.poll(cq, &mut out)).map(|()| out[0])
    }

    pub(crate) fn sleep(&self, awaited: Awaited, timeout: Duration) {
        let me = thread::current();
        // If a completion has just come, leaving the lock unparks us, and parking returns at once.
        self.with(|engine| {
            engine.sleepers.push((awaited, me.clone()));
            engine.hand_over();
        });
        thread::park_timeout(timeout);
        self.with(|engine| engine.sleepers.retain(|(_, sleeper)| sleeper.id() != me.id()));
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if self.origin.is_ancestor() {
            // The thread is not here, and the engine's descriptors have been closed.
            return std::mem::forget((self.engine.clone(), self.thread.take()));
        }
        self.helpers.clear();
        self.with(|engine| {
            engine.say_goodbye();
            engine.watch.summon();
        });
        if let Some(thread) = self.thread.take() {
            // A panic there has been reported already.
            let _ = thread.join();
        }
    }
}
