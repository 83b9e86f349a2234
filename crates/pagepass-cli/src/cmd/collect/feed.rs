//! One consumer's connection. The logs that it is behind in take turns, a frame each.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::event::PollFlags;

use super::catalog::{Log, Subscriber};
use super::metrics::Counts;
use super::name::Name;
use super::session::End;
use super::store::Store;
use crate::base::failure::Failure;
use crate::daemon::bell::Bell;
use crate::net::wire::tail::{Event, Place, Start, Subscription, selection};
use crate::net::wire::{Connection, Error, Writer};

/// How far back a frame's end moves to reach a line's end.
const LINE_SEARCH: u64 = 64 << 10;

struct Source {
    number: u64,
    place: Place,
    /// Where a single run ends.
    limit: u64,
    is_queued: bool,
}

pub struct Feed<'a> {
    store: &'a Store,
    counts: &'a Counts,
    connection: &'a mut Connection,
    subscriber: Arc<Subscriber>,
    size: u64,
    is_once: bool,
    sources: HashMap<Name, Source>,
    last_number: u64,
    queue: VecDeque<Name>,
}

impl<'a> Feed<'a> {
    /// Serves a consumer until it has all that it asked for, or leaves.
    pub fn serve(
        store: &'a Store,
        counts: &'a Counts,
        connection: &'a mut Connection,
        Subscription { start, is_once, size, globs, places }: Subscription,
    ) -> Result<(), End> {
        let selection = selection(&globs).map_err(Failure::new)?;
        let bell = Bell::new().map_err(|error| Failure::cannot("take a consumer", error))?;
        let subscriber = Arc::new(Subscriber { selection, changed: Default::default(), bell });
        store.catalog.subscribe(&subscriber);
        let (sources, last_number, queue) = Default::default();
        let mut feed = Self {
            store,
            counts,
            connection,
            subscriber,
            size,
            is_once,
            sources,
            last_number,
            queue,
        };
        feed.list(places, start)?;
        while feed.step()? {}
        Event::End.send(&mut feed.connection.writer)?;
        Ok(feed.connection.writer.flush()?)
    }

    fn list(&mut self, places: Vec<(Vec<u8>, Place)>, start: Start) -> Result<(), End> {
        let known = places.into_iter().map(|(name, place)| (Name::stored(&name), Some(place)));
        let all: Vec<_> = self.store.catalog.logs().keys().map(|it| (it.clone(), None)).collect();
        for (name, place) in known.chain(all) {
            if self.subscriber.selection.is_match(name.path()) && !self.sources.contains_key(&name)
            {
                self.begin(name, place, start)?;
            }
        }
        self.tell(Event::Listed)
    }

    fn begin(&mut self, name: Name, known: Option<Place>, start: Start) -> Result<(), End> {
        let found = self.look(&name, |log| {
            let (id, end) = (log.current.id, log.current.end());
            let (position, lines) = match (known, start) {
                (Some(place), _) if place.log == id && place.position <= end => {
                    (place.position, None)
                }
                (Some(_), _) | (_, Start::Origin) => (0, None),
                (_, Start::Oldest) => (log.oldest(), None),
                (_, Start::Lines(count)) => (end, Some(count)),
                (_, Start::Since(time)) => (log.position_at(time), Some(0)),
            };
            (Place { log: id, position }, lines, end)
        });
        let Some((mut place, lines, end)) = found else {
            return self.tell(Event::Forgotten { name: name.as_bytes() });
        };
        if let Some(count) = lines {
            let found = self.lines_before(&name, place.position, count);
            place.position = found.map_err(|error| cannot_read(&name, error))?;
        }
        self.last_number += 1;
        let (number, limit) = (self.last_number, if self.is_once { end } else { u64::MAX });
        self.tell(Event::Begin { source: number, name: name.as_bytes(), place })?;
        self.sources.insert(name.clone(), Source { number, place, limit, is_queued: true });
        self.queue.push_back(name);
        Ok(())
    }

    /// The start of the line that is `count` before the one with `position` in it.
    fn lines_before(&self, name: &Name, mut position: u64, count: u64) -> io::Result<u64> {
        let mut newlines = count.saturating_add(1);
        while let Some(last) = position.checked_sub(1)
            && let Some(piece) = self.look(name, |log| log.piece_at(last))
            && piece.record.start < position
            && let Some(file) = piece.open(name, &self.store.root)?
        {
            let start = piece.record.start;
            match after_newline(&file, 0..position - start, &mut newlines)? {
                Some(offset) => return Ok(start + offset),
                None => position = start,
            }
        }
        Ok(position)
    }

    /// Does one thing, or waits. Returns whether there is more to come.
    fn step(&mut self) -> Result<bool, End> {
        if !self.is_once {
            let changed = std::mem::take(&mut *self.subscriber.changed.lock().unwrap());
            for name in changed {
                match self.sources.get_mut(&name) {
                    Some(source) if source.is_queued => {}
                    Some(source) => {
                        source.is_queued = true;
                        self.queue.push_back(name);
                    }
                    None => self.begin(name, None, Start::Origin)?,
                }
            }
        }
        if let Some(name) = self.queue.pop_front() {
            self.turn(name)?;
        } else if self.is_once {
            return Ok(false);
        } else {
            self.connection.writer.flush()?;
            let input = Some((self.connection.reader.as_fd(), PollFlags::IN));
            if !self.subscriber.bell.wait(None, [input])[0].is_empty() {
                // A consumer has nothing more to say, so this is its leaving.
                return Err(self
                    .connection
                    .reader
                    .frame()
                    .err()
                    .unwrap_or(Error::Malformed)
                    .into());
            }
        }
        Ok(true)
    }

    fn turn(&mut self, name: Name) -> Result<(), End> {
        let Source { number: source, place: Place { log: id, position }, limit, .. } =
            self.sources[&name];
        let found = self.look(&name, |log| (log.current.id == id).then(|| log.piece_at(position)));
        let Some(Some(piece)) = found else {
            self.sources.remove(&name);
            return self.begin(name, None, Start::Origin);
        };
        let (start, end) = (piece.record.start.min(limit), piece.record.end().min(limit));
        let len = if position >= end {
            if !piece.record.has_file() && position == piece.record.end() {
                self.tell(Event::Emptied { source })?;
            }
            0
        } else if position < start {
            self.miss(source, start - position)?
        } else {
            match piece.open(&name, &self.store.root).map_err(|error| cannot_read(&name, error))? {
                Some(file) => self.send(&name, source, &file, position - start..end - start)?,
                None => self.miss(source, end - position)?,
            }
        };
        let source = self.sources.get_mut(&name).expect("it was there");
        source.place.position += len;
        source.is_queued = len > 0;
        self.queue.extend(source.is_queued.then_some(name));
        Ok(())
    }

    /// Sends the first frame of `range`, and returns its length. Synced bytes never change, so
    /// their pages can be lent.
    fn send(
        &mut self,
        name: &Name,
        source: u64,
        file: &File,
        range: Range<u64>,
    ) -> Result<u64, End> {
        let end = range.end.min(range.start + self.size);
        let searched = range.start.max(end.saturating_sub(LINE_SEARCH))..end;
        let line_end = after_newline(file, searched, &mut 1).map_err(|e| cannot_read(name, e))?;
        let (kind, head) = Event::Data { source, ends_line: line_end.is_some() }.encode();
        let (writer, len) = (&mut self.connection.writer, line_end.unwrap_or(end) - range.start);
        let before = Writer::METHODS.map(|method| writer.sent_by(method));
        // After a failure here nothing more is sent, since that would fill the frame with zeros.
        writer.send_file(kind, &head, file, range.start, len)?;
        for (method, before) in Writer::METHODS.into_iter().zip(before) {
            self.counts.send(method, writer.sent_by(method) - before);
        }
        Ok(len)
    }

    fn miss(&mut self, source: u64, len: u64) -> Result<u64, End> {
        self.counts.miss(len);
        self.tell(Event::Missed { source, len }).map(|()| len)
    }

    fn tell(&mut self, event: Event) -> Result<(), End> {
        Ok(event.send(&mut self.connection.writer)?)
    }

    fn look<T>(&self, name: &Name, at: impl FnOnce(&Log) -> T) -> Option<T> {
        self.store.catalog.logs().get(name).map(at)
    }
}

fn cannot_read(name: &Name, error: io::Error) -> Failure {
    Failure::cannot(format_args!("read {name}"), error)
}

/// The offset after the `count`th newline from the end of `range`. Those passed are counted off.
fn after_newline(file: &File, mut range: Range<u64>, count: &mut u64) -> io::Result<Option<u64>> {
    let mut block = [0; 4096];
    while !range.is_empty() {
        let start = range.end.saturating_sub(block.len() as u64).max(range.start);
        let block = &mut block[..(range.end - start) as usize];
        file.read_exact_at(block, start)?;
        for at in memchr::memrchr_iter(b'\n', block) {
            *count -= 1;
            if *count == 0 {
                return Ok(Some(start + at as u64 + 1));
            }
        }
        range.end = start;
    }
    Ok(None)
}
