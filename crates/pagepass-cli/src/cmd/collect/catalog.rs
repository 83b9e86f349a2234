//! What is durable of each log, for consumers and for retention. It follows the journal, under a
//! lock of its own that is never held while a disk is busy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use globset::GlobSet;

use super::name::Name;
use super::record::{Key, Millis, Record};
use crate::daemon::bell::Bell;
use crate::net::wire::{Change, Decoder, Encoder};

/// The most times that are kept for a log. Their spacing then stays under a fifth of their age.
const MAX_TIMES: usize = 256;

#[derive(Default)]
pub struct Catalog {
    logs: Mutex<BTreeMap<Name, Log>>,
    subscribers: Mutex<Vec<Weak<Subscriber>>>,
}

#[derive(Default)]
pub struct Log {
    pub current: Record,
    /// Oldest first.
    pub segments: Vec<Record>,
    /// Each says that the bytes before a position had arrived by a time.
    times: Vec<(Millis, u64)>,
    has_unsaved_times: bool,
}

/// One file of a log.
#[derive(Clone)]
pub struct Piece {
    pub record: Record,
    pub is_rotated: bool,
}

/// A consumer, and the logs that have changed since it last looked.
pub struct Subscriber {
    pub selection: GlobSet,
    pub changed: Mutex<BTreeSet<Name>>,
    pub bell: Bell,
}

impl Catalog {
    pub fn logs(&self) -> MutexGuard<'_, BTreeMap<Name, Log>> {
        self.logs.lock().unwrap()
    }

    /// It hears of changes until it is dropped.
    pub fn subscribe(&self, subscriber: &Arc<Subscriber>) {
        let mut subscribers = self.subscribers.lock().unwrap();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(subscriber));
    }

    /// Takes in entries of the journal, once they are durable.
    pub fn apply<'a>(&self, entries: impl Iterator<Item = (&'a [u8], &'a [u8])>) {
        let (mut logs, mut names) = (self.logs(), Vec::new());
        for (key, value) in entries {
            let Ok((name, key)) = Key::parse(key) else { continue };
            if !value.is_empty() {
                logs.entry(name.clone()).or_default().set(key, value);
            } else if key == Key::Current {
                logs.remove(&name);
            } else if let (Key::Segment(number), Some(log)) = (key, logs.get_mut(&name)) {
                log.segments.retain(|old| old.segment != number);
            }
            names.push(name);
        }
        drop(logs);
        for subscriber in self.subscribers.lock().unwrap().iter().filter_map(Weak::upgrade) {
            let mut changed = subscriber.changed.lock().unwrap();
            let before = changed.len();
            changed.extend(
                names.iter().filter(|it| subscriber.selection.is_match(it.path())).cloned(),
            );
            if changed.len() > before {
                subscriber.bell.ring();
            }
        }
    }

    /// The times are saved seldom: to lose some only makes `--since` start earlier.
    pub fn unsaved_times(&self) -> Vec<Change> {
        let encode = |(name, log): (&Name, &mut Log)| {
            std::mem::take(&mut log.has_unsaved_times).then(|| {
                let mut out = Encoder::new();
                log.times.iter().for_each(|&(time, position)| _ = out.u64(time).u64(position));
                (Key::Times.of(name), out.into_vec())
            })
        };
        self.logs().iter_mut().filter_map(encode).collect()
    }
}

impl Log {
    fn set(&mut self, key: Key, value: &[u8]) {
        let record = || Record::decode(value).unwrap_or_default();
        match key {
            Key::Current => {
                let was = std::mem::replace(&mut self.current, record());
                self.current.cursor = Vec::new();
                if was.id == self.current.id && was.end() < self.current.end() {
                    self.note_time();
                }
            }
            Key::Segment(number) => {
                self.segments.retain(|old| old.segment != number);
                let at = self.segments.partition_point(|old| old.segment < number);
                self.segments.insert(at, record());
            }
            Key::Times => {
                let fields = &mut Decoder::new(value);
                self.times =
                    std::iter::from_fn(|| fields.u64().ok().zip(fields.u64().ok())).collect();
            }
        }
    }

    /// When there are too many, the one goes whose neighbours are closest for their age.
    fn note_time(&mut self) {
        let now = self.current.written_at;
        self.times.push((now, self.current.end()));
        self.has_unsaved_times = true;
        if self.times.len() > MAX_TIMES {
            let spacing = |&at: &usize| {
                let (before, after) = (self.times[at - 1].0, self.times[at + 1].0);
                (after.saturating_sub(before) << 16) / (now.saturating_sub(after) + 1000)
            };
            let densest = (1..MAX_TIMES).min_by_key(spacing).expect("there are many");
            self.times.remove(densest);
        }
    }

    pub fn oldest(&self) -> u64 {
        self.segments.first().unwrap_or(&self.current).start
    }

    /// A position before which nothing arrived at or after `time`.
    pub fn position_at(&self, time: Millis) -> u64 {
        let files = self.segments.iter().chain([&self.current]);
        let all = files.map(|file| (file.written_at, file.end())).chain(self.times.iter().copied());
        all.filter(|&(then, _)| then < time).map(|(_, end)| end).fold(self.oldest(), u64::max)
    }

    /// The first file that ends after `position`, or else the current one.
    pub fn piece_at(&self, position: u64) -> Piece {
        let rotated = self.segments.get(self.segments.partition_point(|it| it.end() <= position));
        Piece { record: rotated.unwrap_or(&self.current).clone(), is_rotated: rotated.is_some() }
    }

    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let rotated = self.segments.iter().map(|record| (record, true));
        let all = rotated.chain(self.current.has_file().then_some((&self.current, false)));
        all.map(|(record, is_rotated)| Piece { record: record.clone(), is_rotated })
    }
}

impl Piece {
    /// `None` if somebody has deleted, moved or shortened it.
    pub fn open(&self, name: &Name, root: &File) -> io::Result<Option<File>> {
        let Some(directory) = name.find_parent(root)? else { return Ok(None) };
        let record = &self.record;
        // A rotated file is known by its name alone, so that a copy of the directory serves too.
        if self.is_rotated {
            let file = name.read(&directory, Some(record.segment))?;
            return Ok(file.filter(|file| file.metadata().is_ok_and(|it| it.len() >= record.len)));
        }
        match name.read(&directory, None)?.filter(|file| record.is_of(file)) {
            Some(file) => Ok(Some(file)),
            None => Ok(record.rotated(name, &directory)?.map(|(_, file)| file)),
        }
    }
}

#[test]
fn the_times_of_a_month_stay_close_for_their_age() {
    let (mut log, step, end) = (Log::default(), 100_000, 30 * 86_400_000);
    for time in (step..=end).step_by(step as usize) {
        (log.current.written_at, log.current.len) = (time, time);
        log.note_time();
    }
    assert_eq!(log.times.len(), MAX_TIMES);
    for age in (1..2000).map(|count| count * end / 2000) {
        let early = (end - age).checked_sub(log.position_at(end - age)).unwrap();
        assert!(early <= age / 5, "{early} ms early at an age of {age}");
    }
}
