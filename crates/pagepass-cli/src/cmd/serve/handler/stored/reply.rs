//! Making a response of a stored entry: conditions, ranges, `Age` and `Cache-Status`.

use std::ops::Range;
use std::sync::Arc;

use pagepass_http::caching::{self, is_among};
use pagepass_http::conditional::{self, Validators, Verdict};
use pagepass_http::range::{self, Multipart, Selection};
use pagepass_http::{Known, Method, Status, field};

use super::Visit;
use crate::cmd::serve::body::{Body, Content, Queue};
use crate::cmd::serve::files::Files;
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::handler::Exchange;
use crate::cmd::serve::stats::StoreResult;
use crate::cmd::serve::store::{Entry, Reader, Stored};

const CONDITIONS: [Known; 5] = [
    Known::Range,
    Known::IfNoneMatch,
    Known::IfModifiedSince,
    Known::IfMatch,
    Known::IfUnmodifiedSince,
];

/// What a request gets of an entry.
pub enum Part {
    /// Up to `u64::MAX` while the size is unknown.
    Whole(u64),
    /// HEAD.
    Described(u64),
    Range(Range<u64>),
    /// All of them are there.
    Ranges(Vec<Range<u64>>),
    NotModified,
    Unsatisfiable,
}

impl Part {
    pub fn first_gap(&self, entry: &Entry) -> Option<Range<u64>> {
        match self {
            Self::Whole(size) => entry.first_gap(0..*size),
            Self::Range(range) => entry.first_gap(range.clone()),
            _ => None,
        }
    }
}

impl Exchange<'_> {
    /// `None` if only the origin can answer.
    pub(super) fn part_of(&self, entry: &Entry) -> Option<Part> {
        let (request, size) = (self.request, entry.size());
        let whole = if request.method == Method::Head { Part::Described } else { Part::Whole };
        let whole = whole(size.unwrap_or(u64::MAX));
        if entry.status() != Status::OK || !CONDITIONS.iter().any(|&known| request.has(known)) {
            return Some(whole);
        }
        // No field can hold this tag.
        let etag = entry.field("etag").unwrap_or(b"\0");
        let date = entry.policy.date;
        let current = Validators { etag, modified: entry.policy.modified.unwrap_or(date) };
        let is_weak = etag.starts_with(b"W/");
        match conditional::evaluate(request, Some(current)) {
            Verdict::Failed => return None,
            _ if is_weak && request.has(Known::IfMatch) => return None,
            Verdict::NotModified => return Some(Part::NotModified),
            Verdict::Proceed => {}
        }
        let Some(size) = size.filter(|_| !(is_weak && request.has(Known::IfRange))) else {
            return Some(whole);
        };
        Some(match conditional::selection(request, current, size, date) {
            Selection::Whole => whole,
            Selection::Unsatisfiable => Part::Unsatisfiable,
            Selection::One { offset, .. }
                if entry.object().is_some_and(|it| it.is_out_of_reach(offset)) =>
            {
                return None;
            }
            Selection::One { offset, len } => Part::Range(offset..offset + len),
            Selection::Many(ranges) if ranges.iter().any(|it| entry.first_gap(it).is_some()) => {
                return None;
            }
            Selection::Many(ranges) => Part::Ranges(ranges.iter().collect()),
        })
    }

    /// `fetched` is the origin's status, if it was asked for this request.
    pub(super) fn send_stored(
        &mut self,
        visit: Visit<'_>,
        entry: &Entry,
        part: Part,
        result: StoreResult,
        fetched: Option<Status>,
    ) -> Result<(), Halt> {
        let (lines, size) = (&entry.meta.lines, entry.size().unwrap_or(0));
        let (status, body) = match part {
            Part::Whole(size) | Part::Described(size) => {
                match self.site.headers.0.is_empty() {
                    true => self.response.fields = Some(Arc::clone(&entry.fields)),
                    // The rules must see them.
                    false => self.response.extra.extend_from_slice(lines),
                }
                (entry.status(), self.stored_body(visit, entry, 0..size)?)
            }
            Part::Range(range) => {
                self.push_stored_but(lines, &["content-range", "content-digest", "content-md5"]);
                range::push_content_range(&mut self.response.extra, Some(range.clone()), size);
                (Status::PARTIAL_CONTENT, self.stored_body(visit, entry, range)?)
            }
            Part::Ranges(ranges) => {
                self.push_stored_but(
                    lines,
                    &["content-range", "content-digest", "content-md5", "content-type"],
                );
                (Status::PARTIAL_CONTENT, self.stored_parts(entry, ranges, size))
            }
            Part::NotModified => {
                self.push_stored_but(
                    lines,
                    &["content-type", "content-encoding", "content-language"],
                );
                (Status::NOT_MODIFIED, Body::Empty)
            }
            Part::Unsatisfiable => {
                caching::push_lines(&mut self.response.extra, lines, |name| {
                    is_among(name, &["date"])
                });
                range::push_content_range(&mut self.response.extra, None, size);
                (Status::RANGE_NOT_SATISFIABLE, Body::Empty)
            }
        };
        let response = &mut *self.response;
        (response.status, response.has_date) = (status, true);
        response.body = if status.has_content() { body } else { Body::Empty };
        let (age, out) = (entry.age(visit.now), &mut response.extra);
        if age > 0 || fetched.is_none() {
            field::push_number(out, "Age", age);
        }
        let lifetime = entry.policy.lifetime(entry.status(), || visit.rules.lifetime(self.path));
        push_status(out, result, fetched, lifetime as i64 - age as i64);
        // Other statuses get the rules later.
        let is_ruled_here =
            matches!(status, Status::OK | Status::PARTIAL_CONTENT | Status::NOT_MODIFIED);
        if is_ruled_here && !self.site.headers.0.is_empty() {
            self.site.headers.push_matching(self.path, status, out);
        }
        self.requester.facts.store = Some(result);
        Ok(())
    }

    fn push_stored_but(&mut self, lines: &[u8], left_out: &[&str]) {
        caching::push_lines(&mut self.response.extra, lines, |name| !is_among(name, left_out));
    }

    fn stored_body(
        &mut self,
        visit: Visit<'_>,
        entry: &Entry,
        range: Range<u64>,
    ) -> Result<Body, Halt> {
        let len = range.end - range.start;
        let content = match (&entry.body, &self.files) {
            (Stored::Growing(object), _) if entry.first_gap(range.clone()).is_some() => {
                let looped = Halt::Refuse(Status::BAD_GATEWAY, "");
                let forward = self.prepare(visit.proxy)?.ok_or(looped)?;
                let source = self.source(visit, &forward).0;
                return Ok(Body::Stream(Box::new(Reader::new(visit.store, source, object, range))));
            }
            (Stored::File(_, file), Files::Cached(_, now))
                if self.request.method == Method::Get && !self.settings.method_is_forced =>
            {
                file.snapshot(len, self.requester.secure, *now)
                    .unwrap_or_else(|| Content::File(Arc::clone(file)))
            }
            _ => entry.content(),
        };
        Ok(if len == 0 { Body::Empty } else { content.body(range.start, len) })
    }

    fn stored_parts(&mut self, entry: &Entry, ranges: Vec<Range<u64>>, size: u64) -> Body {
        let (multipart, content) = (Multipart::new(fastrand::u128(..)), entry.content());
        let kind = String::from_utf8_lossy(
            entry.field("content-type").unwrap_or(b"application/octet-stream"),
        );
        let mut pieces = Box::<Queue>::default();
        for range in ranges {
            pieces.push_with(|out| multipart.push_part(out, &kind, range.clone(), size));
            content.body(range.start, range.end - range.start).enqueue(&mut pieces);
        }
        pieces.push_with(|out| multipart.push_end(out));
        multipart.push_content_type(&mut self.response.extra);
        Body::Pieces(pieces)
    }
}

/// RFC 9211.
fn push_status(out: &mut Vec<u8>, result: StoreResult, fetched: Option<Status>, ttl: i64) {
    let mut digits = itoa::Buffer::new();
    out.extend_from_slice(b"Cache-Status: pagepass; ");
    out.extend_from_slice(match result {
        StoreResult::Stale if fetched.is_some() => b"fwd=stale",
        StoreResult::Hit | StoreResult::Stale => b"hit",
        StoreResult::Collapsed => b"fwd=miss; collapsed",
        StoreResult::Revalidated => b"fwd=stale",
        StoreResult::Partial => b"fwd=partial",
        StoreResult::Miss | StoreResult::Pass => b"fwd=miss; stored",
    });
    if let Some(status) = fetched {
        out.extend_from_slice(b"; fwd-status=");
        out.extend_from_slice(digits.format(status.0).as_bytes());
    }
    out.extend_from_slice(b"; ttl=");
    out.extend_from_slice(digits.format(ttl).as_bytes());
    out.extend_from_slice(b"\r\n");
}
