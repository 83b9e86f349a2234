//! The shipper's side of the tracker: what to send next, and what has arrived.
//!
//! A collector stores a cursor with every chunk, and after a reconnection that decides where each
//! generation goes on. A cursor lists the generations that have moved since the follower's own
//! checkpoint; the checkpoint speaks for the rest. For that to be sound, a generation is in the
//! checkpoint before its first byte is sent.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::chunk::{Body, Gap, Plan, Rules, Sequel, Step};
use super::file::Identity;
use super::generation::Generation;
use super::paths::Role;
use super::{Mark, SourceId, Tracker};
use crate::base::failure::say;
use crate::net::wire::logs::{MAX_CURSOR, MAX_OPEN};
use crate::net::wire::{Decoder, Encoder, Malformed};

const CURSOR_VERSION: u8 = 1;
/// An id, an identity and a mark.
const CURSOR_ENTRY: usize = 8 + 16 + 37;

/// The pause for a source whose files are being renamed faster than they can be listed.
const SEARCH_AGAIN: Duration = Duration::from_millis(20);

/// How often a shipper that waits for a tick asks again.
const AWAIT_TICK: Duration = Duration::from_millis(250);

/// What the shipper should do now.
#[derive(Debug)]
pub enum Next {
    Ship(Chunk),
    /// Ask the receiver for these sources' cursors.
    Open(Vec<(SourceId, PathBuf)>),
    Close(Vec<SourceId>),
    /// Write a checkpoint.
    Record,
    /// Nothing, until then or until there is news.
    Wait(Option<Instant>),
}

/// A step that has been planned. It counts as sent once [`Tracker::advance`] has accepted it.
#[derive(Debug)]
pub struct Chunk {
    pub source: SourceId,
    pub is_append_only: bool,
    /// The limit under which it was planned.
    size: u64,
    step: Step,
}

impl Chunk {
    pub fn body(&self) -> &Body {
        &self.step.body
    }

    pub fn ends_line(&self) -> bool {
        self.step.end.ends_line
    }

    /// Whether its last record is finished, because the file is, or has been quiet for `patience`.
    pub fn is_last(&self, patience: Duration) -> bool {
        match self.body() {
            Body::Data(extent) => match extent.sequel {
                Sequel::Waiting => false,
                Sequel::Possible(written_at) => written_at.elapsed() >= patience,
                Sequel::Never => true,
            },
            Body::Gap(_) => true,
        }
    }
}

/// To be handed to [`Tracker::deliver`] once the receiver has the chunk.
#[derive(Debug)]
pub struct Receipt {
    source: SourceId,
    generation: u64,
    end: Mark,
}

impl Tracker {
    pub(super) fn generation(&mut self, source: SourceId, id: u64) -> Option<&mut Generation> {
        self.entries.get_mut(&source)?.source.generation(id)
    }

    pub(super) fn enqueue(&mut self, id: SourceId) {
        if let Some(entry) = self.entries.get_mut(&id).filter(|e| e.is_open && !e.is_queued)
            && entry.source.generations.iter().any(Generation::has_unsent)
        {
            entry.is_queued = true;
            self.queue.push_back(id);
        }
    }

    /// Whether a shipper that was told to wait should ask again.
    pub fn has_news(&self) -> bool {
        !(self.queue.is_empty() && self.unopened.is_empty() && self.closed.is_empty())
    }

    pub fn next(&mut self, rules: Rules) -> Next {
        if !self.closed.is_empty() {
            return Next::Close(std::mem::take(&mut self.closed));
        } else if !self.unopened.is_empty() {
            let ids = std::iter::from_fn(|| self.unopened.pop_first()).take(MAX_OPEN);
            return Next::Open(ids.map(|id| (id, self.entries[&id].source.path.clone())).collect());
        }
        while let Some(&(_, id)) = self.held.first().filter(|(until, _)| *until <= Instant::now()) {
            self.held.pop_first();
            self.enqueue(id);
        }
        while let Some(id) = self.queue.pop_front() {
            match self.plan(id, rules) {
                Ok(Some(next)) => return next,
                Ok(None) => {}
                Err(error) => self.retry(id, Some(error)),
            }
        }
        let held = self.held.first().map(|&(until, _)| until);
        Next::Wait(held.or_else(|| self.awaits_tick().then(|| Instant::now() + AWAIT_TICK)))
    }

    /// Whether time alone will bring more to ship, so that a single run is not over yet.
    fn awaits_tick(&self) -> bool {
        let mut generations = self.entries.values().flat_map(|entry| &entry.source.generations);
        let will_close = |g: &Generation| {
            !g.is_live && g.log().is_some() && g.alias.is_none() && !g.has_unsent()
        };
        self.undecided.values().any(|&role| role == Role::Copy)
            || (!self.starved.is_empty() && (self.has_closed_files || generations.any(will_close)))
    }

    fn plan(&mut self, id: SourceId, rules: Rules) -> io::Result<Option<Next>> {
        if self.unsure.contains(&id) {
            self.refresh(id);
        }
        let Some(entry) = self.entries.get_mut(&id) else { return Ok(None) };
        entry.is_queued = false;
        if entry.source.is_unsure {
            self.held
                .extend(self.unsure.contains(&id).then(|| (Instant::now() + SEARCH_AGAIN, id)));
            return Ok(None);
        }
        let is_append_only = entry.is_append_only;
        let size = if is_append_only { rules.append_only_size } else { rules.size };
        let size = size.max(std::mem::take(&mut entry.least_size));
        let step = match entry.source.plan(size, rules.lines, self.settings.linger)? {
            Plan::Step(step) => step,
            Plan::Hold(until) => {
                self.held.insert((until, id));
                return Ok(None);
            }
            Plan::Idle => return Ok(None),
        };
        let is_recorded = entry.source.generation(step.generation).is_some_and(|g| g.recorded);
        if self.settings.has_cursors && !is_recorded {
            self.changed.insert(id);
            self.enqueue(id);
            return Ok(Some(Next::Record));
        }
        Ok(Some(Next::Ship(Chunk { source: id, is_append_only, size, step })))
    }

    /// Drops a planned chunk, because its file changed or, with an error, could not be read.
    pub fn retry(&mut self, id: SourceId, error: Option<io::Error>) {
        match error.filter(|error| error.kind() != io::ErrorKind::UnexpectedEof) {
            Some(error) => self.fail(id, error),
            None => self.refresh(id),
        }
    }

    /// Counts a chunk as sent, unless its file has been truncated since it was planned.
    pub fn advance(&mut self, chunk: &Chunk) -> Option<Receipt> {
        self.advance_to(chunk, chunk.step.end)
    }

    /// Counts the first `len` bytes of a chunk as sent. The rest is an unfinished record, which is
    /// planned again with more lines, or once its file has been quiet for `patience`.
    pub fn advance_by(&mut self, chunk: &Chunk, len: u64, patience: Duration) -> Option<Receipt> {
        let (id, Body::Data(extent)) = (chunk.source, chunk.body()) else { return None };
        if len == extent.len() {
            return self.advance(chunk);
        } else if len > 0 {
            match extent.mark_after(len) {
                Ok(Some(end)) => return self.advance_to(chunk, end),
                changed => self.retry(id, changed.err()),
            }
        } else if let Sequel::Possible(written_at) = extent.sequel {
            self.held.insert((written_at + patience, id));
        } else {
            // Each try at least doubles the last, which may have been cut short by a long line.
            self.entries.get_mut(&id)?.least_size = 2 * chunk.size.max(extent.len());
            self.enqueue(id);
        }
        None
    }

    fn advance_to(&mut self, chunk: &Chunk, end: Mark) -> Option<Receipt> {
        let Chunk { source, step: Step { generation: id, revision, ref body, .. }, .. } = *chunk;
        self.enqueue(source);
        let generation = self.generation(source, id).filter(|g| g.revision == revision)?;
        generation.sent = end;
        if let Body::Gap(gap) = *body {
            self.count_gap(source, id, gap);
        }
        Some(Receipt { source, generation: id, end })
    }

    fn count_gap(&mut self, source: SourceId, id: u64, gap: Gap) {
        let Some(generation) = self.generation(source, id) else { return };
        let (len, words) = match gap {
            Gap::Owed(len) => {
                generation.owed_gap = None;
                (
                    len,
                    match len {
                        0 => "whatever was written to it while it was not followed is lost"
                            .to_owned(),
                        _ => format!("about {len} bytes were lost"),
                    },
                )
            }
            Gap::Range(start, end) => {
                // A gap is sent again after a reconnection, but counted once.
                let counted = std::mem::replace(&mut generation.counted, start..end);
                let len = if counted.end == end {
                    counted.start.saturating_sub(start)
                } else {
                    end - start
                };
                if len == 0 {
                    return;
                }
                (len, format!("{len} bytes were lost, from offset {start}"))
            }
        };
        say(format_args!("gap in {}: {words}", self.entries[&source].source.path.display()));
        self.counts.gaps += 1;
        self.counts.gap_bytes += len;
    }

    pub fn deliver(&mut self, receipts: impl Iterator<Item = Receipt>) {
        for Receipt { source, generation, end } in receipts {
            if let Some(generation) = self.generation(source, generation) {
                generation.delivered = end;
                self.changed.insert(source);
            }
        }
    }

    /// Takes back what was sent and not delivered, because the connection is gone.
    pub fn rewind(&mut self) {
        self.queue.clear();
        self.closed.clear();
        self.held.clear();
        for id in self.entries.keys().copied().collect::<Vec<_>>() {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.source.generations.iter_mut().for_each(|g| g.sent = g.delivered);
            (entry.is_queued, entry.is_open) = (false, !self.settings.has_cursors);
            self.unopened.extend(self.settings.has_cursors.then_some(id));
            self.enqueue(id);
        }
    }

    pub fn cursor(&self, id: SourceId) -> Encoder {
        let mut cursor = Encoder::new();
        cursor.u8(CURSOR_VERSION);
        let generations = self.entries.get(&id).into_iter().flat_map(|e| &e.source.generations);
        // The live one is always there, for a follower that loses its checkpoint.
        let is_listed = |g: &&Generation| g.sent.offset != g.saved || (g.is_live && g.saved > 0);
        let moved = generations.rev().filter(is_listed);
        for generation in moved.take((MAX_CURSOR - 1) / CURSOR_ENTRY) {
            generation.identity.encode(cursor.u64(generation.id));
            generation.sent.encode(&mut cursor);
        }
        cursor
    }

    /// Goes on from the receiver's cursor, which is empty for a source that it does not know.
    pub fn resume(&mut self, id: SourceId, cursor: &[u8]) -> Result<(), Malformed> {
        let Some(entry) = self.entries.get_mut(&id) else {
            self.closed.push(id);
            return Ok(());
        };
        let fields = &mut Decoder::new(cursor);
        if !cursor.is_empty() && fields.u8()? != CURSOR_VERSION {
            return Err(Malformed);
        }
        let mut is_unknown = std::mem::take(&mut entry.is_unknown);
        while !fields.is_empty() {
            let (named, identity) = (fields.u64()?, Identity::decode(fields)?);
            let mark = Mark::decode(fields)?;
            // A follower that lost its checkpoint has new ids for the same files.
            let is_same_data = |g: &Generation| {
                let holds = g.log().is_some_and(|log| mark.holds(log).unwrap_or(false));
                let is_same_file = g.identity == identity || (is_unknown && !g.is_live);
                is_same_file && g.delivered.offset < mark.offset && holds
            };
            let source = &mut entry.source;
            let index = source.generations.iter().position(|g| g.id == named);
            let index = index.or_else(|| source.generations.iter().position(is_same_data));
            if let Some(index) = index {
                source.generations[index].resume(mark);
            }
            // The first entry is the newest, and generations are shipped in order.
            match index {
                _ if !std::mem::take(&mut is_unknown) => {}
                Some(index) if source.generations[index].id == named => {}
                Some(index) => source.generations[..index].iter_mut().for_each(Generation::skip),
                None => {
                    source.generations.insert(0, Generation::from_cursor(identity, mark));
                    source.finished.clear();
                    source.is_fresh = true;
                }
            }
        }
        entry.is_open = true;
        self.refusals.remove(&id);
        self.unopened.remove(&id);
        self.refresh(id);
        Ok(())
    }

    /// The receiver will not take this source. It is asked again at every tick.
    pub fn refuse(&mut self, id: SourceId, why: String) {
        let Some(entry) = self.entries.get(&id) else { return };
        if self.refusals.insert(id, why.clone()).as_ref() != Some(&why) {
            say(format_args!("the collector refuses {}: {why}", entry.source.path.display()));
        }
    }
}
