//! One thread's means of copying from file to file.

use std::io::ErrorKind;
use std::ops::{ControlFlow, Range};
use std::os::fd::BorrowedFd;
use std::sync::Mutex;

use pagepass::copy::{Copied, Copier, Reason, Span, Step};
use pagepass::{Method, Side};
use rustix::fs::{SeekFrom, seek};
use rustix::io::{Errno, pread};

use super::block::evict;
use super::{Block, Cache, Engine, Output, Pieces, Source};
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault, Result};
use crate::fs::transfer::options::When;
use crate::fs::transfer::report::{Count, Way};
use crate::fs::transfer::target::Incoming;

/// Direct requests in flight for one file: enough to keep reads and writes going at once.
const DIRECT_DEPTH: usize = 4;
/// Up to here, a read and a write cost less than the kernel's setting up of a splice.
pub const TINY: u64 = 16 << 10;
const TOO_SMALL: &str = "the device is too small, and has been overwritten up to its end";

#[derive(Default)]
pub struct Mover {
    /// For the source and destination file systems of the last file.
    ladder: Option<Ladder>,
    block: Option<Block>,
    other_block: Option<Block>,
    /// How the current file's bytes moved.
    way: Option<Way>,
}

/// What works between two file systems.
struct Ladder {
    devices: (u64, u64),
    /// A clone takes the whole file, holes and all, so it is tried apart from the other rungs.
    cloner: Option<Copier>,
    copier: Copier,
    is_reported: bool,
}

impl Ladder {
    fn new(engine: &Engine, devices: (u64, u64), output: &Output<'_>) -> Self {
        let options = &engine.options;
        let start = options.method.unwrap_or(Method::Reflink);
        let mut copier = Copier::new().starting_at(start).without(Method::Reflink);
        if !options.may_share_blocks() {
            copier = copier.without(Method::CopyFileRange);
        }
        // A file gets a real copy, and its name only after `Source::check`, which allows appending.
        if !output.is_stream {
            copier = copier.immutable();
        }
        let clones = options.may_share_blocks() && start == Method::Reflink;
        let cloner = clones.then(|| Copier::new().only(Method::Reflink).immutable());
        Self { devices, cloner, copier: copier.step(engine.step()), is_reported: false }
    }

    fn report(&mut self, engine: &Engine, copied: &Copied) {
        if copied.bytes() == 0 || std::mem::replace(&mut self.is_reported, true) {
            return;
        }
        for (method, reason) in copied.skipped().filter(|(_, why)| *why != Reason::Excluded) {
            passed_over(engine, method, &reason.to_string());
        }
    }
}

fn passed_over(engine: &Engine, method: Method, reason: &str) {
    engine.report.fell_back(method, &reason);
    if engine.options.method == Some(method) {
        engine.report.notice(format!("not using {method}: {reason}"));
    }
}

impl Mover {
    /// Whether a file is hashed as it is copied, because reading it again would give other bytes.
    pub fn hashes_in_flight(engine: &Engine, source: &Source) -> bool {
        let options = &engine.options;
        (options.hashes() && source.len.is_none()) || (options.verify && options.allow_changing)
    }

    /// Copies all of `source`, and checks the copy if asked. Returns its hash if one is wanted.
    pub fn copy(
        &mut self,
        engine: &Engine,
        source: &Source,
        incoming: &Incoming,
    ) -> Result<Option<blake3::Hash>> {
        let (options, mut output) = (&engine.options, engine.output(incoming));
        let devices = (source.meta.id.0, incoming.slot().dir.device());
        if self.ladder.as_ref().is_none_or(|ladder| ladder.devices != devices) || output.is_stream {
            self.ladder = Some(Ladder::new(engine, devices, &output));
        }
        let is_readable = !output.is_stream || (options.verify && incoming.is_block_device());
        if options.verify && !is_readable {
            return Err(Fault::sink("verify", "it cannot be read back").remedy("drop --verify"));
        }
        source.size()?.map_or(Ok(()), |size| incoming.check_room(size))?;
        let in_flight =
            Self::hashes_in_flight(engine, source) || (options.manifest && output.is_stream);
        let is_ordered = source.len.is_none() || output.is_stream || in_flight;
        if is_ordered
            && options.reflink == When::Always
            && (source.meta.size > 0 || !source.meta.kind().is_file())
        {
            return Err(Fault::sink("clone to", "these bytes must be read in order"));
        }
        let mut hasher = in_flight.then(blake3::Hasher::new);
        self.way = None;
        let len = if is_ordered {
            output.makes_holes |=
                source.meta.has_holes() && options.sparse == When::Auto && !output.is_stream;
            let len = self.in_order(engine, source, &output, hasher.as_mut());
            // What a pipe or device refused says nothing about the next file.
            if !source.meta.kind().is_file() || output.is_stream {
                self.ladder = None;
            }
            match incoming.is_block_device() {
                true => len.map_err(|fault| fault.remedy_for(&[Errno::NOSPC], TOO_SMALL))?,
                false => len?,
            }
        } else {
            if !self.clone_whole(engine, source, &output)? {
                self.in_pieces(engine, source, incoming, &output)?;
            }
            source.meta.size
        };
        if let Some(way) = self.way {
            engine.report.counts.add_files(way, 1);
        }
        let known = hasher.map(|hasher| hasher.finalize());
        match (source.has_grown(), is_readable) {
            (true, false) => return Err(Fault::changed()),
            (false, false) => return Ok(known),
            (false, true) if !options.hashes() => return Ok(None),
            _ => {}
        }
        if output.is_stream {
            // What counts is what the device gives back, not what the page cache remembers.
            evict(output.fd)?;
        }
        match self.compare(engine, source, known, (output.fd, output.cache), len)? {
            None if source.has_grown() => Err(Fault::changed()),
            None => Err(Fault::sink("verify", "it differs from its source")
                .remedy("check the disks and the memory")),
            hash if source.has_grown() && !output.is_stream => incoming.backdate().map(|()| hash),
            hash => Ok(hash),
        }
    }

    /// Reads a file whole, if it is so small that this beats every rung, and nothing about it or
    /// the options needs more care. `device` is the destination's.
    pub fn read_tiny(
        &mut self,
        engine: &Engine,
        fd: BorrowedFd<'_>,
        meta: &Meta,
        device: u64,
    ) -> Option<&[u8]> {
        let (options, ladder) = (&engine.options, self.ladder.as_ref()?);
        let is_plain = !options.hashes() && !needs_memory(engine) && options.method.is_none();
        let may_clone = ladder.devices != (meta.id.0, device) || ladder.cloner.is_some();
        if meta.size > TINY || meta.has_holes() || !meta.kind().is_file() || !is_plain || may_clone
        {
            return None;
        }
        // One byte more shows a file that lies about its size.
        let buffer = self.block(engine).get_mut(..=meta.size as usize)?;
        let len = pread(fd, &mut *buffer, 0).ok().filter(|&len| len as u64 == meta.size)?;
        Meta::of(fd).is_ok_and(|now| !now.changed_since(meta)).then_some(&buffer[..len])
    }

    pub fn block(&mut self, engine: &Engine) -> &mut Block {
        self.block.get_or_insert_with(|| engine.block())
    }

    pub(super) fn two_blocks(&mut self, engine: &Engine) -> (&mut Block, &mut Block) {
        let new = || engine.block();
        (self.block.get_or_insert_with(new), self.other_block.get_or_insert_with(new))
    }

    fn ladder(&mut self) -> &mut Ladder {
        self.ladder.as_mut().expect("chosen for each file")
    }

    fn clone_whole(
        &mut self,
        engine: &Engine,
        source: &Source,
        output: &Output<'_>,
    ) -> Result<bool> {
        let (ladder, size) = (self.ladder(), source.meta.size);
        let Some(cloner) = ladder.cloner.as_mut().filter(|_| size > 0) else { return Ok(false) };
        let error = match cloner.copy(
            source.fd(),
            output.fd,
            Span::at_most(size).source_offset(0).sink_offset(0),
        ) {
            Ok(copied) => {
                source.check()?;
                if copied.bytes() < size {
                    output.set_len(size)?;
                }
                self.way = copied.method().map(Way::By);
                engine.moved(Way::By(Method::Reflink), copied.bytes());
                return Ok(true);
            }
            Err(error) if error.cause().kind() == ErrorKind::Unsupported => error,
            Err(error) => return Err(error.into()),
        };
        if engine.options.reflink == When::Always {
            return Err(Fault::new(Side::Sink, "clone to", error).remedy("use --reflink=auto"));
        }
        error
            .reason()
            .iter()
            .for_each(|why| passed_over(engine, Method::Reflink, &why.to_string()));
        // XFS and btrfs also refuse single files, such as those marked as not copy-on-write.
        if error.reason() != Some(Reason::Refused(libc::EINVAL)) {
            ladder.cloner = None;
        }
        Ok(false)
    }

    /// Copies the ranges that `incoming` lacks, around the holes.
    fn in_pieces(
        &mut self,
        engine: &Engine,
        source: &Source,
        incoming: &Incoming,
        output: &Output<'_>,
    ) -> Result<()> {
        let (options, size) = (&engine.options, source.meta.size);
        // Through the cache and in order, the file system does better by allocating late.
        if output.cache == Cache::Bypass && !source.meta.has_holes() {
            engine.preallocate(output, size);
        }
        let pieces = Mutex::new(Pieces::new(source, incoming.missing(), engine));
        let work = |mover: &mut Self| {
            let next = || pieces.lock().unwrap().next(source);
            let result = std::iter::from_fn(next).try_for_each(|piece| {
                engine.report.counts.add(Count::HoleBytes, piece.hole());
                mover.range(engine, source, output, piece.data.clone())?;
                source.check()?;
                incoming.note_written(piece.start..piece.data.end)
            });
            result.inspect_err(|_| pieces.lock().unwrap().clear())
        };
        // Buffered writes to one file take its lock in turn, so only direct ones gain from threads.
        if output.cache == Cache::Bypass && size > super::PIECE {
            std::thread::scope(|scope| {
                let helper = |_| scope.spawn(|| work(&mut Self::default()));
                let helpers: Vec<_> = (1..options.jobs.min(DIRECT_DEPTH)).map(helper).collect();
                let results = helpers.into_iter().map(|helper| helper.join().expect("no panic"));
                results.fold(work(self), Result::and)
            })?;
        } else {
            work(self)?;
        }
        let may_be_off = source.meta.has_holes() || options.allow_changing || needs_memory(engine);
        if may_be_off { output.set_len(size) } else { Ok(()) }
    }

    fn range(
        &mut self,
        engine: &Engine,
        source: &Source,
        output: &Output<'_>,
        range: Range<u64>,
    ) -> Result<()> {
        if needs_memory(engine) {
            return self.through_memory(engine, source, output, range, None).map(drop);
        }
        let len = range.end - range.start;
        let span =
            if engine.options.allow_changing { Span::at_most(len) } else { Span::exactly(len) };
        let mut span = span.source_offset(range.start);
        if matches!(engine.options.method, Some(Method::Sendfile | Method::Mmap)) {
            seek(output.fd, SeekFrom::Start(range.start)).or_sink("write")?;
        } else {
            span = span.sink_offset(range.start);
        }
        self.by_ladder(engine, source, output, span).map(drop)
    }

    /// Copies from the first byte to the last, and returns how many there were.
    fn in_order(
        &mut self,
        engine: &Engine,
        source: &Source,
        output: &Output<'_>,
        hasher: Option<&mut blake3::Hasher>,
    ) -> Result<u64> {
        let len = if hasher.is_some() || needs_memory(engine) || engine.options.allow_changing {
            let range = 0..source.len.unwrap_or(u64::MAX);
            let len = self.through_memory(engine, source, output, range, hasher)?;
            output.set_len(len).map(|()| len)
        } else {
            self.by_ladder(engine, source, output, source.len.map_or(Span::all(), Span::exactly))
        }?;
        source.check().map(|()| len)
    }

    fn by_ladder(
        &mut self,
        engine: &Engine,
        source: &Source,
        output: &Output<'_>,
        span: Span,
    ) -> Result<u64> {
        let progress = |step: Step| {
            engine.moved(Way::By(step.method), step.bytes);
            ControlFlow::Continue(())
        };
        let ladder = self.ladder();
        let copied = ladder.copier.copy_with(source.fd(), output.fd, span, progress)?;
        ladder.report(engine, &copied);
        self.way = self.way.or(copied.method().map(Way::By));
        Ok(copied.bytes())
    }

    /// Returns where the copy ended, which is before the range's end only for a source of no length.
    fn through_memory(
        &mut self,
        engine: &Engine,
        source: &Source,
        output: &Output<'_>,
        range: Range<u64>,
        mut hasher: Option<&mut blake3::Hasher>,
    ) -> Result<u64> {
        let is_direct = [source.cache, output.cache].contains(&Cache::Bypass);
        let way = if is_direct { Way::Direct } else { Way::By(Method::ReadWrite) };
        let mut offset = range.start;
        while let len @ 1.. = source.read(self.block(engine), offset..range.end)? {
            let block = self.block(engine);
            if let Some(hasher) = &mut hasher {
                hasher.update(&block[..len]);
            }
            let written = block.write(output, offset, len)?;
            engine.report.counts.add(Count::HoleBytes, len as u64 - written);
            engine.moved(way, written);
            (offset, self.way) = (offset + len as u64, Some(way));
            if source.len.is_none() && len < self.block(engine).len() {
                break;
            }
        }
        Ok(offset)
    }
}

/// Whether the bytes must pass through this process.
fn needs_memory(engine: &Engine) -> bool {
    engine.options.direct || engine.options.sparse == When::Always
}
