//! One worker's cache of open files, rendered fields and small bodies.
//!
//! It is never stale: the worker calls [`Cache::suspect`] whenever it receives bytes, and the next
//! lookup takes in the kernel's events first. What cannot be watched is not cached.

use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use pagepass_http::coding::Coding;
use quick_cache::unsync::DefaultLifecycle;
use quick_cache::{Equivalent, Weighter};
use rustix::io::{Errno, Result};

use super::cold::Cold;
use super::document::{Freshness, Node, is_absence, status_of, with_suffix};
use super::siblings::{Surveys, directory_of};
use super::watch::{Fact, Trail, Watcher};
use crate::cmd::serve::body::Content;
use crate::cmd::serve::halt::{Lane, WouldBlock};
use crate::cmd::serve::root::{OpenRoot, Patience};
use crate::cmd::serve::site::Site;
use crate::cmd::serve::stats::Stats;
use crate::daemon::metrics::Handle;

/// After this an entry is compared with the disk, to catch what inotify cannot see.
const EXPIRY: Duration = Duration::from_secs(1);
/// A path that was resolved this recently is taken to be in the kernel's caches still.
const WARM: Duration = Duration::from_secs(5);
/// Unused for this long, an open file is closed, so that its disk can be unmounted.
const IDLE: Duration = Duration::from_secs(30);
/// A path must be asked for this often before it is cached, since watching a file takes the system
/// calls of four misses. So a scan evicts nothing, and an even load over too many files does not
/// churn the watches. Only the first sixteenth of the cache takes a file at first sight.
const SIGHTINGS: u8 = 3;
/// Slots for recent misses.
const RECENT: usize = 1 << 14;
/// After a path could not be watched, this many misses pass before another is tried.
const BACK_OFF: u32 = 64;
/// The new watches that one path may well need: a file, its siblings, and some directories.
const WATCHES_PER_PATH: usize = 8;
/// An entry weighs its largest share of any limit, out of this. So one sum keeps all the limits.
const CAPACITY: u64 = 1 << 40;
/// What an entry takes beside its bodies, fields and path.
const OVERHEAD: usize = 768;

/// One worker's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLimits {
    pub bytes: u64,
    pub descriptors: usize,
    pub watches: usize,
}

pub struct Cache {
    entries: quick_cache::unsync::Cache<Key, Entry, ByWeight, RandomState>,
    /// By site.
    roots: Vec<Option<Rc<WatchedRoot>>>,
    surveys: foldhash::HashMap<usize, Surveys>,
    /// `None` if the user has no inotify instance left. Every request then opens its file.
    watcher: Option<Watcher>,
    limits: CacheLimits,
    suspect: bool,
    /// A fingerprint and a count for each slot.
    recent: Vec<(u16, u8)>,
    hasher: RandomState,
    back_off: u32,
    /// The watcher's epoch and the time at the last sweep.
    swept: (u64, Instant),
    stats: Handle<Stats>,
}

#[derive(Hash, PartialEq, Eq)]
struct Key(usize, Box<[u8]>);

#[derive(Hash)]
struct KeyRef<'a>(usize, &'a [u8]);

struct Entry {
    node: Node,
    facts: Box<[Rc<Fact>]>,
    /// The watcher's epoch when the facts were last seen to hold.
    epoch: u64,
    verified: Instant,
    freshness: Freshness,
    weight: u64,
    holds_files: bool,
}

struct WatchedRoot {
    open: Arc<OpenRoot>,
    /// `None` if the way to it cannot be watched. It is then used for one request only.
    trail: Option<Trail>,
    opened: Instant,
}

#[derive(Clone)]
struct ByWeight;

impl Weighter<Key, Entry> for ByWeight {
    fn weight(&self, _: &Key, entry: &Entry) -> u64 {
        entry.weight
    }
}

impl Equivalent<Key> for KeyRef<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        self.0 == key.0 && *self.1 == *key.1
    }
}

impl Cache {
    pub fn new(limits: CacheLimits, stats: Handle<Stats>) -> Self {
        let (expected, hasher) = (limits.watches.max(1), RandomState::default());
        let enabled = limits.bytes > 0 && limits.watches > 0;
        Self {
            entries: quick_cache::unsync::Cache::with(
                expected,
                CAPACITY,
                ByWeight,
                hasher.clone(),
                DefaultLifecycle::default(),
            ),
            roots: Vec::new(),
            surveys: Default::default(),
            watcher: enabled.then(|| Watcher::new(limits.watches).ok()).flatten(),
            limits,
            suspect: true,
            recent: vec![(0, 0); RECENT],
            hasher,
            back_off: 0,
            swept: (0, Instant::now()),
            stats,
        }
    }

    /// Says that a request may have arrived since the last lookup.
    pub fn suspect(&mut self) {
        self.suspect = true;
    }

    pub(super) fn find(
        &mut self,
        site: &Arc<Site>,
        path: &[u8],
        now: Instant,
        cold: &mut Option<Box<Cold>>,
    ) -> std::result::Result<Node, WouldBlock> {
        if let Some(node) = self.hit(site, path, now) {
            self.stats.cache_hits.add(1);
            return Ok(node);
        }
        self.stats.cache_misses.add(1);
        match self.miss(site, path, now, cold) {
            Ok(node) => Ok(node),
            Err(_) if cold.is_some() => Err(WouldBlock(Lane::Batch)),
            Err(errno) if is_absence(errno) => Ok(Node::Absent(status_of(errno))),
            Err(errno) => {
                if matches!(errno, Errno::MFILE | Errno::NFILE) {
                    self.shed();
                }
                Err(WouldBlock(Lane::Disk))
            }
        }
    }

    fn hit(&mut self, site: &Site, path: &[u8], now: Instant) -> Option<Node> {
        let watcher = self.watcher.as_ref()?;
        if std::mem::take(&mut self.suspect) {
            watcher.catch_up();
        }
        let (key, epoch) = (KeyRef(site.id, path), watcher.epoch());
        let mut entry = self.entries.get_mut(&key)?;
        let holds = (entry.epoch == epoch || Fact::all_hold(&entry.facts)) && !entry.is_rewritten();
        let (node, age) = (entry.node.clone(), now - entry.verified);
        if holds && age < EXPIRY {
            entry.epoch = epoch;
            return Some(node);
        }
        let last = if age < WARM { entry.freshness } else { Freshness::Same };
        drop(entry);
        let freshness =
            if holds { self.compare(site, path, &node, last, now) } else { Freshness::Changed };
        if freshness == Freshness::Changed {
            self.entries.remove(&key);
            return None;
        }
        let mut entry = self.entries.peek_mut(&key)?;
        (entry.epoch, entry.verified, entry.freshness) = (epoch, now, freshness);
        Some(node)
    }

    fn compare(
        &mut self,
        site: &Site,
        path: &[u8],
        node: &Node,
        last: Freshness,
        now: Instant,
    ) -> Freshness {
        let Ok(root) = self.root(site, now) else { return Freshness::Changed };
        if let Node::File(document) = node {
            return document.compare(&root.open, site.inside(path), last);
        }
        match (node, Node::find(&root.open, site, path, Patience::Never)) {
            (Node::Directory, Ok(Node::Directory)) => Freshness::Same,
            (Node::Absent(was), Ok(Node::Absent(is))) if *was == is => Freshness::Same,
            _ => Freshness::Changed,
        }
    }

    fn miss(
        &mut self,
        site: &Arc<Site>,
        path: &[u8],
        now: Instant,
        cold: &mut Option<Box<Cold>>,
    ) -> Result<Node> {
        let sightings = self.sight(site, path);
        let patience = if sightings > 1 { Patience::Warm } else { Patience::Never };
        let root = self.root(site, now)?;
        let codings = self.codings(site, path);
        let found = Node::find_among(codings, &root.open, site, path, patience);
        // The kernel remembers no sibling's absence until it has been asked, so a file that is in
        // memory may still be put off for those.
        let exists = || match &found {
            Ok(node) => matches!(node, Node::File(_)),
            Err(_) => root.open.is_at_hand(directory_of(site.inside(path))),
        };
        if let (Some(watcher), Some(trail)) = (&self.watcher, &root.trail)
            && !codings.is_empty()
            && exists()
        {
            self.surveys.entry(site.id).or_default().count(site.inside(path), watcher, trail, now);
        }
        if matches!(found, Err(Errno::AGAIN)) {
            *cold = Some(Cold::new(site, path, &root.open, codings));
        }
        let node = found?;
        let is_welcome = matches!(node, Node::File(_)) && self.entries.weight() < CAPACITY / 16;
        self.back_off = self.back_off.saturating_sub(1);
        if self.back_off == 0 && (is_welcome || sightings >= SIGHTINGS) {
            match self.watched(&root, site, path, &node, now) {
                Some(entry) => self.entries.insert(Key(site.id, path.into()), entry),
                None if sightings >= SIGHTINGS && self.free_watches() => {}
                None => self.back_off = BACK_OFF,
            }
        }
        Ok(node)
    }

    /// Directories' watches are shared, so no entry's weight has them all, and the watches can run
    /// out before the cache is full. This then evicts a little. Returns whether it did.
    fn free_watches(&mut self) -> bool {
        let in_use = self.watcher.as_ref().map_or(0, Watcher::watches);
        if in_use + WATCHES_PER_PATH <= self.limits.watches {
            return false;
        }
        // Surveys hold watches too. They go last, since each costs the reading of a directory.
        if self.entries.is_empty() {
            return !std::mem::take(&mut self.surveys).is_empty();
        }
        let before = self.entries.len();
        self.entries.set_capacity(self.entries.weight() / 32 * 31);
        self.entries.set_capacity(CAPACITY);
        self.entries.len() < before
    }

    /// The siblings to look for: none where the directory is known to have none.
    fn codings(&self, site: &Site, path: &[u8]) -> &'static [Coding] {
        let are_ruled_out = |surveys: &Surveys| surveys.rule_out(site.inside(path));
        match site.precompressed && !self.surveys.get(&site.id).is_some_and(are_ruled_out) {
            true => &Coding::ALL,
            false => &[],
        }
    }

    /// Counts a miss, and returns how many this path has had lately.
    fn sight(&mut self, site: &Site, path: &[u8]) -> u8 {
        let hash = self.hasher.hash_one(KeyRef(site.id, path));
        let (slot, fingerprint) = (&mut self.recent[hash as usize % RECENT], (hash >> 48) as u16);
        *slot = (fingerprint, if slot.0 == fingerprint { slot.1.saturating_add(1) } else { 1 });
        slot.1
    }

    /// Watches the way to `path`, and only then looks it up for keeps. The earlier lookup, `seen`,
    /// showed that the way is in the kernel's caches, and which siblings there are to watch.
    fn watched(
        &self,
        root: &WatchedRoot,
        site: &Site,
        path: &[u8],
        seen: &Node,
        now: Instant,
    ) -> Option<Entry> {
        let (watcher, start) = (self.watcher.as_ref()?, root.trail.as_ref()?);
        let codings = |node: &Node| match node {
            Node::File(document) => document.codings_on_disk().map(Some).chain([None]).collect(),
            _ => vec![None],
        };
        let (watches_before, mut facts) = (watcher.watches(), Vec::new());
        for coding in codings(seen) {
            let mut trail = start.clone();
            with_suffix(site.inside(path), coding, |name| {
                watcher.follow(&mut trail, Path::new(OsStr::from_bytes(name)))
            })
            .ok()?;
            facts.append(&mut trail.facts);
        }
        facts.sort_by_key(Rc::as_ptr);
        facts.dedup_by_key(|fact| Rc::as_ptr(fact));
        let node =
            Node::find_among(self.codings(site, path), &root.open, site, path, Patience::Warm).ok();
        let node = node.filter(|node| codings(node) == codings(seen))?;

        let (mut bytes, mut files) = (OVERHEAD + path.len(), 0);
        if let Node::File(document) = &node {
            for (_, variant) in document.variants() {
                bytes += 2 * variant.fields.text.len();
                match &variant.content {
                    Content::Memory(body) => bytes += body.len(),
                    Content::File(_) => files += 1,
                }
            }
        }
        let share = |used: usize, limit: u64| used as u64 * (CAPACITY / limit.max(1));
        // Directories' watches are shared and outlive their first entry, so leave them room.
        let watches = share(watcher.watches() - watches_before, self.limits.watches as u64) / 7 * 8;
        let weight = watches
            .max(share(bytes, self.limits.bytes))
            .max(share(files, self.limits.descriptors as u64));
        Some(Entry {
            node,
            facts: facts.into(),
            epoch: watcher.epoch(),
            verified: now,
            freshness: Freshness::Same,
            weight: weight.max(1),
            holds_files: files > 0,
        })
    }

    fn root(&mut self, site: &Site, now: Instant) -> Result<Rc<WatchedRoot>> {
        if self.roots.len() <= site.id {
            self.roots.resize(site.id + 1, None);
        }
        let known = self.roots[site.id].take().filter(|root| now - root.opened < EXPIRY);
        let root = match known.as_ref().map(|root| (root, &root.trail)) {
            Some((root, Some(trail))) if Fact::all_hold(&trail.facts) => Rc::clone(root),
            // Watching it failed a moment ago, so do not try again yet.
            Some((root, None)) => Rc::new(WatchedRoot {
                open: site.root.open(Patience::Never)?.into(),
                trail: None,
                opened: root.opened,
            }),
            _ => {
                site.root.open(Patience::Never)?;
                let mut trail = Trail::default();
                let watched = self
                    .watcher
                    .as_ref()
                    .is_some_and(|watcher| watcher.follow(&mut trail, &site.root.path).is_ok());
                Rc::new(WatchedRoot {
                    open: site.root.open(Patience::Never)?.into(),
                    trail: watched.then_some(trail),
                    opened: now,
                })
            }
        };
        Ok(Rc::clone(self.roots[site.id].insert(root)))
    }

    /// Lets go of files that were deleted or have not been asked for, even when no request comes.
    pub fn sweep(&mut self, now: Instant) {
        self.roots.iter_mut().for_each(|root| drop(root.take_if(|root| now - root.opened >= IDLE)));
        let Some(watcher) = &self.watcher else { return };
        watcher.catch_up();
        let (epoch, when) = self.swept;
        if now - when >= if epoch == watcher.epoch() { IDLE } else { 2 * EXPIRY } {
            self.swept = (watcher.epoch(), now);
            self.entries.retain(|_, entry| {
                !entry.holds_files || (now - entry.verified < IDLE && Fact::all_hold(&entry.facts))
            });
        }
        self.stats.cache_entries.set(self.entries.len() as u64);
        self.stats.cache_watches.set(watcher.watches() as u64);
    }

    /// Closes the cached files. Returns whether there were any.
    pub fn shed(&mut self) -> bool {
        let before = self.entries.len();
        self.entries.retain(|_, entry| !entry.holds_files);
        self.entries.len() < before
    }
}

impl Entry {
    fn is_rewritten(&self) -> bool {
        let rewritten = |(_, variant): (_, &super::Variant)| matches!(&variant.content, Content::File(file) if file.is_rewritten());
        self.holds_files
            && matches!(&self.node, Node::File(document) if document.variants().any(rewritten))
    }
}
