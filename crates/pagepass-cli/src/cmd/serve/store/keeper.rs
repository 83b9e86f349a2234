//! The thread that makes the disk follow the index, in the order in which the index changed.

use std::io;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, LazyLock, PoisonError};
use std::time::{Duration, Instant};

use super::index::{BodyId, Key};
use super::object::Object;
use super::{Hot, State, Store};
use crate::daemon::reactor::Pool;

/// How often the disk's free space is looked at.
const PERIOD: Duration = Duration::from_secs(1);

/// A sync may take seconds, and must not hold up the records.
static SYNCS: LazyLock<Pool> = LazyLock::new(|| Pool::new("store-sync", 8));

pub enum Chore {
    /// Unless a later ticket has been given out for the key.
    Save(Key, u64),
    /// The record, and this body.
    Remove(Key, BodyId),
    /// A body that was never listed.
    Discard(Key, BodyId),
    /// Makes a shard's removals durable.
    Sync(u8),
    /// Says that all earlier chores are done.
    Tell(Sender<()>),
}

impl Store {
    pub(super) fn start_keeper(&'static self) -> io::Result<()> {
        self.measure();
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        thread("store").spawn(move || self.keep())?;
        thread("store-scan").spawn(move || {
            (0..=u8::MAX).for_each(|shard| self.scan(shard));
            self.sweep_purged();
        })?;
        Ok(())
    }

    /// Returns once all that has been fetched would survive a restart. Blocks.
    pub fn flush(&self) {
        let objects: Vec<_> =
            self.lock().pinned.values().filter_map(|it| it.entry.object().cloned()).collect();
        objects.iter().for_each(|object| self.sync(object));
        self.finish_chores();
    }

    pub(super) fn finish_chores(&self) {
        let (done, wait) = mpsc::channel();
        self.add_chore(Chore::Tell(done));
        // The keeper never ends.
        let _ = wait.recv();
    }

    pub(super) fn add_chore(&self, chore: Chore) {
        self.lock().chores.push_back(chore);
        self.work.notify_one();
    }

    /// Has what `object` holds made durable, and only then entered in its record.
    pub(super) fn checkpoint(&'static self, object: &Arc<Object>) {
        let object = Arc::clone(object);
        SYNCS.run(move || self.sync(&object));
    }

    pub(super) fn save_soon(&self, state: &mut State, key: Key) {
        let Some(pinned) = state.pinned.get_mut(&key) else { return };
        (state.tickets, state.unsaved) = (state.tickets + 1, state.unsaved + 1);
        pinned.ticket = Some(state.tickets);
        state.chores.push_back(Chore::Save(key, state.tickets));
        self.work.notify_one();
    }

    /// Reads a shard into the index, unless that has been done. Blocks.
    pub(super) fn scan(&self, shard: u8) {
        let at = usize::from(shard);
        let _turn = self.scans[at].lock().unwrap_or_else(PoisonError::into_inner);
        if self.lock().is_scanned[at] {
            return;
        }
        let found = self.folder.scan(shard).map_err(|error| self.report("list objects", error));
        let state = &mut *self.lock();
        for (key, body, room) in found.unwrap_or_default() {
            state.index.put(key, body, room, true);
            // The free space was measured with it there.
            state.ceiling = state.ceiling.saturating_add(room);
            if state.doomed.contains(&key.url) {
                self.unlist(state, key);
            }
        }
        state.doomed.retain(|&url| super::folder::shard_of(url) != shard);
        state.is_scanned[at] = true;
    }

    fn sync(&self, object: &Object) {
        let mut state = self.lock();
        if state.entry_of(object).is_none() {
            return;
        }
        state.syncing += 1;
        drop(state);
        match object.sync() {
            Ok(()) => self.save_soon(&mut self.lock(), object.key),
            Err(error) => {
                self.remove(object.key, object.id);
                self.report("sync an object", error);
            }
        }
        self.lock().syncing -= 1;
    }

    fn keep(&self) {
        let mut due = Instant::now() + PERIOD;
        loop {
            let patience = due.saturating_duration_since(Instant::now());
            let waited =
                self.work.wait_timeout_while(self.lock(), patience, |it| it.chores.is_empty());
            let chore = waited.unwrap_or_else(PoisonError::into_inner).0.chores.pop_front();
            let done = match chore {
                None => Ok(()),
                Some(Chore::Save(key, ticket)) => self.save(key, ticket),
                Some(Chore::Remove(key, 0)) => self.folder.remove(key, 0),
                Some(Chore::Remove(key, id)) => {
                    self.folder.remove(key, 0).and(self.folder.remove(key, id))
                }
                Some(Chore::Discard(key, id)) => self.folder.remove(key, id),
                Some(Chore::Sync(shard)) => self.folder.sync(shard),
                Some(Chore::Tell(done)) => done.send(()).or(Ok(())),
            };
            done.unwrap_or_else(|error| self.report("write", error));
            if Instant::now() >= due {
                self.unpin_idle();
                self.measure();
                due = Instant::now() + PERIOD;
            }
        }
    }

    fn save(&self, key: Key, ticket: u64) -> io::Result<()> {
        let current = |state: &State| {
            let pinned = state.pinned.get(&key).filter(|pinned| pinned.ticket == Some(ticket));
            pinned.map(|pinned| Arc::clone(&pinned.entry))
        };
        let mut state = self.lock();
        state.unsaved -= 1;
        let Some(entry) = current(&state) else { return Ok(()) };
        drop(state);
        // Asked before the record is made, since a sync may end in between.
        let is_final =
            entry.object().is_none_or(|it| it.is_complete() && it.synced() == it.file.ranges());
        let record = entry.record();
        let written = record.map_or(Ok(()), |bytes| self.folder.write_record(key, &bytes));
        let state = &mut *self.lock();
        if current(state).is_none() {
        } else if written.is_err() {
            self.unlist(state, key);
        } else if is_final {
            state.pinned.remove(&key);
            // A body that has grown is opened afresh, now that its size is known.
            if entry.object().is_none() {
                self.hot.insert(key, Hot::Entry(entry));
            }
        } else {
            state.pinned.entry(key).and_modify(|pinned| pinned.ticket = None);
        }
        written
    }

    /// Closes the partial objects that nobody uses.
    fn unpin_idle(&self) {
        self.lock().pinned.retain(|_, pinned| {
            let is_used = pinned.entry.object().is_some_and(|object| Arc::strong_count(object) > 1);
            is_used || pinned.ticket.is_some() || Arc::strong_count(&pinned.entry) > 1
        });
    }

    /// Shrinks the store if others have filled its disk, and lets it grow again.
    fn measure(&self) {
        let Ok(space) = self.folder.space() else { return };
        let state = &mut *self.lock();
        // Room that is about to be freed must not be freed twice.
        if !state.chores.iter().any(|chore| matches!(chore, Chore::Remove(..))) {
            state.ceiling = state.index.bytes().saturating_add_signed(space.spare);
        }
        self.make_room(state);
    }
}
