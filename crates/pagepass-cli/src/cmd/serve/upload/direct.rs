//! Writing a large upload around the page cache.
//!
//! An upload must reach the disk before it is answered, so caching it only adds the cost of
//! allocating, zeroing and writing back its pages. Bytes that are read into a buffer and written
//! directly are copied once, as they are by splice.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::{OFlags, fcntl_setfl};

use crate::fs::direct::{self, ALIGNMENT, Aligned};
use crate::fs::kind::FileSystem;

/// The bytes of one write.
const BUFFER: usize = 4 << 20;
/// Uploads beyond this many at once go through the page cache.
const MOST_BUFFERS: usize = 16;

static BUFFERS: AtomicUsize = AtomicUsize::new(0);

/// The end of a file, gathered until it is worth a write. The file has `O_DIRECT` meanwhile.
pub struct Direct {
    buffer: Aligned,
    /// Where in the file the buffer starts.
    offset: u64,
    filled: usize,
    _share: Share,
}

/// Counts in [`BUFFERS`] until it is dropped.
struct Share;

impl Direct {
    /// Carries on from `end`. `None` where direct writes do not pay, or do not work.
    pub fn begin(file: &File, end: u64) -> Option<Self> {
        FileSystem::of(file).filter(|kind| [FileSystem::EXT4, FileSystem::XFS].contains(kind))?;
        let (others, _share) = (BUFFERS.fetch_add(1, Relaxed), Share);
        let mut buffer = (others < MOST_BUFFERS).then(|| Aligned::new(BUFFER))?;
        let filled = (end % ALIGNMENT as u64) as usize;
        let offset = end - filled as u64;
        file.read_exact_at(&mut buffer[..filled], offset).ok()?;
        direct::enable(file.as_fd()).then_some(Self { buffer, offset, filled, _share })
    }

    /// Where the next bytes go, at least one and at most `len`.
    pub fn room(&mut self, len: u64) -> &mut [u8] {
        let room = &mut self.buffer[self.filled..];
        let len = len.min(room.len() as u64) as usize;
        &mut room[..len]
    }

    /// Takes the first `len` bytes of the [`room`](Self::room).
    pub fn advance(&mut self, len: usize, file: &File) -> io::Result<()> {
        self.filled += len;
        if self.filled == BUFFER {
            file.write_all_at(&self.buffer, self.offset)?;
            (self.offset, self.filled) = (self.offset + BUFFER as u64, 0);
        }
        Ok(())
    }

    /// Writes the rest, and leaves the file as an ordinary one.
    pub fn finish(self, file: &File) -> io::Result<()> {
        let (blocks, rest) =
            self.buffer[..self.filled].split_at(self.filled / ALIGNMENT * ALIGNMENT);
        let written = file.write_all_at(blocks, self.offset);
        fcntl_setfl(file, OFlags::empty())?;
        written.and_then(|()| file.write_all_at(rest, self.offset + blocks.len() as u64))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        BUFFERS.fetch_sub(1, Relaxed);
    }
}
