//! How long a copy over a network keeps trying.

use std::time::Duration;

use crate::base::backoff::Backoff;
use crate::base::units::Time;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30), 2);

#[derive(clap::Args)]
#[group(id = "retry")]
#[command(next_help_heading = "With HOST:PATH or a URL")]
pub struct Args {
    /// How often to try again when no progress is made in between
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub retries: u32,
    /// How long the other side may be silent before the connection counts as broken
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = more_than_zero)]
    pub stall_timeout: Duration,
}

fn more_than_zero(text: &str) -> Result<Duration, String> {
    let Time(time) = text.parse()?;
    if time.is_zero() { Err("it must be more than 0".into()) } else { Ok(time) }
}

/// Counts failures in a row.
pub struct Retries {
    allowed: u32,
    failures: u32,
    backoff: Backoff,
}

impl Retries {
    pub fn new(args: &Args) -> Self {
        Self { allowed: args.retries, failures: 0, backoff: BACKOFF }
    }

    pub fn progressed(&mut self) {
        self.failures = 0;
        self.backoff.reset();
    }

    /// Counts a failure, and returns how long to wait before the next try, if there is one.
    pub fn next_pause(&mut self) -> Option<Duration> {
        self.failures = self.failures.checked_add(1).filter(|&count| count <= self.allowed)?;
        Some(self.backoff.take())
    }
}
