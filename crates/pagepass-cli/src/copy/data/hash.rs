//! BLAKE3 of files, for `--verify` and `--manifest`.

use std::os::fd::BorrowedFd;

use super::{Cache, Engine, Mover, Source};
use crate::copy::fault::{Blame, Result};
use crate::copy::report::Count;

impl Mover {
    /// Hashes `len` bytes of a copy. With `--verify`, gives `None` if the source's hash differs.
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
        let (expected, hash) = match known {
            _ if !engine.options.verify => return of_copy(self).map(Some),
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
        engine.report.counts.add(Count::Verified, (hash == expected).into());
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
