//! Moving and hashing the bytes of one file.

mod block;
mod hash;
mod mover;
mod pace;
mod patch;
mod source;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};

pub use block::{Block, Cache, Output};
pub use mover::{Mover, TINY};
pub use pace::Pace;
pub use source::{Pieces, Source};

use super::options::{Options, When};
use super::report::{Report, Way};
use super::target::Incoming;
use crate::base::rate::Throttle;
use crate::fs::direct;
use crate::fs::kind::FileSystem;

/// The unit of resuming, of sharing a file among threads, and of checking that it has not changed.
const PIECE: u64 = 8 << 20;
/// Under a rate limit pieces shrink towards this, so that a kill still loses little time.
const SMALLEST_PIECE: u64 = 64 << 10;
/// Buffers that fit the CPU's cache, and those for direct I/O, where fewer requests count for more.
const CACHED_BLOCK: usize = 256 << 10;
const DIRECT_BLOCK: usize = 4 << 20;
/// On btrfs, preallocating would turn compression off.
const PREALLOCATING: [FileSystem; 2] = [FileSystem::EXT4, FileSystem::XFS];

/// What all the threads that move bytes share.
pub struct Engine {
    pub options: Arc<Options>,
    pub report: Arc<Report>,
    throttle: Option<Throttle>,
    pub pace: Option<Arc<Pace>>,
}

impl Engine {
    pub fn new(options: Arc<Options>, report: Arc<Report>) -> Self {
        Self { throttle: options.rate.map(Throttle::new), options, report, pace: None }
    }

    /// The most bytes to move between two calls of [`moved`](Self::moved).
    pub fn step(&self) -> usize {
        self.throttle.as_ref().map_or(PIECE, Throttle::slice).min(PIECE) as usize
    }

    /// Counts bytes that moved, and sleeps as long as the rate limit asks.
    pub fn moved(&self, way: Way, bytes: u64) {
        self.report.counts.add_bytes(way, bytes);
        if way != Way::By(pagepass::Method::Reflink) {
            self.throttle(bytes);
        }
    }

    /// Sleeps as long as the rate limit asks for `bytes`.
    pub fn throttle(&self, bytes: u64) {
        self.throttle.iter().for_each(|throttle| throttle.pay(bytes));
        self.pace.iter().for_each(|pace| pace.wait(&self.report));
    }

    pub fn piece_len(&self) -> u64 {
        (self.step() as u64).next_multiple_of(SMALLEST_PIECE)
    }

    pub fn block(&self) -> Block {
        let len = if self.options.direct { DIRECT_BLOCK } else { CACHED_BLOCK };
        Block::new(len.min(self.step().next_multiple_of(direct::ALIGNMENT)))
    }

    /// With `--direct`, takes `fd` out of the page cache's way.
    pub fn bypass_cache(&self, fd: BorrowedFd<'_>) -> Cache {
        if !self.options.direct {
            return Cache::Use;
        }
        if direct::enable(fd) {
            return Cache::Bypass;
        }
        self.report.notice("a file system has no O_DIRECT, so the page cache is used there".into());
        Cache::Drop
    }

    /// Prepares `incoming` for writing.
    pub fn output<'a>(&self, incoming: &'a Incoming) -> Output<'a> {
        let (fd, is_stream) = (incoming.fd(), incoming.is_stream());
        let cache = match is_stream {
            // A device cannot be cut back after a padded write.
            true if self.options.direct => Cache::Drop,
            _ => self.bypass_cache(fd),
        };
        Output {
            fd,
            cache,
            is_stream,
            makes_holes: self.options.sparse == When::Always && !is_stream,
        }
    }

    /// Reserves the blocks of a large file at once. That keeps it in one piece when ranges arrive
    /// out of order, and lets direct writes run side by side, which those that extend a file cannot.
    /// Returns whether it did. If there is no room, a write will say so.
    pub fn preallocate(&self, output: &Output<'_>, len: u64) -> bool {
        let helps = || FileSystem::of(output.fd).is_some_and(|kind| PREALLOCATING.contains(&kind));
        len >= PIECE
            && !output.makes_holes
            && helps()
            && fallocate(output.fd, FallocateFlags::empty(), 0, len).is_ok()
    }
}
