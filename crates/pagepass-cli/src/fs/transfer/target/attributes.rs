//! Giving a copy its owner, mode, extended attributes and times.

use std::borrow::Cow;
use std::ffi::CString;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::stage::ME;
use crate::base::failure::reason;
use crate::fs::transfer::entry::{Entry, Meta, Time, Xattrs};
use crate::fs::transfer::fault::{Blame, Result};
use crate::fs::transfer::options::Preserve;
use crate::fs::transfer::report::Report;
use crate::fs::transfer::xattr::{
    ACCESS_ACL, DEFAULT_ACL, Holder, follows_source, is_acl, path_of,
};

/// As an owner's user or group: whichever the copy has. chown takes it in the same way.
pub const ANYONE: u32 = u32::MAX;
const SET_IDS: u32 = 0o6000;
const GROUP_ACCESS: u32 = 0o070;

/// What a copy is to have. `None` leaves what it was created with.
pub struct Attributes<'a> {
    kind: FileType,
    /// What the user asked for. The rest is inherited, as far as the file system allows.
    asked: Preserve,
    owner: Option<(u32, u32)>,
    /// With the owner that its set-id bits are meant for.
    mode: Option<(u32, (u32, u32))>,
    times: Option<[Time; 2]>,
    xattrs: Cow<'a, [(CString, Vec<u8>)]>,
    /// The copy is known to have this owner already.
    pub present_owner: Option<(u32, u32)>,
    /// The copy may have ACLs that the source lacks: its own old ones, or inherited ones.
    pub has_other_acls: bool,
    /// The copy was there before, so it may have extended attributes that the source lacks.
    pub is_old: bool,
}

impl<'a> Attributes<'a> {
    pub fn of(entry: &'a Entry, preserve: Preserve) -> Self {
        let (meta, preserve) = (&entry.meta, preserve.for_kind(entry.meta.kind()));
        Self {
            kind: meta.kind(),
            asked: preserve,
            owner: preserve.owner.then_some(meta.owner),
            mode: preserve.mode.then_some((meta.mode, meta.owner)),
            times: preserve.times.then_some([meta.accessed, meta.modified]),
            xattrs: Cow::Borrowed(&entry.xattrs),
            present_owner: None,
            has_other_acls: true,
            is_old: true,
        }
    }

    /// Fills the gaps from the file that the copy replaces, as if it had been written in place.
    pub fn inherit(&mut self, old: &Meta, mut xattrs: Xattrs) {
        let acls_are_settled = self.mode.is_some();
        xattrs.retain(|(name, _)| {
            let is_settled = self.has(name) || (self.asked.xattrs && follows_source(name));
            // These vouch for the old bytes, and a write would have cleared them too.
            let is_stale =
                [c"security.capability", c"security.ima", c"security.evm"].contains(&&**name);
            !(is_settled || is_stale || (acls_are_settled && is_acl(name)))
        });
        self.xattrs.to_mut().append(&mut xattrs);
        self.owner.get_or_insert(old.owner);
        self.mode
            .get_or_insert((if ME.0 == 0 { old.mode } else { old.mode & !SET_IDS }, old.owner));
    }

    /// The same for a sync, which like rsync carries over only the mode.
    pub fn inherit_mode(&mut self, old: &Meta) {
        self.mode.get_or_insert((old.mode & !SET_IDS, old.owner));
    }

    fn has(&self, name: &CString) -> bool {
        self.xattrs.iter().any(|(own, _)| own == name)
    }

    /// Sets all that it can, and returns the first failure. The order matters: a new owner clears
    /// set-id bits and capabilities, and a read-only mode forbids setting attributes.
    ///
    /// `fd` is an `O_PATH` descriptor unless the copy is a file or directory.
    pub fn apply(&self, fd: BorrowedFd<'_>, is_open: bool, report: &Report) -> Result<()> {
        let owner = self.set_owner(fd);
        let set = |name: &CString, value: &[u8]| match is_open {
            true => fs::fsetxattr(fd, name, value, XattrFlags::empty()),
            false => fs::setxattr(path_of(fd), name, value, XattrFlags::empty()),
        };
        let mut xattrs = self.remove_other_xattrs(fd, is_open);
        for (name, value) in self.xattrs.iter().filter(|(name, _)| !is_acl(name)) {
            match set(name, value) {
                Err(errno @ (Errno::OPNOTSUPP | Errno::PERM | Errno::ACCESS)) => {
                    report.notice(format!("not keeping {name:?}: {}", reason(&errno.into())));
                }
                result => xattrs = xattrs.and(result.or_sink("keep the attributes of")),
            }
        }
        self.clear_acls(fd, is_open);
        let mut acls = self.xattrs.iter().filter(|(name, _)| is_acl(name));
        let acls = acls.try_for_each(|(name, value)| set(name, value)).or_sink("keep the ACL of");
        let mode = self.set_mode(fd, is_open, *owner.as_ref().unwrap_or(&None), acls.is_ok());
        let times = self.set_times(fd, is_open);
        // cp would have written into the old file, and needed none of these calls.
        let inherited = |result: Result<()>, is_asked: bool, what: &str| match result {
            Err(fault) if !is_asked && fault.is_refusal() => {
                report
                    .notice(format!("the file system refuses to carry over an old file's {what}"));
                Ok(())
            }
            result => result,
        };
        inherited(owner.map(drop), self.asked.owner, "owner")
            .and(xattrs)
            .and(inherited(acls, self.asked.mode, "ACL"))
            .and(inherited(mode, self.asked.mode, "mode"))
            .and(times)
    }

    fn remove_other_xattrs(&self, fd: BorrowedFd<'_>, is_open: bool) -> Result<()> {
        if !self.is_old || !self.asked.xattrs {
            return Ok(());
        }
        let path = path_of(fd);
        let holder = if is_open { Holder::Open(fd) } else { Holder::Path(&path) };
        let found = holder.read(follows_source).or_sink("read the attributes of")?;
        // Only who may write to a file may change its attributes. The mode is set afterwards.
        if self.mode.is_some() && is_open && !(found.is_empty() && self.xattrs.is_empty()) {
            let writable = |now: Meta| Mode::from_raw_mode(now.mode) | Mode::WUSR;
            let _ = Meta::of(fd).and_then(|now| fs::fchmod(fd, writable(now)));
        }
        let mut others = found.iter().map(|(name, _)| name).filter(|name| !self.has(name));
        others
            .try_for_each(|name| match is_open {
                true => fs::fremovexattr(fd, name),
                false => fs::removexattr(&path, name),
            })
            .or_sink("remove an attribute of")
    }

    /// Returns the owner that the copy now has, if that is known.
    fn set_owner(&self, fd: BorrowedFd<'_>) -> Result<Option<(u32, u32)>> {
        let Some((user, group)) = self.owner else { return Ok(self.present_owner) };
        let present = self.present_owner.unwrap_or((ANYONE, ANYONE));
        if [ANYONE, present.0].contains(&user) && [ANYONE, present.1].contains(&group) {
            return Ok(self.owner);
        }
        let new_group = Some(Gid::from_raw_unchecked(group));
        let chown = |user| fs::chownat(fd, c"", user, new_group, AtFlags::EMPTY_PATH);
        match chown(Some(Uid::from_raw_unchecked(user))) {
            // As in cp, it is no error that only root can give a file away.
            Err(Errno::PERM | Errno::INVAL) if ME.0 != 0 => {
                Ok(chown(None).ok().map(|()| (ME.0, group)))
            }
            Err(_) if Meta::of(fd).is_ok_and(|now| now.owner == (user, group)) => Ok(self.owner),
            result => result.map(|()| self.owner).or_sink("keep the owner of"),
        }
    }

    fn clear_acls(&self, fd: BorrowedFd<'_>, is_open: bool) {
        if self.mode.is_none()
            || self.asked.skips_acls
            || !self.has_other_acls
            || self.kind.is_symlink()
        {
            return;
        }
        for name in
            [Some(ACCESS_ACL), self.kind.is_dir().then_some(DEFAULT_ACL)].into_iter().flatten()
        {
            // Mostly there is none. If it cannot be removed, setting the mode will fail too.
            let _ = if is_open {
                fs::fremovexattr(fd, name)
            } else {
                fs::removexattr(path_of(fd), name)
            };
        }
    }

    fn set_mode(
        &self,
        fd: BorrowedFd<'_>,
        is_open: bool,
        owner: Option<(u32, u32)>,
        has_acl: bool,
    ) -> Result<()> {
        let Some((mut mode, meant_for)) = self.mode.filter(|_| !self.kind.is_symlink()) else {
            return Ok(());
        };
        if owner != Some(meant_for) && !self.kind.is_dir() {
            mode &= !SET_IDS;
        }
        // Beside an ACL these bits are its mask. Alone, they would open the file to its group.
        if !has_acl {
            mode &= !GROUP_ACCESS;
        }
        let bits = Mode::from_raw_mode(mode);
        match if is_open { fs::fchmod(fd, bits) } else { fs::chmod(path_of(fd), bits) } {
            // exFAT and CIFS refuse the call even where it would change nothing.
            Err(_) if Meta::of(fd).is_ok_and(|now| Mode::from_raw_mode(now.mode) == bits) => Ok(()),
            result => result.or_sink("keep the mode of"),
        }
    }

    fn set_times(&self, fd: BorrowedFd<'_>, is_open: bool) -> Result<()> {
        self.times.map_or(Ok(()), |times| set_times(fd, is_open, times))
    }
}

/// Sets the times of the last access and the last modification.
pub fn set_times(fd: BorrowedFd<'_>, is_open: bool, times: [Time; 2]) -> Result<()> {
    let [last_access, last_modification] =
        times.map(|(tv_sec, nanos)| Timespec { tv_sec, tv_nsec: nanos.into() });
    let times = Timestamps { last_access, last_modification };
    match is_open {
        true => fs::futimens(fd, &times),
        false => fs::utimensat(fs::CWD, path_of(fd), &times, AtFlags::empty()),
    }
    .or_sink("keep the times of")
}

/// Removes the rights `added`, which the owner had only so that the copy could be filled. A file
/// system that has no modes to set keeps them, as it would under cp.
pub fn take_back_access(fd: BorrowedFd<'_>, added: u32) -> Result<()> {
    if added == 0 {
        return Ok(());
    }
    let set = Meta::of(fd).and_then(|now| fs::fchmod(fd, Mode::from_raw_mode(now.mode & !added)));
    set.or_sink("set the mode of").or_else(|f| if f.is_refusal() { Ok(()) } else { Err(f) })
}
