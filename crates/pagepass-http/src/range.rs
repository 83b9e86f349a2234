//! Byte ranges (RFC 9110, 14).

use std::ops::Range;

use crate::field::{self, number};

/// The most ranges in one request. Package managers ask for up to 255.
pub const MAX_RANGES: usize = 256;

/// What a `Range` field asks of a representation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection<'a> {
    /// The field is ignored and everything is sent: it is malformed, in another unit, over
    /// [`MAX_RANGES`], or overlaps itself into more than twice the whole.
    Whole,
    /// No range is inside: 416.
    Unsatisfiable,
    /// One range: 206.
    One {
        /// The first byte.
        offset: u64,
        /// Never 0.
        len: u64,
    },
    /// Several ranges: 206 with `multipart/byteranges`.
    Many(Ranges<'a>),
}

/// The satisfiable ranges, in the order asked and never merged, which zsync relies on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranges<'a> {
    list: &'a [u8],
    size: u64,
}

/// Applies a `Range` value to a representation of `size` bytes.
pub fn select(value: &[u8], size: u64) -> Selection<'_> {
    let Some(list) = field::after("bytes=", value) else { return Selection::Whole };
    let (mut asked, mut satisfiable, mut total, mut last) = (0, 0, 0_u64, 0..0);
    for member in field::members(list) {
        asked += 1;
        let Some(range) = resolve(member, size).filter(|_| asked <= MAX_RANGES) else {
            return Selection::Whole;
        };
        if !range.is_empty() {
            satisfiable += 1;
            total = total.saturating_add(range.end - range.start);
            last = range;
        }
    }
    match satisfiable {
        // An empty file has no byte to name, and download tools fail on a 416 for `0-`.
        0 if asked == 0 || size == 0 => Selection::Whole,
        0 => Selection::Unsatisfiable,
        1 => Selection::One { offset: last.start, len: total },
        _ if total > size.saturating_mul(2) => Selection::Whole,
        _ => Selection::Many(Ranges { list, size }),
    }
}

/// The last position that RFC 8673 recommends for "whatever comes": 2^53 - 1.
pub const VERY_LARGE: u64 = (1 << 53) - 1;

/// One range as it was asked for, for a representation whose size is not known yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Single {
    /// `FIRST-`.
    From(u64),
    /// `FIRST-LAST`, in order.
    Closed(u64, u64),
    /// `-LENGTH`.
    Suffix(u64),
}

/// Reads a `Range` value. `None` unless it is exactly one range of bytes.
pub fn single(value: &[u8]) -> Option<Single> {
    let mut members = field::members(field::after("bytes=", value)?);
    members.next().filter(|_| members.next().is_none()).and_then(parse)
}

fn parse(member: &[u8]) -> Option<Single> {
    let dash = memchr::memchr(b'-', member)?;
    match (&member[..dash], &member[dash + 1..]) {
        (b"", suffix) => number(suffix).map(Single::Suffix),
        (first, b"") => number(first).map(Single::From),
        (first, last) => {
            let (first, last) = (number(first)?, number(last)?);
            (first <= last).then_some(Single::Closed(first, last))
        }
    }
}

/// `None` if malformed; empty if outside.
fn resolve(member: &[u8], size: u64) -> Option<Range<u64>> {
    Some(match parse(member)? {
        Single::Suffix(len) => size.saturating_sub(len)..size,
        Single::From(first) => first..size,
        Single::Closed(first, last) => first..last.saturating_add(1).min(size),
    })
}

impl Ranges<'_> {
    /// The ranges; none is empty.
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        let ranges = field::members(self.list).filter_map(|member| resolve(member, self.size));
        ranges.filter(|range| !range.is_empty())
    }
}

/// Appends `Content-Range` for `range` of `size` bytes, or for a 416 if there is none.
pub fn push_content_range(out: &mut Vec<u8>, range: Option<Range<u64>>, size: u64) {
    let mut digits = itoa::Buffer::new();
    out.extend_from_slice(b"Content-Range: bytes ");
    match range {
        Some(range) => {
            out.extend_from_slice(digits.format(range.start).as_bytes());
            out.push(b'-');
            out.extend_from_slice(digits.format(range.end - 1).as_bytes());
        }
        None => out.push(b'*'),
    }
    out.push(b'/');
    out.extend_from_slice(digits.format(size).as_bytes());
    out.extend_from_slice(b"\r\n");
}

/// Reads a request's `Content-Range: bytes FIRST-LAST/SIZE` as the range and the size.
pub fn parse_content_range(value: &[u8]) -> Option<(Range<u64>, u64)> {
    let mut parts = field::after("bytes ", value)?.splitn(2, |&byte| byte == b'/');
    let (mut ends, size) = (parts.next()?.splitn(2, |&byte| byte == b'-'), number(parts.next()?)?);
    let (first, last) = (number(ends.next()?)?, number(ends.next()?)?);
    (first <= last && last < size && i64::try_from(size).is_ok()).then(|| (first..last + 1, size))
}

/// The framing of a `multipart/byteranges` body.
#[derive(Debug)]
pub struct Multipart {
    boundary: [u8; 32],
}

impl Multipart {
    /// `random` must be unpredictable, or a file could hold its own boundary.
    pub fn new(random: u128) -> Self {
        Self {
            boundary: std::array::from_fn(|at| {
                b"0123456789abcdef"[(random >> (4 * at)) as usize & 15]
            }),
        }
    }

    /// Appends the response's `Content-Type`.
    pub fn push_content_type(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(b"Content-Type: multipart/byteranges; boundary=");
        out.extend_from_slice(&self.boundary);
        out.extend_from_slice(b"\r\n");
    }

    /// Appends what goes before a range's bytes. The first part too starts with CRLF, for zsync.
    pub fn push_part(&self, out: &mut Vec<u8>, content_type: &str, range: Range<u64>, size: u64) {
        self.push_boundary(out, b"\r\n");
        field::push(out, "Content-Type", content_type);
        push_content_range(out, Some(range), size);
        out.extend_from_slice(b"\r\n");
    }

    /// Appends what goes after the last range.
    pub fn push_end(&self, out: &mut Vec<u8>) {
        self.push_boundary(out, b"--\r\n");
    }

    fn push_boundary(&self, out: &mut Vec<u8>, ending: &[u8]) {
        for part in [b"\r\n--", &self.boundary[..], ending] {
            out.extend_from_slice(part);
        }
    }
}
