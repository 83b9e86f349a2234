//! Keeps the copies to several destinations in step, so that the first reads each piece of the
//! source from the disk and the others find it in the page cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::fs::transfer::report::Report;

/// How far one copy may be ahead of another. Any machine's cache holds this much.
const LEAD: u64 = 128 << 20;
/// A copy that has not moved for this long is not waited for until it moves again.
const PATIENCE: Duration = Duration::from_secs(2);

/// Each copy, and the position at which it was found to be stuck.
pub struct Pace(Vec<(Arc<Report>, AtomicU64)>);

impl Pace {
    pub fn new(reports: impl Iterator<Item = Arc<Report>>) -> Self {
        Self(reports.map(|report| (report, u64::MAX.into())).collect())
    }

    pub fn wait(&self, own: &Report) {
        for (other, stuck_at) in &self.0 {
            let (mut seen, mut since) = (other.position(), Instant::now());
            while own.position() > seen.saturating_add(LEAD) && stuck_at.load(Relaxed) != seen {
                std::thread::sleep(Duration::from_millis(5));
                match other.position() {
                    now if now != seen => (seen, since) = (now, Instant::now()),
                    _ if since.elapsed() >= PATIENCE => stuck_at.store(seen, Relaxed),
                    _ => {}
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::transfer::options::Options;
    use crate::fs::transfer::report::Console;

    #[test]
    fn the_leader_waits_for_a_copy_that_moves_and_not_for_one_that_is_stuck() {
        let report =
            || Report::new(&Options::default(), Arc::new(Console::new(None, true, false).unwrap()));
        let (leader, other) = (report(), report());
        let pace = Pace::new([leader.clone(), other.clone()].into_iter());
        leader.sent.store(LEAD + 10, Relaxed);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for position in 1..=10 {
                    std::thread::sleep(Duration::from_millis(10));
                    other.sent.store(position, Relaxed);
                }
            });
            pace.wait(&leader);
            assert_eq!(other.position(), 10);
        });
        leader.sent.store(2 * LEAD, Relaxed);
        pace.wait(&leader);
        assert_eq!(pace.0[1].1.load(Relaxed), 10);
    }
}
