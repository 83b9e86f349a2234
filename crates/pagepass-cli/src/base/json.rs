//! Any bytes as the inside of a JSON string.

use std::io::Write;

const ONES: u64 = u64::MAX / 255;

/// Appends `value`, escaped. Bytes that are not UTF-8 become U+FFFD.
pub fn escape(out: &mut Vec<u8>, mut value: &[u8]) {
    loop {
        let (plain, rest) = value.split_at(plain_len(value));
        out.extend_from_slice(plain);
        value = match rest {
            [] => return,
            [byte @ (b'"' | b'\\'), rest @ ..] => {
                out.extend([b'\\', *byte]);
                rest
            }
            _ => {
                // No character of several bytes has one that is plain.
                let len = rest.iter().position(|&byte| is_plain(byte)).unwrap_or(rest.len());
                escape_slowly(out, &rest[..len]);
                &rest[len..]
            }
        };
    }
}

fn is_plain(byte: u8) -> bool {
    matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\'
}

/// How many bytes at the start need no escape, judged eight at a time. A borrow or carry can flag
/// a plain byte, but only after one that is rightly flagged.
fn plain_len(bytes: &[u8]) -> usize {
    let (words, rest) = bytes.as_chunks::<8>();
    for (index, word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(*word);
        let equals = |byte: u8| (word ^ (ONES * u64::from(byte))).wrapping_sub(ONES);
        let outside = word | word.wrapping_sub(ONES * 0x20) | word.wrapping_add(ONES);
        let flags = (outside | equals(b'"') | equals(b'\\')) & (ONES * 0x80);
        if flags != 0 {
            return index * 8 + flags.trailing_zeros() as usize / 8;
        }
    }
    words.len() * 8 + rest.iter().take_while(|&&byte| is_plain(byte)).count()
}

fn escape_slowly(out: &mut Vec<u8>, value: &[u8]) {
    for chunk in value.utf8_chunks() {
        let invalid = (!chunk.invalid().is_empty()).then_some(char::REPLACEMENT_CHARACTER);
        for c in chunk.valid().chars().chain(invalid) {
            match c {
                '"' | '\\' => out.extend([b'\\', c as u8]),
                '\n' => out.extend(br"\n"),
                '\t' => out.extend(br"\t"),
                _ if c.is_control() || matches!(c, '\u{2028}' | '\u{2029}') => {
                    let _ = write!(out, "\\u{:04x}", u32::from(c));
                }
                _ => out.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
    }
}

#[test]
fn a_parser_reads_back_what_was_escaped() {
    let mut rng = fastrand::Rng::with_seed(20);
    for _ in 0..5000 {
        let byte = |_| if rng.u8(..6) == 0 { rng.u8(..) } else { rng.u8(b' '..=b'~') };
        let (value, mut out): (Vec<u8>, _) = ((0..37).map(byte).collect(), vec![b'"']);
        escape(&mut out, &value);
        out.push(b'"');
        assert!(!out.contains(&0x7f));
        assert_eq!(
            serde_json::from_slice::<String>(&out).unwrap(),
            String::from_utf8_lossy(&value)
        );
    }
}
