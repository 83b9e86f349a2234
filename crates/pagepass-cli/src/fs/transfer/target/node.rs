//! What has no bytes to write: symbolic links, FIFOs, sockets and devices.

use std::ffi::CStr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{self, Mode, OFlags};

use super::Origin;
use super::attributes::Attributes;
use super::dir::{Dir, State};
use super::slot::Slot;
use super::stage::{self, part_name};
use crate::fs::transfer::entry::Entry;
use crate::fs::transfer::fault::{Blame, Result};
use crate::fs::transfer::options::Existing;
use crate::fs::transfer::report::Count;

impl Dir {
    /// Makes a symbolic link with this `text`, or a FIFO, socket or device.
    pub fn node(self: &Arc<Self>, entry: &Entry, text: &CStr) -> Result<()> {
        let (meta, options) = (&entry.meta, &self.target.options);
        let what = if meta.kind().is_symlink() { Count::Symlinks } else { Count::SpecialFiles };
        let admitted = match options.mirror {
            Some(_) => self.mirror_name(entry, meta.kind().is_symlink().then_some(text)),
            None => self.admit_as(entry, what),
        };
        let Some(slot) = admitted? else { return Ok(()) };
        if slot.is_kept() {
            slot.keep_existing(None);
        } else if slot.has_same_node(text) {
            if !options.dry_run {
                slot.warn(slot.dress_node(slot.name(), Attributes::of(entry, options.preserve)));
            }
            slot.keep_existing(None);
        } else if options.dry_run {
            slot.conclude(Some(what), None, None);
        } else {
            let access = if options.preserve.mode { 0o600 } else { 0o7777 };
            let mode = Mode::from_raw_mode(meta.mode & access);
            self.put(&entry.name.to, |name| {
                match what {
                    Count::Symlinks => fs::symlinkat(text, self.fd(), name),
                    _ => fs::mknodat(self.fd(), name, meta.kind(), mode, meta.device),
                }
                .or_sink("create")?;
                slot.warn(slot.dress_node(name, self.attributes(entry)));
                Ok(())
            })?;
            slot.conclude(Some(what), None, None);
        }
        Ok(())
    }

    /// Lets `make` create something with no bytes to write, and gives it `name` in one step.
    pub(super) fn put(&self, name: &CStr, make: impl FnOnce(&CStr) -> Result<()>) -> Result<()> {
        if self.state != State::Existing {
            if self.state == State::Leftover {
                stage::remove(self.fd(), name).or_sink("replace")?;
            }
            return make(name);
        }
        let (part, replace) = (part_name(name), self.target.options.existing != Existing::Keep);
        stage::remove(self.fd(), &part).or_sink("create")?;
        let result = make(&part).and_then(|()| self.back_up(name));
        let result = result.and_then(|()| stage::publish(self.fd(), &part, name, replace));
        // A rename between two names of one file succeeds, and leaves both.
        self.unlink(&part);
        result
    }
}

impl Slot {
    /// Whether the node is there already, in a copy that skips what is unchanged: one from another
    /// machine, or one that is resumed.
    fn has_same_node(&self, text: &CStr) -> bool {
        let (dir, new) = (&self.dir, &self.entry.meta);
        let has_text = || {
            fs::readlinkat(dir.fd(), self.name(), Vec::new())
                .is_ok_and(|old| old.as_c_str() == text)
        };
        dir.target.mirror.is_none()
            && (dir.target.origin == Origin::Remote || dir.state == State::Leftover)
            && self.old.is_some_and(|old| (old.kind(), old.device) == (new.kind(), new.device))
            && (!new.kind().is_symlink() || has_text())
    }

    pub(super) fn dress_node(&self, name: &CStr, attributes: Attributes<'_>) -> Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let node = fs::openat(self.dir.fd(), name, flags, Mode::empty()).or_sink("open")?;
        attributes.apply(node.as_fd(), false, &self.dir.target.report)
    }
}
