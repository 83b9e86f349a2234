//! Finds the files into which rotation may have put a log's bytes.

mod contents;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::contents::Unpacked;
use self::contents::peek;
use crate::cmd::follow::track::file::{self, Identity, LogFile};
use crate::cmd::follow::track::generation::Generation;
use crate::cmd::follow::track::mark::Mark;
use crate::cmd::follow::track::names::{self, Stamp};
use crate::cmd::follow::track::siblings::{self, Sibling};
use crate::cmd::follow::track::source::{Finished, Source, Surroundings};

/// How much older than the last write to a log its copy can be: writes go on while it is synced.
const COPY_NANOS: u64 = 60_000_000_000;
/// How many of the rotated files from before a log was followed get a fingerprint. Compression may
/// give them a new time, and the newest speak for the older ones.
const EARLIER_FILES: usize = 4;

/// A file beside the log that no generation has open.
#[derive(Debug)]
pub struct Candidate {
    pub path: PathBuf,
    pub log: Arc<LogFile>,
    pub end: Mark,
    pub modified: u64,
    /// Its place among the log's siblings, oldest first.
    pub rank: usize,
    /// Whether it was the log at some time that no generation accounts for.
    pub is_missed: bool,
}

/// The candidates, oldest first. `None` if files were renamed meanwhile, so that some may be missing.
pub fn find(source: &mut Source, around: &mut Surroundings) -> io::Result<Option<Vec<Candidate>>> {
    let places = places(&source.path, around);
    let (mut siblings, mut listings) = (Vec::<Sibling>::new(), Vec::new());
    let is_any_sought = source.generations.iter().any(Generation::is_sought);
    for (directory, name) in &places {
        let listing = around.listings.get(directory)?;
        for (other, _) in listing.related(name) {
            let (stamp, path) = (Stamp::between(name, other), directory.join(other));
            // While both forms exist, the compressed one is being written.
            let is_partial =
                names::uncompressed(other).is_some_and(|plain| listing.contains(plain));
            if is_partial || (stamp.is_none() && !is_any_sought) {
                continue;
            }
            match file::regular(&path) {
                Ok(found) => siblings.extend(found.map(|found| Sibling::new(path, &found, stamp))),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
                Err(error) => return Err(error),
            }
        }
        listings.push(listing);
    }
    let has_moved = |around: &mut Surroundings| {
        for ((directory, name), listing) in places.iter().zip(&listings) {
            if !around.listings.get(directory)?.related(name).eq(listing.related(name)) {
                return Ok(true);
            }
        }
        io::Result::Ok(false)
    };
    if has_moved(around)? {
        return Ok(None);
    }
    source.unpacked.retain(|old| siblings.iter().any(|sibling| old.is_of(sibling)));
    siblings::sort_by_name(&mut siblings);
    let mut search = Search { source, around, earlier: Vec::new() };
    search.learn_series(&mut siblings)?;
    siblings::sort_by_time(&mut siblings, |sibling| search.narrow(sibling))?;
    let (found, earlier) = (search.candidates(&mut siblings)?, search.earlier);
    if has_moved(around)? {
        return Ok(None);
    }
    source.finished.extend(earlier);
    source.has_rotated_files =
        siblings.iter().any(|sibling| source.rotates_to(sibling.stamp.as_ref()));
    Ok(Some(found))
}

/// The file with this identity, under whatever name it has beside the log now.
pub fn by_identity(
    path: &Path,
    identity: Identity,
    around: &mut Surroundings,
) -> io::Result<Option<LogFile>> {
    for (directory, _) in places(path, around) {
        for name in around.listings.get(&directory)?.with_inode(identity.inode) {
            let log = LogFile::open(&directory.join(name))?;
            if let Some(log) = log.filter(|log| log.identity == identity) {
                return Ok(Some(log));
            }
        }
    }
    Ok(None)
}

/// The directories that can hold rotated files, each with the name that they are named after. A
/// link's target may rotate, or the link may move on to a file with the next date.
fn places(link: &Path, around: &Surroundings) -> Vec<(PathBuf, OsString)> {
    let mut target = link.to_owned();
    for _ in 0..8 {
        let Ok(next) = target.read_link() else { break };
        target = target.with_file_name("").join(next);
    }
    let split = |path: &Path| {
        (path.parent().unwrap_or(path).to_owned(), path.file_name().unwrap_or_default().to_owned())
    };
    let (directory, name) = split(&target);
    let others = around.settings.rotated_dirs.iter().map(|other| directory.join(other));
    let directories = [directory.clone()].into_iter().chain(others);
    let mut places: Vec<_> = directories.map(|directory| (directory, name.clone())).collect();
    places.extend(Some(split(link)).filter(|(_, own)| *own != name));
    places
}

pub struct Search<'a, 'b> {
    pub source: &'a mut Source,
    pub around: &'a mut Surroundings<'b>,
    /// Rotated files from before the log was followed.
    earlier: Vec<Finished>,
}

impl Search<'_, '_> {
    fn is_rotated(&self, sibling: &Sibling) -> bool {
        self.source.rotates_to(sibling.stamp.as_ref())
    }

    fn is_recent(&self, sibling: &Sibling) -> bool {
        sibling.written >= self.source.since
    }

    /// The fingerprints of the missing generations of which `sibling` could be a copy.
    fn sought_in(&self, sibling: &Sibling) -> Vec<Mark> {
        let sought = self.source.generations.iter().filter(|g| g.is_sought() && !g.seen.is_empty());
        let in_time = sought.filter(|g| sibling.written.saturating_add(COPY_NANOS) >= g.modified);
        in_time.map(|generation| generation.seen).collect()
    }

    /// The ends of the generations that need no copy, and when each was last written.
    pub fn known(&self) -> impl Iterator<Item = (Mark, u64)> {
        let open = self.source.generations.iter().filter(|g| g.log().is_some() && !g.is_live);
        let finished = self.source.finished.iter().map(|old| (old.end, old.modified));
        open.map(|g| (g.seen, g.modified)).chain(finished).filter(|(end, _)| !end.is_empty())
    }

    /// Finds out which series of names rotation uses for this log: those that hold its generations.
    fn learn_series(&mut self, siblings: &mut [Sibling]) -> io::Result<()> {
        let is_unproven = |search: &Self, s: &Sibling| s.stamp.is_some() && !search.is_rotated(s);
        for sibling in siblings.iter() {
            if self.source.generations.iter().any(|g| g.identity == sibling.identity) {
                self.source.learn(sibling.stamp.as_ref());
            }
        }
        if !siblings.iter().any(|sibling| is_unproven(self, sibling)) {
            return Ok(());
        }
        // Another worker's log may start with the same banner, so proven series are asked first.
        let mut placed = Vec::new();
        for is_proven in [true, false] {
            for sibling in siblings.iter_mut().rev() {
                if sibling.stamp.is_none() || self.is_rotated(sibling) != is_proven {
                    continue;
                }
                let mut marks = self.sought_in(sibling);
                if !is_proven && sibling.is_compressed {
                    // A generation may be older than `since`, if it was written before the start.
                    let known = self.known().filter(|&(_, modified)| sibling.written >= modified);
                    marks.extend(known.map(|(end, _)| end));
                    marks.retain(|mark| self.source.unproven().all(|other| other != *mark));
                }
                marks.retain(|mark| !placed.contains(mark));
                if let Some(mark) = self.holds_any(sibling, &marks)? {
                    placed.push(mark);
                    self.source.learn(sibling.stamp.as_ref());
                }
            }
        }
        // A file that was empty or has since been deleted proves nothing. If it was replaced, the
        // files that have been compressed meanwhile are what took its place.
        let is_untraced = |g: &Generation| match g.log() {
            None => g.is_sought() && g.was_live && !placed.contains(&g.seen),
            Some(_) => false,
        };
        if self.source.live().is_some() && self.source.generations.iter().any(is_untraced) {
            for series in siblings.chunk_by(|a, b| a.series() == b.series()) {
                if series.iter().any(|s| s.is_compressed && self.is_recent(s))
                    && !series.iter().any(|s| (self.around.is_followed)(&s.path))
                {
                    self.source.learn(series[0].stamp.as_ref());
                }
            }
        }
        Ok(())
    }

    /// A compressed file that holds a known generation was last written when that was.
    fn narrow(&mut self, sibling: &mut Sibling) -> io::Result<()> {
        if self.is_recent(sibling) && self.is_rotated(sibling) {
            let end = self.end_of(sibling)?;
            let twins = self.known().filter(|&(known, _)| known == end);
            let written = twins.map(|(_, modified)| modified).max();
            sibling.written = sibling.written.min(written.unwrap_or(u64::MAX));
        }
        Ok(())
    }

    fn candidates(&mut self, siblings: &mut [Sibling]) -> io::Result<Vec<Candidate>> {
        let (resumed, mut found) = (self.resumed_at(siblings)?, Vec::new());
        self.source.generations.iter_mut().for_each(|generation| generation.rank = None);
        for (rank, sibling) in siblings.iter_mut().enumerate().rev() {
            let mut generations = self.source.generations.iter_mut();
            if let Some(own) =
                generations.find(|g| g.log().is_some() && g.identity == sibling.identity)
            {
                own.rank = Some(rank);
                continue;
            }
            let is_missed = self.is_rotated(sibling)
                && !self.around.is_rotation_target
                && resumed.map_or_else(|| self.is_missed(sibling), |resumed| rank > resumed);
            let sought = self.sought_in(sibling);
            if !is_missed {
                self.note_earlier(sibling)?;
                if !self.may_hold(sibling, &sought)? {
                    continue;
                }
            }
            let is_blank = |old: &Generation| old.is_sought() && old.seen.is_empty();
            if self.source.generations.iter().any(is_blank)
                && peek(sibling)?.is_some_and(|(head, _)| head.is_empty())
            {
                // It was still empty when it was rotated, so nothing went missing.
                self.source.generations.retain(|old| !is_blank(old));
            }
            if sibling.is_compressed && sought.is_empty() {
                let end = self.end_of(sibling)?;
                if end.is_empty() || self.is_known(end, sibling, rank)? {
                    continue;
                }
            }
            let Some((log, end)) = self.open(sibling, is_missed)? else { continue };
            if !self.is_known(end, sibling, rank)? {
                let (path, modified) = (sibling.path.clone(), sibling.written);
                found.push(Candidate { path, log, end, modified, rank, is_missed });
            }
        }
        found.reverse();
        Ok(found)
    }

    /// A generation whose own file is gone gets its place among the siblings from its copy.
    fn is_known(&mut self, end: Mark, sibling: &Sibling, rank: usize) -> io::Result<bool> {
        let open = self.source.generations.iter_mut().filter(|g| g.log().is_some() && !g.is_live);
        open.filter(|g| g.seen == end).for_each(|twin| _ = twin.rank.get_or_insert(rank));
        Ok(self.around.earlier_nearby.contains(&end) || self.source.has(end, sibling.identity)?)
    }

    fn is_missed(&self, sibling: &Sibling) -> bool {
        let mut finished = self.source.finished.iter();
        self.is_recent(sibling)
            || finished.any(|old| old.identity == sibling.identity && old.end.offset < sibling.len)
            || (self.source.is_fresh
                && !sibling.is_compressed
                && (self.around.is_wanted)(&sibling.path)
                && !(self.around.is_followed)(&sibling.path))
    }

    /// For a log that only the collector's cursor knows, the rotated file where that cursor is.
    fn resumed_at(&mut self, siblings: &mut [Sibling]) -> io::Result<Option<usize>> {
        if self.source.is_fresh {
            for (rank, sibling) in siblings.iter_mut().enumerate().rev() {
                if self.holds_any(sibling, &self.sought_in(sibling))?.is_some() {
                    return Ok(Some(rank));
                }
            }
        }
        Ok(None)
    }

    /// At the first search of a run, takes the fingerprint of a file that is not to be shipped.
    fn note_earlier(&mut self, sibling: &mut Sibling) -> io::Result<()> {
        let is_first_search = self.source.is_fresh || self.source.is_restored;
        if !is_first_search || sibling.stamp.is_none() || self.is_recent(sibling) {
            return Ok(());
        } else if sibling.is_compressed {
            if self.source.is_fresh && self.is_rotated(sibling) {
                self.around.pass_over(&sibling.path, "it was compressed before it was followed");
            }
            return Ok(());
        }
        let is_noted = self.source.finished.iter().any(|old| old.identity == sibling.identity);
        if !is_noted
            && self.earlier.len() < EARLIER_FILES
            && self.sought_in(sibling).is_empty()
            && let Some((_, end)) = self.open(sibling, false)?
            && !self.source.has(end, sibling.identity)?
        {
            let identity = Some(sibling.identity).filter(|_| self.is_rotated(sibling));
            let (identity, modified) = (identity.unwrap_or_default(), sibling.modified);
            self.earlier.push(Finished { identity, end, modified });
        }
        Ok(())
    }
}
