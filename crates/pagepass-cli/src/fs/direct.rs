//! What I/O around the page cache needs: the flag, and aligned memory.

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;

use rustix::fs::{self, AtFlags, OFlags, StatxFlags};

use crate::sys::file::{HUGE_PAGE, prefer_huge_pages};

/// Of the offsets, lengths and addresses of direct I/O, and of the holes that are made from zeros.
pub const ALIGNMENT: usize = 4096;

/// Turns on `O_DIRECT`, and returns whether that worked.
pub fn enable(fd: BorrowedFd<'_>) -> bool {
    // An alignment of 0 means that the flag would be accepted and ignored. Older kernels and tmpfs
    // give no answer.
    let stat = fs::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN).ok();
    let answer = stat.filter(|stat| stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0);
    answer.is_none_or(|stat| (1..=ALIGNMENT as u32).contains(&stat.stx_dio_offset_align))
        && fs::fcntl_setfl(fd, OFlags::DIRECT).is_ok()
}

/// Memory that is aligned for direct I/O. With huge pages behind it, a request is a few large
/// segments, not hundreds of small ones.
pub struct Aligned {
    memory: Vec<u8>,
    start: usize,
    len: usize,
}

impl Aligned {
    pub fn new(len: usize) -> Self {
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT };
        let memory = vec![0; len + alignment];
        let start = memory.as_ptr().addr().wrapping_neg() % alignment;
        let mut aligned = Self { memory, start, len };
        if alignment == HUGE_PAGE {
            prefer_huge_pages(&mut aligned);
        }
        aligned
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..][..self.len]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..][..self.len]
    }
}
