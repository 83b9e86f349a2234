//! The sending half of a connection.

use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use pagepass::internal::SendQueue;
use pagepass::{Method, Side, Stop};
use pagepass_tls::Sender;
use rustix::event::PollFlags;
use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, shutdown};

use super::channel::End;
use super::{ABORT, Error, MAX_HEAD, MAX_PAYLOAD};

/// Small frames wait for each other until they fill this much.
const BATCH: usize = 64 << 10;
/// Up to here, reading a file into the batch is cheaper than a sendfile of its own.
const SMALL_FILE: u64 = 16 << 10;

static ZEROS: [u8; 16 << 10] = [0; 16 << 10];

enum Payload<'a> {
    Memory(&'a [u8]),
    File { file: BorrowedFd<'a>, offset: u64, len: u64 },
}

/// Sends frames. Small ones are held back until [`flush`](Self::flush), or until enough follow.
pub struct Writer {
    end: End,
    tls: Option<Sender>,
    timeout: Option<Duration>,
    batch: Vec<u8>,
    /// What a failed file left of its frame's payload.
    owed: u64,
    method: Method,
    sent: [u64; 3],
}

impl Writer {
    /// The methods by which a payload can leave.
    pub const METHODS: [Method; 3] = [Method::Sendfile, Method::Mmap, Method::ReadWrite];

    pub(super) fn new(end: End, tls: Option<Sender>, method: Option<Method>) -> Self {
        let method = method.unwrap_or(Method::Sendfile);
        Self { end, tls, timeout: None, batch: Vec::new(), owed: 0, method, sent: [0; 3] }
    }

    /// How long the peer may take no bytes. At first there is no limit.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Whether a large file's pages reach the socket without passing through this process.
    pub fn is_zero_copy(&self) -> bool {
        self.method <= Method::Sendfile && self.tls.as_ref().is_none_or(Sender::is_in_kernel)
    }

    /// `plain`, `TLS` or `kernel TLS`.
    pub fn protection(&self) -> &'static str {
        self.tls
            .as_ref()
            .map_or("plain", |tls| if tls.is_in_kernel() { "kernel TLS" } else { "TLS" })
    }

    /// The payload bytes that have left by `method`.
    pub fn sent_by(&self, method: Method) -> u64 {
        Self::METHODS.iter().position(|&rung| rung == method).map_or(0, |index| self.sent[index])
    }

    /// Sends a frame whose payload, which may be empty, is in memory.
    ///
    /// # Panics
    ///
    /// If `kind` is 0, or the head or the payload is over its limit.
    pub fn send(&mut self, kind: u8, head: &[u8], payload: &[u8]) -> Result<(), Error> {
        assert_ne!(kind, ABORT);
        self.begin(kind, head, payload.len() as u64)?;
        self.sent[2] += payload.len() as u64;
        if self.batch.len() + payload.len() < BATCH {
            self.batch.extend_from_slice(payload);
            return Ok(());
        }
        self.transmit(Payload::Memory(payload))
    }

    /// Sends a frame whose payload is `len` bytes of `file` from `offset`. Under sendfile they are
    /// a reference: until the peer has stored them, a write to the file can change what arrives.
    ///
    /// If the file fails or ends early, the error is [`Error::File`] and the frame is unfinished.
    /// The next call fills it up with zeros, so tell the peer to disregard it, or drop the writer.
    ///
    /// # Panics
    ///
    /// As [`send`](Self::send) does.
    pub fn send_file(
        &mut self,
        kind: u8,
        head: &[u8],
        file: impl AsFd,
        offset: u64,
        len: u64,
    ) -> Result<(), Error> {
        assert_ne!(kind, ABORT);
        self.begin(kind, head, len)?;
        if len > SMALL_FILE {
            return self.transmit(Payload::File { file: file.as_fd(), offset, len });
        }
        let start = self.batch.len();
        self.batch.resize(start + len as usize, 0);
        if let Err(error) = read_at(file.as_fd(), &mut self.batch[start..], offset) {
            self.batch.truncate(start);
            self.owed = len;
            return Err(Error::File(error));
        }
        self.sent[2] += len;
        if self.batch.len() < BATCH { Ok(()) } else { self.flush() }
    }

    /// Hands everything to the kernel. Call it before waiting for an answer.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.pad()?;
        self.transmit(Payload::Memory(&[]))
    }

    /// Flushes, and on a socket lets the peer read the end of the stream.
    pub fn close(&mut self) -> Result<(), Error> {
        self.flush()?;
        if let Some(tls) = &mut self.tls {
            self.end.when_ready(PollFlags::OUT, self.timeout, |fd| tls.close(fd))?;
        }
        let _ = shutdown(&self.end, Shutdown::Write);
        Ok(())
    }

    /// Closes, so that the peer's reader fails with [`Error::Aborted`]. Keep reading afterwards,
    /// as [`Connection::abort`](super::Connection::abort) does.
    pub fn abort(&mut self, reason: impl Display) -> Result<(), Error> {
        let reason = reason.to_string();
        self.begin(ABORT, &reason.as_bytes()[..reason.len().min(MAX_HEAD)], 0)?;
        self.close()
    }

    fn begin(&mut self, kind: u8, head: &[u8], payload_len: u64) -> Result<(), Error> {
        assert!(head.len() <= MAX_HEAD && payload_len <= MAX_PAYLOAD);
        self.pad()?;
        self.batch.extend([kind, 0]);
        self.batch.extend((head.len() as u16).to_be_bytes());
        self.batch.extend((payload_len as u32).to_be_bytes());
        self.batch.extend(head);
        Ok(())
    }

    fn pad(&mut self) -> Result<(), Error> {
        while self.owed > 0 {
            let len = self.owed.min(ZEROS.len() as u64) as usize;
            self.owed -= len as u64;
            self.transmit(Payload::Memory(&ZEROS[..len]))?;
        }
        Ok(())
    }

    /// Sends the batch, and then `payload`.
    fn transmit(&mut self, payload: Payload) -> Result<(), Error> {
        let mut queue = SendQueue::new();
        queue.set_method(self.method);
        queue.push_shared(&self.batch[..], 0..self.batch.len());
        match payload {
            Payload::Memory(bytes) => queue.push_shared(bytes, 0..bytes.len()),
            Payload::File { file, offset, len } => queue.push_file(file, offset, len),
        }
        let payload_len = queue.len() - self.batch.len() as u64;
        let result = self.end.when_ready(PollFlags::OUT, self.timeout, |fd| {
            let sent = match &mut self.tls {
                Some(tls) => tls.flush(fd, &mut queue, u64::MAX),
                None => queue.send(fd, u64::MAX),
            };
            match sent {
                Ok(progress) if progress.stop == Stop::Done => Ok(Ok(())),
                Ok(_) => Err(io::ErrorKind::WouldBlock.into()),
                Err(error) if error.side() == Side::Source => Ok(Err(Error::File(error.into()))),
                Err(error) => Err(error.into()),
            }
        });
        let (tally, unsent) = (queue.take_tally(), queue.len());
        for (sent, more) in self.sent.iter_mut().zip([tally.sendfile, tally.mmap, tally.read_write])
        {
            *sent += more;
        }
        // Only a failed file leaves anything in the queue of a connection that goes on.
        self.batch.drain(..self.batch.len() - unsent.saturating_sub(payload_len) as usize);
        self.owed += unsent.min(payload_len);
        result?
    }
}

impl AsFd for Writer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.end.as_fd()
    }
}

fn read_at(file: BorrowedFd, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !buffer.is_empty() {
        let len = retry_on_intr(|| rustix::io::pread(file, &mut *buffer, offset))?;
        if len == 0 {
            let kind = io::ErrorKind::UnexpectedEof;
            return Err(io::Error::new(kind, "it shrank during the transfer"));
        }
        (buffer, offset) = (&mut buffer[len..], offset + len as u64);
    }
    Ok(())
}
