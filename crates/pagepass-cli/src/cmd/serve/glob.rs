//! The paths that a rule of access covers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use globset::{GlobBuilder, GlobMatcher};

/// What is more than itself in a glob.
const SPECIAL: [char; 5] = ['*', '?', '[', '{', '\\'];

/// What a glob matches, and everything below that.
#[derive(Clone, Debug)]
pub struct Paths {
    /// As it was written.
    pub text: String,
    exact: GlobMatcher,
    alike: GlobMatcher,
}

/// How a rule bears on a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cover {
    No,
    /// The path may give the same bytes as one that is covered: it differs in letter case, which
    /// some file systems ignore, or it is a precompressed sibling's.
    Alike,
    Exact,
}

impl FromStr for Paths {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (anchor, written) = match text.strip_prefix("./") {
            Some(rest) => ("/", rest),
            None => (anchor_of(text), text),
        };
        let stem = [anchor, written].concat();
        let stem = stem.trim_end_matches('/').trim_end_matches("/**");
        // Paths are matched with a final slash, so that one glob covers a name and all below it.
        let build = |endings: &str, ignores_case| {
            let glob = format!("{stem}{endings}/**");
            let glob = GlobBuilder::new(&glob)
                .literal_separator(true)
                .empty_alternates(true)
                .case_insensitive(ignores_case)
                .build();
            glob.map(|glob| glob.compile_matcher())
                .map_err(|error| format!("{text:?} is not a glob: {}", error.kind()))
        };
        let endings = if stem.ends_with("**") { "" } else { "{,.br,.gz,.zst}" };
        Ok(Self { text: text.into(), exact: build("", false)?, alike: build(endings, true)? })
    }
}

impl Paths {
    /// `path` is a decoded URL path.
    pub fn cover(&self, path: &[u8]) -> Cover {
        let path = [path.strip_suffix(b"/").unwrap_or(path), b"/"].concat();
        let matches = |glob: &GlobMatcher| glob.is_match(OsStr::from_bytes(&path));
        match matches(&self.alike) {
            false => Cover::No,
            true if matches(&self.exact) => Cover::Exact,
            true => Cover::Alike,
        }
    }

    /// The one URL path that it names, if it has no wildcard.
    pub fn literal(&self) -> Option<&str> {
        self.exact.glob().glob().strip_suffix("/**").filter(|path| !path.contains(SPECIAL))
    }

    /// Whether it could match anything in a site that is mounted at `prefix`.
    pub fn may_reach(&self, prefix: &[u8]) -> bool {
        let glob = self.exact.glob().glob();
        let literal = glob.split(SPECIAL).next().unwrap_or_default().as_bytes();
        literal.iter().zip(prefix.iter().chain(b"/")).all(|(a, b)| a == b)
    }
}

/// What goes before a glob to make it one for whole URL paths.
pub fn anchor_of(text: &str) -> &'static str {
    match text {
        _ if text.starts_with(['/']) || text.starts_with("**/") => "",
        _ if text.trim_end_matches('/').contains('/') => "/",
        _ => "**/",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_covers_its_matches_what_is_below_them_and_their_other_spellings() {
        use Cover::{Alike, Exact, No};
        for glob in ["/hr", "/hr/", "/hr/**", "./hr", "hr", "hr/", "/h?", "**/hr"] {
            let paths: Paths = glob.parse().unwrap();
            let found = ["/hr", "/hr/", "/hr/a/b\n", "/HR/a", "/hr.gz", "/hrs", "/"]
                .map(|path| paths.cover(path.as_bytes()));
            assert_eq!(found, [Exact, Exact, Exact, Alike, Alike, No, No], "{glob}");
        }
        for glob in ["/", "/**", "**", "*"] {
            assert_eq!(glob.parse::<Paths>().unwrap().cover(b"/a/b"), Exact, "{glob}");
        }
    }
}
