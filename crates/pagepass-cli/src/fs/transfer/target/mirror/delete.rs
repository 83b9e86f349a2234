//! `--delete`. Extraneous names are only noted during the walk, and deleted once it is known that
//! the whole source could be read. All goes by descriptors, and no link is followed.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

use super::{for_names, open_below};
use crate::base::failure::Failure;
use crate::fs::transfer::entry::{Meta, Name, Place, path};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::mirror::Deletion;
use crate::fs::transfer::mirror::filter::{End, Scope};
use crate::fs::transfer::names::{is_work_name, part_of_journal};
use crate::fs::transfer::report::Count;
use crate::fs::transfer::target::Target;
use crate::fs::transfer::target::attributes::set_times;
use crate::fs::transfer::target::dir::Dir;
use crate::fs::transfer::target::stage::{self, ME};
use crate::fs::transfer::walk::{MAX_DEPTH, read_filter_file};
use crate::fs::transfer::xattr::path_of;

/// The names in one directory that its source lacks.
pub struct Extraneous {
    place: Arc<Place>,
    scope: Scope,
    names: Vec<CString>,
    has_empty_source: bool,
}

/// The deletion of some trees.
struct Purge<'a> {
    target: &'a Target,
    /// Of the current directory, from the top, with its slash.
    prefix: Vec<u8>,
    /// The top, for messages.
    top: PathBuf,
    depth: usize,
    is_dry: bool,
}

impl Dir {
    /// Call it once nothing more will arrive here.
    pub(in crate::fs::transfer::target) fn note_extraneous(&self) {
        if !self.view.is_listed.load(Relaxed) {
            return;
        }
        let mut names = Vec::new();
        let listed = for_names(self.fd(), |name| {
            names.extend((!self.is_wanted(name)).then(|| name.to_owned()))
        });
        if let Err(fault) = listed.or_sink("delete in") {
            self.target.report.fault(&self.place, &Name::new(c".".into()), fault);
        } else if !names.is_empty() {
            let (place, has_empty_source) =
                (Arc::clone(&self.place), self.view.has_empty_source.load(Relaxed));
            let found = Extraneous { place, scope: self.scope(), names, has_empty_source };
            self.target.shared().extraneous.lock().unwrap().push(found);
        }
    }

    /// Removes the directory that has a file's name.
    pub(super) fn clear_away(&self, Name { to: name, .. }: &Name) -> Result<()> {
        let (target, dir) = (&*self.target, open_below(self.fd(), name).or_sink("replace")?);
        let mut purge = Purge::new(target, &self.place);
        let mut is_empty = true;
        for_names(dir.as_fd(), |_| is_empty = false).or_sink("replace")?;
        let refusal = |why| Fault::sink("replace", format!("it is a directory, and {why}"));
        if !is_empty && !target.shared().rules.clears_directories {
            return Err(refusal("not empty").remedy("use --force or --delete"));
        } else if !is_empty && target.source_has_failed() {
            return Err(refusal("nothing is deleted after an error in reading the source"));
        } else if purge.is_spared(&Meta::of(&dir).or_sink("replace")?)
            || !purge.empty(&dir, name, &self.scope())?
        {
            return Err(refusal("not all that it holds may be deleted"));
        }
        if purge.is_dry {
            Ok(())
        } else {
            fs::unlinkat(self.fd(), name, AtFlags::REMOVEDIR).or_sink("replace")
        }
    }
}

impl Target {
    pub(in crate::fs::transfer::target) fn delete_extraneous(&self) {
        let Some(shared) = &self.mirror else { return };
        let mut all = std::mem::take(&mut *shared.extraneous.lock().unwrap());
        all.retain_mut(|found| found.drop_protected(self));
        let is_empty = all.iter().any(|found| found.has_empty_source)
            || shared.source_is_empty.load(Relaxed)
            || self.report.counts.get(Count::EmptySources) > 0;
        if all.is_empty() {
            return;
        } else if self.source_has_failed() {
            return self.report.notice(
                "nothing was deleted, because some of the source could not be read".into(),
            );
        } else if is_empty && !shared.rules.allows_empty_source {
            let failure = Failure::new("nothing was deleted, because a source directory is empty");
            return self
                .report
                .error(&failure.remedy("if no mount is missing, add --allow-empty-source"));
        }
        // In a fixed order, so that --max-delete stops where a dry run said it would.
        all.sort_by_cached_key(|found| found.place.prefix());
        for found in all {
            if let Err(fault) = found.delete(self) {
                self.report.fault(&found.place, &Name::new(c".".into()), fault);
            }
        }
    }
}

impl Extraneous {
    /// Returns whether anything is left.
    fn drop_protected(&mut self, target: &Target) -> bool {
        let (purge, dir) = (Purge::new(target, &self.place), Dir::reopen(&self.place));
        let Ok(dir) = dir else { return true };
        let is_doomed = |name: &CStr, meta| !purge.protects(&self.scope, name, &meta);
        self.names
            .retain(|name| Meta::at(&dir, name, false).is_ok_and(|meta| is_doomed(name, meta)));
        self.names.sort_unstable();
        !self.names.is_empty()
    }

    fn delete(&self, target: &Target) -> Result<()> {
        let dir = open_below(Dir::reopen(&self.place)?, c".").or_sink("delete in")?;
        let keeps_time = target.options.preserve.for_kind(fs::FileType::Directory).times;
        Purge::new(target, &self.place).within(&dir, &self.names, &self.scope, keeps_time).map(drop)
    }
}

impl<'a> Purge<'a> {
    fn new(target: &'a Target, place: &Place) -> Self {
        let is_dry = match target.shared().rules.deletion {
            Deletion::Only { is_dry_run } => is_dry_run,
            _ => target.options.dry_run,
        };
        let top = place.chain().into_iter().take(2).map(|place| path(&place.name.to)).collect();
        Self { target, prefix: place.prefix(), top, depth: 0, is_dry }
    }

    fn is_spared(&self, meta: &Meta) -> bool {
        let shared = self.target.shared();
        let holds_backups =
            || shared.backups.as_ref().is_some_and(|backups| backups.ids().contains(&meta.id));
        shared.spared.lock().unwrap().contains(&meta.id)
            || (meta.kind().is_dir() && holds_backups())
    }

    fn protects(&self, scope: &Scope, name: &CStr, meta: &Meta) -> bool {
        let path = [&self.prefix, name.to_bytes()].concat();
        self.is_spared(meta)
            || self.target.shared().filter.excludes(
                End::Destination,
                scope,
                &path,
                meta.kind().is_dir(),
            )
    }

    /// Deletes `names`, and leaves `dir` with the mode that it had. Returns whether all are gone.
    fn within(
        &mut self,
        dir: &OwnedFd,
        names: &[CString],
        scope: &Scope,
        keeps_time: bool,
    ) -> Result<bool> {
        let before = Meta::of(dir).or_sink("delete in")?;
        let set_mode = |mode| fs::chmod(path_of(dir.as_fd()), Mode::from_raw_mode(mode));
        let is_closed = before.mode & 0o300 != 0o300 && ME.0 != 0 && !self.is_dry;
        let was_opened = is_closed && set_mode(before.mode | 0o300).is_ok();
        let mut is_empty = true;
        for name in names {
            is_empty &= self.remove(dir.as_fd(), &before, name, scope).unwrap_or_else(|fault| {
                let below = CString::new([&self.prefix, name.to_bytes()].concat()).expect("no NUL");
                self.target.report.error(&fault.at(&self.top.join(path(&below))));
                false
            });
        }
        if was_opened {
            set_mode(before.mode).or_sink("keep the mode of")?;
        }
        if keeps_time && !self.is_dry {
            set_times(dir.as_fd(), false, [before.accessed, before.modified])?;
        }
        Ok(is_empty)
    }

    /// Deletes what may be deleted in `dir`, which is called `name`. Returns whether that was all.
    fn empty(&mut self, dir: &OwnedFd, name: &CStr, above: &Scope) -> Result<bool> {
        if self.depth == MAX_DEPTH {
            return Err(Fault::sink("delete", format!("it is over {MAX_DEPTH} levels deep")));
        }
        let (filter, outside) = (&self.target.shared().filter, self.prefix.len());
        let texts = filter.file_names().map(|name| read_filter_file(dir.as_fd(), name));
        let texts =
            texts.collect::<std::io::Result<Vec<_>>>().or_sink("read the filter rules in")?;
        let base = outside + name.count_bytes() + 1;
        let scope =
            filter.enter(above, base, &texts).map_err(|why| Fault::sink("delete in", why))?;
        let mut names = Vec::new();
        for_names(dir.as_fd(), |name| names.push(name.to_owned())).or_sink("delete in")?;
        names.sort_unstable();
        self.prefix.extend([name.to_bytes(), b"/"].concat());
        self.depth += 1;
        let result = self.within(dir, &names, &scope, false);
        self.prefix.truncate(outside);
        self.depth -= 1;
        result
    }

    /// Returns whether nothing is left of it in `dir`, which is in the state `parent`.
    fn remove(
        &mut self,
        dir: BorrowedFd<'_>,
        parent: &Meta,
        name: &CStr,
        scope: &Scope,
    ) -> Result<bool> {
        let (target, shared) = (self.target, self.target.shared());
        let meta = match Meta::at(dir, name, false) {
            Err(Errno::NOENT) => return Ok(true),
            found => found.or_sink("delete")?,
        };
        if is_work_name(name) {
            return self.remove_leftover(dir, name);
        }
        let is_directory = meta.kind().is_dir();
        let is_mount_point = is_directory && meta.id.0 != parent.id.0;
        if self.protects(scope, name, &meta) || (is_mount_point && target.options.one_file_system) {
            return Ok(false);
        }
        let path = [&self.prefix, name.to_bytes()].concat();
        let is_clear =
            !is_directory || self.empty(&open_below(dir, name).or_sink("delete")?, name, scope)?;
        let is_over_limit = |done| shared.rules.max_delete.is_some_and(|most| done >= most);
        if !is_clear && !is_over_limit(shared.deletions.load(Relaxed)) {
            let path = String::from_utf8_lossy(&path);
            target
                .report
                .notice(format!("not deleting '{path}': it holds excluded files or backups"));
            return Ok(false);
        } else if !is_clear || is_over_limit(shared.deletions.fetch_add(1, Relaxed)) {
            target.report.counts.add(Count::Undeleted, 1);
            return Ok(false);
        }
        let is_backup = shared.rules.backup.as_ref().is_some_and(|backup| {
            backup.directory.is_none() && name.to_bytes().ends_with(backup.suffix.to_bytes())
        });
        let is_kept = !is_directory && !is_backup;
        if !self.is_dry {
            if is_kept {
                target.back_up(dir, &self.prefix, name)?;
            }
            let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            fs::unlinkat(dir, name, flags).or_sink("delete")?;
        }
        target.report.counts.add(Count::Deleted, 1);
        target.list_deletion(&path, is_directory);
        Ok(!(is_kept && shared.backups.as_ref().is_some_and(|backups| backups.stay_beside())))
    }

    /// What an interrupted run left goes unlisted, unless it is in use or this run may yet resume it.
    fn remove_leftover(&self, dir: BorrowedFd<'_>, name: &CStr) -> Result<bool> {
        let is_first_pass = matches!(self.target.shared().rules.deletion, Deletion::Only { .. });
        if is_first_pass && self.depth == 0 {
            return Ok(false);
        }
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let part =
            fs::openat(dir, part_of_journal(name).as_deref().unwrap_or(name), flags, Mode::empty());
        let lock = |part| fs::flock(part, FlockOperation::NonBlockingLockExclusive);
        if part.as_ref().is_ok_and(|part| lock(part) == Err(Errno::WOULDBLOCK)) {
            return Ok(false);
        }
        if self.is_dry {
            Ok(true)
        } else {
            stage::remove(dir, name).or_sink("delete").map(|()| true)
        }
    }
}
