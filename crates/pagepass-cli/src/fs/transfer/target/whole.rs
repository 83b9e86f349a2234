//! The short way for a small file in a new directory, which is most of most trees.
//!
//! Nothing can be in its way, wait for it or be left of it, so it needs no slot and no staging.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

use rustix::fs::{OFlags, openat};

use super::dir::{Dir, State};
use crate::fs::transfer::entry::{Entry, Meta};
use crate::fs::transfer::fault::{Blame, Result};
use crate::fs::transfer::report::Count;
use crate::sys::file::close;

impl Dir {
    /// Whether [`write_whole`](Self::write_whole) gives the same result as a slot would.
    pub fn takes_whole(&self, entry: &Entry) -> bool {
        let options = &self.target.options;
        self.state == State::New
            && (self.is_hidden || !options.sync)
            && !options.may_link(entry)
            && self.is_plain()
    }

    pub fn write_whole(&self, entry: &Entry, bytes: &[u8]) -> Result<()> {
        let (target, name) = (&self.target, &entry.name);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = openat(self.fd(), &name.to, flags, self.first_mode(entry, None));
        let mut file = File::from(file.or_sink("create")?);
        let fill = || {
            file.write_all(bytes)?;
            let dressed = self.attributes(entry).apply(file.as_fd(), true, &target.report);
            let made = Meta::of(&file)?;
            close(file.into()).map(|()| (made, dressed))
        };
        let (made, dressed) = fill().inspect_err(|_| self.unlink(&name.to)).or_sink("write")?;
        target.report.copied(Count::Files, &self.place, name);
        self.list_new(entry);
        dressed.and_then(|()| target.note_finished(&entry.meta, &made))
    }
}
