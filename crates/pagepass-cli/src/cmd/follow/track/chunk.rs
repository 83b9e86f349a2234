//! Chooses the next bytes of a source to ship.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::file::{Find, LogFile, nanos, unless_shrunk};
use super::generation::Generation;
use super::mark::Mark;
use super::source::Source;
use crate::daemon::lines::MAX_LINE;

/// How far back a chunk's end moves to reach a line's end, where that is only a preference.
const LINE_SEARCH: u64 = 64 << 10;

/// What a destination wants its chunks to be like.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// The usual limit.
    pub size: u64,
    /// The limit for files that were declared append-only.
    pub append_only_size: u64,
    pub lines: Lines,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lines {
    /// A chunk ends where a line does, even if that makes it larger.
    Whole,
    /// A chunk ends where a line does, unless that takes longer than this.
    Preferred(Duration),
}

/// Bytes of a file that were there when the chunk was planned.
#[derive(Debug)]
pub struct Extent {
    pub log: Arc<LogFile>,
    pub range: Range<u64>,
    seen: Mark,
    pub(super) sequel: Sequel,
}

/// Whether more lines follow an extent.
#[derive(Clone, Copy, Debug)]
pub enum Sequel {
    /// They did not fit in.
    Waiting,
    /// Some may be written yet. The last were written then.
    Possible(Instant),
    Never,
}

impl Extent {
    pub fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether the file still holds what it held when the chunk was planned. If so, whatever was
    /// read from the range in the meantime, by us or by the kernel, was right. A truncation sets
    /// the size before it clears any page, so no zero can get past this.
    pub fn stood_still(&self) -> io::Result<bool> {
        Ok(self.seen.holds(&self.log)? && self.log.hole_in(self.range.clone())?.is_none())
    }

    /// The mark after its first `len` bytes, if the file stood still.
    pub(super) fn mark_after(&self, len: u64) -> io::Result<Option<Mark>> {
        let mark = self.seen.moved(&self.log, self.range.start + len)?;
        Ok(self.seen.holds(&self.log)?.then_some(mark))
    }

    /// Reads the range, and returns it if the file stood still.
    pub fn read<'a>(&self, buffer: &'a mut Vec<u8>) -> io::Result<Option<&'a [u8]>> {
        let len = self.len() as usize;
        buffer.resize(buffer.len().max(len), 0);
        let read =
            unless_shrunk(self.log.file.read_exact_at(&mut buffer[..len], self.range.start))?;
        Ok((read.is_some() && self.stood_still()?).then_some(&buffer[..len]))
    }
}

#[derive(Debug)]
pub enum Body {
    Data(Extent),
    Gap(Gap),
}

/// Bytes that cannot be shipped.
#[derive(Clone, Copy, Debug)]
pub enum Gap {
    /// They were at these offsets.
    Range(u64, u64),
    /// At least this many.
    Owed(u64),
}

impl Gap {
    pub fn len(self) -> u64 {
        match self {
            Self::Range(start, end) => end - start,
            Self::Owed(len) => len,
        }
    }
}

/// One step forward in one generation.
#[derive(Debug)]
pub struct Step {
    pub generation: u64,
    pub revision: u32,
    /// Where the generation's `sent` will be.
    pub end: Mark,
    pub body: Body,
}

#[derive(Debug)]
pub enum Plan {
    Step(Step),
    /// An unfinished line is kept back until then.
    Hold(Instant),
    Idle,
}

impl Source {
    /// The next step of the oldest generation that has one.
    pub fn plan(&mut self, size: u64, lines: Lines, linger: Duration) -> io::Result<Plan> {
        let (now, mut plan) = (Instant::now(), Plan::Idle);
        for index in 0..self.generations.len() {
            let generation = &self.generations[index];
            if !generation.has_unsent() {
                continue;
            }
            let patience = match lines {
                Lines::Preferred(wait) => Some(generation.held_at.unwrap_or(now) + wait),
                Lines::Whole => None,
            };
            let is_over = self.generations[index + 1..].iter().any(|next| !next.seen.is_empty())
                || self.quiet_at(generation, linger).is_some_and(|quiet_at| quiet_at <= now)
                || patience.is_some_and(|until| until <= now);
            let is_waiting = lines == Lines::Whole && !is_over && is_still_unfinished(generation)?;
            let step = if is_waiting { None } else { next_step(generation, size, lines, is_over)? };
            let generation = &mut self.generations[index];
            if let Some((end, body)) = step {
                generation.held_at = None;
                let (revision, generation) = (generation.revision, generation.id);
                return Ok(Plan::Step(Step { generation, revision, end, body }));
            }
            generation.held_at.get_or_insert(now);
            let unsent = generation.sent.offset..generation.seen.offset;
            generation.unfinished = (unsent, generation.revision);
            plan = patience.map_or(plan, Plan::Hold);
        }
        Ok(plan)
    }
}

/// Whether a line that was kept back has only grown. Reading just its new part keeps the work for
/// a line that comes in many small writes linear.
fn is_still_unfinished(generation: &Generation) -> io::Result<bool> {
    let ((known, revision), end) = (&generation.unfinished, generation.seen.offset);
    let Some(log) = generation.log() else { return Ok(false) };
    Ok(!known.is_empty()
        && (known.start, *revision) == (generation.sent.offset, generation.revision)
        && (known.end..known.start + MAX_LINE).contains(&end)
        && log.search(known.end..end, Find::Newline)?.is_none())
}

/// `is_over` says that nobody will wait for the last line to be finished.
fn next_step(
    generation: &Generation,
    size: u64,
    lines: Lines,
    is_over: bool,
) -> io::Result<Option<(Mark, Body)>> {
    let (seen, sent) = (generation.seen, generation.sent);
    let start = sent.offset.max(seen.start);
    let Some(log) = generation.log().filter(|_| start < seen.offset) else {
        let mut end = sent;
        end.offset = sent.offset.max(generation.lost_until);
        let gap = match generation.owed_gap {
            Some(len) if start >= end.offset => Gap::Owed(len),
            _ => Gap::Range(start.min(end.offset), end.offset),
        };
        return Ok(Some((end, Body::Gap(gap))));
    };
    let (mut limit, mut is_whole) = (seen.offset, is_over || seen.ends_line);
    let reach = if lines == Lines::Whole { size.max(MAX_LINE) } else { size };
    if let Some(hole) = log.hole_in(start..limit.min(start + reach))? {
        // The blocks on either side of a hole are padded with NULs.
        let Some(data_end) = log.search_back(start..hole, Find::NotNul)? else {
            let resume = log.search(hole..limit, Find::NotNul)?.unwrap_or(limit);
            let end = seen.moved(log, resume)?;
            // The hole may be that of a truncation, and then a copy may have the bytes.
            if !seen.holds(log)? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            return Ok(Some((end, Body::Gap(Gap::Range(start, resume)))));
        };
        (limit, is_whole) = (data_end, true);
    }
    let Some(end) = chunk_end(log, start..limit, size, lines, is_whole)? else { return Ok(None) };
    let mark = if end == seen.offset { seen } else { seen.moved(log, end)? };
    let sequel = if end < limit && start + size < limit {
        Sequel::Waiting
    } else if is_over || limit < seen.offset {
        Sequel::Never
    } else {
        Sequel::Possible(written_at(generation))
    };
    Ok(Some((mark, Body::Data(Extent { log: Arc::clone(log), range: start..end, seen, sequel }))))
}

/// A file that was found at the start may have been at rest for long.
fn written_at(generation: &Generation) -> Instant {
    let age = Duration::from_nanos(nanos(SystemTime::now()).saturating_sub(generation.modified));
    // A minute is more than the clocks of a file server and of this machine are likely to differ.
    let long_ago = Instant::now().checked_sub(age).filter(|_| age.as_secs() >= 60);
    long_ago.unwrap_or(generation.active_at)
}

/// Where a chunk of `data` ends. `is_whole` says that the end of `data` is a good place.
fn chunk_end(
    log: &LogFile,
    data: Range<u64>,
    size: u64,
    lines: Lines,
    is_whole: bool,
) -> io::Result<Option<u64>> {
    let end = data.end.min(data.start + size);
    if end == data.end && is_whole {
        return Ok(Some(end));
    }
    let floor = match lines {
        Lines::Whole => data.start,
        Lines::Preferred(_) => data.start.max(end.saturating_sub(LINE_SEARCH)),
    };
    if let Some(line_end) = log.search_back(floor..end, Find::Newline)? {
        return Ok(Some(line_end));
    } else if lines != Lines::Whole {
        return Ok((end < data.end || floor > data.start).then_some(end));
    }
    let longest = data.end.min(data.start + MAX_LINE);
    Ok(match log.search(end..longest, Find::Newline)? {
        Some(newline) => Some(newline + 1),
        None => (longest < data.end || is_whole).then_some(longest),
    })
}
