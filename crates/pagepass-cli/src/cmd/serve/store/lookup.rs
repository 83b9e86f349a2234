//! Finding a request's entry: among the hot ones, in the index, or on the disk.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pagepass_http::Field;
use quick_cache::Weighter;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::entry::{Entry, Stored, select};
use super::flight::{Advice, Flight, Waiter};
use super::folder::shard_of;
use super::index::Key;
use super::{FlightKey, Pinned, Stamp, Store, epoch_of};
use crate::base::machine::unix_time;
use crate::cmd::serve::halt::{Lane, WouldBlock};
use crate::cmd::serve::root::Patience;

/// How long requests do not wait for each other after a response that was not for sharing.
const PASS_SECONDS: u64 = 120;

pub type HotCache = quick_cache::sync::Cache<Key, Hot, Weight>;

#[derive(Clone)]
pub enum Hot {
    Entry(Arc<Entry>),
    /// Under the base key of a URL that varies by these names.
    Varies(Arc<[u8]>),
}

/// Memory, with an open file counted as this much.
#[derive(Clone)]
pub struct Weight(u64);

pub struct Found {
    pub key: Key,
    pub entry: Option<Arc<Entry>>,
}

/// What a request does that the store cannot answer.
pub enum Turn {
    Wait(Waiter),
    Ask(Leave),
}

/// Leave to ask the origin. When it is dropped, those who wait for it get its advice.
pub struct Leave {
    pub(super) store: &'static Store,
    pub(super) key: FlightKey,
    pub(super) stamp: Stamp,
    pub(super) flight: Option<Arc<Flight>>,
    pub(super) advice: Advice,
    /// The last response was not for sharing.
    pub expects_pass: bool,
}

pub fn hot_cache(memory: u64, descriptors: usize) -> HotCache {
    let weight = Weight(memory / descriptors.max(1) as u64);
    HotCache::with_weighter((memory >> 13) as usize + 1, memory, weight)
}

impl Weighter<Key, Hot> for Weight {
    fn weight(&self, _: &Key, hot: &Hot) -> u64 {
        let Hot::Entry(entry) = hot else { return 256 };
        let body =
            if let Stored::Inline(bytes) = &entry.body { bytes.len() as u64 } else { self.0 };
        body + (640 + entry.meta.name.len() + 3 * entry.meta.lines.len()) as u64
    }
}

impl Store {
    /// Starts the name of an object in `name`. The caller adds what tells its host.
    pub fn begin_name(site: &str, target: &[u8], name: &mut Vec<u8>) {
        name.clear();
        for part in [site.as_bytes(), b"\n", target, b"\n"] {
            name.extend_from_slice(part);
        }
    }

    pub(super) fn key_of(&self, name: &[u8]) -> Key {
        let (url, host) = name.split_at(memchr::memrchr(b'\n', name).unwrap_or(0));
        let hash = |bytes| xxh3_64_with_seed(bytes, self.folder.seed);
        Key { url: hash(url), host: hash(host) as u32, variant: 0 }
    }

    pub fn find(
        &self,
        name: &[u8],
        fields: &[Field<'_>],
        patience: Patience,
    ) -> Result<Found, WouldBlock> {
        let base = self.key_of(name);
        let found = |key, entry: Option<Arc<Entry>>| Found {
            key,
            entry: entry.filter(|entry| entry.answers(name, fields)),
        };
        let names = match self.hot.get(&base) {
            Some(Hot::Entry(entry)) => return Ok(found(base, Some(entry))),
            Some(Hot::Varies(names)) => names,
            None => match self.any_variant(base, patience)? {
                Some(entry) if !entry.vary.is_empty() => Arc::clone(&entry.vary),
                entry => return Ok(found(base, entry)),
            },
        };
        let (key, _) = select(base, &names, fields);
        Ok(found(key, self.get(key, patience)?))
    }

    /// Counts a use, which protects the entry from eviction.
    pub fn touch(&self, entry: &Entry, now: u64) {
        if entry.touched.load(Relaxed) != now {
            entry.touched.store(now, Relaxed);
            self.lock().index.touch(entry.key);
        }
    }

    /// Joins the request for `found` that is under way, or begins one. `None` if the store has changed
    /// since it was looked in, and so it should be again.
    pub fn take_turn(
        &'static self,
        found: &Found,
        has_credentials: bool,
        may_share: bool,
    ) -> Option<Turn> {
        let key = (found.key, has_credentials);
        let expects_pass = self.passes.get(&key).is_some_and(|at| unix_time() < at + PASS_SECONDS);
        let mut state = self.lock();
        let stamp = state.stamp(found.key.url);
        let mut flight = None;
        if may_share && !expects_pass {
            let pinned = state.pinned.get(&found.key).map(|pinned| Arc::as_ptr(&pinned.entry));
            match state.flights.get(&key) {
                Some((flight, since)) if *since == stamp => {
                    return Some(Turn::Wait(Waiter::new(Arc::clone(flight))));
                }
                _ if pinned.is_some() && pinned != found.entry.as_ref().map(Arc::as_ptr) => {
                    return None;
                }
                _ => state.flights.insert(key, (Arc::clone(flight.insert(Arc::default())), stamp)),
            };
        }
        Some(Turn::Ask(Leave {
            store: self,
            key,
            stamp,
            flight,
            advice: Advice::Look,
            expects_pass,
        }))
    }

    fn any_variant(&self, base: Key, patience: Patience) -> Result<Option<Arc<Entry>>, WouldBlock> {
        let mut state = self.lock();
        if !state.is_scanned[usize::from(shard_of(base.url))] {
            drop(state);
            (patience == Patience::Wait).then(|| self.scan(shard_of(base.url))).ok_or(ON_DISK)?;
            state = self.lock();
        }
        let first = state.index.keys_from(base).next().filter(|key| key.base() == base);
        let changes = state.changes[epoch_of(base.url)];
        drop(state);
        let entry = first.map_or(Ok(None), |key| self.get(key, patience))?;
        if let Some(entry) = entry.as_ref().filter(|entry| !entry.vary.is_empty())
            && let state = self.lock()
            && state.changes[epoch_of(base.url)] == changes
        {
            self.hot.insert(base, Hot::Varies(Arc::clone(&entry.vary)));
        }
        Ok(entry)
    }

    pub(super) fn get(
        &self,
        key: Key,
        patience: Patience,
    ) -> Result<Option<Arc<Entry>>, WouldBlock> {
        if let Some(Hot::Entry(entry)) = self.hot.get(&key) {
            return Ok(Some(entry));
        }
        // The record may change while it is read. That seldom happens twice.
        for _ in 0..4 {
            let state = self.lock();
            if let Some(pinned) = state.pinned.get(&key) {
                return Ok(Some(Arc::clone(&pinned.entry)));
            } else if state.index.body(key).is_none() {
                break;
            } else if patience != Patience::Wait {
                return Err(ON_DISK);
            }
            let changes = state.changes[epoch_of(key.url)];
            drop(state);
            let loaded = Entry::load(&self.folder, key);
            let mut state = self.lock();
            if state.changes[epoch_of(key.url)] != changes || state.pinned.contains_key(&key) {
                continue;
            }
            let is_listed = |entry: &Entry| state.index.body(key) == Some(entry.body_id());
            match loaded {
                Ok(entry) if is_listed(&entry) && !state.purges.covers(&entry.meta) => {
                    match entry.object() {
                        Some(_) => {
                            _ = state
                                .pinned
                                .insert(key, Pinned { entry: Arc::clone(&entry), ticket: None })
                        }
                        None => self.hot.insert(key, Hot::Entry(Arc::clone(&entry))),
                    }
                    return Ok(Some(entry));
                }
                Err(error)
                    if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) =>
                {
                    self.unlist(&mut state, key);
                    drop(state);
                    self.report("read an object", error);
                }
                _ => self.unlist(&mut state, key),
            }
            break;
        }
        Ok(None)
    }
}

const ON_DISK: WouldBlock = WouldBlock(Lane::Disk);

impl Drop for Leave {
    fn drop(&mut self) {
        let Some(flight) = &self.flight else { return };
        let mut state = self.store.lock();
        if state.flights.get(&self.key).is_some_and(|(listed, _)| Arc::ptr_eq(listed, flight)) {
            state.flights.remove(&self.key);
        }
        drop(state);
        flight.land(self.advice);
    }
}
