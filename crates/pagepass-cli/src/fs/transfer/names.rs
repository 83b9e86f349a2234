//! The hidden names under which copies are built, and their notes kept.

use std::ffi::{CStr, CString};

const PART: &[u8] = b".pagepass-part";
const JOURNAL: &[u8] = b".pagepass-log";
/// Longer names are cut and hashed, so that the result fits even eCryptfs's 143 bytes.
const LONGEST_KEPT: usize = 120;

pub fn part_name(name: &CStr) -> CString {
    work_name(name.to_bytes(), PART)
}

pub fn journal_name(name: &[u8]) -> CString {
    work_name(name, JOURNAL)
}

pub fn is_work_name(name: &CStr) -> bool {
    let name = name.to_bytes();
    name.starts_with(b".") && (name.ends_with(PART) || name.ends_with(JOURNAL))
}

/// The part that a journal of this name would describe.
pub fn part_of_journal(name: &CStr) -> Option<CString> {
    CString::new([name.to_bytes().strip_suffix(JOURNAL)?, PART].concat()).ok()
}

fn work_name(name: &[u8], suffix: &[u8]) -> CString {
    let shortened;
    let name = if name.len() > LONGEST_KEPT {
        // Some file systems take only whole characters.
        let start = name[..80].utf8_chunks().next().map_or("", |chunk| chunk.valid());
        shortened = format!("{start}~{:032x}", digest(&[name]));
        shortened.as_bytes()
    } else {
        name
    };
    CString::new([b".", name, suffix].concat()).expect("names hold no NUL")
}

/// 128 bits of BLAKE3 over `parts`, whose lengths must be fixed or self-evident.
pub fn digest(parts: &[&[u8]]) -> u128 {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(part);
    }
    u128::from_le_bytes(*hasher.finalize().as_bytes().first_chunk().expect("32 bytes"))
}
