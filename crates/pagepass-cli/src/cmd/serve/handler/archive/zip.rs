//! The records of an uncompressed zip stream (PKWARE's APPNOTE, section 4).
//!
//! A file's checksum follows its bytes, so each is read once. The index comes last, so a stream
//! that is cut is no zip file.

use std::io;

use time::OffsetDateTime;

use crate::cmd::serve::files::directory::Entry;

/// The index is held until the end. This is room for a million members with names of 70 bytes.
const MOST_INDEX_BYTES: usize = 128 << 20;
/// In a field of 32 bits, this says that the value is in the Zip64 field.
const WIDE: u64 = u32::MAX as u64;
const CHECKSUM_FOLLOWS: u16 = 1 << 3;
const NAME_IS_UTF8: u16 = 1 << 11;
/// Version 4.5, which brought Zip64, on Unix.
const MADE_BY: u16 = 3 << 8 | 45;
/// Where the checksum is in a record of the index.
const CHECKSUM_AT: usize = 16;

/// Appends numbers, each in as many bytes as its type has.
macro_rules! put {
    ($out:expr, $($number:expr),+) => {{ $($out.extend($number.to_le_bytes());)+ }};
}

#[derive(Default)]
pub struct Zip {
    /// The bytes of the stream so far, with all of the member that is under way.
    offset: u64,
    members: u64,
    index: Vec<u8>,
    /// Where the last member is in the index, and its size.
    last: (usize, u64),
}

impl Zip {
    /// The header of the next member. A file's bytes follow it, and then [`end_file`](Self::end_file).
    pub fn header(&mut self, name: &[u8], entry: &Entry) -> io::Result<Vec<u8>> {
        if self.index.len() > MOST_INDEX_BYTES {
            return Err(io::Error::other("the index of the zip would be over 128 MiB (use tar)"));
        }
        // Windows would take a backslash for a step to another folder.
        let name: Vec<_> =
            name.iter().map(|&byte| if byte == b'\\' { b'_' } else { byte }).collect();
        let name_len = u16::try_from(name.len()).map_err(io::Error::other)?;
        let (size, offset) = (entry.size.unwrap_or(0), self.offset);
        let flags = entry.size.map_or(0, |_| CHECKSUM_FOLLOWS)
            | str::from_utf8(&name).map_or(0, |_| NAME_IS_UTF8);
        // The two records agree from the version that is needed to the length of the extra fields.
        let shared = |out: &mut Vec<u8>, wide: &[u64]| {
            let mut extra = Vec::new();
            if !wide.is_empty() {
                put!(extra, 1_u16, 8 * wide.len() as u16);
                wide.iter().for_each(|value| put!(extra, value));
            }
            // The time in UTC, since the other has no zone.
            put!(extra, 0x5455_u16, 5_u16, 1_u8, entry.modified.min(WIDE) as u32);
            let (needed, size) =
                if wide.is_empty() { (20_u16, size as u32) } else { (45, u32::MAX) };
            put!(out, needed, flags, 0_u16, dos_time(entry.modified), 0_u32, size, size);
            put!(out, name_len, extra.len() as u16);
            extra
        };
        let mut header = b"PK\x03\x04".to_vec();
        let extra = shared(&mut header, &[size, size][..if size >= WIDE { 2 } else { 0 }]);
        header.extend(name.iter().chain(&extra));

        self.last = (self.index.len(), size);
        let (index, is_wide) = (&mut self.index, size.max(offset) >= WIDE);
        index.extend(b"PK\x01\x02");
        put!(index, MADE_BY);
        let extra = shared(index, &[size, size, offset][..if is_wide { 3 } else { 0 }]);
        let (kind, dos_kind) = entry.size.map_or((libc::S_IFDIR, 0x10), |_| (libc::S_IFREG, 0));
        put!(index, 0_u16, 0_u16, 0_u16, (kind | entry.mode) << 16 | dos_kind);
        put!(index, if is_wide { u32::MAX } else { offset as u32 });
        index.extend(name.iter().chain(&extra));

        self.members += 1;
        self.offset += header.len() as u64 + size;
        Ok(header)
    }

    /// What follows a file's bytes.
    pub fn end_file(&mut self, checksum: u32) -> Vec<u8> {
        let ((start, size), mut out) = (self.last, b"PK\x07\x08".to_vec());
        self.index[start + CHECKSUM_AT..][..4].copy_from_slice(&checksum.to_le_bytes());
        match size {
            WIDE.. => put!(out, checksum, size, size),
            _ => put!(out, checksum, size as u32, size as u32),
        }
        self.offset += out.len() as u64;
        out
    }

    /// The index, and the records that lead to it.
    pub fn end(&mut self) -> Vec<u8> {
        let Self { offset, members, index: mut out, .. } = std::mem::take(self);
        let len = out.len() as u64;
        if offset >= WIDE || members >= u16::MAX.into() {
            out.extend(b"PK\x06\x06");
            put!(out, 44_u64, MADE_BY, 45_u16, 0_u32, 0_u32, members, members, len, offset);
            out.extend(b"PK\x06\x07");
            put!(out, 0_u32, offset + len, 1_u32);
        }
        let members = u16::try_from(members).unwrap_or(u16::MAX);
        out.extend(b"PK\x05\x06");
        put!(out, 0_u16, 0_u16, members, members, len as u32, offset.min(WIDE) as u32, 0_u16);
        out
    }

    /// The memory that it holds, rounded up so that it seldom changes.
    pub fn bytes(&self) -> u64 {
        self.index.capacity() as u64
    }
}

/// The format reaches from 1980 to 2107, in steps of two seconds.
fn dos_time(seconds: u64) -> u32 {
    let at = OffsetDateTime::from_unix_timestamp(seconds.clamp(315_532_800, 4_354_819_199) as i64)
        .expect("it is within the range");
    let parts = [
        (at.month() as u8, 21),
        (at.day(), 16),
        (at.hour(), 11),
        (at.minute(), 5),
        (at.second() / 2, 0),
    ];
    let year = (at.year() - 1980) as u32;
    parts.into_iter().fold(year << 25, |time, (part, shift)| time | u32::from(part) << shift)
}
