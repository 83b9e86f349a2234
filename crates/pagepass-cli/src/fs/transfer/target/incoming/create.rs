//! Choosing and opening the file that a slot's bytes go into.

use std::ffi::CStr;
use std::ops::Range;
use std::time::Duration;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::{Incoming, READ_WRITE, RESUMABLE, Route};
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::names::digest;
use crate::fs::transfer::report::Count;
use crate::fs::transfer::target::dir::{Dir, State};
use crate::fs::transfer::target::journal::Journal;
use crate::fs::transfer::target::slot::Slot;
use crate::fs::transfer::target::stage::{self, journal_name, part_name};

impl Dir {
    /// How much of the start of `name` an interrupted run has written, from whatever source.
    pub fn resumable_prefix(&self, name: &CStr) -> u64 {
        let journal = Journal::new(journal_name(name.to_bytes()), 0, Duration::ZERO);
        let written = merged(journal.peek_any(self.fd()).into_iter().map(range_of));
        written.first().filter(|range| range.start == 0).map_or(0, |range| range.end)
    }
}

impl Slot {
    /// Opens the file to write to. If `resumable`, every range will be written at its offset, and
    /// ranges that an interrupted run wrote for the same state of the source are kept.
    pub fn create(self, resumable: bool) -> Result<Incoming> {
        let source = self.entry.meta;
        self.create_from(resumable.then_some(&source), None)
    }

    /// The same, where the work is noted as that on `source`, and work on `alias` is kept too.
    pub fn create_from(self, source: Option<&Meta>, alias: Option<&Meta>) -> Result<Incoming> {
        self.open(source, alias, OFlags::TRUNC)
    }

    /// Whether the copy goes into the old file.
    pub fn is_in_place(&self) -> bool {
        self.dir.target.options.inplace && self.replaces().is_some() && !self.verdict.spares_old
    }

    /// For a copy that is made from the old file and the differences. [In place](Self::is_in_place),
    /// the old bytes stay. Otherwise the work is kept apart from that of a plain copy, which would
    /// not check it by hash.
    pub fn create_from_old(self) -> Result<Incoming> {
        let (device, inode) = self.entry.meta.id;
        let source = Meta { id: (!device, inode), ..self.entry.meta };
        self.open(Some(&source), None, OFlags::empty())
    }

    /// Whether [`write_whole`](Self::write_whole) will do.
    pub fn takes_whole(&self) -> bool {
        !self.writes_through
            && !self.was_finished()
            && !self.is_doubtful()
            && !self.dir.target.options.dry_run
    }

    /// Makes the copy of a small file in one write. With `--inplace` that goes over the old bytes:
    /// emptying the file first would free its pages and blocks, only to allocate them again.
    pub fn write_whole(self, bytes: &[u8]) -> Result<()> {
        let incoming = self.open(None, None, OFlags::empty())?;
        crate::fs::write::write_all(incoming.fd(), bytes, Some(0)).or_sink("write")?;
        let len = bytes.len() as u64;
        // With no bytes to write, only this moves the mtime.
        let is_cut = incoming.slot().old.is_some_and(|old| old.size > len || len == 0);
        if is_cut && incoming.route == Route::Reused {
            fs::ftruncate(incoming.fd(), len).or_sink("write")?;
        }
        incoming.publish(None)
    }

    /// `reuse` is what else to open the old file with, for `--inplace`.
    fn open(self, source: Option<&Meta>, alias: Option<&Meta>, reuse: OFlags) -> Result<Incoming> {
        let (dir, options) = (&self.dir, &self.dir.target.options);
        if options.dry_run {
            return Err(Fault::sink("write", "this is a dry run"));
        }
        let journal = source.filter(|source| source.size >= RESUMABLE).map(|source| {
            let subject = |source: &Meta| digest(&[&source.fingerprint(), &options.shape()]);
            Journal::new(journal_name(self.name().to_bytes()), subject(source), Duration::ZERO)
                .with_alias(alias.map(subject))
        });
        if dir.state == State::Leftover && self.old.is_some() {
            stage::remove(dir.fd(), self.name()).or_sink("replace")?;
        }
        let old = self.old.filter(|_| dir.state == State::Existing);
        let (route, flags) = match old.map(|old| old.kind().is_file()) {
            // A file behind `/dev/stdout` was emptied by the shell, if it was meant to be.
            Some(true) if self.writes_through => (Route::Through, OFlags::WRONLY | OFlags::APPEND),
            Some(false) if self.is_block_device() && options.verify => {
                (Route::Through, OFlags::RDWR)
            }
            Some(false) if self.writes_through => (Route::Through, OFlags::WRONLY),
            Some(true) if self.is_in_place() => {
                (Route::Reused, OFlags::RDWR | OFlags::NOFOLLOW | reuse)
            }
            None if options.inplace || (dir.is_hidden && journal.is_none()) => {
                (Route::Created, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL)
            }
            _ => return self.create_part(journal),
        };
        let always = OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = |flags| fs::openat(dir.fd(), self.name(), flags | always, self.first_mode());
        let opened = match open(flags) {
            // Reading is needed only to check the copy.
            Err(Errno::ACCESS)
                if route == Route::Reused && !options.hashes() && options.mirror.is_none() =>
            {
                open((flags - OFlags::RDWR) | OFlags::WRONLY)
            }
            opened => opened,
        };
        let file = match opened {
            Err(Errno::ACCESS | Errno::TXTBSY) if route == Route::Reused && options.force => {
                return self.create_part(journal);
            }
            opened => opened.or_sink("create")?,
        };
        if route == Route::Reused {
            self.check_is_old(&file)?;
        }
        let (file, len) = (Some(file), self.entry.meta.size);
        let incoming =
            Incoming { slot: Some(self), file, route, journal: None, present: Vec::new() };
        incoming.check_room(len).map(|()| incoming)
    }

    pub(super) fn is_block_device(&self) -> bool {
        self.writes_through && self.old.is_some_and(|old| old.kind().is_block_device())
    }

    fn create_part(self, journal: Option<Journal>) -> Result<Incoming> {
        let (dir, part) = (&self.dir, part_name(self.name()));
        let (mut present, mut has_leftover) = (Vec::new(), journal.is_some());
        let mode = self.first_mode() | Mode::from_raw_mode(READ_WRITE);
        let claimed = stage::claim_file(dir.fd(), &part, mode, |leftover| {
            has_leftover = true;
            if leftover.links == 1 && stage::is_ours(leftover, &dir.meta) {
                let records = journal.iter().flat_map(|journal| journal.resume(dir.fd()));
                let within = |range: Range<u64>| range.start..range.end.min(leftover.size);
                present = merged(records.map(range_of).map(within));
            }
            !present.is_empty()
        });
        let remedy = "the directory must be writable; --inplace writes into the old file";
        let file = claimed.map_err(|fault| match self.old {
            Some(_) => fault.remedy_for(&[Errno::ACCESS, Errno::PERM], remedy),
            None => fault,
        })?;
        // An old journal must not outlive the part that it describes.
        match &journal {
            Some(journal) if present.is_empty() => journal.remove(dir.fd()),
            None if has_leftover => dir.unlink(&journal_name(self.name().to_bytes())),
            _ => {}
        }
        let resumed = present.iter().map(|range| range.end - range.start).sum();
        dir.target.report.counts.add(Count::ResumedBytes, resumed);
        Ok(Incoming {
            slot: Some(self),
            file: Some(file),
            route: Route::Part(part),
            journal,
            present,
        })
    }

    /// The regular file that users can see under this name now.
    pub(super) fn replaces(&self) -> Option<&Meta> {
        self.old.as_ref().filter(|old| old.kind().is_file() && self.dir.state == State::Existing)
    }

    pub(super) fn first_mode(&self) -> Mode {
        self.dir.first_mode(&self.entry, self.replaces())
    }
}

fn range_of(record: u128) -> Range<u64> {
    (record >> 64) as u64..record as u64
}

/// Sorts ranges, and joins those that touch.
fn merged(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    ranges
}
