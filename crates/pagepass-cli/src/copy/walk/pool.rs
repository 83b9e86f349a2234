//! Threads that share out a tree of tasks.
//!
//! Each works on its own newest task, which keeps few directories open, and steals another's
//! oldest, which is the largest and lies in another directory: creating files in one directory
//! takes one lock.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};

/// A thread that can finish the deepest tree, whose last file drops every directory above it,
/// recursively.
pub fn thread() -> std::thread::Builder {
    std::thread::Builder::new().stack_size(16 << 20)
}

pub struct Pool<T> {
    queues: Mutex<Vec<VecDeque<T>>>,
    /// Changed only under the lock. Once it counts every worker, the work is over.
    idle: AtomicUsize,
    wake: Condvar,
}

/// One thread's handle on the pool.
pub struct Worker<'a, T> {
    pool: &'a Pool<T>,
    index: usize,
}

impl<T: Send> Pool<T> {
    /// Runs `work` on up to `threads` threads, until `first` and all that it leads to is done.
    pub fn run(threads: usize, first: T, work: impl Fn(Worker<'_, T>) + Sync) {
        let pool = Self { queues: Mutex::default(), idle: 0.into(), wake: Condvar::new() };
        let (pool, work) = (&pool, &work);
        std::thread::scope(|scope| {
            let mut queues = pool.queues.lock().unwrap();
            queues.push([first].into());
            for index in 1..threads {
                // At a limit on threads, fewer will do.
                if thread().spawn_scoped(scope, move || work(Worker { pool, index })).is_err() {
                    break;
                }
                queues.push(VecDeque::new());
            }
            drop(queues);
            work(Worker { pool, index: 0 });
        });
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
        let Pool { queues, idle, wake } = self.pool;
        let mut queues = queues.lock().unwrap();
        loop {
            let own = queues[self.index].pop_back();
            if let Some(task) = own.or_else(|| queues.iter_mut().find_map(VecDeque::pop_front)) {
                return Some(task);
            }
            if idle.fetch_add(1, Relaxed) + 1 >= queues.len() {
                wake.notify_all();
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
