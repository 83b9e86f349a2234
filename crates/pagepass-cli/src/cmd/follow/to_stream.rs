//! Ships whole lines to a plain socket or to stdout, at least once as far as the kernel can tell.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use pagepass::{FileSender, Method, Stop};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, retry_on_intr};

use super::shared::Shared;
use super::shipper::Sink;
use super::track::{Body, Chunk, Extent, Lines, MAX_LINE, Receipt, Rules};
use crate::base::failure::say;
use crate::net::wire::{Error, MAGIC};
use crate::sys::socket::unacknowledged;

/// A chunk that is copied stays in the CPU's cache between its read and its write.
const COPIED: u64 = 256 << 10;
const BY_REFERENCE: u64 = 4 << 20;
/// No event tells when bytes have been acknowledged, so that is asked this often while any wait.
const ASK_EVERY: Duration = Duration::from_millis(50);
/// How long a pipe's reader may read nothing at the end, before its lines count as not delivered.
const PIPE_WAIT: Duration = Duration::from_secs(30);
/// How long a new peer gets to refuse the first lines. Its kernel acknowledges them either way.
const PROBATION: Duration = Duration::from_secs(1);

/// Whether a peer is known to take bare lines. Until it is, nothing counts as delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Peer {
    Unasked,
    AskedAt(Instant),
    Takes,
    IsPagepass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Socket,
    Pipe,
    /// A file or a terminal, which has bytes as soon as they are written.
    Other,
}

pub struct StreamSink<'a, S> {
    shared: &'a Shared,
    sink: S,
    kind: Kind,
    /// For files that were declared append-only.
    sender: FileSender,
    buffer: Vec<u8>,
    written: u64,
    /// Each with what `written` was after its chunk.
    in_flight: VecDeque<(u64, Receipt)>,
    asked_at: Instant,
    /// Whether the peer may still send. One that has stopped may well go on receiving.
    is_readable: bool,
    peer: Peer,
}

impl<'a, S: AsFd> StreamSink<'a, S> {
    pub fn new(shared: &'a Shared, sink: S, method: Option<Method>) -> Result<Self, Error> {
        let kind = match FileType::from_raw_mode(fstat(&sink).map_err(io::Error::from)?.st_mode) {
            FileType::Socket => Kind::Socket,
            FileType::Fifo => Kind::Pipe,
            _ => Kind::Other,
        };
        Ok(Self {
            shared,
            sink,
            kind,
            sender: method.map_or_else(FileSender::new, FileSender::starting_at),
            buffer: Vec::new(),
            written: 0,
            in_flight: VecDeque::new(),
            asked_at: Instant::now(),
            is_readable: kind == Kind::Socket,
            peer: Peer::Takes,
        })
    }

    /// For an address that the user gave, which may be a collector's by mistake.
    pub fn on_probation(self) -> Self {
        Self { peer: Peer::Unasked, ..self }
    }

    /// A collector that hung up on us has said so first.
    fn explain(&mut self, error: io::Error) -> Error {
        if matches!(self.peer, Peer::AskedAt(_)) {
            let _ = self.listen();
        }
        if self.peer == Peer::IsPagepass { Error::NotRaw } else { error.into() }
    }

    /// Throws away what the receiver says, unless that is a refusal.
    fn listen(&mut self) -> io::Result<()> {
        let mut answer = [0; 4096];
        match rustix::io::read(&self.sink, &mut answer) {
            Ok(len) => {
                self.is_readable = len > 0;
                if self.peer != Peer::Takes && answer[..len].starts_with(MAGIC) {
                    self.peer = Peer::IsPagepass;
                    return Err(Errno::PROTO.into());
                } else if self.peer != Peer::IsPagepass {
                    self.peer = Peer::Takes;
                }
                Ok(())
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Passes the receipts of what has been delivered to the tracker.
    fn settle(&mut self) -> io::Result<()> {
        self.asked_at = Instant::now();
        let waiting = match self.kind {
            // A Unix socket counts the memory that unread bytes hold, which errs on the safe side.
            Kind::Socket => unacknowledged(&self.sink),
            Kind::Pipe => rustix::io::ioctl_fionread(&self.sink)?,
            Kind::Other => 0,
        };
        // Second, because a Unix socket's queue is also emptied when its peer closes without
        // reading, and only the error that this leaves tells the difference.
        let state = ready(self.sink.as_fd(), self.input(), Some(Duration::ZERO))?;
        if self.kind == Kind::Socket && state.contains(PollFlags::ERR) {
            return self.react(state);
        } else if state.contains(PollFlags::IN) {
            self.listen()?;
        } else if matches!(self.peer, Peer::AskedAt(at) if at.elapsed() >= PROBATION) {
            self.peer = Peer::Takes;
        }
        if self.peer == Peer::Takes || self.written == 0 {
            self.deliver(self.written.saturating_sub(waiting));
        }
        self.react(state - PollFlags::IN)
    }

    fn deliver(&mut self, position: u64) {
        let count = self.in_flight.partition_point(|&(end, _)| end <= position);
        let receipts = self.in_flight.drain(..count).map(|(_, receipt)| receipt);
        self.shared.track(|tracker| tracker.deliver(receipts));
    }

    /// Fails if the receiver is gone, and throws away whatever it says.
    fn react(&mut self, state: PollFlags) -> io::Result<()> {
        if state.intersects(PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL) {
            let error = rustix::net::sockopt::socket_error(&self.sink).ok().and_then(Result::err);
            return Err(error.unwrap_or(Errno::PIPE).into());
        } else if state.contains(PollFlags::IN) {
            self.listen()?;
        }
        Ok(())
    }

    fn input(&self) -> PollFlags {
        if self.is_readable { PollFlags::IN } else { PollFlags::empty() }
    }

    /// A receiver that answers each line must not be left unable to write, and so to read.
    fn wait_for_room(&mut self) -> io::Result<()> {
        let state = ready(self.sink.as_fd(), PollFlags::OUT | self.input(), None)?;
        self.react(state)
    }

    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match retry_on_intr(|| rustix::io::write(&self.sink, bytes)) {
                Ok(len) => {
                    bytes = &bytes[len..];
                    self.count(Method::ReadWrite, len as u64);
                }
                Err(Errno::AGAIN) => self.wait_for_room()?,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }

    /// A file that shrinks now has broken its promise in the middle of a line. Only the end of the
    /// connection keeps the next line from being joined to it.
    fn send_file(&mut self, extent: &Extent) -> io::Result<()> {
        let mut offset = extent.range.start;
        loop {
            let rest = extent.range.end - offset;
            let progress =
                self.sender.send(&extent.log.file, &self.sink, offset, rest).map_err(|error| {
                    match error.cause().kind() {
                        io::ErrorKind::UnexpectedEof => {
                            io::Error::other("an append-only file shrank")
                        }
                        _ => error.into(),
                    }
                })?;
            offset += progress.bytes;
            self.count(self.sender.method(), progress.bytes);
            if progress.stop == Stop::Done {
                return Ok(());
            }
            self.wait_for_room()?;
        }
    }

    fn count(&mut self, method: Method, len: u64) {
        if self.peer == Peer::Unasked {
            self.peer = Peer::AskedAt(Instant::now());
        }
        self.written += len;
        self.shared.traffic.sent(method).add(len);
    }

    fn send(&mut self, chunk: &Chunk, buffer: &mut Vec<u8>) -> io::Result<Option<Receipt>> {
        let advance = |shared: &Shared| shared.track(|tracker| tracker.advance(chunk));
        let Body::Data(extent) = chunk.body() else { return Ok(advance(self.shared)) };
        let checked = match chunk.is_append_only {
            true => extent.stood_still().map(|still| still.then_some(None)),
            false => extent.read(buffer).map(|read| read.map(Some)),
        };
        let Ok(Some(copy)) = checked else {
            self.shared.track(|tracker| tracker.retry(chunk.source, checked.err()));
            return Ok(None);
        };
        let Some(receipt) = advance(self.shared) else { return Ok(None) };
        match copy {
            Some(bytes) => self.write(bytes)?,
            None => self.send_file(extent)?,
        }
        if !chunk.ends_line() {
            if extent.len() == MAX_LINE {
                say("a line is longer than 16 MiB, and is shipped in pieces");
            }
            self.write(b"\n")?;
        }
        Ok(Some(receipt))
    }
}

impl<S: AsFd> Sink for StreamSink<'_, S> {
    fn describe(&self) -> String {
        "whole lines, unconfirmed".to_owned()
    }

    fn rules(&self) -> Rules {
        Rules { size: COPIED, append_only_size: BY_REFERENCE, lines: Lines::Whole }
    }

    fn ship(&mut self, chunk: &Chunk) -> Result<u64, Error> {
        let (before, mut buffer) = (self.written, std::mem::take(&mut self.buffer));
        if let Some(receipt) = self.send(chunk, &mut buffer).map_err(|e| self.explain(e))? {
            self.in_flight.push_back((self.written, receipt));
        }
        // The memory for a very long line is not kept.
        if buffer.len() as u64 <= COPIED {
            self.buffer = buffer;
        }
        if self.asked_at.elapsed() >= ASK_EVERY {
            self.settle().map_err(|error| self.explain(error))?;
        }
        Ok(self.written - before)
    }

    fn wait(&mut self, until: Option<Instant>) -> Result<(), Error> {
        let ask_at = (!self.in_flight.is_empty()).then(|| self.asked_at + ASK_EVERY);
        let until = until.into_iter().chain(ask_at).min();
        let watched = (self.kind != Kind::Other).then(|| (self.sink.as_fd(), self.input()));
        let state = self.shared.wait(until, watched);
        if !state.is_empty() || ask_at.is_some_and(|ask_at| ask_at <= Instant::now()) {
            self.settle().map_err(|error| self.explain(error))?;
        }
        self.react(state - PollFlags::IN).map_err(|error| self.explain(error))
    }

    fn finish(&mut self) -> Result<(), Error> {
        if matches!(self.peer, Peer::AskedAt(_)) {
            // A receiver that then closes has read everything, which ends its probation early.
            let _ = rustix::net::shutdown(&self.sink, rustix::net::Shutdown::Write);
        }
        let (mut read_at, mut pause) = (Instant::now(), Duration::from_millis(1));
        let mut unread = 0;
        loop {
            let settled = self.settle();
            if self.in_flight.is_empty() {
                return Ok(());
            }
            settled.map_err(|error| self.explain(error))?;
            if self.kind == Kind::Pipe {
                let left = rustix::io::ioctl_fionread(&self.sink).map_err(io::Error::from)?;
                if std::mem::replace(&mut unread, left) != left {
                    read_at = Instant::now();
                } else if read_at.elapsed() > PIPE_WAIT {
                    let why = "its reader has read nothing for 30 s; the next run sends those lines again";
                    return Err(io::Error::other(why).into());
                }
            }
            ready(self.sink.as_fd(), self.input(), Some(pause))?;
            pause = ASK_EVERY.min(pause * 2);
        }
    }
}

fn ready(fd: BorrowedFd, flags: PollFlags, timeout: Option<Duration>) -> io::Result<PollFlags> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut polled = [PollFd::new(&fd, flags)];
    retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
    Ok(polled[0].revents())
}
