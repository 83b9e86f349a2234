//! One form of one version of a file: its bytes, its validators, and its rendered fields.

use std::sync::Arc;

use pagepass_http::coding::Coding;
use pagepass_http::conditional::Validators;
use pagepass_http::field;
use rustix::fs::Stat;

use super::open_file::OpenFile;
use crate::serve::response::{Body, Fields, unix_time};

/// One form of a document.
#[derive(Clone)]
pub struct Variant {
    /// What a 304 repeats, then the rest, with `Content-Type` last.
    pub fields: Arc<Fields>,
    pub content: Content,
    pub(super) identity: Identity,
    etag: [u8; 18],
    modified: u64,
    repeated_len: usize,
    untyped_len: usize,
}

#[derive(Clone)]
pub enum Content {
    Memory(Arc<[u8]>),
    File(Arc<OpenFile>),
}

/// One version of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub size: u64,
    pub modified: (i64, u32),
    /// Unlike the mtime it cannot be set, so a file swapped for a look-alike still differs.
    changed: (i64, u32),
    inode: u64,
}

impl Identity {
    // The fields' types differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    pub fn of(status: &Stat) -> Self {
        Self {
            size: status.st_size as u64,
            modified: (status.st_mtime as i64, status.st_mtime_nsec as u32),
            changed: (status.st_ctime as i64, status.st_ctime_nsec as u32),
            inode: status.st_ino as u64,
        }
    }

    /// A hash, so that it gives no inode number away. Clients store it, so it must never change.
    pub fn etag(&self, coding: Option<Coding>) -> [u8; 18] {
        let nanos = |(seconds, nanos): (i64, u32)| {
            (seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(nanos.into())
        };
        let coding = coding.map_or(0, |coding| coding as u64 + 1);
        let words = [self.inode, self.size, nanos(self.modified), nanos(self.changed), coding];
        // Each step is a bijection, so versions that differ in one word never share a tag.
        let hash = words.into_iter().fold(0_u64, |hash, word| {
            let mixed = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ mixed >> 32
        });
        std::array::from_fn(|at| match at {
            0 | 17 => b'"',
            _ => b"0123456789abcdef"[(hash >> (4 * (16 - at))) as usize & 15],
        })
    }

    /// For `Last-Modified`, which may not lie in the future (RFC 9110, 8.8.2.1).
    pub fn last_modified(&self) -> u64 {
        u64::try_from(self.modified.0).unwrap_or(0).min(unix_time())
    }
}

impl Variant {
    /// `more` appends further fields that a 304 must repeat.
    pub(super) fn render(
        content: Content,
        identity: Identity,
        coding: Option<Coding>,
        content_type: &str,
        more: impl FnOnce(&mut Vec<u8>),
    ) -> Self {
        let (etag, modified) = (identity.etag(coding), identity.last_modified());
        let mut text = Vec::with_capacity(256);
        field::push(&mut text, "ETag", etag);
        more(&mut text);
        let repeated_len = text.len();
        field::push_date(&mut text, "Last-Modified", modified);
        field::push(&mut text, "Accept-Ranges", "bytes");
        if let Some(coding) = coding {
            field::push(&mut text, "Content-Encoding", coding.name());
        }
        let untyped_len = text.len();
        field::push(&mut text, "Content-Type", content_type);
        Self {
            fields: Arc::new(Fields::new(text)),
            content,
            identity,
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
        let identity = Identity { size: bytes.len() as u64, ..self.identity };
        Self::render(Content::Memory(bytes), identity, Some(coding), content_type, |text| {
            text.extend(after_etag)
        })
    }

    pub fn size(&self) -> u64 {
        self.identity.size
    }

    pub fn validators(&self) -> Validators<'_> {
        Validators { etag: &self.etag, modified: self.modified }
    }

    /// The fields of a 304.
    pub fn repeated_fields(&self) -> &[u8] {
        &self.fields.text[..self.repeated_len]
    }

    /// All fields but `Content-Type`.
    pub fn untyped_fields(&self) -> &[u8] {
        &self.fields.text[..self.untyped_len]
    }

    pub fn body(&self, offset: u64, len: u64) -> Body {
        match &self.content {
            Content::Memory(bytes) => {
                Body::Memory(Arc::clone(bytes), offset as usize..(offset + len) as usize)
            }
            Content::File(file) => Body::File(Arc::clone(file), offset, len),
        }
    }
}
