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
    taken: bool,
}

/// One stream's hold on a piece.
pub struct Share(usize);

impl Plan {
    pub fn new(missing: &[Range<u64>]) -> Self {
        let piece = |&Range { start, end }| Piece { start, claimed: start, end, taken: false };
        Self { pieces: missing.iter().map(piece).collect() }
    }

    /// The first piece that nobody has, or else the back half of the longest.
    pub fn take(&mut self) -> Option<Share> {
        if let Some(free) = self.pieces.iter().position(|p| !p.taken && p.start < p.end) {
            self.pieces[free].taken = true;
            return Some(Share(free));
        }
        let longest = self.pieces.iter_mut().max_by_key(|piece| piece.end - piece.claimed)?;
        if longest.end - longest.claimed < 3 * MIN_PIECE {
            return None;
        }
        let (middle, end) =
            (longest.claimed.midpoint(longest.end).next_multiple_of(MIN_PIECE), longest.end);
        longest.end = middle;
        self.pieces.push(Piece { start: middle, claimed: middle, end, taken: true });
        Some(Share(self.pieces.len() - 1))
    }

    pub fn give_back(&mut self, share: Share) {
        self.pieces[share.0].taken = false;
    }

    /// What is left of a share. Its end may come nearer at any time.
    pub fn rest(&self, share: &Share) -> Range<u64> {
        self.pieces[share.0].start..self.pieces[share.0].end
    }

    /// Up to `len` bytes at the front of a share, which no other stream will be given.
    pub fn claim(&mut self, share: &Share, len: u64) -> Range<u64> {
        let piece = &mut self.pieces[share.0];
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_that_come_fail_and_go_write_each_byte_once() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let len = rng.u64(1..100 << 20);
            let mut plan = Plan::new(&[0..len / 3, len / 3..len]);
            let (mut streams, mut written) = (Vec::new(), Vec::new());
            while plan.remaining() > 0 {
                if streams.is_empty() || rng.bool() {
                    if let Some(share) = plan.take() {
                        streams.push((plan.claim(&share, rng.u64(1..4 << 20)), share));
                    }
                    continue;
                }
                let (claim, share) = streams.swap_remove(rng.usize(..streams.len()));
                let end = if rng.bool() { claim.end } else { rng.u64(claim.start..=claim.end) };
                written.push(claim.start..end);
                plan.commit(&share, end - claim.start);
                plan.give_back(share);
            }
            written.retain(|range| !range.is_empty());
            written.sort_by_key(|range| range.start);
            let end =
                written.iter().try_fold(0, |at, range| (range.start == at).then_some(range.end));
            assert_eq!(end, Some(len), "seed {seed}");
        }
    }
}
