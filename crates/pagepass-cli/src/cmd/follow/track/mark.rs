//! A position in a file, with enough of a fingerprint to tell whether it still means the same.

use std::io;
use std::os::unix::fs::FileExt;

use super::file::{Find, LogFile, unless_shrunk};
use crate::net::wire::{Decoder, Encoder, Malformed};

/// The bytes at the start of the data that a mark vouches for. They find a copy that is shorter.
pub const HEAD: u64 = 256;
/// The bytes before its position that a mark vouches for: several lines, with their times.
const TAIL: u64 = 1024;

/// The default is the mark of an empty file, which every file holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    /// Where the data starts: past the hole that a writer without `O_APPEND` leaves.
    pub start: u64,
    pub offset: u64,
    /// Whether the byte before `offset` is a newline.
    pub ends_line: bool,
    head_len: u32,
    head: u64,
    tail: u64,
}

impl Mark {
    /// The mark at `len`, the end of a file not seen before. NULs at its start are not data if
    /// they begin with a hole, or if there are at least `padding` of them.
    pub fn first(log: &LogFile, len: u64, padding: Option<u64>) -> io::Result<Self> {
        let padding = if len > 0 && log.next_data(0) != Some(0) { Some(1) } else { padding };
        let nuls = match padding {
            Some(_) => log.search(0..len, Find::NotNul)?.unwrap_or(len),
            None => 0,
        };
        let start = if padding.is_some_and(|least| nuls >= least) { nuls } else { 0 };
        if start == len {
            return Ok(Self::default());
        }
        Self { start, ..Self::default() }.moved(log, len)
    }

    /// The mark at another offset of the same data.
    pub fn moved(mut self, log: &LogFile, offset: u64) -> io::Result<Self> {
        self.offset = offset;
        let head_len = (offset - self.start).min(HEAD);
        if head_len != u64::from(self.head_len) {
            self.head_len = head_len as u32;
            (self.head, _) = digest(log, self.start, head_len)?;
        }
        (self.tail, self.ends_line) = self.read_tail(log)?;
        Ok(self)
    }

    pub fn is_empty(&self) -> bool {
        self.offset == 0
    }

    /// Whether `log` reaches this far, with the same first bytes and the same bytes before here.
    pub fn holds(&self, log: &LogFile) -> io::Result<bool> {
        if self.is_empty() {
            return Ok(true);
        }
        let tail = unless_shrunk(self.read_tail(log))?;
        let tail_covers_head = self.offset - self.start <= TAIL;
        Ok(tail.is_some_and(|(tail, _)| tail == self.tail)
            && (tail_covers_head || self.head_holds(log)?))
    }

    pub fn head_holds(&self, log: &LogFile) -> io::Result<bool> {
        let head = unless_shrunk(digest(log, self.start, self.head_len.into()))?;
        Ok(head.is_some_and(|(head, _)| head == self.head))
    }

    /// Whether the head alone is long enough to tell this data from another log's.
    pub fn has_whole_head(&self) -> bool {
        u64::from(self.head_len) == HEAD
    }

    /// Whether the whole fingerprint is in use, so that only the same data holds this mark.
    pub fn is_distinctive(&self) -> bool {
        self.offset - self.start >= TAIL
    }

    /// Whether `log` starts with this data, and ends before here.
    pub fn is_cut_short(&self, log: &LogFile) -> io::Result<bool> {
        Ok(log.file.metadata()?.len() < self.offset && self.head_holds(log)?)
    }

    /// Whether the data starts like a file whose first bytes are `head`.
    pub fn starts(&self, head: &[u8]) -> bool {
        let head = head.get(..self.head_len as usize);
        self.start == 0 && head.is_some_and(|head| hash(head) == self.head)
    }

    /// Like [`starts`](Self::starts), but also if the data starts too far in to tell.
    pub fn may_start(&self, head: &[u8]) -> bool {
        self.start > 0 || self.starts(head)
    }

    fn read_tail(&self, log: &LogFile) -> io::Result<(u64, bool)> {
        let len = (self.offset - self.start).min(TAIL);
        digest(log, self.offset - len, len)
    }

    pub fn encode(&self, out: &mut Encoder) {
        out.u64(self.start).u64(self.offset).u8(self.ends_line.into());
        out.u32(self.head_len).u64(self.head).u64(self.tail);
    }

    pub fn decode(fields: &mut Decoder) -> Result<Self, Malformed> {
        let (start, offset, ends_line) = (fields.u64()?, fields.u64()?, fields.u8()? != 0);
        let (head_len, head, tail) = (fields.u32()?, fields.u64()?, fields.u64()?);
        if start > offset || offset > i64::MAX as u64 || u64::from(head_len) > HEAD {
            return Err(Malformed);
        }
        Ok(Self { start, offset, ends_line, head_len, head, tail })
    }
}

/// The hash of a range, and whether it ends in a newline.
fn digest(log: &LogFile, offset: u64, len: u64) -> io::Result<(u64, bool)> {
    let bytes = &mut [0; TAIL as usize][..len as usize];
    log.file.read_exact_at(bytes, offset)?;
    Ok((hash(bytes), bytes.ends_with(b"\n")))
}

fn hash(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(blake3::hash(bytes).as_bytes().as_chunks().0[0])
}
