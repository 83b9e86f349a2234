//! What one thread spends on moving bytes.

use std::io;
use std::time::{Duration, Instant};

use perf_event::events::Hardware;

use crate::sys::{syscalls, usage};

/// In a shorter measurement, reading the clocks is much of the time.
const SHORTEST_CHECKED: Duration = Duration::from_micros(50);
/// A virtual machine can lose its core unseen, but hardly in every one of this many measurements.
const FEWEST_CHECKED: usize = 5;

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
    pub cpu: Duration,
    /// See [`usage::Usage`].
    pub sampled_user: Duration,
    pub sampled_total: Duration,
    /// For each measurement in which the thread never left its core: CPU time over elapsed time.
    pub busy_shares: Vec<f64>,
    /// The measurements in which it did leave its core.
    pub interrupted: usize,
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
    let (cpu, context_switches) =
        (after.cpu.saturating_sub(before.cpu), after.context_switches - before.context_switches);
    let never_waited = context_switches == 0 && elapsed >= SHORTEST_CHECKED;
    Ok(Sample {
        bytes,
        elapsed,
        cpu,
        sampled_user: after.sampled_user.saturating_sub(before.sampled_user),
        sampled_total: after.sampled_total.saturating_sub(before.sampled_total),
        busy_shares: never_waited.then(|| cpu.div_duration_f64(elapsed)).into_iter().collect(),
        interrupted: usize::from(context_switches > 0),
        context_switches,
        cache_misses: counter.and_then(|mut counter| counter.read()).ok(),
        ..Sample::default()
    })
}

impl Sample {
    /// Adds a timed turn.
    pub fn plus(mut self, other: Self) -> Self {
        self.bytes += other.bytes;
        self.elapsed += other.elapsed;
        self.cpu += other.cpu;
        self.sampled_user += other.sampled_user;
        self.sampled_total += other.sampled_total;
        self.busy_shares.extend(other.busy_shares);
        self.interrupted += other.interrupted;
        self.context_switches += other.context_switches;
        self.cache_misses = self.cache_misses.zip(other.cache_misses).map(|(a, b)| a + b);
        self.round_trips.extend(other.round_trips);
        self
    }

    /// The part of `cpu` that was spent outside the kernel.
    pub fn user(&self) -> Duration {
        let share = self.sampled_user.div_duration_f64(self.sampled_total);
        self.cpu.mul_f64(if share.is_finite() { share.min(1.0) } else { 0.0 })
    }

    /// Fails if the CPU time is far from the elapsed time where the two must be the same.
    pub fn check_clock(&mut self) -> io::Result<()> {
        let count = self.busy_shares.len();
        // A job that waits for a disk seems not to wait in just those measurements in which the
        // host took the virtual core away until the disk had answered.
        let is_busy_job = count >= FEWEST_CHECKED.max(self.interrupted);
        let agreeing = self.busy_shares.iter().filter(|share| (0.5..2.0).contains(*share)).count();
        if !is_busy_job || agreeing * FEWEST_CHECKED >= count {
            return Ok(());
        }
        self.busy_shares.sort_unstable_by(f64::total_cmp);
        Err(io::Error::other(format!(
            "the CPU clock counted {:.0}% of the time of a thread that never waited, so the \
             figures would be wrong (run it on an idle machine, outside any emulator)",
            self.busy_shares[count / 2] * 100.0
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(shares: &[f64], interrupted: usize) -> io::Result<()> {
        Sample { busy_shares: shares.into(), interrupted, ..Sample::default() }.check_clock()
    }

    #[test]
    fn a_cpu_clock_that_misses_most_turns_is_an_error() {
        let error = check(&[0.0, 0.0, 8.0, 0.0, 0.0], 0).unwrap_err();
        assert!(error.to_string().contains("counted 0%"));
        assert!(check(&[0.3, 0.3, 0.3, 0.3, 0.3, 1.0], 2).is_err());
    }

    #[test]
    fn a_core_that_the_host_took_away_is_no_fault_of_the_clock() {
        check(&[1.0, 0.02, 1.01, 0.99, 1.0], 0).unwrap();
        check(&[0.3, 0.02, 1.01, 0.4, 0.2], 0).unwrap();
        // Direct writes, of which a few found the disk done.
        check(&[0.31; 5], 22).unwrap();
    }

    #[test]
    fn work_that_is_shorter_than_a_tick_is_counted() {
        let spin = || {
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(200) {}
            Ok(1)
        };
        let turns = (0..40).map(|_| Meter::Time.measure(spin).unwrap());
        let mut sum =
            turns.inspect(|turn| assert!(!turn.cpu.is_zero())).reduce(Sample::plus).unwrap();
        sum.check_clock().unwrap();
    }
}
