//! How what has a name at the destination differs from its source.

use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;

use rustix::fs::readlinkat;

use crate::fs::transfer::entry::{Entry, Meta, Xattrs};
use crate::fs::transfer::mirror::Test;
use crate::fs::transfer::mirror::change::Change;
use crate::fs::transfer::target::Target;
use crate::fs::transfer::target::attributes::ANYONE;
use crate::fs::transfer::xattr::{ACCESS_ACL, Holder, follows_source, is_acl, path_through};

/// What can be said of the bytes without reading them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    Same,
    Doubtful,
    Different,
}

/// Something in a directory, and its state.
pub type Found<'a> = (BorrowedFd<'a>, &'a CStr, &'a Meta);

impl Target {
    /// Whether `--existing`, `--ignore-existing` or `-u` leave the name alone.
    pub(super) fn skips(&self, entry: &Entry, old: Option<&Meta>) -> bool {
        let (rules, new) = (&self.shared().rules, &entry.meta);
        let Some(old) = old else { return rules.skips_missing };
        let is_newer = || match rules.modify_window {
            Some(window) => i128::from(new.modified.0) - i128::from(old.modified.0) < window.into(),
            None => old.modified > new.modified,
        };
        (rules.skips_existing && !(old.kind().is_dir() && new.kind().is_dir()))
            || (rules.skips_newer && old.kind().is_file() && new.kind().is_file() && is_newer())
    }

    /// `found` is of the entry's kind. `text` is a symbolic link's.
    pub(super) fn content(
        &self,
        entry: &Entry,
        text: Option<&CStr>,
        (dir, name, old): Found<'_>,
    ) -> Content {
        let (rules, new) = (&self.shared().rules, &entry.meta);
        let is_same = match rules.test {
            _ if new.kind().is_symlink() => {
                readlinkat(dir, name, Vec::new()).ok().as_deref() == text
            }
            _ if !new.kind().is_file() => old.device == new.device,
            _ if old.size != new.size => false,
            Test::Checksum => return Content::Doubtful,
            Test::SizeOnly => true,
            Test::Time => rules.is_same_time(new.modified, old.modified),
            Test::Never => false,
        };
        match is_same {
            // A source is not removed on the word of its size and time.
            true if rules.removes_sources && new.kind().is_file() => Content::Doubtful,
            true => Content::Same,
            false => Content::Different,
        }
    }

    /// Whether this is a sync, and the directory has all the attributes of `entry` already.
    pub(in crate::fs::transfer::target) fn is_dressed(
        &self,
        dir: BorrowedFd<'_>,
        entry: &Entry,
    ) -> bool {
        self.mirror.is_some()
            && Meta::of(dir).is_ok_and(|now| self.differences(entry, (dir, c".", &now)).is_empty())
    }

    /// The attributes that are to be kept, and that `found` does not have.
    pub(super) fn differences(&self, entry: &Entry, (dir, name, old): Found<'_>) -> Change {
        let (preserve, new) = (self.options.preserve.for_kind(entry.meta.kind()), &entry.meta);
        let differs = |wanted, present| wanted != ANYONE && wanted != present;
        let mut change = Change {
            time: preserve.times && !self.shared().rules.is_same_time(new.modified, old.modified),
            mode: preserve.mode && !new.kind().is_symlink() && (new.mode ^ old.mode) & 0o7777 != 0,
            owner: differs(new.owner.0, old.owner.0),
            group: differs(new.owner.1, old.owner.1),
            ..Change::default()
        };
        if preserve.acls() || preserve.xattrs {
            let counts = |name: &CStr| {
                let is_sent = || entry.xattrs.iter().any(|(own, _)| own.as_c_str() == name);
                preserve.keeps(name) && (is_acl(name) || follows_source(name) || is_sent())
            };
            let present = Holder::Link(&path_through(dir, name)).read(counts).unwrap_or_default();
            let differ = |acls| comparable(&entry.xattrs, acls) != comparable(&present, acls);
            (change.acl, change.xattrs) = (differ(true), differ(false));
        }
        change
    }
}

/// The ACLs, or else the other attributes, in order, and without the rights that the mode repeats.
fn comparable(xattrs: &Xattrs, acls: bool) -> Vec<(CString, Vec<u8>)> {
    const IN_MODE: [u8; 3] = [0x01, 0x10, 0x20];
    let mut chosen: Vec<_> =
        xattrs.iter().filter(|(name, _)| is_acl(name) == acls).cloned().collect();
    for (_, acl) in chosen.iter_mut().filter(|(name, _)| name.as_c_str() == ACCESS_ACL) {
        // After a version, each entry is a tag, the rights and an id.
        let entries = acl.get_mut(4..).unwrap_or_default().chunks_exact_mut(8);
        entries.filter(|entry| IN_MODE.contains(&entry[0])).for_each(|entry| entry[2] = 0);
    }
    chosen.sort_unstable();
    chosen
}
