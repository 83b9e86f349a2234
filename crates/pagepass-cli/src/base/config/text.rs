//! From a file as an editor saved it to the text that TOML expects.

/// Decodes UTF-8 or UTF-16, with or without a byte order mark, and ends every line with `\n`.
/// Bytes of another encoding become U+FFFD, which is harmless in a comment and refused in a value.
pub fn decode(bytes: &[u8]) -> String {
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text.trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n");
    // Joined files have a mark in the middle, and text pasted from a page has no-break spaces.
    let lines = text.split('\n').map(|line| {
        line.trim_start_matches('\u{feff}').trim_matches(|c| c == '\u{a0}' || c == '\u{200b}')
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> String {
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units)
}
