//! A mapped window on a file that only the kernel ever reads.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::{Errno, Result};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// A read-only mapping of a file range.
///
/// Touching a page past the end of a file that shrank raises SIGBUS, but the kernel reading the
/// same page gives EFAULT. So the bytes are never exposed as a slice; they can only be written out.
#[derive(Debug)]
pub(crate) struct Window {
    base: *mut c_void,
    /// From `base`, which is page-aligned, to the range's first byte.
    lead: usize,
    len: usize,
}

impl Window {
    pub(crate) fn map(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let window = Self::unread(file, offset, len)?;
        // One call instead of a fault for every few pages; a failure shows again in `write`. Not
        // MAP_POPULATE: on a page that the disk cannot read, Linux 7.3 retries that for ever.
        let _ = window.advise(Advice::LinuxPopulateRead);
        Ok(window)
    }

    /// Reads a range into the page cache in huge pages, where the file system has them, and starts
    /// to read the next one.
    pub(crate) fn load(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<()> {
        let window = Self::unread(file, offset, len)?;
        window.advise(Advice::LinuxHugepage)?;
        window.advise(Advice::LinuxPopulateRead)
    }

    fn unread(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let lead = (offset % rustix::param::page_size() as u64) as usize;
        let (flags, start) = (MapFlags::SHARED, offset - lead as u64);
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base =
            unsafe { mmap(std::ptr::null_mut(), lead + len, ProtFlags::READ, flags, file, start)? };
        Ok(Self { base, lead, len })
    }

    fn advise(&self, advice: Advice) -> Result<()> {
        // SAFETY: the range is this mapping, whose bytes are never referred to.
        unsafe { madvise(self.base, self.lead + self.len, advice) }
    }

    /// Writes the window from its byte `from` on, at the sink's own position.
    pub(crate) fn write(&self, from: usize, sink: BorrowedFd<'_>) -> Result<usize> {
        let (start, len) = self.tail(from);
        // SAFETY: `tail` stays inside the mapping, and the kernel checks each page as it reads.
        count(unsafe { libc::write(sink.as_raw_fd(), start, len) })
    }

    fn tail(&self, from: usize) -> (*const c_void, usize) {
        assert!(from <= self.len, "past the end of the window");
        (self.base.wrapping_byte_add(self.lead + from), self.len - from)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows from it.
        let _ = unsafe { munmap(self.base, self.lead + self.len) };
    }
}

fn count(result: isize) -> Result<usize> {
    usize::try_from(result)
        .map_err(|_| Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
}
