//! One TLS connection: a handshake, then a receiver and a sender.

mod buffers;
mod handshake;
mod receiver;
mod schedule;
mod sender;

use std::io;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use pagepass::internal::{QueuedFile, SendQueue};
use pagepass::{Error, Progress, Side, Stop};
use rustls::SupportedCipherSuite;
use rustls::client::UnbufferedClientConnection;
use rustls::crypto::tls13::OkmBlock;
use rustls::server::UnbufferedServerConnection;

use self::handshake::{Handshake, Role};
pub use self::receiver::Receiver;
pub use self::sender::Sender;
use crate::error::invalid;
use crate::{Offload, PeerCertificate, Version, exporter};

/// One TLS connection. Every call takes its socket, which must be the same each time.
///
/// Reading or sending first finishes the handshake. Until then, a `WouldBlock` may wait for either
/// direction: [`wants_write`](Self::wants_write) tells which.
pub struct Session {
    phase: Phase,
    offload: Offload,
}

enum Phase {
    Handshake(Box<Handshake>),
    Established(Box<Established>),
    Failed,
}

struct Established {
    receiver: Receiver,
    sender: Sender,
    protocol: Option<Box<[u8]>>,
    suite: SupportedCipherSuite,
    resumed: bool,
    exporter: Option<Box<OkmBlock>>,
    client: Option<Arc<PeerCertificate>>,
}

impl Session {
    pub(crate) fn server(connection: UnbufferedServerConnection) -> Self {
        Self::new(Role::Server(Box::new(connection)))
    }

    pub(crate) fn client(connection: UnbufferedClientConnection) -> Self {
        Self::new(Role::Client(Box::new(connection)))
    }

    fn new(role: Role) -> Self {
        Self { phase: Phase::Handshake(Box::new(Handshake::new(role))), offload: Offload::None }
    }

    /// Asks for kernel TLS. Each direction moves at its next record boundary, and never back.
    pub fn offload(&mut self, offload: Offload) {
        self.offload = offload;
        if let Phase::Established(open) = &mut self.phase {
            if offload != Offload::None {
                open.sender.offload();
            }
            if offload == Offload::Both {
                open.receiver.offload();
            }
        }
    }

    /// Finishes the handshake, or ends with `WouldBlock`.
    ///
    /// The peer's first data may have come with it: see [`has_input`](Self::has_input).
    pub fn handshake(&mut self, socket: impl AsFd) -> io::Result<()> {
        self.establish(socket.as_fd()).map(drop)
    }

    #[inline]
    fn establish(&mut self, socket: BorrowedFd<'_>) -> io::Result<&mut Established> {
        if matches!(self.phase, Phase::Handshake(_)) {
            self.drive_handshake(socket)?;
        }
        match &mut self.phase {
            Phase::Established(open) => Ok(open),
            _ => Err(invalid("the TLS handshake has failed")),
        }
    }

    fn drive_handshake(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        if let Phase::Handshake(mut handshake) = mem::replace(&mut self.phase, Phase::Failed) {
            if let Err(error) = handshake.drive(socket) {
                if error.kind() == io::ErrorKind::WouldBlock {
                    self.phase = Phase::Handshake(handshake);
                }
                return Err(error);
            }
            self.phase = Phase::Established(Box::new(handshake.finish().map_err(invalid)?));
            self.offload(self.offload);
        }
        Ok(())
    }

    fn established(&self) -> Option<&Established> {
        match &self.phase {
            Phase::Established(open) => Some(open),
            _ => None,
        }
    }

    /// Whether the handshake has succeeded. Until then the facts below are `None` or `false`.
    pub fn is_established(&self) -> bool {
        self.established().is_some()
    }

    /// The protocol agreed by ALPN.
    pub fn alpn(&self) -> Option<&[u8]> {
        self.established()?.protocol.as_deref()
    }

    /// On a server, the certificate that the client has shown.
    pub fn client_certificate(&self) -> Option<&Arc<PeerCertificate>> {
        self.established()?.client.as_ref()
    }

    /// The version agreed.
    pub fn version(&self) -> Option<Version> {
        Some(self.established()?.suite.into())
    }

    /// Whether the handshake resumed an earlier session.
    pub fn is_resumed(&self) -> bool {
        self.established().is_some_and(|open| open.resumed)
    }

    /// See [`Sender::is_in_kernel`].
    pub fn sends_in_kernel(&self) -> bool {
        self.established().is_some_and(|open| open.sender.is_in_kernel())
    }

    /// See [`Receiver::is_spliceable`].
    pub fn is_spliceable(&self) -> bool {
        self.established().is_some_and(|open| open.receiver.is_spliceable())
    }

    /// See [`Receiver::has_input`].
    pub fn has_input(&self) -> bool {
        self.established().is_some_and(|open| open.receiver.has_input())
    }

    /// Whether bytes wait for the socket to take them. [`flush`](Self::flush) passes them on.
    pub fn wants_write(&self) -> bool {
        match &self.phase {
            Phase::Handshake(handshake) => handshake.wants_write(),
            Phase::Established(open) => open.sender.wants_write(),
            Phase::Failed => false,
        }
    }

    /// Fills `output` with bytes that only the two ends of this session know (RFC 8446, section
    /// 7.5, with no context). It works after the handshake of a [private](crate::Server::private)
    /// server or a [pinned](crate::Client::pinned) client, offloaded or not.
    pub fn export(&self, label: &[u8], output: &mut [u8]) -> io::Result<()> {
        let exported = self.established().and_then(|open| {
            exporter::export(open.suite.tls13()?, open.exporter.as_ref()?, label, output)
        });
        exported.ok_or_else(|| io::Error::other("this TLS session exports no keying material"))
    }

    /// See [`Receiver::read`]. This one also tells the peer of its faults.
    pub fn read(&mut self, socket: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
        let open = self.establish(socket.as_fd())?;
        let read = open.receiver.read(&socket, buffer);
        if read.is_err()
            && let Some(alert) = open.receiver.alert.take()
        {
            open.sender.abort(socket.as_fd(), alert);
        }
        read
    }

    /// See [`Sender::write`].
    pub fn write(&mut self, socket: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
        self.establish(socket.as_fd())?.sender.write(socket, bytes)
    }

    /// See [`Sender::drain`].
    pub fn drain(&mut self, socket: impl AsFd) -> io::Result<()> {
        self.establish(socket.as_fd())?.sender.drain(socket)
    }

    /// See [`Sender::flush`]. An unfinished handshake is [`Stop::SinkFull`] if it waits to send,
    /// and [`Stop::SourceEmpty`] if it waits for the peer.
    pub fn flush<M: AsRef<[u8]>, F: QueuedFile>(
        &mut self,
        socket: impl AsFd,
        queue: &mut SendQueue<M, F>,
        budget: u64,
    ) -> Result<Progress, Error> {
        match self.establish(socket.as_fd()) {
            Ok(open) => open.sender.flush(socket, queue, budget),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(Progress::new(
                0,
                if self.wants_write() { Stop::SinkFull } else { Stop::SourceEmpty },
            )),
            Err(error) => Err(Error::new(Side::Sink, error)),
        }
    }

    /// See [`Sender::close`]. Before the end of the handshake there is nothing to close.
    pub fn close(&mut self, socket: impl AsFd) -> io::Result<()> {
        match &mut self.phase {
            Phase::Established(open) => open.sender.close(socket),
            _ => Ok(()),
        }
    }

    /// The two directions, for a thread each. Fails unless the handshake has succeeded.
    pub fn split(self) -> io::Result<(Receiver, Sender)> {
        match self.phase {
            Phase::Established(open) => Ok((open.receiver, open.sender)),
            _ => Err(io::Error::other("the TLS handshake is not over")),
        }
    }

    /// Lowers the number of records after which the sending key must change, which otherwise
    /// takes 256 GiB to reach. For tests, after the handshake.
    pub fn limit_records(&mut self, records: u64) {
        if let Phase::Established(open) = &mut self.phase {
            open.sender.limit_records(records.max(2));
        }
    }
}
