//! The one-line rules: headers, redirects, fixed replies, error pages, and `NAME=VALUE` pairs.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;

use globset::{GlobBuilder, GlobMatcher};
use pagepass_http::{Status, field, path};

use crate::cmd::serve::glob::anchor_of;

/// Fields that frame or describe the body. A rule that set one would make responses wrong.
const OURS: &[&str] = &[
    "accept-ranges",
    "connection",
    "content-encoding",
    "content-length",
    "content-range",
    "content-type",
    "date",
    "etag",
    "keep-alive",
    "last-modified",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

crate::base::units::deserialize_by_parsing!(Named, HeaderRule, Redirect, FixedReply, ErrorPage);

/// `NAME=VALUE`.
#[derive(Clone, Debug)]
pub struct Named {
    pub name: String,
    pub value: String,
}

impl FromStr for Named {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pair = text.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
        match pair
            .filter(|(name, value)| !name.is_empty() && !value.is_empty() && is_one_line(value))
        {
            Some((name, value)) => Ok(Self { name: name.into(), value: value.into() }),
            None => Err(format!("{text:?} is not a pair (write it as NAME=VALUE, on one line)")),
        }
    }
}

/// A pattern for URL paths. As in .gitignore, one with no slash matches a name in any directory,
/// `*` stays within a name and `**` does not.
#[derive(Clone, Debug)]
pub struct PathGlob(GlobMatcher);

impl FromStr for PathGlob {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let anchor = anchor_of(text);
        let below = if text.ends_with('/') { "**" } else { "" };
        let glob =
            GlobBuilder::new(&[anchor, text, below].concat()).literal_separator(true).build();
        glob.map(|glob| Self(glob.compile_matcher()))
            .map_err(|error| format!("{text:?} is not a glob: {}", error.kind()))
    }
}

impl PathGlob {
    pub fn matches(&self, path: &[u8]) -> bool {
        self.0.is_match(OsStr::from_bytes(path))
    }
}

/// `[GLOB] Name: value`. An empty value takes back what an earlier rule set.
#[derive(Clone, Debug)]
pub struct HeaderRule {
    glob: Option<PathGlob>,
    pub name: String,
    pub value: String,
    /// Written `+Name`: it stands beside other fields of its name.
    pub adds: bool,
}

impl FromStr for HeaderRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule = Self::parse(text)?;
        if OURS.iter().any(|ours| ours.eq_ignore_ascii_case(&rule.name)) {
            return Err(format!(
                "pagepass sets {} itself (leave the rule out; for a type, use mime)",
                rule.name
            ));
        }
        Ok(rule)
    }
}

impl HeaderRule {
    pub fn is_for(&self, path: &[u8]) -> bool {
        self.glob.as_ref().is_none_or(|glob| glob.matches(path))
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let wrong = || {
            format!("{text:?} is not a header rule (write it like '*.js Cache-Control: no-cache')")
        };
        let (before, value) = text.split_once(':').ok_or_else(wrong)?;
        let (glob, name) =
            before.trim().rsplit_once(char::is_whitespace).unwrap_or(("", before.trim()));
        let (name, adds) = name.strip_prefix('+').map_or((name, false), |name| (name, true));
        if name.is_empty()
            || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            || !is_one_line(value.trim())
        {
            return Err(wrong());
        }
        let glob = Some(glob.trim()).filter(|glob| !glob.is_empty()).map(str::parse).transpose()?;
        Ok(Self { glob, name: name.into(), value: value.trim().into(), adds })
    }
}

/// Of the rules that match and name the same field, the last wins.
#[derive(Debug, Default)]
pub struct HeaderRules(pub Vec<HeaderRule>);

impl HeaderRules {
    /// Appends the fields for `path`, except those that `out` has. `Vary` is a list, so it adds up.
    /// An error gets no rule about caching, or a 404 would be kept for as long as the file.
    pub fn push_matching(&self, path: &[u8], status: Status, out: &mut Vec<u8>) {
        let matching: Vec<_> = self.0.iter().filter(|rule| rule.is_for(path)).collect();
        for (at, rule) in matching.iter().enumerate() {
            let names = |name: &[u8]| name.eq_ignore_ascii_case(rule.name.as_bytes());
            let overruled =
                matching[at + 1..].iter().any(|it| !it.adds && names(it.name.as_bytes()));
            let repeats = rule.adds || names(b"vary");
            let present = !repeats && field::lines(out).any(|(name, _)| names(name));
            let misleads =
                status >= Status::BAD_REQUEST && (names(b"cache-control") || names(b"expires"));
            if !overruled && !present && !misleads && !rule.value.is_empty() {
                field::push(out, &rule.name, &rule.value);
            }
        }
    }

    /// Whether a rule with no value takes an upstream's field `name` away.
    pub fn removes(&self, path: &[u8], name: &[u8]) -> bool {
        let mut blank = self.0.iter().filter(|rule| rule.value.is_empty());
        blank.any(|rule| name.eq_ignore_ascii_case(rule.name.as_bytes()) && rule.is_for(path))
    }
}

/// One path, or with a `*` at its end all that start like it.
#[derive(Clone, Debug)]
struct PathPattern {
    start: Vec<u8>,
    is_prefix: bool,
}

impl PathPattern {
    fn parse(text: &str) -> Option<Self> {
        let (mut start, stem) = (Vec::new(), text.trim_end_matches('*'));
        let is_path = text.starts_with('/') && path::decode(stem.as_bytes(), &mut start).is_ok();
        (is_path && !stem.contains('*')).then_some(Self { start, is_prefix: stem != text })
    }

    /// What the `*` stands for, if `path` matches.
    fn rest<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        path.strip_prefix(&self.start[..]).filter(|rest| self.is_prefix || rest.is_empty())
    }
}

/// `PATH STATUS [TEXT]`.
#[derive(Clone, Debug)]
pub struct FixedReply {
    path: PathPattern,
    pub status: Status,
    /// May be empty.
    pub text: String,
}

impl FromStr for FixedReply {
    type Err = String;

    fn from_str(whole: &str) -> Result<Self, String> {
        let split = |text| str::split_once(text, char::is_whitespace).unwrap_or((text, ""));
        let (path, rest) = split(whole.trim());
        let (status, text) = split(rest.trim_start());
        match (PathPattern::parse(path), status.parse()) {
            (_, Ok(300..400)) => Err(format!("{whole:?} has a redirect's status (use redirect)")),
            (Some(path), Ok(status @ 200..600)) => {
                Ok(Self { path, status: Status(status), text: text.trim().into() })
            }
            _ => Err(format!(
                "{whole:?} is not a reply (write it like '/old/* 410' or '/* 503 Back at noon')"
            )),
        }
    }
}

impl FixedReply {
    pub fn is_for(&self, path: &[u8]) -> bool {
        self.path.rest(path).is_some()
    }
}

/// `FROM TO [STATUS]`. A `*` that ends FROM matches the rest of the path, and one that ends TO
/// stands for that rest.
#[derive(Clone, Debug)]
pub struct Redirect {
    from: PathPattern,
    to: String,
    pub status: Status,
}

impl FromStr for Redirect {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || {
            format!("{text:?} is not a redirect (write it like '/old /new' or '/old/* /new/* 302')")
        };
        let (from, to, status) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [from, to] => (from, to, "301"),
            [from, to, status] => (from, to, status),
            _ => return Err(wrong()),
        };
        let status = status.parse().ok().filter(|status| matches!(status, 301..=303 | 307 | 308));
        let status = status.ok_or("a redirect's status is 301, 302, 303, 307 or 308")?;
        let pattern = PathPattern::parse(from).ok_or_else(wrong)?;
        if to
            .strip_suffix('*')
            .is_some_and(|start| !start.rsplit("//").next().unwrap_or(start).contains('/'))
        {
            return Err(format!(
                "in {to:?} a visitor could choose the host (put a / before the *)"
            ));
        }
        if let Some(why) = foreign_syntax(from, to) {
            return Err(format!("{text:?} {why}"));
        }
        Ok(Self { from: pattern, to: to.into(), status: Status(status) })
    }
}

/// What is wrong with a redirect that is written as another server would take it.
fn foreign_syntax(from: &str, to: &str) -> Option<&'static str> {
    let has_group =
        to.split('$').skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    let mut names = from.split('/').filter(|name| name.len() > 1 && name.starts_with(':'));
    let has_placeholder = to.contains(":splat") || names.any(|name| to.contains(name));
    if to.bytes().all(|byte| byte.is_ascii_digit()) {
        Some("has a status in place of its target (write it like '/old /new 302', or use reply)")
    } else if has_group || has_placeholder || to.trim_end_matches('*').contains('*') {
        Some(
            "has a placeholder that is not filled in (end both paths with a *, as in '/old/* /new/*')",
        )
    } else if from.contains(['?', '#']) {
        Some(
            "can never match, since only the path is compared (leave out the query, which is kept)",
        )
    } else {
        None
    }
}

impl Redirect {
    /// Where a request for `path` is sent, if this rule is for it.
    pub fn location(&self, path: &[u8], query: &[u8]) -> Option<Vec<u8>> {
        let rest = self.from.rest(path)?;
        let (to, fragment) = self.to.split_at(self.to.find('#').unwrap_or(self.to.len()));
        let mut location = Vec::new();
        path::tidy(to.trim_end_matches('*').as_bytes(), &mut location);
        if to.ends_with('*') {
            // `//host` would be another site.
            path::encode(
                rest.strip_prefix(b"/").filter(|_| location.ends_with(b"/")).unwrap_or(rest),
                &mut location,
            );
        }
        if !to.contains('?') {
            path::tidy(query, &mut location);
        } else if !to.ends_with('?') && query.len() > 1 {
            location.push(b'&');
            path::tidy(&query[1..], &mut location);
        }
        path::tidy(fragment.as_bytes(), &mut location);
        Some(location)
    }
}

/// `STATUS=/PAGE`.
#[derive(Clone, Debug)]
pub struct ErrorPage {
    pub status: Status,
    pub page: String,
}

impl FromStr for ErrorPage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Named { name, value } = text.parse()?;
        let status = name.parse().ok().filter(|status| (400..600).contains(status));
        let status = status.ok_or_else(|| {
            format!("{name:?} is not an error's status (write it like 404=/404.html)")
        })?;
        Ok(Self { status: Status(status), page: value })
    }
}

fn is_one_line(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() && c != '\t')
}
