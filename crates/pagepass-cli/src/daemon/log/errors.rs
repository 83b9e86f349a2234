//! The error log: what went wrong with a client, a file or an upstream, from any thread.
//!
//! Whoever can cause a fault can cause a million, so only the first few of each message are written
//! in a period. The rest are counted, and the count is written when the period ends.

use std::fmt::Display;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::{Log, Record, Writer};

const PERIOD: Duration = Duration::from_secs(10);
/// In one period: the lines with one message, and the messages of one kind of event.
const REPEATS: u64 = 5;
const MESSAGES: usize = 50;
const OTHERS: &str = "other messages";

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct State {
    writer: Option<Writer>,
    /// When the first fault of this period came.
    since: Option<Instant>,
    /// By kind of event, how often each message came.
    counts: HashMap<&'static str, HashMap<String, u64>>,
}

/// Makes `log` the process's error log.
pub fn send_to(log: &Log) {
    lock().writer = Some(log.writer());
}

/// Writes a line, unless it repeats too often. What differs from one occurrence to the next, such
/// as the client, belongs in `details`.
pub fn report(event: &'static str, message: impl Display, details: impl FnOnce(&mut Record<'_>)) {
    let (message, state) = (message.to_string(), &mut *lock());
    state.since.get_or_insert_with(Instant::now);
    let counts = state.counts.entry(event).or_default();
    if counts.len() >= MESSAGES && !counts.contains_key(&message) {
        return *counts.entry(OTHERS.into()).or_insert(REPEATS) += 1;
    }
    let count = counts.entry(message.clone()).or_default();
    *count += 1;
    if let Some(writer) = state.writer.as_mut().filter(|_| *count <= REPEATS) {
        writer.record(|line| details(line.text("event", event).text("message", message)));
        writer.flush();
    }
}

/// Ends the period if it is due at `now`, or with `None` in any case. Call it now and then.
pub fn sweep(now: Option<Instant>) {
    let state = &mut *lock();
    if state.since.take_if(|since| now.is_none_or(|now| now >= *since + PERIOD)).is_none() {
        return;
    }
    let counts = std::mem::take(&mut state.counts);
    let Some(writer) = &mut state.writer else { return };
    for (event, counts) in counts {
        for (message, count) in counts.into_iter().filter(|(_, count)| *count > REPEATS) {
            writer.record(|line| {
                line.text("event", event)
                    .text("message", message)
                    .number("repeats", count - REPEATS);
            });
        }
    }
    writer.flush();
}

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}
