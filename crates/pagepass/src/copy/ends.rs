//! The two descriptors of a copy in progress, and how far it has come.

use std::io::{self, IsTerminal};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{OFlags, SeekFrom, fcntl_getfl, seek};
use rustix::io::{Errno, pread, pwrite, read, write};
use rustix::net::sockopt::{Timeout, socket_timeout};

use super::Span;
use crate::{Error, Side};

/// How often a waiting copy gives its caller the chance to cancel.
const TICK: Duration = Duration::from_millis(100);

pub(super) struct Ends<'a> {
    pub(super) source: BorrowedFd<'a>,
    pub(super) sink: BorrowedFd<'a>,
    span: Span,
    /// The bytes that the sink has taken. Between steps, also those that the source has given.
    moved: u64,
    /// The largest size that a mapped source was seen to have.
    pub(super) mapped_size: u64,
}

impl<'a> Ends<'a> {
    pub(super) fn new(source: BorrowedFd<'a>, sink: BorrowedFd<'a>, span: Span) -> Self {
        Self { source, sink, span, moved: 0, mapped_size: 0 }
    }

    pub(super) fn moved(&self) -> u64 {
        self.moved
    }

    pub(super) fn remaining(&self) -> u64 {
        self.span.len - self.moved
    }

    /// Lets `len` more bytes move.
    pub(super) fn limit(&mut self, len: u64) {
        self.span.len = self.moved + len;
    }

    pub(super) fn advance(&mut self, len: u64) {
        self.moved += len;
    }

    pub(super) fn source_offset(&self) -> Option<u64> {
        self.span.source_offset.map(|offset| offset.saturating_add(self.moved))
    }

    pub(super) fn sink_offset(&self) -> Option<u64> {
        self.span.sink_offset.map(|offset| offset.saturating_add(self.moved))
    }

    /// Where the next byte is read or written, for calls that always want an offset.
    pub(super) fn position(&self, side: Side) -> Result<u64, Errno> {
        let (fd, offset) = self.end(side);
        offset.map_or_else(|| seek(fd, SeekFrom::Current(0)), Ok)
    }

    /// After such a call, moves an end that is used at its own position.
    pub(super) fn reposition(&self, side: Side, position: u64) -> Result<(), Error> {
        if let (fd, None) = self.end(side) {
            seek(fd, SeekFrom::Start(position)).map_err(|errno| Error::new(side, errno))?;
        }
        Ok(())
    }

    fn end(&self, side: Side) -> (BorrowedFd<'a>, Option<u64>) {
        match side {
            Side::Source => (self.source, self.source_offset()),
            Side::Sink => (self.sink, self.sink_offset()),
        }
    }

    pub(super) fn read(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        match self.source_offset() {
            Some(offset) => pread(self.source, buffer, offset),
            None => read(self.source, buffer),
        }
    }

    pub(super) fn write_all(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let written = self.deliver(bytes.len(), |ends, done| match ends.sink_offset() {
            Some(offset) => pwrite(ends.sink, &bytes[done..], offset),
            None => write(ends.sink, &bytes[done..]),
        });
        written.map_err(|errno| Error::new(Side::Sink, errno))
    }

    /// Calls `put` with the count so far until the sink has taken `len` bytes, waiting as needed.
    pub(super) fn deliver(
        &mut self,
        len: usize,
        mut put: impl FnMut(&Self, usize) -> Result<usize, Errno>,
    ) -> Result<(), Errno> {
        let mut done = 0;
        while done < len {
            match put(self, done) {
                Ok(0) => return Err(Errno::NOSPC),
                Ok(count) => {
                    done += count;
                    self.advance(count as u64);
                }
                Err(Errno::AGAIN) => drop(wait_for(self.sink, Side::Sink)?),
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno),
            }
        }
        Ok(())
    }

    /// Waits a short while for both ends, and says whether they are ready.
    pub(super) fn wait(&self) -> Result<bool, Error> {
        let wait = |side| wait_for(self.end(side).0, side).map_err(|e| Error::new(side, e));
        Ok(wait(Side::Source)? && wait(Side::Sink)?)
    }

    pub(super) fn is_terminal(&self) -> bool {
        self.source.is_terminal()
    }

    /// Whether the source is a socket with urgent data ahead, which only `read` steps over.
    pub(super) fn has_urgent_mark(&self) -> bool {
        let mut fds = [PollFd::from_borrowed_fd(self.source, PollFlags::PRI)];
        poll(&mut fds, Some(&Timespec::default())).is_ok()
            && fds[0].revents().contains(PollFlags::PRI)
    }

    /// Names the end at fault in a call that touches both. Where the errno could be either's, the
    /// source is asked for the same byte again.
    pub(super) fn blame(&self, errno: Errno) -> Error {
        let source_failed = match errno {
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG | Errno::PIPE | Errno::ROFS => false,
            _ => match self.position(Side::Source) {
                Ok(offset) => pread(self.source, &mut [0], offset).is_err(),
                // A stream cannot be asked again. But it failed unless it is a pipe, which cannot.
                Err(_) => rustix::pipe::fcntl_getpipe_size(self.source).is_err(),
            },
        };
        Error::new(if source_failed { Side::Source } else { Side::Sink }, io::Error::from(errno))
    }
}

/// Waits one tick for `fd`, or as long as a blocking socket's own timeout, which is then an error.
pub(super) fn wait_for(fd: BorrowedFd<'_>, side: Side) -> Result<bool, Errno> {
    let (events, timeout) = match side {
        Side::Source => (PollFlags::IN, Timeout::Recv),
        Side::Sink => (PollFlags::OUT, Timeout::Send),
    };
    let blocks = || fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK));
    let limit = socket_timeout(fd, timeout).ok().flatten().filter(|_| blocks());
    let patience = Timespec::try_from(limit.unwrap_or(TICK)).ok();
    match poll(&mut [PollFd::from_borrowed_fd(fd, events)], patience.as_ref()) {
        Ok(0) if limit.is_some() => Err(Errno::TIMEDOUT),
        Ok(0) | Err(Errno::INTR) => Ok(false),
        Ok(_) => Ok(true),
        Err(errno) => Err(errno),
    }
}
