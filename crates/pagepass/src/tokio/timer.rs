//! Short sleeps. tokio's own would panic in a runtime that was built without its timer.

use std::collections::BTreeMap;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

/// How long the thread stays with nothing to do.
const LINGER: Duration = Duration::from_secs(10);

static STATE: Mutex<State> = Mutex::new(State { sleepers: BTreeMap::new(), has_thread: false });
static EARLIER: Condvar = Condvar::new();

struct State {
    sleepers: BTreeMap<Instant, Vec<Waker>>,
    has_thread: bool,
}

/// Wakes the task once `time` has passed.
pub(super) fn wake_after(time: Duration, context: &Context<'_>) {
    let (mut state, when) = (lock(), Instant::now() + time);
    state.has_thread = state.has_thread
        || std::thread::Builder::new().name("pagepass-timer".into()).spawn(run).is_ok();
    if !state.has_thread {
        return context.waker().wake_by_ref();
    }
    if state.sleepers.first_key_value().is_none_or(|(first, _)| when < *first) {
        EARLIER.notify_one();
    }
    state.sleepers.entry(when).or_default().push(context.waker().clone());
}

fn run() {
    let mut state = lock();
    loop {
        let later = state.sleepers.split_off(&Instant::now());
        let due = std::mem::replace(&mut state.sleepers, later);
        drop(state);
        due.into_values().flatten().for_each(Waker::wake);
        state = lock();
        let first = state.sleepers.first_key_value().map(|(first, _)| *first);
        let time = first.map_or(LINGER, |first| first.saturating_duration_since(Instant::now()));
        state = EARLIER.wait_timeout(state, time).unwrap_or_else(PoisonError::into_inner).0;
        if state.sleepers.is_empty() {
            return state.has_thread = false;
        }
    }
}

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}
