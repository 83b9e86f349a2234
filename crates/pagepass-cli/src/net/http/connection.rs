//! One connection to a server, plain or under TLS.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use pagepass_tls::Client;
use rustls::CertificateError;

use super::{Untrusted, Url, invalid};
use crate::base::failure::reason;
use crate::net::Stream;

/// What an address gets before the next is tried. Longer, and a broken IPv6 route would be felt.
const FIRST_TRY: Duration = Duration::from_secs(2);

/// How much is read at a time while looking for the end of a head or of a chunk's size line.
const LOOKAHEAD: usize = 4096;

pub struct Connection {
    /// Its origin is the server at the far end.
    pub(super) url: Url,
    stream: Stream<TcpStream>,
    /// Read ahead, and not consumed yet.
    pub(super) ahead: Vec<u8>,
    timeout: Duration,
}

impl Connection {
    pub(super) fn open(url: &Url, timeout: Duration) -> io::Result<Self> {
        let addresses = crate::net::look_up(url.host(), url.port()).map_err(|error| {
            let why = error.to_string();
            let why = why.rsplit(": ").next().unwrap_or_default().to_lowercase();
            let message = format!("{} does not resolve: {why}", url.host());
            io::Error::new(io::ErrorKind::NotFound, message)
        })?;
        let socket = connect(addresses.collect(), timeout).map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {}", url.host_and_port(), reason(&error)))
        })?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        Ok(Self { url: url.clone(), stream: Stream::plain(socket), ahead: Vec::new(), timeout })
    }

    pub(super) fn secure(&mut self, client: &Client) -> io::Result<()> {
        let mut session = client.with_protocols(&[b"http/1.1"]).connect(self.url.host())?;
        session.handshake(&self.stream).map_err(|error| explain(self.timed(error)))?;
        self.stream.tls = Some(Box::new(session));
        Ok(())
    }

    /// The socket, if the next bytes on it are the next bytes to read.
    pub(super) fn bare(&self) -> Option<&TcpStream> {
        (self.stream.is_plain() && self.ahead.is_empty()).then_some(self.socket())
    }

    /// The socket, to ask what it holds.
    pub(super) fn socket(&self) -> &TcpStream {
        &self.stream.socket
    }

    /// Adds at least one byte to `ahead`.
    pub(super) fn read_ahead(&mut self) -> io::Result<()> {
        let mut buffer = [0; LOOKAHEAD];
        match self.receive(&mut buffer)? {
            0 => Err(hung_up()),
            len => {
                self.ahead.extend_from_slice(&buffer[..len]);
                Ok(())
            }
        }
    }

    fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer).map_err(|error| self.timed(error))
    }

    pub(super) fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let written = self.stream.write_all(bytes).and_then(|()| self.stream.flush());
        written.map_err(|error| self.timed(error))
    }

    /// A blocking socket's timeout shows as `WouldBlock`.
    pub(super) fn timed(&self, error: io::Error) -> io::Error {
        if error.kind() != io::ErrorKind::WouldBlock {
            return error;
        }
        let message = format!("the server was silent for {:?}", self.timeout);
        io::Error::new(io::ErrorKind::TimedOut, message)
    }
}

impl Read for Connection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ahead.is_empty() {
            return self.receive(buffer);
        }
        let len = self.ahead.as_slice().read(buffer)?;
        self.ahead.drain(..len);
        Ok(len)
    }
}

/// Tries each address briefly, then waits for the first that was only slow.
fn connect(addresses: Vec<SocketAddr>, timeout: Duration) -> io::Result<TcpStream> {
    let (mut slow, mut failure) = (None, io::ErrorKind::AddrNotAvailable.into());
    for address in &addresses {
        let limit = if addresses.len() == 1 { timeout } else { FIRST_TRY.min(timeout) };
        match TcpStream::connect_timeout(address, limit) {
            Ok(socket) => return Ok(socket),
            Err(error) if error.kind() == io::ErrorKind::TimedOut && limit < timeout => {
                slow.get_or_insert(address);
            }
            Err(error) => failure = error,
        }
    }
    slow.map_or(Err(failure), |address| TcpStream::connect_timeout(address, timeout))
}

pub(super) fn hung_up() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection early")
}

/// rustls's words for the two common mistakes name no cause that people would know.
fn explain(error: io::Error) -> io::Error {
    if pagepass_tls::is_plain_http(&error) {
        return invalid("the server does not speak TLS on this port (use http://)");
    }
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            CertificateError::UnknownIssuer
            | CertificateError::BadSignature
            | CertificateError::Other(_),
        )) => io::Error::new(io::ErrorKind::PermissionDenied, Untrusted),
        _ => error,
    }
}
