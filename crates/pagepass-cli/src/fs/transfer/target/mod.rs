//! The destination: where copies are built, and how they get their names.
//!
//! **A name only ever shows a whole file.** A file is built under a hidden name and renamed. A new
//! directory is too, with all that is in it, so its files need no rename of their own: that is
//! why a new tree costs no more than in tools that promise nothing.
//!
//! Whoever has the bytes, from a disk or a connection, goes the same way: [`Dir::admit`] gives a
//! [`Slot`], [`Slot::create`] an [`Incoming`] to write to, and [`Incoming::publish`] names it.

mod attributes;
mod dir;
mod incoming;
mod journal;
mod links;
mod mirror;
mod node;
mod slot;
mod stage;
#[cfg(test)]
mod tests;
mod view;
mod waiting;
mod whole;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::fs::syncfs;

pub use dir::Dir;
pub use incoming::{Incoming, RESUMABLE};
pub use slot::Slot;
pub use waiting::another_copy_waits;

use self::attributes::Attributes;
use self::journal::Journal;
use super::entry::{Entry, Meta, Name, Place, nanos};
use super::fault::{Blame, Result};
use super::landing::{Landing, or_dot};
use super::names::digest;
use super::options::Options;
use super::report::Report;
use crate::base::failure::Failure;
use crate::fs::publish::sync_directory;

/// The most work on small files that a kill makes the next run repeat.
const JOURNAL_DELAY: Duration = Duration::from_millis(100);

/// Where the names come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// This machine. As in cp, a file is written through a link or device that has its name.
    Local,
    /// Another machine. Nothing is written through, and all is synced before it counts as done.
    Remote,
}

/// What all the directories of one copy share.
pub struct Target {
    pub options: Arc<Options>,
    pub report: Arc<Report>,
    origin: Origin,
    /// The directory that the operands land in. It holds the descriptor.
    root: Arc<Place>,
    device: u64,
    wants_directory: bool,
    /// Notes each finished file. `finished` is what an earlier run noted, sorted.
    journal: Journal,
    finished: Vec<u128>,
    links: links::Links,
    /// A source directory that merges into the root, which gets its attributes last of all.
    merged: Mutex<Option<Entry>>,
    /// A directory on each file system that was written to.
    file_systems: Mutex<HashMap<u64, OwnedFd>>,
    interrupted: AtomicBool,
    mirror: Option<mirror::Shared>,
}

impl Target {
    /// Returns the directory that `sources` land in. They tell this command's journal from others.
    pub fn open(
        landing: Landing,
        sources: &[PathBuf],
        origin: Origin,
        options: Arc<Options>,
        report: Arc<Report>,
    ) -> std::result::Result<Arc<Dir>, Failure> {
        let failed = |fault: super::fault::Fault| fault.at(or_dot(&landing.path));
        let fd = landing.dir.try_clone().or_sink("open").map_err(failed)?;
        let meta = Meta::of(&fd).or_sink("open").map_err(failed)?;

        let mut command = vec![landing.rename.as_deref().unwrap_or_default().to_bytes()];
        command.extend(sources.iter().map(|source| source.as_os_str().as_bytes()));
        let key = format!("{:016x}", digest(&[&command.join(&0)]) as u64);
        let name = stage::journal_name(key.as_bytes());
        let mirror =
            options.mirror.as_ref().map(|rules| mirror::Shared::new(rules, &landing, &report));
        let mirror = mirror.transpose()?;
        let dress = options.mirror.as_ref().map(|rules| {
            format!(
                "{:?}",
                (&rules.chmod, &rules.chown, rules.owner, rules.group, options.preserve)
            )
        });
        let subject = digest(&[&options.shape(), dress.unwrap_or_default().as_bytes()]);
        let journal = Journal::new(name, subject, JOURNAL_DELAY);
        let mut finished =
            if options.dry_run { journal.peek(fd.as_fd()) } else { journal.resume(fd.as_fd()) };
        finished.sort_unstable();

        let root = Place::root(&landing.path, Some(fd));
        let target = Self {
            options,
            report,
            origin,
            root: Arc::clone(&root),
            device: meta.id.0,
            wants_directory: landing.wants_directory,
            journal,
            finished,
            links: links::Links::default(),
            merged: Mutex::default(),
            file_systems: Mutex::default(),
            interrupted: AtomicBool::new(false),
            mirror,
        };
        Ok(Arc::new(Dir::existing(Arc::new(target), landing.dir, root, meta)))
    }

    /// From now on, what is unfinished stays as it is, for the next run to resume.
    pub fn interrupt(&self) {
        self.interrupted.store(true, SeqCst);
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(SeqCst) || std::thread::panicking()
    }

    /// Ends the copy, once every directory but the root has been dropped.
    pub fn finish(&self) {
        if self.is_interrupted() {
            return self.journal.flush(self.fd());
        }
        if self.journal.exists() {
            self.journal.remove(self.fd());
        }
        self.delete_extraneous();
        if let Err(fault) = self.settle() {
            self.unsettle();
            let path = self.root.destination(&Name::new(c".".into()));
            self.report.error(&fault.at(or_dot(&path)));
        }
    }

    fn settle(&self) -> Result<()> {
        if self.options.dry_run {
            return Ok(());
        }
        let merged =
            self.merged.lock().unwrap().take().filter(|entry| !self.is_dressed(self.fd(), entry));
        let merged = merged.map_or(Ok(()), |entry| {
            Attributes::of(&entry, self.options.preserve).apply(self.fd(), true, &self.report)
        });
        if self.origin == Origin::Remote {
            self.file_systems.lock().unwrap().values().try_for_each(syncfs).or_sink("sync")?;
        }
        if self.options.sync {
            sync_directory(self.fd()).or_sink("sync")?;
        }
        merged
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.root.anchor.as_ref().expect("a destination's root is open").as_fd()
    }

    /// Whether finished work is synced now and then, so that it can be resumed after a crash.
    fn checkpoints(&self) -> bool {
        self.options.sync || self.origin == Origin::Remote
    }

    /// Notes that the file `made`, in this state, is a copy of `source` in that state.
    fn note_finished(&self, source: &Meta, made: &Meta) -> Result<()> {
        // The journal can vouch only for its own mount.
        if made.id.0 == self.device {
            self.journal.record(self.fd(), pairing(source, made));
        }
        if self.checkpoints() {
            self.journal.checkpoint(|| Ok(syncfs(self.fd())?)).or_sink("sync")?;
        }
        Ok(())
    }

    fn was_finished(&self, source: &Meta, found: &Meta) -> bool {
        !self.finished.is_empty() && self.finished.binary_search(&pairing(source, found)).is_ok()
    }
}

fn pairing(source: &Meta, copy: &Meta) -> u128 {
    let nanos = |time| nanos(time) as u64;
    let of_source =
        [source.id.0, source.id.1, source.size, nanos(source.modified), nanos(source.changed)];
    let of_copy = [copy.id.1, copy.size, nanos(copy.changed)];
    // This runs for every file, so it is kept to one block of BLAKE3.
    let words: [u64; 8] =
        std::array::from_fn(|i| if i < 5 { of_source[i] } else { of_copy[i - 5] });
    let hash = blake3::hash(words.map(u64::to_le_bytes).as_flattened());
    u128::from_le_bytes(*hash.as_bytes().first_chunk().expect("32 bytes"))
}
