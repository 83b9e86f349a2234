//! One stream's thread: it reads files and sends their bytes.

mod delta;

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pagepass::{Method, Side};
use rustix::io::{pread, retry_on_intr};

use super::Sender;
use super::pack::Packer;
use super::queue::{Job, Outgoing};
use crate::fs::transfer::data::{Mover, Pieces, Source};
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault};
use crate::fs::transfer::options::When;
use crate::fs::transfer::report::Way;
use crate::net::remote::TransferError;
use crate::net::remote::frames::{self, head};
use crate::net::remote::ring::{Ring, SLOT};
use crate::net::wire::{Error, Reader, Writer};

/// The bytes in one frame, which is the most that a stream loses when it breaks.
const FRAME: u64 = 1 << 20;

pub struct Worker<'a> {
    sender: &'a Sender<'a>,
    /// The stream, or the control connection if there is none.
    writer: &'a Mutex<Writer>,
    has_stream: bool,
    /// With the stream's other half, on which its slots are freed.
    ring: Option<(Ring, Reader)>,
    workers: usize,
    mover: Mover,
    packer: Packer,
    compresses: bool,
}

impl<'a> Worker<'a> {
    pub fn new(
        sender: &'a Sender<'a>,
        stream: Option<&'a Mutex<Writer>>,
        ring: Option<(Ring, Reader)>,
        workers: usize,
    ) -> Self {
        let writer = stream.unwrap_or(&sender.session.control);
        let compresses = sender.engine.options.mirror.as_ref().is_some_and(|rules| rules.compress);
        Self {
            packer: Packer::new(compresses),
            compresses,
            sender,
            writer,
            has_stream: stream.is_some(),
            ring,
            workers,
            mover: Mover::default(),
        }
    }

    pub fn run(mut self) -> Result<(), Error> {
        let queue = &self.sender.queue;
        loop {
            let mut jobs = queue.take(false);
            if jobs.is_empty() {
                self.flush()?;
                jobs = queue.take(true);
            }
            if jobs.is_empty() {
                break;
            }
            jobs.into_iter().try_for_each(|(file, job)| self.attempt(&file, job))?;
        }
        if let Some((ring, reader)) = &mut self.ring {
            ring.drain(reader)?;
        }
        if self.has_stream {
            self.send(frames::FINISH, [], &[])?;
        }
        self.flush()
    }

    fn attempt(&mut self, file: &Arc<Outgoing>, job: Job) -> Result<(), Error> {
        if file.is_over.load(Relaxed) {
            return Ok(());
        }
        match self.work(file, job) {
            Ok(()) => Ok(()),
            Err(TransferError::Connection(error)) => Err(error),
            Err(TransferError::File(_)) if file.is_over.swap(true, Relaxed) => Ok(()),
            Err(TransferError::File(fault)) => {
                self.sender.engine.report.fault(&file.folder.place, &file.entry.name, fault);
                self.send(frames::CANCEL, [file.id], &[])
            }
        }
    }

    fn work(&mut self, file: &Arc<Outgoing>, job: Job) -> Result<(), TransferError> {
        let (engine, entry) = (self.sender.engine, &file.entry);
        let opened;
        let source = match file.source.get() {
            Some(source) => source,
            None => {
                opened = self.open(file)?;
                // A small file is done with in one job, and thousands of them can be on offer.
                if file.is_small() { &opened } else { file.source.get_or_init(|| opened) }
            }
        };
        let is_as_offered = source.meta.size == entry.meta.size;
        let is_ordered = file.is_small()
            || source.len.is_none()
            || !is_as_offered
            || Mover::hashes_in_flight(engine, source);
        let is_whole = |ranges: &[Range<u64>]| {
            ranges.iter().map(|range| range.end - range.start).sum::<u64>() == entry.meta.size
        };
        match job {
            // What the receiver has from an earlier run belongs to the state that was offered.
            Job::Send(ranges) if !is_as_offered && !is_whole(&ranges) => Err(Fault::changed())?,
            Job::Delta(_, start, _)
                if source.len.is_none()
                    || (start > 0 && !is_as_offered)
                    || start > entry.meta.size =>
            {
                Err(Fault::changed())?
            }
            Job::Delta(signature, start, is_in_place) => {
                self.as_delta(file, source, (&signature, start, is_in_place))
            }
            Job::Confirm if !is_as_offered => Err(Fault::changed())?,
            Job::Compare if engine.options.dry_run && (source.len.is_none() || !is_as_offered) => {
                // No file has this hash, so the receiver lists the copy without being sent it.
                Ok(self.send(frames::DIGEST, [file.id], &[0; 32])?)
            }
            Job::Compare if source.len.is_some() && is_as_offered => {
                let hash = self.hash_alongside(file, source)?;
                Ok(self.send(frames::DIGEST, [file.id], hash.as_bytes())?)
            }
            Job::Compare => self.in_order(file, source),
            Job::Send(_) if is_ordered => self.in_order(file, source),
            Job::Send(ranges) => {
                self.call_for_help(file, source, ranges);
                self.in_pieces(file, source)
            }
            Job::Help => self.in_pieces(file, source),
            Job::Confirm => {
                let hash = engine.options.verify.then(|| self.hash_alongside(file, source));
                self.commit(file, source, entry.meta.size, hash.transpose()?)
            }
        }
    }

    /// A file that has grown since it was offered is taken as it is now. It may have been rewritten
    /// meanwhile, and must not be cut to its old length.
    fn open(&self, file: &Outgoing) -> Result<Source, Fault> {
        let (engine, offered) = (self.sender.engine, file.entry.meta);
        let fd = file.folder.open(&file.entry.name, offered.kind())?;
        let now = Meta::of(&fd).or_source("read")?;
        let has_grown = now.grew_since(&offered) && !engine.options.allow_changing;
        let source = Source::new(fd, if has_grown { now } else { offered }, engine);
        // What is sent by reference is read only when it arrives.
        Ok(if file.is_small() { source } else { source.noting_ends() })
    }

    /// Hashes the source while the receiver hashes what it has.
    fn hash_alongside(
        &mut self,
        file: &Outgoing,
        source: &Source,
    ) -> Result<blake3::Hash, TransferError> {
        if !file.is_small() {
            self.send(frames::REHASH, [file.id], &[])?;
            self.flush()?;
        }
        let hash = self.mover.hash(self.sender.engine, source.fd(), source.cache, source.meta.size);
        let hash = hash.or_source("read")?;
        source.check()?;
        Ok(hash)
    }

    fn commit(
        &mut self,
        file: &Outgoing,
        source: &Source,
        len: u64,
        mut hash: Option<blake3::Hash>,
    ) -> Result<(), TransferError> {
        source.check()?;
        if source.has_grown() {
            let again = self.mover.hash(self.sender.engine, source.fd(), source.cache, len);
            hash = Some(again.or_source("read")?);
            source.check()?;
        }
        let hash = hash.as_ref().map_or(&[][..], |hash| hash.as_bytes());
        Ok(self.send(frames::COMMIT, [file.id, len, source.has_grown().into()], hash)?)
    }

    /// Sends a file from first byte to last through memory, and commits it.
    fn in_order(&mut self, file: &Outgoing, source: &Source) -> Result<(), TransferError> {
        let mut hasher = self.sender.engine.options.verify.then(blake3::Hasher::new);
        let end = source.len.unwrap_or(u64::MAX);
        let mut offset = 0;
        while offset < end && !file.is_over.load(Relaxed) {
            match self.through_memory(file, source, offset..end, hasher.as_mut())? {
                0 => break,
                len => offset += len,
            }
        }
        self.commit(file, source, offset, hasher.map(|hasher| hasher.finalize()))
    }

    fn call_for_help(&self, file: &Arc<Outgoing>, source: &Source, ranges: Vec<Range<u64>>) {
        let (Sender { engine, queue, .. }, size) = (self.sender, source.meta.size);
        *file.pieces.lock().unwrap() = Some(Pieces::new(source, ranges, engine));
        for _ in 1..size.div_ceil(engine.piece_len()).min(self.workers as u64) {
            queue.push_front(Arc::clone(file), Job::Help);
        }
        queue.wake();
    }

    fn in_pieces(&mut self, file: &Outgoing, source: &Source) -> Result<(), TransferError> {
        let options = &self.sender.engine.options;
        let next = || file.pieces.lock().unwrap().as_mut()?.next(source);
        while let Some(piece) = next() {
            let (mut noted, mut offset) = (piece.start, piece.data.start);
            self.sender.advance(file, piece.hole());
            while noted < piece.data.end {
                if file.is_over.load(Relaxed) {
                    return Ok(());
                }
                offset += match offset..piece.data.end {
                    rest if rest.is_empty() => 0,
                    rest if options.direct
                        || self.compresses
                        || options.allow_changing
                        || options.sparse == When::Always =>
                    {
                        self.through_memory(file, source, rest, None)?
                    }
                    rest if self.ring.is_some() => self.by_rdma(file, source, rest)?,
                    rest => self.by_reference(file, source, rest)?,
                };
                // Only now may the receiver note the range: a failed read pads its frame with zeros.
                source.check()?;
                self.send(frames::PIECE, [file.id, noted, offset], &[])?;
                self.flush()?;
                noted = offset;
            }
        }
        Ok(())
    }

    /// Sends the start of `range` by sendfile where that is possible, and returns how much.
    fn by_reference(
        &self,
        file: &Outgoing,
        source: &Source,
        range: Range<u64>,
    ) -> Result<u64, TransferError> {
        let len = (range.end - range.start).min(FRAME).min(self.sender.engine.step() as u64);
        let mut writer = self.writer.lock().unwrap();
        let before = Writer::METHODS.map(|method| (method, writer.sent_by(method)));
        let head = head([file.id, range.start]);
        match writer.send_file(frames::DATA, head.as_flattened(), source.fd(), range.start, len) {
            Err(Error::File(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                Err(Fault::changed())?
            }
            Err(Error::File(error)) => Err(Fault::new(Side::Source, "read", error))?,
            result => result?,
        }
        let moved = before.map(|(method, before)| (writer.sent_by(method) - before, method));
        drop(writer);
        let method = moved.into_iter().max().map_or(Method::ReadWrite, |(_, method)| method);
        self.moved(file, Way::By(method), [len; 2])?;
        Ok(len)
    }

    /// Reads the start of `range` into registered memory, sends it, and returns how much.
    fn by_rdma(
        &mut self,
        file: &Outgoing,
        source: &Source,
        range: Range<u64>,
    ) -> Result<u64, TransferError> {
        let (ring, reader) = self.ring.as_mut().expect("the caller has looked");
        let len = (range.end - range.start).min(SLOT.min(self.sender.engine.step()) as u64);
        let room = ring.room(reader, len as usize)?;
        let len = match retry_on_intr(|| pread(source.fd(), &mut *room, range.start)) {
            Ok(0) => Err(Fault::changed())?,
            read => read.or_source("read")?,
        };
        ring.send(&mut self.writer.lock().unwrap(), [file.id, range.start], len)?;
        self.moved(file, Way::Rdma, [len as u64; 2])?;
        Ok(len as u64)
    }

    /// Reads and sends the start of `range`, and returns how much. Holes are left out.
    fn through_memory(
        &mut self,
        file: &Outgoing,
        source: &Source,
        range: Range<u64>,
        hasher: Option<&mut blake3::Hasher>,
    ) -> Result<u64, TransferError> {
        let (engine, offset) = (self.sender.engine, range.start);
        let block = self.mover.block(engine);
        let len = source.read(block, range)?;
        let bytes = &block[..len];
        if let Some(hasher) = hasher {
            hasher.update(bytes);
        }
        let makes_holes = match engine.options.sparse {
            When::Auto => source.meta.has_holes(),
            sparse => sparse == When::Always,
        };
        if len > 0 && !(makes_holes && bytes.iter().all(|&byte| byte == 0)) {
            let mut writer = self.writer.lock().unwrap();
            // Small files are cheaper in the stream's batches than in a slot each.
            let (way, sent) =
                if let Some((ring, reader)) = self.ring.as_mut().filter(|_| !file.is_small()) {
                    for (part, at) in bytes.chunks(SLOT).zip((offset..).step_by(SLOT)) {
                        ring.room(reader, part.len())?.copy_from_slice(part);
                        ring.send(&mut writer, [file.id, at], part.len())?;
                    }
                    (Way::Rdma, len as u64)
                } else {
                    (source.cache.way(), self.packer.send(&mut writer, [file.id, offset], bytes)?)
                };
            drop(writer);
            self.moved(file, way, [len as u64, sent])?;
        }
        Ok(len as u64)
    }

    /// `len` bytes of the file took `sent` on the network.
    fn moved(&self, file: &Outgoing, way: Way, [len, sent]: [u64; 2]) -> Result<(), Error> {
        let engine = self.sender.engine;
        if engine.options.rate.is_some() {
            self.flush()?;
        }
        if !file.is_counted.swap(true, Relaxed) {
            engine.report.counts.add_files(way, 1);
        }
        self.sender.advance(file, len);
        engine.report.counts.add_bytes(way, len);
        engine.throttle(sent);
        Ok(())
    }

    fn send<const N: usize>(
        &self,
        kind: u8,
        numbers: [u64; N],
        payload: &[u8],
    ) -> Result<(), Error> {
        self.writer.lock().unwrap().send(kind, head(numbers).as_flattened(), payload)
    }

    fn flush(&self) -> Result<(), Error> {
        self.writer.lock().unwrap().flush()
    }
}
