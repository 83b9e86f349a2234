//! A byte stream that is plain or under TLS.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use pagepass::Progress;
use pagepass::internal::{QueuedFile, SendQueue};
use pagepass_tls::Session;
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};

/// What a [`Stream`] runs over. Its descriptor is the one to write to.
pub trait Socket: AsFd {
    fn receive(&self, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        Ok(recv(self.as_fd(), buffer, RecvFlags::empty())?.0)
    }
}

impl Socket for OwnedFd {}
impl Socket for std::net::TcpStream {}

/// Its calls wait if the socket is blocking, and else end with `WouldBlock`. Under TLS, they first
/// finish the handshake.
pub struct Stream<S> {
    pub socket: S,
    /// Boxed, so that a plain stream pays one word for it.
    pub tls: Option<Box<Session>>,
}

impl<S: Socket> Stream<S> {
    pub fn plain(socket: S) -> Self {
        Self { socket, tls: None }
    }

    /// Whether the socket carries the peer's own bytes, so that it may be spliced from or simply
    /// closed.
    pub fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    /// As [`SendQueue::send`].
    pub fn send<M: AsRef<[u8]>, F: QueuedFile>(
        &mut self,
        queue: &mut SendQueue<M, F>,
        budget: u64,
    ) -> Result<Progress, pagepass::Error> {
        match &mut self.tls {
            Some(tls) => tls.flush(&self.socket, queue, budget),
            None => queue.send(&self.socket, budget),
        }
    }

    /// Ends the sending direction. After `WouldBlock`, call it again when the socket is writable.
    pub fn finish(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.close(&self.socket)?;
        }
        Ok(shutdown(&self.socket, Shutdown::Write)?)
    }
}

impl<S: Socket> Read for Stream<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.read(&self.socket, buffer),
            None => Ok(retry_on_intr(|| self.socket.receive(buffer))?),
        }
    }
}

impl<S: Socket> Write for Stream<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.write(&self.socket, bytes),
            None => Ok(rustix::io::write(&self.socket, bytes)?),
        }
    }

    /// Sends the TLS records that the socket has not taken yet.
    fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |tls| tls.drain(&self.socket))
    }
}

impl<S: AsFd> AsFd for Stream<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
