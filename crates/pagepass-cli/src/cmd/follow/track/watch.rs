//! Finds the paths that match the patterns, and hears from inotify when to look again.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::file::{LogFile, is_absent};
use super::names;
use crate::base::failure::{reason, say};
use crate::cmd::follow::pattern::{Patterns, Place, Role};
use crate::fs::kind::FileSystem;

/// An inotify watch descriptor.
pub type Watch = i32;

#[derive(Debug)]
pub struct Event {
    pub watch: Watch,
    flags: ReadFlags,
    name: Option<OsString>,
}

/// Blocks until there are events, and returns as many as one read brings.
pub fn read_events(inotify: &OwnedFd, buffer: &mut [MaybeUninit<u8>]) -> Result<Vec<Event>, Errno> {
    let (mut reader, mut events) = (inotify::Reader::new(inotify, buffer), Vec::new());
    while events.is_empty() || !reader.is_buffer_empty() {
        let event = reader.next()?;
        let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
        events.push(Event { watch: event.wd(), flags: event.events(), name });
    }
    Ok(events)
}

/// What some events call for.
#[derive(Debug, Default)]
pub struct News {
    /// A directory on the way changed, or events were lost: nothing can be trusted.
    pub must_scan: bool,
    /// Matching paths that appeared or went.
    pub paths: BTreeSet<PathBuf>,
    /// Watches on files.
    pub files: BTreeSet<Watch>,
}

#[derive(Debug, Default)]
pub struct Watcher {
    inotify: Option<Arc<OwnedFd>>,
    patterns: Patterns,
    directories: HashMap<Watch, Vec<(PathBuf, Place)>>,
    /// Whether something can change without an event, so that everything must be polled.
    is_blind: bool,
    /// The directories that could not be read in the last scan.
    unreadable: BTreeSet<PathBuf>,
}

impl Watcher {
    pub fn new(patterns: Patterns) -> Self {
        let inotify = inotify::init(CreateFlags::CLOEXEC).map(Arc::new);
        let mut watcher = Self { inotify: inotify.ok(), patterns, ..Self::default() };
        if watcher.inotify.is_none() {
            watcher.go_blind("inotify is not to be had (raise fs.inotify.max_user_instances)");
        }
        watcher
    }

    pub fn inotify(&self) -> Option<Arc<OwnedFd>> {
        self.inotify.clone()
    }

    pub fn patterns(&self) -> &Patterns {
        &self.patterns
    }

    pub fn must_poll(&self) -> bool {
        self.is_blind || !self.unreadable.is_empty()
    }

    pub fn unreadable(&self) -> Option<&PathBuf> {
        self.unreadable.first()
    }

    fn go_blind(&mut self, why: impl std::fmt::Display) {
        if !std::mem::replace(&mut self.is_blind, true) {
            say(format_args!("polling for changes, because {why}"));
        }
    }

    fn add(&mut self, path: &Path, shown: &Path, flags: WatchFlags) -> Result<Watch, Errno> {
        let added = inotify::add_watch(self.inotify.as_ref().ok_or(Errno::NOSYS)?, path, flags);
        if added == Err(Errno::NOSPC) {
            let (shown, remedy) = (shown.display(), "raise fs.inotify.max_user_watches");
            self.go_blind(format_args!("no watch is left for {shown} ({remedy})"));
        }
        added
    }

    /// Watches the file itself, which goes on working whatever names it has.
    pub fn watch_file(&mut self, log: &LogFile, path: &Path) -> Option<Watch> {
        let flags = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let by_descriptor = PathBuf::from(format!("/proc/self/fd/{}", log.file.as_raw_fd()));
        let watch = self.add(&by_descriptor, path, flags);
        if watch.is_err() || FileSystem::of(&log.file).is_none_or(FileSystem::is_remote) {
            self.go_blind(format_args!("{} can change without notice", path.display()));
        }
        watch.ok()
    }

    pub fn unwatch(&self, watch: Watch) {
        if let Some(inotify) = &self.inotify {
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    /// Every path that matches, whether or not it leads to a file. Watches the directories anew.
    pub fn scan(&mut self) -> BTreeSet<PathBuf> {
        let (old, mut found) = (std::mem::take(&mut self.directories), BTreeSet::new());
        let reported = std::mem::take(&mut self.unreadable);
        self.walk(Path::new("/"), Patterns::ROOT, &reported, &mut found);
        old.keys().filter(|old| !self.directories.contains_key(old)).for_each(|&w| self.unwatch(w));
        found
    }

    fn walk(
        &mut self,
        directory: &Path,
        place: Place,
        reported: &BTreeSet<PathBuf>,
        found: &mut BTreeSet<PathBuf>,
    ) {
        // First, so that nothing can appear between the listing and the watch.
        self.watch_directory(directory, place);
        let names = match self.patterns.only_names(place) {
            Some(names) => Ok(names.cloned().collect::<Vec<_>>()),
            None => directory.read_dir().map(|all| all.flatten().map(|e| e.file_name()).collect()),
        };
        if let Some(error) = names.as_ref().err().filter(|error| !is_absent(error)) {
            if !reported.contains(directory) {
                say(format_args!("cannot read {}: {}", directory.display(), reason(error)));
            }
            self.unreadable.insert(directory.to_owned());
        }
        for name in names.unwrap_or_default() {
            let path = directory.join(&name);
            found.extend(self.compressed_log(directory, place, &name));
            for role in self.patterns.roles(place, &name) {
                let (next, metadata) = match role {
                    Role::Directory(next) => (next, path.metadata()),
                    Role::RealDirectory(next) => (next, path.symlink_metadata()),
                    Role::File => {
                        found.insert(path.clone());
                        continue;
                    }
                };
                // What cannot be told is walked into, where its error is reported.
                if metadata.map_or_else(|error| !is_absent(&error), |metadata| metadata.is_dir()) {
                    self.walk(&path, next, reported, found);
                }
            }
        }
    }

    /// For `app.log.gz`, the path of `app.log` if that matches: it may have come and gone unseen.
    fn compressed_log(&self, directory: &Path, place: Place, name: &OsStr) -> Option<PathBuf> {
        let plain = names::uncompressed(name)?;
        self.patterns.roles(place, plain).contains(&Role::File).then(|| directory.join(plain))
    }

    fn watch_directory(&mut self, directory: &Path, place: Place) {
        let flags =
            WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE | WatchFlags::ONLYDIR;
        let watch = self.add(directory, directory, flags);
        if let Ok(watch) = watch {
            self.directories.entry(watch).or_default().push((directory.to_owned(), place));
        }
        let is_remote = || FileSystem::at(directory).is_some_and(FileSystem::is_remote);
        // A directory that is only passed through may be closed to listing, and so to watching.
        let is_closed = watch == Err(Errno::ACCESS);
        if (is_closed && self.patterns.has_files(place)) || is_remote() {
            self.go_blind(format_args!("{} can change without notice", directory.display()));
        }
    }

    pub fn sort(&self, events: &[Event]) -> News {
        let mut news = News::default();
        for Event { watch, flags, name } in events {
            let (Some(places), Some(name)) = (self.directories.get(watch), name) else {
                news.must_scan |= flags.contains(ReadFlags::QUEUE_OVERFLOW)
                    || self.directories.contains_key(watch);
                news.files.insert(*watch);
                continue;
            };
            for (directory, place) in places {
                news.paths.extend(self.compressed_log(directory, *place, name));
                for role in self.patterns.roles(*place, name) {
                    match role {
                        Role::File => drop(news.paths.insert(directory.join(name))),
                        Role::Directory(_) => news.must_scan = true,
                        Role::RealDirectory(_) => {
                            news.must_scan |= flags.contains(ReadFlags::ISDIR)
                        }
                    }
                }
            }
        }
        news
    }
}
