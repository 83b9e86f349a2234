//! Finding the blocks of an old file in a new one, by rsync's algorithm.
//!
//! The receiver sends two sums for each block of the old file. The sender expects the next block to
//! follow the last match, which costs one fast hash. Only where that fails does it roll the weak sum
//! along, byte by byte. The sums need not be cryptographic, since BLAKE3 of the whole file has the
//! last word.

use std::io;
use std::os::fd::BorrowedFd;

use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::fs::transfer::data::{Block, Cache};
use crate::net::wire::{Decoder, Encoder, Malformed};

const SMALLEST_BLOCK: u64 = 2 << 10;
const LARGEST_BLOCK: u64 = 4 << 20;
/// Their sums fit one frame. Of an old file of over 2 TiB, the rest is not used.
const MOST_BLOCKS: u64 = 1 << 19;
/// Adler-32's.
const MODULUS: u32 = 65_521;
/// In new data, rolling over one block finds any shift. So after a few blocks without a match, only
/// one in this many is rolled over, and at most so many are sent that need not have been.
const ROLL_EVERY: u32 = 8;
/// Data can be made so that the weak sum matches everywhere. This many false matches end a roll.
const FALSE_MATCHES: u32 = 8;

pub struct Signature {
    seed: u64,
    pub block: usize,
    /// The weak and the strong sum of each whole block.
    sums: Vec<(u64, u128)>,
}

/// The square root balances the sums that are sent against the bytes around each change.
fn block_len(len: u64) -> u64 {
    len.isqrt()
        .max(len.div_ceil(MOST_BLOCKS))
        .next_power_of_two()
        .clamp(SMALLEST_BLOCK, LARGEST_BLOCK)
}

/// Adler-32, and the first four bytes, which come free and make it wide enough for any file.
fn weak(adler: u32, window: &[u8]) -> u64 {
    u64::from(adler) << 32 | u64::from(u32::from_le_bytes(*window.first_chunk().expect("a block")))
}

fn adler(block: &[u8]) -> u32 {
    let mut sum = simd_adler32::Adler32::new();
    sum.write(block);
    sum.finish()
}

impl Signature {
    pub fn of(old: BorrowedFd<'_>, len: u64) -> io::Result<Self> {
        let (seed, block) = (fastrand::u64(..), block_len(len) as usize);
        let mut sums = vec![(0, 0); (len / block as u64).min(MOST_BLOCKS) as usize];
        let per_read = (256 << 10_usize).max(block) / block;
        let fill = |first: usize, sums: &mut [(u64, u128)]| {
            let mut buffer = Block::new(per_read * block);
            for (sums, index) in sums.chunks_mut(per_read).zip((first..).step_by(per_read)) {
                buffer.fill(
                    old,
                    Some(index as u64 * block as u64),
                    sums.len() * block,
                    Cache::Use,
                )?;
                for (sum, bytes) in sums.iter_mut().zip(buffer.chunks(block)) {
                    *sum = (weak(adler(bytes), bytes), xxh3_128_with_seed(bytes, seed));
                }
            }
            io::Result::Ok(())
        };
        // The sender has nothing to do for this file until the last sum is in.
        let threads = if len < 64 << 20 { 1 } else { crate::base::machine::cores().min(4) };
        let share = sums.len().div_ceil(threads).max(1);
        std::thread::scope(|scope| {
            let mut shares = (0..).step_by(share).zip(sums.chunks_mut(share));
            let own = shares.next();
            let helpers: Vec<_> =
                shares.map(|(first, sums)| scope.spawn(move || fill(first, sums))).collect();
            let own = own.map_or(Ok(()), |(first, sums)| fill(first, sums));
            helpers
                .into_iter()
                .map(|helper| helper.join().expect("no panic"))
                .fold(own, Result::and)
        })?;
        Ok(Self { seed, block, sums })
    }

    /// About how many bytes the signature of a file of this size has.
    pub fn size_for(len: u64) -> u64 {
        (len / block_len(len)).min(MOST_BLOCKS) * 24
    }

    pub fn put(&self) -> Encoder {
        let mut out = Encoder::new();
        out.u64(self.seed).u32(self.block as u32);
        for &(weak, strong) in &self.sums {
            out.u64(weak).u64((strong >> 64) as u64).u64(strong as u64);
        }
        out
    }

    pub fn get(payload: &[u8]) -> Result<Self, Malformed> {
        let mut from = Decoder::new(payload);
        let (seed, block, mut sums) = (from.u64()?, from.u32()?, Vec::new());
        if !(SMALLEST_BLOCK..=LARGEST_BLOCK).contains(&block.into()) {
            return Err(Malformed);
        }
        while !from.is_empty() {
            sums.push((from.u64()?, u128::from(from.u64()?) << 64 | u128::from(from.u64()?)));
        }
        Ok(Self { seed, block: block as usize, sums })
    }
}

/// What to do with the next bytes of the new file.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Send this many.
    Literal(usize),
    /// They are the block at this offset of the old file.
    Reuse(u64),
}

pub struct Matcher<'a> {
    signature: &'a Signature,
    /// Built at the first miss: the weak sums, and the blocks by their strong ones.
    index: Option<(HashSet<u64>, HashMap<u128, usize>)>,
    expected: usize,
    misses: u32,
    /// The old file is overwritten as this goes, so a block is of use only where it is.
    is_in_place: bool,
}

impl<'a> Matcher<'a> {
    pub fn new(signature: &'a Signature, is_in_place: bool) -> Self {
        Self { signature, index: None, expected: 0, misses: 0, is_in_place }
    }

    /// `ahead` is the new file from where the last step ended: two blocks or more, or all the rest.
    pub fn next(&mut self, ahead: &[u8]) -> Step {
        let Signature { seed, block, sums } = self.signature;
        let Some(window) = ahead.get(..*block) else { return Step::Literal(ahead.len()) };
        let is_expected =
            sums.get(self.expected).is_some_and(|sum| sum.1 == xxh3_128_with_seed(window, *seed));
        let rolls = !self.is_in_place
            && (self.misses < ROLL_EVERY / 2 || self.misses.is_multiple_of(ROLL_EVERY));
        let found = match is_expected {
            true => Some((0, self.expected)),
            false => rolls.then(|| self.roll(ahead)).flatten(),
        };
        let (step, expected) = match found {
            Some((0, index)) => (Step::Reuse(index as u64 * *block as u64), index + 1),
            Some((shift, index)) => (Step::Literal(shift), index),
            None => (Step::Literal(*block), self.expected + 1),
        };
        (self.expected, self.misses) =
            (expected, if found.is_some() { 0 } else { self.misses + 1 });
        step
    }

    /// The first block of the old file that starts within one block's length, and where it starts.
    fn roll(&mut self, ahead: &[u8]) -> Option<(usize, usize)> {
        let Signature { seed, block, sums } = self.signature;
        let (weak_sums, blocks) = self.index.get_or_insert_with(|| {
            let blocks = sums.iter().enumerate().rev().map(|(index, sum)| (sum.1, index));
            (sums.iter().map(|sum| sum.0).collect(), blocks.collect())
        });
        let (start, len) = (adler(&ahead[..*block]), *block as u32 % MODULUS);
        let (mut low, mut high, mut false_matches) = (start & 0xffff, start >> 16, 0);
        for (shift, window) in ahead.windows(*block).take(*block).enumerate() {
            if weak_sums.contains(&weak(high << 16 | low, window)) {
                if let Some(&index) = blocks.get(&xxh3_128_with_seed(window, *seed)) {
                    return Some((shift, index));
                }
                false_matches += 1;
            }
            let enters = ahead.get(shift + block).filter(|_| false_matches < FALSE_MATCHES)?;
            let leaves = u32::from(window[0]);
            low = (low + MODULUS - leaves + u32::from(*enters)) % MODULUS;
            high = (high + 256 * MODULUS - len * leaves + low - 1) % MODULUS;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsFd;

    use pagepass_testkit::bytes;

    use super::*;

    #[test]
    fn random_edits_are_rebuilt_from_little_more_than_themselves() {
        for seed in 0..40 {
            let (mut rng, old) = (fastrand::Rng::with_seed(seed), bytes(seed, 300_000));
            let (mut new, edits) = (old.clone(), rng.usize(..4));
            for _ in 0..edits {
                let at = rng.usize(..new.len() - 5000);
                new.splice(at..at + rng.usize(..5000), bytes(rng.u64(..), rng.usize(..1000)));
            }
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&old).unwrap();
            let signature =
                Signature::get(&Signature::of(file.as_fd(), 300_000).unwrap().put()).unwrap();
            let (mut matcher, mut built, mut sent) =
                (Matcher::new(&signature, false), Vec::<u8>::new(), 0);
            while built.len() < new.len() {
                let ahead = &new[built.len()..];
                built.extend(match matcher.next(ahead) {
                    Step::Literal(len) => {
                        sent += len;
                        &ahead[..len]
                    }
                    Step::Reuse(offset) => &old[offset as usize..][..signature.block],
                });
            }
            assert!(
                built == new && sent <= 2048 + edits * (1000 + 2 * 2048),
                "seed {seed}: {sent}"
            );
        }
    }
}
