use std::collections::VecDeque;
use std::ops::Range;

/// The ranges of one transfer, used up from the front.
#[derive(Clone, Debug)]
pub(super) struct Ranges {
    /// None is empty.
    rest: VecDeque<Range<u64>>,
    remaining: u64,
    total: u64,
}

impl Ranges {
    pub fn new(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let rest: VecDeque<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        let total =
            rest.iter().fold(0_u64, |sum, range| sum.saturating_add(range.end - range.start));
        Self { rest, remaining: total, total }
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// Up to `len` bytes from the front of the first range; `None` if that is no byte.
    pub fn peek(&self, len: u64) -> Option<Range<u64>> {
        let first = self.rest.front().filter(|_| len > 0)?;
        Some(first.start..first.end.min(first.start.saturating_add(len)))
    }

    /// Drops what [`peek`](Self::peek) gave.
    pub fn skip(&mut self, peeked: Range<u64>) {
        self.remaining -= peeked.end - peeked.start;
        self.rest[0].start = peeked.end;
        if self.rest[0].is_empty() {
            self.rest.pop_front();
        }
    }
}
