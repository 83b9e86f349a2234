//! Reading and writing field values.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use crate::path;

/// The last second that an HTTP date can name, in the year 9999.
const LAST_SECOND: u64 = 253_402_300_799;

/// The members of a comma-separated list, trimmed, without the empty ones (RFC 9110, 5.6.1).
pub fn members(value: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|member| !member.is_empty())
}

/// One or more digits and nothing else. A number too large becomes `u64::MAX`.
pub fn number(digits: &[u8]) -> Option<u64> {
    let add = |sum: u64, digit: &u8| {
        digit
            .is_ascii_digit()
            .then(|| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0')))
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

/// `text` after `prefix`, which may be in any letter case.
pub fn after<'a>(prefix: &str, text: &'a [u8]) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix.as_bytes()).then_some(rest)
}

/// Any of the three date formats, as seconds since 1970.
pub fn date(value: &[u8]) -> Option<u64> {
    let time = httpdate::parse_http_date(str::from_utf8(value).ok()?).ok()?;
    Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
}

/// Appends `Name: value` and CRLF. The value must hold neither CR nor LF.
pub fn push(out: &mut Vec<u8>, name: &str, value: impl AsRef<[u8]>) {
    push_bytes(out, name.as_bytes(), value.as_ref());
}

/// As [`push`], for a name that was received.
#[inline]
pub fn push_bytes(out: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    for part in [name, b": ", value, b"\r\n"] {
        out.extend_from_slice(part);
    }
}

/// Appends a field whose value is a number.
pub fn push_number(out: &mut Vec<u8>, name: &str, value: u64) {
    push(out, name, itoa::Buffer::new().format(value));
}

/// Appends a field whose value is a date, given in seconds since 1970.
pub fn push_date(out: &mut Vec<u8>, name: &str, seconds: u64) {
    let date = httpdate::HttpDate::from(UNIX_EPOCH + Duration::from_secs(seconds.min(LAST_SECOND)));
    // Writing to a vector cannot fail.
    let _ = write!(out, "{name}: {date}\r\n");
}

/// Appends a `Content-Disposition` value that saves the response as `name`: a plain ASCII form for
/// old clients, then the exact one (RFC 6266).
pub fn push_attachment(out: &mut Vec<u8>, name: &[u8]) {
    let name = String::from_utf8_lossy(name);
    let plain = |c: char| (c == ' ' || c.is_ascii_graphic()) && !matches!(c, '"' | '\\' | '%');
    out.extend_from_slice(b"attachment; filename=\"");
    out.extend(name.chars().map(|c| if plain(c) { c as u8 } else { b'_' }));
    out.push(b'"');
    if !name.chars().all(plain) {
        out.extend_from_slice(b"; filename*=UTF-8''");
        path::encode_segment(name.as_bytes(), out);
    }
}

/// The name and value of each line in a block that [`push`] wrote.
pub fn lines(block: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    block.split(|&byte| byte == b'\n').filter_map(|line| {
        let (name, value) = line.split_at(memchr::memchr(b':', line)?);
        Some((name, value[1..].trim_ascii()))
    })
}
