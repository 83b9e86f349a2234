//! Waiting for a backend's slot, and connecting. Nothing has been sent yet, so a failure can safely
//! be retried on the next address and the next backend.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pagepass::internal::Pipe;
use rustix::io::Errno;
use rustix::net::SocketAddrAny;

use super::Upstream;
use super::backend::{Backend, Lease};
use super::balance::Choice;
use super::queue::Ticket;
use crate::daemon::reactor::{Reactor, Token};
use crate::daemon::socket::{self, Socket};

/// How long a backend whose connect failed comes last. It is then given one more client.
const AVOID: Duration = Duration::from_secs(2);
/// The pause when we lack a descriptor, or a Unix socket's backlog is full: neither raises an event.
const RETRY: Duration = Duration::from_millis(20);

pub struct Dial {
    /// It gets the socket's events, and the wake-ups.
    token: Token,
    client: Option<IpAddr>,
    /// The hash of a request's path.
    path: u64,
    attempt: Option<Attempt>,
    /// The place in the queue, and when patience ends.
    waiting: Option<(Ticket, Instant)>,
    tried: Vec<Arc<Backend>>,
    error: Option<Errno>,
}

/// One backend's addresses, tried in turn.
struct Attempt {
    /// `None` after [`Dial::aim_at`].
    lease: Option<Lease>,
    addresses: Arc<[SocketAddrAny]>,
    index: usize,
    token: Token,
    socket: Option<Socket>,
    deadline: Instant,
    not_before: Instant,
}

/// A backend that has accepted.
pub struct Connected {
    pub socket: Socket,
    pub lease: Option<Lease>,
    pub address: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug)]
pub enum DialError {
    /// Every backend is down, or has no address.
    NoBackend,
    /// Every backend that is up was tried.
    ConnectFailed,
    QueueFull,
    QueueTimeout,
}

impl Dial {
    /// `client` is what [`Balance::SourceHash`](super::Balance::SourceHash) goes by.
    pub fn new(token: Token, client: Option<IpAddr>) -> Self {
        Self {
            token,
            client,
            path: 0,
            attempt: None,
            waiting: None,
            tried: Vec::new(),
            error: None,
        }
    }

    /// `path` is what [`Balance::PathHash`](super::Balance::PathHash) goes by.
    #[must_use]
    pub fn for_path(self, path: &[u8]) -> Self {
        Self { path: xxhash_rust::xxh3::xxh3_64(path), ..self }
    }

    /// A place that it has in the queue still wakes the old token, so the new one needs its ticks.
    pub fn set_token(&mut self, token: Token) {
        self.token = token;
    }

    /// Connects to `address` alone, in place of a backend.
    pub fn aim_at(&mut self, address: SocketAddr, upstream: &Upstream, now: Instant) {
        self.waiting = None;
        self.attempt = Some(Attempt::new(None, [address.into()].into(), self.token, upstream, now));
    }

    /// The socket that is connecting. Tell it of the token's events before the next `advance`.
    pub fn socket(&mut self) -> Option<&mut Socket> {
        self.attempt.as_mut()?.socket.as_mut()
    }

    pub fn is_queued(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn is_connecting(&self) -> bool {
        self.attempt.is_some()
    }

    /// Why the last connect failed.
    pub fn last_error(&self) -> Option<Errno> {
        self.error
    }

    /// Goes as far as it can. Call it whenever the token is ready, and at each tick for the
    /// timeouts. `shed` is asked to free descriptors when they have run out.
    pub fn advance<M: Send + 'static, T: Send + 'static>(
        &mut self,
        upstream: &Upstream,
        reactor: &mut Reactor<M, T>,
        mut shed: impl FnMut(),
    ) -> Result<Option<Connected>, DialError> {
        loop {
            if !self.is_connecting() {
                let Some(lease) = self.lease(upstream, reactor)? else { return Ok(None) };
                self.begin(lease, self.token, upstream, reactor.now());
            }
            let is_aimed = self.attempt.as_ref().is_some_and(|attempt| attempt.lease.is_none());
            match self.connect(upstream, reactor, &mut shed) {
                None if self.is_connecting() => return Ok(None),
                None if is_aimed => return Err(DialError::ConnectFailed),
                None => {}
                connected => return Ok(connected),
            }
        }
    }

    /// Starts on the backend of a [`lease`](Self::lease), with a socket that has `token`. This and
    /// `connect` are the steps of `advance`, for a caller that may have a connection already.
    pub fn begin(&mut self, lease: Lease, token: Token, upstream: &Upstream, now: Instant) {
        let addresses = lease.backend().addresses();
        self.attempt = Some(Attempt::new(Some(lease), addresses, token, upstream, now));
    }

    /// Goes on with the backend that was begun. If that fails, it is no longer connecting.
    pub fn connect<M: Send + 'static, T: Send + 'static>(
        &mut self,
        upstream: &Upstream,
        reactor: &mut Reactor<M, T>,
        mut shed: impl FnMut(),
    ) -> Option<Connected> {
        let (attempt, now) = (self.attempt.as_mut()?, reactor.now());
        let source = self.client.filter(|_| upstream.keeps_source);
        while attempt.index < attempt.addresses.len() {
            match attempt.connect(upstream.mark, source, reactor, &mut shed) {
                Ok(None) => return None,
                Ok(Some(socket)) => return self.attempt.take().map(|it| it.succeed(socket)),
                Err(errno) => self.error = Some(errno),
            }
            (attempt.index, attempt.socket) = (attempt.index + 1, None);
            (attempt.not_before, attempt.deadline) = (now, now + upstream.connect_timeout);
        }
        let lease = self.attempt.take()?.lease?;
        self.give_up_on(lease.backend(), now);
        drop(lease);
        upstream.queue.wake_first();
        None
    }

    /// Counts a failure of `backend`, which this client will not be given again.
    pub fn give_up_on(&mut self, backend: &Arc<Backend>, now: Instant) {
        backend.failures.fetch_add(1, Relaxed);
        backend.avoid(now, AVOID);
        self.tried.push(Arc::clone(backend));
    }

    /// A slot of some backend, or `None` while the client waits in the queue.
    pub fn lease<M: Send + 'static, T: Send + 'static>(
        &mut self,
        upstream: &Upstream,
        reactor: &Reactor<M, T>,
    ) -> Result<Option<Lease>, DialError> {
        let (Upstream { balancer, queue, .. }, now) = (upstream, reactor.now());
        loop {
            let is_next = match &self.waiting {
                Some((ticket, _)) => ticket.is_first(),
                None => queue.len() == 0,
            };
            match is_next.then(|| balancer.choose(self.client, self.path, &self.tried, now)) {
                Some(Choice::Backend(lease)) => {
                    self.waiting = None;
                    return Ok(Some(lease));
                }
                Some(Choice::Nobody) if self.error.is_none() => return Err(DialError::NoBackend),
                Some(Choice::Nobody) => return Err(DialError::ConnectFailed),
                Some(Choice::Full) | None => {}
            }
            match self.waiting {
                Some((_, deadline)) if now < deadline => return Ok(None),
                Some(_) => return Err(DialError::QueueTimeout),
                None => {
                    let ticket = queue.join(reactor.waker(self.token), upstream.queue_limit);
                    let ticket = ticket.ok_or(DialError::QueueFull)?;
                    self.waiting = Some((ticket, now + upstream.queue_timeout));
                }
            }
        }
    }
}

impl Attempt {
    fn new(
        lease: Option<Lease>,
        addresses: Arc<[SocketAddrAny]>,
        token: Token,
        upstream: &Upstream,
        now: Instant,
    ) -> Self {
        let deadline = now + upstream.connect_timeout;
        Self { lease, addresses, index: 0, token, socket: None, deadline, not_before: now }
    }

    fn connect<M: Send + 'static, T: Send + 'static>(
        &mut self,
        mark: Option<u32>,
        source: Option<IpAddr>,
        reactor: &mut Reactor<M, T>,
        shed: impl FnOnce(),
    ) -> Result<Option<Socket>, Errno> {
        let token = self.token;
        match &self.socket {
            Some(socket) if socket.has_connected() => return Ok(self.socket.take()),
            Some(Socket { error: Some(errno), .. }) => return Err(*errno),
            _ if reactor.now() >= self.deadline => return Err(Errno::TIMEDOUT),
            None if reactor.now() >= self.not_before => {}
            _ => return Ok(None),
        }
        let started =
            Socket::connect(&self.addresses[self.index], mark, source).and_then(|socket| {
                reactor.register(&socket, token).map_err(|error| socket::errno(&error))?;
                Ok(socket)
            });
        match started {
            Ok(socket) => self.socket = Some(socket),
            Err(errno) if errno == Errno::AGAIN || socket::is_shortage(errno) => {
                if errno != Errno::AGAIN && !Pipe::shed() {
                    shed();
                }
                self.not_before = reactor.now() + RETRY;
                reactor.wake_at(self.not_before, token);
            }
            Err(errno) => return Err(errno),
        }
        Ok(None)
    }

    fn succeed(self, socket: Socket) -> Connected {
        let address = &self.addresses[self.index];
        if let Some(backend) = self.lease.as_ref().map(Lease::backend) {
            backend.connections.fetch_add(1, Relaxed);
            if self.index > 0 {
                backend.prefer(address);
            }
        }
        Connected { socket, lease: self.lease, address: address.clone().try_into().ok() }
    }
}
