//! Where records wait: briefly in the thread's scratch space, and longer in a session's own.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, sendmsg};

use crate::record::MAX_SEALED;

/// The most records that one system call carries. Their plain and sealed copies together stay
/// within a core's level 2 cache.
pub(super) const MAX_BATCH: usize = 8;

/// Unsent bytes up to this length, such as a session ticket, leave together with the next records.
pub(super) const MAX_PREFIX: usize = 2048;

/// Lends the thread's scratch space. Nothing in it outlives the call.
pub(super) fn with_scratch<T>(work: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local! {
        static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; MAX_BATCH * MAX_SEALED].into());
    }
    SCRATCH.with_borrow_mut(|scratch| work(scratch))
}

/// Bytes that had to wait. Once they are gone, so is their memory.
#[derive(Default)]
pub(super) struct Held {
    bytes: Vec<u8>,
    start: usize,
}

impl Held {
    pub fn get(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    pub fn get_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn consume(&mut self, len: usize) {
        self.start += len;
        if self.start == self.bytes.len() {
            *self = Self::default();
        }
    }

    /// Moves as much as fits into `buffer`.
    pub fn take_into(&mut self, buffer: &mut [u8]) -> usize {
        if self.is_empty() {
            return 0;
        }
        let len = self.get().len().min(buffer.len());
        buffer[..len].copy_from_slice(&self.get()[..len]);
        self.consume(len);
        len
    }

    /// Sends everything, or ends with `WouldBlock`.
    pub fn send(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        while !self.is_empty() {
            match send(socket, &[IoSlice::new(self.get())])? {
                0 => return Err(io::ErrorKind::WouldBlock.into()),
                sent => self.consume(sent),
            }
        }
        Ok(())
    }
}

impl From<Vec<u8>> for Held {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, start: 0 }
    }
}

/// How much the socket took: nothing if it is full.
pub(super) fn send(socket: BorrowedFd<'_>, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
    let send = || match pieces {
        [one] => rustix::net::send(socket, one, SendFlags::NOSIGNAL),
        _ => sendmsg(socket, pieces, &mut Default::default(), SendFlags::NOSIGNAL),
    };
    match retry_on_intr(send) {
        Err(Errno::AGAIN) => Ok(0),
        result => Ok(result?),
    }
}

/// Receives at least one byte. In TLS, only close_notify is a clean end.
pub(super) fn receive(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
    flags: RecvFlags,
) -> io::Result<usize> {
    match retry_on_intr(|| rustix::net::recv(socket, &mut *buffer, flags))? {
        (0, _) => Err(cut_short()),
        (len, _) => Ok(len),
    }
}

pub(super) fn cut_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer hung up without ending the TLS session")
}
