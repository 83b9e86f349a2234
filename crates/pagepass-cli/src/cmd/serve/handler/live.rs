//! Answering with something that grows: `?follow`, RFC 8673's ranges, and uploads as they arrive.

use std::ops::Range;

use pagepass_http::range::{self, Single, VERY_LARGE};
use pagepass_http::{Known, Method, Status, field, path};

use super::Exchange;
use crate::cmd::serve::body::Body;
use crate::cmd::serve::files::{Node, push_confinement};
use crate::cmd::serve::halt::{Halt, Lane};
use crate::cmd::serve::live::{self, Extent, Form, Opened, Reader, Source};

/// The packets of MPEG-TS. A reader that leaves the choice to us begins at one.
const PACKET: u64 = 188;

/// Where a reader begins.
#[derive(Clone, Copy, PartialEq)]
enum Begin {
    Start,
    At(u64),
    BeforeEnd(u64),
}

impl Begin {
    /// From the value of `?follow`.
    fn parse(value: &[u8]) -> Result<Self, Halt> {
        let begin = match &*value.to_ascii_lowercase() {
            b"" | b"start" | b"true" => Some(Self::Start),
            b"end" => Some(Self::BeforeEnd(0)),
            [b'-', len @ ..] => field::number(len).map(Self::BeforeEnd),
            offset => field::number(offset).map(Self::At),
        };
        begin.ok_or(Halt::Refuse(
            Status::BAD_REQUEST,
            "write ?follow, ?follow=end, ?follow=OFFSET or ?follow=-LENGTH",
        ))
    }

    fn offset(self, extent: &Extent, unit: u64) -> u64 {
        match self {
            Self::At(offset) => offset,
            Self::Start => extent.start.next_multiple_of(unit).min(extent.end),
            Self::BeforeEnd(len) => {
                (extent.end.saturating_sub(len) / unit * unit).max(Self::Start.offset(extent, unit))
            }
        }
    }
}

impl Exchange<'_> {
    /// Answers a GET or HEAD if it is for something that grows, and says whether it was.
    pub(super) fn send_live(&mut self) -> Result<bool, Halt> {
        let (site, path) = (self.site, self.path);
        if site.live.is_none() || path.ends_with(b"/") {
            return Ok(false);
        }
        let asked =
            path::parameter(self.request.query(), "follow").map(Begin::parse).transpose()?;
        let range = self.request.value(Known::Range).and_then(range::single);
        let follows = asked.is_some() || matches!(range, Some(Single::Closed(_, VERY_LARGE)));
        // Before the file, which an upload becomes before it stops being found here.
        let feed = live::arriving(site, path);
        let is_endless = feed.as_ref().is_some_and(|feed| matches!(feed.form, Form::Window(_)));
        // A file that is being replaced is served until its successor is whole.
        let is_wanted = follows
            || is_endless
            || (feed.is_some() && matches!(self.find(path, "")?, Node::Absent(Status::NOT_FOUND)));
        if !is_wanted {
            return Ok(false);
        }
        let Opened { source, is_upload } = match feed {
            Some(feed) => Opened { source: feed, is_upload: !site.trusts_uploads },
            None => {
                self.files.need(Lane::Disk)?;
                let Some(opened) = live::open(site, path)? else { return Ok(false) };
                opened
            }
        };
        let begin = asked.unwrap_or(if is_endless { Begin::BeforeEnd(0) } else { Begin::Start });
        let content_type = site.content_type(path);
        let unit = if content_type == "video/mp2t" { PACKET } else { 1 };
        let range = self.select(&*source, begin, range, unit)?;

        let response = &mut *self.response;
        response.field("Content-Type", &*content_type);
        response.field("ETag", source.tag());
        response.field("Live-Offset", range.start.to_string());
        // Or nginx, in front, would hold bytes back.
        response.field("X-Accel-Buffering", "no");
        if follows || is_endless {
            response.field("Cache-Control", "no-store");
        }
        if is_upload {
            push_confinement(&content_type, &mut response.extra);
        }
        site.headers.push_matching(path, Status::OK, &mut response.extra);
        let delay = site.live.as_ref().map(|live| live.delay).unwrap_or_default();
        response.body = Body::Stream(Box::new(Reader::new(source, range, delay)));
        self.candidate.clear();
        self.candidate.extend_from_slice(path);
        self.attach_if_due(&content_type);
        Ok(true)
    }

    /// Judges the preconditions and the range, sets the status, and returns the bytes to send.
    fn select(
        &mut self,
        source: &dyn Source,
        begin: Begin,
        range: Option<Single>,
        unit: u64,
    ) -> Result<Range<u64>, Halt> {
        let (request, extent) = (self.request, source.extent());
        let from = |first| if first == 0 { extent.start } else { first };
        let is_head = request.method == Method::Head;
        let range = match range {
            // How a client learns what there is so far (RFC 8673, 2.1).
            Some(Single::From(first)) if is_head => Some(from(first)..extent.end),
            // Players send this with every request, and mean nothing by it.
            Some(Single::From(0)) | None => None,
            Some(Single::From(first)) => Some(first..VERY_LARGE + 1),
            Some(Single::Closed(first, last)) if last >= extent.end => {
                Some(from(first)..last.saturating_add(1))
            }
            Some(Single::Closed(first, last)) => Some(first..last + 1),
            Some(Single::Suffix(len)) => {
                Some(extent.end.saturating_sub(len).max(extent.start)..extent.end)
            }
        };
        let is_same = |range: &Range<u64>| {
            request.value(Known::IfRange).is_some_and(|tag| source.continues(tag, range.start))
        };
        let range = range.filter(|range| !request.has(Known::IfRange) || is_same(range));
        let first = range.as_ref().map_or(begin.offset(&extent, unit), |range| range.start);
        // A tag costs reads to check, and a reader has only one.
        let mut tags = request.list(Known::IfMatch).take(4);
        if request.has(Known::IfMatch) && !tags.any(|it| it == b"*" || source.continues(it, first))
        {
            return Err(Halt::Refuse(
                Status::PRECONDITION_FAILED,
                "the file was replaced, truncated or rewritten; begin again",
            ));
        }
        let is_empty = range.as_ref().is_some_and(Range::is_empty);
        if first < extent.oldest || first > extent.end || is_empty {
            range::push_content_range(&mut self.response.extra, None, extent.end);
            let why = match first < extent.oldest {
                true => "that offset has left the stream's window",
                false => "the file does not reach that offset",
            };
            return Err(Halt::Refuse(Status::RANGE_NOT_SATISFIABLE, why));
        }
        let Some(range) = range else { return Ok(first..u64::MAX) };
        self.response.status = Status::PARTIAL_CONTENT;
        let last = if range.end == u64::MAX { range.end } else { range.end - 1 };
        self.response.field("Content-Range", format!("bytes {first}-{last}/*"));
        Ok(range)
    }
}
