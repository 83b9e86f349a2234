//! One followed path, and its generations from the oldest unfinished one to the live one.
//!
//! Events only say when to look. What happened is always worked out from the files themselves, so
//! a rotation is handled the same way whether it was watched, missed, or took place while no
//! follower ran.

mod copies;
mod recover;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use self::copies::Unpacked;
use super::file::{self, Identity, Key, LogFile};
use super::generation::{Content, Generation};
use super::listing::Listings;
use super::mark::Mark;
use super::names::{Series, Stamp};
use super::{Counts, Settings};
use crate::net::wire::{Decoder, Encoder, Malformed};

/// After a rotation, this many NULs at the start of a file are taken for a writer's old offset.
pub const PADDING: u64 = 16;

/// How often in a row a search starts over because the files moved under it.
const ATTEMPTS: u32 = 5;
/// The settled generations that may linger, and the finished ones that are remembered beyond those
/// which a search could take for missed.
const HISTORY: usize = 8;
/// The series of rotated names that are remembered for one log.
const SERIES: usize = 4;
/// A deleted file takes up space for as long as it is open.
const DELETED_LINGER: Duration = Duration::from_secs(5);

/// What a source needs from outside to bring itself up to date.
pub struct Surroundings<'a> {
    pub settings: &'a Settings,
    pub listings: &'a mut Listings,
    pub counts: &'a mut Counts,
    /// Whether another source has this file open.
    pub is_taken: &'a dyn Fn(Key) -> bool,
    /// Whether the path is where another source's rotation puts its files.
    pub is_rotation_target: bool,
    /// Whether a new file at the path is sure to be a log, and not a copy of another.
    pub takes_new_file: bool,
    /// Whether the patterns ask for a path, and whether it is a source already.
    pub is_wanted: &'a dyn Fn(&Path) -> bool,
    pub is_followed: &'a dyn Fn(&Path) -> bool,
    /// For a new source, the earlier files of the logs that it is named after. One of them may have
    /// been compressed and renamed to its path.
    pub earlier_nearby: &'a [Mark],
    /// Whether another file may be kept open.
    pub has_room: bool,
    pub passed_over: &'a mut HashSet<PathBuf>,
}

impl Surroundings<'_> {
    /// Says once that a file is not shipped, if the patterns ask for it.
    pub fn pass_over(&mut self, path: &Path, why: &str) {
        if (self.is_wanted)(path) {
            super::pass_over(self.passed_over, path, why);
        }
    }
}

/// A generation that was shipped and closed. It must not be taken for one that was missed.
#[derive(Debug)]
pub struct Finished {
    /// The default if it was lost, or if it is an earlier file that may belong to another log.
    pub identity: Identity,
    pub end: Mark,
    pub modified: u64,
}

#[derive(Debug, Default)]
pub struct Source {
    pub path: PathBuf,
    /// Only the last can be live.
    pub generations: Vec<Generation>,
    pub finished: Vec<Finished>,
    /// Every generation that was last written before this time is accounted for.
    pub since: u64,
    /// Whether this run has yet to look, so that anything may have happened.
    pub is_restored: bool,
    /// Whether a search for rotated files has yet to succeed. Until then nothing is shipped.
    pub is_unsure: bool,
    /// Whether no checkpoint knew it, and its first search has yet to succeed.
    pub is_fresh: bool,
    /// The series of names in which its generations have been found, beyond the conventional ones.
    pub series: Vec<Series>,
    /// Whether the last search found rotated files. They must not be taken for new logs, so the
    /// source is kept for as long as they are, even with no file of its own.
    pub has_rotated_files: bool,
    pub unpacked: Vec<Unpacked>,
    /// Until when a file that was closed before its time is looked at by name, for late writes.
    pub polled_until: Option<Instant>,
}

impl Source {
    pub fn new(path: PathBuf, since: u64) -> Self {
        Self { path, since, is_fresh: true, ..Self::default() }
    }

    /// Whether a name with this stamp is known to be one of its rotated files.
    pub fn rotates_to(&self, stamp: Option<&Stamp>) -> bool {
        stamp.is_some_and(|stamp| stamp.is_conventional || self.series.contains(&stamp.series))
    }

    /// The ends of the finished files whose names say nothing about how this log rotates.
    pub fn unproven(&self) -> impl Iterator<Item = Mark> {
        self.finished.iter().filter(|old| old.identity == Identity::default()).map(|old| old.end)
    }

    pub fn learn(&mut self, stamp: Option<&Stamp>) {
        if let Some(stamp) = stamp.filter(|_| !self.rotates_to(stamp)) {
            self.series.insert(0, stamp.series.clone());
            self.series.truncate(SERIES);
        }
    }

    pub fn live(&self) -> Option<&Generation> {
        self.generations.last().filter(|generation| generation.is_live)
    }

    pub fn generation(&mut self, id: u64) -> Option<&mut Generation> {
        self.generations.iter_mut().find(|generation| generation.id == id)
    }

    pub fn logs(&self) -> impl Iterator<Item = &Arc<LogFile>> {
        self.generations.iter().filter_map(Generation::log)
    }

    /// Whether a file that ends at `end` only repeats what some generation has or had.
    pub fn has(&self, end: Mark, file: Identity) -> io::Result<bool> {
        for generation in &self.generations {
            let Some(log) = generation.log() else { continue };
            // A file that is older than the live one is no copy of it, however alike they start.
            let is_older = generation.is_live && file.born < log.identity.born;
            if !is_older && end.holds(log)? {
                return Ok(true);
            }
        }
        Ok(self.finished.iter().any(|finished| finished.end == end))
    }

    /// Catches up with whatever happened to the path and its files.
    pub fn refresh(&mut self, around: &mut Surroundings) -> io::Result<()> {
        // An empty file shows no sign of having been filled and rotated since the last look.
        self.is_unsure |= self.live().is_none_or(|live| live.seen.is_empty());
        for _ in 0..ATTEMPTS {
            let (began, before) = (file::earliest_stamp(), self.live().map(|live| live.id));
            // A new file that cannot be opened must not hold up the rest of the old one.
            let placed = self.place(around);
            if placed.is_err() && self.is_restored {
                return placed;
            }
            self.is_unsure |= before != self.live().map(|live| live.id);
            self.locate(around)?;
            self.look(around)?;
            self.is_unsure |= self.generations.iter().any(Generation::is_sought);
            if self.is_unsure {
                let Some(candidates) = copies::find(self, around)? else { continue };
                // After one more rotation, a candidate could be newer than what we take to be live.
                if placed.is_ok() && !self.stood_still()? {
                    continue;
                }
                self.recover(candidates, around)?;
            }
            if placed.is_ok() {
                // By the files' own clock, which on a network may be behind ours; but a file may
                // have come and gone since this attempt began.
                let newest = self.generations.iter().map(|generation| generation.modified).max();
                self.since = self.since.max(newest.unwrap_or(0).min(began));
            }
            (self.is_unsure, self.is_restored, self.is_fresh) = (false, false, false);
            if self.live().is_some_and(|live| live.is_compressed) {
                around.pass_over(&self.path, "it is compressed");
            }
            return placed;
        }
        Ok(())
    }

    pub fn is_in_place(&self) -> io::Result<bool> {
        let live = self.live().and_then(Generation::log).map(|log| log.key);
        Ok(file::regular(&self.path)?.as_ref().map(file::key) == live)
    }

    fn stood_still(&self) -> io::Result<bool> {
        let Some(live) = self.live() else { return Ok(true) };
        Ok(self.is_in_place()? && live.log().map_or(Ok(true), |log| live.seen.holds(log))?)
    }

    /// Makes the file at the path the live generation.
    fn place(&mut self, around: &mut Surroundings) -> io::Result<()> {
        if self.is_in_place()? {
            return Ok(());
        }
        if let Some(live) = self.generations.last_mut().filter(|last| last.is_live) {
            live.retire();
        }
        let Some(log) = LogFile::open(&self.path)? else { return Ok(()) };
        let known = self.generations.iter().position(|generation| match &generation.content {
            Content::Open(open) => open.key == log.key,
            Content::Remembered => generation.identity == log.identity,
            Content::Truncated(_) | Content::Lost => false,
        });
        if (around.is_taken)(log.key) {
            return Ok(());
        } else if !around.has_room && !self.logs().any(|open| open.key == log.key) {
            // A source whose old file is done with only swaps one descriptor for another.
            if !self.generations.iter().any(|old| old.log().is_some() && old.is_settled()) {
                return Err(Errno::MFILE.into());
            }
        }
        if let Some(index) = known {
            let mut generation = self.generations.remove(index);
            generation.attach(Arc::new(log));
            self.push_live(generation);
        } else if around.takes_new_file {
            let is_first = self.generations.is_empty() && self.finished.is_empty();
            around.counts.rotations += u64::from(!is_first);
            let log = Arc::new(log);
            let revived = self.revive(&log)?;
            let padding = (!is_first).then_some(PADDING);
            self.push_live(revived.unwrap_or_else(|| Generation::new(log, padding)));
        }
        Ok(())
    }

    fn push_live(&mut self, generation: Generation) {
        // Most sources have one generation for nearly all of the time.
        self.generations.reserve_exact(1);
        self.generations.push(Generation { is_live: true, ..generation });
    }

    /// A finished generation whose file has turned up again, to go on where it ended.
    pub fn revive(&mut self, log: &Arc<LogFile>) -> io::Result<Option<Generation>> {
        let is_same = |old: &Finished| {
            let is_unpacked = log.packed_at.is_some() && old.end.is_distinctive();
            old.identity == log.identity || (is_unpacked && old.end.holds(log).unwrap_or(false))
        };
        let Some(index) = self.finished.iter().position(is_same) else { return Ok(None) };
        let end = self.finished.remove(index).end;
        let generation = Generation::new(Arc::clone(log), Some(PADDING));
        Ok(end.holds(log)?.then(|| Generation {
            seen: end,
            sent: end,
            delivered: end,
            ..generation
        }))
    }

    /// Opens the files of the checkpoint that have been renamed since.
    fn locate(&mut self, around: &mut Surroundings) -> io::Result<()> {
        for generation in &mut self.generations {
            if !matches!(generation.content, Content::Remembered) {
                continue;
            }
            let log = copies::by_identity(&self.path, generation.identity, around)?;
            if let Some(log) = log.filter(|log| !(around.is_taken)(log.key)) {
                generation.attach(Arc::new(log));
            }
        }
        Ok(())
    }

    /// The newest first: whatever a writer put into an old file before it went on to a new one is
    /// then seen, and shipped, before the new one's data.
    fn look(&mut self, around: &mut Surroundings) -> io::Result<()> {
        let mut older = self.generations.len();
        if let Some(live) = self.generations.last_mut().filter(|last| last.is_live) {
            older -= 1;
            if let Some(log) = live.look()?.filter(|_| !around.is_rotation_target) {
                around.counts.truncations += 1;
                let mut next = Generation::new(log, Some(live.seen.offset.min(PADDING)));
                next.look()?;
                self.push_live(next);
            }
        }
        self.generations[..older].iter_mut().rev().try_for_each(|old| old.look().map(drop))
    }

    /// When no more is expected in a generation that is not live. `None` while its writer has not
    /// started on the new file, and so may still be using this one.
    pub fn quiet_at(&self, generation: &Generation, linger: Duration) -> Option<Instant> {
        match generation.log() {
            _ if generation.is_live => None,
            None => Some(generation.active_at),
            Some(_) if generation.is_deleted => {
                generation.active_at.checked_add(linger.min(DELETED_LINGER))
            }
            Some(_) if self.live().is_some_and(|live| live.seen.is_empty()) => None,
            Some(_) => generation.active_at.checked_add(linger),
        }
    }

    /// Returns the paths that no longer lead to the generations they stood for.
    pub fn drop_stale_aliases(&mut self) -> Vec<PathBuf> {
        for index in 0..self.generations.len() {
            // A name that rotation is known to use needs no open file to vouch for it.
            let alias = self.generations[index].alias.as_deref();
            let beside = alias.filter(|alias| alias.parent() == self.path.parent());
            let names = self.path.file_name().zip(beside.and_then(Path::file_name));
            if self.rotates_to(names.and_then(|(own, other)| Stamp::between(own, other)).as_ref()) {
                self.generations[index].alias = None;
            }
        }
        let stale = self.generations.iter_mut().filter_map(|generation| {
            let own = generation.log().map(|log| log.key);
            let key = |path: &PathBuf| file::regular(path).ok().flatten().as_ref().map(file::key);
            let alias = generation.alias.take_if(|path| own.is_none() || key(path) != own)?;
            // The event that tells its next name may be on its way.
            generation.active_at = Instant::now();
            Some(alias)
        });
        stale.collect()
    }

    /// Closes the generations that are done with. Returns whether time will close more. If
    /// descriptors `are_scarce`, none lingers.
    pub fn expire(&mut self, now: Instant, linger: Duration, are_scarce: bool) -> bool {
        let (mut is_waiting, mut kept) = (false, 0);
        for index in (0..self.generations.len()).rev() {
            let generation = &self.generations[index];
            if generation.is_live || generation.alias.is_some() {
                continue;
            }
            let quiet_at = self.quiet_at(generation, linger);
            let is_due = kept >= HISTORY || quiet_at.is_some_and(|quiet_at| quiet_at <= now);
            if (is_due || are_scarce) && generation.is_settled() {
                if !is_due && !generation.is_deleted {
                    self.polled_until = now.checked_add(linger);
                }
                let Generation { identity, seen: end, modified, .. } =
                    self.generations.remove(index);
                let finished = Finished { identity, end, modified };
                self.finished.extend((!end.is_empty()).then_some(finished));
            } else {
                kept += 1;
                is_waiting |= is_due || quiet_at.is_some();
            }
        }
        if self.live().is_none_or(|live| !live.seen.is_empty()) {
            self.polled_until.take_if(|until| *until <= now);
        }
        self.finished.sort_by_key(|finished| finished.modified);
        let harmless = self.finished.partition_point(|finished| finished.modified < self.since);
        self.finished.drain(..harmless.saturating_sub(HISTORY));
        is_waiting || self.polled_until.is_some()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Encoder::new();
        out.u64(self.since).u32(self.generations.len() as u32).u32(self.finished.len() as u32);
        self.generations.iter().for_each(|generation| generation.encode(&mut out));
        for finished in &self.finished {
            finished.identity.encode(&mut out);
            finished.end.encode(&mut out);
        }
        self.finished.iter().for_each(|finished| _ = out.u64(finished.modified));
        self.series.iter().for_each(|series| _ = out.bytes(series));
        out.into_vec()
    }

    pub fn decode(path: PathBuf, bytes: &[u8]) -> Result<Self, Malformed> {
        let fields = &mut Decoder::new(bytes);
        let mut source = Self { path, since: fields.u64()?, is_restored: true, ..Self::default() };
        let (generations, finished) = (fields.u32()?, fields.u32()?);
        for _ in 0..generations {
            source.generations.push(Generation::decode(fields)?);
        }
        source.generations.shrink_to_fit();
        for _ in 0..finished {
            let identity = Identity::decode(fields)?;
            let (end, modified) = (Mark::decode(fields)?, source.since);
            source.finished.push(Finished { identity, end, modified });
        }
        // Their times follow, and are optional.
        if !fields.is_empty() {
            for finished in &mut source.finished {
                finished.modified = fields.u64()?;
            }
        }
        while !fields.is_empty() {
            source.series.push(fields.bytes()?.to_vec());
        }
        Ok(source)
    }
}
