//! A file while its bytes arrive.

mod create;

use std::ffi::CString;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, SeekFrom};
use rustix::io::Errno;

use super::attributes::{set_times, take_back_access};
use super::journal::Journal;
use super::slot::Slot;
use super::stage;
use crate::base::units::Size;
use crate::fs::publish::sync_directory;
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault, Result};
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

    /// Whether it is the old file itself.
    pub fn is_old_file(&self) -> bool {
        self.route == Route::Reused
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
        // ext4 makes a rename over an old file wait until the new one is on its way to the disk.
        if dir.target.checkpoints()
            || (dir.target.mirror.is_some() && self.slot().replaces().is_some())
        {
            let [start, end] = [range.start, range.end].map(|offset| offset - offset % WRITEBACK);
            if start < end {
                let _ = start_writeback(self.fd(), start, end - start);
            }
        }
        if dir.target.checkpoints() {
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
            dir.back_up(slot.name())?;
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
            (Route::Part(_), Some(old)) if slot.dir.target.mirror.is_some() => {
                attributes.inherit_mode(old)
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
