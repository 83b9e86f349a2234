//! What the threads of `follow` share, and the two that only tend the tracker.
//!
//! The watcher hears of changes, the keeper writes checkpoints, and the shipper talks to the
//! receiver. So neither a stalled receiver nor a slow sync keeps a rotated file from being opened.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use pagepass::Method;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::track::{Tracker, read_events};
use crate::base::failure::{Failure, say};
use crate::daemon::bell::Bell;
use crate::daemon::metrics::Counter;
use crate::net::wire::Journal;

/// The most time between a change and its checkpoint, and between two tries of a failing file.
const TICK: Duration = Duration::from_secs(1);

/// The pause after some events, in which a busy file's next ones merge. A line that comes alone
/// does not wait, and a flood costs 250 wake-ups a second instead of one a line.
const GATHER: Duration = Duration::from_millis(4);

pub struct Shared {
    tracker: Mutex<Tracker>,
    /// Locked before `tracker`.
    journal: Mutex<Journal>,
    chores: Condvar,
    is_keeper_asleep: AtomicBool,
    /// Wakes the shipper, which may be waiting for a socket as well.
    wakeup: Bell,
    is_stopping: AtomicBool,
    is_checkpoint_failing: AtomicBool,
    pub traffic: Traffic,
}

/// The shipper's counts.
#[derive(Debug, Default)]
pub struct Traffic {
    pub is_connected: AtomicBool,
    pub connections: Counter,
    /// Offers whose file did not stand still.
    pub withdrawn: Counter,
    sent: [Counter; Method::ALL.len()],
}

impl Traffic {
    pub fn sent(&self, method: Method) -> &Counter {
        &self.sent[method as usize]
    }

    /// The methods that have moved anything, and how much.
    pub fn summary(&self) -> String {
        let used = Method::ALL.iter().filter(|&&method| self.sent(method).get() > 0);
        let parts: Vec<_> =
            used.map(|&method| format!("{} bytes by {method}", self.sent(method).get())).collect();
        if parts.is_empty() { "nothing".to_owned() } else { parts.join(" and ") }
    }
}

impl Shared {
    pub fn new(tracker: Tracker, journal: Journal) -> Result<Self, Failure> {
        Ok(Self {
            tracker: Mutex::new(tracker),
            journal: Mutex::new(journal),
            chores: Condvar::new(),
            is_keeper_asleep: AtomicBool::new(false),
            wakeup: Bell::new().map_err(|e| Failure::cannot("make an event descriptor", e))?,
            is_stopping: AtomicBool::new(false),
            is_checkpoint_failing: AtomicBool::new(false),
            traffic: Traffic::default(),
        })
    }

    /// Works on the tracker, and wakes the keeper if that leaves it something to do.
    pub fn track<T>(&self, work: impl FnOnce(&mut Tracker) -> T) -> T {
        let mut tracker = self.tracker.lock().unwrap();
        let result = work(&mut tracker);
        if tracker.has_chores() && self.is_keeper_asleep.swap(false, Relaxed) {
            self.chores.notify_one();
        }
        result
    }

    /// The same for a thread other than the shipper, which is woken too if it must be.
    fn track_for_shipper(&self, work: impl FnOnce(&mut Tracker)) {
        let is_news = self.track(|tracker| {
            let had_news = tracker.has_news();
            work(tracker);
            !had_news && tracker.has_news()
        });
        if is_news {
            self.wakeup.ring();
        }
    }

    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.wakeup.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    /// Waits for news, for `until`, or for something to happen on `other`, and returns the last.
    pub fn wait(
        &self,
        until: Option<Instant>,
        other: Option<(BorrowedFd, PollFlags)>,
    ) -> PollFlags {
        self.wakeup.wait(until, [other])[0]
    }

    /// Waits until then, unless told to stop.
    pub fn pause(&self, until: Instant) {
        while !self.is_stopping() && Instant::now() < until {
            self.wait(Some(until), None);
        }
    }

    pub fn checkpoint(&self) -> Result<(), Failure> {
        let mut journal = self.journal.lock().unwrap();
        let snapshot = self.track(|tracker| tracker.snapshot(&journal));
        let result = journal.commit(&snapshot.changes);
        self.track(|tracker| tracker.saved(snapshot, result.is_ok()));
        result.map_err(|e| Failure::cannot(format_args!("write {}", journal.path().display()), e))
    }

    /// A checkpoint whose failure is no reason to stop shipping.
    pub fn try_checkpoint(&self) {
        let result = self.checkpoint();
        let was_failing = self.is_checkpoint_failing.swap(result.is_err(), Relaxed);
        if let (Err(failure), false) = (result, was_failing) {
            say(failure.remedy("until that is mended, a restart may ship some data twice"));
        }
    }

    /// The watcher. It returns only if inotify fails.
    pub fn watch(&self, inotify: &OwnedFd) -> Failure {
        let mut buffer = vec![MaybeUninit::uninit(); 256 << 10];
        loop {
            match read_events(inotify, &mut buffer) {
                Ok(events) => self.track_for_shipper(|tracker| tracker.hear(&events)),
                Err(Errno::INTR) => {}
                Err(errno) => return Failure::cannot("read file events", errno),
            }
            sleep(GATHER);
        }
    }

    /// The keeper. While nothing changes, it does not wake at all.
    pub fn keep(&self, poll_every: Option<Duration>) -> ! {
        let poll_every = poll_every.unwrap_or(TICK);
        let (mut ticked_at, mut polled_at) = (Instant::now(), Instant::now());
        loop {
            let is_idle = |tracker: &mut Tracker| {
                self.is_keeper_asleep.store(!tracker.has_chores(), Relaxed);
                !tracker.has_chores()
            };
            drop(self.chores.wait_while(self.tracker.lock().unwrap(), is_idle));
            sleep(poll_every.min(TICK));
            if polled_at.elapsed() >= poll_every {
                polled_at = Instant::now();
                self.track_for_shipper(Tracker::poll);
            }
            if ticked_at.elapsed() >= TICK {
                ticked_at = Instant::now();
                self.track_for_shipper(Tracker::tick);
                self.try_checkpoint();
            }
        }
    }
}
