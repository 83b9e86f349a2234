//! The parallel walk over the sources. It tells a [`Sink`] what it finds, parents first.
//!
//! Memory does not grow with the tree: a directory is read a batch at a time, and is forgotten
//! when the last thing in it is done.

mod exclude;
mod mirror;
mod pool;
mod sink;

use std::collections::HashSet;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{CWD, FileType, Mode, OFlags, RawDir, openat, readlinkat};
use rustix::io::Errno;

pub use exclude::Exclude;
pub use mirror::{is_one_file, read_filter_file};
use pool::{Pool, Worker};
pub use pool::{Threads, thread};
pub use sink::Sink;

use super::entry::{Entry, FileId, Meta, Name, Place, Xattrs};
use super::fault::{Blame, Fault, Result};
use super::landing::rounds;
use super::mirror::selection::Selection;
use super::names::is_work_name;
use super::options::{Follow, Options};
use super::report::Report;
use super::xattr::{self, Holder};

/// The deepest tree that is copied.
pub const MAX_DEPTH: usize = 10_000;
/// Names read from a directory at a time, and sorted by inode, which is their order on the disk.
const BATCH: usize = 4096;
/// An idle thread is given half of a batch, unless waking it would take longer than the work.
const WORTH_SHARING: usize = 8;
/// Nothing waits behind a file of this size.
const SLOW_FILE: u64 = 1 << 20;

/// An open source directory, and its counterpart in the sink.
pub struct Folder<D> {
    pub dir: D,
    pub place: Arc<Place>,
    /// `None` where the names are operands, whose paths start at the current directory.
    fd: Option<OwnedFd>,
    id: FileId,
    depth: usize,
    follows: bool,
    parent: Option<Arc<Self>>,
    view: mirror::View,
}

impl<D> Folder<D> {
    fn root(dir: D, place: Arc<Place>, follows: bool) -> Self {
        let view = mirror::View::default();
        Self { dir, place, fd: None, id: (0, 0), depth: 0, follows, parent: None, view }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_ref().map_or(CWD, AsFd::as_fd)
    }

    pub fn is_mount_point(&self, entry: &Entry) -> bool {
        self.fd.is_some() && entry.meta.id.0 != self.id.0
    }

    /// Opens an entry for reading. If a FIFO has taken a regular file's place, that does not block.
    pub fn open(&self, name: &Name, kind: FileType) -> Result<OwnedFd> {
        let mut flags = OFlags::CLOEXEC | OFlags::NOCTTY;
        flags.set(OFlags::NOFOLLOW, !self.follows);
        flags.set(OFlags::DIRECTORY, kind.is_dir());
        let open = |flags| openat(self.fd(), name.from(), flags, Mode::empty());
        match open(if kind.is_file() { flags | OFlags::NONBLOCK } else { flags }) {
            // Someone holds a lease, and must be waited for.
            Err(Errno::AGAIN) => open(flags),
            result => result,
        }
        .or_source("open")
    }
}

/// A name, and its type if the directory told it.
struct Listed {
    name: Name,
    kind: FileType,
    inode: u64,
    /// In a sync, what the operands want of this directory, if they name it.
    selection: Option<Box<Selection>>,
}

enum Task<D> {
    /// Read the next batch of names.
    List(Arc<Folder<D>>),
    /// Visit these, the last first.
    Visit(Arc<Folder<D>>, Vec<Listed>),
}

pub struct Walk<'a, S> {
    pub sink: &'a S,
    pub options: &'a Options,
    pub exclude: &'a Exclude,
    pub report: &'a Report,
    pub threads: Threads,
}

impl<S: Sink> Walk<'_, S> {
    /// Walks the `sources`, which land in `root`. In a copy, one source may get the name `rename`.
    pub fn run(
        &self,
        sources: &[PathBuf],
        rename: Option<&CStr>,
        root: impl Fn() -> S::Dir,
        place: &Arc<Place>,
    ) {
        if self.options.mirror.is_some() {
            return self.mirror(sources, root(), place);
        }
        let rounds = rounds(sources, rename);
        // One file must not overwrite another, as `a/x b/x DIR` would. Directories merge.
        let (mut taken, has_clashes) = (HashSet::new(), rounds.len() > 1);
        let follows = self.options.follow != Follow::Never;
        let is_file =
            |name: &Name| Meta::at(CWD, name.from(), follows).is_ok_and(|m| !m.kind().is_dir());
        for mut operands in rounds {
            operands.retain(|name| {
                let clashes = has_clashes && is_file(name) && !taken.insert(name.to.clone());
                if clashes {
                    let fault = Fault::source("copy", "an earlier source has the same name");
                    self.report.fault(place, name, fault);
                }
                !clashes
            });
            self.run_round(operands, root(), Arc::clone(place));
            self.sink.end_round();
        }
        if !self.sink.is_closed() {
            self.exclude.notices().for_each(|notice| self.report.notice(notice));
        }
    }

    fn run_round(&self, operands: Vec<Name>, dir: S::Dir, place: Arc<Place>) {
        let follows = self.options.follow != Follow::Never;
        let root = Folder::root(dir, place, follows);
        let useful = if self.options.recursive { usize::MAX } else { operands.len() };
        let Threads { least, most } = self.threads;
        let threads = Threads { least: least.min(useful), most: most.min(useful) };
        let unknown = |name| Listed { name, kind: FileType::Unknown, inode: 0, selection: None };
        let first = Task::Visit(Arc::new(root), operands.into_iter().rev().map(unknown).collect());
        self.run_tasks(threads, first);
    }

    fn run_tasks(&self, threads: Threads, first: Task<S::Dir>) {
        Pool::run(threads, first, |worker| {
            let mut state = S::State::default();
            while let Some(task) = worker.next() {
                let (folder, batch) = match task {
                    _ if self.sink.is_closed() => continue,
                    Task::Visit(folder, batch) => (folder, batch),
                    Task::List(folder) => (Arc::clone(&folder), self.list(&worker, folder)),
                };
                self.visit_batch(&worker, &mut state, &folder, batch);
            }
        });
    }

    fn list(&self, worker: &Worker<'_, Task<S::Dir>>, folder: Arc<Folder<S::Dir>>) -> Vec<Listed> {
        let mut batch = Vec::new();
        let fail = |fault| {
            let above = folder.place.parent.as_deref().unwrap_or(&folder.place);
            self.report.fault(above, &folder.place.name, fault);
        };
        if self.options.mirror.is_some() {
            return self.list_mirrored(worker, &folder).map_err(fail).unwrap_or_default();
        }
        match read_batch(folder.fd(), &mut batch).or_source("list") {
            Ok(true) => worker.push(Task::List(Arc::clone(&folder))),
            Ok(false) => {}
            Err(fault) => fail(fault),
        }
        batch
            .sort_unstable_by_key(|listed| std::cmp::Reverse((listed.kind.is_dir(), listed.inode)));
        batch
    }

    fn visit_batch(
        &self,
        worker: &Worker<'_, Task<S::Dir>>,
        state: &mut S::State,
        folder: &Arc<Folder<S::Dir>>,
        mut batch: Vec<Listed>,
    ) {
        let give_away = |part: Vec<Listed>| {
            if !part.is_empty() {
                worker.push(Task::Visit(Arc::clone(folder), part));
            }
        };
        while let Some(listed) = batch.pop().filter(|_| !self.sink.is_closed()) {
            if batch.len() >= WORTH_SHARING && worker.others_are_idle() {
                give_away(batch.drain(..batch.len() / 2).collect());
            }
            let (entry, opened) = match self.examine(folder, &listed) {
                Ok(Some(found)) => found,
                Ok(None) => continue,
                Err(fault) => {
                    self.report.fault(&folder.place, &listed.name, fault);
                    continue;
                }
            };
            if entry.meta.kind().is_dir() || entry.meta.size >= SLOW_FILE {
                give_away(std::mem::take(&mut batch));
            }
            match self.hand_over(state, folder, &entry, opened, listed.selection) {
                Ok(Some(child)) => worker.push(Task::List(Arc::new(child))),
                Ok(None) => {}
                Err(fault) => self.report.fault(&folder.place, &entry.name, fault),
            }
        }
    }

    /// Describes an entry, and opens it if it is a directory or about to be read. `None` if it is
    /// left out.
    fn examine(
        &self,
        at: &Folder<S::Dir>,
        Listed { name, kind, .. }: &Listed,
    ) -> Result<Option<(Entry, Option<OwnedFd>)>> {
        let stat = || at.stat(name);
        let is_vague = *kind == FileType::Unknown || (kind.is_symlink() && at.follows);
        let known = is_vague.then(stat);
        let kind = if let Some(Ok(meta)) = &known { meta.kind() } else { *kind };
        if self.exclude.matches(&at.place, name, kind.is_dir()) {
            return Ok(None);
        }
        if is_work_name(&name.to) {
            let path = at.place.source(name);
            self.report
                .notice(format!("left out '{}': part of an unfinished copy", path.display()));
            return Ok(None);
        }
        let opened = match kind {
            FileType::Directory if !self.options.recursive => {
                return Err(Fault::source("copy", "it is a directory").remedy("use -r"));
            }
            FileType::Directory => Some(at.open(name, kind)?),
            // If this fails, it is for the sink to say so: it may not need the bytes.
            FileType::RegularFile if S::READS => at.open(name, kind).ok(),
            _ => None,
        };
        let mut meta = match &opened {
            Some(fd) => Meta::of(fd).or_source("read")?,
            None => known.unwrap_or_else(stat)?,
        };
        if self.options.preserve.default_mode {
            let gets_all = meta.kind().is_dir() || meta.kind().is_socket();
            meta.mode = meta.mode & !0o7777 | if gets_all { 0o777 } else { 0o666 };
        }
        let xattrs = self.xattrs(at, name, opened.as_ref())?;
        let mut entry = Entry { name: name.clone(), meta, xattrs };
        if self.options.mirror.is_some() {
            self.note_visit(at, &entry);
            self.sink.adapt(&mut entry);
        }
        Ok(Some((entry, opened)))
    }

    fn xattrs(&self, at: &Folder<S::Dir>, name: &Name, opened: Option<&OwnedFd>) -> Result<Xattrs> {
        let preserve = self.options.preserve;
        if !preserve.acls() && !preserve.xattrs {
            return Ok(Vec::new());
        }
        let wanted = |name: &CStr| preserve.keeps(name);
        let path = || xattr::path_through(at.fd(), name.from());
        match opened {
            Some(fd) => Holder::Open(fd.as_fd()).read(wanted),
            None if at.follows => Holder::Path(&path()).read(wanted),
            None => Holder::Link(&path()).read(wanted),
        }
        .or_source("read the attributes of")
    }

    /// Gives an entry to the sink, and returns the directory to descend into, if it is one.
    fn hand_over(
        &self,
        state: &mut S::State,
        at: &Arc<Folder<S::Dir>>,
        entry: &Entry,
        opened: Option<OwnedFd>,
        selection: Option<Box<Selection>>,
    ) -> Result<Option<Folder<S::Dir>>> {
        match entry.meta.kind() {
            FileType::Directory => {
                return self.enter(at, entry, opened.ok_or_else(Fault::changed)?, selection);
            }
            FileType::Symlink => {
                let text = readlinkat(at.fd(), entry.name.from(), Vec::new()).or_source("read")?;
                self.sink.node(at, entry, &text)?;
            }
            // As in cp, FIFOs and devices are read unless the copy is recursive.
            kind if self.options.recursive && !kind.is_file() => self.sink.node(at, entry, c"")?,
            _ => self.sink.file(state, at, entry, opened)?,
        }
        Ok(None)
    }

    fn enter(
        &self,
        at: &Arc<Folder<S::Dir>>,
        entry: &Entry,
        fd: OwnedFd,
        selection: Option<Box<Selection>>,
    ) -> Result<Option<Folder<S::Dir>>> {
        let (id, follows) = (entry.meta.id, self.options.follow == Follow::Always);
        let mut above = std::iter::successors(Some(&**at), |folder| folder.parent.as_deref());
        if follows && selection.is_none() && above.any(|folder| folder.id == id) {
            return Err(Fault::source("copy", "its links go round in a circle").remedy("use -P"));
        }
        if at.depth == MAX_DEPTH {
            return Err(Fault::source("copy", format!("it is over {MAX_DEPTH} levels deep")));
        }
        let dir = self.sink.directory(at, entry)?;
        if self.options.mirror.is_some() {
            return self.descend(at, entry, dir, Some(fd), selection);
        }
        if self.options.one_file_system && at.is_mount_point(entry) {
            return Ok(None);
        }
        let (place, parent) = (at.place.child(&entry.name), Some(Arc::clone(at)));
        let (depth, view) = (at.depth + 1, mirror::View::default());
        Ok(Some(Folder { dir, place, fd: Some(fd), id, depth, follows, parent, view }))
    }
}

/// Appends about [`BATCH`] names, and returns whether there may be more.
fn read_batch(dir: BorrowedFd<'_>, batch: &mut Vec<Listed>) -> rustix::io::Result<bool> {
    let mut buffer = [MaybeUninit::uninit(); 32 << 10];
    let mut entries = RawDir::new(dir, &mut buffer);
    while let Some(entry) = entries.next().transpose()? {
        let name = entry.file_name();
        if name != c"." && name != c".." {
            let name = Name::new(CString::from(name));
            batch.push(Listed {
                name,
                kind: entry.file_type(),
                inode: entry.ino(),
                selection: None,
            });
        }
        if batch.len() >= BATCH && entries.is_buffer_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}
