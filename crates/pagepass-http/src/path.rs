//! URL paths. They are bytes, like the file names they stand for, and are decoded exactly once.

/// Why a path names no file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadPath {
    /// It does not start with `/`.
    Relative,
    /// A `%` is not followed by two hexadecimal digits.
    Escape,
    /// It holds a NUL.
    Nul,
    /// `..` leads above the root.
    AboveRoot,
}

impl BadPath {
    /// What is wrong, for the response's text.
    pub const fn why(self) -> &'static str {
        match self {
            Self::Relative => "the path must start with /",
            Self::Escape => "write a % in the path as %25",
            Self::Nul => "the path holds a NUL",
            Self::AboveRoot => "the path leads above the root",
        }
    }
}

/// Replaces `out` with the decoded path, which starts with `/` and has no empty, `.` or `..`
/// segment. It ends in `/` if `encoded` names a directory.
///
/// Segments are resolved after decoding, so `%2e%2e%2f` is `../` and gets no further.
pub fn decode(encoded: &[u8], out: &mut Vec<u8>) -> Result<(), BadPath> {
    out.clear();
    let mut rest = encoded
        .strip_prefix(b"/")
        .or(encoded.is_empty().then_some(b""))
        .ok_or(BadPath::Relative)?;
    out.push(b'/');
    // Most paths have nothing to decode or resolve.
    let is_odd = |pair: &[u8]| matches!(pair, [_, b'%' | 0] | [b'/', b'/' | b'.']);
    if !encoded.windows(2).any(is_odd) {
        out.extend_from_slice(rest);
        return Ok(());
    }
    while !rest.is_empty() {
        let byte;
        (byte, rest) = next_byte(rest).ok_or(BadPath::Escape)?;
        match byte {
            0 => return Err(BadPath::Nul),
            b'/' => {
                resolve_dots(out)?;
                if !out.ends_with(b"/") {
                    out.push(b'/');
                }
            }
            _ => out.push(byte),
        }
    }
    resolve_dots(out)
}

/// The first byte that `encoded` stands for, and what follows. `None` at its end or a bad escape.
pub fn next_byte(encoded: &[u8]) -> Option<(u8, &[u8])> {
    match encoded.split_first()? {
        (b'%', rest) => Some((unhex(rest.get(..2)?)?, &rest[2..])),
        (&byte, rest) => Some((byte, rest)),
    }
}

/// Applies the last segment if it is `.` or `..`.
fn resolve_dots(path: &mut Vec<u8>) -> Result<(), BadPath> {
    if path.ends_with(b"/.") {
        path.pop();
    } else if let Some(before) = path.strip_suffix(b"/..") {
        let parent = memchr::memrchr(b'/', before).ok_or(BadPath::AboveRoot)?;
        path.truncate(parent + 1);
    }
    Ok(())
}

fn unhex(pair: &[u8]) -> Option<u8> {
    pair.iter().try_fold(0, |sum, &digit| Some(sum << 4 | char::from(digit).to_digit(16)? as u8))
}

/// Whether a file of this name is hidden: it starts with a dot and is not `.well-known`.
pub fn is_hidden_name(name: &[u8]) -> bool {
    name.starts_with(b".") && name != b".well-known"
}

/// Whether any segment of a decoded path is hidden.
pub fn is_hidden(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').any(is_hidden_name)
}

/// Appends a decoded path in a form that is safe in a link, a header or HTML.
pub fn encode(path: &[u8], out: &mut Vec<u8>) {
    escape(path, out, |byte| byte == b'/' || is_unreserved(byte));
}

/// Like [`encode`], but `/` is escaped too.
pub fn encode_segment(name: &[u8], out: &mut Vec<u8>) {
    escape(name, out, is_unreserved);
}

/// Appends text that is already encoded, escaping only what a URL may never hold.
pub fn tidy(encoded: &[u8], out: &mut Vec<u8>) {
    escape(encoded, out, |byte| byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte));
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b'~')
}

fn escape(bytes: &[u8], out: &mut Vec<u8>, keep: impl Fn(u8) -> bool) {
    const HEX: &[u8; 16] = b"0123456789ABCDEF";
    for &byte in bytes {
        if keep(byte) {
            out.push(byte);
        } else {
            out.extend([b'%', HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
        }
    }
}

/// The still encoded value of `name` in a query that starts with `?`. A bare `name` has an empty one.
pub fn parameter<'a>(query: &'a [u8], name: &str) -> Option<&'a [u8]> {
    parameters(query, name).next()
}

/// Each value of a [`parameter`] that may be repeated.
pub fn parameters<'a>(query: &'a [u8], name: &str) -> impl Iterator<Item = &'a [u8]> {
    query.get(1..).unwrap_or_default().split(|&byte| byte == b'&').filter_map(move |pair| {
        let rest = pair.strip_prefix(name.as_bytes())?;
        if rest.is_empty() { Some(rest) } else { rest.strip_prefix(b"=") }
    })
}

/// Decodes a parameter's value, in which `+` is a space. `None` for a bad escape.
pub fn decode_value(mut encoded: &[u8]) -> Option<Vec<u8>> {
    let mut value = Vec::with_capacity(encoded.len());
    while let Some(&first) = encoded.first() {
        let byte;
        (byte, encoded) = next_byte(encoded)?;
        value.push(if first == b'+' { b' ' } else { byte });
    }
    Some(value)
}
