//! Rate limits: [`Limiter`] for event loops, which is told the time, and [`Throttle`] for threads,
//! which sleeps.
//!
//! Bytes are paid for after they move, so a short write costs only what it wrote. Idle time is not
//! banked: in any stretch of time, at most the rate passes, plus one [`SLICE`] and the [`SLACK`].

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::base::units::Size;

/// How much time's worth of bytes moves at once: smooth to the eye, and 50 wake-ups a second.
const SLICE: Duration = Duration::from_millis(20);

/// How late a timer may fire without lowering the rate.
const SLACK: Duration = Duration::from_millis(20);

const NANOS: u128 = 1_000_000_000;

/// A rate from the command line, in bytes per second.
pub fn parse(text: &str) -> Result<u64, String> {
    match text.parse()? {
        Size(0) => Err("a rate of 0 would never end (leave the flag out for no limit)".to_owned()),
        Size(rate) => Ok(rate),
    }
}

/// The same as rsync reads it: a bare number is KiB, and 0 stands for no limit.
pub fn parse_kibibytes(text: &str) -> Result<u64, String> {
    let is_bare = text.trim().ends_with(|c: char| c.is_ascii_digit());
    let Size(rate) = if is_bare { format!("{}K", text.trim()).parse() } else { text.parse() }?;
    Ok(rate)
}

/// A cap in bytes per second. It owns no clock.
#[derive(Clone, Debug)]
pub struct Limiter {
    rate: u64,
    /// When the bytes spent so far will have been earned.
    paid_at: Option<Instant>,
}

impl Limiter {
    /// A rate of 0 is taken as 1.
    pub fn new(bytes_per_second: u64) -> Self {
        Self { rate: bytes_per_second.max(1), paid_at: None }
    }

    /// The most bytes to move at once; at least 1.
    pub fn slice(&self) -> u64 {
        ((u128::from(self.rate) * SLICE.as_nanos() / NANOS) as u64).max(1)
    }

    /// How many bytes may move now, or else when to ask again.
    pub fn allowance(&self, now: Instant) -> Result<u64, Instant> {
        match self.paid_at {
            Some(paid_at) if paid_at > now => Err(paid_at),
            _ => Ok(self.slice()),
        }
    }

    /// Records that `bytes` moved, and returns when more may.
    pub fn spend(&mut self, now: Instant, bytes: u64) -> Instant {
        let earliest = now.checked_sub(SLACK).unwrap_or(now);
        let start = self.paid_at.map_or(now, |paid_at| paid_at.max(earliest));
        let nanos = (u128::from(bytes) * NANOS).div_ceil(self.rate.into());
        let paid_at = start + Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX));
        *self.paid_at.insert(paid_at)
    }
}

/// One cap shared by blocking threads: move at most [`slice`](Self::slice) bytes, then
/// [`pay`](Self::pay).
#[derive(Debug)]
pub struct Throttle {
    limiter: Mutex<Limiter>,
    slice: u64,
}

impl Throttle {
    pub fn new(bytes_per_second: u64) -> Self {
        let limiter = Limiter::new(bytes_per_second);
        Self { slice: limiter.slice(), limiter: Mutex::new(limiter) }
    }

    /// The most bytes to move between two calls of [`pay`](Self::pay).
    pub fn slice(&self) -> u64 {
        self.slice
    }

    /// Records that `bytes` moved, and sleeps until they are earned.
    pub fn pay(&self, bytes: u64) {
        let now = Instant::now();
        let paid_at = self.limiter.lock().unwrap().spend(now, bytes);
        std::thread::sleep(paid_at.saturating_duration_since(now));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The bytes that an endless source passes in the second from `start`, with timers that fire
    /// `late`.
    fn flood(limiter: &mut Limiter, start: Instant, late: Duration) -> u64 {
        let (mut now, mut passed) = (start, 0);
        while now < start + SECOND {
            match limiter.allowance(now) {
                Ok(bytes) => {
                    limiter.spend(now, bytes);
                    passed += bytes;
                }
                Err(then) => now = then + late,
            }
        }
        passed
    }

    #[test]
    fn idle_time_is_not_banked() {
        let (mut limiter, start) = (Limiter::new(1_000_000), Instant::now());
        limiter.spend(start, 1);
        for second in 60..63 {
            let passed = flood(&mut limiter, start + second * SECOND, Duration::ZERO);
            assert!((980_000..=1_040_000).contains(&passed), "{passed} in second {second}");
        }
    }

    #[test]
    fn late_timers_do_not_lower_the_rate() {
        let passed = flood(&mut Limiter::new(1_000_000), Instant::now(), SLACK / 2);
        assert_eq!(passed, 1_000_000);
    }

    #[test]
    fn extreme_rates_hold() {
        assert_eq!(flood(&mut Limiter::new(2), Instant::now(), Duration::ZERO), 2);
        assert_eq!(flood(&mut Limiter::new(1 << 50), Instant::now(), Duration::ZERO) >> 40, 1023);
    }

    #[test]
    fn threads_share_one_cap() {
        let (throttle, start) = (Throttle::new(1000), Instant::now());
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| throttle.pay(throttle.slice()));
            }
        });
        assert!(start.elapsed() >= 4 * SLICE);
    }
}
