//! Name look-ups and health checks. Both block, so each backend that needs them has a thread, and
//! one that hangs delays nothing else.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::{Backend, Probe, Role, Upstream, period};
use crate::base::failure::{Failure, reason, say};
use crate::base::units::Time;
use crate::daemon::socket;
use crate::net::Endpoint;

/// A name that has never resolved is tried at least this often.
const UNRESOLVED_INTERVAL: Duration = Duration::from_secs(1);

/// Keeps a thread going until it is dropped.
pub struct Watch {
    _stop: Sender<()>,
    /// For a check of roles: its sender goes with the first verdict.
    first: Option<Receiver<()>>,
}

/// What a [`Watch`] does, and how often.
#[derive(Clone)]
pub struct Checks {
    pub resolve_interval: Duration,
    pub probe: Option<Probe>,
    pub health_interval: Duration,
    /// The checks in a row that take a backend down or bring it back.
    pub threshold: u32,
}

impl Checks {
    pub fn new(probe: Option<Probe>, interval: Option<Time>) -> Self {
        let resolve_interval = Duration::from_secs(10);
        Self { resolve_interval, probe, health_interval: period(interval, 2), threshold: 2 }
    }

    fn role(&self) -> Option<Role> {
        self.probe.as_ref()?.health.role()
    }
}

impl Watch {
    /// `None` if `backend` has neither a name nor a health check.
    pub fn start(
        upstream: &Arc<Upstream>,
        backend: &Arc<Backend>,
        checks: Checks,
    ) -> Result<Option<Self>, Failure> {
        let is_name = matches!(&backend.endpoint, Endpoint::Tcp { host, .. } if host.parse::<IpAddr>().is_err());
        if !is_name && checks.probe.is_none() {
            return Ok(None);
        }
        let (upstream, backend) = (Arc::clone(upstream), Arc::clone(backend));
        let (unjudged, first) = checks.role().map(|_| mpsc::channel()).unzip();
        let watcher = Watcher { upstream, backend, checks, is_name, dissent: 0, unjudged };
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("watch".into());
        let started = thread.spawn(move || watcher.run(&stopped));
        started.map_err(|error| Failure::cannot("start a thread", error))?;
        Ok(Some(Self { _stop: stop, first }))
    }

    /// Waits until a database's role is known, so that no write goes to a replica before that.
    pub fn settle(&self) {
        self.first.iter().for_each(|first| _ = first.recv());
    }
}

struct Watcher {
    upstream: Arc<Upstream>,
    backend: Arc<Backend>,
    checks: Checks,
    is_name: bool,
    /// Checks in a row that contradict the backend's state.
    dissent: u32,
    unjudged: Option<Sender<()>>,
}

impl Watcher {
    fn run(mut self, stopped: &Receiver<()>) {
        let mut next_check = self.checks.probe.as_ref().map(|_| Instant::now());
        let mut next_lookup = self.next_lookup();
        while let Some(next) = next_check.into_iter().chain(next_lookup).min() {
            let pause = next.saturating_duration_since(Instant::now());
            if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            if next_lookup == Some(next) {
                // A resolver that is down does not take the backend with it.
                let _ = self.backend.resolve();
                next_lookup = self.next_lookup();
            } else {
                self.judge(self.check());
                self.unjudged = None;
                next_check = Some(Instant::now() + self.checks.health_interval);
            }
        }
    }

    fn next_lookup(&self) -> Option<Instant> {
        let longest =
            if self.backend.addresses().is_empty() { UNRESOLVED_INTERVAL } else { Duration::MAX };
        self.is_name.then(|| Instant::now() + self.checks.resolve_interval.min(longest))
    }

    fn judge(&mut self, result: io::Result<Option<Role>>) {
        // Our own lack of descriptors says nothing about the backend.
        if result
            .as_ref()
            .is_err_and(|error| Errno::from_io_error(error).is_some_and(socket::is_shortage))
        {
            return;
        }
        // A wrong role is no passing fault, and a database must earn its first client.
        let wanted = self.checks.role();
        let is_first = !self.backend.is_judged.swap(true, Relaxed) && wanted.is_some();
        let is_decisive = is_first || result.as_ref().is_ok_and(|role| *role != wanted);
        let result = result.and_then(|role| match role {
            _ if role == wanted => Ok(()),
            Some(Role::Primary) => Err(io::Error::other("it is a primary")),
            _ => Err(io::Error::other("it is a replica")),
        });
        let agrees = result.is_ok() == self.backend.healthy.load(Relaxed);
        self.dissent = if agrees { 0 } else { self.dissent + 1 };
        if agrees || (self.dissent < self.checks.threshold && !is_decisive) {
            return;
        }
        self.dissent = 0;
        self.backend.healthy.store(result.is_ok(), Relaxed);
        self.upstream.balancer.reconsider();
        self.upstream.queue.wake_first();
        let state =
            result.map_or_else(|error| format!("down: {}", reason(&error)), |()| "up".into());
        say(format_args!("{}: backend {} is {state}", self.upstream.name, self.backend.label));
    }

    fn check(&self) -> io::Result<Option<Role>> {
        let Some(probe) = &self.checks.probe else { return Ok(None) };
        let mut result = Err(io::Error::other("its name does not resolve"));
        for address in self.backend.addresses().iter() {
            result = probe.run(&self.upstream, &self.backend, address);
            if result.is_ok() {
                self.backend.prefer(address);
                break;
            }
        }
        result
    }
}
