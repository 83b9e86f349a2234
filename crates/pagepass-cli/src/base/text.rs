//! From the bytes of a file to its text.

use std::borrow::Cow;

/// Decodes UTF-8, or UTF-16 that starts with a byte order mark. Bytes of another encoding become
/// U+FFFD, and the flag tells whether there were any.
///
/// The error continues a sentence that starts with the file's name.
pub fn decode(bytes: &[u8]) -> Result<(Cow<'_, str>, bool), &'static str> {
    let (text, _, is_lossy) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err("has NUL bytes, like UTF-16 without a byte order mark; save it as UTF-8");
    }
    Ok((text, is_lossy))
}
