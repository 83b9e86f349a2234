//! The clients that wait for a backend's slot, first come first served over all workers.
//!
//! Only the first in line may take a slot. It is woken when a slot is given back, and when the one
//! before it leaves.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::daemon::reactor::Waker;

#[derive(Default)]
pub struct Queue {
    line: Mutex<VecDeque<Waker>>,
    /// The line's length, so that an empty one costs no lock.
    len: AtomicUsize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.len.load(SeqCst)
    }

    /// `None` if `limit` wait already. Try for a slot again after joining: one may have come free.
    pub fn join(self: &Arc<Self>, waker: Waker, limit: usize) -> Option<Ticket> {
        let mut line = self.lock();
        if line.len() >= limit {
            return None;
        }
        line.push_back(Arc::clone(&waker));
        self.len.store(line.len(), SeqCst);
        Some(Ticket { queue: Arc::clone(self), waker })
    }

    pub fn wake_first(&self) {
        if self.len() > 0
            && let Some(wake) = self.lock().front()
        {
            wake();
        }
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Waker>> {
        self.line.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A place in line, given up on drop.
pub struct Ticket {
    queue: Arc<Queue>,
    waker: Waker,
}

impl Ticket {
    pub fn is_first(&self) -> bool {
        self.queue.lock().front().is_some_and(|waker| Arc::ptr_eq(waker, &self.waker))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut line = self.queue.lock();
        let position = line.iter().position(|waker| Arc::ptr_eq(waker, &self.waker));
        position.and_then(|position| line.remove(position));
        self.queue.len.store(line.len(), SeqCst);
        drop(line);
        if position == Some(0) {
            self.queue.wake_first();
        }
    }
}
