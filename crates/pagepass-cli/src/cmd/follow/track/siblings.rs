//! The files beside a log that may be its rotated forms, and the order in which they were written.
//!
//! gzip and logrotate keep a file's time when they compress it. The kubelet, Docker and log4j do
//! not, and bzip2 drops the fraction of a second. So the time of a compressed file may only say how
//! late it can have been written, and the names of its series narrow that down.

use std::fs::Metadata;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::file::{self, Identity, LogFile};
use super::names::{self, Series, Stamp};

const SECOND: u64 = 1_000_000_000;

#[derive(Debug)]
pub struct Sibling {
    pub path: PathBuf,
    pub identity: Identity,
    pub len: u64,
    pub modified: u64,
    pub stamp: Option<Stamp>,
    pub is_compressed: bool,
    /// Its content was last written no later than this.
    pub written: u64,
    /// Whether `written` is the very time.
    is_exact: bool,
    /// Whether the next sibling is of the same series, and surely newer.
    precedes_next: bool,
    /// Its content, if that had to be unpacked already.
    pub unpacked: Option<Arc<LogFile>>,
}

impl Sibling {
    pub fn new(path: PathBuf, metadata: &Metadata, stamp: Option<Stamp>) -> Self {
        let (identity, modified) = (Identity::of(metadata), file::modified(metadata));
        let is_compressed = path.file_name().and_then(names::uncompressed).is_some();
        let is_rounded = is_compressed && modified.is_multiple_of(SECOND);
        let written = match identity.born {
            _ if !is_rounded => modified,
            0 => modified + SECOND - 1,
            born => born.clamp(modified, modified + SECOND - 1),
        };
        // A file that is older than its own birth has been given the time of another.
        let is_exact = !is_compressed || (!is_rounded && modified < identity.born);
        let (len, precedes_next, unpacked) = (metadata.len(), false, None);
        Self {
            path,
            identity,
            len,
            modified,
            stamp,
            is_compressed,
            written,
            is_exact,
            precedes_next,
            unpacked,
        }
    }

    pub fn series(&self) -> Option<&Series> {
        self.stamp.as_ref().map(|stamp| &stamp.series)
    }

    fn is_dated(&self) -> bool {
        self.stamp.as_ref().is_some_and(|stamp| stamp.is_date)
    }

    /// Whether the times of two files of one series show that this is the older.
    fn is_older_than(&self, other: &Self) -> bool {
        self.written < other.written
            && match (self.is_compressed, other.is_compressed) {
                // A late write or a `touch` moves the time of the last write, but not the birth.
                (false, false) => self.identity.born <= other.identity.born,
                // Files are compressed in turn, but a date in the name is the better witness.
                (true, true) => other.is_exact || !self.is_dated(),
                _ => other.is_exact,
            }
    }
}

/// Sorts each series by its names, oldest first. The files' times decide which way numbers run.
pub fn sort_by_name(siblings: &mut [Sibling]) {
    fn key(sibling: &Sibling) -> Option<(&Series, &[u64])> {
        sibling.stamp.as_ref().map(|stamp| (&stamp.series, &stamp.numbers[..]))
    }
    siblings.sort_by(|a, b| key(a).cmp(&key(b)));
    for series in siblings.chunk_by_mut(|a, b| a.series() == b.series()) {
        let Some(stamp) = &series[0].stamp else { continue };
        let up = series.windows(2).filter(|pair| pair[0].is_older_than(&pair[1])).count();
        let down = series.windows(2).filter(|pair| pair[1].is_older_than(&pair[0])).count();
        let ascends = stamp.is_date || up > down || (up == down && stamp.usually_ascends());
        if !ascends {
            series.reverse();
        }
        // Numbers that wrap around, or a clock that was set back, leave only the times to go by.
        let is_unanimous = if ascends { down == 0 } else { up == 0 };
        let last = series.len() - 1;
        series[..last].iter_mut().for_each(|sibling| sibling.precedes_next = is_unanimous);
    }
}

/// After [`sort_by_name`], sorts all series together, oldest first. `narrow` may know a better
/// bound for a compressed file's time from its content, which then bounds the older ones too.
pub fn sort_by_time(
    siblings: &mut Vec<Sibling>,
    mut narrow: impl FnMut(&mut Sibling) -> io::Result<()>,
) -> io::Result<()> {
    let (mut sorted, mut bound) = (Vec::with_capacity(siblings.len()), u64::MAX);
    while let Some(mut sibling) = siblings.pop() {
        bound = if sibling.precedes_next { bound.min(sibling.written) } else { sibling.written };
        if !sibling.is_exact {
            sibling.written = bound;
            narrow(&mut sibling)?;
            bound = sibling.written;
        }
        sorted.push((bound, sibling));
    }
    sorted.reverse();
    sorted.sort_by_key(|&(bound, _)| bound);
    siblings.extend(sorted.into_iter().map(|(_, sibling)| sibling));
    Ok(())
}
