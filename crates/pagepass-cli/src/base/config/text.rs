//! From a file as an editor saved it to the text that TOML expects.

use crate::base::failure::Failure;
use crate::base::text;

/// The text of the file called `name`, with `\n` after every line. Bytes of another encoding
/// become U+FFFD, which is harmless in a comment and refused in a value.
pub fn decode(name: &str, bytes: &[u8]) -> Result<String, Failure> {
    let (text, _) = text::decode(bytes).map_err(|why| Failure::new(format!("{name} {why}")))?;
    let text = text.trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n");
    // Joined files have a mark in the middle, and text pasted from a page has no-break spaces.
    let lines = text.split('\n').map(|line| {
        line.trim_start_matches('\u{feff}').trim_matches(|c| c == '\u{a0}' || c == '\u{200b}')
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}
