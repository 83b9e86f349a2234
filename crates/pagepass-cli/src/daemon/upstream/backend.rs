//! What all workers know about one backend. It outlives reloads.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use rustix::net::SocketAddrAny;

use crate::base::failure::{Failure, say};
use crate::net::Endpoint;

/// Instants are kept as milliseconds since this one, so that they fit in an atomic.
static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

pub struct Backend {
    pub endpoint: Endpoint,
    /// The endpoint as text.
    pub label: String,
    /// The verdict of the health checks.
    pub healthy: AtomicBool,
    /// There has been one.
    pub is_judged: AtomicBool,
    pub open: AtomicUsize,
    pub connections: AtomicU64,
    pub failures: AtomicU64,
    /// Of HTTP.
    pub requests: AtomicU64,
    /// The one that last accepted comes first.
    addresses: RwLock<Arc<[SocketAddrAny]>>,
    avoided_until: AtomicU64,
}

impl Backend {
    pub fn new(endpoint: Endpoint) -> Arc<Self> {
        LazyLock::force(&EPOCH);
        Arc::new(Self {
            label: endpoint.to_string(),
            endpoint,
            healthy: true.into(),
            is_judged: false.into(),
            open: 0.into(),
            connections: 0.into(),
            failures: 0.into(),
            requests: 0.into(),
            addresses: RwLock::default(),
            avoided_until: 0.into(),
        })
    }

    /// Empty until the name has resolved.
    pub fn addresses(&self) -> Arc<[SocketAddrAny]> {
        Arc::clone(&self.addresses.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Looks the name up, which blocks. After a failure the old addresses stay.
    pub fn resolve(&self) -> std::io::Result<()> {
        let mut found = self.endpoint.resolve()?;
        let mut addresses = self.addresses.write().unwrap_or_else(PoisonError::into_inner);
        found.sort_by_key(|address| Some(address) != addresses.first());
        *addresses = found.into();
        Ok(())
    }

    /// Looks the name up if it has no address yet. Failure is only a warning: its host may come up
    /// later.
    pub fn resolve_if_new(&self) {
        if let Some(Err(error)) = self.addresses().is_empty().then(|| self.resolve()) {
            say(Failure::cannot(format_args!("resolve {}", self.label), error)
                .remedy("check the name; it is looked up again while pagepass runs"));
        }
    }

    /// Has later connections try `address` first.
    pub fn prefer(&self, address: &SocketAddrAny) {
        let mut addresses = self.addresses.write().unwrap_or_else(PoisonError::into_inner);
        Arc::make_mut(&mut addresses).sort_by_key(|other| other != address);
    }

    /// After a failure: for `pause`, use something else if there is anything.
    pub fn avoid(&self, now: Instant, pause: Duration) {
        self.avoided_until.store(millis(now + pause), Relaxed);
    }

    pub fn is_avoided(&self, now: Instant) -> bool {
        millis(now) < self.avoided_until.load(Relaxed)
    }
}

fn millis(instant: Instant) -> u64 {
    instant.saturating_duration_since(*EPOCH).as_millis() as u64
}

/// One of a backend's connection slots, given back on drop.
pub struct Lease(Arc<Backend>);

impl Lease {
    /// `None` if `max` are taken.
    pub fn take(backend: &Arc<Backend>, max: usize) -> Option<Self> {
        let taken =
            backend.open.fetch_update(SeqCst, SeqCst, |open| (open < max).then(|| open + 1));
        taken.ok().map(|_| Self(Arc::clone(backend)))
    }

    pub fn backend(&self) -> &Arc<Backend> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, SeqCst);
    }
}
