//! Writing a large file around the page cache.
//!
//! The copy must reach the disk before the command ends, so caching it only adds the cost of
//! allocating, zeroing and writing back its pages, which is most of a receiver's time. Bytes that
//! are read into a buffer and written directly are copied once, as they are by splice.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{RwLock, RwLockReadGuard};

use crate::fs::direct::{self, ALIGNMENT};

/// A smaller file costs little either way, and may well be read soon.
pub const MIN_DIRECT_LEN: u64 = 256 << 20;

/// A second descriptor for a file, with `O_DIRECT`.
#[derive(Default)]
pub struct DirectFile(RwLock<Option<File>>);

/// Held while a direct write is under way.
pub struct DirectGuard<'a>(RwLockReadGuard<'a, Option<File>>);

impl DirectFile {
    /// If it cannot be opened, it starts out closed.
    pub fn open(file: BorrowedFd<'_>) -> Self {
        let again = File::options().write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()));
        Self(RwLock::new(again.ok().filter(|again| direct::enable(again.as_fd()))))
    }

    /// The first range that is not aligned, such as the file's last, closes it for good.
    /// So a write through the cache never overlaps in time with one around it.
    pub fn admit(&self, offset: u64, len: u64) -> Option<DirectGuard<'_>> {
        let open = Some(self.0.read().unwrap()).filter(|file| file.is_some())?;
        if (offset | len).is_multiple_of(ALIGNMENT as u64) {
            return Some(DirectGuard(open));
        }
        drop(open);
        *self.0.write().unwrap() = None;
        None
    }
}

impl AsFd for DirectGuard<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("a guard is given only while it is open").as_fd()
    }
}
