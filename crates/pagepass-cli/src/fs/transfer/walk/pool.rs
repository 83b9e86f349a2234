//! Threads that share out a tree of tasks.
//!
//! Each works on its own newest task, which keeps few directories open, and steals another's
//! oldest, which is the largest and lies in another directory: creating files in one directory
//! takes one lock.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use rustix::thread::{get_keep_capabilities, set_keep_capabilities};
use rustix::time::{ClockId, clock_gettime};

use crate::sys::usage::times_slept;

/// A thread that can finish the deepest tree, whose last file drops every directory above it,
/// recursively.
pub fn thread() -> std::thread::Builder {
    std::thread::Builder::new().stack_size(16 << 20)
}

/// How often the reserve checks whether it is needed.
const REVIEW: Duration = Duration::from_millis(20);
/// The share of their time that threads must spend off the CPU for more of them to help.
const WAITING: f64 = 0.25;
/// A cold disk makes threads sleep hundreds of times in a review; a contended lock, a few.
const CONVINCING_SLEEPS: u64 = 40;

/// How many threads to use.
#[derive(Clone, Copy)]
pub struct Threads {
    pub least: usize,
    /// The rest join only once the first are seen to wait for a disk or a server. While all is
    /// cached, more threads than cores just get in each other's way.
    pub most: usize,
}

impl Threads {
    pub const fn exactly(count: usize) -> Self {
        Self { least: count, most: count }
    }

    /// What `--jobs` says, or else one for each core, and a reserve.
    pub fn for_jobs(jobs: Option<usize>) -> Self {
        jobs.map_or_else(
            || Self { least: crate::base::machine::cores().min(16), most: 16 },
            Self::exactly,
        )
    }
}

pub struct Pool<T> {
    /// One for each thread that has joined.
    queues: Mutex<Vec<VecDeque<T>>>,
    /// Changed only under the lock. Once it counts every queue, the work is over.
    idle: AtomicUsize,
    wake: Condvar,
    over: Condvar,
}

/// One thread's handle on the pool.
pub struct Worker<'a, T> {
    pool: &'a Pool<T>,
    index: usize,
}

impl<T: Send> Pool<T> {
    /// Runs `work` on each thread, until `first` and all that it leads to is done.
    pub fn run(threads: Threads, first: T, work: impl Fn(Worker<'_, T>) + Sync) {
        let queues = Mutex::new(vec![[first].into()]);
        let pool = Self { queues, idle: 0.into(), wake: Condvar::new(), over: Condvar::new() };
        let join = || pool.join().map(&work);
        std::thread::scope(|scope| {
            // At a limit on threads, fewer will do.
            let add = |count| (0..count).for_each(|_| drop(thread().spawn_scoped(scope, join)));
            add(threads.least.saturating_sub(1));
            if threads.most > threads.least {
                let pool = &pool;
                let _ = thread().spawn_scoped(scope, move || {
                    if pool.waits_for_io(threads.least) {
                        add(threads.most - threads.least);
                    }
                });
            }
            work(Worker { pool: &pool, index: 0 });
        });
    }

    fn join(&self) -> Option<Worker<'_, T>> {
        // Each open file counts a reference on its opener's credentials. Any change to them, even
        // this empty one, gives the thread its own, and the cores stop fighting over that count.
        let _ = get_keep_capabilities().and_then(set_keep_capabilities);
        let mut queues = self.queues.lock().unwrap();
        (self.idle.load(Relaxed) < queues.len()).then(|| {
            queues.push(VecDeque::new());
            Worker { pool: self, index: queues.len() - 1 }
        })
    }

    /// Returns `true` once all `threads` have work but wait, or `false` when the work is over.
    fn waits_for_io(&self, threads: usize) -> bool {
        let cpu_time =
            || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        let mut queues = self.queues.lock().unwrap();
        // Of the reviews in a row that found the cores underused: their number, and the sleeps.
        let (mut streak, mut sleeps) = (0, 0);
        while self.idle.load(Relaxed) < queues.len() {
            let (start, used, slept) = (Instant::now(), cpu_time(), times_slept());
            queues = self.over.wait_timeout(queues, REVIEW).unwrap().0;
            let busy = (cpu_time() - used).div_duration_f64(start.elapsed()) / threads as f64;
            // Threads that lose their core to others do not sleep. One of the sleeps is this one.
            (streak, sleeps) = match busy < 1.0 - WAITING && self.idle.load(Relaxed) == 0 {
                true => (streak + 1, sleeps + (times_slept() - slept).saturating_sub(1)),
                false => (0, 0),
            };
            if streak >= 2 && sleeps >= CONVINCING_SLEEPS {
                return true;
            }
        }
        false
    }
}

impl<T> Worker<'_, T> {
    pub fn push(&self, task: T) {
        self.pool.queues.lock().unwrap()[self.index].push_back(task);
        if self.others_are_idle() {
            self.pool.wake.notify_one();
        }
    }

    pub fn others_are_idle(&self) -> bool {
        self.pool.idle.load(Relaxed) > 0
    }

    /// Waits for a task. `None` once there will be no more.
    pub fn next(&self) -> Option<T> {
        let Pool { queues, idle, wake, over } = self.pool;
        let mut queues = queues.lock().unwrap();
        loop {
            let own = queues[self.index].pop_back();
            if let Some(task) = own.or_else(|| queues.iter_mut().find_map(VecDeque::pop_front)) {
                return Some(task);
            }
            if idle.fetch_add(1, Relaxed) + 1 >= queues.len() {
                wake.notify_all();
                over.notify_all();
                return None;
            }
            queues = wake.wait(queues).unwrap();
            if idle.load(Relaxed) >= queues.len() {
                return None;
            }
            idle.fetch_sub(1, Relaxed);
        }
    }
}
