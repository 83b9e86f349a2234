use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, tee};

use super::ends::{Sink, is_unsupported};
use super::held::{Chunk, empty};
use super::moved::Moved;
use crate::{Error, Method, Pipe, Side};

/// Gives one more sink the bytes that a [`Pump`](super::Pump) moves, by `tee` when they are in a
/// pipe. Use one for each extra sink.
///
/// It never holds the pump up, and keeps no pipe: what its sink does not take at once waits in
/// memory. Past a limit, or at any error, it is **cut** and every later call fails, so the sink
/// has a prefix of the stream, with no gap and no repeat. To lose nothing, let
/// [`flush`](Self::flush) finish before running the pump again, with a budget below the limit.
///
/// ```
/// use std::io::{Read, Write};
/// use std::os::unix::net::UnixStream;
/// use pagepass::{Method, relay::{Pump, Tee}};
///
/// let ((mut client, source), (sink, _server)) = (UnixStream::pair()?, UnixStream::pair()?);
/// let (mirror, mut observer) = UnixStream::pair()?;
/// client.write_all(b"ping")?;
///
/// let mut tee = Tee::new(1 << 20);
/// let _ = Pump::starting_at(Method::Splice).run_tapped(&source, &sink, 4, |chunk| {
///     tee.send(chunk, &mirror).expect("the mirror keeps up");
/// })?;
/// assert_eq!(tee.moved_by(Method::Splice), 4);
/// observer.read_exact(&mut [0; 4])?;
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Tee {
    backlog: VecDeque<u8>,
    limit: usize,
    sink: Sink,
    refuses_splice: bool,
    is_cut: bool,
    moved: Moved,
}

impl Tee {
    /// A tee that lets its sink fall `limit` bytes behind.
    pub fn new(limit: usize) -> Self {
        let (backlog, sink, moved) = Default::default();
        Self { backlog, limit, sink, refuses_splice: false, is_cut: false, moved }
    }

    /// Writes what waits and then `chunk`, and keeps what `sink` does not take.
    ///
    /// # Errors
    ///
    /// The sink's error, or [`io::ErrorKind::QuotaExceeded`] past the limit.
    pub fn send(&mut self, chunk: &mut Chunk<'_>, sink: impl AsFd) -> Result<(), Error> {
        let sink = sink.as_fd();
        self.unless_cut(|this| {
            this.write_backlog(sink)?;
            if !this.backlog.is_empty() {
                return this.keep(chunk);
            }
            if let Some(mut copy) = this.duplicate(chunk) {
                match this.sink.drain(sink, &mut copy, &mut this.moved.spliced) {
                    Ok(()) | Err(Errno::AGAIN) => {}
                    Err(errno) if is_unsupported(errno) => this.refuses_splice = true,
                    Err(errno) => return Err(errno.into()),
                }
                let rest = empty(&mut copy)?;
                return if this.refuses_splice {
                    this.write(sink, &rest)
                } else {
                    this.store(&rest)
                };
            }
            this.write(sink, chunk.bytes()?)
        })
    }

    /// Keeps `chunk` for the next [`flush`](Self::flush), so that small ones share a write.
    ///
    /// # Errors
    ///
    /// [`io::ErrorKind::QuotaExceeded`] past the limit.
    pub fn push(&mut self, chunk: &mut Chunk<'_>) -> Result<(), Error> {
        self.unless_cut(|this| this.keep(chunk))
    }

    /// Writes what waits, until the sink is full. [`pending`](Self::pending) tells what is left.
    ///
    /// # Errors
    ///
    /// The sink's error.
    pub fn flush(&mut self, sink: impl AsFd) -> Result<(), Error> {
        self.unless_cut(|this| this.write_backlog(sink.as_fd()))
    }

    /// The bytes that wait for the sink.
    pub fn pending(&self) -> usize {
        self.backlog.len()
    }

    /// The bytes that the sink has taken.
    pub fn moved(&self) -> u64 {
        self.moved.total()
    }

    /// The bytes that the sink has taken by `method`. `tee` counts as [`Method::Splice`].
    pub fn moved_by(&self, method: Method) -> u64 {
        self.moved.by(method)
    }

    fn unless_cut(&mut self, act: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<(), Error> {
        let before = self.moved();
        let result = if self.is_cut { Err(io::Error::other("it was cut off")) } else { act(self) };
        result.map_err(|cause| {
            (self.is_cut, self.backlog) = (true, VecDeque::new());
            Error::new(Side::Sink, cause).after(self.moved() - before)
        })
    }

    /// A second pipe with all of the chunk. A short `tee` cannot be resumed, so it is given up.
    fn duplicate(&self, chunk: &Chunk<'_>) -> Option<Pipe> {
        let pipe = chunk.pipe().filter(|_| !self.refuses_splice)?;
        let mut copy = Pipe::take()?;
        copy.filled(tee(pipe.reader(), copy.writer(), pipe.len(), SpliceFlags::NONBLOCK).ok()?);
        (copy.len() == pipe.len()).then_some(copy)
    }

    /// Adds a chunk to the backlog, leaving the pump's own bytes in their pipe if it can.
    fn keep(&mut self, chunk: &mut Chunk<'_>) -> io::Result<()> {
        self.check_room(chunk.len())?;
        match self.duplicate(chunk) {
            Some(mut copy) => self.store(&empty(&mut copy)?),
            None => self.store(chunk.bytes()?),
        }
    }

    fn store(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.check_room(bytes.len())?;
        self.backlog.extend(bytes);
        Ok(())
    }

    fn check_room(&self, len: usize) -> io::Result<()> {
        if len > self.limit - self.backlog.len() {
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, "it fell too far behind"));
        }
        Ok(())
    }

    /// Writes bytes that nothing waits in front of.
    fn write(&mut self, sink: BorrowedFd<'_>, bytes: &[u8]) -> io::Result<()> {
        let mut rest = bytes;
        let written = self.sink.write(sink, &mut rest);
        self.moved.copied += (bytes.len() - rest.len()) as u64;
        written?;
        self.store(rest)
    }

    fn write_backlog(&mut self, sink: BorrowedFd<'_>) -> io::Result<()> {
        while !self.backlog.is_empty() {
            let (front, _) = self.backlog.as_slices();
            let mut rest = front;
            let written = self.sink.write(sink, &mut rest);
            let (len, is_full) = (front.len() - rest.len(), !rest.is_empty());
            self.moved.copied += len as u64;
            self.backlog.drain(..len);
            if written.map(|()| is_full)? {
                return Ok(());
            }
        }
        self.backlog = VecDeque::new();
        Ok(())
    }
}
