//! The memory and descriptors that large listings and archives share.
//!
//! Each holds a [`Permit`] from before it reads its folder until its last byte is queued. A
//! request that would go over the budget, or over its connection's share, waits for one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagepass_http::Status;
use rustix::process::{Resource, getrlimit};

use super::{BUSY, Presence, Waiter};

/// No new permit is given while this much is held: in all, or by the asking connection.
const BYTES: u64 = 256 << 20;
const BYTES_PER_CONNECTION: u64 = 8 << 20;
const PERMITS_PER_CONNECTION: u64 = 4;
/// What a permit counts as until its real size is known. It bounds how many folders are read at once.
const RESERVED: u64 = 4 << 20;
/// An archive holds two descriptors, so together they keep to a quarter of the limit.
const DESCRIPTORS_PER_PERMIT: u64 = 8;
const MOST_PERMITS: u64 = 1024;
const MOST_WAITING: usize = 4096;

static STATE: Mutex<State> = Mutex::new(State { bytes: 0, permits: 0, waiting: VecDeque::new() });

struct State {
    bytes: u64,
    permits: u64,
    waiting: VecDeque<(Arc<Presence>, Box<dyn Waiter>)>,
}

/// One connection's part. It changes only under the lock.
#[derive(Default)]
pub struct Share {
    bytes: AtomicU64,
    permits: AtomicU64,
    waiting: AtomicU64,
}

pub struct Permit {
    holder: Arc<Presence>,
    bytes: u64,
}

impl Share {
    /// Whether requests wait while earlier responses on this connection lie unread.
    pub fn is_in_its_own_way(&self) -> bool {
        self.waiting.load(Relaxed) > 0 && self.permits.load(Relaxed) > 0
    }

    fn has_room(&self) -> bool {
        self.bytes.load(Relaxed) < BYTES_PER_CONNECTION
            && self.permits.load(Relaxed) < PERMITS_PER_CONNECTION
    }
}

/// Resumes `waiter` with a permit, at once if there is room.
pub fn wait(holder: Arc<Presence>, waiter: Box<dyn Waiter>) {
    let mut state = lock();
    if state.waiting.len() >= MOST_WAITING {
        waiter.refuse(Status::SERVICE_UNAVAILABLE, BUSY);
    } else {
        holder.share.waiting.fetch_add(1, Relaxed);
        state.waiting.push_back((holder, waiter));
    }
    admit(state);
}

/// Gives permits to the oldest waiters that have room, and lets go of those whose client has left.
fn admit(mut state: MutexGuard<'_, State>) {
    if state.waiting.is_empty() {
        return;
    }
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let most_permits = (descriptors / DESCRIPTORS_PER_PERMIT).clamp(1, MOST_PERMITS);
    let mut leaving = Vec::new();
    for (holder, waiter) in std::mem::take(&mut state.waiting) {
        let has_room =
            state.bytes < BYTES && state.permits < most_permits && holder.share.has_room();
        let is_abandoned = waiter.is_abandoned();
        if !has_room && !is_abandoned {
            state.waiting.push_back((holder, waiter));
            continue;
        }
        holder.share.waiting.fetch_sub(1, Relaxed);
        let permit = (!is_abandoned).then(|| {
            state.permits += 1;
            holder.share.permits.fetch_add(1, Relaxed);
            let mut permit = Permit { holder, bytes: 0 };
            permit.count(RESERVED, &mut state);
            permit
        });
        leaving.push((waiter, permit));
    }
    drop(state);
    for (waiter, permit) in leaving {
        match permit {
            Some(_) => waiter.resume(permit),
            None => waiter.refuse(Status::SERVICE_UNAVAILABLE, BUSY),
        }
    }
}

impl Permit {
    /// Says how much memory its holder has now.
    pub fn resize(&mut self, bytes: u64) {
        if bytes != self.bytes {
            let mut state = lock();
            self.count(bytes, &mut state);
            admit(state);
        }
    }

    fn count(&mut self, bytes: u64, state: &mut State) {
        let (share, before) = (&self.holder.share.bytes, std::mem::replace(&mut self.bytes, bytes));
        state.bytes = state.bytes - before + bytes;
        share.store(share.load(Relaxed) - before + bytes, Relaxed);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = lock();
        self.count(0, &mut state);
        state.permits -= 1;
        self.holder.share.permits.fetch_sub(1, Relaxed);
        admit(state);
    }
}

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}
