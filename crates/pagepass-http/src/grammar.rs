//! Which bytes may stand where. One table answers for all, without a branch per byte.

const TOKEN: u8 = 1;
const LOWER_TOKEN: u8 = 2;
const AUTHORITY: u8 = 4;
const TARGET: u8 = 8;
const VALUE: u8 = 16;

static CLASSES: [u8; 256] = {
    let (mut table, mut index) = ([0; 256], 0);
    while index < table.len() {
        let byte = index as u8;
        let is_token = byte.is_ascii_alphanumeric()
            || matches!(byte, b'!' | b'#'..=b'\'' | b'*' | b'+' | b'-' | b'.' | b'^'..=b'`' | b'|' | b'~');
        let is_authority = byte.is_ascii_alphanumeric()
            || matches!(byte, b'$'..=b'.' | b':' | b';' | b'[' | b']' | b'_' | b'~' | b'!' | b'=');
        table[index] = (is_token as u8 * TOKEN)
            | ((is_token && !byte.is_ascii_uppercase()) as u8 * LOWER_TOKEN)
            | (is_authority as u8 * AUTHORITY)
            | ((byte != b' ' && !byte.is_ascii_control()) as u8 * TARGET)
            | ((byte == b'\t' || !byte.is_ascii_control()) as u8 * VALUE);
        index += 1;
    }
    table
};

fn all_in(class: u8, text: &[u8]) -> bool {
    text.iter().fold(class, |so_far, &byte| so_far & CLASSES[usize::from(byte)]) != 0
}

/// RFC 9110, section 5.6.2.
pub(crate) fn is_token(text: &[u8]) -> bool {
    !text.is_empty() && all_in(TOKEN, text)
}

/// A token with no capital letter, as HTTP/2 writes a field's name.
pub(crate) fn is_lower_token(text: &[u8]) -> bool {
    !text.is_empty() && all_in(LOWER_TOKEN, text)
}

/// Whether `text` has only what a host and port are written with.
pub fn is_authority(text: &[u8]) -> bool {
    all_in(AUTHORITY, text)
}

/// No space and no control character.
pub(crate) fn is_target(text: &[u8]) -> bool {
    all_in(TARGET, text)
}

/// No control character but tabs, and no white space at either end.
pub(crate) fn is_value(text: &[u8]) -> bool {
    all_in(VALUE, text) && text.trim_ascii().len() == text.len()
}
