//! Moves one input to every output.
//!
//! To stdout alone, that is the library's copy. With tees, each chunk is spliced into a pipe of our
//! own, and `tee` lends it to a second pipe once for each further output. Only counting lines, or
//! `-C`, brings the bytes into this process.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Seek, SeekFrom, Write};
use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::thread::sleep;
use std::time::Instant;

use pagepass::copy::{Copier, Span};
use pagepass::guard::{Guard, Next, Tail, Version, has_drained, poll_interval};
use pagepass::internal::Buffer;
use pagepass::{Method, Side};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::pipe::{SpliceFlags, fcntl_getpipe_size, tee};

use super::meter::Meter;
use super::outputs::Output;
use super::pace::Pace;
use super::{Args, widen};
use crate::base::failure::{Failure, say};
use crate::base::rate::Throttle;

/// Why an input was not passed on in full.
pub enum Halt {
    /// The next input may fare better.
    Input(Failure),
    Stdout(Failure),
}

pub struct Flow<'a> {
    meter: &'a Meter<'a>,
    /// The tees that still work. One that fails is named, and the others go on.
    tees: Vec<Branch<'a>>,
    stdout: Branch<'a>,
    lost: usize,
    /// Not yet used on any ends.
    copier: Copier,
    throttle: Option<Throttle>,
    step: usize,
    limit: u64,
    line_end: Option<u8>,
    copies: bool,
    is_immutable: bool,
}

struct Branch<'a> {
    output: &'a Output,
    copier: Copier,
}

/// A pipe of our own.
struct Stage(PipeReader, PipeWriter);

impl Stage {
    fn new() -> Option<Self> {
        let (reader, writer) = io::pipe().ok()?;
        widen(&writer);
        Some(Self(reader, writer))
    }

    fn capacity(&self) -> usize {
        fcntl_getpipe_size(&self.1).unwrap_or_default()
    }
}

impl<'a> Flow<'a> {
    /// The last of `outputs` is stdout. No more than `limit` bytes or lines pass.
    pub fn new(args: &Args, outputs: &'a [Output], meter: &'a Meter<'a>, limit: u64) -> Self {
        let throttle = args.rate_limit.map(Throttle::new);
        let line_end = args.counts_lines().then_some(if args.null { 0 } else { b'\n' });
        let slice = throttle.as_ref().filter(|_| line_end.is_none()).map(Throttle::slice);
        let steps = [slice, args.buffer_size.map(|size| size.0).filter(|&size| size > 0)];
        let step = steps.into_iter().flatten().fold(16 << 20, u64::min) as usize;
        let start = args.method.unwrap_or(Method::Reflink);
        let copier = Copier::new().starting_at(start).step(step);
        let branch = |output| Branch { output, copier: Copier::new().starting_at(Method::Splice) };
        let mut tees: Vec<_> = outputs.iter().map(branch).collect();
        let stdout = tees.pop().expect("stdout is always an output");
        let copies = args.no_splice || start == Method::ReadWrite || line_end.is_some();
        Self {
            meter,
            tees,
            stdout,
            lost: 0,
            copier,
            throttle,
            step,
            limit,
            line_end,
            copies,
            is_immutable: args.immutable,
        }
    }

    pub fn is_full(&self) -> bool {
        self.room() == 0
    }

    pub fn lost_outputs(&self) -> usize {
        self.lost
    }

    pub fn pass(&mut self, input: File, name: &str) -> Result<(), Halt> {
        let input = Arc::new(input);
        self.meter.set_input(Some(Arc::clone(&input)));
        let version =
            || Version::of(&*input).ok().filter(|version| version.describes_contents(&*input));
        let result = if !self.copies && self.tees.is_empty() {
            self.straight(&input)
        } else if let Some(version) = (!self.is_immutable).then(version).flatten() {
            self.guarded(&input, version.into())
        } else if self.copies {
            self.by_copy(&input, u64::MAX)
        } else {
            self.by_tee(&input, u64::MAX)
        };
        self.meter.set_input(None);
        result.map_err(|error| match error.side() {
            Side::Source => Halt::Input(Failure::cannot(format_args!("read {name}"), error)),
            Side::Sink => Halt::Stdout(Failure::cannot("write to stdout", error)),
        })
    }

    fn room(&self) -> u64 {
        self.limit - self.meter.count()
    }

    fn passed(&self, count: u64) {
        self.meter.add_count(count);
        if let Some(throttle) = &self.throttle {
            self.meter.throttled(|| throttle.pay(count));
        }
    }

    fn pace(&self, input: &File, step: usize) -> Pace {
        let outputs = self.tees.iter().chain([&self.stdout]).map(|branch| &branch.output.file);
        Pace::new(outputs.chain([input]), step.min(self.step))
    }

    fn straight(&self, input: &File) -> Result<(), pagepass::Error> {
        let (sink, span) = (&self.stdout.output.file, Span::at_most(self.room()));
        // A clone is one step, which no rate could hold for.
        let mut copier = self.copier.clone();
        if self.throttle.is_some() {
            copier = copier.without(Method::Reflink);
        }
        if self.is_immutable {
            copier = copier.immutable();
        }
        let mut pace = self.pace(input, self.step);
        let copied = copier.copy_with(input, sink, span, |step| {
            self.meter.add_bytes(step.method, step.bytes);
            self.passed(step.bytes);
            pace.after(step.bytes);
            Continue(())
        });
        copied.map(drop)
    }

    /// Passes one version of a file by tee or by copy, as [`Copier`] does for a single output.
    fn guarded(&mut self, mut input: &File, version: Arc<Version>) -> Result<(), pagepass::Error> {
        let of_input = |error| pagepass::Error::new(Side::Source, error);
        let outputs: Vec<_> =
            self.tees.iter().chain([&self.stdout]).map(|branch| &branch.output.file).collect();
        let longest = outputs.iter().map(Tail::for_sink).max_by_key(|tail| match tail {
            Tail::Len(len) => *len,
            _ => 0,
        });
        let mut at = input.stream_position().map_err(of_input)?;
        let most = if self.line_end.is_some() { u64::MAX } else { self.room() };
        let range = at..version.metadata().len().min(at.saturating_add(most));
        let tail = longest.filter(|_| !self.copies).unwrap_or(Tail::ALL);
        let mut guard = Guard::new(Arc::clone(&version), [range], tail);
        // With enough lines passed, the rest is read only if the file has to be compared.
        while !self.is_full()
            || guard.remaining() == 0
            || !version.is_current(input).map_err(of_input)?
        {
            match guard.next(input)? {
                Next::Lend { len, .. } => {
                    self.by_tee(input, len)?;
                    at += len;
                }
                Next::Write(bytes) => {
                    bytes.chunks(self.step).try_for_each(|bytes| self.write(bytes))?;
                    at = input.seek(SeekFrom::Start(at + bytes.len() as u64)).map_err(of_input)?;
                }
                Next::Drain(len) => {
                    let since = Instant::now();
                    while !outputs.iter().all(|output| has_drained(output, len)) {
                        sleep(poll_interval(since.elapsed()));
                    }
                }
                Next::Sleep(time) => sleep(time),
                Next::Done => break,
            }
        }
        Ok(())
    }

    /// Passes up to `most` bytes.
    fn by_tee(&mut self, input: &File, mut most: u64) -> Result<(), pagepass::Error> {
        let mut filler = self.copier.clone().immutable();
        // `tee` cannot resume, so it must never be short: it is not, into an empty pipe as large.
        let Some((held, mut lent)) = Stage::new().zip(Stage::new()) else {
            return self.by_copy(input, most);
        };
        let capacity = held.capacity();
        let mut pace = self.pace(input, capacity);
        while lent.capacity() >= capacity && capacity > 0 {
            let span = Span::at_most(self.room().min(most).min(capacity as u64));
            let first_step =
                |step: pagepass::copy::Step| if step.bytes > 0 { Break(()) } else { Continue(()) };
            let len = filler.copy_with(input, &held.1, span, first_step)?.bytes();
            if len == 0 {
                return Ok(());
            }
            self.each_tee(|branch| {
                let result = lend(&held, &lent, len).and_then(|()| {
                    Ok(branch.copier.copy(&lent.0, &branch.output.file, Span::exactly(len))?)
                });
                if result.is_err() {
                    discard(&mut lent);
                }
                result.map(drop)
            });
            let Branch { output, copier } = &mut self.stdout;
            copier.copy_with(&held.0, &output.file, Span::exactly(len), |step| {
                self.meter.add_bytes(step.method, step.bytes);
                Continue(())
            })?;
            self.passed(len);
            pace.after(len);
            most -= len;
        }
        self.by_copy(input, most)
    }

    /// Passes up to `most` bytes.
    fn by_copy(&mut self, input: &File, most: u64) -> Result<(), pagepass::Error> {
        let (mut buffer, mut limited) = (Buffer::take(), input.take(most));
        while !self.is_full() {
            let most = if self.line_end.is_some() { u64::MAX } else { self.room() };
            let most = most.min(self.step.min(Buffer::SIZE) as u64) as usize;
            let read = patiently(input, PollFlags::IN, || limited.read(&mut buffer[..most]));
            match read.map_err(|error| pagepass::Error::new(Side::Source, error))? {
                0 => break,
                len => self.write(&buffer[..len])?,
            }
        }
        Ok(())
    }

    /// Gives every output as much of `bytes` as the limit allows.
    fn write(&mut self, mut bytes: &[u8]) -> Result<(), pagepass::Error> {
        while !bytes.is_empty() && !self.is_full() {
            let (len, count) = self.measure(bytes);
            self.each_tee(|branch| write_all(&branch.output.file, &bytes[..len]));
            let written = write_all(&self.stdout.output.file, &bytes[..len]);
            written.map_err(|error| pagepass::Error::new(Side::Sink, error))?;
            self.meter.add_bytes(Method::ReadWrite, len as u64);
            self.passed(count);
            bytes = &bytes[len..];
        }
        Ok(())
    }

    /// How many of `bytes` may pass at once, and what they count as.
    fn measure(&self, bytes: &[u8]) -> (usize, u64) {
        let Some(line_end) = self.line_end else { return (bytes.len(), bytes.len() as u64) };
        let most = self.throttle.as_ref().map_or(u64::MAX, Throttle::slice).min(self.room());
        let ends = || memchr::memchr_iter(line_end, bytes);
        match ends().count() as u64 {
            lines if lines < most => (bytes.len(), lines),
            _ => (ends().nth(most as usize - 1).map_or(bytes.len(), |end| end + 1), most),
        }
    }

    fn each_tee(&mut self, mut write: impl FnMut(&mut Branch<'_>) -> io::Result<()>) {
        self.tees.retain_mut(|branch| {
            let Err(error) = write(branch) else { return true };
            let failure = Failure::cannot(format_args!("write to {}", branch.output.name), error);
            self.meter.suspend(|| say(failure));
            self.lost += 1;
            false
        });
    }
}

/// Makes the `len` bytes in `held` appear in the empty `lent` too.
fn lend(held: &Stage, lent: &Stage, len: u64) -> io::Result<()> {
    match rustix::io::retry_on_intr(|| tee(&held.0, &lent.1, len as usize, SpliceFlags::empty()))? {
        count if count as u64 == len => Ok(()),
        _ => Err(io::Error::other("tee was cut short; use -C")),
    }
}

/// Empties a pipe whose bytes a failed output did not take.
fn discard(stage: &mut Stage) {
    let len = rustix::io::ioctl_fionread(&stage.0).expect("it is a pipe");
    io::copy(&mut (&stage.0).take(len), &mut io::sink()).expect("the bytes are there");
}

fn write_all(mut file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match patiently(file, PollFlags::OUT, || file.write(bytes))? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            count => bytes = &bytes[count..],
        }
    }
    Ok(())
}

/// Repeats `call` until it does something: another process may have made `file` non-blocking.
fn patiently(
    file: &File,
    events: PollFlags,
    mut call: impl FnMut() -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(file, events)], None);
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
