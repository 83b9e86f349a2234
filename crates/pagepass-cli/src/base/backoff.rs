//! Pauses that grow after each failure.

use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    factor: u32,
    next: Duration,
}

impl Backoff {
    /// Each pause is `factor` times the one before, up to `longest`.
    pub const fn new(first: Duration, longest: Duration, factor: u32) -> Self {
        Self { first, longest, factor, next: first }
    }

    /// The pause that [`take`](Self::take) would return.
    pub fn peek(&self) -> Duration {
        self.next
    }

    /// Returns the pause, and makes the next one longer.
    pub fn take(&mut self) -> Duration {
        let longer = self.longest.min(self.next * self.factor);
        std::mem::replace(&mut self.next, longer)
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}
