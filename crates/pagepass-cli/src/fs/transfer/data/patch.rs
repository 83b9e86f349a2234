//! Comparing a source with an old file on this machine, and writing only where they differ.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use pagepass::Method;

use super::{Cache, Engine, Mover, PIECE, Source};
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::report::{Count, Way};
use crate::fs::transfer::target::{Incoming, Slot};

/// The unit of comparing and writing: a page, so that no clean page is made dirty.
const PAGE: usize = 4096;

impl Mover {
    /// Whether the slot's old file, which has the source's size, has its bytes too.
    pub fn is_same(&mut self, engine: &Engine, source: &Source, slot: &Slot) -> Result<bool> {
        // An old file that cannot be read can still be replaced.
        let Ok(old) = slot.open_old() else { return Ok(false) };
        let is_same =
            self.side_by_side(engine, source, old.as_fd(), 0..source.meta.size, |_, new, old| {
                Ok(new == old)
            })?;
        source.check().map(|()| is_same)
    }

    /// Makes `incoming`, which holds the old bytes, equal to `source`.
    pub fn patch(&mut self, engine: &Engine, source: &Source, incoming: &Incoming) -> Result<()> {
        let (output, size) = (engine.output(incoming), source.meta.size);
        let mend = |offset: u64, new: &[u8], old: &[u8]| {
            let page = |at: usize| at..new.len().min(at + PAGE);
            let differs = |&at: &usize| old.get(page(at)) != Some(&new[page(at)]);
            let (mut end, mut written) = (0, 0);
            while let Some(start) = (end..new.len()).step_by(PAGE).find(differs) {
                end = (start..new.len()).step_by(PAGE).find(|at| !differs(at)).unwrap_or(new.len());
                output.write_all(&new[start..end], offset + start as u64).or_sink("write")?;
                written += (end - start) as u64;
            }
            engine.report.counts.add(Count::MatchedBytes, new.len() as u64 - written);
            engine.moved(Way::By(Method::ReadWrite), written);
            Ok(true)
        };
        // With its length set first, a new stretch of zeros compares equal and stays a hole.
        output.set_len(size)?;
        let threads = size.div_ceil(PIECE).clamp(1, crate::base::machine::cores().min(4) as u64);
        let share = size.div_ceil(threads).next_multiple_of(PIECE);
        let work = |mover: &mut Self, index: u64| {
            let range = size.min(index * share)..size.min((index + 1) * share);
            mover.side_by_side(engine, source, output.fd, range, mend)
        };
        std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..threads)
                .map(|index| scope.spawn(move || work(&mut Self::default(), index)))
                .collect();
            let own = work(self, 0);
            helpers
                .into_iter()
                .map(|helper| helper.join().expect("no panic"))
                .fold(own, Result::and)
        })?;
        source.check()?;
        if source.has_grown() {
            self.compare(engine, source, None, (output.fd, output.cache), size)?
                .ok_or_else(Fault::changed)?;
            incoming.backdate()?;
        }
        Ok(())
    }

    /// Gives `each` the offset and the two versions of each block, until it returns `false`.
    fn side_by_side(
        &mut self,
        engine: &Engine,
        source: &Source,
        old: BorrowedFd<'_>,
        mut range: Range<u64>,
        each: impl Fn(u64, &[u8], &[u8]) -> Result<bool>,
    ) -> Result<bool> {
        let (block, other) = self.two_blocks(engine);
        while !range.is_empty() {
            let len = source.read(block, range.clone())?;
            let old_len = other.fill(old, Some(range.start), len, Cache::Use).or_sink("read")?;
            if len == 0 || !each(range.start, &block[..len], &other[..old_len])? {
                return Ok(false);
            }
            range.start += len as u64;
        }
        Ok(true)
    }
}
