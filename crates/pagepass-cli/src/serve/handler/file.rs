//! Answering with a file: its coding, the preconditions, and the ranges.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use pagepass_http::conditional::{self, Verdict};
use pagepass_http::range::{self, Multipart, Ranges, Selection};
use pagepass_http::{Status, coding, field, path};

use super::{Exchange, Halt};
use crate::serve::files::{Document, Variant};
use crate::serve::response::{Body, Queue, unix_time};

impl Exchange<'_> {
    pub(super) fn send(&mut self, document: &Document) -> Result<(), Halt> {
        let on_disk = |coding| document.sibling(coding).is_some();
        let sibling = document
            .has_siblings()
            .then(|| document.sibling(coding::choose(self.request, on_disk)?));
        match sibling.flatten() {
            Some(sibling) => self.send_variant(sibling, &document.content_type),
            None => {
                let compressed = self.compressed(document)?;
                self.send_variant(
                    compressed.as_deref().unwrap_or(&document.plain),
                    &document.content_type,
                )
            }
        }
    }

    fn send_variant(&mut self, variant: &Variant, content_type: &str) -> Result<(), Halt> {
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
        match conditional::selection(request, variant.validators(), size, unix_time()) {
            Selection::Whole => {
                self.response.fields = Some(Arc::clone(&variant.fields));
                self.response.body = variant.body(0, size);
            }
            Selection::One { offset, len } => {
                self.response.status = Status::PARTIAL_CONTENT;
                self.response.fields = Some(Arc::clone(&variant.fields));
                range::push_content_range(
                    &mut self.response.extra,
                    Some(offset..offset + len),
                    size,
                );
                self.response.body = variant.body(offset, len);
            }
            Selection::Many(ranges) => self.send_parts(variant, content_type, ranges),
            Selection::Unsatisfiable => {
                range::push_content_range(&mut self.response.extra, None, size);
                return Err(Halt::Refuse(Status::RANGE_NOT_SATISFIABLE, ""));
            }
        }
        if path::parameter(request.query(), "download").is_some() {
            let name = self.candidate.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            push_disposition(&mut self.response.extra, name);
        }
        Ok(())
    }

    fn send_parts(&mut self, variant: &Variant, content_type: &str, ranges: Ranges<'_>) {
        // SipHash under a secret key, which no client can predict.
        let random = RandomState::new();
        let multipart =
            Multipart::new(u128::from(random.hash_one(0)) << 64 | u128::from(random.hash_one(1)));
        let mut pieces = Box::<Queue>::default();
        for range in ranges.iter() {
            pieces.push_with(|out| {
                multipart.push_part(out, content_type, range.clone(), variant.size())
            });
            variant.body(range.start, range.end - range.start).enqueue(&mut pieces);
        }
        pieces.push_with(|out| multipart.push_end(out));
        self.response.status = Status::PARTIAL_CONTENT;
        self.response.extra.extend_from_slice(variant.untyped_fields());
        multipart.push_content_type(&mut self.response.extra);
        self.response.body = Body::Pieces(pieces);
    }
}

pub(super) fn push_disposition(out: &mut Vec<u8>, name: &[u8]) {
    out.extend_from_slice(b"Content-Disposition: ");
    field::push_attachment(out, name);
    out.extend_from_slice(b"\r\n");
}
