//! Encoding of response fields, without a dynamic table.

use super::huffman;
use super::table::STATIC;
use crate::http2::head::CONNECTION_SPECIFIC;

/// How hard to try for a short encoding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Values are copied. For fields that are encoded for one response.
    Quick,
    /// Values are Huffman-coded where that is shorter. For fields that are encoded once and kept.
    Compact,
}

/// Appends the `:status` field, which opens a response's block.
pub fn encode_status(status: u16, out: &mut Vec<u8>) {
    const FIRST_STATUS: u8 = 8;
    match [200, 204, 206, 304, 400, 404, 500].iter().position(|&listed| listed == status) {
        Some(place) => out.push(0x80 | (FIRST_STATUS + place as u8)),
        None => {
            let digit = |unit: u16| b'0' + (status / unit % 10) as u8;
            out.extend_from_slice(&[FIRST_STATUS, 3, digit(100), digit(10), digit(1)]);
        }
    }
}

/// Appends the two fields that nearly every response has afresh, without looking their names up.
pub fn encode_date_and_length(date: &[u8], content_length: Option<u64>, out: &mut Vec<u8>) {
    const DATE: usize = 33;
    by_index(DATE, date, out);
    content_length.into_iter().for_each(|len| encode_length(len, out));
}

/// Appends `content-length`.
#[inline]
pub fn encode_length(len: u64, out: &mut Vec<u8>) {
    const CONTENT_LENGTH: usize = 28;
    by_index(CONTENT_LENGTH, itoa::Buffer::new().format(len).as_bytes(), out);
}

#[inline]
fn by_index(index: usize, value: &[u8], out: &mut Vec<u8>) {
    integer(0, 4, index, out);
    integer(0, 7, value.len(), out);
    out.extend_from_slice(value);
}

/// Appends one field, with its name in lower case.
pub fn encode_field(name: &[u8], value: &[u8], effort: Effort, out: &mut Vec<u8>) {
    match STATIC.iter().position(|(known, _)| known.as_bytes().eq_ignore_ascii_case(name)) {
        Some(place) => integer(0, 4, place + 1, out),
        None => {
            out.push(0);
            integer(0, 7, name.len(), out);
            out.extend(name.iter().map(u8::to_ascii_lowercase));
        }
    }
    let coded_len = (effort == Effort::Compact).then(|| huffman::encoded_len(value));
    if let Some(len) = coded_len.filter(|&len| len < value.len()) {
        integer(0x80, 7, len, out);
        huffman::encode(value, out);
    } else {
        integer(0, 7, value.len(), out);
        out.extend_from_slice(value);
    }
}

/// Appends the fields of HTTP/1 header lines (`Name: value\r\n`), except those that HTTP/2 forbids,
/// such as `Connection`.
pub fn encode_lines(lines: &[u8], effort: Effort, out: &mut Vec<u8>) {
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', lines) {
        let line = &lines[start..end];
        start = end + 1;
        let Some(colon) = line.iter().position(|&byte| byte == b':') else { continue };
        let (name, value) = (&line[..colon], line[colon + 1..].trim_ascii());
        if !CONNECTION_SPECIFIC.iter().any(|specific| name.eq_ignore_ascii_case(specific)) {
            encode_field(name, value, effort, out);
        }
    }
}

fn integer(high_bits: u8, prefix_bits: u32, value: usize, out: &mut Vec<u8>) {
    let mask = (1 << prefix_bits) - 1;
    out.push(high_bits | value.min(mask) as u8);
    let Some(mut rest) = value.checked_sub(mask) else { return };
    while rest >= 0x80 {
        out.push(0x80 | rest as u8);
        rest >>= 7;
    }
    out.push(rest as u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn independently_decoded(block: &[u8]) -> Vec<String> {
        let fields = loona_hpack::Decoder::new().decode(block).unwrap().into_iter();
        let lines = fields.map(|(name, value)| [name, value].join(&b'='));
        lines.map(|line| String::from_utf8(line).unwrap()).collect()
    }

    #[test]
    fn every_status_survives() {
        for status in 100..600 {
            let mut block = Vec::new();
            encode_status(status, &mut block);
            assert_eq!(independently_decoded(&block), [format!(":status={status}")]);
        }
    }

    #[test]
    fn date_and_length_have_their_names() {
        let mut block = Vec::new();
        encode_date_and_length(b"today", Some(7), &mut block);
        assert_eq!(independently_decoded(&block), ["date=today", "content-length=7"]);
    }

    #[test]
    fn lines_lose_their_case_and_their_connection_fields() {
        let lines =
            b"ETag: \"a:b\"\r\nConnection: close\r\nX-Own:\r\nTransfer-Encoding: chunked\r\n";
        for effort in [Effort::Quick, Effort::Compact] {
            let mut block = Vec::new();
            encode_lines(lines, effort, &mut block);
            assert_eq!(independently_decoded(&block), ["etag=\"a:b\"", "x-own="]);
        }
    }
}
