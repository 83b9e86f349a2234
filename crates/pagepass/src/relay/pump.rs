use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};

use super::ends::{Sink, Source, fill, is_unsupported};
use super::held::{Chunk, Held, Place};
use super::moved::Moved;
use crate::{Buffer, Error, Method, Pipe, Progress, Side, Stop};

/// From this size a read is worth a pipe. Below it a copy costs no more than a splice, and a
/// short `recv` shows that the source is empty, which a short `splice` does not.
/// Always copying cost 60% more at 64 KiB, and always splicing 5 to 16% more at 1 KiB.
const BULK: usize = 16 << 10;
/// Small reads in a row after which a stream stops counting as bulk. The tail of a large message
/// is often small, so one is not enough.
const SMALL_READS: u8 = 4;
/// Less than this of a budget is not used after a larger read. It would cost two calls and a packet
/// of its own, which was a sixth of the CPU time of a bulk stream.
const SLIVER: u64 = 64 << 10;

/// Moves a stream one way between any two descriptors, by `splice` where that pays and by read
/// and write elsewhere.
///
/// It holds a pipe or memory only while the sink is full, so an idle pump costs its own size.
/// Dropping it loses the [`pending`](Self::pending) bytes. Use one pump with one pair of ends.
///
/// ```
/// use std::io::{Read, Write};
/// use std::os::unix::net::UnixStream;
/// use pagepass::{Stop, relay::Pump};
///
/// let ((mut client, source), (sink, mut server)) = (UnixStream::pair()?, UnixStream::pair()?);
/// source.set_nonblocking(true)?;
/// client.write_all(b"ping")?;
///
/// let mut pump = Pump::new();
/// let progress = pump.run(&source, &sink, 1 << 20)?;
/// assert_eq!((progress.bytes, progress.stop), (4, Stop::SourceEmpty));
/// server.read_exact(&mut [0; 4])?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Pump {
    held: Held,
    source: Source,
    sink: Sink,
    /// `None` chooses by the size of recent reads.
    forced: Option<Method>,
    refusal: Option<Errno>,
    /// How many more small reads are still spliced.
    bulk: u8,
    trusts_short_reads: bool,
    /// The caller sees urgent data coming, so an empty splice needs no second look.
    trusts_empty_splices: bool,
    /// What is left to read, if the length is known.
    remaining: Option<u64>,
    moved: Moved,
}

/// How one read of the source ended.
enum Filled {
    Bytes(usize),
    /// So many bytes, and then the source was empty.
    Last(usize),
    Empty,
    End,
}

impl Pump {
    /// The methods that a pump can use, cheapest for bulk first.
    pub const METHODS: &'static [Method] = &[Method::Splice, Method::ReadWrite];

    /// Copies small messages and splices bulk.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `method` for every size, or if that is not one of [`METHODS`](Self::METHODS), the
    /// next that is. It still copies when there is no pipe or an end refuses to splice.
    pub fn starting_at(method: Method) -> Self {
        let method = if method <= Method::Splice { Method::Splice } else { Method::ReadWrite };
        Self { forced: Some(method), ..Self::default() }
    }

    /// Reads exactly `len` more bytes and is then done. Call it again for the next part of the
    /// stream. A source that ends sooner fails with [`io::ErrorKind::UnexpectedEof`].
    pub fn set_len(&mut self, len: u64) -> &mut Self {
        self.remaining = Some(len);
        if len >= BULK as u64 {
            self.bulk = SMALL_READS;
        }
        self
    }

    /// Writes to a file from `offset` on, leaving the file's position alone.
    pub fn set_offset(&mut self, offset: u64) -> &mut Self {
        self.sink = Sink::at(offset);
        self
    }

    /// Saves a syscall per message by taking a short read for an empty source.
    ///
    /// A TCP read also stops short at the stream's end and at urgent data. So with edge-triggered
    /// epoll, turn this off for good on `EPOLLRDHUP`, `EPOLLPRI` or `EPOLLERR`.
    pub fn trust_short_reads(&mut self, trust: bool) -> &mut Self {
        (self.trusts_short_reads, self.trusts_empty_splices) = (trust, trust);
        self
    }

    /// Trusts short reads as tokio itself does, which keeps a closed socket ready for good.
    #[cfg(feature = "tokio")]
    pub(crate) fn for_tokio(mut self) -> Self {
        (self.trusts_short_reads, self.sink.guards_signal) = (true, true);
        self
    }

    /// Queues `bytes` ahead of what the source has yet to give: a header, or what was read from
    /// the source to choose the sink.
    ///
    /// # Errors
    ///
    /// As for [`Chunk::bytes`], and only while bytes are pending.
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.held = Held::memory([self.held.spill()?, bytes].concat());
        Ok(())
    }

    /// The bytes that have been read and that the sink has not taken.
    pub fn pending(&self) -> usize {
        self.held.len()
    }

    /// The bytes that the sink has taken.
    pub fn moved(&self) -> u64 {
        self.moved.total()
    }

    /// The bytes that the sink has taken by `method`.
    pub fn moved_by(&self, method: Method) -> u64 {
        self.moved.by(method)
    }

    /// The method that has moved the most bytes.
    pub fn method(&self) -> Method {
        if self.moved.spliced > self.moved.copied { Method::Splice } else { Method::ReadWrite }
    }

    /// Why `splice` was given up, if it was.
    pub fn refusal(&self) -> Option<io::Error> {
        self.refusal.map(io::Error::from)
    }

    /// Moves what is ready, reading at most `budget` bytes. [`Stop::Done`] means that the source
    /// has ended and the sink has it all; shutting the sink down is left to the caller.
    ///
    /// A blocking end may make it wait or, for Unix sockets and pipes, stop as a non-blocking one
    /// would: see [`run_to_end`](Self::run_to_end).
    ///
    /// # Errors
    ///
    /// An error of the source comes only after every byte before it has reached the sink.
    pub fn run(
        &mut self,
        source: impl AsFd,
        sink: impl AsFd,
        budget: u64,
    ) -> Result<Progress, Error> {
        self.run_tapped(source, sink, budget, |_| {})
    }

    /// Like [`run`](Self::run), and shows `tap` each byte once, in order, as it is read.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    pub fn run_tapped(
        &mut self,
        source: impl AsFd,
        sink: impl AsFd,
        budget: u64,
        mut tap: impl FnMut(&mut Chunk<'_>),
    ) -> Result<Progress, Error> {
        let before = self.moved();
        let stop = self.turn(source.as_fd(), sink.as_fd(), budget, &mut tap);
        let bytes = self.moved() - before;
        stop.map(|stop| Progress::new(bytes, stop)).map_err(|error| error.after(bytes))
    }

    /// Blocks until the pump is done, and returns the bytes moved.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), and [`io::ErrorKind::TimedOut`] when an end is not ready within
    /// `idle`. A blocking TCP socket waits inside the kernel, under its own timeouts.
    pub fn run_to_end(
        &mut self,
        source: impl AsFd,
        sink: impl AsFd,
        idle: Option<Duration>,
    ) -> Result<u64, Error> {
        let (source, sink, mut moved) = (source.as_fd(), sink.as_fd(), 0);
        let idle = idle.and_then(|idle| Timespec::try_from(idle).ok());
        loop {
            let progress = self.run(source, sink, u64::MAX).map_err(|error| error.after(moved))?;
            moved += progress.bytes;
            let (side, fd, flags) = match progress.stop {
                Stop::Done => return Ok(moved),
                Stop::SinkFull => (Side::Sink, sink, PollFlags::OUT),
                Stop::SourceEmpty | Stop::BudgetSpent => (Side::Source, source, PollFlags::IN),
            };
            match retry_on_intr(|| poll(&mut [PollFd::new(&fd, flags)], idle.as_ref())) {
                Ok(0) => return Err(Error::new(side, Errno::TIMEDOUT).after(moved)),
                Ok(_) => {}
                Err(errno) => return Err(Error::new(side, errno).after(moved)),
            }
        }
    }

    fn turn(
        &mut self,
        source: BorrowedFd<'_>,
        sink: BorrowedFd<'_>,
        mut budget: u64,
        tap: &mut dyn FnMut(&mut Chunk<'_>),
    ) -> Result<Stop, Error> {
        let mut source_is_empty = false;
        loop {
            // The source is read only when nothing is held: that is the back-pressure.
            if !self.flush(sink)? {
                return Ok(Stop::SinkFull);
            }
            let len = match (self.remaining, budget) {
                (Some(0), _) => return Ok(Stop::Done),
                _ if source_is_empty => return Ok(Stop::SourceEmpty),
                (_, 0) => return Ok(Stop::BudgetSpent),
                (remaining, _) => remaining.unwrap_or(budget).min(budget).min(1 << 30) as usize,
            };
            let filled = match self.splice(source, len, tap)? {
                Some(filled) => filled,
                None => self.copy(source, sink, len, tap)?,
            };
            source_is_empty = matches!(filled, Filled::Last(_));
            let len = match filled {
                Filled::Bytes(len) | Filled::Last(len) => len,
                Filled::Empty => return Ok(Stop::SourceEmpty),
                Filled::End if self.remaining.is_some() => return Err(Error::ended_early()),
                Filled::End => return Ok(Stop::Done),
            };
            budget -= len as u64;
            if budget < SLIVER.min(len as u64) && self.remaining.is_none_or(|left| left > budget) {
                budget = 0;
            }
        }
    }

    /// Writes what is held, and returns whether the sink took it all.
    fn flush(&mut self, sink: BorrowedFd<'_>) -> Result<bool, Error> {
        if let Held::Pipe(pipe) = &mut self.held {
            match self.sink.drain(sink, pipe, &mut self.moved.spliced) {
                Ok(()) => {}
                Err(Errno::AGAIN) => return Ok(false),
                Err(errno) if is_unsupported(errno) => {
                    self.refusal = Some(errno);
                    self.held.spill().map_err(|error| Error::new(Side::Source, error))?;
                }
                Err(errno) => return Err(Error::new(Side::Sink, errno)),
            }
        }
        if let Held::Memory { bytes, start } = &mut self.held {
            let mut rest = &bytes[*start..];
            let written = self.sink.write(sink, &mut rest);
            self.moved.copied += (bytes.len() - *start - rest.len()) as u64;
            *start = bytes.len() - rest.len();
            written.map_err(|errno| Error::new(Side::Sink, errno))?;
            if !rest.is_empty() {
                return Ok(false);
            }
        }
        self.held = Held::Nothing;
        Ok(true)
    }

    fn note_read(&mut self, len: usize) {
        self.bulk = if len >= BULK { SMALL_READS } else { self.bulk.saturating_sub(1) };
        self.remaining = self.remaining.map(|remaining| remaining - len as u64);
    }

    fn splices(&self) -> bool {
        let wanted = self.forced.map_or(self.bulk > 0, |method| method == Method::Splice);
        wanted && self.refusal.is_none()
    }

    /// Fills a pipe from the source. `None` leaves this read to [`copy`](Self::copy).
    fn splice(
        &mut self,
        source: BorrowedFd<'_>,
        len: usize,
        tap: &mut dyn FnMut(&mut Chunk<'_>),
    ) -> Result<Option<Filled>, Error> {
        let Some(mut pipe) = self.splices().then(Pipe::take).flatten() else { return Ok(None) };
        let failed = |errno| Error::new(Side::Source, errno);
        // At TCP's urgent mark, splice reports an empty or ended source though bytes follow. If a
        // peek sees bytes and a second try still fails, only a read will step over the mark.
        for _ in 0..2 {
            let nothing = match fill(source, &mut pipe, len) {
                Ok(0) => Filled::End,
                Ok(len) => {
                    self.note_read(len);
                    self.held = Held::Pipe(pipe);
                    tap(&mut Chunk(Place::Held(&mut self.held)));
                    return Ok(Some(Filled::Bytes(len)));
                }
                Err(Errno::AGAIN) if self.trusts_empty_splices => return Ok(Some(Filled::Empty)),
                Err(Errno::AGAIN) => Filled::Empty,
                Err(errno) if is_unsupported(errno) => {
                    self.refusal = Some(errno);
                    break;
                }
                Err(errno) => return Err(failed(errno)),
            };
            if !self.source.has_bytes(source).map_err(failed)? {
                return Ok(Some(nothing));
            }
        }
        Ok(None)
    }

    /// Reads once and writes at once, keeping only what the sink leaves.
    fn copy(
        &mut self,
        source: BorrowedFd<'_>,
        sink: BorrowedFd<'_>,
        len: usize,
        tap: &mut dyn FnMut(&mut Chunk<'_>),
    ) -> Result<Filled, Error> {
        let mut buffer = Buffer::take();
        // While sizing a stream up, copy no more than it takes to recognise bulk.
        let sizing = self.forced.is_none() && self.bulk == 0;
        let asked = len.min(if sizing { BULK } else { Buffer::SIZE });
        let bytes = match self.source.read(source, &mut buffer[..asked]) {
            Ok(0) => return Ok(Filled::End),
            Ok(len) => &buffer[..len],
            Err(Errno::AGAIN) => return Ok(Filled::Empty),
            Err(errno) => return Err(Error::new(Side::Source, errno)),
        };
        tap(&mut bytes.into());
        self.note_read(bytes.len());
        let mut rest = bytes;
        let written = self.sink.write(sink, &mut rest);
        self.moved.copied += (bytes.len() - rest.len()) as u64;
        self.held = Held::memory(rest.to_vec());
        written.map_err(|errno| Error::new(Side::Sink, errno))?;
        let is_last = self.trusts_short_reads && bytes.len() < asked;
        Ok(if is_last { Filled::Last(bytes.len()) } else { Filled::Bytes(bytes.len()) })
    }
}
