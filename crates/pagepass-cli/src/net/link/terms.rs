//! What a link says, as text: `1.RIGHT.EXPIRES.DEPTH.BY`.

use std::fmt;

/// What may be done with a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms<'a> {
    pub right: Right,
    /// In seconds since 1970.
    pub expires: u64,
    /// The slashes in the path of the folder that it is for, or 0 if it is for one file.
    pub depth: usize,
    /// The user whose rights it is limited to. Empty if the holder of the key vouches for it.
    pub by: &'a str,
}

impl Right {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }

    pub fn from_name(name: &[u8]) -> Option<Self> {
        [Self::Read, Self::Write].into_iter().find(|right| right.name().as_bytes() == name)
    }
}

impl<'a> Terms<'a> {
    /// For the decoded `path`, which is a folder's if it ends in a slash.
    pub fn new(right: Right, expires: u64, path: &[u8], by: &'a str) -> Self {
        let slashes = path.iter().filter(|&&byte| byte == b'/').count();
        Self { right, expires, depth: if path.ends_with(b"/") { slashes } else { 0 }, by }
    }

    /// Takes only the one spelling that [`Display`](fmt::Display) writes.
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.strip_prefix("1.")?.splitn(4, '.');
        let terms = Self {
            right: Right::from_name(parts.next()?.as_bytes())?,
            expires: parts.next()?.parse().ok()?,
            depth: parts.next()?.parse().ok()?,
            by: parts.next().filter(|by| !by.contains(char::is_control))?,
        };
        (terms.to_string() == text).then_some(terms)
    }

    /// The start of a request's `path` that must have been signed.
    pub fn scope<'p>(&self, path: &'p [u8]) -> Option<&'p [u8]> {
        let Some(skipped) = self.depth.checked_sub(1) else {
            return (!path.ends_with(b"/")).then_some(path);
        };
        let mut slashes = (0..path.len()).filter(|&at| path[at] == b'/');
        slashes.nth(skipped).map(|at| &path[..=at])
    }
}

impl fmt::Display for Terms<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1.{}.{}.{}.{}", self.right.name(), self.expires, self.depth, self.by)
    }
}

/// For the fuzzer and the property test: whatever parses is signed as it was written, and reaches
/// no further than the path.
#[cfg_attr(not(test), allow(dead_code))]
pub fn check(text: &str, path: &[u8]) {
    let Some(terms) = Terms::parse(text) else { return };
    assert!(terms.to_string() == text && !text.contains('\n'));
    if let Some(scope) = terms.scope(path) {
        assert!(path.starts_with(scope));
        assert_eq!(Terms::new(terms.right, terms.expires, scope, terms.by), terms);
    }
}
