//! One stored response, as the workers share it. A revalidation makes a new one on the same body.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use pagepass_http::caching::{self, Policy};
use pagepass_http::{Field, Status};

use super::folder::Folder;
use super::index::{BodyId, Key, on_disk};
use super::object::{Object, Version};
use super::record::{self, Meta, Place};
use crate::cmd::serve::body::{Content, GrowingFile, Identity, OpenFile};
use crate::cmd::serve::response::Fields;
use crate::cmd::serve::root::Storage;

/// The most ranges that a record lists. Any more are fetched again after a restart.
const MOST_RANGES: usize = 4096;

pub struct Entry {
    pub key: Key,
    pub meta: Meta,
    pub policy: Policy,
    /// The lines of `meta`, ready to be sent.
    pub fields: Arc<Fields>,
    /// As [`caching::vary`] gives them.
    pub vary: Arc<[u8]>,
    pub body: Stored,
    /// The second in which the index was last told of a hit.
    pub(super) touched: AtomicU64,
}

#[derive(Clone)]
pub enum Stored {
    Inline(Arc<[u8]>),
    /// Complete and synced.
    File(BodyId, Arc<OpenFile>),
    Growing(Arc<Object>),
}

/// The key of the variant that `fields` select among those that vary by `names`, and their digest.
pub fn select(base: Key, names: &[u8], fields: &[Field<'_>]) -> (Key, [u8; 32]) {
    if names.is_empty() {
        return (base.base(), [0; 32]);
    }
    let digest = *blake3::hash(&caching::selector(names, fields)).as_bytes();
    let of_names = (xxhash_rust::xxh3::xxh3_64(names) as u8).max(1);
    let variant = u32::from_be_bytes([of_names, digest[0], digest[1], digest[2]]);
    (Key { variant, ..base }, digest)
}

impl Entry {
    pub(super) fn new(key: Key, meta: Meta, body: Stored) -> Arc<Self> {
        Arc::new(Self {
            key,
            policy: Policy::of(&meta.lines, meta.birth),
            fields: Arc::new(Fields::new(meta.lines.clone())),
            vary: caching::vary(&meta.lines).into(),
            meta,
            body,
            touched: AtomicU64::new(0),
        })
    }

    /// Fails unless the record is whole and its body has what it says. Blocks.
    pub(super) fn load(folder: &Folder, key: Key) -> io::Result<Arc<Self>> {
        let torn = || io::Error::from(io::ErrorKind::InvalidData);
        let bytes = folder.read_record(key)?;
        let (meta, place) = record::decode(&bytes).ok_or_else(torn)?;
        let (id, size, ranges) = match place {
            Place::Inline(bytes) => return Ok(Self::new(key, meta, Stored::Inline(bytes.into()))),
            Place::File { id, size, ranges } => (id, size, ranges),
        };
        let is_complete = size == 0 || ranges.first() == Some(&(0..size));
        let file = folder.open_body(key, id, !is_complete)?;
        let status = file.metadata()?;
        if !(ranges.last().map_or(0, |last| last.end)..=size).contains(&status.len()) {
            return Err(torn());
        }
        let body = if is_complete {
            let storage = Storage::learn(&file);
            Stored::File(id, Arc::new(OpenFile::new(file.into(), storage, Identity::from(&status))))
        } else {
            let file = GrowingFile::new(Arc::new(OpenFile::growing(file.into())?));
            ranges.into_iter().for_each(|range| file.publish(range));
            Stored::Growing(Object::new(key, id, file, Some(size), &meta.lines))
        };
        Ok(Self::new(key, meta, body))
    }

    /// Its record, unless what is on the disk would be of no use after a restart.
    pub(super) fn record(&self) -> Option<Vec<u8>> {
        let (id, size) = (self.body_id(), self.size()?);
        let place = match &self.body {
            Stored::Inline(bytes) => Place::Inline(bytes),
            Stored::File(..) => Place::File {
                id,
                size,
                ranges: (size > 0).then_some(0..size).into_iter().collect(),
            },
            Stored::Growing(object) => {
                let mut ranges = object.synced();
                ranges.truncate(MOST_RANGES);
                let is_complete = size == 0 || ranges.first() == Some(&(0..size));
                let is_useful = is_complete || (object.version.is_some() && !ranges.is_empty());
                is_useful.then_some(Place::File { id, size, ranges })?
            }
        };
        Some(record::encode(&self.meta, &place))
    }

    pub fn status(&self) -> Status {
        Status(self.meta.status)
    }

    pub fn age(&self, now: u64) -> u64 {
        now.saturating_sub(self.meta.birth)
    }

    pub fn field(&self, name: &str) -> Option<&[u8]> {
        caching::value(&self.meta.lines, name)
    }

    /// `None` while a body of unstated length arrives.
    pub fn size(&self) -> Option<u64> {
        match &self.body {
            Stored::Inline(bytes) => Some(bytes.len() as u64),
            Stored::File(_, file) => Some(file.size()),
            Stored::Growing(object) => object.size(),
        }
    }

    pub(super) fn version(&self) -> Option<Version> {
        match self.object() {
            Some(object) => object.version.clone(),
            None => Version::of(&self.meta.lines, self.size()),
        }
    }

    pub fn object(&self) -> Option<&Arc<Object>> {
        if let Stored::Growing(object) = &self.body { Some(object) } else { None }
    }

    /// The first run of `range` that is not there to be sent.
    pub fn first_gap(&self, range: Range<u64>) -> Option<Range<u64>> {
        self.object()?.file.first_gap(range)
    }

    /// Only the ranges that have no [gap](Self::first_gap) may be sent from it.
    pub fn content(&self) -> Content {
        match &self.body {
            Stored::Inline(bytes) => Content::Memory(Arc::clone(bytes)),
            Stored::File(_, file) => Content::File(Arc::clone(file)),
            Stored::Growing(object) => Content::File(Arc::clone(object.file.file())),
        }
    }

    pub(super) fn body_id(&self) -> BodyId {
        match &self.body {
            Stored::Inline(_) => 0,
            Stored::File(id, _) => *id,
            Stored::Growing(object) => object.id,
        }
    }

    /// The room that it takes on the disk, with `more` bytes that are about to be written.
    pub(super) fn room(&self, more: u64) -> u64 {
        let record = (self.meta.name.len() + self.meta.lines.len() + 128) as u64;
        match &self.body {
            Stored::Inline(bytes) => on_disk(record + bytes.len() as u64),
            Stored::File(_, file) => on_disk(record) + on_disk(file.size()),
            Stored::Growing(object) => on_disk(record) + on_disk(object.file.held() + more),
        }
    }

    /// Whether it answers a request for `name` that has `fields`.
    pub(super) fn answers(&self, name: &[u8], fields: &[Field<'_>]) -> bool {
        self.meta.name == name && select(self.key, &self.vary, fields).1 == self.meta.selector
    }
}
