//! Takes lines to a socket or to stdout, at least once as far as the kernel can tell.

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use pagepass_tls::{Client, Session};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::{Errno, retry_on_intr};

use crate::net::wire::{Channel, Error, MAGIC};
use crate::net::{Endpoint, Stream};
use crate::sys::socket::{set_option, unacknowledged};

/// For each of an endpoint's addresses, and for each step of a TLS handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most bytes that wait unsent in the socket. A new line queues behind no more than this, and
/// the socket's pages are reused while they are still in the CPU's cache. It must stay well above
/// two segments: sendfile holds a partial one back, and would then wait 200 ms for room.
const UNSENT: i32 = 256 << 10;
/// No event tells when bytes have been acknowledged, so that is asked this often while any wait.
const ASK_EVERY: Duration = Duration::from_millis(50);
/// How long a pipe's reader may read nothing at the end, before its lines count as not delivered.
const PIPE_WAIT: Duration = Duration::from_secs(30);
/// How long a new peer gets to refuse the first lines. Its kernel acknowledges them either way.
const PROBATION: Duration = Duration::from_secs(1);
/// How a TLS server starts its answer to bytes that are not TLS.
const TLS_ALERT: &[u8] = &[21, 3];

pub fn dial(endpoint: &Endpoint) -> io::Result<Channel> {
    let channel = Channel::dial(endpoint, CONNECT_TIMEOUT)?;
    // A Unix socket has no such option.
    let _ = set_option(&channel, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, UNSENT);
    Ok(channel)
}

pub enum Destination {
    Stdout,
    Socket(Endpoint, Option<Client>),
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stdout => f.write_str("stdout"),
            Self::Socket(endpoint, _) => endpoint.fmt(f),
        }
    }
}

/// Whether a peer is known to take bare lines. Until it is, nothing counts as delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Peer {
    Unasked,
    AskedAt(Instant),
    Takes,
    IsPagepass,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Socket,
    Pipe,
    /// A file or a terminal, which has bytes as soon as they are written.
    Other,
}

/// `R` is a receipt: the caller's note of what some bytes were, which it gets back on delivery.
pub struct Outlet<R> {
    stream: Stream<OwnedFd>,
    kind: Kind,
    /// Before TLS, whose records are longer, so that what is in the socket is never underrated.
    written: u64,
    /// Each with what `written` was after its bytes.
    in_flight: VecDeque<(u64, R)>,
    delivered: Vec<R>,
    asked_at: Instant,
    /// Whether the peer may still send. One that has stopped may well go on receiving.
    is_readable: bool,
    peer: Peer,
}

impl<R> Outlet<R> {
    pub fn open(destination: &Destination) -> Result<Self, Error> {
        let (socket, peer) = match destination {
            Destination::Stdout => (io::stdout().as_fd().try_clone_to_owned()?, Peer::Takes),
            // The address may be a collector's by mistake.
            Destination::Socket(to, _) => (dial(to)?.as_fd().try_clone_to_owned()?, Peer::Unasked),
        };
        let kind = match FileType::from_raw_mode(fstat(&socket).map_err(io::Error::from)?.st_mode) {
            FileType::Socket => Kind::Socket,
            FileType::Fifo => Kind::Pipe,
            _ => Kind::Other,
        };
        let tls = match destination {
            Destination::Socket(Endpoint::Tcp { host, .. }, Some(client)) => {
                Some(Box::new(shake_hands(client.connect(host)?, socket.as_fd())?))
            }
            _ => None,
        };
        Ok(Self {
            stream: Stream { socket, tls },
            kind,
            written: 0,
            in_flight: VecDeque::new(),
            delivered: Vec::new(),
            asked_at: Instant::now(),
            is_readable: kind == Kind::Socket,
            peer,
        })
    }

    /// Whether bytes may be sent straight to its descriptor. [`count`](Self::count) those.
    pub fn is_plain(&self) -> bool {
        self.stream.is_plain()
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn count(&mut self, len: u64) {
        if self.peer == Peer::Unasked {
            self.peer = Peer::AskedAt(Instant::now());
        }
        self.written += len;
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        loop {
            let result = match bytes {
                [] => self.stream.flush().map(|()| None),
                _ => self.stream.write(bytes).map(Some),
            };
            match result {
                Ok(None) => return Ok(()),
                Ok(Some(len)) => {
                    bytes = &bytes[len..];
                    self.count(len as u64);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.wait_for_room()?,
                Err(error) => return Err(error),
            }
        }
    }

    /// A receiver that answers each line must not be left unable to write, and so to read.
    pub fn wait_for_room(&mut self) -> io::Result<()> {
        let state = ready(self.as_fd(), PollFlags::OUT | self.input(), None)?;
        self.react(state)
    }

    /// Keeps `receipt` until all that has been written is delivered.
    pub fn expect(&mut self, receipt: R) {
        self.in_flight.push_back((self.written, receipt));
    }

    /// The receipts that are due, in order. Take them after a failure too.
    pub fn delivered(&mut self) -> impl Iterator<Item = R> {
        self.delivered.drain(..)
    }

    /// When to call [`tend`](Self::tend) at the latest.
    pub fn deadline(&self) -> Option<Instant> {
        (!self.in_flight.is_empty()).then(|| self.asked_at + ASK_EVERY)
    }

    /// What to wait for meanwhile.
    pub fn watched(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        (self.kind != Kind::Other).then(|| (self.as_fd(), self.input()))
    }

    /// Looks what has been delivered, if that is due. `state` is what a wait has found, if any.
    pub fn tend(&mut self, state: PollFlags) -> io::Result<()> {
        if !state.is_empty() || self.deadline().is_some_and(|due| due <= Instant::now()) {
            self.settle()?;
        }
        self.react(state - PollFlags::IN)
    }

    /// Waits until all that was written is delivered.
    pub fn finish(&mut self) -> io::Result<()> {
        // A receiver that then closes has read everything, which ends its probation early.
        if matches!(self.peer, Peer::AskedAt(_)) || !self.is_plain() {
            while self.stream.finish().is_err_and(|e| e.kind() == ErrorKind::WouldBlock) {
                self.wait_for_room()?;
            }
        }
        let (mut read_at, mut pause) = (Instant::now(), Duration::from_millis(1));
        let mut unread = 0;
        loop {
            let settled = self.settle();
            if self.in_flight.is_empty() {
                return Ok(());
            }
            settled?;
            if self.kind == Kind::Pipe {
                let left = rustix::io::ioctl_fionread(&self.stream)?;
                if std::mem::replace(&mut unread, left) != left {
                    read_at = Instant::now();
                } else if read_at.elapsed() > PIPE_WAIT {
                    let why = "its reader has read nothing for 30 s; the next run sends those lines again";
                    return Err(io::Error::other(why));
                }
            }
            ready(self.as_fd(), self.input(), Some(pause))?;
            pause = ASK_EVERY.min(pause * 2);
        }
    }

    /// A collector that hung up on us has said so first.
    pub fn explain(&mut self, error: io::Error) -> Error {
        if matches!(self.peer, Peer::AskedAt(_)) {
            let _ = self.listen();
        }
        if self.peer == Peer::IsPagepass { Error::NotRaw } else { error.into() }
    }

    /// Throws away what the receiver says, unless that is a refusal.
    fn listen(&mut self) -> io::Result<()> {
        let mut answer = [0; 4096];
        let len = match self.stream.read(&mut answer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            // Many receivers close without ending their TLS first.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => 0,
            read => read?,
        };
        self.is_readable = len > 0;
        if self.peer != Peer::Takes && answer[..len].starts_with(MAGIC) {
            self.peer = Peer::IsPagepass;
            return Err(Errno::PROTO.into());
        } else if self.peer != Peer::Takes && answer[..len].starts_with(TLS_ALERT) {
            return Err(io::Error::other("the receiver takes only TLS (give --tls)"));
        } else if self.peer != Peer::IsPagepass {
            self.peer = Peer::Takes;
        }
        Ok(())
    }

    fn settle(&mut self) -> io::Result<()> {
        self.asked_at = Instant::now();
        let waiting = match self.kind {
            // A Unix socket counts the memory that unread bytes hold, which errs on the safe side.
            Kind::Socket => unacknowledged(&self.stream),
            Kind::Pipe => rustix::io::ioctl_fionread(&self.stream)?,
            Kind::Other => 0,
        };
        // Second, because a Unix socket's queue is also emptied when its peer closes without
        // reading, and only the error that this leaves tells the difference.
        let state = ready(self.as_fd(), self.input(), Some(Duration::ZERO))?;
        if self.kind == Kind::Socket && state.contains(PollFlags::ERR) {
            return self.react(state);
        } else if state.contains(PollFlags::IN) {
            self.listen()?;
        } else if matches!(self.peer, Peer::AskedAt(at) if at.elapsed() >= PROBATION) {
            self.peer = Peer::Takes;
        }
        if self.peer == Peer::Takes || self.written == 0 {
            let position = self.written.saturating_sub(waiting);
            let count = self.in_flight.partition_point(|&(end, _)| end <= position);
            self.delivered.extend(self.in_flight.drain(..count).map(|(_, receipt)| receipt));
        }
        self.react(state - PollFlags::IN)
    }

    /// Fails if the receiver is gone, and throws away whatever it says.
    fn react(&mut self, state: PollFlags) -> io::Result<()> {
        if state.intersects(PollFlags::ERR | PollFlags::HUP | PollFlags::NVAL) {
            let error = rustix::net::sockopt::socket_error(&self.stream).ok().and_then(Result::err);
            return Err(error.unwrap_or(Errno::PIPE).into());
        } else if state.contains(PollFlags::IN) {
            self.listen()?;
        }
        Ok(())
    }

    fn input(&self) -> PollFlags {
        if self.is_readable { PollFlags::IN } else { PollFlags::empty() }
    }
}

impl<R> AsFd for Outlet<R> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn shake_hands(mut session: Session, socket: BorrowedFd) -> io::Result<Session> {
    while let Err(error) = session.handshake(socket) {
        let flags = if session.wants_write() { PollFlags::OUT } else { PollFlags::IN };
        if error.kind() != ErrorKind::WouldBlock {
            return Err(error);
        } else if ready(socket, flags, Some(CONNECT_TIMEOUT))?.is_empty() {
            return Err(io::Error::other("it does not answer TLS (check the port)"));
        }
    }
    Ok(session)
}

fn ready(fd: BorrowedFd, flags: PollFlags, timeout: Option<Duration>) -> io::Result<PollFlags> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut polled = [PollFd::new(&fd, flags)];
    retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
    Ok(polled[0].revents())
}
