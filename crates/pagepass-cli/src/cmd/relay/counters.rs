//! What the relay counts.

use super::ending::Reason;
use crate::daemon::metrics::Counter;

/// One route's counts on one worker.
#[derive(Default)]
pub struct Counters {
    pub accepted: Counter,
    pub closed: [Counter; Reason::NAMES.len()],
    /// By the end that sent them, then by method.
    pub bytes: [[Counter; 2]; 2],
    pub mirrors: [Counter; Outcome::NAMES.len()],
    pub mirrored: Counter,
}

/// How a mirror ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Complete,
    Slow,
    Failed,
    Skipped,
}

impl Outcome {
    /// The words in metrics, in the variants' order.
    pub const NAMES: [&str; 4] = ["complete", "slow", "failed", "skipped"];

    pub fn of(error: pagepass::Error) -> Self {
        if error.cause().kind() == std::io::ErrorKind::QuotaExceeded {
            Self::Slow
        } else {
            Self::Failed
        }
    }
}
