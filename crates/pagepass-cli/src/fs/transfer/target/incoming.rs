//! A file while its bytes arrive.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{self, Mode, OFlags, SeekFrom};
use rustix::io::Errno;

use super::attributes::{set_times, take_back_access};
use super::dir::{Dir, State};
use super::journal::Journal;
use super::slot::Slot;
use super::stage::{self, journal_name, part_name};
use crate::base::units::Size;
use crate::fs::publish::sync_directory;
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::names::digest;
use crate::fs::transfer::options::Existing;
use crate::fs::transfer::report::Count;
use crate::fs::transfer::xattr::{Holder, path_through};
use crate::sys::file::{close, start_writeback};

/// Smaller files are copied again rather than resumed.
pub const RESUMABLE: u64 = 1 << 20;
/// Where the copy is synced, the disk is given this much at a time to work on meanwhile.
const WRITEBACK: u64 = 8 << 20;
const READ_WRITE: u32 = 0o600;

/// An open, unfinished copy. Threads can share it to write separate ranges.
///
/// Dropping it removes what was written, unless the target was interrupted.
pub struct Incoming {
    /// Both are `None` only once it is published.
    slot: Option<Slot>,
    file: Option<OwnedFd>,
    route: Route,
    /// Notes the ranges that have been written.
    journal: Option<Journal>,
    present: Vec<Range<u64>>,
}

#[derive(PartialEq, Eq)]
enum Route {
    /// Built under this hidden name, then renamed.
    Part(CString),
    /// Created under its own name: in a hidden directory, or with `--inplace`.
    Created,
    /// An old file that was emptied, with `--inplace`.
    Reused,
    /// A device or FIFO.
    Through,
}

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

    /// Whether [`write_whole`](Self::write_whole) will do.
    pub fn takes_whole(&self) -> bool {
        !self.writes_through && !self.was_finished() && !self.dir.target.options.dry_run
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
            Some(true) if options.inplace => {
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
            Err(Errno::ACCESS) if route == Route::Reused && !options.hashes() => {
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

    fn is_block_device(&self) -> bool {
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
    fn replaces(&self) -> Option<&Meta> {
        self.old.as_ref().filter(|old| old.kind().is_file() && self.dir.state == State::Existing)
    }

    fn first_mode(&self) -> Mode {
        self.dir.first_mode(&self.entry, self.replaces())
    }
}

impl Incoming {
    pub fn slot(&self) -> &Slot {
        self.slot.as_ref().expect("present until published")
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.file.as_ref().expect("present until published").as_fd()
    }

    pub fn is_block_device(&self) -> bool {
        self.slot().is_block_device()
    }

    /// Fails if this is a device that `len` bytes would not fit on. Call it before the first write.
    pub fn check_room(&self, len: u64) -> Result<()> {
        if !self.is_block_device() {
            return Ok(());
        }
        let room = fs::seek(self.fd(), SeekFrom::End(0)).or_sink("measure")?;
        fs::seek(self.fd(), SeekFrom::Start(0)).or_sink("measure")?;
        if len > room {
            let why = format!("it holds {}, which is {} too little", Size(room), Size(len - room));
            return Err(
                Fault::sink("write", why).remedy("nothing was written; use a larger device")
            );
        }
        Ok(())
    }

    /// Whether it takes bytes only in order and keeps no holes.
    pub fn is_stream(&self) -> bool {
        self.route == Route::Through
    }

    /// The ranges that are still to be written, in order.
    pub fn missing(&self) -> Vec<Range<u64>> {
        let size = self.slot().entry.meta.size;
        let starts = [0].into_iter().chain(self.present.iter().map(|range| range.end));
        let ends = self.present.iter().map(|range| range.start).chain([size]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|gap| !gap.is_empty()).collect()
    }

    /// Notes that `range` has been written, apart from holes before its last byte.
    pub fn note_written(&self, range: Range<u64>) -> Result<()> {
        let (Some(journal), dir) = (&self.journal, &self.slot().dir) else { return Ok(()) };
        if range != (0..self.slot().entry.meta.size) {
            journal.record(dir.fd(), u128::from(range.start) << 64 | u128::from(range.end));
        }
        if dir.target.checkpoints() {
            let [start, end] = [range.start, range.end].map(|offset| offset - offset % WRITEBACK);
            if start < end {
                let _ = start_writeback(self.fd(), start, end - start);
            }
            journal.checkpoint(|| Ok(fs::fdatasync(self.fd())?)).or_sink("sync")?;
        }
        Ok(())
    }

    /// For a source that has grown: dates the copy like the state that it holds. With the present
    /// time, a later `-u` would take it for up to date.
    pub fn backdate(&self) -> Result<()> {
        let source = &self.slot().entry.meta;
        let set = set_times(self.fd(), true, [source.accessed, source.modified]);
        set.or_else(|fault| if fault.is_refusal() { Ok(()) } else { Err(fault) })
    }

    /// Sets the attributes, and gives the file its name. `hash` is for the manifest.
    pub fn publish(mut self, hash: Option<blake3::Hash>) -> Result<()> {
        let slot = self.slot();
        let (dir, options) = (&slot.dir, &slot.dir.target.options);
        let is_dressed = self.dress().map_err(|fault| slot.fail(fault)).is_ok();
        // A hidden directory is synced as a whole, before it gets its name. A device reports a
        // failed write only to a sync.
        let syncs = (options.sync && !dir.is_hidden) || self.is_block_device();
        match syncs.then(|| fs::fsync(self.fd())) {
            Some(Err(Errno::INVAL | Errno::ROFS)) if self.is_stream() => {}
            result => result.unwrap_or(Ok(())).or_sink("sync")?,
        }
        if let Route::Part(part) = &self.route {
            // Closing any descriptor reports failed writes, and the other one keeps the lock.
            self.fd().try_clone_to_owned().and_then(close).or_sink("write")?;
            self.remove_journal();
            let replace = options.existing != Existing::Keep;
            match stage::publish(dir.fd(), part, slot.name(), replace) {
                Err(fault) if fault.is(Errno::EXIST) && !replace => {
                    dir.target.report.skipped(0);
                    return Ok(());
                }
                result => result?,
            }
            self.route = Route::Reused;
        }
        // What failed must fail again in a resumed run, so it is not noted as finished.
        let made = Meta::of(self.fd()).ok().filter(|_| is_dressed && !self.is_stream());
        self.file.take().map_or(Ok(()), close).or_sink("write")?;
        let slot = self.slot.take().expect("present until published");
        // A directory that a link led to is not synced by anyone else.
        if syncs && slot.dir.place.parent.is_none() && !slot.writes_through && slot.old.is_some() {
            slot.warn(sync_directory(slot.dir.fd()).or_sink("sync"));
        }
        slot.conclude(Some(Count::Files), made, hash);
        Ok(())
    }

    fn dress(&self) -> Result<()> {
        let slot = self.slot();
        let mut attributes = slot.dir.attributes(&slot.entry);
        match (&self.route, slot.replaces()) {
            (Route::Through, _) => return Ok(()),
            (Route::Reused, old) => {
                attributes.present_owner = old.map(|old| old.owner);
                (attributes.has_other_acls, attributes.is_old) = (true, true);
            }
            (Route::Part(_), Some(old)) => {
                let path = path_through(slot.dir.fd(), slot.name());
                attributes.inherit(old, Holder::Link(&path).read(|_| true).unwrap_or_default());
            }
            (Route::Part(_), None) => {
                take_back_access(self.fd(), READ_WRITE & !slot.first_mode().bits())?;
            }
            (Route::Created, _) => {}
        }
        attributes.apply(self.fd(), true, &slot.dir.target.report)
    }

    fn remove_journal(&self) {
        if let Some(journal) = self.journal.as_ref().filter(|journal| journal.exists()) {
            journal.remove(self.slot().dir.fd());
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        let Some(slot) = &self.slot else { return };
        if slot.dir.target.is_interrupted() && self.journal.as_ref().is_some_and(Journal::exists) {
            return;
        }
        self.remove_journal();
        match &self.route {
            Route::Part(part) => slot.dir.unlink(part),
            Route::Created => slot.dir.unlink(slot.name()),
            Route::Reused | Route::Through => {}
        }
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
