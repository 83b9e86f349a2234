//! Hashing a large file behind its writer, while its pages are fresh and another core is free.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{Builder, JoinHandle};

use crate::fs::transfer::data::{Block, Cache};

const BLOCK: usize = 256 << 10;

pub struct Follower {
    written: SyncSender<u64>,
    thread: JoinHandle<Option<blake3::Hasher>>,
}

impl Follower {
    pub fn start(file: OwnedFd) -> Option<Self> {
        let (written, ends) = sync_channel::<u64>(16);
        let follow = move || {
            let (mut block, mut hasher) = (Block::new(BLOCK), blake3::Hasher::new());
            for end in ends {
                // A hole at the end is not there yet, and is read with the next piece.
                while let wanted @ 1.. = end.saturating_sub(hasher.count()).min(BLOCK as u64) {
                    match block
                        .fill(file.as_fd(), Some(hasher.count()), wanted as usize, Cache::Use)
                        .ok()?
                    {
                        0 => break,
                        len => hasher.update(&block[..len]),
                    };
                }
            }
            Some(hasher)
        };
        Some(Self { written, thread: Builder::new().spawn(follow).ok()? })
    }

    /// All before `end` is final. If the thread is behind, a later call will tell it.
    pub fn advance(&self, end: u64) {
        let _ = self.written.try_send(end);
    }

    /// The hash of the file's `len` bytes, unless they could not be read.
    pub fn finish(self, len: u64) -> Option<blake3::Hash> {
        self.written.send(len).ok()?;
        drop(self.written);
        self.thread
            .join()
            .ok()?
            .filter(|hasher| hasher.count() == len)
            .map(|hasher| hasher.finalize())
    }
}
