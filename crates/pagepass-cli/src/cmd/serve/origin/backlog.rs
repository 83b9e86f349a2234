//! The bytes of a body that have arrived and not left: in memory, in a pipe, or in a spool.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use pagepass::internal::{PieceRef, Pipe};
use pagepass_http::chunked::Encoder;
use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, splice};

use super::Host;
use super::spool::{Load, Spool};
use crate::cmd::serve::body::Queue;
use crate::daemon::reactor::Token;

/// From this many bytes on, a run of data is worth a pipe, as in the library's pump.
pub const BULK: u64 = 16 << 10;
/// After a long chunk, what is read to find the next one's size. What it holds of the data is copied.
pub const FRAMING_READ: usize = 32;
/// No more is read while this much waits in memory. One read may add as much again.
const ROOM: u64 = 128 << 10;

/// In order: what is ready, what the spool is writing, and what has come since.
#[derive(Default)]
pub struct Backlog {
    ready: Queue,
    spool: Option<Box<Spool>>,
    /// Its memory is used only while a spool is open.
    fresh: Load,
    /// Long runs are kept so that they pass from queue to queue without a copy.
    pub(super) shares: bool,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.is_settled()
    }

    /// Whether all its bytes are [ready](Self::ready).
    pub fn is_settled(&self) -> bool {
        self.is_in_line() && self.fresh.1.is_none()
    }

    /// Whether any bytes could be taken now.
    pub fn has_front(&self) -> bool {
        !self.ready.is_empty() || (self.is_in_line() && self.fresh.1.is_some())
    }

    fn is_in_line(&self) -> bool {
        self.fresh.0.is_empty() && !self.spool.as_ref().is_some_and(|spool| spool.is_writing())
    }

    pub(super) fn is_spooling(&self) -> bool {
        self.spool.as_ref().is_some_and(|spool| !spool.is_closed())
    }

    /// Whether more may be added.
    pub fn has_room(&self) -> bool {
        let waiting = if self.is_spooling() { self.fresh.0.len() as u64 } else { self.ready.len() };
        waiting < ROOM && self.fresh.1.is_none()
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        match self.is_spooling() {
            true => self.fresh.0.extend_from_slice(bytes),
            false if self.shares && bytes.len() as u64 >= BULK / 2 => {
                self.ready.push_shared(bytes.into(), 0..bytes.len());
            }
            false => self.ready.push_bytes(bytes),
        }
    }

    /// Only while it [has room](Self::has_room).
    pub(super) fn push_pipe(&mut self, pipe: Pipe) {
        self.fresh.1 = Some(pipe);
    }

    /// The bytes in its pipe.
    pub(super) fn piped(&self) -> u64 {
        self.fresh.1.as_ref().map_or(0, |pipe| pipe.len() as u64)
    }

    /// The first bytes, in memory or in the spool.
    pub fn ready(&mut self) -> &mut Queue {
        &mut self.ready
    }

    /// Takes the bytes in memory, or if there are none the pipe. Only where nothing is spooled.
    pub fn take_front(&mut self) -> Load {
        let mut bytes = Vec::with_capacity(self.ready.len() as usize);
        for piece in self.ready.pieces() {
            match piece {
                PieceRef::Copied(piece) => bytes.extend_from_slice(piece),
                PieceRef::Shared(memory, range) => bytes.extend_from_slice(&memory[range]),
                _ => unreachable!("only the spool adds files"),
            }
        }
        self.ready.clear();
        let pipe = self.fresh.1.take_if(|_| bytes.is_empty());
        (bytes, pipe)
    }

    /// Moves up to `most` ready bytes to `out`, as a chunk if there is an encoder.
    pub fn move_to(&mut self, out: &mut Queue, most: u64, chunks: Option<&mut Encoder>) {
        let mut len = self.ready.len().min(most);
        let Some(chunks) = chunks else { return self.ready.move_to(out, len) };
        while len > 0 {
            let mut step = 0;
            out.push_with(|out| step = chunks.open(len, out));
            self.ready.move_to(out, step);
            out.push_with(|out| chunks.advance(step, out));
            len -= step;
        }
    }

    /// Lends the pipe to `drain`, if it holds the first bytes. Returns how many were taken from it.
    pub fn drain_pipe(
        &mut self,
        drain: impl FnOnce(&mut Pipe) -> io::Result<()>,
    ) -> io::Result<Option<u64>> {
        let is_first = self.ready.is_empty() && self.is_in_line();
        let Some(pipe) = self.fresh.1.as_mut().filter(|_| is_first) else { return Ok(None) };
        let before = pipe.len();
        drain(pipe)?;
        let taken = before - pipe.len();
        self.fresh.1.take_if(|pipe| pipe.is_empty());
        Ok(Some(taken as u64))
    }

    /// From now on, what is added goes to a file, for as long as the budget lasts.
    pub(super) fn start_spool(&mut self, host: &mut impl Host) {
        self.spool = host.pool().spool.clone().map(|settings| Box::new(Spool::new(settings)));
    }

    /// Takes in what the spool has written, and gives it more.
    pub(super) fn tend(&mut self, owner: Token, host: &mut impl Host) -> io::Result<()> {
        let Some(spool) = &mut self.spool else { return Ok(()) };
        spool.collect(&mut self.ready)?;
        if spool.is_writing() {
            return Ok(());
        }
        if !spool.is_closed() && (!self.fresh.0.is_empty() || self.fresh.1.is_some()) {
            spool.write(&mut self.fresh, owner, host);
        }
        if spool.is_closed() {
            self.ready.push_bytes(&std::mem::take(&mut self.fresh.0));
            self.spool.take_if(|spool| spool.is_spent());
        }
        Ok(())
    }
}

/// What came of a splice from a socket.
pub enum Spliced {
    Pipe(Pipe),
    Nothing,
    /// Only a read can tell: there is no pipe, splice is refused, or the stream seems to have ended.
    Unsure,
}

/// Moves up to `len` bytes from `socket` into a pipe.
pub fn fill_pipe(socket: BorrowedFd<'_>, len: u64) -> io::Result<Spliced> {
    let Some(mut pipe) = Pipe::take() else { return Ok(Spliced::Unsure) };
    let len = len.min(1 << 30) as usize;
    match splice(socket, None, pipe.writer().as_fd(), None, len, SpliceFlags::NONBLOCK) {
        Ok(0) | Err(Errno::INVAL | Errno::NOSYS | Errno::PERM | Errno::INTR) => Ok(Spliced::Unsure),
        Err(Errno::AGAIN) => Ok(Spliced::Nothing),
        Err(errno) => Err(errno.into()),
        Ok(len) => {
            pipe.filled(len);
            Ok(Spliced::Pipe(pipe))
        }
    }
}
