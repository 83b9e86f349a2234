//! Deletes the files that are too old or too many.
//!
//! Only whole files go, so the pages that sockets hold stay as they are. A log that has lost all
//! its files is remembered for a while, so that a consumer can be told how much it missed.

use std::io;
use std::sync::Weak;
use std::thread;
use std::time::{Duration, Instant};

use super::{Batch, Store, durable};
use crate::base::failure::{Failure, say};
use crate::cmd::collect::catalog::Piece;
use crate::cmd::collect::name::Name;
use crate::cmd::collect::record::{Key, Millis, now};
use crate::net::wire::Journal;

const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// How often the times are saved, and the journal is rid of files that others have deleted.
const TIDY_EVERY: Duration = Duration::from_secs(600);
/// How long a log without files is remembered.
const MEMORY: Millis = 30 * 86_400_000;
/// The most files that go while followers wait for the journal.
const AT_ONCE: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Retention {
    pub age: Option<Duration>,
    pub size: Option<u64>,
}

impl Store {
    pub fn keep_sweeping(&self, retention: Retention) -> ! {
        let has_limit = retention.age.is_some() || retention.size.is_some();
        let (mut tidied_at, mut said) = (Instant::now(), String::new());
        loop {
            let tidies = tidied_at.elapsed() >= TIDY_EVERY;
            let mut result = self.sweep(retention, tidies);
            if tidies {
                tidied_at = Instant::now();
                result = result.and(self.tidy());
            }
            let failure = result.err().map(|failure| failure.to_string()).unwrap_or_default();
            if !failure.is_empty() && failure != said {
                say(&failure);
            }
            said = failure;
            thread::sleep(if has_limit { SWEEP_EVERY } else { TIDY_EVERY });
        }
    }

    fn sweep(&self, retention: Retention, checks_all: bool) -> Result<(), Failure> {
        let horizon = retention.age.map_or(0, |age| now().saturating_sub(age.as_millis() as u64));
        let (limit, logs) = (retention.size.unwrap_or(u64::MAX), self.catalog.logs());
        let total: u64 = logs.values().flat_map(|log| log.pieces()).map(|it| it.record.len).sum();
        let checks_all = checks_all || total > limit;
        let mut pieces = Vec::new();
        for (name, log) in logs.iter() {
            let suspects = log.pieces().filter(|it| checks_all || it.record.written_at < horizon);
            pieces.extend(suspects.map(|piece| (name.clone(), piece)));
        }
        drop(logs);
        // What somebody else has deleted must not count towards the size.
        let (mut doomed, mut kept): (Vec<_>, Vec<_>) =
            pieces.into_iter().partition(|(name, piece)| {
                piece.record.written_at < horizon
                    || matches!(piece.open(name, &self.root), Ok(None))
            });
        let mut total: u64 = kept.iter().map(|(_, piece)| piece.record.len).sum();
        // A little more than must go, so that the next sweeps need not look at every file again.
        let goal = if total > limit { limit - limit / 20 } else { limit };
        kept.sort_by_key(|(_, piece)| (piece.record.written_at, piece.record.start));
        for (name, piece) in kept {
            if total > goal {
                total -= piece.record.len;
                doomed.push((name, piece));
            }
        }
        doomed.chunks(AT_ONCE).map(|some| self.delete(some)).fold(Ok(()), Result::and)
    }

    /// The files go first: that makes room for the journal, and a start finds out what is gone.
    fn delete(&self, pieces: &[(Name, Piece)]) -> Result<(), Failure> {
        let (mut journal, mut batch) = (self.journal.lock().unwrap(), Batch::default());
        let mut result = Ok(());
        for (name, piece) in pieces {
            let deleted = self.delete_one(&journal, name, piece, &mut batch);
            let path = self.path.join(name.path());
            let cannot = |e| Failure::cannot(format_args!("delete old {}", path.display()), e);
            result = result.and(deleted.map_err(cannot));
        }
        self.commit(batch, &mut journal).and(result)
    }

    fn delete_one(
        &self,
        journal: &Journal,
        name: &Name,
        piece: &Piece,
        batch: &mut Batch,
    ) -> io::Result<()> {
        let record = &piece.record;
        let stream = self.streams.lock().unwrap().get(name).and_then(Weak::upgrade);
        let mut state = stream.as_ref().map(|stream| stream.state.lock().unwrap());
        let mut current =
            state.as_ref().map_or_else(|| durable(journal, name), |it| it.record.clone());
        let has_moved_on = (current.start, current.len) != (record.start, record.len);
        if !piece.is_rotated && (has_moved_on || state.as_ref().is_some_and(|it| it.is_listed)) {
            return Ok(());
        }
        if piece.open(name, &self.root)?.is_some() {
            name.delete(&self.root, piece.is_rotated.then_some(record.segment))?;
            self.counts.delete(record.len);
        }
        if piece.is_rotated {
            batch.changes.push((Key::Segment(record.segment).of(name), Vec::new()));
        } else {
            current.vacate();
            batch.changes.push(current.change(name, Key::Current));
            state.iter_mut().for_each(|state| state.record = current.clone());
        }
        Ok(())
    }

    /// Saves the times, and forgets the logs that have long had no file and no follower.
    fn tidy(&self) -> Result<(), Failure> {
        let mut journal = self.journal.lock().unwrap();
        let mut batch = Batch { changes: self.catalog.unsaved_times(), ..Batch::default() };
        let streams = self.streams.lock().unwrap();
        for (name, log) in self.catalog.logs().iter() {
            let is_over = log.pieces().next().is_none() && log.current.written_at + MEMORY < now();
            if is_over && streams.get(name).is_none_or(|stream| stream.strong_count() == 0) {
                batch
                    .changes
                    .extend([Key::Times, Key::Current].map(|key| (key.of(name), Vec::new())));
            }
        }
        drop(streams);
        self.commit(batch, &mut journal)
    }
}
