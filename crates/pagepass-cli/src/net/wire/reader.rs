//! The receiving half of a connection.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use pagepass::internal::Buffer;
use pagepass::relay::Pump;
use pagepass::{Method, Side};
use pagepass_tls::Receiver;
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::channel::End;
use super::{ABORT, Error, MAX_PAYLOAD, PREFIX};
use crate::fs::write::write_all;

/// How far reads go ahead among small frames, so that one call brings many.
const READ_AHEAD: usize = 64 << 10;
/// The same after a large payload: the next is likely to be large, and is better spliced.
const SHORT_READ_AHEAD: usize = 256;
/// From here on, what is left of a payload is worth a pipe.
const BULK: u64 = 16 << 10;

/// The start of a frame. Its payload is still to be taken from the [`Reader`].
#[derive(Debug)]
pub struct Frame {
    pub kind: u8,
    pub head: Vec<u8>,
    pub payload_len: u64,
}

/// Receives frames.
pub struct Reader {
    input: Input,
    buffer: Vec<u8>,
    /// The part of `buffer` that has been received and not used.
    ahead: Range<usize>,
    read_ahead: usize,
    /// What is left of the current frame's payload.
    remaining: u64,
    may_splice: bool,
    spliced: u64,
    copied: u64,
}

struct Input {
    end: End,
    tls: Option<Receiver>,
    timeout: Option<Duration>,
}

impl Input {
    /// Reads at least one byte.
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Error> {
        let read = self.end.when_ready(PollFlags::IN, self.timeout, |fd| match &mut self.tls {
            Some(tls) => tls.read(fd, buffer),
            None => Ok(rustix::io::read(fd, &mut *buffer)?),
        });
        Some(read?).filter(|&len| len > 0).ok_or(Error::Closed)
    }
}

impl Reader {
    /// The methods by which a payload can arrive.
    pub const METHODS: [Method; 2] = [Method::Splice, Method::ReadWrite];

    pub(super) fn new(end: End, tls: Option<Receiver>, method: Option<Method>) -> Self {
        Self {
            input: Input { end, tls, timeout: None },
            buffer: Vec::new(),
            ahead: 0..0,
            read_ahead: SHORT_READ_AHEAD,
            remaining: 0,
            may_splice: method.is_none_or(|method| method <= Method::Splice),
            spliced: 0,
            copied: 0,
        }
    }

    /// How long the peer may send nothing while a call waits for it. At first there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.input.timeout = timeout;
    }

    /// The payload bytes that have arrived by `method`.
    pub fn received_by(&self, method: Method) -> u64 {
        match method {
            Method::Splice => self.spliced,
            Method::ReadWrite => self.copied,
            _ => 0,
        }
    }

    /// Whether bytes have been received that polling the descriptor would not show.
    pub fn has_input(&self) -> bool {
        !self.ahead.is_empty() || self.input.tls.as_ref().is_some_and(Receiver::has_input)
    }

    /// Whether more bytes, or the end of the stream, arrive within `timeout`.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<bool, Error> {
        if self.has_input() {
            return Ok(true);
        }
        match self.input.end.wait(PollFlags::IN, timeout) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Ok(false),
            other => Ok(other.map(|()| true)?),
        }
    }

    /// The next frame, skipping what is left of the last one's payload. The end of the stream is
    /// [`Error::Closed`]: only the job knows whether it was due.
    pub fn frame(&mut self) -> Result<Frame, Error> {
        while self.remaining > 0 {
            self.fill(1)?;
            self.remaining -= self.take(self.remaining).len() as u64;
        }
        self.fill(PREFIX)?;
        let prefix = self.take(PREFIX as u64);
        let [kind, flags, a, b, c, d, e, f] = self.buffer[prefix] else { unreachable!() };
        let (head_len, payload_len) =
            (u16::from_be_bytes([a, b]), u32::from_be_bytes([c, d, e, f]));
        let payload_len = u64::from(payload_len);
        if flags != 0 || payload_len > MAX_PAYLOAD {
            return Err(Error::Malformed);
        }
        self.read_ahead =
            if payload_len < READ_AHEAD as u64 { READ_AHEAD } else { SHORT_READ_AHEAD };
        self.fill(head_len.into())?;
        let head = self.take(head_len.into());
        let head = self.buffer[head].to_vec();
        if kind == ABORT {
            return Err(Error::Aborted(String::from_utf8_lossy(&head).into_owned()));
        }
        self.remaining = payload_len;
        Ok(Frame { kind, head, payload_len })
    }

    /// What is left of the payload. It fails as malformed if that is more than `limit`.
    pub fn payload(&mut self, limit: u64) -> Result<&[u8], Error> {
        if self.remaining > limit {
            return Err(Error::Malformed);
        }
        self.fill(self.remaining as usize)?;
        let payload = self.take(self.remaining);
        self.copied += std::mem::take(&mut self.remaining);
        Ok(&self.buffer[payload])
    }

    /// Fills `buffer` with what is left of the payload, which must be as long.
    pub fn payload_into(&mut self, buffer: &mut [u8]) -> Result<(), Error> {
        assert_eq!(buffer.len() as u64, self.remaining);
        let ahead = self.take(self.remaining);
        let mut filled = ahead.len();
        buffer[..filled].copy_from_slice(&self.buffer[ahead]);
        while filled < buffer.len() {
            filled += self.input.read(&mut buffer[filled..])?;
        }
        self.count_copied(filled);
        Ok(())
    }

    /// Writes what is left of the payload into `file` from `offset` on. If the file fails, the
    /// error is [`Error::File`], and the next [`frame`](Self::frame) skips the rest.
    pub fn payload_to_file(&mut self, file: impl AsFd, offset: u64) -> Result<(), Error> {
        let (file, end) = (file.as_fd(), offset.saturating_add(self.remaining));
        while self.remaining > 0 {
            let offset = end - self.remaining;
            let is_bulk = self.ahead.is_empty() && self.remaining >= BULK;
            let is_spliceable = self.input.tls.as_ref().is_none_or(Receiver::is_spliceable);
            if !is_bulk {
                self.fill(1)?;
                let bytes = self.take(self.remaining);
                self.count_copied(bytes.len());
                write_at(file, &self.buffer[bytes], offset)?;
            } else if !(self.may_splice && is_spliceable && self.splice(file, offset)?) {
                let (mut buffer, offset) = (Buffer::take(), end - self.remaining);
                let len = self.remaining.min(Buffer::SIZE as u64) as usize;
                let len = self.input.read(&mut buffer[..len])?;
                self.count_copied(len);
                write_at(file, &buffer[..len], offset)?;
            }
        }
        Ok(())
    }

    /// Whether a payload can be taken straight from the descriptor.
    pub fn can_splice(&self) -> bool {
        self.may_splice && self.input.tls.is_none()
    }

    /// The part of the payload that has been read ahead, and the length of the rest. The caller must
    /// take exactly that from the descriptor, or give up the connection.
    pub fn hand_over(&mut self) -> (&[u8], u64) {
        let ahead = self.take(self.remaining);
        let rest = std::mem::take(&mut self.remaining) - ahead.len() as u64;
        (&self.buffer[ahead], rest)
    }

    /// Discards what arrives until the peer closes, for at most `time`.
    pub fn drain(&mut self, time: Duration) {
        let (deadline, mut buffer) = (Instant::now() + time, Buffer::take());
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            self.input.timeout = Some(left);
            if self.input.read(&mut buffer).is_err() {
                break;
            }
        }
    }

    /// Returns false if a read must come next: kernel TLS splices no record that is not data.
    fn splice(&mut self, file: BorrowedFd, offset: u64) -> Result<bool, Error> {
        let (mut pump, end) = (Pump::starting_at(Method::Splice), &self.input.end);
        pump.set_len(self.remaining).set_offset(offset);
        let result = end.when_ready(PollFlags::IN, self.input.timeout, |fd| {
            match pump.run(fd, file, u64::MAX) {
                Ok(progress) if progress.stop != pagepass::Stop::Done => Err(Errno::AGAIN.into()),
                other => Ok(other),
            }
        });
        self.remaining -= pump.moved() + pump.pending() as u64;
        self.spliced += pump.moved_by(Method::Splice);
        self.copied += pump.moved_by(Method::ReadWrite);
        match result? {
            Ok(_) => Ok(true),
            Err(error) if error.side() == Side::Sink => Err(Error::File(error.into())),
            Err(_) if self.input.tls.is_some() => Ok(false),
            Err(error) => Err(io::Error::from(error).into()),
        }
    }

    fn count_copied(&mut self, len: usize) {
        self.remaining -= len as u64;
        self.copied += len as u64;
    }

    /// Reads until at least `len` bytes are ahead.
    fn fill(&mut self, len: usize) -> Result<(), Error> {
        if self.ahead.len() >= len {
            return Ok(());
        }
        self.buffer.copy_within(self.ahead.clone(), 0);
        self.ahead = 0..self.ahead.len();
        let room = len.max(self.read_ahead);
        self.buffer.resize(self.buffer.len().max(room), 0);
        while self.ahead.end < len {
            self.ahead.end += self.input.read(&mut self.buffer[self.ahead.end..room])?;
        }
        Ok(())
    }

    /// Uses up to `len` of the bytes that are ahead, and returns their place in the buffer.
    fn take(&mut self, len: u64) -> Range<usize> {
        let start = self.ahead.start;
        self.ahead.start += len.min(self.ahead.len() as u64) as usize;
        start..self.ahead.start
    }
}

impl AsFd for Reader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.input.end.as_fd()
    }
}

fn write_at(file: BorrowedFd, bytes: &[u8], offset: u64) -> Result<(), Error> {
    write_all(file, bytes, Some(offset)).map_err(|errno| Error::File(errno.into()))
}
