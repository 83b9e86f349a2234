//! Keeping disk waits off an event loop.
//!
//! `sendfile` waits for the disk even when the socket is non-blocking. So a loop asks
//! [`is_cached`] first, and has another thread [`load`] a range that is not.

use std::io::{self, IoSliceMut};
use std::num::NonZeroU64;
use std::os::fd::AsFd;

use rustix::fs::{Advice, fadvise};
use rustix::io::{Errno, ReadWriteFlags, pread, preadv2, retry_on_intr};

use crate::sys::cachestat::cached_pages;
use crate::sys::map::Window;

/// Where pages cannot be counted, one byte in this many is tried. Read-ahead brings pages in runs
/// of at least this size.
const STRIDE: u64 = 128 << 10;
/// A range of this size is loaded in huge pages, which sendfile later sends for less CPU time than
/// the small pages of `FADV_WILLNEED`.
const HUGE_PAGE: u64 = 2 << 20;

/// Whether reading the range would find it in memory. Never blocks; `None` if the kernel will not
/// say. The answer is a forecast: pages can be evicted at any time.
///
/// ```
/// let file = std::fs::File::open("Cargo.toml")?;
/// pagepass::internal::page_cache::load(&file, 0, 100)?;
/// assert_ne!(pagepass::internal::page_cache::is_cached(&file, 0, 100), Some(false));
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn is_cached(file: impl AsFd, offset: u64, len: u64) -> Option<bool> {
    let file = file.as_fd();
    let Some(last) = len.checked_sub(1).map(|span| offset.saturating_add(span)) else {
        return Some(true);
    };
    let readable = |at| {
        match preadv2(file, &mut [IoSliceMut::new(&mut [0])], at, ReadWriteFlags::NOWAIT) {
            // 0 is the end of the file, or on Linux 5.9 and 5.10 a miss.
            Ok(count) => Some(count > 0),
            Err(Errno::AGAIN) => Some(false),
            Err(_) => None,
        }
    };
    let page = rustix::param::page_size() as u64;
    match cached_pages(file, offset, len) {
        Ok((pages, _)) if pages <= last / page - offset / page => Some(false),
        // Pages still on their way from the disk are counted too, and the last arrives last.
        Ok(_) => readable(last).or(Some(true)),
        // Before Linux 6.5, another user's file, or DAX.
        Err(_) => {
            samples(offset, last).map(readable).find(|&hit| hit != Some(true)).unwrap_or(Some(true))
        }
    }
}

/// Whether the file is known to have cached pages and no dirty one. Clean pages are mapped
/// read-only, so on a disk file system the next store through a mapping faults and moves the mtime.
pub fn is_clean(file: impl AsFd) -> bool {
    matches!(cached_pages(file.as_fd(), 0, 0), Ok((1.., 0)))
}

/// Brings the range into the page cache without copying it out. Blocks until it is there.
/// A range past the end of the file is no error.
pub fn load(file: impl AsFd, offset: u64, len: u64) -> io::Result<()> {
    load_ahead(file, offset, len, 0)
}

/// As [`load`], and starts to read some of the `ahead` bytes that follow.
pub fn load_ahead(file: impl AsFd, offset: u64, len: u64, ahead: u64) -> io::Result<()> {
    let file = file.as_fd();
    let end = offset.saturating_add(len);
    let mut ahead = NonZeroU64::new(ahead.min(32 * STRIDE));
    // One WILLNEED reads at most a device's largest request, so ask in steps, several ahead.
    for start in (offset..end).step_by(32 * STRIDE as usize) {
        let last = end.min(start.saturating_add(32 * STRIDE)) - 1;
        let len = last + 1 - start;
        // It fails before Linux 5.14, past the end of the file, and at a page that cannot be read.
        if len >= HUGE_PAGE && Window::load(file, start, len as usize).is_ok() {
            ahead = None;
            continue;
        }
        for at in (start..=last).step_by(4 * STRIDE as usize) {
            let len = NonZeroU64::new((last + 1 - at).min(4 * STRIDE));
            // Only advice: the reads below fetch whatever it left out.
            let _ = fadvise(file, at, len, Advice::WillNeed);
        }
        for at in samples(start, last) {
            if retry_on_intr(|| pread(file, &mut [0], at))? == 0 {
                return Ok(());
            }
        }
    }
    if ahead.is_some() {
        let _ = fadvise(file, end, ahead, Advice::WillNeed);
    }
    Ok(())
}

fn samples(first: u64, last: u64) -> impl Iterator<Item = u64> {
    (first..last).step_by(STRIDE as usize).chain([last])
}
