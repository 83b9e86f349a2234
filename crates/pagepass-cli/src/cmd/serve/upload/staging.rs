//! Where an upload's bytes wait until they are whole.

use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use pagepass_http::Status;
use rustix::fs::{self, Advice, AtFlags, Dir, FallocateFlags, FlockOperation, Mode, OFlags};
use rustix::io::{Errno, Result as SysResult, fcntl_dupfd_cloexec};

use super::direct::Direct;
use crate::base::machine::unix_time;
use crate::cmd::serve::files::with_descriptors;
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::live;
use crate::cmd::serve::site::STAGING_PREFIX as PREFIX;
use crate::fs::publish::Staged;
use crate::sys::file::{finish_writeback, start_writeback};

/// Follows the prefix in a staging file's name. In this format, it holds the upload's first bytes.
const VERSION: u32 = 1;
/// Staging files untouched for this long are removed when the next is named in their directory.
const KEEP_SECONDS: u64 = 7 * 86_400;

/// An upload goes to the disk in steps of this size, and keeps about two in the page cache.
/// That is to spare the page cache: it saves no CPU time.
const WRITE_BEHIND: u64 = 4 << 20;
/// A body of this size is written around the page cache. A smaller one may well be read soon.
const DIRECT_FROM: u64 = 16 << 20;

const WRITE: OFlags =
    OFlags::RDWR.union(OFlags::CLOEXEC).union(OFlags::NOFOLLOW).union(OFlags::NONBLOCK);
const MODE: Mode = Mode::from_raw_mode(0o666);

pub struct Staging {
    pub staged: Staged,
    /// The range that is on its way to the disk.
    writing: Range<u64>,
    /// Once the body is known to be large, if it can be written directly.
    pub direct: Option<Direct>,
    is_large: bool,
    /// Clients may read it as it arrives, so it goes through the page cache and stays there.
    pub is_read: bool,
}

/// The name under which the parts of one upload are gathered.
pub fn name_of_parts(target: &[u8], total: u64, id: &[u8]) -> String {
    let hash = blake3::Hasher::new()
        .update(&total.to_le_bytes())
        .update(target)
        .update(b"/")
        .update(id)
        .finalize();
    format!("{PREFIX}{VERSION}-{}", &hash.to_hex()[..32])
}

/// The bytes gathered under `name` so far.
pub fn held(directory: &OwnedFd, name: &str) -> u64 {
    fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).map_or(0, |status| status.st_size as u64)
}

impl Staging {
    /// With `len`, the space is reserved now, so that a full disk is found before the body is sent.
    pub fn fresh(directory: OwnedFd, len: Option<u64>) -> SysResult<Self> {
        let name = format!("{PREFIX}{VERSION}-{:016x}", fastrand::u64(..));
        let staged = with_descriptors(|| {
            Staged::create(fcntl_dupfd_cloexec(&directory, 0)?, &*name, MODE.as_raw_mode())
        })?;
        match len.map(|len| fs::fallocate(&staged.file, FallocateFlags::KEEP_SIZE, 0, len)) {
            Some(Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG))) => Err(errno),
            _ => Ok(Self::new(staged, 0)),
        }
    }

    /// Forgets the bytes from `offset` on.
    pub fn discard_from(&mut self, offset: u64) -> SysResult<()> {
        self.staged.is_kept &= offset > 0;
        live::cut_back(&fs::fstat(&self.staged.file)?, offset);
        fs::ftruncate(&self.staged.file, offset)
    }

    /// Opens the parts gathered under `name`, and cuts them back to `offset`.
    pub fn resume(directory: OwnedFd, name: String, offset: u64) -> Result<Self, Halt> {
        if offset == 0 {
            remove_abandoned(&directory);
        }
        let file =
            with_descriptors(|| fs::openat(&directory, &name, WRITE | OFlags::CREATE, MODE))?;
        let busy =
            Halt::Refuse(Status::CONFLICT, "another request is sending this file; try again");
        if fs::flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            return Err(busy);
        }
        // Before the lock was ours, its holder may have published this very file, or cut it back.
        let status = fs::fstat(&file)?;
        let named = fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW);
        if !named.is_ok_and(|named| named.st_ino == status.st_ino)
            || (status.st_size as u64) < offset
        {
            return Err(busy);
        }
        live::cut_back(&status, offset);
        fs::ftruncate(&file, offset)?;
        Ok(Self::new(Staged::adopt(file, directory, name), offset))
    }

    fn new(staged: Staged, end: u64) -> Self {
        Self { staged, writing: end..end, direct: None, is_large: false, is_read: false }
    }

    /// Notes that the request's body has at least `len` bytes, of which the last so far is before
    /// `end` in the file.
    pub fn expect(&mut self, len: u64, end: u64) {
        if len >= DIRECT_FROM && !self.is_read && !std::mem::replace(&mut self.is_large, true) {
            self.direct = Direct::begin(&self.staged.file, end);
        }
    }

    /// Appends `bytes` at `end`.
    pub fn write(&mut self, mut bytes: &[u8], end: u64) -> io::Result<()> {
        let Some(direct) = &mut self.direct else {
            self.staged.file.write_all_at(bytes, end)?;
            return self.write_behind(end + bytes.len() as u64);
        };
        while !bytes.is_empty() {
            let room = direct.room(bytes.len() as u64);
            let len = room.len();
            room.copy_from_slice(&bytes[..len]);
            bytes = &bytes[len..];
            direct.advance(len, &self.staged.file)?;
        }
        Ok(())
    }

    /// Gives the file every byte that has been written.
    pub fn flush(&mut self) -> io::Result<()> {
        self.direct.take().map_or(Ok(()), |direct| direct.finish(&self.staged.file))
    }

    /// Starts the bytes before `end` on their way to the disk, and drops the step before them from
    /// the page cache. A large upload then evicts no file that is being served, reuses the same few
    /// pages, and leaves little for the final sync.
    pub fn write_behind(&mut self, end: u64) -> io::Result<()> {
        if self.is_read || end - self.writing.end < WRITE_BEHIND {
            return Ok(());
        }
        let (file, next) = (self.staged.file.as_fd(), self.writing.end..end);
        start_writeback(file, next.start, next.end - next.start)?;
        let done = std::mem::replace(&mut self.writing, next);
        if !done.is_empty() {
            // This reports a failed write, which the final sync then would not.
            finish_writeback(file, done.start, done.end - done.start)?;
            // From further back, since a large page that straddles a step's start stays.
            let from = done.start.saturating_sub(WRITE_BEHIND);
            let _ = fs::fadvise(file, from, NonZeroU64::new(done.end - from), Advice::DontNeed);
        }
        Ok(())
    }
}

impl Drop for Staging {
    /// What has arrived of a part that was cut need not be sent again.
    fn drop(&mut self) {
        if self.staged.is_kept {
            let _ = self.flush();
        }
        if self.is_read {
            // Readers share the descriptor, so closing ours would not release the lock.
            let _ = fs::flock(&self.staged.file, FlockOperation::Unlock);
        }
    }
}

/// Removes the parts in a folder that holds nothing else, since clients cannot see or delete them.
pub fn remove_if_alone(folder: &OwnedFd) -> SysResult<()> {
    let mut parts = Vec::new();
    for entry in Dir::read_from(folder)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name if name.starts_with(PREFIX.as_bytes()) => parts.push(name.to_vec()),
            _ => return Err(Errno::NOTEMPTY),
        }
    }
    parts.iter().try_for_each(|name| {
        // One that is being received is locked.
        let part = fs::openat(folder, name, WRITE, Mode::empty())?;
        let is_busy =
            fs::flock(&part, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK);
        if is_busy { Err(Errno::NOTEMPTY) } else { fs::unlinkat(folder, name, AtFlags::empty()) }
    })
}

fn remove_abandoned(directory: &OwnedFd) {
    for entry in Dir::read_from(directory).into_iter().flatten().map_while(Result::ok) {
        let name = entry.file_name();
        let is_old =
            |status: fs::Stat| unix_time().saturating_sub(status.st_mtime as u64) > KEEP_SECONDS;
        if name.to_bytes().starts_with(PREFIX.as_bytes())
            && fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_old)
        {
            let _ = fs::unlinkat(directory, name, AtFlags::empty());
        }
    }
}
