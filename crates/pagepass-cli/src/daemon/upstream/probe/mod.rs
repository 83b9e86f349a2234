//! One health check of one address. It blocks, for the connect timeout at most.

mod postgres;
mod redis;

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::os::fd::OwnedFd;
use std::time::Instant;

use pagepass_tls::Session;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{SocketAddrAny, sockopt};

use super::{Backend, Health, Role, Tls, Upstream};
use crate::daemon::socket;
use crate::net::{Endpoint, Stream};

/// What is read of a reply at most.
const REPLY: usize = 16 << 10;

#[derive(Clone)]
pub struct Probe {
    pub health: Health,
    /// In place of the backend's own.
    pub port: Option<NonZeroU16>,
    /// Sent first, such as a PROXY header.
    pub preamble: Vec<u8>,
    pub tls: Option<Tls>,
    /// With [`Health::Tcp`].
    pub send: Vec<u8>,
    /// What the reply must hold.
    pub expect: Option<Vec<u8>>,
    pub login: Login,
}

/// For a database.
#[derive(Clone, Default)]
pub struct Login {
    pub user: Option<String>,
    pub password: Option<String>,
    pub database: Option<String>,
}

impl Probe {
    pub fn new(health: Health) -> Self {
        let (port, preamble, tls, send, expect, login) = Default::default();
        Self { health, port, preamble, tls, send, expect, login }
    }

    /// `Ok` if the backend answers as it should. A database says what role it has.
    pub(super) fn run(
        &self,
        upstream: &Upstream,
        backend: &Backend,
        address: &SocketAddrAny,
    ) -> io::Result<Option<Role>> {
        let address = match (self.port, SocketAddr::try_from(address.clone())) {
            (Some(port), Ok(own)) => SocketAddr::new(own.ip(), port.get()).into(),
            _ => address.clone(),
        };
        let deadline = Instant::now() + upstream.connect_timeout;
        let stream = Stream::plain(socket::connect(&address, upstream.mark, None)?);
        let mut peer = Peer { stream, deadline };
        peer.wait(PollFlags::OUT)?;
        sockopt::socket_error(&peer.stream)??;
        peer.write_all(&self.preamble)?;
        if let Some(tls) = &self.tls {
            peer.secure(tls.connect(backend)?)?;
        }
        let mut reply = Vec::new();
        match &self.health {
            Health::Postgres(_) => return postgres::role(&mut peer, &self.login).map(Some),
            Health::Redis(_) => return redis::role(&mut peer, &self.login).map(Some),
            Health::Tcp => peer.write_all(&self.send)?,
            Health::Http(path) => get(&mut peer, path, backend, &mut reply)?,
        }
        let Some(expected) = &self.expect else { return Ok(None) };
        while memchr::memmem::find(&reply, expected).is_none() {
            if !peer.read_more(&mut reply)? {
                return Err(io::Error::other("its reply does not hold the expected text"));
            }
        }
        Ok(None)
    }
}

fn get(peer: &mut Peer, path: &str, backend: &Backend, reply: &mut Vec<u8>) -> io::Result<()> {
    let host = match backend.endpoint {
        Endpoint::Tcp { .. } => &backend.label,
        Endpoint::Unix(_) => "localhost",
    };
    let fields = format!("Host: {host}\r\nUser-Agent: pagepass\r\nConnection: close\r\n");
    peer.write_all(format!("GET {path} HTTP/1.1\r\n{fields}\r\n").as_bytes())?;
    loop {
        let has_more = peer.read_more(reply)?;
        // Only the status line matters, and it is parsed before the fields find no room.
        let mut response = httparse::Response::new(&mut []);
        let parsed = response.parse(reply);
        match response.code {
            Some(200..400) => return Ok(()),
            Some(status) => return Err(io::Error::other(format!("{path} gave status {status}"))),
            None if !has_more || parsed.is_err() => {
                return Err(io::Error::other("it gave no HTTP reply"));
            }
            None => {}
        }
    }
}

/// A connection whose calls wait, up to one deadline for them all.
struct Peer {
    stream: Stream<OwnedFd>,
    deadline: Instant,
}

impl Peer {
    fn secure(&mut self, session: Session) -> io::Result<()> {
        self.stream.tls = Some(Box::new(session));
        self.flush()
    }

    /// Adds to `reply`. False at the end, or once it is too long.
    fn read_more(&mut self, reply: &mut Vec<u8>) -> io::Result<bool> {
        let mut buffer = [0; 4096];
        let len = self.read(&mut buffer)?;
        reply.extend_from_slice(&buffer[..len]);
        Ok(len > 0 && reply.len() < REPLY)
    }

    fn patiently<T>(
        &mut self,
        flags: PollFlags,
        mut call: impl FnMut(&mut Stream<OwnedFd>) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match call(&mut self.stream) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                done => return done,
            }
            self.wait(match &self.stream.tls {
                Some(tls) if tls.wants_write() => PollFlags::OUT,
                Some(tls) if !tls.is_established() => PollFlags::IN,
                _ => flags,
            })?;
        }
    }

    fn wait(&self, flags: PollFlags) -> io::Result<()> {
        let left = || self.deadline.saturating_duration_since(Instant::now()).try_into().ok();
        match retry_on_intr(|| poll(&mut [PollFd::new(&self.stream, flags)], left().as_ref()))? {
            0 => Err(Errno::TIMEDOUT.into()),
            _ => Ok(()),
        }
    }
}

impl Read for Peer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if Instant::now() > self.deadline {
            return Err(Errno::TIMEDOUT.into());
        }
        self.patiently(PollFlags::IN, |stream| stream.read(buffer))
    }
}

impl Write for Peer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.patiently(PollFlags::OUT, |stream| stream.write(bytes))?;
        self.flush().map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.patiently(PollFlags::OUT, Stream::flush)
    }
}
