//! What a connection runs over: a socket, or a pair of pipes.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::{Errno, ioctl_fionbio, retry_on_intr};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use crate::net::{Endpoint, Socket};

/// A silent peer is probed after this long, and given up after three probes [`PROBE_EVERY`] apart.
const PROBE_AFTER: Duration = Duration::from_secs(30);
const PROBE_EVERY: Duration = Duration::from_secs(10);

/// Pipes hold 64 KiB unless they are told otherwise, which is a context switch per 64 KiB.
const PIPE_SIZE: usize = 1 << 20;

/// A two-way byte stream. Its descriptors are made non-blocking.
#[derive(Debug)]
pub struct Channel {
    pub(super) input: End,
    pub(super) output: End,
}

impl Channel {
    /// A connected TCP or Unix socket. TCP gets keep-alive probes, and sends without delay.
    pub fn socket(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = Arc::new(socket.into());
        ioctl_fionbio(&socket, true)?;
        if sockopt::socket_domain(&socket)? != AddressFamily::UNIX {
            sockopt::set_tcp_nodelay(&socket, true)?;
            sockopt::set_socket_keepalive(&socket, true)?;
            sockopt::set_tcp_keepidle(&socket, PROBE_AFTER)?;
            sockopt::set_tcp_keepintvl(&socket, PROBE_EVERY)?;
            sockopt::set_tcp_keepcnt(&socket, 3)?;
        }
        let closer = Closer::new(Wake::Socket(Arc::clone(&socket)));
        let input = End { fd: socket, closer };
        Ok(Self { output: input.clone(), input })
    }

    /// One descriptor to read and one to write, such as those of an ssh child. They cannot carry
    /// TLS. The peer sees the end of the stream when the writer is dropped.
    pub fn pipes(input: impl Into<OwnedFd>, output: impl Into<OwnedFd>) -> io::Result<Self> {
        let closer = Closer::new(Wake::Event(eventfd(0, EventfdFlags::CLOEXEC)?));
        let end = |fd: OwnedFd| {
            ioctl_fionbio(&fd, true)?;
            let _ = rustix::pipe::fcntl_setpipe_size(&fd, PIPE_SIZE);
            io::Result::Ok(End { fd: Arc::new(fd), closer: closer.clone() })
        };
        Ok(Self { input: end(input.into())?, output: end(output.into())? })
    }

    /// Connects to the first of the endpoint's addresses that answers within `timeout`.
    pub fn dial(endpoint: &Endpoint, timeout: Duration) -> io::Result<Self> {
        let mut failure = io::Error::other("the name has no address");
        for address in endpoint.resolve()? {
            let connected = match SocketAddr::try_from(address.clone()) {
                Ok(address) => TcpStream::connect_timeout(&address, timeout).map(OwnedFd::from),
                Err(_) => {
                    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
                    let socket =
                        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
                    net::connect(&socket, &address).map(|()| socket).map_err(Into::into)
                }
            };
            match connected {
                Ok(socket) => return Self::socket(socket),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub fn closer(&self) -> Closer {
        self.input.closer.clone()
    }
}

/// The descriptor that is written to: for a socket, the socket.
impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.output.as_fd()
    }
}

impl Socket for Channel {
    fn receive(&self, buffer: &mut [u8]) -> rustix::io::Result<usize> {
        rustix::io::read(&self.input, buffer)
    }
}

/// Ends a connection from any thread: its calls fail from then on, those that are waiting too.
///
/// It keeps a socket open for as long as it lives.
#[derive(Clone, Debug)]
pub struct Closer(Arc<(AtomicBool, Wake)>);

#[derive(Debug)]
enum Wake {
    Socket(Arc<OwnedFd>),
    /// Pipes cannot be shut down, so every wait on them watches this too.
    Event(OwnedFd),
}

impl Closer {
    fn new(wake: Wake) -> Self {
        Self(Arc::new((AtomicBool::new(false), wake)))
    }

    pub fn close(&self) {
        self.0.0.store(true, Relaxed);
        let _ = match &self.0.1 {
            Wake::Socket(socket) => net::shutdown(socket, Shutdown::Both),
            Wake::Event(event) => rustix::io::write(event, &1_u64.to_ne_bytes()).map(drop),
        };
    }
}

/// One direction of a channel.
#[derive(Clone, Debug)]
pub(super) struct End {
    fd: Arc<OwnedFd>,
    closer: Closer,
}

impl End {
    /// Fails once the connection has been closed from another thread.
    pub fn check(&self) -> io::Result<()> {
        if self.closer.0.0.load(Relaxed) { Err(Errno::CONNABORTED.into()) } else { Ok(()) }
    }

    /// Waits until the descriptor is ready, and fails with `TimedOut` after `timeout`.
    pub fn wait(&self, ready: PollFlags, timeout: Option<Duration>) -> io::Result<()> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let own = PollFd::new(&self.fd, ready);
        let polled: &mut [PollFd] = match &self.closer.0.1 {
            Wake::Event(event) => &mut [own, PollFd::new(event, PollFlags::IN)],
            Wake::Socket(_) => &mut [own],
        };
        match retry_on_intr(|| poll(polled, timeout.as_ref()))? {
            0 => Err(Errno::TIMEDOUT.into()),
            _ => self.check(),
        }
    }

    /// Repeats `call` until it does not end in `WouldBlock`, waiting for up to `timeout` each time.
    pub fn when_ready<T>(
        &self,
        ready: PollFlags,
        timeout: Option<Duration>,
        mut call: impl FnMut(BorrowedFd) -> io::Result<T>,
    ) -> io::Result<T> {
        self.check()?;
        loop {
            match call(self.as_fd()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(e) if e.kind() == io::ErrorKind::WouldBlock => self.wait(ready, timeout)?,
                result => return result,
            }
        }
    }
}

impl AsFd for End {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
