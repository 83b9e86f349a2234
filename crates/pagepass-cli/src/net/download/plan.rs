//! Which bytes are still missing, and which stream fetches them. No I/O.

use std::ops::Range;

/// The least that is worth a request of its own.
const MIN_PIECE: u64 = 1 << 20;

/// The missing ranges of a file. A stream that has nothing to do takes over half of the longest,
/// so no slow connection is left alone with much.
pub struct Plan {
    pieces: Vec<Piece>,
}

/// `start <= claimed <= end`.
struct Piece {
    /// The first byte that is not in the file yet.
    start: u64,
    /// Bytes before this may be on their way there.
    claimed: u64,
    end: u64,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    /// A stream means to fetch it, but the server may yet refuse.
    Reserved,
    /// Its bytes are arriving.
    Flowing,
}

/// One stream's hold on a piece.
pub struct Share(usize);

impl Plan {
    pub fn new(missing: &[Range<u64>]) -> Self {
        let piece =
            |&Range { start, end }| Piece { start, claimed: start, end, state: State::Free };
        Self { pieces: missing.iter().map(piece).collect() }
    }

    /// Whether [`take`](Self::take) would give anything.
    pub fn has_work(&self) -> bool {
        self.pieces
            .iter()
            .any(|p| p.is_worth_halving() || (p.state == State::Free && p.start < p.end))
    }

    /// The first piece that nobody has, or else the back half of the longest.
    pub fn take(&mut self) -> Option<Share> {
        if let Some(free) = self.first(|piece| piece.state == State::Free) {
            return Some(self.reserve(free));
        }
        let longest = self.pieces.iter_mut().max_by_key(|piece| piece.end - piece.claimed)?;
        if !longest.is_worth_halving() {
            return None;
        }
        let (middle, end) =
            (longest.claimed.midpoint(longest.end).next_multiple_of(MIN_PIECE), longest.end);
        longest.end = middle;
        Some(self.add(middle..end, State::Reserved))
    }

    /// The first piece that starts in `range`, if nobody has it. A response that read past another
    /// piece could no longer stand in for that.
    pub fn take_within(&mut self, range: &Range<u64>) -> Option<Share> {
        let first = self.first(|piece| piece.is_within(range))?;
        (self.pieces[first].state == State::Free).then(|| self.reserve(first))
    }

    fn first(&self, is_wanted: impl Fn(&Piece) -> bool) -> Option<usize> {
        let missing = self.pieces.iter().enumerate().filter(|(_, piece)| piece.start < piece.end);
        let wanted = missing.filter(|(_, piece)| is_wanted(piece));
        wanted.min_by_key(|(_, piece)| piece.start).map(|(index, _)| index)
    }

    fn reserve(&mut self, index: usize) -> Share {
        self.pieces[index].state = State::Reserved;
        Share(index)
    }

    /// The piece that starts at `offset`, for a stream whose response has got there. Whoever has
    /// only reserved it is left with an empty share.
    pub fn take_at(&mut self, offset: u64) -> Option<Share> {
        let is_next =
            |p: &&mut Piece| p.state != State::Flowing && p.is_within(&(offset..offset + 1));
        let piece = self.pieces.iter_mut().find(is_next)?;
        let end = std::mem::replace(&mut piece.end, offset);
        Some(self.add(offset..end, State::Flowing))
    }

    fn add(&mut self, Range { start, end }: Range<u64>, state: State) -> Share {
        self.pieces.push(Piece { start, claimed: start, end, state });
        Share(self.pieces.len() - 1)
    }

    /// Whether a response that brings `range` could still be of use.
    pub fn has_missing_within(&self, range: &Range<u64>) -> bool {
        self.pieces.iter().any(|piece| piece.is_within(range))
    }

    pub fn give_back(&mut self, share: Share) {
        self.pieces[share.0].state = State::Free;
    }

    /// What is left of a share. Its end may come nearer at any time.
    pub fn rest(&self, share: &Share) -> Range<u64> {
        self.pieces[share.0].start..self.pieces[share.0].end
    }

    /// Up to `len` bytes at the front of a share, which no other stream will be given.
    pub fn claim(&mut self, share: &Share, len: u64) -> Range<u64> {
        let piece = &mut self.pieces[share.0];
        piece.state = State::Flowing;
        piece.claimed = piece.end.min(piece.start.saturating_add(len));
        piece.start..piece.claimed
    }

    /// The first `len` bytes of the claim are in the file, and the rest of it is given up.
    pub fn commit(&mut self, share: &Share, len: u64) {
        let piece = &mut self.pieces[share.0];
        piece.start += len;
        piece.claimed = piece.start;
    }

    pub fn remaining(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.end - piece.start).sum()
    }
}

impl Piece {
    fn is_worth_halving(&self) -> bool {
        self.end - self.claimed >= 3 * MIN_PIECE
    }

    fn is_within(&self, range: &Range<u64>) -> bool {
        self.start < self.end && range.contains(&self.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_that_come_fail_and_go_write_each_byte_once() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let len = rng.u64(1..100 << 20);
            let mut plan = Plan::new(&[0..len / 3, len / 3..len]);
            let (mut asking, mut streams, mut written) = (Vec::new(), Vec::new(), Vec::new());
            while plan.remaining() > 0 {
                if streams.is_empty() || rng.bool() {
                    asking.extend(plan.take());
                    if !asking.is_empty() && rng.bool() {
                        let share = asking.swap_remove(rng.usize(..asking.len()));
                        streams.push((plan.claim(&share, rng.u64(1..4 << 20)), share));
                    }
                    continue;
                }
                let (claim, share) = streams.swap_remove(rng.usize(..streams.len()));
                let end = if rng.bool() { claim.end } else { rng.u64(claim.start..=claim.end) };
                written.push(claim.start..end);
                plan.commit(&share, end - claim.start);
                plan.give_back(share);
                if let Some(next) = rng.bool().then(|| plan.take_at(end)).flatten() {
                    streams.push((plan.claim(&next, rng.u64(1..4 << 20)), next));
                }
            }
            written.retain(|range| !range.is_empty());
            written.sort_by_key(|range| range.start);
            let end =
                written.iter().try_fold(0, |at, range| (range.start == at).then_some(range.end));
            assert_eq!(end, Some(len), "seed {seed}");
        }
    }
}
