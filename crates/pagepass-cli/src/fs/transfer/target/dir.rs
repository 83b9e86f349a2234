//! A destination directory. It is finished when the last thing inside lets go of it.

use std::collections::HashSet;
use std::ffi::CStr;
use std::hash::BuildHasher;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::attributes::{Attributes, take_back_access};
use super::stage::{self, ME, part_name};
use super::view::View;
use super::{Origin, Target};
use crate::fs::publish::sync_directory;
use crate::fs::transfer::entry::{Entry, FileId, Meta, Place};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::landing::open_directory;
use crate::fs::transfer::report::Count;
use crate::fs::transfer::xattr::{DEFAULT_ACL, path_of};

const OWNER_ACCESS: u32 = 0o700;

pub struct Dir {
    pub target: Arc<Target>,
    pub place: Arc<Place>,
    pub(super) state: State,
    /// It lies in a directory that has no name yet, or is one.
    pub(super) is_hidden: bool,
    pub(super) meta: Meta,
    /// What is created in it inherits an ACL.
    pub(super) has_default_acl: bool,
    fd: OwnedFd,
    pub(super) view: View,
    /// In a leftover, and where a sync deletes, hashes of the names that belong to this run.
    kept: Mutex<HashSet<u64>>,
    /// `None` if it is not a copy of anything.
    copy_of: Option<(Arc<Dir>, Entry)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// It was there before, and may hold anything.
    Existing,
    /// This run made it, so it holds only what this run puts there.
    New,
    /// An interrupted run made it. It holds whole files, halves, and some that have no source now.
    Leftover,
    /// A dry run would have made it. The descriptor is its parent's.
    Imagined,
}

impl Dir {
    pub(super) fn existing(
        target: Arc<Target>,
        fd: OwnedFd,
        place: Arc<Place>,
        meta: Meta,
    ) -> Self {
        if target.origin == Origin::Remote
            && let Ok(handle) = fd.try_clone()
        {
            target.file_systems.lock().unwrap().entry(meta.id.0).or_insert(handle);
        }
        Self {
            has_default_acl: has_default_acl(&fd),
            target,
            place,
            state: State::Existing,
            is_hidden: false,
            meta,
            fd,
            view: View::default(),
            kept: Mutex::default(),
            copy_of: None,
        }
    }

    /// Stands for a directory that is not to be made.
    pub(super) fn passed_over(&self, entry: &Entry) -> Result<Self> {
        let fd = self.fd.try_clone().or_sink("open")?;
        let mut dir =
            Self::existing(Arc::clone(&self.target), fd, self.place.child(&entry.name), self.meta);
        (dir.state, dir.view.is_passed_over) = (State::Imagined, true);
        Ok(dir)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub fn device(&self) -> u64 {
        self.meta.id.0
    }

    /// This directory's id and those above it, up to where the operands land.
    pub fn lineage(&self) -> impl Iterator<Item = FileId> {
        let dirs = std::iter::successors(Some(self), |dir| Some(&*dir.copy_of.as_ref()?.0));
        dirs.map(|dir| dir.meta.id)
    }

    /// Whether this is the directory `id` or inside it, below where the operands land.
    pub fn lies_in(&self, id: FileId) -> bool {
        let mut dirs = std::iter::successors(Some(self), |dir| Some(&*dir.copy_of.as_ref()?.0));
        dirs.any(|dir| {
            dir.meta.id == id && dir.place.parent.is_some() && dir.state != State::Imagined
        })
    }

    /// Makes or opens the copy of the directory `entry`.
    pub fn directory(self: &Arc<Self>, entry: &Entry) -> Result<Arc<Self>> {
        if self.target.mirror.is_some() {
            return self.mirror_directory(entry).map(Arc::new);
        }
        let (dir, report) = (self.child(entry)?, &self.target.report);
        match dir.state {
            State::Existing => report.counts.add(Count::Directories, 1),
            _ => report.copied(Count::Directories, &self.place, &entry.name),
        }
        Ok(Arc::new(dir))
    }

    pub(super) fn child(self: &Arc<Self>, entry: &Entry) -> Result<Self> {
        let (target, name) = (&self.target, entry.name.to.as_c_str());
        let (fd, state) = self.open_child(entry)?;
        let mut meta = Meta::of(&fd).or_sink("open")?;
        if state == State::Existing && meta.id == entry.meta.id && target.origin == Origin::Local {
            return Err(Fault::source("copy", "it is the same directory as its destination"));
        }
        // An earlier run may have made it read-only, and this one will do so again.
        let is_placeholder = target.mirror.is_some() && entry.is_placeholder();
        let resets_mode =
            state == State::Leftover || (target.options.preserve.mode && !is_placeholder);
        if meta.mode & OWNER_ACCESS != OWNER_ACCESS && resets_mode && !target.options.dry_run {
            meta.mode |= OWNER_ACCESS;
            let _ = fs::chmod(path_of(fd.as_fd()), Mode::from_raw_mode(meta.mode));
        }
        let place = self.place.child(&entry.name);
        let mut dir = match state {
            State::Existing => Self::existing(Arc::clone(target), fd, place, meta),
            _ => Self {
                target: Arc::clone(target),
                place,
                state,
                is_hidden: self.is_hidden || !target.options.inplace,
                meta,
                has_default_acl: self.has_default_acl || state == State::Leftover,
                fd,
                view: View::default(),
                kept: Mutex::default(),
                copy_of: None,
            },
        };
        match name == c"." {
            _ if is_placeholder => {}
            true => *target.merged.lock().unwrap() = Some(entry.clone()),
            false => dir.copy_of = Some((Arc::clone(self), entry.clone())),
        }
        self.keep(name);
        Ok(dir)
    }

    fn open_child(&self, entry: &Entry) -> Result<(OwnedFd, State)> {
        let (options, name) = (&self.target.options, entry.name.to.as_c_str());
        let open = |name: &CStr| open_directory(&self.fd, name, OFlags::NOFOLLOW).or_sink("open");
        match self.look_up(name)? {
            Some(old) if old.kind().is_dir() => return Ok((open(name)?, self.state)),
            Some(_) if self.state == State::Leftover && options.dry_run => {}
            Some(_) if self.state == State::Leftover => {
                stage::remove(self.fd(), name).or_sink("replace")?;
            }
            // In a sync, the file stays for as long as the directory is hidden.
            Some(_) if options.mirror.is_some() && options.inplace && !options.dry_run => {
                self.displace(name)?;
            }
            Some(_) if options.mirror.is_some() => {}
            Some(_) => return Err(Fault::sink("copy a directory over", "it is not a directory")),
            None => {}
        }
        // Until its owner and ACL are set, the source's mode could let the wrong people in.
        let access = if options.preserve.mode { 0 } else { entry.meta.mode & 0o1777 };
        let mode = Mode::from_raw_mode(access | OWNER_ACCESS);
        if options.dry_run {
            let is_staged = self.state == State::Existing && !options.inplace;
            match is_staged.then(|| open(&part_name(name))) {
                Some(Ok(leftover)) => Ok((leftover, State::Leftover)),
                _ => Ok((self.fd.try_clone().or_sink("open")?, State::Imagined)),
            }
        } else if self.is_hidden || options.inplace {
            fs::mkdirat(&self.fd, name, mode).or_sink("create")?;
            Ok((open(name)?, State::New))
        } else {
            self.claim_part(entry, mode)
        }
    }

    /// Makes and locks the hidden directory in which `entry` is built, or takes over a leftover.
    fn claim_part(&self, entry: &Entry, mode: Mode) -> Result<(OwnedFd, State)> {
        let part = part_name(&entry.name.to);
        let state = match fs::mkdirat(&self.fd, &part, mode) {
            Err(Errno::EXIST) => State::Leftover,
            made => made.map(|()| State::New).or_sink("create")?,
        };
        let fd = match open_directory(&self.fd, &part, OFlags::NOFOLLOW) {
            Err(Errno::NOTDIR | Errno::LOOP) => {
                stage::remove(self.fd(), &part).or_sink("clear an earlier attempt at")?;
                return self.claim_part(entry, mode);
            }
            opened => opened.or_sink("create")?,
        };
        let Some(meta) = stage::lock(self.fd(), &part, &fd)? else { return self.open_child(entry) };
        let was_given_away =
            self.target.options.preserve.owner && meta.owner.0 == entry.meta.owner.0;
        if state == State::Leftover && !stage::is_ours(&meta, &self.meta) && !was_given_away {
            let why = format!("another user's {part:?} is beside it");
            return Err(Fault::sink("create", why).remedy("remove that, or use --inplace"));
        }
        Ok((fd, state))
    }

    /// What has this name now.
    pub(super) fn look_up(&self, name: &CStr) -> Result<Option<Meta>> {
        if matches!(self.state, State::New | State::Imagined) {
            return Ok(None);
        }
        match Meta::at(&self.fd, name, false) {
            Err(Errno::NOENT) => Ok(None),
            found => found.map(Some).or_sink("look at"),
        }
    }

    /// Marks `name` as whole and wanted.
    pub(super) fn keep(&self, name: &CStr) {
        if self.state == State::Leftover {
            self.note_wanted([name]);
        }
    }

    pub(super) fn note_wanted<'a>(&self, names: impl IntoIterator<Item = &'a CStr>) {
        let mut kept = self.kept.lock().unwrap();
        let hasher = kept.hasher().clone();
        kept.extend(names.into_iter().map(|name| hasher.hash_one(name)));
    }

    pub(super) fn is_wanted(&self, name: &CStr) -> bool {
        let kept = self.kept.lock().unwrap();
        kept.contains(&kept.hasher().hash_one(name))
    }

    /// What the copy of `entry` must be given, once it has been created here.
    pub(super) fn attributes<'a>(&self, entry: &'a Entry) -> Attributes<'a> {
        let mut attributes = Attributes::of(entry, self.target.options.preserve);
        // In another's directory, a new file's group depends on mount options.
        attributes.present_owner = (self.meta.owner == *ME).then_some(*ME);
        attributes.has_other_acls = self.has_default_acl;
        attributes.is_old = false;
        attributes
    }

    /// A file whose mode will be set later is private until then. Otherwise the umask decides.
    pub(super) fn first_mode(&self, entry: &Entry, replaces: Option<&Meta>) -> Mode {
        Mode::from_raw_mode(match replaces {
            _ if self.target.options.preserve.mode => 0o600,
            // As near to the old mode as is safe under any owner, in case chmod is refused.
            Some(old) => {
                let everyone = old.mode & old.mode >> 3 & 0o7;
                old.mode & 0o700 | everyone << 3 | everyone
            }
            None => entry.meta.mode & 0o777,
        })
    }

    fn finish(&self, parent: &Self, entry: &Entry) -> Result<()> {
        let (options, report) = (&self.target.options, &self.target.report);
        if self.state == State::Leftover {
            self.prune().or_sink("clear an earlier attempt at")?;
        }
        if self.state == State::Existing && self.target.is_dressed(self.fd(), entry) {
            return Ok(());
        }
        let mut attributes = Attributes::of(entry, options.preserve);
        attributes.has_other_acls = self.state != State::New || self.has_default_acl;
        attributes.is_old = self.state != State::New;
        attributes.present_owner = Some(self.meta.owner);
        let applied = attributes.apply(self.fd(), true, report).and(self.take_back_access(entry));

        let is_part = self.is_hidden && !parent.is_hidden;
        match (options.sync, is_part) {
            // One call for the whole new tree.
            (true, true) => fs::syncfs(&self.fd).or_sink("sync")?,
            (true, false) if !self.is_hidden => sync_directory(&self.fd).or_sink("sync")?,
            _ => {}
        }
        if is_part {
            let (part, name) = (part_name(&entry.name.to), &entry.name.to);
            parent.displace(name)?;
            let remedy = "it appeared meanwhile; the copy is beside it, as .NAME.pagepass-part";
            let renamed = fs::renameat(&parent.fd, &part, &parent.fd, name).or_sink("create");
            renamed.map_err(|f| f.remedy_for(&[Errno::NOTEMPTY, Errno::EXIST], remedy))?;
        }
        applied
    }

    /// Removes the owner's rights that were added only to fill the directory.
    fn take_back_access(&self, entry: &Entry) -> Result<()> {
        if self.state == State::Existing || self.target.options.preserve.mode {
            return Ok(());
        }
        take_back_access(self.fd(), OWNER_ACCESS & !entry.meta.mode)
    }

    fn prune(&self) -> std::io::Result<()> {
        for entry in fs::Dir::read_from(&self.fd)? {
            let entry = entry?;
            let name = entry.file_name();
            if name != c"." && name != c".." && !self.is_wanted(name) {
                stage::remove(self.fd(), name)?;
            }
        }
        Ok(())
    }

    /// Opens the directory at `place` again, whether it has its name yet or not.
    pub(super) fn reopen(place: &Place) -> Result<OwnedFd> {
        let chain = place.chain();
        let root = chain[0].anchor.as_ref().expect("a destination's root is open");
        chain[1..].iter().try_fold(root.try_clone().or_sink("open")?, |dir, place| {
            let open = |name: &CStr| open_directory(&dir, name, OFlags::NOFOLLOW | OFlags::PATH);
            let name = &place.name.to;
            // The third try is for one that was renamed between the first two.
            open(name).or_else(|_| open(&part_name(name))).or_else(|_| open(name)).or_sink("link")
        })
    }

    pub(super) fn unlink(&self, name: &CStr) {
        let _ = fs::unlinkat(&self.fd, name, AtFlags::empty());
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        self.note_extraneous();
        if let Some((parent, entry)) = &self.copy_of
            && !self.target.is_interrupted()
            && !self.target.options.dry_run
            && let Err(fault) = self.finish(parent, entry)
        {
            self.target.unsettle();
            self.target.report.fault(&parent.place, &entry.name, fault);
        }
    }
}

fn has_default_acl(dir: &OwnedFd) -> bool {
    let size = fs::fgetxattr(dir, DEFAULT_ACL, &mut [0_u8; 0][..]);
    !matches!(size, Err(Errno::NODATA | Errno::OPNOTSUPP))
}
