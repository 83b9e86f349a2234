//! `cachestat`, from Linux 6.5, which rustix lacks.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};

/// The same on every architecture but Alpha and MIPS, where this number gives ENOSYS.
const SYS_CACHESTAT: libc::c_long = 451;

/// Counts the range's pages that are in the page cache, and those of them that are dirty, starting
/// no I/O. A `len` of 0 means to the end.
pub(crate) fn cached_pages(file: BorrowedFd<'_>, offset: u64, len: u64) -> io::Result<(u64, u64)> {
    // A DAX file has no page cache. Linux 7.3 takes the entries that stand in its place for those of
    // evicted pages, follows one to a null pointer, and kills the calling thread.
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    if statx(file, c"", flags, StatxFlags::empty())?.stx_attributes.contains(StatxAttributes::DAX) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let range = [offset, len];
    let mut counts = [0_u64; 5];
    // SAFETY: the kernel reads a `cachestat_range` (two u64) and writes a `cachestat` (five u64);
    // both arrays have those sizes and outlive the call.
    let result = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), range.as_ptr(), counts.as_mut_ptr(), 0)
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok((counts[0], counts[1])) }
}
