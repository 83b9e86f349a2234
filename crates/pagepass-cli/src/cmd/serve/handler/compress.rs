//! Compressing text that has no precompressed sibling: once for all workers, off the loops.

use std::io::{self, Write};
use std::sync::Arc;

use pagepass_http::coding::{self, Coding};
use pagepass_http::mime;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, OptionsBuilder, Weighter};

use super::{Exchange, Halt};
use crate::cmd::serve::files::{Content, Document, Lane, Variant};

/// Below this, the saving is less than the added field.
const SMALLEST: u64 = 256;
/// Above this, the first client would wait for seconds. Precompress such a file instead.
const LARGEST: u64 = 16 << 20;
/// The best sizes before each coder's time climbs steeply.
const BROTLI_QUALITY: u32 = 6;
const GZIP_LEVEL: u32 = 6;

/// Compressed files by their plain form's fields. Those hold its ETag, so an entry cannot be
/// stale; one that nobody asks for any more ages out. `None` marks a file that does not shrink.
pub struct Compressed(Cache<Key, Option<Arc<Variant>>, BySize>);

#[derive(Clone, Hash, PartialEq, Eq)]
struct Key(usize, Box<[u8]>);

#[derive(Hash)]
struct KeyRef<'a>(usize, &'a [u8]);

impl Equivalent<Key> for KeyRef<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        self.0 == key.0 && *self.1 == *key.1
    }
}

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Option<Arc<Variant>>> for BySize {
    fn weight(&self, key: &Key, variant: &Option<Arc<Variant>>) -> u64 {
        512 + 2 * key.1.len() as u64 + variant.as_ref().map_or(0, |variant| variant.size())
    }
}

impl Compressed {
    pub fn new(bytes: u64) -> Self {
        // One shard, so that any file up to nearly the whole size fits.
        let mut options = OptionsBuilder::new();
        options
            .shards(1)
            .weight_capacity(bytes)
            .estimated_items_capacity((bytes >> 14).clamp(1, 1 << 16) as usize);
        let options = options.build().expect("both capacities are set");
        Self(Cache::with_options(options, BySize, Default::default(), DefaultLifecycle::default()))
    }
}

impl Exchange<'_> {
    /// The compressed form to send, if there should be one.
    pub(super) fn compressed(&self, document: &Document) -> Result<Option<Arc<Variant>>, Halt> {
        let (cache, plain) = (&self.settings.compressed.0, &document.plain);
        // What could not stay in the cache would be compressed for every request.
        let wanted = self.site.compress
            && (SMALLEST..=LARGEST.min(cache.capacity() / 2)).contains(&plain.size())
            && mime::is_compressible(&document.content_type);
        let coding = wanted.then(|| coding::choose(self.request, |coding| coding != Coding::Zstd));
        let Some(coding) = coding.flatten() else { return Ok(None) };
        if let Some(known) = cache.get(&KeyRef(coding as usize, &plain.fields.text)) {
            return Ok(known);
        }
        self.files.need(Lane::Compute)?;
        let made =
            cache.get_or_insert_with(&Key(coding as usize, plain.fields.text[..].into()), || {
                let bytes = encode(&read(plain)?, coding)?;
                let shrank = (bytes.len() as u64) < plain.size();
                io::Result::Ok(
                    shrank.then(|| {
                        Arc::new(plain.encoded(coding, bytes.into(), &document.content_type))
                    }),
                )
            });
        // If the file cannot be read, sending it plain reports that.
        Ok(made.unwrap_or(None))
    }
}

fn read(plain: &Variant) -> io::Result<Vec<u8>> {
    match &plain.content {
        Content::Memory(bytes) => Ok(bytes.to_vec()),
        Content::File(file) => file.read_whole(),
    }
}

fn encode(bytes: &[u8], coding: Coding) -> io::Result<Vec<u8>> {
    if coding == Coding::Brotli {
        let mut encoder = brotli::CompressorWriter::new(Vec::new(), 64 << 10, BROTLI_QUALITY, 22);
        encoder.write_all(bytes)?;
        return Ok(encoder.into_inner());
    }
    let mut encoder =
        flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::new(GZIP_LEVEL));
    encoder.write_all(bytes)?;
    encoder.finish()
}
