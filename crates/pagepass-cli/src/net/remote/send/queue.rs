//! The files that have been offered and not settled, and the jobs on them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use foldhash::HashMap;
use rustix::process::{Resource, getrlimit};

use super::FarDir;
use crate::fs::transfer::data::{Pieces, Source};
use crate::fs::transfer::entry::Entry;
use crate::fs::transfer::walk::Folder;
use crate::net::remote::delta::Signature;
use crate::net::remote::frames::MAX_OFFERS;
use crate::net::wire::Malformed;

/// Files up to this size are read into memory, so they need no confirmation that they did not change.
pub const SMALL: u64 = 64 << 10;
/// A larger file counts as up to this many small ones, since both ends hold it open.
const HEAVIEST: u64 = 64;
/// And as one more for so many bytes of an old file's sums, which bounds those at about 32 MiB.
const SUMS_PER_WEIGHT: u64 = 8 << 10;
/// A worker takes this many small files at once, which mostly keeps it in a directory of its own.
const HANDFUL: usize = 96;

pub struct Outgoing {
    pub id: u64,
    pub folder: Arc<Folder<FarDir>>,
    pub entry: Entry,
    /// Opened by the first job that needs it.
    pub source: OnceLock<Source>,
    pub pieces: Mutex<Option<Pieces>>,
    /// It has failed at one end or the other, or is settled.
    pub is_over: AtomicBool,
    pub is_counted: AtomicBool,
    /// The bytes that the progress bar has yet to get.
    pub unaccounted: AtomicU64,
    may_get_sums: bool,
}

impl Outgoing {
    pub fn new(id: u64, folder: Arc<Folder<FarDir>>, entry: Entry, may_get_sums: bool) -> Self {
        Self {
            id,
            folder,
            may_get_sums,
            unaccounted: entry.meta.size.into(),
            entry,
            source: OnceLock::new(),
            pieces: Mutex::default(),
            is_over: false.into(),
            is_counted: false.into(),
        }
    }

    pub fn is_small(&self) -> bool {
        self.entry.meta.size <= SMALL && self.entry.meta.kind().is_file()
    }

    fn weight(&self) -> usize {
        let size = self.entry.meta.size;
        let sums = if self.may_get_sums { Signature::size_for(size) / SUMS_PER_WEIGHT } else { 0 };
        ((1 + size / (SMALL / 4)).min(HEAVIEST) + sums) as usize
    }
}

pub enum Job {
    /// The receiver has a file of this size: send the hash.
    Compare,
    Send(Vec<Range<u64>>),
    /// Send what differs from an old file, from this offset on. `true` if it is changed in place.
    Delta(Signature, u64, bool),
    /// Take pieces of a file that another worker has begun.
    Help,
    /// The receiver has stored every byte: say whether the source has changed.
    Confirm,
}

pub struct Queue {
    state: Mutex<State>,
    /// The most weight on offer: enough to fill a long link, and within the descriptor limit.
    pub window: usize,
    has_jobs: Condvar,
    has_room: Condvar,
}

#[derive(Default)]
struct State {
    files: HashMap<u64, Arc<Outgoing>>,
    weight: usize,
    jobs: VecDeque<(Arc<Outgoing>, Job)>,
    is_closed: bool,
}

impl Queue {
    pub fn new() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let window = (descriptors / 4).min(MAX_OFFERS as u64) as usize;
        Self { state: Mutex::default(), window, has_jobs: Condvar::new(), has_room: Condvar::new() }
    }

    /// Adds a file. If there is no room, calls `flush` and waits until there is plenty.
    pub fn offer(&self, file: Outgoing, flush: impl FnOnce()) {
        let mut state = self.state.lock().unwrap();
        if state.weight >= self.window {
            drop(state);
            flush();
            let is_full = |state: &mut State| !self.has_plenty(state) && !state.is_closed;
            state = self.has_room.wait_while(self.state.lock().unwrap(), is_full).unwrap();
        }
        state.weight += file.weight();
        state.files.insert(file.id, Arc::new(file));
    }

    fn has_plenty(&self, state: &State) -> bool {
        state.weight <= self.window * 3 / 4
    }

    pub fn get(&self, id: u64) -> Result<Arc<Outgoing>, Malformed> {
        self.state.lock().unwrap().files.get(&id).cloned().ok_or(Malformed)
    }

    /// Forgets a file, after a last look at it.
    pub fn settle(&self, id: u64, look: impl FnOnce(&Outgoing)) -> Result<(), Malformed> {
        let mut state = self.state.lock().unwrap();
        let file = state.files.remove(&id).ok_or(Malformed)?;
        file.is_over.store(true, Relaxed);
        look(&file);
        state.weight -= file.weight();
        // Under the lock, so that whoever finds the queue empty finds its directory left too.
        drop(file);
        Ok(())
    }

    pub fn push_back(&self, file: Arc<Outgoing>, job: Job) {
        self.state.lock().unwrap().jobs.push_back((file, job));
    }

    pub fn push_front(&self, file: Arc<Outgoing>, job: Job) {
        self.state.lock().unwrap().jobs.push_front((file, job));
    }

    /// Wakes whoever can go on. Nothing else does, so that a batch costs one wake-up.
    pub fn wake(&self) {
        let state = self.state.lock().unwrap();
        if !state.jobs.is_empty() {
            self.has_jobs.notify_one();
        }
        if self.has_plenty(&state) {
            self.has_room.notify_one();
        }
    }

    /// One large job or a handful of small ones. With `wait`, none only once the queue is closed.
    pub fn take(&self, wait: bool) -> Vec<(Arc<Outgoing>, Job)> {
        let is_idle = |state: &mut State| wait && state.jobs.is_empty() && !state.is_closed;
        let mut state = self.has_jobs.wait_while(self.state.lock().unwrap(), is_idle).unwrap();
        let small = state.jobs.iter().take(HANDFUL).take_while(|(file, _)| file.is_small()).count();
        let count = small.max(1).min(state.jobs.len());
        if count < state.jobs.len() {
            self.has_jobs.notify_one();
        }
        state.jobs.drain(..count).collect()
    }

    pub fn wait_until_empty(&self) {
        let is_busy = |state: &mut State| !state.files.is_empty() && !state.is_closed;
        drop(self.has_room.wait_while(self.state.lock().unwrap(), is_busy));
    }

    /// Ends all waiting, for good.
    pub fn close(&self) {
        let mut state = self.state.lock().unwrap();
        state.is_closed = true;
        state.jobs.clear();
        self.has_jobs.notify_all();
        self.has_room.notify_all();
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().unwrap().is_closed
    }
}
