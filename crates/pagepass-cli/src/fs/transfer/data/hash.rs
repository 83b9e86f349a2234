//! BLAKE3 of files, for `--verify` and `--manifest`.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use super::{Cache, Engine, Mover, Source};
use crate::fs::transfer::entry::Entry;
use crate::fs::transfer::fault::{Blame, Result};
use crate::fs::transfer::report::Count;
use crate::fs::transfer::target::{Dir, Slot};

impl Mover {
    /// Returns the slot for `entry`, unless it needs no bytes.
    pub fn admit(
        &mut self,
        engine: &Engine,
        dir: &Arc<Dir>,
        entry: &Entry,
    ) -> Result<Option<Slot>> {
        match dir.admit(entry)? {
            Some(slot) if slot.is_kept() => self.keep(engine, slot).map(|()| None),
            slot => Ok(slot),
        }
    }

    /// Leaves the file that has the slot's name. A manifest lists it too.
    pub fn keep(&mut self, engine: &Engine, slot: Slot) -> Result<()> {
        let mut hash = None;
        if engine.options.manifest && slot.old.is_some_and(|old| old.kind().is_file()) {
            let old = slot.open_old()?;
            let cache = engine.bypass_cache(old.as_fd());
            hash = Some(self.hash(engine, old.as_fd(), cache, u64::MAX).or_sink("read")?);
        }
        slot.keep_existing(hash);
        Ok(())
    }

    /// Hashes `len` bytes of a copy. With `--verify`, or if the source has grown, gives `None` if
    /// the source's hash differs.
    pub fn compare(
        &mut self,
        engine: &Engine,
        source: &Source,
        known: Option<blake3::Hash>,
        (copy, cache): (BorrowedFd<'_>, Cache),
        len: u64,
    ) -> Result<Option<blake3::Hash>> {
        let of_source = |mover: &mut Self| mover.hash(engine, source.fd(), source.cache, len);
        let of_copy = |mover: &mut Self| mover.hash(engine, copy, cache, len).or_sink("read back");
        let (expected, hash) = match known.filter(|_| !source.has_grown()) {
            _ if !engine.options.verify && !source.has_grown() => return of_copy(self).map(Some),
            Some(known) => (Ok(known), of_copy(self)),
            None if len < super::PIECE => (of_source(self), of_copy(self)),
            None => std::thread::scope(|scope| {
                let expected = scope.spawn(|| of_source(&mut Self::default()));
                let hash = of_copy(self);
                (expected.join().expect("hashing does not panic"), hash)
            }),
        };
        let (expected, hash) = (expected.or_source("read")?, hash?);
        source.check()?;
        let is_verified = engine.options.verify && hash == expected;
        engine.report.counts.add(Count::Verified, is_verified.into());
        Ok((hash == expected).then_some(hash))
    }

    /// BLAKE3 of a file's first `len` bytes, or of all if it has fewer.
    pub fn hash(
        &mut self,
        engine: &Engine,
        fd: BorrowedFd<'_>,
        cache: Cache,
        len: u64,
    ) -> rustix::io::Result<blake3::Hash> {
        let (block, mut hasher) = (self.block(engine), blake3::Hasher::new());
        while let wanted @ 1.. = (len - hasher.count()).min(block.len() as u64) as usize {
            let count = block.fill(fd, Some(hasher.count()), wanted, cache)?;
            hasher.update(&block[..count]);
            if count < wanted {
                break;
            }
        }
        Ok(hasher.finalize())
    }
}
