//! Where an upload's bytes wait until they are whole.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use pagepass::copy::{Copier, Span};
use pagepass_http::Status;
use rustix::fs::{
    self, Advice, AtFlags, Dir, FallocateFlags, FlockOperation, Mode, OFlags, RenameFlags,
};
use rustix::io::{Errno, Result as SysResult};

use crate::cmd::serve::files::{errno_of, with_descriptors};
use crate::cmd::serve::handler::Halt;
use crate::cmd::serve::response::unix_time;
use crate::sys::file::{finish_writeback, start_writeback};

/// Starts the name of every staging file. The number is the version of their format: the first
/// bytes of the upload, as they are.
pub const PREFIX: &str = ".pagepass-upload-";
const VERSION: u32 = 1;
/// Staging files untouched for this long are removed when the next is named in their directory.
const KEEP_SECONDS: u64 = 7 * 86_400;

/// An upload goes to the disk in steps of this size, and keeps about two in the page cache.
const WRITE_BEHIND: u64 = 4 << 20;

const WRITE: OFlags =
    OFlags::RDWR.union(OFlags::CLOEXEC).union(OFlags::NOFOLLOW).union(OFlags::NONBLOCK);
const MODE: Mode = Mode::from_raw_mode(0o666);

pub struct Staging {
    pub file: File,
    directory: OwnedFd,
    /// `None` while the file has no name, so that not even a kill can leave it behind.
    name: Option<String>,
    /// Whether it stays when it is dropped unpublished.
    resumable: bool,
    /// The range that is on its way to the disk.
    writing: Range<u64>,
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

fn random_name() -> String {
    format!("{PREFIX}{VERSION}-{:016x}", fastrand::u64(..))
}

impl Staging {
    /// With `len`, the space is reserved now, so that a full disk is found before the body is sent.
    pub fn fresh(directory: OwnedFd, len: Option<u64>) -> SysResult<Self> {
        let staging = match with_descriptors(|| {
            fs::openat(&directory, c".", WRITE | OFlags::TMPFILE, MODE)
        }) {
            // NFS and FUSE have no unnamed files.
            Err(errno) if is_refusal(errno) || errno == Errno::ISDIR => Self::named(directory)?,
            file => {
                Self { file: file?.into(), directory, name: None, resumable: false, writing: 0..0 }
            }
        };
        match len.map(|len| fs::fallocate(&staging.file, FallocateFlags::KEEP_SIZE, 0, len)) {
            Some(Err(errno @ (Errno::NOSPC | Errno::DQUOT | Errno::FBIG))) => Err(errno),
            _ => Ok(staging),
        }
    }

    fn named(directory: OwnedFd) -> SysResult<Self> {
        let (name, flags) = (random_name(), WRITE | OFlags::CREATE | OFlags::EXCL);
        let file = with_descriptors(|| fs::openat(&directory, &name, flags, MODE))?.into();
        Ok(Self { file, directory, name: Some(name), resumable: false, writing: 0..0 })
    }

    /// A synced copy that has a name in `directory`, for where this one cannot be given one: some
    /// file systems have no links, and Landlock allows none across folders before Linux 5.19.
    pub fn copy_into(&self, directory: OwnedFd) -> SysResult<Self> {
        let (copy, all) = (Self::named(directory)?, Span::all().source_offset(0));
        copy.set_mode(fs::fstat(&self.file)?.st_mode)?;
        Copier::new()
            .immutable()
            .copy(&self.file, &copy.file, all)
            .map_err(|error| errno_of(error.into()))?;
        copy.sync().map(|()| copy)
    }

    /// Does nothing on a file system that has no modes.
    pub fn set_mode(&self, mode: u32) -> SysResult<()> {
        unless_refused(fs::fchmod(&self.file, Mode::from_raw_mode(mode & 0o777)))
    }

    /// Forgets the bytes from `offset` on.
    pub fn discard_from(&mut self, offset: u64) -> SysResult<()> {
        self.resumable &= offset > 0;
        fs::ftruncate(&self.file, offset)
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
        fs::ftruncate(&file, offset)?;
        Ok(Self {
            file: file.into(),
            directory,
            name: Some(name),
            resumable: true,
            writing: offset..offset,
        })
    }

    /// Starts the bytes before `end` on their way to the disk, and drops the step before them from
    /// the page cache. A large upload then evicts no file that is being served, reuses the same few
    /// pages, and leaves little for the final sync.
    pub fn write_behind(&mut self, end: u64) -> io::Result<()> {
        if end - self.writing.end < WRITE_BEHIND {
            return Ok(());
        }
        let (file, next) = (self.file.as_fd(), self.writing.end..end);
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

    pub fn sync(&self) -> SysResult<()> {
        fs::fsync(&self.file)?;
        if self.resumable { sync_directory(&self.directory) } else { Ok(()) }
    }

    /// Gives the file its final name. Unless `replace`, EEXIST if that is taken.
    pub fn rename(&mut self, directory: &OwnedFd, name: &[u8], replace: bool) -> SysResult<()> {
        if self.name.is_none() {
            if !replace {
                return self.link(directory, name);
            }
            let temporary = random_name();
            self.link(&self.directory, temporary.as_bytes())?;
            self.name = Some(temporary);
        }
        let own = self.name.as_deref().unwrap_or_default();
        let flags = if replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        match fs::renameat_with(&self.directory, own, directory, name, flags) {
            // Without NOREPLACE, as on NFS, only this process's own lock keeps rivals out.
            Err(Errno::INVAL | Errno::NOSYS) => {
                fs::renameat(&self.directory, own, directory, name)?
            }
            renamed => renamed?,
        }
        self.name = None;
        Ok(())
    }

    fn link(&self, directory: impl AsFd, name: &[u8]) -> SysResult<()> {
        match fs::linkat(&self.file, c"", &directory, name, AtFlags::EMPTY_PATH) {
            // That way needs a capability before Linux 6.10.
            Err(Errno::NOENT) => {
                let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                fs::linkat(fs::CWD, own, directory, name, AtFlags::SYMLINK_FOLLOW)
            }
            linked => linked,
        }
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Some(name) = self.name.as_ref().filter(|_| !self.resumable) {
            // If this fails, it goes with the other abandoned ones.
            let _ = fs::unlinkat(&self.directory, name, AtFlags::empty());
        }
    }
}

/// Whether the error says that the file system has no such operation.
pub fn is_refusal(errno: Errno) -> bool {
    matches!(errno, Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL | Errno::PERM)
}

fn unless_refused(result: SysResult<()>) -> SysResult<()> {
    result.or_else(|errno| if is_refusal(errno) { Ok(()) } else { Err(errno) })
}

/// SMB and some FUSE file systems cannot, and leave that to their server.
pub fn sync_directory(directory: &OwnedFd) -> SysResult<()> {
    unless_refused(fs::fsync(directory))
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
