//! What one client may ask of a connection.

use std::time::{Duration, Instant};

use super::Violation;

/// Streams open at once. One more is refused with `REFUSED_STREAM`, and may be retried.
pub const STREAMS: usize = 128;

/// A request's fields: names and values, and 32 bytes for each. More is answered with 431.
pub const HEADER_LIST: usize = 32 << 10;

/// A header block, encoded or decoded. Up to here it is decoded so that the connection can go on
/// after the 431; more ends the connection.
pub const HEADER_BLOCK: usize = 4 * HEADER_LIST;

/// `CONTINUATION` frames in one block. Full frames would need seven.
pub const CONTINUATIONS: usize = 32;

/// Entries in one `SETTINGS` frame. Fewer than ten are defined.
pub const SETTINGS_ENTRIES: usize = 64;

/// Request body bytes that may be in flight or unconsumed, on a stream and on the whole connection.
/// It fills 300 Mbit/s at a round trip of 100 ms.
pub const RECEIVE_WINDOW: u32 = 4 << 20;

/// Streams that the client cancels, or makes us reset. A browser that leaves a page cancels at most
/// [`STREAMS`].
pub const RESETS: Rate = Rate { burst: 1000, per_second: 100 };

/// `PING` frames.
pub const PINGS: Rate = Rate { burst: 1000, per_second: 100 };

/// `SETTINGS` frames. Most clients send one.
pub const SETTINGS: Rate = Rate { burst: 100, per_second: 10 };

/// Frames that move no request forward: empty `DATA`, `WINDOW_UPDATE`, priorities, unknown kinds,
/// frames for closed streams.
pub const EMPTY_FRAMES: Rate = Rate { burst: 1000, per_second: 100 };

/// The frames beyond [`PINGS`] and [`EMPTY_FRAMES`] that each frame of a response, and each frame
/// of request body, entitles a client to. A fast download needs thousands of window updates a second.
pub const EARNED_PER_FRAME: u32 = 8;

/// How many earned frames can be saved up.
pub const EARNED_AT_MOST: u32 = 10_000;

/// A limit on how often something may happen.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Rate {
    /// How many are allowed at once.
    pub burst: u32,
    /// How fast that allowance comes back.
    pub per_second: u32,
}

/// What is left of each allowance.
#[derive(Debug)]
pub(super) struct Meter {
    left: [u32; 4],
    earned: u32,
    refilled: Instant,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Cost {
    Reset,
    Ping,
    Settings,
    Empty,
}

/// In the order of [`Cost`].
const RATES: [(Rate, Violation); 4] = [
    (RESETS, Violation::TooManyResets),
    (PINGS, Violation::TooManyPings),
    (SETTINGS, Violation::TooManySettings),
    (EMPTY_FRAMES, Violation::TooManyEmptyFrames),
];

impl Meter {
    pub(super) fn new(now: Instant) -> Self {
        Self { left: RATES.map(|(rate, _)| rate.burst), earned: 0, refilled: now }
    }

    pub(super) fn earn(&mut self, frames: usize) {
        let earned = (frames as u32).saturating_mul(EARNED_PER_FRAME);
        self.earned = self.earned.saturating_add(earned).min(EARNED_AT_MOST);
    }

    pub(super) fn charge(&mut self, cost: Cost, now: Instant) -> Result<(), Violation> {
        if matches!(cost, Cost::Ping | Cost::Empty) && self.earned > 0 {
            self.earned -= 1;
            return Ok(());
        }
        self.refill(now);
        let left = &mut self.left[cost as usize];
        *left = left.checked_sub(1).ok_or(RATES[cost as usize].1)?;
        Ok(())
    }

    /// By whole seconds, so that no fraction is lost however often it is called.
    fn refill(&mut self, now: Instant) {
        let seconds = now.saturating_duration_since(self.refilled).as_secs();
        self.refilled += Duration::from_secs(seconds);
        for (left, (rate, _)) in self.left.iter_mut().zip(RATES) {
            let refilled = u64::from(*left) + seconds * u64::from(rate.per_second);
            *left = refilled.min(rate.burst.into()) as u32;
        }
    }
}
