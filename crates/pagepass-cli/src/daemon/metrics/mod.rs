//! Counters that cost a worker one plain add, and a thread that shows them to Prometheus.

mod endpoint;
mod histogram;
mod page;

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use endpoint::serve;
pub use histogram::Histogram;
pub use page::Page;

/// A count or a level that **one thread** changes and any thread reads. With one writer, a load
/// and a store do the work of a locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    /// For a level. It wraps, so a sum is right even if one worker adds and another subtracts.
    pub fn sub(&self, amount: u64) {
        self.add(amount.wrapping_neg());
    }

    /// For a level.
    pub fn set(&self, level: u64) {
        self.0.store(level, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Keeps two workers' counters off one cache line, and off the pair that x86 fetches together.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// A set of counters `T` for each worker. Clones share them.
#[derive(Debug)]
pub struct PerWorker<T>(Arc<[Padded<T>]>);

impl<T: Default> PerWorker<T> {
    pub fn new(workers: usize) -> Self {
        Self((0..workers).map(|_| Padded::default()).collect())
    }
}

impl<T> PerWorker<T> {
    /// The counters of worker number `worker`.
    pub fn of(&self, worker: usize) -> &T {
        &self.0[worker].0
    }

    /// An owned handle to the counters of worker number `worker`.
    pub fn handle(&self, worker: usize) -> Handle<T> {
        Handle { all: self.clone(), worker }
    }

    /// One counter, over all workers.
    pub fn sum(&self, counter: impl Fn(&T) -> &Counter) -> u64 {
        self.0.iter().fold(0, |sum, set| sum.wrapping_add(counter(&set.0).get()))
    }
}

impl<T> Clone for PerWorker<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

/// One worker's counters.
#[derive(Debug)]
pub struct Handle<T> {
    all: PerWorker<T>,
    worker: usize,
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        self.all.handle(self.worker)
    }
}

impl<T> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.all.of(self.worker)
    }
}
