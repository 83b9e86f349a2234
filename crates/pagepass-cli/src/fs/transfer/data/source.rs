//! An open source file: its length, its holes, and whether it changed while it was read.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{Advice, SeekFrom, fadvise, fstatfs, seek};
use rustix::io::{Errno, pread};

use super::Engine;
use super::block::{Block, Cache};
use crate::fs::direct::ALIGNMENT;
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::options::When;

/// The largest size that a file of sysfs claims: a page.
const VIRTUAL_SIZE: u64 = 64 << 10;
/// From this size on, reading a file takes long enough for it to be rewritten meanwhile.
const SLOW_TO_READ: u64 = 1 << 20;

pub struct Source {
    fd: OwnedFd,
    /// As it was when the copy began.
    pub meta: Meta,
    /// `None` where only reading tells: for pipes, devices and the files of `/proc` and `/sys`.
    pub len: Option<u64>,
    pub cache: Cache,
    may_change: bool,
    has_grown: AtomicBool,
    /// The hash of its first and last blocks when the copy began. Appending leaves them alone,
    /// whereas a rewrite, a database's commit or an addition to an archive does not.
    ends: Option<blake3::Hash>,
}

impl Source {
    pub fn new(fd: OwnedFd, meta: Meta, engine: &Engine) -> Self {
        let may_change = engine.options.allow_changing;
        let may_lie = meta.blocks == 0 && meta.size <= VIRTUAL_SIZE;
        let is_virtual = || fstatfs(&fd).is_ok_and(|stat| stat.f_blocks == 0);
        let is_empty = || pread(&fd, &mut [0], 0) == Ok(0);
        let is_sized =
            || !may_lie || (!is_virtual() && (meta.size > 0 || may_change || is_empty()));
        let len = (meta.kind().is_file() && is_sized()).then_some(meta.size);
        let is_stored = len.is_some() || meta.kind().is_block_device();
        let cache = if is_stored { engine.bypass_cache(fd.as_fd()) } else { Cache::Use };
        if meta.size >= super::PIECE && cache == Cache::Use {
            // This doubles the read-ahead of a cold file.
            let _ = fadvise(&fd, 0, None, Advice::Sequential);
        }
        let source = Self { fd, meta, len, cache, may_change, has_grown: false.into(), ends: None };
        if meta.size >= SLOW_TO_READ { source.noting_ends() } else { source }
    }

    /// For a file whose bytes may be taken long after now.
    pub fn noting_ends(self) -> Self {
        Self { ends: self.ends.or_else(|| self.hash_ends()), ..self }
    }

    fn hash_ends(&self) -> Option<blake3::Hash> {
        let len = self.len.filter(|_| !self.may_change)?;
        let last = (len / ALIGNMENT as u64).checked_sub(1)? * ALIGNMENT as u64;
        let (mut block, mut hasher) = (Block::new(2 * ALIGNMENT), blake3::Hasher::new());
        for (start, len) in [(0, ALIGNMENT), (last, (len - last) as usize)] {
            let count = block.fill(self.fd(), Some(start), len, self.cache).ok()?;
            hasher.update(&block[..count]);
        }
        Some(hasher.finalize())
    }

    /// How many bytes it has, if that can be told before they are read.
    pub fn size(&self) -> Result<Option<u64>> {
        if !self.meta.kind().is_block_device() {
            return Ok(self.len);
        }
        let size = seek(&self.fd, SeekFrom::End(0)).or_source("measure")?;
        seek(&self.fd, SeekFrom::Start(0)).or_source("measure").map(|_| Some(size))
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

    /// Fails if the file has changed since the copy began, unless it may only have been appended to.
    pub fn check(&self) -> Result<()> {
        if !self.meta.kind().is_file() || self.may_change {
            return Ok(());
        }
        let now = Meta::of(&self.fd).or_source("read")?;
        if !now.changed_since(&self.meta) {
            return Ok(());
        }
        if !now.grew_since(&self.meta) || (self.ends.is_some() && self.hash_ends() != self.ends) {
            return Err(Fault::changed());
        }
        self.has_grown.store(true, Relaxed);
        Ok(())
    }

    /// Whether a [`check`](Self::check) has found it longer. Then the copy counts only if a second
    /// reading of the source gives the same bytes.
    pub fn has_grown(&self) -> bool {
        self.has_grown.load(Relaxed)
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
