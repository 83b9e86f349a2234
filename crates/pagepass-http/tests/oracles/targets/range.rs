//! `Range` and `Content-Range` against a model with integers that cannot overflow.
//!
//! The first byte picks the size of the file; the rest is the field's value.

use pagepass_http::range::{self, MAX_RANGES, Selection, Single};

const SIZES: [u64; 8] = [0, 1, 10, 1000, 1 << 32, (1 << 32) + 10, i64::MAX as u64, 100];

pub fn check(input: &[u8]) -> bool {
    let Some((&size, value)) = input.split_first() else { return false };
    let size = SIZES[usize::from(size) % SIZES.len()];
    let selected: Option<Vec<_>> = match range::select(value, size) {
        Selection::Whole => None,
        Selection::Unsatisfiable => Some(Vec::new()),
        Selection::One { offset, len } => Some(vec![(offset, offset + len - 1)]),
        Selection::Many(ranges) => {
            assert!(ranges.iter().count() > 1);
            Some(ranges.iter().map(|range| (range.start, range.end - 1)).collect())
        }
    };
    assert_eq!(selected, model(value, size));
    for &(first, last) in selected.iter().flatten() {
        let mut line = Vec::new();
        range::push_content_range(&mut line, Some(first..last + 1), size);
        assert_eq!(line, format!("Content-Range: bytes {first}-{last}/{size}\r\n").as_bytes());
    }
    if let Some(single) = range::single(value) {
        let plain = match single {
            Single::From(first) => format!("bytes={first}-"),
            Single::Closed(first, last) => format!("bytes={first}-{last}"),
            Single::Suffix(len) => format!("bytes=-{len}"),
        };
        assert_eq!(selected, model(plain.as_bytes(), size));
    }
    let uploaded = range::parse_content_range(value);
    let inclusive =
        uploaded.map(|(range, size)| [range.start, range.end - 1, size].map(u128::from));
    assert_eq!(inclusive, content_range_model(value));
    selected.is_some()
}

/// A number of more than 64 bits counts as the largest that fits, which is beyond every file.
fn number(text: &str) -> Option<u128> {
    let is_digits = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    is_digits.then(|| text.parse().unwrap_or(u64::MAX).into())
}

/// The first and last byte of each range, or `None` if the field is ignored.
fn model(value: &[u8], size: u64) -> Option<Vec<(u64, u64)>> {
    let (text, size) = (str::from_utf8(value).ok()?.to_ascii_lowercase(), u128::from(size));
    let members = text.strip_prefix("bytes=")?.split(',').map(str::trim_ascii);
    let members: Vec<_> = members.filter(|member| !member.is_empty()).collect();
    let mut ranges = Vec::new();
    for member in &members {
        let (first, end) = match member.split_once('-')? {
            ("", suffix) => (size - number(suffix)?.min(size), size),
            (first, "") => (number(first)?, size),
            (first, last) if number(first)? > number(last)? => return None,
            (first, last) => (number(first)?, size.min(number(last)? + 1)),
        };
        ranges.extend((first < end).then_some((first, end)));
    }
    let total: u128 = ranges.iter().map(|(first, end)| end - first).sum();
    let is_served = size > 0 && (1..=MAX_RANGES).contains(&members.len()) && total <= 2 * size;
    is_served.then(|| ranges.iter().map(|&(first, end)| (first as u64, end as u64 - 1)).collect())
}

fn content_range_model(value: &[u8]) -> Option<[u128; 3]> {
    let text = str::from_utf8(value).ok()?.to_ascii_lowercase();
    let (first, rest) = text.strip_prefix("bytes ")?.split_once('-')?;
    let (last, size) = rest.split_once('/')?;
    let [first, last, size] = [number(first)?, number(last)?, number(size)?];
    (first <= last && last < size && size < 1 << 63).then_some([first, last, size])
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = super::owned(&[
        b"\x02bytes=0-3145727",
        b"\x03Bytes=-4, 10-19 ,,990-",
        b"\x05bytes=4294967296-,0-0",
        b"\x06bytes=0-,-9223372036854775807,5-18446744073709551616",
        b"\x00bytes 5-9/10",
    ]);
    seeds.push([b"\x03bytes=".as_slice(), &b"1-1,".repeat(MAX_RANGES)].concat());
    seeds
}
