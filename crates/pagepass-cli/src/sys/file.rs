//! The calls on files and their buffers that rustix has no safe form of.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

pub const HUGE_PAGE: usize = 2 << 20;
/// From Linux 6.1. musl's bindings lack it.
const MADV_COLLAPSE: libc::c_int = 25;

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

/// Moves a file in memory, whose `len` is whole huge pages, into such pages. It is only advice.
pub fn move_to_huge_pages(file: BorrowedFd<'_>, len: usize) {
    let (room, fixed) = (len + HUGE_PAGE, MapFlags::SHARED | MapFlags::FIXED);
    // SAFETY: the kernel picks the room's address, and the file's aligned mapping replaces only a
    // part of that room. No reference to either is made.
    unsafe {
        let Ok(base) = mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)
        else {
            return;
        };
        let aligned = base.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        if mmap(aligned, len, ProtFlags::READ, fixed, file, 0).is_ok() {
            libc::madvise(aligned, len, MADV_COLLAPSE);
        }
        let _ = munmap(base, room);
    }
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
