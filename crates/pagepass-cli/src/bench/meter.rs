//! What one thread spends on moving bytes.

use std::io;
use std::time::{Duration, Instant};

use perf_event::events::Hardware;

use crate::sys::{syscalls, usage};

/// Counting system calls slows them down, so it gets a turn of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Meter {
    Time,
    Syscalls,
}

/// Of one turn, or of several added up.
#[derive(Default)]
pub struct Sample {
    pub bytes: u64,
    pub elapsed: Duration,
    pub user: Duration,
    pub system: Duration,
    pub context_switches: u64,
    pub cache_misses: Option<u64>,
    pub syscalls: Option<u64>,
    /// Of each message there and back, where there are messages.
    pub round_trips: Vec<Duration>,
}

impl Meter {
    /// Runs `work`, which returns the bytes that it moved, on a thread that does nothing else.
    pub fn measure(self, work: impl FnOnce() -> io::Result<u64> + Send) -> io::Result<Sample> {
        if self == Self::Syscalls {
            let (bytes, syscalls) = syscalls::count(work);
            return Ok(Sample { bytes: bytes?, syscalls, ..Sample::default() });
        }
        std::thread::scope(|scope| scope.spawn(|| time(work)).join().expect("it does not panic"))
    }
}

fn time(work: impl FnOnce() -> io::Result<u64>) -> io::Result<Sample> {
    // The copies in question are made by the kernel, so a count without it would mislead.
    let mut counter = perf_event::Builder::new(Hardware::CACHE_MISSES);
    let counter = counter.exclude_kernel(false).enabled(true).build();
    let (before, start) = (usage::of_thread(), Instant::now());
    let bytes = work()?;
    let (elapsed, after) = (start.elapsed(), usage::of_thread());
    Ok(Sample {
        bytes,
        elapsed,
        user: after.user.saturating_sub(before.user),
        system: after.system.saturating_sub(before.system),
        context_switches: after.context_switches - before.context_switches,
        cache_misses: counter.and_then(|mut counter| counter.read()).ok(),
        ..Sample::default()
    })
}

impl Sample {
    /// Adds a timed turn.
    pub fn plus(mut self, other: Self) -> Self {
        self.bytes += other.bytes;
        self.elapsed += other.elapsed;
        self.user += other.user;
        self.system += other.system;
        self.context_switches += other.context_switches;
        self.cache_misses = self.cache_misses.zip(other.cache_misses).map(|(a, b)| a + b);
        self.round_trips.extend(other.round_trips);
        self
    }
}
