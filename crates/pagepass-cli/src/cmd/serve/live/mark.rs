//! What tells a file that has only grown from one that was truncated and has grown again.

use std::io;
use std::os::fd::BorrowedFd;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::copy;

/// The bytes that are hashed at each end.
const SAMPLE: u64 = 4 << 10;

/// A hash of a file's inode, and of both ends of its first `len` bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub len: u64,
    hash: u64,
}

impl Mark {
    /// Blocks.
    pub fn take(file: BorrowedFd<'_>, inode: u64, len: u64) -> io::Result<Self> {
        let mut hash = inode;
        for range in [0..len.min(SAMPLE), len.saturating_sub(SAMPLE)..len] {
            hash = xxh3_64_with_seed(&copy(file, range)?, hash);
        }
        Ok(Self { len, hash })
    }

    /// An entity tag, which also names the watch that took the mark.
    pub fn tag(self, watch: u64) -> String {
        format!("\"{watch:016x}-{:x}-{:016x}\"", self.len, self.hash)
    }

    pub fn of_tag(tag: &[u8]) -> Option<(u64, Self)> {
        let text = str::from_utf8(tag).ok()?.strip_prefix('"')?.strip_suffix('"')?;
        let mut words = text.splitn(3, '-').map(|word| u64::from_str_radix(word, 16).ok());
        Some((words.next()??, Self { len: words.next()??, hash: words.next()?? }))
    }
}
