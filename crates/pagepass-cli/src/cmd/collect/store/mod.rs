//! The collected files and their journal.
//!
//! An append goes straight into the stream's file, where `cat` sees it at once. A sync then makes
//! all appends so far durable: first the files, then one journal batch with each stream's length
//! and cursor. After a crash the files are cut back to those lengths, and the followers go on from
//! those cursors, so every byte is there once. Consumers get only what the journal has.

mod recover;
mod retention;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;

use self::recover::recover;
pub use self::retention::Retention;
use super::catalog::Catalog;
use super::metrics::Counts;
use super::name::{DIRECTORY_MODE, Missing, Name};
use super::record::{Key, Record};
use super::stream::{self, Owner, Rotation, State, Stream};
use crate::base::failure::{Failure, say};
use crate::net::wire::{Change, Journal};

/// Of the journal's values.
const VERSION: u32 = 2;
/// Holds the journal and the spools. No host's name starts with a dot.
const STATE: &str = ".pagepass";
/// The most threads that sync files at once, and the fewest files that are worth one.
const SYNC_THREADS: usize = 16;
const SYNC_SHARE: usize = 4;

/// Counts the syncs that have begun. An append is durable once the sync of its round has ended.
pub type Round = u64;

#[derive(Debug, Default)]
struct Rounds {
    /// The streams that the next sync covers.
    listed: Vec<Arc<Stream>>,
    begun: Round,
    ended: Round,
    /// The last sync that failed, and why.
    failed: Option<(Round, String)>,
}

/// Locks are taken in this order: `journal`, `streams`, a stream's state, `rounds`.
pub struct Store {
    pub root: File,
    pub catalog: Catalog,
    pub counts: Counts,
    path: PathBuf,
    pub rotation: Rotation,
    /// Each listed stream holds a descriptor.
    max_listed: usize,
    journal: Mutex<Journal>,
    streams: Mutex<HashMap<Name, Weak<Stream>>>,
    rounds: Mutex<Rounds>,
    appended: Condvar,
}

impl Store {
    pub fn open(path: &Path, rotation: Rotation, max_listed: usize) -> Result<Self, Failure> {
        let created = fs::DirBuilder::new().recursive(true).mode(DIRECTORY_MODE).create(path);
        let root = created.and_then(|()| File::open(path));
        let root =
            root.map_err(|e| Failure::cannot(format_args!("collect in {}", path.display()), e))?;
        let mut journal = Journal::open(&path.join(STATE), "collect", VERSION)?;
        let (mended, catalog) = (recover(&root, &journal)?, Catalog::default());
        // A full disk must not keep the collector from starting. The next claim tries again.
        let _ = journal.commit(&mended);
        catalog.apply(journal.entries());
        let (counts, streams, rounds, appended) = Default::default();
        let (path, journal) = (path.to_owned(), Mutex::new(journal));
        Ok(Self {
            root,
            catalog,
            counts,
            path,
            rotation,
            max_listed,
            journal,
            streams,
            rounds,
            appended,
        })
    }

    /// On the same file system as the files.
    pub fn spool_directory(&self) -> PathBuf {
        self.path.join(STATE)
    }

    /// Hands streams to `owner`, each with its durable cursor or with the reason why not.
    pub fn claim(&self, names: &[Name], owner: Owner) -> Result<Vec<Claim>, Failure> {
        let mut journal = self.journal.lock().unwrap();
        let streams: Vec<_> = names.iter().map(|name| self.take(&journal, name, owner)).collect();
        // An earlier connection can add no more, but what it added may not be durable yet.
        if streams.iter().flatten().any(|stream| stream.state.lock().unwrap().is_listed) {
            self.sync_locked(&mut journal)?;
        }
        let mut batch = Batch::default();
        let mut prepare = |stream: Arc<Stream>| {
            let mut state = stream.state.lock().unwrap();
            let prepared = self.prepare(&stream.name, &mut state, 0, &mut batch);
            state.owner = state.owner.filter(|_| prepared.is_ok());
            let cursor = state.record.cursor.clone();
            drop(state);
            prepared.map(|()| (stream, cursor))
        };
        let claims: Vec<_> =
            streams.into_iter().map(|stream| stream.and_then(&mut prepare)).collect();
        let committed = self.commit(batch, &mut journal);
        if committed.is_err() {
            claims.iter().flatten().for_each(|(stream, _)| roll_back(stream, &journal, None));
        }
        committed.map(|()| claims)
    }

    /// A follower takes over from its own earlier connection, but not from another follower.
    fn take(&self, journal: &Journal, name: &Name, owner: Owner) -> Result<Arc<Stream>, Failure> {
        let mut streams = self.streams.lock().unwrap();
        if streams.len() == streams.capacity() {
            streams.retain(|_, stream| stream.strong_count() > 0);
        }
        let stream = streams.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let state = State { record: durable(journal, name), ..State::default() };
            Arc::new(Stream { name: name.clone(), state: Mutex::new(state) })
        });
        streams.insert(name.clone(), Arc::downgrade(&stream));
        let mut state = stream.state.lock().unwrap();
        if state.owner.is_some_and(|old| old.follower != owner.follower) {
            return Err(Failure::new("another follower is shipping it under the same host name")
                .remedy("give one of them another --host"));
        }
        state.owner = Some(owner);
        drop(state);
        Ok(stream)
    }

    pub fn release(&self, stream: &Stream, owner: Owner) {
        stream.state.lock().unwrap().owner.take_if(|current| *current == owner);
    }

    /// Makes sure that a stream with nothing to sync has a file with room for `more` bytes.
    fn prepare(
        &self,
        name: &Name,
        state: &mut State,
        more: u64,
        batch: &mut Batch,
    ) -> Result<(), Failure> {
        let before = state.record.clone();
        let mut work = || {
            let directory = name.open_parent(&self.root, Missing::Create)?;
            let mut segments = state.record.find_segments(name, &directory)?;
            let file = stream::open(name, &directory, Missing::Create)?;
            state.record.adopt(&file)?;
            if state.is_full(&file, more, self.rotation) {
                segments.extend(state.rotate(name, &directory, self.rotation.keep)?);
                state.record.adopt(&stream::open(name, &directory, Missing::Create)?)?;
            }
            Ok((directory, segments))
        };
        match work() {
            Ok(_) if state.record == before => {}
            Ok((directory, segments)) => {
                batch.changes.extend(segments);
                batch.changes.push(state.record.change(name, Key::Current));
                batch.directories.insert(name.parent().to_owned(), directory.into());
            }
            Err(error) => {
                state.record = before;
                return Err(self.cannot_write(name, error));
            }
        }
        Ok(())
    }

    /// Adds `len` bytes, which `write` puts at the given offset, and moves the cursor with them.
    pub fn append(
        &self,
        stream: &Arc<Stream>,
        owner: Owner,
        (len, cursor): (u64, &[u8]),
        write: impl FnOnce(&File, u64) -> io::Result<()>,
    ) -> Result<Round, Failure> {
        let name = &stream.name;
        let mut state = stream.state.lock().unwrap();
        let mut file = state.file_for(name, &self.root, len, self.rotation);
        if file.is_none() && state.owner == Some(owner) {
            drop(state);
            self.renew(stream, owner, len)?;
            state = stream.state.lock().unwrap();
            // It has room now, even if it has just grown old.
            file = state.file_for(name, &self.root, 0, self.rotation);
        }
        let Some(file) = file.filter(|_| state.owner == Some(owner)) else {
            return Err(self.last_failure(name));
        };
        if let Err(error) = write(&file, state.record.len) {
            let _ = file.set_len(state.record.len);
            return Err(self.cannot_write(name, error));
        }
        state.file = Some(file);
        state.record.grow(len);
        cursor.clone_into(&mut state.record.cursor);

        let mut rounds = self.rounds.lock().unwrap();
        if !std::mem::replace(&mut state.is_listed, true) {
            rounds.listed.push(Arc::clone(stream));
            self.appended.notify_one();
        }
        let (round, is_crowded) = (rounds.begun + 1, rounds.listed.len() >= self.max_listed);
        drop((rounds, state));
        if is_crowded {
            self.sync()?;
        }
        Ok(round)
    }

    /// Rotates a full file, or takes on one that somebody moved or deleted.
    fn renew(&self, stream: &Stream, owner: Owner, more: u64) -> Result<(), Failure> {
        let mut journal = self.journal.lock().unwrap();
        self.sync_locked(&mut journal)?;
        let (mut state, mut batch) = (stream.state.lock().unwrap(), Batch::default());
        if state.owner == Some(owner) {
            self.prepare(&stream.name, &mut state, more, &mut batch)?;
        }
        drop(state);
        self.commit(batch, &mut journal).inspect_err(|_| roll_back(stream, &journal, None))
    }

    /// Makes every append so far durable. If that fails, they are undone.
    pub fn sync(&self) -> Result<(), Failure> {
        self.sync_locked(&mut self.journal.lock().unwrap())
    }

    fn sync_locked(&self, journal: &mut Journal) -> Result<(), Failure> {
        let (round, streams) = {
            let mut rounds = self.rounds.lock().unwrap();
            rounds.begun += 1;
            (rounds.begun, std::mem::take(&mut rounds.listed))
        };
        let (mut files, mut batch) = (Vec::new(), Batch::default());
        for stream in &streams {
            let mut state = stream.state.lock().unwrap();
            state.is_listed = false;
            files.push(state.file.take());
            batch.changes.push(state.record.change(&stream.name, Key::Current));
        }
        let result = sync_files(&files.iter().flatten().cloned().collect::<Vec<_>>())
            .map_err(|error| Failure::cannot(format_args!("sync {}", self.path.display()), error))
            .and_then(|()| self.commit(batch, journal));
        if let Err(failure) = &result {
            self.rounds.lock().unwrap().failed = Some((round, failure.to_string()));
            for (stream, file) in streams.iter().zip(files) {
                roll_back(stream, journal, file);
            }
        }
        self.rounds.lock().unwrap().ended = round;
        result
    }

    /// The last round that has ended, unless one failed from `since` on: an append that waited for
    /// that one is gone.
    pub fn durable_round(&self, since: Round) -> Result<Round, Failure> {
        let rounds = self.rounds.lock().unwrap();
        match &rounds.failed {
            Some((round, why)) if *round >= since => Err(Failure::new(why)),
            _ => Ok(rounds.ended),
        }
    }

    /// Syncs for ever, `delay` after each first append, so that those that follow share the cost.
    pub fn keep_syncing(&self, delay: Duration) -> ! {
        loop {
            drop(self.appended.wait_while(self.rounds.lock().unwrap(), |r| r.listed.is_empty()));
            thread::sleep(delay);
            if let Err(failure) = self.sync() {
                say(failure);
            }
        }
    }

    /// Takes every stream from its owner, and syncs: no file is left with bytes to cut off.
    pub fn close(&self) -> Result<(), Failure> {
        let mut journal = self.journal.lock().unwrap();
        for stream in self.streams.lock().unwrap().values().filter_map(Weak::upgrade) {
            stream.state.lock().unwrap().owner = None;
        }
        let result = self.sync_locked(&mut journal);
        let _ = journal.commit(&self.catalog.unsaved_times());
        // Never unlocked, so that nothing is claimed again.
        std::mem::forget(journal);
        result
    }

    fn commit(&self, batch: Batch, journal: &mut Journal) -> Result<(), Failure> {
        let synced = batch.directories.values().try_for_each(File::sync_all);
        let committed = synced.and_then(|()| journal.commit(&batch.changes));
        committed
            .map_err(|e| Failure::cannot(format_args!("write {}", journal.path().display()), e))?;
        self.catalog.apply(batch.changes.iter().map(|(key, value)| (&key[..], &value[..])));
        Ok(())
    }

    fn last_failure(&self, name: &Name) -> Failure {
        match &self.rounds.lock().unwrap().failed {
            Some((_, why)) => {
                Failure::new(format_args!("{name} was closed; the last failure: {why}"))
            }
            None => Failure::new(format_args!("{name} has been closed or taken over")),
        }
    }

    pub fn cannot_write(&self, name: &Name, error: io::Error) -> Failure {
        let errno = Errno::from_io_error(&error);
        let failure = Failure::cannot(format_args!("write {}/{name}", self.path.display()), error);
        match errno {
            Some(Errno::NOSPC | Errno::DQUOT) => failure.remedy("make room, and shipping resumes"),
            Some(Errno::LOOP | Errno::NOTDIR | Errno::ISDIR) => {
                failure.remedy("move the link, file or directory that is in the way")
            }
            _ => failure,
        }
    }
}

/// A stream and its cursor.
pub type Claim = Result<(Arc<Stream>, Vec<u8>), Failure>;

/// Records to commit, and the directories whose new names they rely on.
#[derive(Default)]
struct Batch {
    changes: Vec<Change>,
    directories: HashMap<PathBuf, File>,
}

fn durable(journal: &Journal, name: &Name) -> Record {
    journal.get(name.as_bytes()).and_then(|bytes| Record::decode(bytes).ok()).unwrap_or_default()
}

/// Puts a stream back to what the journal says. Its follower must ask again where that is.
fn roll_back(stream: &Stream, journal: &Journal, file: Option<Arc<File>>) {
    let mut state = stream.state.lock().unwrap();
    (state.record, state.owner) = (durable(journal, &stream.name), None);
    if let Some(file) = state.file.take().or(file) {
        let _ = file.set_len(state.record.len);
    }
}

/// Syncs that run side by side share the file system's commits and the disk's flushes. `syncfs`
/// would be one call, but waits for everything that any program has written there.
fn sync_files(files: &[Arc<File>]) -> io::Result<()> {
    let sync = |share: &[Arc<File>]| share.iter().try_for_each(|file| file.sync_data());
    let mut shares = files.chunks(files.len().div_ceil(SYNC_THREADS).max(SYNC_SHARE));
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let start =
            |share| (share, thread::Builder::new().spawn_scoped(scope, move || sync(share)));
        let others: Vec<_> = shares.map(start).collect();
        others.into_iter().fold(sync(own), |result, (share, thread)| {
            result.and(thread.map_or_else(|_| sync(share), |thread| thread.join().unwrap()))
        })
    })
}
