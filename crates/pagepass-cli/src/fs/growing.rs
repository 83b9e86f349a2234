//! A file that is read while it is written.
//!
//! Writers say which ranges are safe to read, and at last whether the file is complete or has
//! failed. Each reader keeps a [`Cursor`] and sleeps until there is more. The page cache is the only
//! buffer, so a reader costs no memory and a slow one holds nobody back.
//!
//! A published byte must never change, and the file must never be cut or have holes punched in it:
//! sockets hold references to its pages.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagepass::internal::Pipe;
use rustix::pipe::{SpliceFlags, splice};
use slab::Slab;

use super::write::write_all;

/// It is called with a lock held, so it must only pass the news on.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// `F` is the handle that readers send from.
pub struct Growing<F> {
    file: F,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// In order. None is empty, and no two touch.
    ranges: Vec<Range<u64>>,
    /// The length, or why there will be none.
    ending: Option<Result<u64, Arc<str>>>,
    nudges: u64,
    sleepers: Slab<Sleeper>,
}

struct Sleeper {
    /// The byte that it waits for, unless it has been woken.
    awaits: Option<u64>,
    waker: Waker,
}

/// What lies at a reader's offset.
#[derive(Debug, PartialEq)]
pub enum Ahead {
    /// This many bytes, and never 0.
    Bytes(u64),
    Pending,
    End,
    Failed(Arc<str>),
}

/// One reader's place.
pub struct Cursor<F> {
    growing: Arc<Growing<F>>,
    pub offset: u64,
    /// As they stood at the last look.
    nudges: u64,
    sleeper: Option<usize>,
}

impl<F> Growing<F> {
    pub fn new(file: F) -> Arc<Self> {
        Arc::new(Self { file, state: Mutex::default() })
    }

    pub fn file(&self) -> &F {
        &self.file
    }

    /// Lets readers have `range`, which has been written.
    pub fn publish(&self, range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let mut state = self.lock();
        let first = state.ranges.partition_point(|other| other.end < range.start);
        let after = state.ranges.partition_point(|other| other.start <= range.end);
        let joined = state.ranges[first..after]
            .iter()
            .fold(range.clone(), |all, it| all.start.min(it.start)..all.end.max(it.end));
        state.ranges.splice(first..after, [joined]);
        state.wake(|offset| range.contains(&offset));
    }

    /// Nothing more will be published. Readers end at `len`.
    pub fn finish(&self, len: u64) {
        self.end(Ok(len));
    }

    /// Nothing more will be published. Readers fail at the first byte that is missing.
    pub fn fail(&self, why: &str) {
        self.end(Err(why.into()));
    }

    /// Takes back what was published: readers fail at their next look, even if it was finished.
    pub fn revoke(&self, why: &str) {
        let mut state = self.lock();
        state.ranges.clear();
        state.ending = Some(Err(why.into()));
        state.wake(|_| true);
    }

    fn end(&self, ending: Result<u64, Arc<str>>) {
        let mut state = self.lock();
        state.ending.get_or_insert(ending);
        state.wake(|_| true);
    }

    /// Has every reader look again, for news that this file knows nothing of.
    pub fn nudge(&self) {
        let mut state = self.lock();
        state.nudges += 1;
        state.wake(|_| true);
    }

    /// The length, once it is finished.
    pub fn final_len(&self) -> Option<u64> {
        self.lock().ending.clone()?.ok()
    }

    pub fn has_ended(&self) -> bool {
        self.lock().ending.is_some()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.lock().ending, Some(Err(_)))
    }

    pub fn ranges(&self) -> Vec<Range<u64>> {
        self.lock().ranges.clone()
    }

    /// How many bytes are published.
    pub fn held(&self) -> u64 {
        self.lock().ranges.iter().map(|range| range.end - range.start).sum()
    }

    /// The first run of `within` that is not published.
    pub fn first_gap(&self, within: Range<u64>) -> Option<Range<u64>> {
        let state = self.lock();
        let start = within.start + state.run_at(within.start);
        let next = state.ranges.get(state.ranges.partition_point(|range| range.start <= start));
        let end = next.map_or(within.end, |next| next.start.min(within.end));
        (start < end).then_some(start..end)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<F: AsFd> Growing<F> {
    /// Writes and publishes `bytes`. After an error none of them is published. Blocks.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        write_all(self.file.as_fd(), bytes, Some(offset))?;
        self.publish(offset..offset + bytes.len() as u64);
        Ok(())
    }

    /// Writes what `pipes` hold, and publishes it with one wake-up. After an error the rest is still
    /// in them. Blocks.
    pub fn splice(&self, offset: u64, pipes: &mut [Pipe]) -> io::Result<()> {
        let (mut end, flags) = (offset, SpliceFlags::empty());
        let written = pipes.iter_mut().try_for_each(|pipe| {
            while !pipe.is_empty() {
                match splice(pipe.reader(), None, &self.file, Some(&mut end), pipe.len(), flags)? {
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    len => pipe.drained(len),
                }
            }
            Ok(())
        });
        self.publish(offset..end);
        written
    }
}

impl State {
    fn run_at(&self, offset: u64) -> u64 {
        let next = self.ranges.get(self.ranges.partition_point(|range| range.end <= offset));
        next.filter(|range| range.start <= offset).map_or(0, |range| range.end - offset)
    }

    fn wake(&mut self, is_due: impl Fn(u64) -> bool) {
        for (_, sleeper) in &mut self.sleepers {
            if sleeper.awaits.take_if(|offset| is_due(*offset)).is_some() {
                (sleeper.waker)();
            }
        }
    }
}

impl<F> Cursor<F> {
    pub fn new(growing: Arc<Growing<F>>, offset: u64) -> Self {
        Self { growing, offset, nudges: 0, sleeper: None }
    }

    pub fn file(&self) -> &F {
        &self.growing.file
    }

    pub fn look(&mut self) -> Ahead {
        let state = self.growing.lock();
        self.nudges = state.nudges;
        match (state.run_at(self.offset), &state.ending) {
            (0, None) => Ahead::Pending,
            (0, Some(Ok(len))) if self.offset >= *len => Ahead::End,
            (0, Some(Ok(_))) => Ahead::Failed("a part of the file was never written".into()),
            (0, Some(Err(why))) => Ahead::Failed(Arc::clone(why)),
            (len, _) => Ahead::Bytes(len),
        }
    }

    /// Whether another [`look`](Self::look) is worth it. If not, the reader is woken once it is.
    /// `waker` is asked only the first time.
    pub fn has_news(&mut self, waker: impl FnOnce() -> Waker) -> bool {
        let mut state = self.growing.lock();
        if state.run_at(self.offset) > 0 || state.ending.is_some() || state.nudges != self.nudges {
            return true;
        }
        let enrol = || state.sleepers.insert(Sleeper { awaits: None, waker: waker() });
        let sleeper = *self.sleeper.get_or_insert_with(enrol);
        state.sleepers[sleeper].awaits = Some(self.offset);
        false
    }
}

impl<F> Drop for Cursor<F> {
    fn drop(&mut self) {
        if let Some(sleeper) = self.sleeper {
            self.growing.lock().sleepers.remove(sleeper);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;

    #[test]
    fn ranges_and_gaps_agree_with_a_map_of_bytes() {
        let mut rng = fastrand::Rng::with_seed(19);
        for _ in 0..200 {
            let (growing, mut map) = (Growing::new(()), [false; 80]);
            for _ in 0..12 {
                let start = rng.usize(..64);
                let end = start + rng.usize(..12);
                growing.publish(start as u64..end as u64);
                map[start..end].fill(true);
                let from = rng.usize(..80);
                let gap = (from..80).find(|&at| !map[at]).map(|start| {
                    start as u64..(start..80).find(|&at| map[at]).unwrap_or(80) as u64
                });
                assert_eq!(growing.first_gap(from as u64..80), gap);
                assert_eq!(growing.held(), map.iter().filter(|&&it| it).count() as u64);
                assert!(growing.ranges().windows(2).all(|pair| pair[0].end < pair[1].start));
            }
        }
    }

    #[test]
    fn a_reader_is_woken_once_for_its_own_byte_and_gets_it_before_a_failure() {
        let (growing, wakes) = (Growing::new(()), Arc::new(AtomicUsize::new(0)));
        let (mut cursor, count) = (Cursor::new(Arc::clone(&growing), 10), Arc::clone(&wakes));
        assert!(!cursor.has_news(|| Arc::new(move || _ = count.fetch_add(1, Relaxed))));
        growing.publish(0..10);
        assert_eq!((wakes.load(Relaxed), cursor.look()), (0, Ahead::Pending));
        growing.publish(10..12);
        growing.fail("gone");
        assert_eq!((wakes.load(Relaxed), cursor.look()), (1, Ahead::Bytes(2)));
        cursor.offset = 12;
        assert_eq!(cursor.look(), Ahead::Failed("gone".into()));
        drop(cursor);
        assert!(growing.lock().sleepers.is_empty());
    }

    #[test]
    fn a_nudge_between_a_look_and_the_sleep_is_not_lost() {
        let growing = Growing::new(());
        let mut cursor = Cursor::new(Arc::clone(&growing), 0);
        assert_eq!(cursor.look(), Ahead::Pending);
        growing.nudge();
        assert!(cursor.has_news(|| unreachable!()));
    }
}
