//! One follower's connection.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use pagepass::Method;
use pagepass::copy::{Copier, Span};

use super::metrics::Counts;
use super::name::Name;
use super::store::{Round, Store};
use super::stream::{Owner, Stream};
use crate::base::failure::{Failure, say};
use crate::fs::scratch::scratch_file;
use crate::net::wire::logs::{MAX_CHUNK, MAX_LIST, MAX_OPEN, Reply, Request};
use crate::net::wire::{self, Connection, Decoder, Encoder, Malformed, Reader};

/// The most sources that one connection may have open.
const MAX_SOURCES: usize = 1_000_000;
/// How often a quiet connection looks whether its last appends have been synced.
const SYNC_CHECK: Duration = Duration::from_millis(50);

/// Why a session ended.
pub enum End {
    /// The connection failed or was closed.
    Wire(wire::Error),
    /// This end cannot go on, and the follower should hear why.
    Refused(Failure),
}

impl From<wire::Error> for End {
    fn from(error: wire::Error) -> Self {
        Self::Wire(error)
    }
}

impl From<Malformed> for End {
    fn from(_: Malformed) -> Self {
        Self::Wire(wire::Error::Malformed)
    }
}

impl From<Failure> for End {
    fn from(failure: Failure) -> Self {
        Self::Refused(failure)
    }
}

pub struct Session<'a> {
    store: &'a Store,
    counts: &'a Counts,
    connection: &'a mut Connection,
    host: &'a str,
    owner: Owner,
    streams: HashMap<u64, Arc<Stream>>,
    /// Where an offer waits for its commit, so that no reader of a collected file ever sees bytes
    /// that are then withdrawn. It is written over again and again, and never synced.
    spool: Option<File>,
    /// The source and the length of what is in the spool.
    offer: Option<(u64, u64)>,
    copier: Copier,
    appends: u64,
    /// For each sync that is awaited, what `appends` was after the last append that it covers.
    unsynced: VecDeque<(Round, u64)>,
}

impl<'a> Session<'a> {
    pub fn new(
        store: &'a Store,
        counts: &'a Counts,
        connection: &'a mut Connection,
        host: &'a str,
        owner: Owner,
    ) -> Self {
        let (streams, unsynced, spool, offer) = Default::default();
        // Blocks shared with the spool would have to be unshared by the next offer.
        let copier = Copier::new().immutable().without(Method::Reflink);
        Self {
            store,
            counts,
            connection,
            host,
            owner,
            streams,
            spool,
            offer,
            copier,
            appends: 0,
            unsynced,
        }
    }

    pub fn run(&mut self) -> End {
        let welcome = Reply::Welcome { file_size: self.store.rotation.size };
        let mut result = welcome.send(&mut self.connection.writer, &[]).map_err(End::from);
        loop {
            if let Err(end) = result {
                return end;
            }
            result = self.acknowledge().and_then(|()| self.serve());
        }
    }

    fn serve(&mut self) -> Result<(), End> {
        let reader = &mut self.connection.reader;
        if !self.unsynced.is_empty() && !reader.wait(Some(SYNC_CHECK))? {
            return Ok(());
        }
        let frame = reader.frame()?;
        let before = Reader::METHODS.map(|method| reader.received_by(method));
        match Request::parse(&frame)? {
            Request::Hello { .. } => return Err(Malformed.into()),
            Request::Open => return self.open(),
            Request::Chunk { source, cursor } => self.chunk(source, cursor)?,
            Request::Offer { source } => self.hold(source, frame.payload_len)?,
            Request::Commit { cursor } => self.commit(cursor)?,
            Request::Gap { source, len, cursor } => self.gap(source, len, cursor)?,
            Request::Close { source } => {
                self.streams.remove(&source).inspect(|old| self.store.release(old, self.owner));
            }
            Request::Sync => self.store.sync()?,
        }
        for (method, before) in Reader::METHODS.into_iter().zip(before) {
            self.counts.receive(method, self.connection.reader.received_by(method) - before);
        }
        Ok(())
    }

    fn acknowledge(&mut self) -> Result<(), End> {
        let Some(&(oldest, _)) = self.unsynced.front() else { return Ok(()) };
        let durable = self.store.durable_round(oldest)?;
        let synced = self.unsynced.partition_point(|&(round, _)| round <= durable);
        let Some((_, count)) = self.unsynced.drain(..synced).next_back() else { return Ok(()) };
        if self.unsynced.is_empty() && self.offer.is_none() {
            self.spool = None;
        }
        Ok(Reply::Synced { count }.send(&mut self.connection.writer, &[])?)
    }

    fn open(&mut self) -> Result<(), End> {
        let mut list = Decoder::new(self.connection.reader.payload(MAX_LIST)?);
        let mut sources = Vec::new();
        while !list.is_empty() && sources.len() <= MAX_OPEN {
            sources.push((list.u64()?, Name::new(self.host, list.bytes()?)));
        }
        if sources.len() > MAX_OPEN {
            return Err(Malformed.into());
        } else if self.streams.len() + sources.len() > MAX_SOURCES {
            let why = "a follower may ship at most 1,000,000 files at once (run several)";
            return Err(Failure::new(why).into());
        }
        let names: Vec<_> = sources.iter().filter_map(|(_, name)| name.clone().ok()).collect();
        let (mut claims, mut answers) =
            (self.store.claim(&names, self.owner)?.into_iter(), Encoder::new());
        for (id, name) in sources {
            match name.map_err(Failure::new).and_then(|_| claims.next().expect("one for each name"))
            {
                Ok((stream, cursor)) => {
                    let old = self.streams.insert(id, Arc::clone(&stream));
                    let replaced = old.filter(|old| !Arc::ptr_eq(old, &stream));
                    replaced.inspect(|old| self.store.release(old, self.owner));
                    answers.u8(1).bytes(&cursor)
                }
                Err(why) => answers.u8(0).bytes(why.to_string().as_bytes()),
            };
        }
        Ok(Reply::Opened.send(&mut self.connection.writer, &answers)?)
    }

    fn chunk(&mut self, source: u64, cursor: &[u8]) -> Result<(), End> {
        let stream = self.streams.get(&source).ok_or(Malformed)?;
        let bytes = self.connection.reader.payload(MAX_CHUNK)?;
        let write = |file: &File, offset| file.write_all_at(bytes, offset);
        let round = self.store.append(stream, self.owner, (bytes.len() as u64, cursor), write)?;
        self.await_sync(round);
        Ok(())
    }

    fn hold(&mut self, source: u64, len: u64) -> Result<(), End> {
        let stream = self.streams.get(&source).ok_or(Malformed)?;
        let cannot = |error| End::from(self.store.cannot_write(&stream.name, error));
        let spool = match &self.spool {
            Some(spool) => spool,
            None => self.spool.insert(scratch_file(&self.store.spool_directory()).map_err(cannot)?),
        };
        match self.connection.reader.payload_to_file(spool, 0) {
            Err(wire::Error::File(error)) => return Err(cannot(error)),
            other => other?,
        }
        self.offer = Some((source, len));
        Ok(Reply::Held.send(&mut self.connection.writer, &[])?)
    }

    fn commit(&mut self, cursor: &[u8]) -> Result<(), End> {
        let ((source, len), spool) = self.offer.take().zip(self.spool.as_ref()).ok_or(Malformed)?;
        let stream = self.streams.get(&source).ok_or(Malformed)?;
        let write = |file: &File, offset| {
            let span = Span::exactly(len).source_offset(0).sink_offset(offset);
            self.copier.copy(spool, file, span).map(drop).map_err(io::Error::from)
        };
        let round = self.store.append(stream, self.owner, (len, cursor), write)?;
        self.await_sync(round);
        Ok(())
    }

    fn gap(&mut self, source: u64, len: u64, cursor: &[u8]) -> Result<(), End> {
        let stream = self.streams.get(&source).ok_or(Malformed)?;
        let round = self.store.append(stream, self.owner, (0, cursor), |_, _| Ok(()))?;
        let size = if len == 0 { "an unknown number of".to_owned() } else { len.to_string() };
        say(format_args!("gap in {}: the follower lost {size} bytes", stream.name));
        self.counts.gap(len);
        self.await_sync(round);
        Ok(())
    }

    fn await_sync(&mut self, round: Round) {
        self.appends += 1;
        match self.unsynced.back_mut() {
            Some((last, count)) if *last == round => *count = self.appends,
            _ => self.unsynced.push_back((round, self.appends)),
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.streams.values().for_each(|stream| self.store.release(stream, self.owner));
    }
}
