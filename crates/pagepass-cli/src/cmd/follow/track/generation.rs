//! What a path held between two rotations, wherever that is now, and how much of it was shipped.

use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use super::file::{self, Identity, LogFile, unless_shrunk};
use super::mark::Mark;
use super::packed::Format;
use crate::net::wire::{Decoder, Encoder, Malformed};

/// Where a generation's bytes are.
#[derive(Debug)]
pub enum Content {
    Open(Arc<LogFile>),
    /// Known from the checkpoint, and not found yet.
    Remembered,
    /// This file held them until it was truncated. A copy has not been looked for yet.
    Truncated(Arc<LogFile>),
    Lost,
}

#[derive(Debug)]
pub struct Generation {
    /// Random, so that a collector's cursor can name it.
    pub id: u64,
    pub identity: Identity,
    pub content: Content,
    /// The end of the data at the last look.
    pub seen: Mark,
    /// Handed to the connection. It falls back when a connection ends.
    pub sent: Mark,
    /// The receiver has it.
    pub delivered: Mark,
    /// `delivered`, as far as the checkpoint on disk knows.
    pub saved: u64,
    /// How far the data once reached, if some of it is lost.
    pub lost_until: u64,
    /// The last gap that was counted.
    pub counted: Range<u64>,
    /// A gap, of at least this size, that is yet to be reported.
    pub owed_gap: Option<u64>,
    /// Whether the checkpoint on disk could find this generation again.
    pub recorded: bool,
    /// Counts the truncations, so that a chunk planned before one is not committed after it.
    pub revision: u32,
    /// See [`Mark::first`].
    pub padding: Option<u64>,
    pub modified: u64,
    /// Its place among the log's siblings at the last search, if it was one of them.
    pub rank: Option<usize>,
    /// Whether it turned out to be a compressed file, of which nothing is shipped.
    pub is_compressed: bool,
    /// Whether the source's path leads to it.
    pub is_live: bool,
    /// Whether it was live when it went missing.
    pub was_live: bool,
    pub is_deleted: bool,
    /// When it last grew or stopped being live.
    pub active_at: Instant,
    /// Since when an unfinished last line has been kept back.
    pub held_at: Option<Instant>,
    /// A part of the file that is known to have no newline, and the revision that it was in.
    pub unfinished: (Range<u64>, u32),
    /// Another followed path that leads to it. It must not be shipped again under that name.
    pub alias: Option<PathBuf>,
}

impl Generation {
    pub fn new(log: Arc<LogFile>, padding: Option<u64>) -> Self {
        Self { identity: log.identity, content: Content::Open(log), padding, ..Self::blank() }
    }

    /// One that a collector's cursor names, and whose file has yet to be found.
    pub fn from_cursor(identity: Identity, mark: Mark) -> Self {
        let (seen, sent, delivered, saved) = (mark, mark, mark, mark.offset);
        Self { identity, seen, sent, delivered, saved, ..Self::blank() }
    }

    fn blank() -> Self {
        Self {
            id: fastrand::u64(..),
            identity: Identity::default(),
            content: Content::Remembered,
            seen: Mark::default(),
            sent: Mark::default(),
            delivered: Mark::default(),
            saved: 0,
            lost_until: 0,
            counted: 0..0,
            owed_gap: None,
            recorded: false,
            revision: 0,
            padding: None,
            modified: 0,
            rank: None,
            is_compressed: false,
            is_live: false,
            was_live: false,
            is_deleted: false,
            active_at: Instant::now(),
            held_at: None,
            unfinished: (0..0, 0),
            alias: None,
        }
    }

    pub fn log(&self) -> Option<&Arc<LogFile>> {
        match &self.content {
            Content::Open(log) => Some(log),
            _ => None,
        }
    }

    pub fn is_sought(&self) -> bool {
        matches!(self.content, Content::Remembered | Content::Truncated(_))
    }

    pub fn attach(&mut self, log: Arc<LogFile>) {
        self.identity = log.identity;
        self.content = Content::Open(log);
    }

    pub fn retire(&mut self) {
        self.was_live = std::mem::take(&mut self.is_live);
        self.active_at = Instant::now();
    }

    /// The offset at which nothing is left to send or to report as lost.
    pub fn end(&self) -> u64 {
        self.seen.offset.max(self.lost_until)
    }

    /// The bytes that the receiver does not have yet.
    pub fn lag(&self) -> u64 {
        self.end().saturating_sub(self.delivered.offset.max(self.seen.start))
    }

    pub fn has_unsent(&self) -> bool {
        self.sent.offset < self.end() || self.owed_gap.is_some()
    }

    /// Whether it is all delivered and the checkpoint says so.
    pub fn is_settled(&self) -> bool {
        !self.has_unsent() && self.saved == self.sent.offset && !self.is_sought()
    }

    /// Catches up with the file. Returns it if it no longer holds what was seen in it.
    pub fn look(&mut self) -> io::Result<Option<Arc<LogFile>>> {
        let Some(log) = self.log().cloned() else { return Ok(None) };
        let metadata = log.file.metadata()?;
        let mut len = metadata.len();
        if self.seen.is_empty() {
            self.is_compressed = len > 0 && Format::of(&log.file)?.is_some();
            len = if self.is_compressed { 0 } else { len };
        }
        // The new mark is read before the old one is checked: if the old one holds afterwards,
        // both belong to the same data.
        let end = unless_shrunk(match self.seen {
            seen if len <= seen.offset => Ok(seen),
            seen if seen.is_empty() => Mark::first(&log, len, self.padding),
            seen => seen.moved(&log, len),
        })?;
        if !self.seen.holds(&log)? {
            self.content = Content::Truncated(Arc::clone(&log));
            self.identity = Identity::default();
            self.revision += 1;
            self.retire();
            return Ok(Some(log));
        }
        // A first mark may have been read across a truncation, whose event brings another look.
        let Some(end) = end else { return Ok(None) };
        if end != self.seen && (!self.seen.is_empty() || end.holds(&log)?) {
            self.seen = end;
            self.active_at = Instant::now();
        }
        self.modified = log.packed_at.unwrap_or_else(|| file::modified(&metadata));
        self.is_deleted = metadata.nlink() == 0;
        Ok(None)
    }

    /// Counts all that has been seen as delivered.
    pub fn skip(&mut self) {
        (self.sent, self.delivered) = (self.seen, self.seen);
    }

    /// Goes on from where the receiver says it is.
    pub fn resume(&mut self, mark: Mark) {
        (self.sent, self.delivered) = (mark, mark);
        let Some(log) = self.log() else { return };
        let differs = if mark.offset > self.seen.offset {
            self.is_live
        } else {
            mark.holds(log).is_ok_and(|holds| !holds)
        };
        if differs {
            // An earlier run saw more than its checkpoint tells. The next look judges by that.
            self.seen = mark;
        }
    }

    pub fn encode(&self, out: &mut Encoder) {
        let is_lost = matches!(self.content, Content::Lost);
        let is_live = self.is_live || (self.was_live && self.is_sought());
        out.u64(self.id).u8(is_live.into()).u8(is_lost.into());
        out.u64(self.modified).u64(self.lost_until).u64(self.padding.unwrap_or(0));
        out.u8(self.owed_gap.is_some().into()).u64(self.owed_gap.unwrap_or(0));
        self.identity.encode(out);
        self.seen.encode(out);
        self.delivered.encode(out);
    }

    pub fn decode(fields: &mut Decoder) -> Result<Self, Malformed> {
        let (id, was_live, is_lost) = (fields.u64()?, fields.u8()? != 0, fields.u8()? != 0);
        let (modified, lost_until, padding) = (fields.u64()?, fields.u64()?, fields.u64()?);
        let owed_gap = (fields.u8()? != 0).then_some(fields.u64()?);
        let identity = Identity::decode(fields)?;
        let (seen, delivered) = (Mark::decode(fields)?, Mark::decode(fields)?);
        Ok(Self {
            id,
            identity,
            content: if is_lost { Content::Lost } else { Content::Remembered },
            seen,
            sent: delivered,
            delivered,
            saved: delivered.offset,
            lost_until,
            owed_gap,
            recorded: !seen.is_empty(),
            padding: Some(padding).filter(|&padding| padding > 0),
            modified,
            was_live,
            ..Self::blank()
        })
    }
}
