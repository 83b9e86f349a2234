//! Which files there are, what happened to them, and how far each has been shipped.
//!
//! A [`Source`] is a followed path. Each rotation starts a new [`Generation`](generation) of it,
//! whose file is held open until it is delivered. A [`Mark`] is a position with a fingerprint, by
//! which a truncation is noticed and a rotated copy is recognised.

mod checkpoint;
mod chunk;
mod copies;
mod file;
mod generation;
mod mark;
mod progress;
mod recover;
mod siblings;
mod source;
mod watch;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub use self::checkpoint::VERSION as CHECKPOINT_VERSION;
pub use self::chunk::{Body, Extent, Lines, MAX_LINE, Rules};
use self::file::Key;
use self::mark::Mark;
pub use self::progress::{Chunk, Next, Receipt};
use self::siblings::{Listings, Rotated};
use self::source::{Source, Surroundings};
pub use self::watch::read_events;
use self::watch::{Event, Watch, Watcher};
use super::pattern::Patterns;
use crate::failure::{Failure, say};

/// Names a source for as long as this process follows it.
pub type SourceId = u64;

#[derive(Debug, Default)]
pub struct Settings {
    /// An absolute path without links.
    pub state: PathBuf,
    pub excluded: Patterns,
    pub append_only: Patterns,
    /// The file that the lines are written to. Following it would never end.
    pub output: Option<Key>,
    /// Where else rotation puts files, each absolute or relative to the log's directory.
    pub rotated_dirs: Vec<PathBuf>,
    pub linger: Duration,
    pub always_poll: bool,
    pub from_end: bool,
    /// Whether the receiver keeps a cursor for each source, as a collector does.
    pub has_cursors: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub rotations: u64,
    pub truncations: u64,
    pub recoveries: u64,
    pub gaps: u64,
    pub gap_bytes: u64,
}

/// A source, and where it stands with the rest of the tracker.
#[derive(Debug)]
struct Entry {
    source: Source,
    /// The files that `Tracker::files` has under its name.
    keys: Vec<Key>,
    is_append_only: bool,
    /// Whether it has never had a file.
    is_new: bool,
    is_queued: bool,
    /// Whether the receiver is ready for it.
    is_open: bool,
}

#[derive(Debug, Default)]
pub struct Tracker {
    settings: Settings,
    watcher: Watcher,
    listings: Listings,
    pub counts: Counts,
    /// Tells this follower's connections from those of another with the same host name.
    pub follower: u64,
    /// A file that was rotated away before this time is no business of a new source.
    horizon: u64,
    last_id: SourceId,
    entries: HashMap<SourceId, Entry>,
    ids: HashMap<PathBuf, SourceId>,
    files: HashMap<Key, (SourceId, Option<Watch>)>,
    watches: HashMap<Watch, SourceId>,

    // What the shipper has to do. A source that has had its turn goes to the back.
    queue: VecDeque<SourceId>,
    held: BTreeSet<(Instant, SourceId)>,
    unopened: BTreeSet<SourceId>,
    closed: Vec<SourceId>,

    // What the next checkpoint has to do.
    changed: BTreeSet<SourceId>,
    forgotten: Vec<PathBuf>,

    // What the next tick has to do.
    lingering: BTreeSet<SourceId>,
    unsure: BTreeSet<SourceId>,
    /// Why each of these failed last. It is said again only when it changes.
    troubles: HashMap<SourceId, String>,
    refusals: HashMap<SourceId, String>,
    /// Links to nothing. Their targets appear in directories that are not watched.
    dangling: BTreeSet<PathBuf>,
}

impl Tracker {
    pub fn inotify(&self) -> Option<Arc<OwnedFd>> {
        self.watcher.inotify()
    }

    /// Each followed path, and the bytes of it that the receiver does not have yet.
    pub fn lags(&self) -> impl Iterator<Item = (&Path, u64)> {
        let sources = self.entries.values().map(|entry| &entry.source);
        sources.map(|source| (&*source.path, source.generations.iter().map(|g| g.lag()).sum()))
    }

    /// How many files or directories cannot be shipped at present.
    pub fn failing(&self) -> usize {
        self.troubles.len() + self.refusals.len() + usize::from(self.watcher.unreadable().is_some())
    }

    pub fn hear(&mut self, events: &[Event]) {
        let news = self.watcher.sort(events);
        if news.must_scan {
            return self.scan();
        }
        news.paths.iter().rev().for_each(|path| self.examine(path));
        for watch in news.files {
            if let Some(&id) = self.watches.get(&watch) {
                self.refresh(id);
            }
        }
    }

    /// Whether [`tick`](Self::tick) or a checkpoint has work. If not, only an event can bring any.
    pub fn has_chores(&self) -> bool {
        let sources = self.changed.len() + self.lingering.len() + self.unsure.len();
        let failures = self.troubles.len() + self.refusals.len();
        self.must_poll() || sources + failures + self.forgotten.len() + self.dangling.len() > 0
    }

    fn must_poll(&self) -> bool {
        self.settings.always_poll || self.watcher.must_poll()
    }

    /// Looks at everything, if events cannot be relied on.
    pub fn poll(&mut self) {
        if self.must_poll() {
            self.scan();
        }
    }

    /// Does what waits for time to pass.
    pub fn tick(&mut self) {
        let again: Vec<_> = self.troubles.keys().chain(&self.unsure).copied().collect();
        again.into_iter().for_each(|id| self.refresh(id));
        std::mem::take(&mut self.dangling).iter().for_each(|path| self.examine(path));
        std::mem::take(&mut self.lingering).into_iter().for_each(|id| self.tidy(id));
        self.unopened.extend(self.refusals.keys());
        self.listings.clear();
    }

    fn scan(&mut self) {
        let found = self.watcher.scan();
        self.take_in(&found);
    }

    /// In reverse, so that `app.log.1` comes before `app.log`, and is followed if both are new.
    fn take_in(&mut self, found: &BTreeSet<PathBuf>) {
        found.iter().rev().for_each(|path| self.examine(path));
        let gone = self.ids.iter().filter(|(path, _)| !found.contains(*path)).map(|(_, &id)| id);
        gone.collect::<Vec<_>>().into_iter().for_each(|id| self.refresh(id));
    }

    fn is_wanted(&self, path: &Path) -> bool {
        !self.settings.excluded.matches(path) && !path.starts_with(&self.settings.state)
    }

    /// Looks at a path that matches the patterns.
    fn examine(&mut self, path: &Path) {
        if !self.is_wanted(path) {
            return;
        }
        let (found, id) = (file::regular(path), self.ids.get(path).copied());
        let key = found.as_ref().ok().and_then(Option::as_ref).map(file::key);
        let owner = key.and_then(|key| self.files.get(&key)).map(|&(owner, _)| owner);
        if let Some(entry) = owner.filter(|_| owner != id).and_then(|id| self.entries.get_mut(&id))
        {
            let mut generations = entry.source.generations.iter_mut();
            if let Some(same) = generations.find(|g| g.log().map(|log| log.key) == key) {
                same.alias = Some(path.to_owned());
            }
        }
        let is_packed =
            path.file_name().and_then(Rotated::parse).is_some_and(|r| r.compression.is_some());
        match id {
            Some(id) => self.refresh(id),
            None if owner.is_some() || is_packed || is_rotation_target(&self.ids, path) => {}
            // Even with no file there: one may have come and been rotated away already.
            None => {
                let id = self.add(Source::new(path.to_owned(), self.horizon));
                self.refresh(id);
            }
        }
    }

    fn add(&mut self, source: Source) -> SourceId {
        self.last_id += 1;
        self.ids.insert(source.path.clone(), self.last_id);
        let entry = Entry {
            keys: Vec::new(),
            is_append_only: self.settings.append_only.matches(&source.path),
            is_new: !source.is_restored,
            is_queued: false,
            is_open: !self.settings.has_cursors,
            source,
        };
        self.unopened.extend((!entry.is_open).then_some(self.last_id));
        self.entries.insert(self.last_id, entry);
        self.last_id
    }

    /// Brings a source up to date with its files.
    pub fn refresh(&mut self, id: SourceId) {
        // A file can grow between a look and the start of its watch.
        while let Some(entry) = self.entries.get_mut(&id) {
            let files = &self.files;
            let result = entry.source.refresh(&mut Surroundings {
                settings: &self.settings,
                listings: &mut self.listings,
                counts: &mut self.counts,
                is_taken: &|key| {
                    Some(key) == self.settings.output
                        || files.get(&key).is_some_and(|&(owner, _)| owner != id)
                },
                is_rotation_target: !entry.is_new
                    && is_rotation_target(&self.ids, &entry.source.path),
            });
            entry.is_new &= entry.source.generations.is_empty();
            self.unsure.remove(&id);
            self.unsure.extend((result.is_ok() && entry.source.is_unsure).then_some(id));
            match result {
                Ok(()) => drop(self.troubles.remove(&id)),
                Err(error) => self.fail(id, error),
            }
            if !self.rewatch(id) {
                break;
            }
        }
        self.tidy(id);
    }

    /// Reports that a source cannot be read. It is tried again at every tick.
    pub fn fail(&mut self, id: SourceId, error: io::Error) {
        let Some(entry) = self.entries.get(&id) else { return };
        let is_out_of_descriptors = Errno::from_io_error(&error) == Some(Errno::MFILE);
        let mut failure =
            Failure::cannot(format_args!("read {}", entry.source.path.display()), error);
        if is_out_of_descriptors {
            failure = failure.remedy("each followed file stays open: raise ulimit -Hn");
        }
        let message = failure.to_string();
        if self.troubles.insert(id, message.clone()).as_ref() != Some(&message) {
            say(message);
        }
    }

    /// Makes `files` and the watches agree with what a source has open. Returns whether any is new.
    fn rewatch(&mut self, id: SourceId) -> bool {
        let Some(Entry { source, keys, .. }) = self.entries.get_mut(&id) else { return false };
        for key in keys.extract_if(.., |key| source.logs().all(|log| log.key != *key)) {
            if let Some((_, Some(watch))) = self.files.remove(&key) {
                self.watcher.unwatch(watch);
                self.watches.remove(&watch);
            }
        }
        let known = keys.len();
        for log in source.logs() {
            if !keys.contains(&log.key) {
                let watch = self.watcher.watch_file(log, &source.path);
                self.watches.extend(watch.map(|watch| (watch, id)));
                self.files.insert(log.key, (id, watch));
                keys.push(log.key);
            }
        }
        keys.len() > known
    }

    /// Lets go of what a source is done with, and tells the shipper and the checkpoint about it.
    fn tidy(&mut self, id: SourceId) {
        let Some(Entry { source, .. }) = self.entries.get_mut(&id) else { return };
        let freed = source.drop_stale_aliases();
        if source.expire(Instant::now(), self.settings.linger) {
            self.lingering.insert(id);
        }
        let (is_over, vacant) = (source.generations.is_empty(), source.live().is_none());
        let vacant = vacant.then(|| source.path.clone());
        self.rewatch(id);
        self.changed.insert(id);
        self.enqueue(id);
        if is_over && !self.troubles.contains_key(&id) && !self.unsure.contains(&id) {
            self.forget(id);
        }
        self.dangling.extend(vacant.filter(|path| path.is_symlink() && !path.exists()));
        freed.iter().for_each(|path| self.examine(path));
    }

    fn forget(&mut self, id: SourceId) {
        let Some(Entry { source, is_open, .. }) = self.entries.remove(&id) else { return };
        // Just past its files, and no further: events about later ones may be on their way.
        let newest = source.finished.iter().map(|finished| finished.modified + 1).max();
        self.horizon = self.horizon.max(newest.unwrap_or(0).min(file::earliest_stamp()));
        self.closed.extend((is_open && self.settings.has_cursors).then_some(id));
        self.unopened.remove(&id);
        self.refusals.remove(&id);
        self.ids.remove(&source.path);
        self.forgotten.push(source.path);
    }
}

/// Whether `path` is named like a rotated form of a followed path. Its files belong to that one.
fn is_rotation_target(followed: &HashMap<PathBuf, SourceId>, path: &Path) -> bool {
    let rotated = path.file_name().and_then(Rotated::parse);
    rotated.is_some_and(|rotated| followed.contains_key(&path.with_file_name(rotated.base)))
}
