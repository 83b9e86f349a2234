//! One form of one version of a file: its bytes, its validators, and its rendered fields.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use pagepass_http::coding::Coding;
use pagepass_http::conditional::Validators;
use pagepass_http::field;

use crate::cmd::serve::body::{Content, Identity};
use crate::cmd::serve::response::Fields;

/// One form of a document.
#[derive(Clone)]
pub struct Variant {
    /// What a 304 repeats, then the rest, with `Content-Type` last.
    pub fields: Arc<Fields>,
    pub content: Content,
    pub identity: Identity,
    /// For a precompressed sibling: whether it decodes to its file, once that is known for good.
    pub is_true: OnceLock<bool>,
    /// Where in the fields it is.
    etag: Range<usize>,
    modified: u64,
    repeated_len: usize,
    untyped_len: usize,
}

impl Variant {
    /// `coded` names the coding and the plain file of a compressed form. `more` appends further fields that a 304 must repeat.
    pub(super) fn render(
        content: Content,
        identity: Identity,
        coded: Option<(Coding, Identity)>,
        content_type: &str,
        more: impl FnOnce(&mut Vec<u8>),
    ) -> Self {
        let plain = coded.map_or(identity, |(_, plain)| plain);
        let (etag, modified) = (plain.etag(None), plain.last_modified());
        let mut text = Vec::with_capacity(256);
        match coded {
            // It starts like the plain form's, so that a PUT can tell which version it stands for.
            Some((coding, _)) => field::push(
                &mut text,
                "ETag",
                [&etag[..17], b"-", &identity.etag(Some(coding))[1..]].concat(),
            ),
            None => field::push(&mut text, "ETag", etag),
        }
        let etag = "ETag: ".len()..text.len() - "\r\n".len();
        more(&mut text);
        let repeated_len = text.len();
        field::push_date(&mut text, "Last-Modified", modified);
        match coded {
            Some((coding, _)) => field::push(&mut text, "Content-Encoding", coding.name()),
            None => field::push(&mut text, "Accept-Ranges", "bytes"),
        }
        let untyped_len = text.len();
        field::push(&mut text, "Content-Type", content_type);
        Self {
            fields: Arc::new(Fields::new(text)),
            content,
            identity,
            is_true: OnceLock::new(),
            etag,
            modified,
            repeated_len,
            untyped_len,
        }
    }

    /// This plain variant's twin that holds `bytes`, its content in `coding`.
    pub fn encoded(&self, coding: Coding, bytes: Arc<[u8]>, content_type: &str) -> Self {
        let after_etag =
            self.repeated_fields().splitn(2, |&byte| byte == b'\n').nth(1).unwrap_or_default();
        let mut identity = self.identity;
        identity.size = bytes.len() as u64;
        Self::render(
            Content::Memory(bytes),
            identity,
            Some((coding, self.identity)),
            content_type,
            |text| text.extend(after_etag),
        )
    }

    pub fn size(&self) -> u64 {
        self.identity.size
    }

    pub fn validators(&self) -> Validators<'_> {
        Validators { etag: &self.fields.text[self.etag.clone()], modified: self.modified }
    }

    /// The fields of a 304.
    pub fn repeated_fields(&self) -> &[u8] {
        &self.fields.text[..self.repeated_len]
    }

    /// All fields but `Content-Type`.
    pub fn untyped_fields(&self) -> &[u8] {
        &self.fields.text[..self.untyped_len]
    }
}
