//! Reading and writing through memory: around the page cache, or looking at the bytes on the way.

use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;

use pagepass::Method;
use rustix::fs::{self, Advice};
use rustix::io::{self, Errno};

use crate::fs::direct::{ALIGNMENT, Aligned};
use crate::fs::transfer::fault::{Blame, Result};
use crate::fs::transfer::report::Way;
use crate::sys::file::finish_writeback;

/// How a file is treated by the page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cache {
    Use,
    /// It is open with `O_DIRECT`.
    Bypass,
    /// It should be, but cannot. What is written to it is dropped from the cache afterwards.
    Drop,
}

impl Cache {
    /// What it is called when bytes pass through memory to or from such a file.
    pub fn way(self) -> Way {
        if self == Self::Bypass { Way::Direct } else { Way::By(Method::ReadWrite) }
    }
}

/// Writes a file's pages out and drops them from the cache, as far as it has any.
pub fn evict(fd: BorrowedFd<'_>) -> Result<()> {
    match finish_writeback(fd, 0, 0) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::SPIPE) => return Ok(()),
        result => result.or_sink("write")?,
    }
    let _ = fs::fadvise(fd, 0, None, Advice::DontNeed);
    Ok(())
}

/// Memory to read a file into and write it from, by direct I/O or not.
pub struct Block(Aligned);

impl Block {
    pub fn new(len: usize) -> Self {
        Self(Aligned::new(len))
    }

    /// Reads up to `len` bytes, and fewer only at the end of the file. With no `offset` it reads
    /// from the position.
    pub fn fill(
        &mut self,
        fd: BorrowedFd<'_>,
        offset: Option<u64>,
        len: usize,
        cache: Cache,
    ) -> io::Result<usize> {
        let is_direct = cache == Cache::Bypass;
        let buffer = &mut self[..if is_direct { len.next_multiple_of(ALIGNMENT) } else { len }];
        let mut done = 0;
        while done < len {
            let count = io::retry_on_intr(|| match offset {
                Some(offset) => io::pread(fd, &mut buffer[done..], offset + done as u64),
                None => io::read(fd, &mut buffer[done..]),
            })?;
            done += count;
            // A direct read that ends off the alignment has met the end, and could not go on.
            if count == 0 || (is_direct && done % ALIGNMENT != 0) {
                break;
            }
        }
        Ok(done.min(len))
    }

    /// Writes the first `len` bytes, and returns how many were not left as holes. A direct write
    /// is padded to the alignment, so the file's length must be set afterwards.
    pub fn write(&mut self, to: &Output<'_>, offset: u64, len: usize) -> Result<u64> {
        let padded = if to.cache == Cache::Bypass { len.next_multiple_of(ALIGNMENT) } else { len };
        self[len..padded].fill(0);
        let is_hole = |at: usize| to.makes_holes && is_zero(&self[at..padded.min(at + ALIGNMENT)]);
        let (mut at, mut written) = (0, 0);
        while let Some(start) = (at..padded).step_by(ALIGNMENT).find(|&at| !is_hole(at)) {
            at = (start..padded).step_by(ALIGNMENT).find(|&at| is_hole(at)).unwrap_or(padded);
            to.write_all(&self[start..at], offset + start as u64).or_sink("write")?;
            written += at.min(len) - start;
        }
        if to.cache == Cache::Drop {
            evict(to.fd)?;
        }
        Ok(written as u64)
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

fn is_zero(bytes: &[u8]) -> bool {
    static ZEROS: [u8; ALIGNMENT] = [0; ALIGNMENT];
    bytes == &ZEROS[..bytes.len()]
}

/// A file to write to, and how.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub fd: BorrowedFd<'a>,
    pub cache: Cache,
    /// It has no offsets, and takes bytes in order.
    pub is_stream: bool,
    /// Blocks of zeros are left unwritten.
    pub makes_holes: bool,
}

impl Output<'_> {
    pub fn write_all(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        crate::fs::write::write_all(self.fd, bytes, (!self.is_stream).then_some(offset))
    }

    /// Gives the file its final length, which holes and padding leave open.
    pub fn set_len(&self, len: u64) -> Result<()> {
        if self.is_stream {
            return Ok(());
        }
        fs::ftruncate(self.fd, len).or_sink("write")?;
        // Cutting inside a block goes through the cache.
        if self.cache == Cache::Use { Ok(()) } else { evict(self.fd) }
    }
}
