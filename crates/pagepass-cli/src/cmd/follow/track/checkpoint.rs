//! The tracker's state as a journal: one entry for the follower, and one for each source's path.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{self, Find, Identity, LogFile};
use super::names;
use super::source::Source;
use super::watch::Watcher;
use super::{Settings, SourceId, Tracker};
use crate::base::failure::Failure;
use crate::cmd::follow::pattern::Patterns;
use crate::net::wire::{Change, Decoder, Encoder, Journal, Malformed};

/// Of the entries' values.
pub const VERSION: u32 = 1;

/// Every other key starts with a slash.
const FOLLOWER: &[u8] = b"follower";

/// The changes since the last checkpoint.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub changes: Vec<Change>,
    forgotten: Vec<PathBuf>,
    generations: Vec<Saved>,
}

#[derive(Debug)]
struct Saved {
    source: SourceId,
    generation: u64,
    revision: u32,
    delivered: u64,
    can_be_found: bool,
}

impl Tracker {
    /// Takes up where the journal left off, and looks at every file.
    pub fn start(
        patterns: Patterns,
        settings: Settings,
        journal: &Journal,
    ) -> Result<Self, Failure> {
        let mut tracker = Self {
            settings,
            watcher: Watcher::new(patterns),
            follower: fastrand::u64(..),
            horizon: file::dividing_stamp(),
            ..Self::default()
        };
        tracker.restore(journal).map_err(|Malformed| {
            Failure::new(format_args!("{} is damaged", journal.path().display()))
                .remedy("remove it to start afresh: some data may then arrive twice")
        })?;
        let found = tracker.watcher.scan();
        tracker.claim_renamed(found.iter());
        tracker.take_in(&found);
        if tracker.settings.from_end && journal.get(FOLLOWER).is_none() {
            for entry in tracker.entries.values_mut() {
                skip_to_last_line(&mut entry.source);
                entry.is_unknown = false;
            }
        }
        // So that a backlog of one file a day starts with the first day.
        tracker.queue.make_contiguous().sort_by_cached_key(|id| {
            let source = &tracker.entries.get(id)?.source;
            Some((source.generations.first()?.modified, source.path.clone()))
        });
        Ok(tracker)
    }

    /// Sources that today's patterns leave out stay in the journal for a run that wants them.
    fn restore(&mut self, journal: &Journal) -> Result<(), Malformed> {
        for (key, value) in journal.entries() {
            let path = Path::new(OsStr::from_bytes(key));
            if key == FOLLOWER {
                let mut fields = Decoder::new(value);
                (self.follower, self.horizon) = (fields.u64()?, fields.u64()?);
            } else if self.watcher.patterns().matches(path)
                && self.settings.is_wanted(path)
                && path.file_name().and_then(names::uncompressed).is_none()
            {
                self.add(Source::decode(path.to_owned(), value)?);
            }
        }
        Ok(())
    }

    /// A known file that now has another matching name must not be taken for a new one.
    fn claim_renamed<'a>(&mut self, paths: impl Iterator<Item = &'a PathBuf>) {
        let identity = |path| file::regular(path).ok().flatten().as_ref().map(Identity::of);
        let mut moved = HashMap::new();
        for (&id, entry) in &self.entries {
            let in_place = identity(&entry.source.path);
            let sought = entry.source.generations.iter().filter(|g| g.is_sought());
            let elsewhere = sought.filter(|g| Some(g.identity) != in_place);
            moved.extend(elsewhere.map(|g| (g.identity, (id, g.id))));
        }
        for path in paths {
            if moved.is_empty() {
                break;
            }
            let Ok(Some(log)) = LogFile::open(path) else { continue };
            let Some((id, generation)) = moved.remove(&log.identity) else { continue };
            if let Some(generation) = self.generation(id, generation) {
                generation.attach(Arc::new(log));
                generation.alias = Some(path.clone());
                self.rewatch(id);
            }
        }
    }

    /// What `journal` lacks. Report its fate to [`saved`](Self::saved).
    pub fn snapshot(&mut self, journal: &Journal) -> Snapshot {
        let mut snapshot = Snapshot::default();
        let mut change = |key: &[u8], value: Vec<u8>| {
            if journal.get(key).unwrap_or_default() != value {
                snapshot.changes.push((key.to_vec(), value));
            }
        };
        change(FOLLOWER, Encoder::new().u64(self.follower).u64(self.horizon).to_vec());
        for path in self.forgotten.drain(..).filter(|path| !self.ids.contains_key(path)) {
            change(path.as_os_str().as_bytes(), Vec::new());
            snapshot.forgotten.push(path);
        }
        for id in std::mem::take(&mut self.changed) {
            let Some(source) = self.entries.get(&id).map(|entry| &entry.source) else { continue };
            change(source.path.as_os_str().as_bytes(), source.encode());
            snapshot.generations.extend(source.generations.iter().map(|generation| Saved {
                source: id,
                generation: generation.id,
                revision: generation.revision,
                delivered: generation.delivered.offset,
                can_be_found: !generation.seen.is_empty() || generation.has_unsent(),
            }));
        }
        snapshot
    }

    /// A snapshot that is not durable is tried again. Shipping goes on meanwhile: a full disk is
    /// when logs matter most, and at worst a crash then repeats some bytes.
    pub fn saved(&mut self, snapshot: Snapshot, is_durable: bool) {
        for saved in snapshot.generations {
            let Some(generation) = self.generation(saved.source, saved.generation) else {
                continue;
            };
            generation.recorded |= saved.can_be_found && saved.revision == generation.revision;
            if is_durable {
                generation.saved = saved.delivered;
            } else {
                self.changed.insert(saved.source);
            }
        }
        if !is_durable {
            self.forgotten.extend(snapshot.forgotten);
        }
    }
}

fn skip_to_last_line(source: &mut Source) {
    for generation in &mut source.generations {
        if !generation.is_live {
            generation.skip();
            continue;
        }
        let (Some(log), seen) = (generation.log(), generation.seen) else { continue };
        let line_start = log.search_back(seen.start..seen.offset, Find::Newline).ok().flatten();
        if let Some(mark) = line_start.and_then(|offset| seen.moved(log, offset).ok()) {
            (generation.sent, generation.delivered) = (mark, mark);
        }
    }
}
