//! One stream's thread: it stores the bytes that arrive, and names the files.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;

use pagepass::{Method, Side};
use zstd::zstd_safe::DCtx;

use super::Receiver;
use super::file::{IncomingFile, Open};
use crate::fs::transfer::data::{Block, Cache, Mover, Output};
use crate::fs::transfer::fault::{Blame, Fault};
use crate::fs::transfer::report::{Count, Way};
use crate::net::gather;
use crate::net::remote::TransferError;
use crate::net::remote::frames::{self, MAX_DATA};
use crate::net::remote::streams::Stream;
use crate::net::wire::{Connection, Decoder, Error, Frame, Reader};

/// Answers wait for at most this many frames.
const BATCH: u32 = 256;

/// Smaller frames are not worth waiting for as a whole.
const LARGE: u64 = 256 << 10;
/// The most of a payload that a reader has taken from the socket along with its head.
const READ_AHEAD: u64 = 64 << 10;

pub struct Worker<'a> {
    receiver: &'a Receiver<'a>,
    mover: Mover,
    block: Option<Block>,
    unpacker: Option<DCtx<'static>>,
    /// The last large frame came by splice, so the stream needs no decrypting here.
    splices: bool,
    /// Frames since the answers were last sent.
    unflushed: u32,
}

impl<'a> Worker<'a> {
    pub fn new(receiver: &'a Receiver<'a>) -> Self {
        Self {
            receiver,
            mover: Mover::default(),
            block: None,
            unpacker: None,
            splices: false,
            unflushed: 0,
        }
    }

    pub fn run(mut self, Stream { connection, mut ring, .. }: Stream) -> Result<(), Error> {
        let Connection { mut reader, mut writer, .. } = connection;
        loop {
            let frame = self.next_frame(&mut reader)?;
            match (frame.kind, &mut ring) {
                (frames::FINISH, _) => return Ok(()),
                (frames::PLACED, Some(ring)) => {
                    ring.receive(&mut writer, |bytes| {
                        self.handle(&frame, &mut reader, Some(bytes))
                    })?;
                }
                _ => self.handle(&frame, &mut reader, None)?,
            }
        }
    }

    /// Sends the answers so far before it waits, since the sender may be waiting for them.
    pub fn next_frame(&mut self, reader: &mut Reader) -> Result<Frame, Error> {
        self.unflushed += 1;
        if !reader.has_input() || self.unflushed >= BATCH {
            self.flush()?;
        }
        reader.frame()
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.unflushed = 0;
        self.receiver.session.flush()
    }

    /// `placed` is what RDMA has brought in the place of a payload.
    pub fn handle(
        &mut self,
        frame: &Frame,
        reader: &mut Reader,
        placed: Option<&[u8]>,
    ) -> Result<(), Error> {
        let mut head = Decoder::new(&frame.head);
        let file = self.receiver.files.lock().unwrap().get(&head.u64()?).cloned();
        // Frames for a file that has failed may still be on their way.
        let Some(file) = file else { return self.flush() };
        let result = self.work(&file, frame, head, reader, placed);
        // What is left of a payload looks like more input, though nothing may follow it.
        if result.is_err() {
            self.unflushed = BATCH;
        }
        self.receiver.settle_on_fault(&file, result)
    }

    fn work(
        &mut self,
        file: &IncomingFile,
        frame: &Frame,
        mut head: Decoder<'_>,
        reader: &mut Reader,
        placed: Option<&[u8]>,
    ) -> Result<(), TransferError> {
        let Receiver { engine, session, .. } = self.receiver;
        let mut number = || head.u64().map_err(Error::from);
        match frame.kind {
            kind if kind == frames::DATA || placed.is_some() => {
                let Some(open) = file.open(engine)? else { return Ok(self.flush()?) };
                let len = placed.map_or(frame.payload_len, |bytes| bytes.len() as u64);
                engine.report.counts.add(Count::WireBytes, len);
                return self.store(file, &open, (number()?, len), reader, placed);
            }
            frames::PACKED => {
                let Some(open) = file.open(engine)? else { return Ok(self.flush()?) };
                return self.unpack(&open, number()?, reader.payload(MAX_DATA as u64)?);
            }
            frames::REUSE => {
                let (span, basis) = ([number()?, number()?, number()?], file.basis.get());
                let basis = basis.filter(|_| span.iter().all(|&number| number <= i64::MAX as u64));
                let (basis, [to, from, len]) = (basis.ok_or(Error::Malformed)?, span);
                let Some(open) = file.open(engine)? else { return Ok(()) };
                match open.incoming.is_old_file() {
                    true if to != from => return Err(Error::Malformed.into()),
                    true => {}
                    false => basis.reuse(&open.output(), span, self.mover.block(engine))?,
                }
                open.received.fetch_add(len, SeqCst);
                engine.report.counts.add(Count::MatchedBytes, len);
                return Ok(());
            }
            frames::PIECE => {
                let range = number()?..number()?;
                let len = range.end.checked_sub(range.start).filter(|&len| len > 0);
                if file.basis.get().is_some() {
                    let Some(open) = file.open(engine)? else { return Ok(()) };
                    file.follow(&open, range.end);
                    return Ok(open.incoming.note_written(range)?);
                }
                // The file is let go of first: the last piece lets another stream publish it.
                file.open(engine)?.map_or(Ok(()), |open| open.incoming.note_written(range))?;
                if file.count_stored(len.ok_or(Error::Malformed)?)? {
                    session.send(frames::STORED, [file.id], &[])?;
                    self.flush()?;
                }
                return Ok(());
            }
            frames::REHASH => return Ok(file.rehash(engine, &mut self.mover, file.size)?),
            frames::DIGEST => {
                let hash = frames::get_hash(reader.payload(32)?).map_err(Error::from)?;
                if !file.keep_if(engine, &mut self.mover, hash)? {
                    if !engine.options.dry_run {
                        return file.ask(engine, session);
                    }
                    file.pretend();
                }
            }
            frames::COMMIT => {
                let expected = frames::get_hash(reader.payload(32)?).ok();
                let (len, has_grown) = (number()?, number()? != 0);
                file.commit(engine, &mut self.mover, len, expected, has_grown)?;
            }
            frames::CANCEL => {}
            _ => return Err(Error::Malformed.into()),
        }
        Ok(self.receiver.settle(file, None)?)
    }

    fn unpack(&mut self, open: &Open, offset: u64, packed: &[u8]) -> Result<(), TransferError> {
        let block = self.block.get_or_insert_with(|| Block::new(MAX_DATA));
        let len = self.unpacker.get_or_insert_with(DCtx::create).decompress(&mut block[..], packed);
        let len = len.ok().filter(|_| offset <= i64::MAX as u64).ok_or(Error::Malformed)?;
        block.write(&open.output(), offset, len)?;
        let counts = &self.receiver.engine.report.counts;
        counts.add(Count::WireBytes, packed.len() as u64);
        counts.add_bytes(Way::By(Method::ReadWrite), len as u64);
        open.received.fetch_add(len as u64, SeqCst);
        open.end.fetch_max(offset + len as u64, SeqCst);
        Ok(())
    }

    fn store(
        &mut self,
        file: &IncomingFile,
        open: &Open,
        (offset, len): (u64, u64),
        reader: &mut Reader,
        placed: Option<&[u8]>,
    ) -> Result<(), TransferError> {
        let (engine, output) = (self.receiver.engine, open.output());
        if len > MAX_DATA as u64 || offset > i64::MAX as u64 {
            return Err(Error::Malformed.into());
        }
        let is_first = !file.is_counted.swap(true, SeqCst);
        let guard = open.direct_file(engine).admit(offset, len);
        let output = guard.as_ref().map_or(output, |guard| Output {
            fd: guard.as_fd(),
            cache: Cache::Bypass,
            ..output
        });
        let (way, spliced) = if output.cache != Cache::Use || output.makes_holes {
            let block = self.block.get_or_insert_with(|| Block::new(MAX_DATA));
            match placed {
                Some(bytes) => block[..bytes.len()].copy_from_slice(bytes),
                None => reader.payload_into(&mut block[..len as usize])?,
            }
            block.write(&output, offset, len as usize)?;
            (if placed.is_some() { Way::Rdma } else { output.cache.way() }, 0)
        } else if let Some(bytes) = placed {
            output.write_all(bytes, offset).or_sink("write")?;
            (Way::Rdma, 0)
        } else {
            let before = reader.received_by(Method::Splice);
            // Writers to one file take turns anyway, but in the kernel they spin meanwhile. Here
            // they sleep. None takes its turn while it would still wait for the network.
            let has_arrived = self.splices && len >= LARGE && gather(&*reader, len - READ_AHEAD);
            let _turn = has_arrived.then(|| open.turn.lock().unwrap());
            match reader.payload_to_file(output.fd, offset) {
                Err(Error::File(error)) => Err(Fault::new(Side::Sink, "write", error))?,
                result => result?,
            }
            (Way::By(Method::ReadWrite), reader.received_by(Method::Splice) - before)
        };
        self.splices = spliced > 0;
        let (counts, splice) = (&engine.report.counts, Way::By(Method::Splice));
        counts.add_bytes(splice, spliced);
        counts.add_bytes(way, len - spliced);
        counts.add_files(if spliced > 0 { splice } else { way }, is_first.into());
        open.received.fetch_add(len, SeqCst);
        open.end.fetch_max(offset + len, SeqCst);
        Ok(())
    }
}
