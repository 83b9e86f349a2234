//! The walk of a sync: each directory is filtered and offered as a listing, and only what the
//! destination then asks for is visited.

mod filtering;

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustix::fs::{CWD, FileType, readlinkat};
use rustix::io::Errno;

pub use self::filtering::read_filter_file;
use super::pool::Worker;
use super::{Folder, Listed, Sink, Task, Walk, read_batch};
use crate::fs::transfer::entry::{Entry, Meta, Name, Place, c_string};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::mirror::filter::{Filter, Scope};
use crate::fs::transfer::mirror::selection::{Complaint, Selection};
use crate::fs::transfer::mirror::{Deletion, Item, Listing, Mirror, Verbosity};
use crate::fs::transfer::options::{Follow, Options};
use crate::fs::transfer::report::Count;

/// What a sync knows about a source directory.
#[derive(Default)]
pub struct View {
    scope: Scope,
    filter_files: Vec<Option<Vec<u8>>>,
    /// For a directory that the operands put together: the names that are still to be listed.
    chosen: Mutex<Vec<Listed>>,
    /// All of its contents are wanted, not only some names.
    is_whole: bool,
    is_empty_source: bool,
    is_sifted: bool,
}

/// Whether there is one source and it is no directory, so that the destination may be its new name.
pub fn is_one_file(sources: &[PathBuf], options: &Options) -> bool {
    let stat = |source| Meta::at(CWD, &c_string(source), options.follow == Follow::Always);
    options.mirror.as_ref().is_some_and(|rules| !rules.relative && rules.files.is_none())
        && matches!(sources, [source] if stat(source).is_ok_and(|meta| !meta.kind().is_dir()))
}

impl<S: Sink> Walk<'_, S> {
    fn rules(&self) -> (&Mirror, &Filter) {
        (self.options.mirror.as_ref().expect("this is a sync"), &self.exclude.filter)
    }

    /// Walks `sources` as one tree, whose top is a directory called `.` in `dir`.
    pub(super) fn mirror(&self, sources: &[PathBuf], dir: S::Dir, place: &Arc<Place>) {
        let ((rules, filter), report) = (self.rules(), self.report);
        let follows = self.options.follow == Follow::Always;
        let complain = |complaint| match complaint {
            Complaint::Fault(path, fault) => {
                report.fault(place, &Name { to: path.clone(), operand: Some(path) }, fault)
            }
            Complaint::Notice(notice) => report.notice(notice),
        };
        let top = Selection::new(sources, rules, filter, follows, complain);
        if !top.is_empty() {
            let root = Arc::new(Folder::root(dir, Arc::clone(place), follows));
            let first = match top.source() {
                Some(_) => Ok(Some(Task::Visit(root, vec![listed(c".".into(), top)]))),
                None => self
                    .enter_placeholder(&root, top)
                    .map(|top| top.map(|top| Task::List(Arc::new(top)))),
            };
            match first {
                Ok(first) => {
                    first.into_iter().for_each(|first| self.run_tasks(self.threads, first))
                }
                Err(fault) => report.fault(place, &Name::new(c".".into()), fault),
            }
        }
        self.sink.end_round();
    }

    fn enter_placeholder(
        &self,
        root: &Arc<Folder<S::Dir>>,
        top: Selection,
    ) -> Result<Option<Folder<S::Dir>>> {
        let mut entry = Entry::placeholder();
        self.sink.adapt(&mut entry);
        let dir = self.sink.directory(root, &entry)?;
        self.descend(root, &entry, dir, None, Some(Box::new(top)))
    }

    /// Goes into the directory `entry`, if the flags say so. `selection` is what the operands want of it.
    pub(super) fn descend(
        &self,
        at: &Arc<Folder<S::Dir>>,
        entry: &Entry,
        dir: S::Dir,
        mut fd: Option<OwnedFd>,
        selection: Option<Box<Selection>>,
    ) -> Result<Option<Folder<S::Dir>>> {
        let (rules, place) = (self.rules().0, at.place.child(&entry.name));
        let stays = self.options.one_file_system;
        if selection.is_none() && (!rules.recursive || (stays && at.is_mount_point(entry))) {
            return Ok(None);
        }
        let mut view = View { is_whole: true, is_sifted: self.sink.sifts(&dir), ..View::default() };
        if let Some(fd) = &fd {
            (view.scope, view.filter_files) =
                self.read_scope(fd.as_fd(), &at.view.scope, || place.prefix().len())?;
        }
        view.is_empty_source =
            selection.as_ref().is_some_and(|selection| selection.has_empty_source());
        if let Some(selection) = selection.filter(|selection| !selection.is_plain()) {
            // Where sources merge, what the empty one is missing could be anywhere below.
            self.report.counts.add(Count::EmptySources, view.is_empty_source.into());
            (view.is_whole, fd) = (selection.listed().next().is_some(), None);
            let enters =
                |above: &Meta, meta: &Meta| rules.recursive && !(stays && above.id.0 != meta.id.0);
            let children = selection.into_children(at.follows, enters)?.into_iter();
            view.chosen =
                Mutex::new(children.map(|(name, child)| listed(name, child)).rev().collect());
        }
        let (id, depth, parent) = (entry.meta.id, at.depth + 1, Some(Arc::clone(at)));
        Ok(Some(Folder { dir, place, fd, id, depth, follows: at.follows, parent, view }))
    }

    /// Reads, filters and sifts a batch of names. Returns those to visit, the last first.
    pub(super) fn list_mirrored(
        &self,
        worker: &Worker<'_, Task<S::Dir>>,
        folder: &Arc<Folder<S::Dir>>,
    ) -> Result<Vec<Listed>> {
        let (rules, view) = (self.rules().0, &folder.view);
        let mut batch = Vec::new();
        let has_more = match &folder.fd {
            // Whatever the cause, this is no directory that has just vanished: its names are unknown.
            Some(fd) => read_batch(fd.as_fd(), &mut batch).map_err(|errno| {
                Fault::source("list", crate::base::failure::reason(&errno.into()))
            })?,
            None => {
                let mut chosen = view.chosen.lock().unwrap();
                let rest = chosen.len().saturating_sub(super::BATCH);
                batch.extend(chosen.drain(rest..));
                rest > 0
            }
        };
        if has_more {
            worker.push(Task::List(Arc::clone(folder)));
        }
        let mut path = if self.rules().1.is_empty() && !rules.prunes_empty {
            Vec::new()
        } else {
            folder.place.prefix()
        };
        batch.retain_mut(|listed| {
            self.is_included(folder.fd(), &view.scope, &mut path, listed, folder.depth)
        });
        // rsync's order for a reader, and the disk's otherwise.
        if rules.verbosity != Verbosity::Silent || self.options.preserve.links {
            batch.sort_unstable_by(|a, b| {
                (b.kind.is_dir(), &b.name.to).cmp(&(a.kind.is_dir(), &a.name.to))
            });
        } else {
            batch.sort_unstable_by_key(|listed| {
                std::cmp::Reverse((listed.kind.is_dir(), listed.inode))
            });
        }
        if !view.is_sifted {
            batch.retain(|listed| self.is_taken(folder, listed));
            return Ok(batch);
        }
        let mut items = Vec::with_capacity(batch.len());
        let mut kept = Vec::with_capacity(batch.len());
        for listed in batch.into_iter().rev() {
            match self.describe(folder, &listed) {
                Ok(item) => {
                    items.push(item);
                    kept.push(listed);
                }
                Err(fault) => self.report.fault(&folder.place, &listed.name, fault),
            }
        }
        let listing = Listing {
            items,
            filter_files: view.filter_files.clone(),
            is_empty_source: view.is_empty_source,
            completes: view.is_whole && !has_more,
            follows_error: self.report.counts.get(Count::SourceErrors) > 0,
        };
        let mut needed = self.sink.sift(folder, listing)?.into_iter();
        kept.retain(|listed| needed.next() == Some(true) || listed.kind.is_dir());
        kept.reverse();
        Ok(kept)
    }

    /// Whether the flags ask for things of its kind. What could not be looked at gets its error later.
    fn is_taken(&self, folder: &Folder<S::Dir>, Listed { name, kind, .. }: &Listed) -> bool {
        let is_taken =
            matches!(kind, FileType::Directory | FileType::Unknown) || self.rules().0.takes(*kind);
        if !is_taken && !matches!(self.rules().0.deletion, Deletion::Only { .. }) {
            let flag = if kind.is_symlink() { "-l" } else { "-D" };
            self.report.notice(format!(
                "skipping non-regular file {:?} (use {flag})",
                folder.place.source(name)
            ));
        }
        is_taken
    }

    fn describe(&self, folder: &Folder<S::Dir>, listed: &Listed) -> Result<Item> {
        let name = &listed.name;
        let mut entry = Entry { name: name.clone(), meta: Meta::default(), xattrs: Vec::new() };
        if listed.kind.is_dir() || !self.is_taken(folder, listed) {
            return Ok(Item { entry, text: None });
        }
        entry.meta = folder.stat(name)?;
        entry.xattrs = self.xattrs(folder, name, None)?;
        let is_link = entry.meta.kind().is_symlink();
        let text = is_link
            .then(|| readlinkat(folder.fd(), name.from(), Vec::new()))
            .transpose()
            .or_source("read")?;
        self.note(folder, &entry);
        self.sink.adapt(&mut entry);
        Ok(Item { entry, text })
    }

    /// Counts an entry that is visited, unless its listing did.
    pub(super) fn note_visit(&self, folder: &Folder<S::Dir>, entry: &Entry) {
        if !folder.view.is_sifted || entry.meta.kind().is_dir() {
            self.note(folder, entry);
        }
    }

    fn note(&self, folder: &Folder<S::Dir>, entry: &Entry) {
        let (counts, meta) = (&self.report.counts, &entry.meta);
        counts.add(Count::Listed, 1);
        if !meta.kind().is_dir() {
            counts.add(Count::ListedBytes, meta.size);
            if self.rules().0.removes_sources {
                self.sink.ledger().inspect(|ledger| ledger.add(&folder.place, entry));
            }
        }
    }
}

impl<D> Folder<D> {
    /// A link that leads nowhere has not vanished, though following it gives the same error.
    pub(super) fn stat(&self, name: &Name) -> Result<Meta> {
        match Meta::at(self.fd(), name.from(), self.follows) {
            Err(Errno::NOENT)
                if self.follows
                    && self.view.is_whole
                    && Meta::at(self.fd(), name.from(), false).is_ok() =>
            {
                Err(Fault::source("follow", "the link leads nowhere"))
            }
            found => found.or_source("read"),
        }
    }
}

fn listed(to: CString, selection: Selection) -> Listed {
    let (path, is_directory) = selection.source().expect("every name below the top has a source");
    let (name, kind) = (Name { to, operand: Some(path.into()) }, FileType::Unknown);
    match is_directory {
        true => Listed {
            name,
            kind: FileType::Directory,
            inode: 0,
            selection: Some(Box::new(selection)),
        },
        false => Listed { name, kind, inode: 0, selection: None },
    }
}
