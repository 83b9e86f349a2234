//! Which files there are, what happened to them, and how far each has been shipped.
//!
//! A [`Source`] is a followed path. Each rotation starts a new [`Generation`](generation) of it,
//! whose file is held open until it is delivered. A [`Mark`] is a position with a fingerprint, by
//! which a truncation is noticed and a rotated copy is recognised.

mod checkpoint;
mod chunk;
mod file;
mod generation;
mod listing;
mod mark;
mod names;
mod packed;
mod paths;
mod progress;
mod siblings;
mod source;
mod watch;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

pub use self::checkpoint::VERSION as CHECKPOINT_VERSION;
pub use self::chunk::{Body, Extent, Lines, Rules};
use self::file::Key;
use self::listing::Listings;
use self::mark::Mark;
use self::paths::Role;
pub use self::progress::{Chunk, Next, Receipt};
use self::source::{Source, Surroundings};
pub use self::watch::read_events;
use self::watch::{Event, Watch, Watcher};
use super::pattern::Patterns;
use crate::base::failure::{Failure, say};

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
    /// How many files may be kept open.
    pub max_open: usize,
}

impl Settings {
    fn is_wanted(&self, path: &Path) -> bool {
        !self.excluded.matches(path) && !path.starts_with(&self.state)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub rotations: u64,
    pub truncations: u64,
    pub recoveries: u64,
    pub gaps: u64,
    pub gap_bytes: u64,
    /// Rotated files that should have been shipped, and could not be read.
    pub unreadable: usize,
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
    /// Whether the checkpoint did not know it, and no collector has been asked about it yet.
    is_unknown: bool,
    is_queued: bool,
    /// What its next chunk must hold, if the last one ended inside its first record.
    least_size: u64,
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
    /// New files that may turn out to be copies.
    undecided: BTreeMap<PathBuf, Role>,
    /// The sources whose trouble is that no descriptor was left.
    starved: BTreeSet<SourceId>,
    /// Whether a descriptor has been freed since they last tried.
    has_closed_files: bool,
    /// The matching files that have been reported as not shipped.
    passed_over: HashSet<PathBuf>,
}

impl Tracker {
    pub fn inotify(&self) -> Option<Arc<OwnedFd>> {
        self.watcher.inotify()
    }

    pub fn path(&self, id: SourceId) -> Option<PathBuf> {
        self.entries.get(&id).map(|entry| entry.source.path.clone())
    }

    /// Each followed path, and the bytes of it that the receiver does not have yet.
    pub fn lags(&self) -> impl Iterator<Item = (&Path, u64)> {
        let entries = self.entries.iter();
        let followed = entries
            .filter(|(id, e)| !e.source.generations.is_empty() || self.troubles.contains_key(id));
        let sources = followed.map(|(_, entry)| &entry.source);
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
        self.examine_all(&news.paths);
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
        let paths = self.forgotten.len() + self.dangling.len() + self.undecided.len();
        self.must_poll() || sources + failures + paths > 0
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
        if !self.starved.is_empty() {
            self.entries
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.tidy(id));
        }
        self.has_closed_files = false;
        let again: Vec<_> = self.troubles.keys().chain(&self.unsure).copied().collect();
        again.into_iter().for_each(|id| self.refresh(id));
        std::mem::take(&mut self.dangling).iter().for_each(|path| self.examine(path));
        self.examine_all(&self.undecided.keys().cloned().collect());
        for id in std::mem::take(&mut self.lingering) {
            match self.entries.get_mut(&id).filter(|entry| entry.source.polled_until.is_some()) {
                Some(entry) => {
                    entry.source.is_unsure = true;
                    self.refresh(id);
                }
                None => self.tidy(id),
            }
        }
        self.unopened.extend(self.refusals.keys());
        self.listings.clear();
    }

    fn add(&mut self, source: Source) -> SourceId {
        self.last_id += 1;
        self.ids.insert(source.path.clone(), self.last_id);
        let entry = Entry {
            keys: Vec::new(),
            is_append_only: self.settings.append_only.matches(&source.path),
            is_new: !source.is_restored,
            is_unknown: !source.is_restored,
            is_queued: false,
            least_size: 0,
            is_open: !self.settings.has_cursors,
            source,
        };
        self.unopened.extend((!entry.is_open).then_some(self.last_id));
        self.entries.insert(self.last_id, entry);
        self.last_id
    }

    /// Brings a source up to date with its files.
    pub fn refresh(&mut self, id: SourceId) {
        let Some(path) = self.entries.get(&id).map(|entry| entry.source.path.clone()) else {
            return;
        };
        let role = self.role(&path);
        let is_fresh = self.entries.get(&id).is_some_and(|entry| entry.source.is_fresh);
        let nearby = if is_fresh { self.neighbours(&path) } else { Vec::new() };
        let earlier_nearby: Vec<_> =
            nearby.iter().flat_map(|id| self.entries[id].source.unproven()).collect();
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
                is_rotation_target: matches!(role, Role::RotatedFrom(_)),
                takes_new_file: role == Role::Log,
                is_wanted: &|path| {
                    self.watcher.patterns().matches(path) && self.settings.is_wanted(path)
                },
                is_followed: &|path| self.ids.contains_key(path),
                earlier_nearby: &earlier_nearby,
                has_room: files.len() < self.settings.max_open,
                passed_over: &mut self.passed_over,
            });
            entry.is_new &= entry.source.generations.is_empty();
            self.unsure.remove(&id);
            self.unsure.extend((result.is_ok() && entry.source.is_unsure).then_some(id));
            match result {
                Ok(()) => {
                    self.troubles.remove(&id);
                    self.starved.remove(&id);
                }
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
        // One message speaks for all that wait for a descriptor.
        let is_said = is_out_of_descriptors && !self.starved.is_empty();
        if is_out_of_descriptors {
            self.starved.insert(id);
            failure = failure.remedy("each followed file stays open: raise ulimit -Hn");
        }
        let message = failure.to_string();
        if self.troubles.insert(id, message.clone()).as_ref() != Some(&message) && !is_said {
            say(message);
        }
    }

    /// Makes `files` and the watches agree with what a source has open. Returns whether any is new.
    fn rewatch(&mut self, id: SourceId) -> bool {
        let Some(Entry { source, keys, .. }) = self.entries.get_mut(&id) else { return false };
        for key in keys.extract_if(.., |key| source.logs().all(|log| log.key != *key)) {
            self.has_closed_files = true;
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
        let Some(Entry { source, is_new, .. }) = self.entries.get_mut(&id) else { return };
        let freed = source.drop_stale_aliases();
        let are_scarce = self.files.len() >= self.settings.max_open || !self.starved.is_empty();
        if source.expire(Instant::now(), self.settings.linger, are_scarce) {
            self.lingering.insert(id);
        }
        let is_over = source.generations.is_empty() && (*is_new || !source.has_rotated_files);
        let vacant = source.live().is_none().then(|| source.path.clone());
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

fn pass_over(said: &mut HashSet<PathBuf>, path: &Path, why: &str) {
    if said.insert(path.to_owned()) {
        say(format_args!("passing over {}: {why}", path.display()));
    }
}
