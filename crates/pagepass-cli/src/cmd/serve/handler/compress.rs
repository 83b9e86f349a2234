//! Compressing text that has no precompressed sibling: once for all workers, off the loops.

use std::io::{self, Write};
use std::sync::Arc;

use pagepass_http::coding::{self, Coding};
use pagepass_http::mime;

use super::Exchange;
use crate::cmd::serve::body::Content;
use crate::cmd::serve::files::compressed::{Key, KeyRef};
use crate::cmd::serve::files::{Document, Variant};
use crate::cmd::serve::halt::{Halt, Lane};

/// Below this, the saving is less than the added field.
const SMALLEST: u64 = 256;
/// Above this, the first client would wait for seconds. Precompress such a file instead.
const LARGEST: u64 = 16 << 20;
/// The best sizes before each coder's time climbs steeply.
const BROTLI_QUALITY: u32 = 6;
const GZIP_LEVEL: u32 = 6;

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
