//! The bytes that are moved. Each depends on its offset alone, so any machine can check them.
//!
//! A page is noise that repeats every 64 KiB, behind the page's number. The noise stays in the
//! CPU's cache, which makes a check cheap, and the number gives a misplaced page away.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;

use super::race::Track;
use crate::fs::scratch::scratch_file;

const PAGE: usize = 4096;
const STAMP: usize = 8;
const STEP: usize = 1 << 20;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 16 * PAGE];
    blake3::Hasher::new().update(b"pagepass bench 1").finalize_xof().fill(&mut noise);
    noise
});

/// Shows `visit` what belongs in `len` bytes from `offset`: each part, after its place in them.
fn each_part(offset: u64, len: usize, mut visit: impl FnMut(usize, &[u8]) -> bool) -> bool {
    let mut done = 0;
    while done < len {
        let at = offset + done as u64;
        let (stamp, within) = ((at / PAGE as u64).to_le_bytes(), at as usize % PAGE);
        let part = match within {
            ..STAMP => &stamp[within..],
            _ => &NOISE[at as usize % NOISE.len()..][..PAGE - within],
        };
        let part = &part[..part.len().min(len - done)];
        if !visit(done, part) {
            return false;
        }
        done += part.len();
    }
    true
}

pub fn fill(offset: u64, bytes: &mut [u8]) {
    each_part(offset, bytes.len(), |at, part| {
        bytes[at..][..part.len()].copy_from_slice(part);
        true
    });
}

pub fn matches(offset: u64, bytes: &[u8]) -> bool {
    each_part(offset, bytes.len(), |at, part| bytes[at..].starts_with(part))
}

/// A new file of `len` bytes, in the page cache and with nothing left to write back.
pub fn file(directory: &Path, len: u64, track: &Track) -> io::Result<File> {
    track.show("making the test file");
    let (file, mut block) = (scratch_file(directory)?, vec![0; STEP]);
    for offset in (0..len).step_by(STEP) {
        let block = &mut block[..(len - offset).min(STEP as u64) as usize];
        fill(offset, block);
        file.write_all_at(block, offset)?;
    }
    file.sync_data().map(|()| file)
}

/// Whether `file` is the first `len` bytes, and no more.
pub fn fills(file: &File, len: u64) -> io::Result<bool> {
    let mut block = pagepass::internal::Buffer::take();
    let mut offset = 0;
    loop {
        match file.read_at(&mut block, offset)? {
            0 => return Ok(offset == len),
            count if matches(offset, &block[..count]) => offset += count as u64,
            _ => return Ok(false),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(pagepass_testkit::seeded(200))]

        #[test]
        fn any_cut_matches_and_any_changed_byte_does_not(
            offset in 0..1_u64 << 31, len in 1..20_000_usize, cut: prop::sample::Index, bit in 0..8_u8,
        ) {
            let (mut bytes, cut) = (vec![0; len], cut.index(len));
            fill(offset, &mut bytes);
            prop_assert!(matches(offset, &bytes[..cut]) && matches(offset + cut as u64, &bytes[cut..]));
            bytes[cut] ^= 1_u8 << bit;
            prop_assert!(!matches(offset, &bytes));
        }
    }

    #[test]
    fn a_page_from_one_period_away_is_noticed() {
        let mut page = [0; PAGE];
        fill(0, &mut page);
        assert!(!matches(NOISE.len() as u64, &page));
    }
}
