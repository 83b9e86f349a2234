//! One form of one version of a file: its bytes, its validators, and its rendered fields.

use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use pagepass_http::coding::Coding;
use pagepass_http::conditional::Validators;
use pagepass_http::field;
use rustix::fs::Stat;

use super::open_file::OpenFile;
use crate::cmd::serve::response::{Body, Fields, unix_time};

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

#[derive(Clone)]
pub enum Content {
    Memory(Arc<[u8]>),
    File(Arc<OpenFile>),
}

/// One version of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    /// Whether the file changed so lately that a write may be under way, or may come and leave its
    /// times as they are.
    pub fn is_new(&self) -> bool {
        self.modified.0.abs_diff(unix_time() as i64) <= 2
    }

    /// For `Last-Modified`, which may not lie in the future (RFC 9110, 8.8.2.1).
    pub fn last_modified(&self) -> u64 {
        u64::try_from(self.modified.0).unwrap_or(0).min(unix_time())
    }
}

impl From<&std::fs::Metadata> for Identity {
    fn from(metadata: &std::fs::Metadata) -> Self {
        Self {
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
            changed: (metadata.ctime(), metadata.ctime_nsec() as u32),
            inode: metadata.ino(),
        }
    }
}

impl Content {
    /// A body that nothing guards.
    pub fn body(&self, offset: u64, len: u64) -> Body {
        match self {
            Self::Memory(bytes) => {
                Body::Memory(Arc::clone(bytes), offset as usize..(offset + len) as usize)
            }
            Self::File(file) => Body::File(Arc::clone(file), offset, len),
        }
    }

    /// Reads it from the start, which blocks. Ask [`is_unchanged`](Self::is_unchanged) afterwards.
    pub fn reader(&self) -> Box<dyn Read + '_> {
        struct At<'a>(&'a OpenFile, u64);
        impl Read for At<'_> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let len = rustix::io::pread(self.0, buffer, self.1)?;
                self.1 += len as u64;
                Ok(len)
            }
        }
        match self {
            Self::Memory(bytes) => Box::new(&bytes[..]),
            Self::File(file) => Box::new(At(file, 0)),
        }
    }

    pub fn is_unchanged(&self) -> io::Result<bool> {
        if let Self::File(file) = self { file.is_unchanged() } else { Ok(true) }
    }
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
        let identity = Identity { size: bytes.len() as u64, ..self.identity };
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
