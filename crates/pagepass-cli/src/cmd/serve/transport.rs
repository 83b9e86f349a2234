//! A client's stream, with what HTTPS adds to TLS.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use pagepass::Progress;
use pagepass_tls::{ACME_PROTOCOL, PeerCertificate, is_plain_http};
use rustix::net::SendFlags;

use super::body::Queue;
use super::settings::Settings;
use crate::net::Stream;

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
    stream: Stream<OwnedFd>,
    /// A send has driven the handshake, which may have left input behind in the socket.
    may_have_input: bool,
}

impl Transport {
    pub fn accept(socket: OwnedFd, security: Security, settings: &Settings) -> io::Result<Self> {
        let mut stream = Stream::plain(socket);
        if security == Security::Tls {
            // None for the moment in which a reload takes HTTPS away.
            let server = settings.https.as_ref().ok_or(ErrorKind::NotConnected)?;
            stream.tls = Some(Box::new(server.accept()?));
        }
        Ok(Self { stream, may_have_input: false })
    }

    /// Reads what has arrived; 0 is the end. After a short read nothing more has, unless
    /// [`has_input`](Self::has_input).
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.stream.read(buffer);
        let Some(tls) = &self.stream.tls else { return read };
        self.may_have_input = false;
        match read {
            // An authority wanted only to see the certificate.
            _ if tls.alpn() == Some(ACME_PROTOCOL) => Ok(0),
            // Many clients skip close_notify, and HTTP's own framing shows a request that was cut.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof && tls.is_established() => Ok(0),
            Err(error) if is_plain_http(&error) => {
                let _ = rustix::net::send(&self.stream, NOT_PLAIN, SendFlags::NOSIGNAL);
                Err(error)
            }
            read => read,
        }
    }

    /// Whether bytes were taken from the socket that `read` has not given yet.
    pub fn has_input(&self) -> bool {
        self.stream.tls.as_ref().is_some_and(|tls| self.may_have_input || tls.has_input())
    }

    /// As [`Queue::send`].
    pub fn send(&mut self, queue: &mut Queue, budget: u64) -> Result<Progress, pagepass::Error> {
        self.may_have_input |= self.is_shaking_hands();
        self.stream.send(queue, budget)
    }

    /// Whether bytes have left a queue but not reached the socket. `send` passes them on.
    pub fn wants_write(&self) -> bool {
        self.stream.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// As [`Stream::finish`].
    pub fn finish(&mut self) -> io::Result<()> {
        self.stream.finish()
    }

    /// As [`Stream::is_plain`].
    pub fn is_plain(&self) -> bool {
        self.stream.is_plain()
    }

    /// Whether it is under TLS and has never got through the handshake.
    pub fn is_shaking_hands(&self) -> bool {
        self.stream.tls.as_ref().is_some_and(|tls| !tls.is_established())
    }

    /// The certificate that the client has shown, which is verified.
    pub fn certificate(&self) -> Option<&Arc<PeerCertificate>> {
        self.stream.tls.as_ref()?.client_certificate()
    }

    /// The protocol that the TLS handshake agreed on. It is known by the time `read` gives bytes.
    pub fn alpn(&self) -> Option<&[u8]> {
        self.stream.tls.as_ref()?.alpn()
    }
}

impl AsFd for Transport {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
