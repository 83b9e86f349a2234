//! The line for checking secrets: slow hashes, and every secret from an address that is guessing.
//!
//! After each wrong guess, the next secret from that address waits, right or wrong, so that a quick
//! answer does not give a right guess away. A right one costs nothing. Addresses take turns, and
//! the newest request of each goes first, so a login never stands behind a burst of guesses.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use pagepass_http::Status;

use super::Waiter;
use crate::base::machine::unix_time;
use crate::cmd::serve::clients::owner_of;
use crate::daemon::reactor::Pool;

/// Wrong guesses that cost nothing, until none has come for [`MEMORY`].
const FREE_GUESSES: u32 = 10;
const MEMORY: Duration = Duration::from_secs(60);
/// The wait after each further one.
const PENALTY: Duration = Duration::from_millis(100);
/// A request that has not had its turn by then is refused.
const LONGEST_WAIT: Duration = Duration::from_secs(10);
const MOST_WAITING: usize = 1024;
const MOST_ADDRESSES: usize = 65_536;
/// Hashes take only this many cores.
const THREADS: usize = 2;
const TOO_MANY: &str = "too many passwords were tried from this address; try again";

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();
static POOL: LazyLock<Pool> = LazyLock::new(|| Pool::new("login", THREADS));
/// In seconds since 1970. After this no address is being slowed, and no request needs the lock.
static SLOWING_UNTIL: AtomicU64 = AtomicU64::new(0);

/// `None` is every client of a Unix socket.
type Address = Option<IpAddr>;

#[derive(Default)]
struct State {
    /// How many wrong guesses, and when the last came.
    guesses: HashMap<Address, (u32, Instant)>,
    /// In the order of their turns.
    lines: VecDeque<Line>,
    threads: usize,
}

struct Line {
    address: Address,
    /// The oldest first.
    waiting: VecDeque<(Instant, Box<dyn Waiter>)>,
    is_checking: bool,
}

/// Whether a secret from this client may be compared without waiting in line.
pub fn is_open_to(client: Option<IpAddr>) -> bool {
    if unix_time() > SLOWING_UNTIL.load(Relaxed) {
        return true;
    }
    let (state, address) = (lock(), client.map(owner_of));
    state.next_turn(address).is_none_or(|turn| {
        turn <= Instant::now() && state.lines.iter().all(|line| line.address != address)
    })
}

pub fn count_wrong_guess(client: Option<IpAddr>) {
    let (mut state, now) = (lock(), Instant::now());
    if state.guesses.len() >= MOST_ADDRESSES {
        state.guesses.retain(|_, (count, last)| *count >= FREE_GUESSES && now - *last < MEMORY);
        if state.guesses.len() >= MOST_ADDRESSES / 2 {
            state.guesses.clear();
        }
    }
    let (count, last) = state.guesses.entry(client.map(owner_of)).or_insert((0, now));
    *count = if now - *last < MEMORY { count.saturating_add(1) } else { 1 };
    *last = now;
    if *count >= FREE_GUESSES {
        SLOWING_UNTIL.store(unix_time() + MEMORY.as_secs(), Relaxed);
    }
}

/// Resumes `waiter` on another thread when its turn comes.
pub fn wait(client: Option<IpAddr>, waiter: Box<dyn Waiter>) {
    let (mut state, address) = (lock(), client.map(owner_of));
    if state.lines.iter().map(|line| line.waiting.len()).sum::<usize>() >= MOST_WAITING {
        let longest = state.lines.iter_mut().max_by_key(|line| line.waiting.len());
        let oldest = longest.and_then(|line| line.waiting.pop_front());
        oldest
            .into_iter()
            .for_each(|(_, waiter)| waiter.refuse(Status::TOO_MANY_REQUESTS, TOO_MANY));
    }
    let entry = (Instant::now(), waiter);
    match state.lines.iter_mut().find(|line| line.address == address) {
        Some(line) => line.waiting.push_back(entry),
        None => {
            state.lines.push_back(Line { address, waiting: [entry].into(), is_checking: false })
        }
    }
    CHANGED.notify_one();
    if state.threads < THREADS {
        state.threads += 1;
        drop(state);
        POOL.run(serve);
    }
}

/// Runs until nobody waits.
fn serve() {
    let mut state = lock();
    loop {
        let now = Instant::now();
        state.weed(now);
        let turns = state.lines.iter().enumerate().filter(|(_, line)| !line.is_checking);
        let turns = turns
            .map(|(index, line)| (state.next_turn(line.address).unwrap_or(now).max(now), index));
        let Some((turn, index)) = turns.min() else { return state.threads -= 1 };
        if turn > now {
            state =
                CHANGED.wait_timeout(state, turn - now).unwrap_or_else(PoisonError::into_inner).0;
            continue;
        }
        let mut line = state.lines.remove(index).expect("it was just found");
        let (address, (_, waiter)) =
            (line.address, line.waiting.pop_back().expect("idle lines are weeded"));
        state.lines.push_back(Line { is_checking: true, ..line });
        drop(state);
        waiter.resume(None);
        state = lock();
        state
            .lines
            .iter_mut()
            .filter(|line| line.address == address)
            .for_each(|line| line.is_checking = false);
    }
}

impl State {
    /// `None` if the address is not being slowed.
    fn next_turn(&self, address: Address) -> Option<Instant> {
        let &(count, last) = self.guesses.get(&address)?;
        (count >= FREE_GUESSES && last.elapsed() < MEMORY).then(|| last + PENALTY)
    }

    /// Refuses the requests that are abandoned or overdue.
    fn weed(&mut self, now: Instant) {
        for line in &mut self.lines {
            for (since, waiter) in std::mem::take(&mut line.waiting) {
                if waiter.is_abandoned() || now - since > LONGEST_WAIT {
                    waiter.refuse(Status::TOO_MANY_REQUESTS, TOO_MANY);
                } else {
                    line.waiting.push_back((since, waiter));
                }
            }
        }
        self.lines.retain(|line| line.is_checking || !line.waiting.is_empty());
    }
}

fn lock() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}
