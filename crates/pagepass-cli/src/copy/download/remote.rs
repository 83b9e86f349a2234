//! Asking a server for a file or a range of it, and judging what it answers.

use std::io;
use std::ops::Range;

use pagepass_http::field;

use super::setback::Setback;
use crate::copy::entry::Time;
use crate::copy::fault::Fault;
use crate::web::{Agent, Connection, Request, Response, Url};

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
}

/// One state of the file on the server. Ranges may be joined only within one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Edition {
    pub len: u64,
    /// Only a strong one.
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
    pub edition: Option<Edition>,
}

/// Which bytes to ask for.
#[derive(Clone, Copy)]
pub enum Want<'a> {
    Whole,
    /// All, as a range, which shows whether the server has ranges.
    FromStart,
    /// These of that edition, or else the whole of the present one.
    Part(&'a Range<u64>, &'a Edition),
}

impl Remote<'_> {
    /// Follows redirects from `start`.
    pub fn get(
        &self,
        start: &Url,
        want: Want<'_>,
        mut idle: Option<Connection>,
    ) -> Result<Reply, Setback> {
        let mut url = start.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.request(&url, want, idle.take()).map_err(Setback::of_request)?;
            let location = response.bytes("Location");
            let (301..=303 | 307 | 308, Some(location)) = (response.status, location) else {
                return Reply::new(response, url);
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
            Want::Whole => None,
            Want::FromStart => Some("bytes=0-".to_owned()),
            Want::Part(range, _) => Some(format!("bytes={}-{}", range.start, range.end - 1)),
        };
        let mut fields = vec![("Accept-Encoding", "identity")];
        fields.extend(range.as_deref().map(|range| ("Range", range)));
        if let Want::Part(_, edition) = want {
            fields.extend(edition.validator().map(|validator| ("If-Range", validator)));
        }
        if url.same_origin(self.url) {
            fields.extend(self.fields.iter().map(|(name, value)| (&**name, &**value)));
        }
        if !fields.iter().any(|(name, _)| name.eq_ignore_ascii_case("Accept")) {
            fields.push(("Accept", "*/*"));
        }
        self.agent.send(&Request { method: "GET", url, fields: &fields, body: None }, idle)
    }
}

impl Reply {
    fn new(response: Response, url: Url) -> Result<Self, Setback> {
        let answered = || format!("the server answered {}", response.status_line());
        let (range, len) = match response.status {
            200 | 203 => (response.remaining().map(|len| 0..len), response.remaining()),
            206 => {
                let (range, len) = content_range(&response).ok_or(Setback::NoRanges)?;
                (Some(range), Some(len))
            }
            416 => return Err(Setback::NoRanges),
            408 | 425 | 429 | 500 | 502..=504 | 520..=524 => {
                return Err(Setback::Passing(io::Error::other(answered()), response.retry_after()));
            }
            401 => {
                let remedy = "give credentials in the URL, or with --header";
                return Err(refusal(answered()).remedy(remedy).into());
            }
            _ => return Err(refusal(answered()).into()),
        };
        let edition = len.map(|len| Edition::new(len, &response));
        Ok(Self { response, url, range, edition })
    }

    /// Whether the server has shown or said that it sends ranges.
    pub fn has_ranges(&self) -> bool {
        let offered = self.response.bytes("Accept-Ranges");
        self.response.status == 206
            || offered.is_some_and(|unit| unit.eq_ignore_ascii_case(b"bytes"))
    }

    pub fn is_whole(&self) -> bool {
        self.range == self.edition.as_ref().map(|edition| 0..edition.len)
    }

    /// Passes only if this brings the bytes of `edition` from `offset` on. `If-Range` is not relied
    /// on, since some servers ignore it.
    pub fn expect(&self, edition: &Edition, offset: u64) -> Result<(), Setback> {
        match (&self.edition, &self.range) {
            (Some(found), _) if !edition.is_same_as(found) => Err(Setback::Changed),
            (_, Some(range)) if range.start == offset => Ok(()),
            _ => Err(Setback::NoRanges),
        }
    }

    pub fn modified(&self) -> Option<Time> {
        Some((field::date(self.response.bytes("Last-Modified")?)? as i64, 0))
    }
}

impl Edition {
    fn new(len: u64, response: &Response) -> Self {
        let etag = response.field("ETag").filter(|tag| tag.starts_with('"'));
        // A file from this very second may change again and keep its date (RFC 9110, 8.8.2.2).
        let now = response.bytes("Date").and_then(field::date);
        let is_settled =
            |date: &&str| field::date(date.as_bytes()).is_some_and(|then| Some(then) < now);
        let modified = response.field("Last-Modified").filter(is_settled);
        Self { len, etag: etag.map(Into::into), modified: modified.map(Into::into) }
    }

    /// What tells this edition from others of its length.
    pub fn validator(&self) -> Option<&str> {
        self.etag.as_deref().or(self.modified.as_deref())
    }

    fn is_same_as(&self, later: &Self) -> bool {
        self.len == later.len
            && match (&self.etag, &self.modified) {
                (Some(_), _) => self.etag == later.etag,
                (None, Some(_)) => self.modified == later.modified,
                (None, None) => true,
            }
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
