//! Removing objects by URL or by prefix.
//!
//! The index holds no URLs, so a prefix is first written down, which hides its objects at once and
//! across restarts. A sweep then reads every record, removes those objects, and forgets the prefix.

use std::io::{self, ErrorKind};
use std::sync::{LazyLock, PoisonError};

use pagepass_http::path;
use serde::{Deserialize, Serialize};

use super::folder::{Folder, shard_of};
use super::index::Key;
use super::keeper::Chore;
use super::record::{self, Meta};
use super::{Store, epoch_of};
use crate::base::failure::Failure;
use crate::daemon::reactor::Pool;

const FILE: &str = "purges";
/// The most prefixes that may wait for a sweep.
const MOST_PREFIXES: usize = 1024;

static SWEEPER: LazyLock<Pool> = LazyLock::new(|| Pool::new("store-sweep", 1));

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Purges {
    /// How many there have ever been.
    pub era: u64,
    prefixes: Vec<Prefix>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Prefix {
    /// It covers the objects of earlier eras.
    era: u64,
    site: String,
    /// Decoded.
    path: Vec<u8>,
}

impl Purges {
    pub fn read(folder: &Folder) -> Result<Self, Failure> {
        let path = folder.path.join(FILE);
        match std::fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => read.map_err(|error| {
                Failure::cannot(format_args!("read {}", path.display()), error)
                    .remedy("empty the store's folder")
            }),
        }
    }

    pub fn covers(&self, meta: &Meta) -> bool {
        let mut later = self.prefixes.iter().filter(|prefix| meta.era < prefix.era).peekable();
        let (mut parts, mut decoded) = (meta.name.split(|&byte| byte == b'\n'), Vec::new());
        let (site, target) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let raw = target.split(|&byte| byte == b'?').next().unwrap_or_default();
        later.peek().is_some()
            && path::decode(raw, &mut decoded).is_ok()
            && later
                .any(|prefix| prefix.site.as_bytes() == site && decoded.starts_with(&prefix.path))
    }
}

impl Store {
    /// Removes every variant of a site's `target`, for all hosts. Returns how many
    /// were known. Requests that are under way for it will not be stored.
    pub(super) fn invalidate(&self, site: &str, target: &[u8]) -> usize {
        let mut name = Vec::new();
        Self::begin_name(site, target, &mut name);
        let (url, state) = (self.key_of(&name).url, &mut *self.lock());
        let count = &mut state.invalidations[epoch_of(url)];
        *count = count.wrapping_add(1);
        if !state.is_scanned[usize::from(shard_of(url))] {
            state.doomed.insert(url);
        }
        let keys = state.index.keys_from(Key { url, ..Key::default() });
        let keys: Vec<_> = keys.take_while(|key| key.url == url).collect();
        keys.iter().for_each(|&key| self.unlist(state, key));
        if !keys.is_empty() {
            state.chores.push_back(Chore::Sync(shard_of(url)));
        }
        keys.len()
    }

    /// As [`invalidate`](Self::invalidate), and returns once that is on the disk. Blocks.
    pub fn purge(&self, site: &str, target: &[u8]) -> usize {
        let mut name = Vec::new();
        Self::begin_name(site, target, &mut name);
        self.scan(shard_of(self.key_of(&name).url));
        let count = self.invalidate(site, target);
        self.finish_chores();
        count
    }

    /// Removes what a site has under a decoded `path`. False if too many purges are waiting. Blocks.
    pub fn purge_prefix(&'static self, site: &str, path: &[u8]) -> io::Result<bool> {
        let _turn = self.purging.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = self.lock();
        if state.purges.prefixes.len() >= MOST_PREFIXES {
            return Ok(false);
        }
        let era = state.purges.era + 1;
        state.purges.era = era;
        state.purges.prefixes.push(Prefix { era, site: site.into(), path: path.into() });
        let covered = state.pinned.iter().filter(|(_, it)| state.purges.covers(&it.entry.meta));
        let covered: Vec<_> = covered.map(|(key, _)| *key).collect();
        covered.into_iter().for_each(|key| self.unlist(&mut state, key));
        let purges = state.purges.clone();
        self.hot.retain(|_, hot| !matches!(hot, super::Hot::Entry(it) if purges.covers(&it.meta)));
        drop(state);
        SWEEPER.run(move || self.sweep_purged());
        self.folder.replace(FILE, &serde_json::to_vec(&purges)?).map(|()| true)
    }

    /// Blocks for as long as it takes to read every record.
    pub(super) fn sweep_purged(&self) {
        let purges = self.lock().purges.clone();
        if !purges.prefixes.is_empty() {
            self.sweep(&purges).unwrap_or_else(|error| self.report("finish a purge", error));
        }
    }

    fn sweep(&self, purges: &Purges) -> io::Result<()> {
        for shard in 0..=u8::MAX {
            self.scan(shard);
            let state = self.lock();
            let keys = state.index.keys_from(Key { url: u64::from(shard) << 56, ..Key::default() });
            let keys: Vec<_> = keys.take_while(|key| shard_of(key.url) == shard).collect();
            drop(state);
            for key in keys {
                let bytes = match self.folder.read_record(key) {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    bytes => bytes?,
                };
                if record::decode(&bytes).is_some_and(|(meta, _)| purges.covers(&meta)) {
                    let state = &mut *self.lock();
                    // One that is pinned is newer than the purge, and its record will follow.
                    if !state.pinned.contains_key(&key) {
                        self.unlist(state, key);
                    }
                }
            }
            self.add_chore(Chore::Sync(shard));
        }
        self.finish_chores();
        let _turn = self.purging.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = self.lock();
        state.purges.prefixes.retain(|prefix| prefix.era > purges.era);
        let text = serde_json::to_vec(&state.purges)?;
        drop(state);
        self.folder.replace(FILE, &text)
    }
}
