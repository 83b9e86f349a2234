//! The calls on files and their buffers that rustix has no safe form of.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

/// Closes `fd` and says how that went: NFS and FUSE report failed writes only here.
pub fn close(fd: OwnedFd) -> io::Result<()> {
    // SAFETY: the descriptor is ours, and `into_raw_fd` keeps it from being closed twice.
    check(unsafe { libc::close(fd.into_raw_fd()) })
}

/// Starts writing a range's dirty pages to the disk. A `len` of 0 means to the end.
pub fn start_writeback(fd: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<()> {
    sync_range(fd, offset, len, libc::SYNC_FILE_RANGE_WRITE)
}

/// Waits until a range's pages are clean, so that they can be dropped. It makes nothing durable.
pub fn finish_writeback(fd: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<()> {
    let wait = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    sync_range(fd, offset, len, wait | libc::SYNC_FILE_RANGE_WRITE)
}

fn sync_range(fd: BorrowedFd<'_>, offset: u64, len: u64, flags: u32) -> io::Result<()> {
    // SAFETY: the call takes no pointers, and the descriptor is open.
    check(unsafe { libc::sync_file_range(fd.as_raw_fd(), offset as _, len as _, flags) })
}

/// Asks for huge pages behind `memory`, which must start on a page. It is only advice.
pub fn prefer_huge_pages(memory: &mut [u8]) {
    // SAFETY: the range is ours, and this advice does not change its contents.
    unsafe { libc::madvise(memory.as_mut_ptr().cast(), memory.len(), libc::MADV_HUGEPAGE) };
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
