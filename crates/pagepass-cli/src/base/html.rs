//! Users' text in a page.

/// Appends a name as text. Characters that would hide or reorder it become U+FFFD.
pub fn push_text(out: &mut Vec<u8>, name: &[u8]) {
    for c in String::from_utf8_lossy(name).chars() {
        match c {
            '<' => out.extend(b"&lt;"),
            '>' => out.extend(b"&gt;"),
            '&' => out.extend(b"&amp;"),
            '"' => out.extend(b"&quot;"),
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => out.extend("\u{fffd}".as_bytes()),
            _ => out.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }
}

/// The same as a string.
pub fn escaped(text: &str) -> String {
    let mut out = Vec::new();
    push_text(&mut out, text.as_bytes());
    String::from_utf8_lossy(&out).into_owned()
}
