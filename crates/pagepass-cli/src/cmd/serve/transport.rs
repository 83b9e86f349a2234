//! A connection's bytes, whatever carries them.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use pagepass::Progress;
use pagepass_tls::{ACME_PROTOCOL, Session, is_plain_http};
use rustix::net::{RecvFlags, SendFlags, Shutdown};

use super::body::Queue;
use super::settings::Settings;

/// For someone who typed `http://` before an HTTPS port.
const NOT_PLAIN: &[u8] = b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\
    Content-Type: text/plain\r\nContent-Length: 40\r\n\r\n400 Bad Request: this port speaks HTTPS\n";

/// What a listener is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Security {
    Plain,
    Tls,
}

pub struct Transport {
    socket: OwnedFd,
    /// Boxed, so that a plain connection pays one word for it.
    tls: Option<Box<Tls>>,
}

struct Tls {
    session: Session,
    /// A send has driven the handshake, which may have left input behind in the socket.
    may_have_input: bool,
}

impl Transport {
    pub fn accept(socket: OwnedFd, security: Security, settings: &Settings) -> io::Result<Self> {
        let tls = match security {
            Security::Plain => None,
            Security::Tls => {
                // None for the moment in which a reload takes HTTPS away.
                let session = settings.https.as_ref().ok_or(ErrorKind::NotConnected)?.accept()?;
                Some(Box::new(Tls { session, may_have_input: false }))
            }
        };
        Ok(Self { socket, tls })
    }

    /// Reads what has arrived; 0 is the end. After a short read nothing more has, unless
    /// [`has_input`](Self::has_input).
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            None => Ok(rustix::net::recv(&self.socket, buffer, RecvFlags::empty())?.0),
            Some(tls) => tls.read(self.socket.as_fd(), buffer),
        }
    }

    /// Whether bytes were taken from the socket that `read` has not given yet.
    pub fn has_input(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.may_have_input || tls.session.has_input())
    }

    /// As [`Queue::send`].
    pub fn send(&mut self, queue: &mut Queue, budget: u64) -> Result<Progress, pagepass::Error> {
        let Some(tls) = &mut self.tls else { return queue.send(&self.socket, budget) };
        tls.may_have_input |= !tls.session.is_established();
        tls.session.flush(&self.socket, queue, budget)
    }

    /// Whether bytes have left a queue but not reached the socket. `send` passes them on.
    pub fn wants_write(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.session.wants_write())
    }

    /// Ends the sending direction. After `WouldBlock`, call it again when the socket is writable.
    pub fn finish(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.session.close(&self.socket)?;
        }
        Ok(rustix::net::shutdown(&self.socket, Shutdown::Write)?)
    }

    /// Whether the socket carries the client's own bytes, so that it may be spliced from or simply
    /// closed.
    pub fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    /// The protocol that the TLS handshake agreed on. It is known by the time `read` gives bytes.
    pub fn alpn(&self) -> Option<&[u8]> {
        self.tls.as_ref()?.session.alpn()
    }
}

impl Tls {
    fn read(&mut self, socket: BorrowedFd<'_>, buffer: &mut [u8]) -> io::Result<usize> {
        self.may_have_input = false;
        let read = self.session.read(socket, buffer);
        match read {
            // An authority wanted only to see the certificate.
            _ if self.session.alpn() == Some(ACME_PROTOCOL) => Ok(0),
            // Many clients skip close_notify, and HTTP's own framing shows a request that was cut.
            Err(error)
                if error.kind() == ErrorKind::UnexpectedEof && self.session.is_established() =>
            {
                Ok(0)
            }
            Err(error) if is_plain_http(&error) => {
                let _ = rustix::net::send(socket, NOT_PLAIN, SendFlags::NOSIGNAL);
                Err(error)
            }
            read => read,
        }
    }
}

impl AsFd for Transport {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
