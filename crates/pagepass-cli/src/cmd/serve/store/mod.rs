//! `--store`: a shared HTTP cache on a disk, in front of the upstreams.
//!
//! The handler looks a request up in the [`Store`], and answers from the [`Entry`] if it may. If
//! not, it gives the gateway an [`Errand`]: to wait for another client's request, or to make one as
//! a `Lead`. A response that may be kept becomes an entry at once, and the handler runs again to
//! answer from it. Its body is left to a `Fill`, which belongs to no client.
//!
//! One lock guards the index. It is never held over a disk's work, and a hit does not take it.

mod entry;
mod errand;
mod fetch;
mod fill;
mod flight;
mod folder;
mod index;
mod keeper;
mod lead;
mod lookup;
mod object;
mod purge;
mod reader;
mod record;
mod tasks;

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

pub use self::entry::{Entry, Stored};
pub use self::errand::{Attempt, Errand, Landing, Progress};
pub use self::fetch::Source;
pub use self::flight::Advice;
use self::flight::Flight;
use self::folder::Folder;
use self::index::{Index, Key};
use self::keeper::Chore;
pub use self::lead::{Plan, Question};
pub use self::lookup::{Found, Turn};
use self::lookup::{Hot, HotCache};
use self::object::Object;
use self::purge::Purges;
pub use self::reader::Reader;
use self::tasks::Orders;
pub use self::tasks::{LANE, Tasks};
use crate::base::failure::Failure;
use crate::daemon::log::errors;
use crate::daemon::metrics::Page;

/// The counters that URLs share, by which a race with an invalidation or a change is noticed.
const EPOCHS: usize = 4096;
/// While this many records wait to be written, nothing new is stored.
const MOST_UNSAVED: usize = 2048;
/// How long nothing new is stored after the disk has failed.
const PAUSE: Duration = Duration::from_secs(2);

/// It lives as long as the process.
pub struct Store {
    folder: Folder,
    hot: HotCache,
    /// The flights whose responses were lately not for sharing, and when.
    passes: quick_cache::sync::Cache<FlightKey, u64>,
    state: Mutex<State>,
    /// Tells the keeper of chores.
    work: Condvar,
    /// Held while a shard is read into the index.
    scans: [Mutex<()>; 256],
    /// Held while the file of purges is written.
    purging: Mutex<()>,
    orders: Orders,
    fetched: AtomicU64,
    evicted: AtomicU64,
    faults: AtomicU64,
}

/// With whether the requests have credentials, since that changes what may be shared.
type FlightKey = (Key, bool);

struct State {
    index: Index,
    /// Entries that are newer than their records, or whose bodies may grow.
    pinned: HashMap<Key, Pinned>,
    flights: HashMap<FlightKey, (Arc<Flight>, Stamp)>,
    chores: VecDeque<Chore>,
    /// The chores that save a record.
    unsaved: usize,
    /// The bodies that are being synced, or were and have no record queued yet.
    syncing: usize,
    tickets: u64,
    is_scanned: [bool; 256],
    /// URLs that were invalidated before their shard was scanned.
    doomed: HashSet<u64>,
    invalidations: Vec<u32>,
    changes: Vec<u32>,
    purges: Purges,
    size: u64,
    /// What the disk's free space allows.
    ceiling: u64,
    paused_until: Instant,
}

struct Pinned {
    entry: Arc<Entry>,
    /// Of the chore that will save it, if one is due.
    ticket: Option<u64>,
}

/// Taken before the origin is asked. If it has moved since, the response may be from before a write.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    invalidations: u32,
    era: u64,
}

impl Store {
    /// What [`open`](Self::open) would refuse, with no effect.
    pub fn check(path: &Path) -> Result<(), Failure> {
        Folder::check(path).map(drop)
    }

    /// It can be used at once. It keeps objects at hand in `memory` bytes and `descriptors` files.
    pub fn open(
        path: &Path,
        size: Option<u64>,
        memory: u64,
        descriptors: usize,
    ) -> Result<&'static Self, Failure> {
        let folder = Folder::open(path)?;
        let state = State {
            index: Index::new(),
            pinned: HashMap::default(),
            flights: HashMap::default(),
            chores: VecDeque::new(),
            unsaved: 0,
            syncing: 0,
            tickets: 0,
            is_scanned: [false; 256],
            doomed: HashSet::default(),
            invalidations: vec![0; EPOCHS],
            changes: vec![0; EPOCHS],
            purges: Purges::read(&folder)?,
            size: 0,
            ceiling: u64::MAX,
            paused_until: Instant::now(),
        };
        let store: &Self = Box::leak(Box::new(Self {
            folder,
            hot: lookup::hot_cache(memory, descriptors),
            passes: quick_cache::sync::Cache::new(16_384),
            state: Mutex::new(state),
            work: Condvar::new(),
            scans: std::array::from_fn(|_| Mutex::default()),
            purging: Mutex::default(),
            orders: Orders::default(),
            fetched: AtomicU64::new(0),
            evicted: AtomicU64::new(0),
            faults: AtomicU64::new(0),
        }));
        store.set_size(size);
        store
            .start_keeper()
            .map_err(|error| Failure::cannot("start the store's threads", error))?;
        Ok(store)
    }

    /// With `None`, a quarter of the disk.
    pub fn set_size(&self, size: Option<u64>) {
        let total = || self.folder.space().ok().map(|space| space.total).filter(|&it| it > 0);
        let size = size.unwrap_or_else(|| total().map_or(10 << 30, |total| total / 4));
        self.lock().size = size;
    }

    pub fn size(&self) -> u64 {
        self.lock().size
    }

    pub fn render(&self, page: &mut Page) {
        let state = self.lock();
        let is_unsettled = |it: &&Pinned| {
            it.ticket.is_some()
                || it.entry.object().is_some_and(|it| it.synced() != it.file.ranges())
        };
        let unsaved = state.pinned.values().filter(is_unsettled).count().max(state.syncing);
        let gauges = [
            ("serve_store_objects", "Objects in the store.", state.index.len() as u64),
            ("serve_store_bytes", "The room that they take.", state.index.bytes()),
            ("serve_store_limit_bytes", "The room that they may take.", state.limit()),
            ("serve_store_unsaved_objects", "Those that are not all on the disk.", unsaved as u64),
        ];
        drop(state);
        for (name, help, value) in gauges {
            page.gauge(name, help).sample(&[], value);
        }
        for (name, help, counter) in [
            ("serve_store_fetched_bytes_total", "Bytes fetched for the store.", &self.fetched),
            ("serve_store_evictions_total", "Objects removed to make room.", &self.evicted),
            ("serve_store_faults_total", "Failures of the store's disk.", &self.faults),
        ] {
            page.counter(name, help).sample(&[], counter.load(Relaxed));
        }
    }

    /// Whether a new object of `size` bytes would be taken. One may fill half of the store.
    fn admits(&self, size: u64) -> bool {
        let state = self.lock();
        size < state.limit() / 2
            && state.unsaved < MOST_UNSAVED
            && Instant::now() >= state.paused_until
    }

    /// Lists `entry` in the place of any other, unless its URL has been invalidated since `stamp`.
    /// One that only `renews` another is listed only while their body is.
    fn insert(&self, entry: &Arc<Entry>, stamp: Stamp, renews: bool) -> bool {
        let (key, body, state) = (entry.key, entry.body_id(), &mut *self.lock());
        let former = state.index.body(key);
        if state.stamp(key.url) != stamp || (renews && former != Some(body)) {
            return false;
        }
        // Variants by other names could no longer be found.
        let first = state.index.keys_from(key.base()).next();
        if first.is_some_and(|it| it.base() == key.base() && it.variant >> 24 != key.variant >> 24)
        {
            let others = state.index.keys_from(key.base()).take_while(|it| it.base() == key.base());
            others.collect::<Vec<_>>().into_iter().for_each(|other| self.unlist(state, other));
        }
        if let Some(former) = former.filter(|&former| former != body) {
            state.chores.push_back(Chore::Remove(key, former));
        }
        state.index.put(key, body, entry.room(0), false);
        state.pinned.insert(key, Pinned { entry: Arc::clone(entry), ticket: None });
        self.note_change(state, key);
        self.save_soon(state, key);
        self.make_room(state);
        true
    }

    /// Makes room for `len` more bytes of `object`. False if they must not be written.
    fn charge(&self, object: &Object, len: u64) -> bool {
        let state = &mut *self.lock();
        let Some(room) = state.entry_of(object).map(|entry| entry.room(len)) else { return false };
        state.index.put(object.key, object.id, room, false);
        (object.size.is_some() || room <= state.limit() / 2) && self.make_room(state)
    }

    /// Removes an object, unless another has taken its place.
    fn remove(&self, key: Key, body: index::BodyId) {
        let state = &mut *self.lock();
        if state.index.body(key) == Some(body) {
            self.unlist(state, key);
        }
    }

    fn make_room(&self, state: &mut State) -> bool {
        while state.index.bytes() > state.limit() {
            let object = |key| state.pinned.get(&key).and_then(|pinned| pinned.entry.object());
            let is_busy = |key| object(key).is_some_and(|object| object.is_being_fetched());
            let limit = state.limit();
            let Some(victim) = state.index.victim(limit, is_busy) else { return false };
            self.unlist(state, victim);
            self.evicted.fetch_add(1, Relaxed);
        }
        true
    }

    /// Those who are reading it keep its file open.
    fn unlist(&self, state: &mut State, key: Key) {
        let Some(body) = state.index.remove(key) else { return };
        state.pinned.remove(&key);
        state.chores.push_back(Chore::Remove(key, body));
        self.note_change(state, key);
        self.work.notify_one();
    }

    fn note_change(&self, state: &mut State, key: Key) {
        let changes = &mut state.changes[epoch_of(key.url)];
        *changes = changes.wrapping_add(1);
        self.hot.remove(&key);
        self.hot.remove(&key.base());
    }

    /// Tells the operator, and lets requests pass for a while.
    fn report(&self, action: &str, error: io::Error) {
        self.faults.fetch_add(1, Relaxed);
        self.lock().paused_until = Instant::now() + PAUSE;
        let action = format!("{action} in the store {}", self.folder.path.display());
        let failure =
            Failure::cannot(action, error).remedy("requests pass through; check its disk");
        errors::report("store", failure, |_| {});
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn limit(&self) -> u64 {
        self.size.min(self.ceiling)
    }

    fn stamp(&self, url: u64) -> Stamp {
        Stamp { invalidations: self.invalidations[epoch_of(url)], era: self.purges.era }
    }

    fn entry_of(&self, object: &Object) -> Option<&Arc<Entry>> {
        let entry = &self.pinned.get(&object.key)?.entry;
        (entry.body_id() == object.id).then_some(entry)
    }
}

fn epoch_of(url: u64) -> usize {
    url as usize % EPOCHS
}
