//! Which targets may be passed to an upstream, and in what form.
//!
//! A site is chosen by the decoded path, but its upstream gets the bytes that the client sent, and
//! servers differ in how they read those. So a target is refused if any such reading would put it
//! under another site's rules.

use pagepass_http::path;

use crate::cmd::serve::site::Site;

/// The rest of `raw`, a path as it was sent, after the prefix of `site`. `Err` says why it is refused.
pub fn below_prefix<'a>(raw: &'a [u8], site: &Site) -> Result<&'a [u8], &'static str> {
    let is_odd = |pair: &[u8]| matches!(pair, [_, b'%' | b';' | b'\\' | b'#'] | [b'/', b'.']);
    if raw.windows(2).any(is_odd) || !site.guarded.is_empty() {
        if raw.contains(&b'#') {
            return Err("write a # in the path as %23");
        }
        let loose =
            loosest_reading(raw).ok_or("the path has a . or .. in it; resolve that first")?;
        let enters = |prefix: &Vec<u8>| {
            let (start, rest) = loose.split_at(prefix.len().min(loose.len()));
            start.eq_ignore_ascii_case(prefix) && rest.starts_with(b"/")
        };
        if site.guarded.iter().any(enters) {
            return Err(AMBIGUOUS);
        }
    }
    // Each slash of the prefix must have been sent as one slash.
    let mut rest = raw;
    for &wanted in site.prefix() {
        let (byte, after) = path::next_byte(rest).ok_or(AMBIGUOUS)?;
        if byte != wanted || (byte == b'/' && rest[0] != b'/') {
            return Err(AMBIGUOUS);
        }
        rest = after;
    }
    if matches!(rest, [] | [b'/', ..]) { Ok(rest) } else { Err(AMBIGUOUS) }
}

const AMBIGUOUS: &str = "the path could be read as that of another site; spell it plainly";

/// The path as the most forgiving servers read it: decoded, with backslashes as slashes, no empty
/// segments and no `;` parameters, and a slash at its end. `None` if it has a dot segment.
pub fn loosest_reading(mut raw: &[u8]) -> Option<Vec<u8>> {
    let decoded: Vec<_> = std::iter::from_fn(|| {
        let byte;
        (byte, raw) = path::next_byte(raw)?;
        Some(byte)
    })
    .collect();
    let mut reading = vec![b'/'];
    for segment in decoded.split(|byte| b"/\\".contains(byte)) {
        match segment.split(|&byte| byte == b';').next().unwrap_or_default() {
            b"." | b".." => return None,
            b"" => {}
            name => reading.extend(name.iter().chain(b"/")),
        }
    }
    Some(reading)
}

/// Appends the path that the upstream gets: `rest` behind `start`, with one slash between them.
pub fn push_replaced(start: &str, rest: &[u8], out: &mut Vec<u8>) {
    let start = if rest.is_empty() { start } else { start.trim_end_matches('/') };
    out.extend_from_slice(start.as_bytes());
    out.extend_from_slice(rest);
}
