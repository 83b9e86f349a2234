//! The end that has the sources.
//!
//! The walk offers what it finds without waiting for answers. One thread reads the answers and
//! turns them into jobs, and a [`Worker`] for each stream does those. The reading thread never
//! writes, so the two ends cannot both be stuck writing.

mod mirror;
mod pack;
mod queue;
mod worker;

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use self::mirror::{Introduced, Listings};
use self::queue::{Job, Outgoing, Queue};
use self::worker::Worker;
use super::Connections;
use super::delta::Signature;
use super::frames::{self, Destination, MAX_FIELDS, MAX_OFFERS, ROOT};
use super::session::{Session, spawn, totals};
use super::streams::Stream;
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::entry::{Entry, Place, now};
use crate::fs::transfer::fault::{self, Fault};
use crate::fs::transfer::ledger::Ledger;
use crate::fs::transfer::mirror::Listing;
use crate::fs::transfer::walk::{Exclude, Folder, Sink, Threads, Walk};
use crate::net::wire::{Decoder, Encoder, Error, Reader};

/// Offers and answers wait for at most this many more before they are passed on.
const BATCH: u64 = 128;
/// More items than one listing has.
const MAX_LISTED: u64 = 16 << 10;

pub struct Sender<'a> {
    session: &'a Session,
    engine: &'a Engine,
    queue: Queue,
    last_id: AtomicU64,
    /// Directories that are done with, for the walk to tell of. Any thread may drop one.
    left: Arc<Mutex<Vec<u64>>>,
    listings: Mutex<Listings>,
    /// For the thread that reads to take. Once that has ended, nobody waits for an answer.
    answers: Mutex<Option<SyncSender<Vec<u8>>>>,
    introduced: Mutex<Introduced>,
    ledger: Ledger,
}

/// A directory that the receiver keeps open under this id.
pub struct FarDir {
    id: u64,
    left: Arc<Mutex<Vec<u64>>>,
}

impl Drop for FarDir {
    fn drop(&mut self) {
        self.left.lock().unwrap().extend((self.id != ROOT).then_some(self.id));
    }
}

impl<'a> Sender<'a> {
    pub fn new(session: &'a Session, engine: &'a Engine) -> Self {
        let (answers, answered) = sync_channel(MAX_OFFERS);
        Self {
            session,
            engine,
            queue: Queue::new(),
            last_id: ROOT.into(),
            left: Arc::default(),
            listings: Listings::new(answered),
            answers: Mutex::new(Some(answers)),
            introduced: Mutex::default(),
            ledger: Ledger::default(),
        }
    }

    /// How many entries the walk has told of.
    pub fn entries(&self) -> u64 {
        self.last_id.load(Relaxed)
    }

    /// Sends everything, and returns the receiver's totals once it has synced.
    pub fn run(
        &self,
        Connections { mut control, streams }: Connections,
        sources: &[PathBuf],
        resolved: &Destination,
        exclude: &Exclude,
    ) -> Result<Value, Error> {
        let (Engine { options, report, .. }, session) = (self.engine, self.session);
        let split = |Stream { connection, ring, .. }| {
            (Mutex::new(connection.writer), ring.map(|ring| (ring, connection.reader)))
        };
        let (writers, mut rings): (Vec<_>, Vec<_>) = streams.into_iter().map(split).unzip();
        let (mut answer, mut held) = (None, Vec::new());
        std::thread::scope(|scope| {
            let listen = crate::fs::transfer::walk::thread().spawn_scoped(scope, || {
                let answers = self.answers.lock().unwrap().take().expect("this runs once");
                answer = session.check(self.listen(&mut control, &answers, &mut held));
                self.queue.close();
            });
            if session.check(listen.map_err(Error::Io)).is_none() {
                return;
            }
            std::thread::scope(|scope| {
                let workers = writers.len().max(1);
                for index in 0..workers {
                    let (stream, ring) =
                        (writers.get(index), rings.get_mut(index).and_then(Option::take));
                    spawn(scope, session, move || Worker::new(self, stream, ring, workers).run());
                }
                session.check(session.send(frames::CLOCK, [now() as u64], &[]));
                // One thread, because a directory must be told of before what is in it.
                let walk =
                    Walk { sink: self, options, exclude, report, threads: Threads::exactly(1) };
                let root = || FarDir { id: ROOT, left: Arc::clone(&self.left) };
                walk.run(
                    sources,
                    resolved.rename.as_deref(),
                    root,
                    &Place::root(&resolved.path, None),
                );
                self.queue.close();
            });
            session.check(session.send_totals(frames::FINISH, report));
        });
        if options.mirror.as_ref().is_some_and(|rules| rules.removes_sources)
            && !session.is_broken()
        {
            self.ledger.remove(&held, options, report);
            session.check(session.send_totals(frames::FINISH, report));
        }
        session.outcome(answer)
    }

    fn listen(
        &self,
        reader: &mut Reader,
        answers: &SyncSender<Vec<u8>>,
        held: &mut Vec<u128>,
    ) -> Result<Value, Error> {
        for count in 1_u64.. {
            if !reader.has_input() || count % BATCH == 0 {
                self.queue.wake();
            }
            let frame = reader.frame()?;
            self.session.heard.store(count, Relaxed);
            let id = Decoder::new(&frame.head).u64();
            match frame.kind {
                frames::WANT => {
                    let file = self.queue.get(id?)?;
                    let size = file.entry.meta.size;
                    let ranges = frames::get_ranges(reader.payload(MAX_FIELDS)?, size)?;
                    self.advance(&file, size - ranges.iter().map(|r| r.end - r.start).sum::<u64>());
                    self.queue.push_back(file, Job::Send(ranges));
                }
                frames::COMPARE => self.queue.push_back(self.queue.get(id?)?, Job::Compare),
                frames::STORED => self.queue.push_front(self.queue.get(id?)?, Job::Confirm),
                frames::SETTLED => self.queue.settle(id?, |file| self.advance(file, u64::MAX))?,
                frames::SIGNATURE => {
                    let mut head = Decoder::new(&frame.head);
                    let (file, start) = (self.queue.get(head.u64()?)?, head.u64()?);
                    let signature = Signature::get(reader.payload(MAX_FIELDS)?)?;
                    self.queue.push_back(file, Job::Delta(signature, start, head.u64()? != 0));
                }
                frames::NEEDED => {
                    let answer = reader.payload(MAX_LISTED)?.to_vec();
                    answers.try_send(answer).map_err(|_| Error::Malformed)?;
                }
                frames::HELD if (held.len() as u64) < self.entries() => {
                    let digests = reader.payload(MAX_FIELDS)?.as_chunks().0;
                    held.extend(digests.iter().copied().map(u128::from_be_bytes));
                }
                frames::FINISHED => break,
                _ => self.session.relay(&frame, reader)?,
            }
        }
        // A receiver cannot be finished with what it has not been told of.
        if self.queue.is_closed() { totals(reader) } else { Err(Error::Malformed) }
    }

    /// Moves the progress bar by up to `bytes` of `file`.
    fn advance(&self, file: &Outgoing, bytes: u64) {
        let less = |left: u64| Some(left.saturating_sub(bytes));
        let (Ok(left) | Err(left)) = file.unaccounted.fetch_update(Relaxed, Relaxed, less);
        self.engine.report.sent.fetch_add(left.min(bytes), Relaxed);
    }

    fn describe(&self, entry: &Entry) -> fault::Result<Encoder> {
        self.introduce(entry);
        let name =
            if self.engine.options.mirror.is_some() { &entry.name.to } else { entry.name.from() };
        let fields = frames::put_entry(entry, name);
        // With room for a link's text.
        if fields.len() as u64 > MAX_FIELDS - (1 << 16) {
            return Err(Fault::source("send", "its extended attributes are over 16 MiB"));
        }
        Ok(fields)
    }

    fn tell(&self, kind: u8, [id, parent]: [u64; 2], fields: &[u8]) {
        self.session.check(self.tell_left().and_then(|()| {
            self.session.send(kind, [id, parent], fields)?;
            if id % BATCH == 0 { self.session.flush() } else { Ok(()) }
        }));
    }

    fn tell_left(&self) -> Result<(), Error> {
        let left = std::mem::take(&mut *self.left.lock().unwrap());
        left.into_iter().try_for_each(|id| self.session.send(frames::LEAVE, [id], &[]))
    }

    fn flush(&self) {
        self.session.check(self.tell_left().and_then(|()| self.session.flush()));
    }

    fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }
}

impl Sink for Sender<'_> {
    type Dir = FarDir;
    type State = ();
    const READS: bool = false;

    fn directory(&self, at: &Folder<FarDir>, entry: &Entry) -> fault::Result<FarDir> {
        let id = self.next_id();
        self.tell(frames::DIRECTORY, [id, at.dir.id], &self.describe(entry)?);
        Ok(FarDir { id, left: Arc::clone(&self.left) })
    }

    fn file(
        &self,
        (): &mut (),
        at: &Arc<Folder<FarDir>>,
        entry: &Entry,
        _: Option<OwnedFd>,
    ) -> fault::Result<()> {
        let (id, fields) = (self.next_id(), self.describe(entry)?);
        if !entry.meta.kind().is_file() {
            self.session.reads_stream.store(true, Relaxed);
        }
        let file =
            Outgoing::new(id, Arc::clone(at), entry.clone(), self.engine.options.mirror.is_some());
        self.queue.offer(file, || self.flush());
        self.tell(frames::OFFER, [id, at.dir.id], &fields);
        Ok(())
    }

    fn node(&self, at: &Folder<FarDir>, entry: &Entry, text: &CStr) -> fault::Result<()> {
        let mut fields = self.describe(entry)?;
        self.tell(frames::NODE, [self.next_id(), at.dir.id], fields.bytes(text.to_bytes()));
        Ok(())
    }

    fn sifts(&self, _: &FarDir) -> bool {
        true
    }

    fn sift(&self, at: &Arc<Folder<FarDir>>, listing: Listing) -> fault::Result<Vec<bool>> {
        self.list(at, listing).map(|()| Vec::new())
    }

    fn ledger(&self) -> Option<&Ledger> {
        Some(&self.ledger)
    }

    fn end_round(&self) {
        self.offer_answered(&mut self.listings.lock().unwrap(), 0);
        self.flush();
        self.queue.wait_until_empty();
        self.flush();
    }

    fn is_closed(&self) -> bool {
        self.session.is_broken()
    }
}
