//! Answering with a file: its coding, the preconditions, and the ranges.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;

use pagepass::guard::{CHUNK, Tail};
use pagepass_http::conditional::{self, Verdict};
use pagepass_http::range::{self, Multipart, Ranges, Selection};
use pagepass_http::{Known, Method, Status, field, path};

use super::Exchange;
use crate::base::machine::unix_time;
use crate::cmd::serve::body::{Body, Content, OpenFile, Queue, Segment, Transfer};
use crate::cmd::serve::files::{Document, Files, Variant};
use crate::cmd::serve::halt::{Halt, Lane};
use crate::net::link::Right;

/// How often a file is opened for one request, if it keeps changing before its first byte is sent.
/// An append that is caught half done looks like an overwrite, so a log too may need several.
pub(super) const ATTEMPTS: u8 = 8;
/// After this many, a file that has grown each time is taken for a log.
pub(super) const GROWTHS: u8 = 2;

impl Exchange<'_> {
    pub(super) fn send(&mut self, document: &Document) -> Result<(), Halt> {
        if !self.site.readers.is_empty() && self.candidate != self.path {
            // An index or a page that stands in for the path has rules of its own.
            let file = self.candidate.clone();
            self.authorize(Right::Read, &file)?;
        }
        // Clients cannot decode a slice of a compressed form, nor join it to plain bytes.
        if !document.varies || self.request.has(Known::Range) {
            return self.send_variant(&document.plain, document);
        }
        match document.has_siblings().then(|| self.sibling(document)).transpose()?.flatten() {
            Some(sibling) => self.send_variant(sibling, document),
            None => {
                let compressed = self.compressed(document)?;
                self.send_variant(compressed.as_deref().unwrap_or(&document.plain), document)
            }
        }
    }

    fn send_variant(&mut self, variant: &Variant, document: &Document) -> Result<(), Halt> {
        let (request, size) = (self.request, variant.size());
        match conditional::evaluate(request, Some(variant.validators())) {
            Verdict::Proceed => {}
            Verdict::Failed => return Err(Halt::Refuse(Status::PRECONDITION_FAILED, "")),
            Verdict::NotModified => {
                self.response.status = Status::NOT_MODIFIED;
                self.response.extra.extend_from_slice(variant.repeated_fields());
                return Ok(());
            }
        }
        // The forms of a file share its date, so that cannot say which one the client has part of.
        let now = if document.varies { 0 } else { unix_time() };
        match conditional::selection(request, variant.validators(), size, now) {
            Selection::Whole => {
                self.set_body(variant, 0..size)?;
                self.response.fields = Some(Arc::clone(&variant.fields));
            }
            Selection::One { offset, len } => {
                self.set_body(variant, offset..offset + len)?;
                self.response.status = Status::PARTIAL_CONTENT;
                self.response.fields = Some(Arc::clone(&variant.fields));
                range::push_content_range(
                    &mut self.response.extra,
                    Some(offset..offset + len),
                    size,
                );
            }
            Selection::Many(ranges) => self.send_parts(variant, &document.content_type, ranges)?,
            Selection::Unsatisfiable => {
                range::push_content_range(&mut self.response.extra, None, size);
                return Err(Halt::Refuse(Status::RANGE_NOT_SATISFIABLE, ""));
            }
        }
        self.attach_if_due(&document.content_type);
        Ok(())
    }

    /// Has a browser save the candidate rather than show it, if it was asked to or must.
    pub(super) fn attach_if_due(&mut self, content_type: &str) {
        // A page could pass its own address on, and with it the link to all of its folder.
        let would_tell =
            self.requester.visitor.link.as_ref().is_some_and(|link| link.is_for_folder())
                && ["html", "xml"].iter().any(|kind| content_type.contains(kind));
        if would_tell || path::parameter(self.request.query(), "download").is_some() {
            let name = self.candidate.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            push_disposition(&mut self.response.extra, name);
        }
    }

    fn send_parts(
        &mut self,
        variant: &Variant,
        content_type: &str,
        ranges: Ranges<'_>,
    ) -> Result<(), Halt> {
        // SipHash under a secret key, which no client can predict.
        let random = RandomState::new();
        let multipart =
            Multipart::new(u128::from(random.hash_one(0)) << 64 | u128::from(random.hash_one(1)));
        let mut segments: Vec<Segment> = ranges.iter().map(|range| (Vec::new(), range)).collect();
        for (text, range) in &mut segments {
            multipart.push_part(text, content_type, range.clone(), variant.size());
        }
        let mut end = Vec::new();
        multipart.push_end(&mut end);
        segments.push((end, 0..0));
        self.response.body = match self
            .fixed(&variant.content, ranges.iter().map(|range| range.end - range.start).sum())
        {
            Ok(content) => {
                let mut pieces = Box::<Queue>::default();
                for (text, range) in segments {
                    pieces.push_bytes(&text);
                    content.body(range.start, range.end - range.start).enqueue(&mut pieces);
                }
                Body::Pieces(pieces)
            }
            Err(file) => self.guarded(file, segments)?,
        };
        self.response.status = Status::PARTIAL_CONTENT;
        self.response.extra.extend_from_slice(variant.untyped_fields());
        multipart.push_content_type(&mut self.response.extra);
        Ok(())
    }

    pub(super) fn set_body(&mut self, variant: &Variant, range: Range<u64>) -> Result<(), Halt> {
        let len = range.end - range.start;
        self.response.body = match self.fixed(&variant.content, len) {
            Ok(content) => content.body(range.start, len),
            Err(file) => self.guarded(file, vec![(Vec::new(), range)])?,
        };
        Ok(())
    }

    /// Content that cannot change while `len` bytes of it are sent, or else the file to guard.
    fn fixed<'a>(
        &self,
        content: &'a Content,
        len: u64,
    ) -> Result<Cow<'a, Content>, &'a Arc<OpenFile>> {
        match (content, &self.files) {
            _ if self.site.immutable || len == 0 || self.request.method == Method::Head => {
                Ok(Cow::Borrowed(content))
            }
            (Content::Memory(_), _) => Ok(Cow::Borrowed(content)),
            (Content::File(file), Files::Cached(_, now)) => {
                file.snapshot(len, self.requester.secure, *now).map(Cow::Owned).ok_or(file)
            }
            (Content::File(file), Files::Blocking(_)) => Err(file),
        }
    }

    /// How a guarded body ends; `None` if this site's files need no guard.
    pub(super) fn tail(&self) -> Option<Tail> {
        (!self.site.immutable).then_some(if self.requester.secure {
            Tail::LastByte
        } else {
            Tail::Short
        })
    }

    fn guarded(&mut self, file: &Arc<OpenFile>, segments: Vec<Segment>) -> Result<Body, Halt> {
        let (failures, is_plain) = (self.requester.failed_attempts, segments.len() == 1);
        let (may_grow, is_last) = (failures >= GROWTHS, failures + 1 >= ATTEMPTS);
        let is_wanted =
            || self.requester.presence.as_ref().is_none_or(|presence| !presence.is_closed());
        // A small body is read whole, so that it leaves with its head.
        let is_small = is_plain && segments[0].1.end - segments[0].1.start <= CHUNK as u64;
        let tail = if is_small { Some(Tail::ALL) } else { self.tail() };
        let begun = Transfer::new(Arc::clone(file), segments, tail, self.candidate).and_then(
            |mut transfer| {
                Ok(transfer.begin(self.files.patience(), may_grow, is_wanted)?.then_some(transfer))
            },
        );
        match begun {
            Ok(Some(transfer)) => Ok(match transfer.as_memory() {
                Some(bytes) => Body::Memory(Arc::clone(&bytes), 0..bytes.len()),
                None => Body::Stream(Box::new(transfer)),
            }),
            Ok(None) => Err(Halt::WouldBlock(Lane::Disk)),
            Err(error) if error.raw_os_error().is_some() => {
                Err(Halt::Refuse(Status::INTERNAL_SERVER_ERROR, "the file cannot be read"))
            }
            Err(_) if is_last => Err(Halt::Refuse(
                Status::SERVICE_UNAVAILABLE,
                "the file is being rewritten; try again",
            )),
            Err(_) => {
                self.requester.failed_attempts += 1;
                Err(Halt::WouldBlock(Lane::Disk))
            }
        }
    }
}

pub(super) fn push_disposition(out: &mut Vec<u8>, name: &[u8]) {
    out.extend_from_slice(b"Content-Disposition: ");
    field::push_attachment(out, name);
    out.extend_from_slice(b"\r\n");
}
