//! The lines that wait to be written, and those that were lost.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, sleep};
use std::time::{Duration, Instant};

use crate::base::failure::say;
use crate::daemon::metrics::Page;

/// How often losses are reported while they go on.
const REPORT_EVERY: Duration = Duration::from_secs(10);
/// At exit, how long the destination may take nothing, and how long it may take in all.
const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_FINISH: Duration = Duration::from_secs(10);

/// Shared by all the logs that a process opens, so that a reload resets no count.
#[derive(Default)]
pub struct Backlog {
    /// The memory of the batches that were handed over and are not written yet, and their lines.
    pub(super) bytes: Arc<AtomicU64>,
    pub(super) lines: AtomicU64,
    dropped: AtomicU64,
    reported: AtomicU64,
    is_reporting: AtomicBool,
}

impl Backlog {
    /// How many lines were lost to a slow or failing destination.
    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    pub fn render(&self, page: &mut Page) {
        page.counter("log_dropped_lines_total", "Log lines lost to a slow or full disk.");
        page.sample(&[], self.dropped());
    }

    /// The report comes from a thread of its own, since stderr may be the destination that stalls.
    pub(super) fn drop_lines(self: &Arc<Self>, lines: u64) {
        self.dropped.fetch_add(lines, Relaxed);
        if !self.is_reporting.swap(true, Relaxed) {
            let backlog = Arc::clone(self);
            let started = Builder::new().name("log-losses".into()).spawn(move || {
                loop {
                    backlog.report();
                    sleep(REPORT_EVERY);
                }
            });
            self.is_reporting.store(started.is_ok(), Relaxed);
        }
    }

    fn report(&self) {
        let total = self.dropped();
        if self.reported.swap(total, Relaxed) != total {
            say(format_args!(
                "{total} log lines have been lost in all, because the log's disk or reader did \
                 not take them (log to a file on a disk with room)"
            ));
        }
    }

    /// Waits until what the writers have flushed is written, and reports what is not. Call it
    /// before the process exits.
    pub fn finish(self: &Arc<Self>) {
        let (start, mut left) = (Instant::now(), self.lines.load(Relaxed));
        let mut written_at = start;
        while left > 0 && written_at.elapsed() < PATIENCE && start.elapsed() < LONGEST_FINISH {
            sleep(Duration::from_millis(1));
            if std::mem::replace(&mut left, self.lines.load(Relaxed)) != left {
                written_at = Instant::now();
            }
        }
        if self.dropped.fetch_add(left, Relaxed) + left > 0 {
            let (backlog, (done, wait)) = (Arc::clone(self), mpsc::channel());
            let _ = Builder::new().spawn(move || {
                backlog.report();
                done.send(())
            });
            let _ = wait.recv_timeout(Duration::from_secs(1));
        }
    }
}
