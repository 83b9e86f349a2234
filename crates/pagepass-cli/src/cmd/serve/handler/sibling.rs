//! Showing that a precompressed sibling decodes to its file, before it is sent in the file's place.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::LazyLock;

use pagepass_http::coding::{self, Coding};
use quick_cache::sync::Cache;

use super::Exchange;
use crate::cmd::serve::body::Identity;
use crate::cmd::serve::files::{Document, Variant};
use crate::cmd::serve::halt::{Halt, Lane};

const BUFFER: usize = 64 << 10;
/// Browsers refuse a Zstandard stream that needs a larger window (RFC 9659).
const ZSTD_WINDOW: u64 = 8 << 20;

/// By the versions of the file and of its sibling. The flag is set while either is so new that it
/// could change again under the same times, so that the check is made once more afterwards.
static VERDICTS: LazyLock<Cache<(Identity, Identity, bool), bool>> =
    LazyLock::new(|| Cache::new(1 << 16));

impl Exchange<'_> {
    /// The true sibling that the client likes best.
    pub(super) fn sibling<'a>(&self, document: &'a Document) -> Result<Option<&'a Variant>, Halt> {
        let mut offered = Coding::ALL.map(|coding| document.sibling(coding));
        while let Some(coding) =
            coding::choose(self.request, |coding| offered[coding as usize].is_some())
        {
            let sibling = offered[coding as usize].take().expect("it was on offer");
            if self.is_true(&document.plain, sibling, coding)? {
                return Ok(Some(sibling));
            }
        }
        Ok(None)
    }

    fn is_true(&self, plain: &Variant, sibling: &Variant, coding: Coding) -> Result<bool, Halt> {
        if let Some(&verdict) = sibling.is_true.get() {
            return Ok(verdict);
        }
        let is_new = plain.identity.is_new() || sibling.identity.is_new();
        let key = (plain.identity, sibling.identity, is_new);
        let verdict = match VERDICTS.get(&key) {
            Some(verdict) => verdict,
            None => {
                self.files.need(Lane::Compute)?;
                // One that cannot be read now is not sent, and is checked again next time.
                let Ok(verdict) =
                    VERDICTS.get_or_insert_with(&key, || decodes_to(plain, sibling, coding))
                else {
                    return Ok(false);
                };
                verdict
            }
        };
        Ok(if is_new { verdict } else { *sibling.is_true.get_or_init(|| verdict) })
    }
}

/// Stops at the first difference, so a sibling that unpacks to terabytes costs nothing. Blocks.
fn decodes_to(plain: &Variant, sibling: &Variant, coding: Coding) -> io::Result<bool> {
    let mut packed = BufReader::with_capacity(BUFFER, sibling.content.reader());
    let expected = BufReader::with_capacity(BUFFER, plain.content.reader());
    let compared = match coding {
        Coding::Gzip => is_same(flate2::bufread::GzDecoder::new(&mut packed), expected),
        Coding::Brotli => is_same(brotli::Decompressor::new(&mut packed, BUFFER), expected),
        Coding::Zstd => {
            let mut decoder = zstd::Decoder::with_buffer(&mut packed)?.single_frame();
            decoder.window_log_max(ZSTD_WINDOW.ilog2())?;
            is_same(decoder, expected)
        }
    };
    // Clients disagree about what follows the first stream.
    match compared.and_then(|same| Ok(same && packed.fill_buf()?.is_empty())) {
        Err(error) if error.raw_os_error().is_some() => Err(error),
        _ if !plain.content.is_unchanged()? || !sibling.content.is_unchanged()? => {
            Err(io::ErrorKind::InvalidData.into())
        }
        compared => Ok(compared.unwrap_or(false)),
    }
}

fn is_same(mut actual: impl Read, mut expected: impl BufRead) -> io::Result<bool> {
    let mut buffer = vec![0; BUFFER];
    loop {
        let wanted = expected.fill_buf()?;
        let len = actual.read(&mut buffer[..wanted.len().max(1)])?;
        if len == 0 || wanted.get(..len) != Some(&buffer[..len]) {
            return Ok(len == 0 && wanted.is_empty());
        }
        expected.consume(len);
    }
}
