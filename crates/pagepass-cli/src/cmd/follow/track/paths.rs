//! Decides what a path that matches the patterns is: a log of its own, or a form of another one.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::file::{self, LogFile, unless_shrunk};
use super::mark::Mark;
use super::names::{self, Stamp};
use super::source::{PADDING, Source};
use super::{SourceId, Tracker};

/// How long copytruncate may take from creating its copy to truncating the log. It syncs the copy
/// in between, so each byte adds to that, at the 10 MB a second of a slow disk.
const COPY_NANOS: u64 = 10_000_000_000;
const COPY_NANOS_PER_BYTE: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Log,
    /// Rotation puts this source's files there.
    RotatedFrom(SourceId),
    /// It is new and empty, beside a log whose copy it may become.
    Empty,
    /// It is new and repeats the start of a log beside it, which may be about to be truncated.
    Copy,
}

impl Tracker {
    pub(super) fn scan(&mut self) {
        let found = self.watcher.scan();
        self.take_in(&found);
    }

    pub(super) fn take_in(&mut self, found: &BTreeSet<PathBuf>) {
        self.passed_over.retain(|path| found.contains(path));
        self.examine_all(found);
        let gone = self.ids.iter().filter(|(path, _)| !found.contains(*path)).map(|(_, &id)| id);
        gone.collect::<Vec<_>>().into_iter().for_each(|id| self.refresh(id));
    }

    /// The shorter first, so that a log is followed before its rotated forms are judged.
    pub(super) fn examine_all(&mut self, paths: &BTreeSet<PathBuf>) {
        let mut paths: Vec<_> = paths.iter().collect();
        paths.sort_by_key(|path| path.as_os_str().len());
        paths.into_iter().for_each(|path| self.examine(path));
    }

    /// Looks at a path that matches the patterns.
    pub(super) fn examine(&mut self, path: &Path) {
        if !self.settings.is_wanted(path) {
            return;
        } else if let Some(plain) = path.file_name().and_then(names::uncompressed) {
            return self.examine_compressed(path, &path.with_file_name(plain));
        }
        let role = self.role(path);
        let (found, id) = (file::regular(path), self.ids.get(path).copied());
        let key = found.as_ref().ok().and_then(Option::as_ref).map(file::key);
        let owner = key.and_then(|key| self.files.get(&key)).map(|&(owner, _)| owner);
        let other = owner.filter(|&owner| Some(owner) != id && role != Role::RotatedFrom(owner));
        if let Some(entry) = other.and_then(|id| self.entries.get_mut(&id)) {
            let mut generations = entry.source.generations.iter_mut();
            if let Some(same) = generations.find(|g| g.log().map(|log| log.key) == key) {
                same.alias = Some(path.to_owned());
            }
        }
        match (id, role) {
            (Some(id), _) => self.refresh(id),
            // Even with no file there: one may have come and been rotated away already.
            (None, Role::Log) if owner.is_none() => {
                let id = self.add(Source::new(path.to_owned(), self.horizon));
                self.refresh(id);
            }
            // A source that is kept for its rotated files alone ends with the last of them.
            (None, Role::RotatedFrom(id)) if key.is_none() => self.refresh_if_dormant(id),
            (None, _) => {}
        }
    }

    /// A compressed file is read only as a generation of the log that it is named after.
    fn examine_compressed(&mut self, path: &Path, plain: &Path) {
        if !path.exists() {
            self.passed_over.remove(path);
            return;
        }
        let is_read = self.ids.contains_key(plain) || self.rotated_from(plain).is_some();
        let is_partial = plain.exists() && self.watcher.patterns().matches(plain);
        if !is_read && !is_partial {
            let why = "it is compressed, and not a rotated file of a followed log";
            super::pass_over(&mut self.passed_over, path, why);
        }
    }

    fn refresh_if_dormant(&mut self, id: SourceId) {
        if self.entries.get(&id).is_some_and(|entry| entry.source.generations.is_empty()) {
            self.refresh(id);
        }
    }

    /// The followed logs beside `path` that it is named after.
    pub(super) fn neighbours(&self, path: &Path) -> Vec<SourceId> {
        let names = names::possible_logs(path.file_name().unwrap_or_default());
        names.filter_map(|name| self.ids.get(&path.with_file_name(name)).copied()).collect()
    }

    /// The source whose rotation is known to use this name.
    pub(super) fn rotated_from(&self, path: &Path) -> Option<SourceId> {
        let name = path.file_name()?.as_bytes();
        // What the kubelet calls a rotated file while it compresses it.
        let name = OsStrExt::from_bytes(name.strip_suffix(b".tmp").unwrap_or(name));
        self.neighbours(path).into_iter().find(|id| {
            let source = &self.entries[id].source;
            let stamp = Stamp::between(source.path.file_name().unwrap_or_default(), name);
            source.rotates_to(stamp.filter(|stamp| !stamp.numbers.is_empty()).as_ref())
        })
    }

    /// A path that stays undecided is examined again at every tick.
    pub(super) fn role(&mut self, path: &Path) -> Role {
        self.undecided.remove(path);
        let neighbours = self.neighbours(path);
        if neighbours.is_empty() {
            return Role::Log;
        } else if let Some(id) = self.rotated_from(path) {
            return Role::RotatedFrom(id);
        }
        let own = self.ids.get(path).map(|id| &self.entries[id].source);
        if own.is_some_and(|own| own.live().is_some() && own.is_in_place().unwrap_or(true)) {
            return Role::Log;
        }
        // The copy is judged first: if the log is truncated after that, the refresh sees it.
        let role = self.role_by_content(path, &neighbours).unwrap_or(Role::Log);
        for id in neighbours {
            if let Some(entry) = self.entries.get_mut(&id) {
                entry.source.is_unsure |= entry.source.generations.len() > 1;
                self.refresh(id);
            }
        }
        if let Some(id) = self.rotated_from(path) {
            return Role::RotatedFrom(id);
        } else if role != Role::Log {
            self.undecided.insert(path.to_owned(), role);
        }
        role
    }

    fn role_by_content(&self, path: &Path, neighbours: &[SourceId]) -> io::Result<Role> {
        let Some(log) = LogFile::open(path)?.filter(|log| !self.files.contains_key(&log.key))
        else {
            return Ok(Role::Log);
        };
        let (metadata, born) = (log.file.metadata()?, log.identity.born);
        let began = if born == 0 { file::modified(&metadata) } else { born };
        let patience = metadata.len().saturating_mul(COPY_NANOS_PER_BYTE) + COPY_NANOS;
        if file::nanos(SystemTime::now()).abs_diff(began) > patience {
            return Ok(Role::Log);
        }
        let end = unless_shrunk(Mark::first(&log, metadata.len(), Some(PADDING)))?;
        let Some(end) = end.filter(|end| !end.is_empty()) else { return Ok(Role::Empty) };
        let lives = neighbours.iter().filter_map(|id| self.entries[id].source.live()?.log());
        for live in lives {
            if live.identity.born <= born && end.holds(live)? {
                return Ok(Role::Copy);
            }
        }
        Ok(Role::Log)
    }
}
