//! Asking a server for a file or a range of it, and judging what it answers.

use std::io;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pagepass_http::field;

use super::error::DownloadError;
use crate::fs::transfer::entry::Time;
use crate::fs::transfer::fault::Fault;
use crate::net::http::{Agent, Connection, Cookies, Request, Response, Url};

/// As in browsers.
const MAX_REDIRECTS: usize = 20;

pub struct Remote<'a> {
    pub agent: &'a Agent,
    /// As the user gave it.
    pub url: &'a Url,
    /// The user's own. They may be secrets, so only the server of `url` gets them.
    pub fields: &'a [(String, String)],
    /// A checksum vouches for the bytes, however they came.
    pub is_checked: bool,
    pub cookies: Mutex<Cookies>,
    pub has_answered: AtomicBool,
}

/// One state of the file on the server. Ranges may be joined only within one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub len: u64,
    etag: Option<String>,
    modified: Option<String>,
}

/// A response that brings bytes of the file.
pub struct Reply {
    pub response: Response,
    /// Where the redirects ended.
    pub url: Url,
    /// The bytes that it brings. `None` is the whole file, of a length that is not told.
    pub range: Option<Range<u64>>,
    /// Known if the length is.
    pub version: Option<Version>,
}

/// Which bytes to ask for.
#[derive(Clone, Copy)]
pub enum Want<'a> {
    Whole,
    /// None, but the fields that they would come with.
    Head,
    /// All from this offset on, as a range, which shows whether the server has ranges.
    From(u64),
    /// These of that version, or else the whole of the present one.
    Part(&'a Range<u64>, &'a Version),
}

impl Remote<'_> {
    /// Follows redirects from `start`.
    pub fn get(
        &self,
        start: &Url,
        want: Want<'_>,
        mut idle: Option<Connection>,
    ) -> Result<Reply, DownloadError> {
        let mut url = start.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request(&url, want, idle.take());
            let response = response
                .map_err(|e| DownloadError::of_request(e, self.has_answered.load(Relaxed)))?;
            self.has_answered.store(true, Relaxed);
            self.cookies.lock().unwrap().store(&url, &response);
            let location = response.bytes("Location");
            let (301..=303 | 307 | 308, Some(location)) = (response.status, location) else {
                return Reply::new(response, url, want);
            };
            let next =
                url.join(location).map_err(|why| refusal(format!("its redirect fails: {why}")))?;
            if url.is_https() && !next.is_https() && !self.is_checked {
                let fault = refusal(format!("it redirects to {next}, which is not encrypted"));
                return Err(fault.remedy("give --checksum, or that URL itself").into());
            }
            (url, idle) = (next, response.into_idle());
        }
        Err(refusal(format!("it redirects more than {MAX_REDIRECTS} times")).into())
    }

    fn request(&self, url: &Url, want: Want<'_>, idle: Option<Connection>) -> io::Result<Response> {
        let range = match want {
            Want::Whole | Want::Head => None,
            Want::From(start) => Some(format!("bytes={start}-")),
            Want::Part(range, _) => Some(format!("bytes={}-{}", range.start, range.end - 1)),
        };
        let mut fields = vec![("Accept-Encoding", "identity")];
        fields.extend(range.as_deref().map(|range| ("Range", range)));
        if let Want::Part(_, version) = want
            && !self.is_checked
        {
            fields.extend(version.if_range().map(|validator| ("If-Range", validator)));
        }
        let is_trusted = url.may_get_secrets_of(self.url);
        let given =
            self.fields.iter().filter(|_| is_trusted).map(|(name, text)| (&**name, &**text));
        let (cookies, others): (Vec<_>, Vec<_>) =
            given.partition(|(name, _)| name.eq_ignore_ascii_case("Cookie"));
        fields.extend(others);
        let mut cookies: Vec<_> = cookies.into_iter().map(|(_, text)| text.to_owned()).collect();
        cookies.extend(self.cookies.lock().unwrap().pairs(url));
        let cookies = Some(cookies.join("; ")).filter(|all| !all.is_empty());
        // An absolute redirect drops the `user:password@`, even if it leads to the same server.
        let credentials = url.credentials().or(self.url.credentials().filter(|_| is_trusted));
        let defaults = [
            ("Cookie", cookies.as_deref()),
            ("Authorization", credentials.as_deref()),
            ("Accept", Some("*/*")),
        ];
        for (name, value) in defaults {
            let is_given = fields.iter().any(|(given, _)| given.eq_ignore_ascii_case(name));
            fields.extend(value.filter(|_| !is_given).map(|value| (name, value)));
        }
        let method = if matches!(want, Want::Head) { "HEAD" } else { "GET" };
        self.agent.send(&Request { method, url, fields: &fields, body: None }, idle)
    }
}

impl Reply {
    fn new(response: Response, url: Url, want: Want<'_>) -> Result<Self, DownloadError> {
        if let Some(busy) = response.busy("the server") {
            return Err(DownloadError::Transient(io::Error::other(busy)));
        }
        let answered = || format!("the server answered {}", response.status_line());
        let (range, len) = match response.status {
            200 | 203 => (response.remaining().map(|len| 0..len), response.remaining()),
            206 => {
                let (range, len) = content_range(&response).ok_or(DownloadError::NoRanges)?;
                (Some(range), Some(len))
            }
            416 => return Err(DownloadError::NoRanges),
            // Some servers and filters refuse any request that has a range.
            400 | 403 | 405 | 406 | 501 if matches!(want, Want::From(_)) => {
                return Err(DownloadError::NoRanges);
            }
            401 => {
                let remedy = "give credentials in the URL, or with --header";
                return Err(refusal(answered()).remedy(remedy).into());
            }
            _ => return Err(refusal(answered()).into()),
        };
        let version = len.map(|len| Version::new(len, &response));
        Ok(Self { response, url, range, version })
    }

    /// Whether the server has shown or said that it sends ranges.
    pub fn has_ranges(&self) -> bool {
        let offered = self.response.bytes("Accept-Ranges");
        self.response.status == 206
            || offered.is_some_and(|unit| unit.eq_ignore_ascii_case(b"bytes"))
    }

    pub fn is_whole(&self) -> bool {
        self.range == self.version.as_ref().map(|version| 0..version.len)
    }

    /// The bytes of `version` that this brings. `If-Range` is not relied on, since some servers
    /// ignore it. If a checksum will judge the result, any file of the right length may be tried.
    pub fn range_of(
        &self,
        version: &Version,
        is_checked: bool,
    ) -> Result<Range<u64>, DownloadError> {
        match (&self.version, &self.range) {
            (Some(found), _) if found.len != version.len => Err(DownloadError::Changed),
            (Some(found), _) if !is_checked && !version.is_same_as(found) => {
                Err(DownloadError::Changed)
            }
            (_, range) => range.clone().ok_or(DownloadError::NoRanges),
        }
    }

    /// Whether this is the page that lists a folder, and not a file that `typed` names.
    pub fn is_index(&self, typed: &Url) -> bool {
        let kind = self.response.bytes("Content-Type").unwrap_or_default();
        let name = typed.last_segment().to_ascii_lowercase();
        let is_named_html = name.ends_with(b".html") || name.ends_with(b".htm");
        self.url.path().ends_with('/')
            || (field::after("text/html", kind).is_some() && !is_named_html)
    }

    pub fn modified(&self) -> Option<Time> {
        Some((field::date(self.response.bytes("Last-Modified")?)? as i64, 0))
    }
}

impl Version {
    fn new(len: u64, response: &Response) -> Self {
        let etag = response.field("ETag");
        // A file from this very second may change again and keep its date (RFC 9110, 8.8.2.2).
        let now = response.bytes("Date").and_then(field::date);
        let is_settled =
            |date: &&str| field::date(date.as_bytes()).is_some_and(|then| Some(then) < now);
        let modified = response.field("Last-Modified").filter(is_settled);
        Self { len, etag: etag.map(Into::into), modified: modified.map(Into::into) }
    }

    /// What tells this version from others of its length.
    pub fn validator(&self) -> Option<&str> {
        self.strong_etag().or(self.modified.as_deref())
    }

    fn strong_etag(&self) -> Option<&str> {
        self.etag.as_deref().filter(|tag| tag.starts_with('"'))
    }

    /// A weak tag may not be sent, and forbids the date too (RFC 9110, 13.1.5).
    fn if_range(&self) -> Option<&str> {
        if self.etag.is_some() { self.strong_etag() } else { self.modified.as_deref() }
    }

    pub fn is_same_as(&self, later: &Self) -> bool {
        let is_same = |ours: &Option<String>, theirs| ours.is_none() || ours == theirs;
        self.len == later.len
            && is_same(&self.etag, &later.etag)
            && (self.strong_etag().is_some() || is_same(&self.modified, &later.modified))
    }
}

/// The range and the file's length, if they are sound and agree with the body's length.
fn content_range(response: &Response) -> Option<(Range<u64>, u64)> {
    let text = field::after("bytes ", response.bytes("Content-Range")?)?;
    let mut numbers = text.split(|byte| b"-/".contains(byte)).map(field::number);
    let (first, last, len) = (numbers.next()??, numbers.next()??, numbers.next()??);
    let is_sound = first <= last && last < len && len <= i64::MAX as u64;
    let agrees = is_sound && response.remaining().is_none_or(|body| body == last - first + 1);
    agrees.then(|| (first..last + 1, len))
}

fn refusal(why: String) -> Fault {
    Fault::source("download", why)
}
