use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use crate::Session;

/// A session together with its blocking socket, as a reader and a writer: a peer for tests.
///
/// The socket's timeouts apply, and show as `WouldBlock`.
pub struct Stream<S> {
    /// The session, whose handshake is over.
    pub session: Session,
    /// The socket that carries it.
    pub socket: S,
}

impl<S: AsFd> Stream<S> {
    /// Waits for the handshake.
    pub fn new(mut session: Session, socket: S) -> io::Result<Self> {
        session.handshake(&socket)?;
        session.drain(&socket)?;
        Ok(Self { session, socket })
    }

    /// Tells the peer that nothing more will be sent.
    pub fn close(&mut self) -> io::Result<()> {
        self.session.close(&self.socket)
    }
}

impl<S: AsFd> Read for Stream<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.session.read(&self.socket, buffer)
    }
}

impl<S: AsFd> Write for Stream<S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.session.write(&self.socket, bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.session.drain(&self.socket)
    }
}
