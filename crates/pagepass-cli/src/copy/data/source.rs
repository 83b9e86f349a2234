//! An open source file: its length, its holes, and whether it stood still.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Advice, SeekFrom, fadvise, fstatfs, seek};
use rustix::io::Errno;

use super::Engine;
use super::block::{Block, Cache};
use crate::copy::entry::Meta;
use crate::copy::fault::{Blame, Fault, Result};
use crate::copy::options::When;
use crate::direct::ALIGNMENT;

/// The largest size that a file of sysfs claims: a page.
const VIRTUAL_SIZE: u64 = 64 << 10;

pub struct Source {
    fd: OwnedFd,
    /// As it was when the copy began.
    pub meta: Meta,
    /// `None` where only reading tells: for pipes, devices and the files of `/proc` and `/sys`.
    pub len: Option<u64>,
    pub cache: Cache,
    may_change: bool,
}

impl Source {
    pub fn new(fd: OwnedFd, meta: Meta, engine: &Engine) -> Self {
        let may_change = engine.options.allow_changing;
        let may_lie = meta.blocks == 0 && meta.size <= VIRTUAL_SIZE;
        let is_virtual = || fstatfs(&fd).is_ok_and(|stat| stat.f_blocks == 0);
        let is_sized = !may_lie || ((meta.size > 0 || may_change) && !is_virtual());
        let len = (meta.kind().is_file() && is_sized).then_some(meta.size);
        let is_stored = len.is_some() || meta.kind().is_block_device();
        let cache = if is_stored { engine.bypass_cache(fd.as_fd()) } else { Cache::Use };
        if meta.size >= super::PIECE && cache == Cache::Use {
            // This doubles the read-ahead of a cold file.
            let _ = fadvise(&fd, 0, None, Advice::Sequential);
        }
        Self { fd, meta, len, cache, may_change }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    /// Fills `block` from the start of `range`, and returns how far. A source that has a length
    /// always gives all that fits: if it may change, what it has lost reads as zeros.
    pub fn read(&self, block: &mut Block, range: Range<u64>) -> Result<usize> {
        let wanted = (range.end - range.start).min(block.len() as u64) as usize;
        let offset = self.len.map(|_| range.start);
        let count = block.fill(self.fd(), offset, wanted, self.cache).or_source("read")?;
        match self.len {
            None => return Ok(count),
            Some(_) if count < wanted && !self.may_change => return Err(Fault::changed()),
            Some(_) => block[count..wanted].fill(0),
        }
        Ok(wanted)
    }

    /// Fails if the file has changed since the copy began.
    pub fn check(&self) -> Result<()> {
        let must_stand_still = self.meta.kind().is_file() && !self.may_change;
        if must_stand_still && Meta::of(&self.fd).or_source("read")?.changed_since(&self.meta) {
            return Err(Fault::changed());
        }
        Ok(())
    }
}

/// A stretch of a file: a hole, then data. Either may be empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    pub start: u64,
    pub data: Range<u64>,
}

impl Piece {
    pub fn hole(&self) -> u64 {
        self.data.start - self.start
    }
}

/// Cuts ranges of a file into pieces of a bounded length, around its holes.
pub struct Pieces {
    ranges: VecDeque<Range<u64>>,
    /// The data that was found last. Finding its end can take as long as the data is.
    extent: Range<u64>,
    longest: u64,
    alignment: u64,
}

impl Pieces {
    pub fn new(source: &Source, ranges: Vec<Range<u64>>, engine: &Engine) -> Self {
        let skips_holes = source.meta.has_holes() && engine.options.sparse != When::Never;
        Self {
            ranges: ranges.into(),
            extent: if skips_holes { 0..0 } else { 0..u64::MAX },
            longest: engine.piece_len(),
            alignment: if engine.options.direct { ALIGNMENT as u64 } else { 1 },
        }
    }

    pub fn next(&mut self, source: &Source) -> Option<Piece> {
        let Range { start, end } = self.ranges.pop_front()?;
        if start >= self.extent.end {
            self.extent = self.find_data(source.fd(), start);
        }
        let from = self.extent.start.clamp(start, end);
        let to = self.extent.end.min(from.saturating_add(self.longest)).clamp(from, end);
        if to < end {
            self.ranges.push_front(to..end);
        }
        Some(Piece { start, data: from..to })
    }

    /// Gives up the rest.
    pub fn clear(&mut self) {
        self.ranges.clear();
    }

    fn find_data(&self, fd: BorrowedFd<'_>, from: u64) -> Range<u64> {
        let start = match seek(fd, SeekFrom::Data(from)) {
            Ok(start) => start,
            Err(Errno::NXIO) => return u64::MAX..u64::MAX,
            // Where holes cannot be found, all is data.
            Err(_) => return from..u64::MAX,
        };
        let end = seek(fd, SeekFrom::Hole(start)).ok().filter(|&end| end > start);
        let end = end.and_then(|end| end.checked_next_multiple_of(self.alignment));
        start - start % self.alignment..end.unwrap_or(u64::MAX)
    }
}
