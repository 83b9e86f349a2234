//! One name at the destination: whether it is to be written at all, and what has it now.

use std::ffi::CStr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, Access, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::Origin;
use super::attributes::Attributes;
use super::dir::{Dir, State};
use super::stage::ME;
use super::view::Verdict;
use crate::fs::kind::{Class, FileSystem};
use crate::fs::transfer::entry::{Entry, Meta, Name, Place, c_string, path};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::landing::{open_directory, or_dot, split};
use crate::fs::transfer::options::Existing;
use crate::fs::transfer::report::Count;

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

/// The right to make the copy of `entry`. Dropping it makes nothing.
pub struct Slot {
    pub dir: Arc<Dir>,
    pub entry: Entry,
    /// What has the name now.
    pub old: Option<Meta>,
    /// `old` is a device, FIFO or control file, to be written to rather than replaced.
    pub(super) writes_through: bool,
    /// Other names of the same file wait for this one.
    pub(super) is_first_link: bool,
    is_kept: bool,
    pub(super) verdict: Verdict,
}

impl Dir {
    /// Decides what to do about a file. `None` means that it is a hard link to another, and is
    /// taken care of. Look at [`Slot::is_kept`] before writing.
    pub fn admit(self: &Arc<Self>, entry: &Entry) -> Result<Option<Slot>> {
        match self.target.mirror {
            Some(_) => self.mirror_name(entry, None),
            None => self.admit_as(entry, Count::Files),
        }
    }

    pub(super) fn admit_as(self: &Arc<Self>, entry: &Entry, what: Count) -> Result<Option<Slot>> {
        let target = &self.target;
        if target.wants_directory && entry.name.operand.is_some() {
            return Err(Fault::sink("copy into", "there is no such directory"));
        }
        let mut slot = Slot::new(self, entry)?;
        slot.is_kept = self.state == State::Existing && !slot.may_replace(what)?;
        // A file that `-u` finds up to date can stand for its source. One that is newer cannot.
        let is_copy = |old: Meta| {
            target.options.existing == Existing::ReplaceOlder
                && (old.kind(), old.size, old.modified)
                    == (entry.meta.kind(), entry.meta.size, entry.meta.modified)
        };
        let may_link = target.options.may_link(entry) && !slot.writes_through;
        if may_link && (!slot.is_kept || slot.old.is_some_and(is_copy)) {
            return Ok(target.links.join(slot));
        }
        Ok(Some(slot))
    }
}

impl Slot {
    pub(super) fn new(dir: &Arc<Dir>, entry: &Entry) -> Result<Self> {
        Ok(Self {
            dir: Arc::clone(dir),
            entry: entry.clone(),
            old: dir.look_up(&entry.name.to)?,
            writes_through: false,
            is_first_link: false,
            is_kept: false,
            verdict: Verdict::default(),
        })
    }

    pub fn name(&self) -> &CStr {
        &self.entry.name.to
    }

    /// Whether `-n` or `-u` protects what has the name. Then call
    /// [`keep_existing`](Self::keep_existing).
    pub fn is_kept(&self) -> bool {
        self.is_kept
    }

    /// Leaves what has the name as it is. `hash` is its own, for the manifest.
    pub fn keep_existing(self, hash: Option<blake3::Hash>) {
        self.dir.target.report.skipped(self.entry.meta.size);
        self.conclude(None, None, hash);
    }

    /// In a dry run, lists the file as copied.
    pub fn pretend(self) {
        self.conclude(Some(Count::Files), None, None);
    }

    /// Whether an interrupted run finished this very copy, and neither side has changed since.
    pub fn was_finished(&self) -> bool {
        self.old.is_some_and(|old| self.dir.target.was_finished(&self.entry.meta, &old))
    }

    /// Opens the regular file that has the name now, or stands in for it.
    pub fn open_old(&self) -> Result<OwnedFd> {
        if let Some(basis) = self.open_basis() {
            return basis;
        }
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let old = fs::openat(self.dir.fd(), self.name(), flags, Mode::empty()).or_sink("read")?;
        self.check_is_old(&old).map(|()| old)
    }

    /// Fails if something else, such as a device, has taken the old file's name since.
    pub(super) fn check_is_old(&self, opened: &OwnedFd) -> Result<()> {
        let meta = Meta::of(opened).or_sink("open")?;
        match self.old {
            Some(old) if old.id == meta.id && meta.kind().is_file() => Ok(()),
            _ => Err(Fault::sink("open", "it was replaced meanwhile")),
        }
    }

    /// Whether a regular file of the source's size has the name, so that it may be the same.
    pub fn has_namesake(&self) -> bool {
        let new = &self.entry.meta;
        self.old
            .is_some_and(|old| old.kind().is_file() && new.kind().is_file() && old.size == new.size)
    }

    /// Leaves the old file, which has the source's bytes. If it took a `hash` to find that out,
    /// its attributes are brought up to date.
    pub fn keep_unchanged(self, hash: Option<blake3::Hash>) {
        let target = &self.dir.target;
        let dress = || {
            let old = self.open_old()?;
            let mut attributes = Attributes::of(&self.entry, target.options.preserve);
            attributes.present_owner = self.old.map(|old| old.owner);
            attributes.apply(old.as_fd(), true, &target.report)?;
            Meta::of(&old).or_sink("read")
        };
        let changes = hash.filter(|_| !target.options.dry_run);
        let made = changes.and_then(|_| dress().map_err(|fault| self.fail(fault)).ok());
        target.report.skipped(self.entry.meta.size);
        self.conclude(None, made, hash);
    }

    /// Leaves the old file, which [`was_finished`](Self::was_finished).
    pub fn keep_finished(self, hash: Option<blake3::Hash>) {
        let counts = &self.dir.target.report.counts;
        counts.add(Count::Skipped, 1);
        counts.add(Count::ResumedBytes, self.entry.meta.size);
        self.conclude(None, None, hash);
    }

    /// Reports a failure of this slot.
    pub fn fail(&self, fault: Fault) {
        self.dir.target.report.fault(&self.dir.place, &self.entry.name, fault);
    }

    /// Reports a failure that does not stop the copy from getting its name.
    pub(super) fn warn(&self, result: Result<()>) {
        result.unwrap_or_else(|fault| self.fail(fault));
    }

    /// Records that the name now holds the copy, whose state is `made`. `what` is `None` if it was
    /// there already.
    pub(super) fn conclude(
        mut self,
        what: Option<Count>,
        made: Option<Meta>,
        hash: Option<blake3::Hash>,
    ) {
        let (target, place) = (&self.dir.target, &self.dir.place);
        self.dir.keep(self.name());
        if let Some(made) = made {
            self.warn(target.note_finished(&self.entry.meta, &made));
        }
        if let Some(what) = what {
            target.report.copied(what, place, &self.entry.name);
        }
        self.account(what);
        target.report.hashed(place, &self.entry.name, hash);
        if std::mem::take(&mut self.is_first_link) {
            target.links.made(&self, what.is_some(), hash);
        }
    }

    /// Applies cp's rules to what has the name now. `false` leaves it alone.
    fn may_replace(&mut self, what: Count) -> Result<bool> {
        let target = Arc::clone(&self.dir.target);
        let (options, is_local) = (&target.options, target.origin == Origin::Local);
        let Some(mut old) = self.old else { return Ok(true) };
        if options.existing == Existing::Keep {
            return Ok(false);
        }
        if what == Count::Files && old.kind().is_symlink() && is_local {
            old = self.follow_link()?;
        }
        if old.kind().is_dir() {
            return Err(Fault::sink("replace", "it is a directory"));
        }
        if is_local && (old.id == self.entry.meta.id || self.source_points_at(&old)) {
            return Err(Fault::source("copy", "it is the same file as its destination"));
        }
        if options.existing == Existing::ReplaceOlder && old.modified >= self.entry.meta.modified {
            return Ok(false);
        }
        if what != Count::Files || old.kind().is_symlink() {
            return Ok(true);
        }
        self.writes_through |=
            !old.kind().is_file() || (old.blocks == 0 && is_control(self.dir.fd()));
        if self.writes_through && !is_local {
            return Err(Fault::sink("replace", "it is not a regular file"));
        }
        // A rename would get past the write protection that stops cp.
        if ME.0 != 0 && !options.force && !self.writes_through {
            let access =
                fs::accessat(self.dir.fd(), self.name(), Access::WRITE_OK, AtFlags::EACCESS);
            access.or_sink("replace").map_err(|f| f.remedy_for(&[Errno::ACCESS], "use -f"))?;
        }
        Ok(true)
    }

    /// Whether the source is a link to `old`, which it would replace by a link to itself.
    fn source_points_at(&self, old: &Meta) -> bool {
        let source = || c_string(self.dir.place.source(&self.entry.name));
        self.entry.meta.kind().is_symlink()
            && Meta::at(fs::CWD, &source(), true).is_ok_and(|end| end.id == old.id)
    }

    /// Moves the slot to where the link that has its name leads, and returns what is there.
    fn follow_link(&mut self) -> Result<Meta> {
        let end = Meta::at(self.dir.fd(), self.name(), true).or_sink("write through the link")?;
        let operand = Some(c_string(self.dir.place.source(&self.entry.name)));
        self.old = Some(end);
        for _ in 0..MOST_LINKS {
            // A link of procfs, which `/dev/stdout` leads to, stands for a descriptor, not a name.
            self.writes_through = !end.kind().is_file() || is_control(self.dir.fd());
            let text = match fs::readlinkat(self.dir.fd(), self.name(), Vec::new()) {
                Ok(text) if !self.writes_through => text,
                _ => break,
            };
            let (parent, name) = split(path(&text));
            let fd = open_directory(self.dir.fd(), &c_string(or_dot(parent)), OFlags::empty());
            let fd = fd.or_sink("write through the link")?;
            let shown = split(&self.dir.place.destination(&self.entry.name)).0.join(parent);
            let place = Place::root(&shown, Some(fd.try_clone().or_sink("open")?));
            let meta = Meta::of(&fd).or_sink("open")?;
            self.dir = Arc::new(Dir::existing(Arc::clone(&self.dir.target), fd, place, meta));
            self.entry.name = Name { to: c_string(name), operand: operand.clone() };
        }
        Ok(end)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.is_first_link {
            self.dir.target.links.failed(self);
        }
    }
}

fn is_control(dir: impl AsFd) -> bool {
    FileSystem::of(dir).is_some_and(|kind| kind.class() == Class::Control)
}
