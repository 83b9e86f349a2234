//! The second stage of a connection: waiting for a backend's slot, and connecting. Nothing has been
//! sent yet, so a failure can safely be retried on the next address and the next backend.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pagepass::internal::Pipe;
use rustix::io::Errno;
use rustix::net::SocketAddrAny;

use super::End;
use super::backend::{Backend, Lease};
use super::balance::{Balancer, Choice};
use super::connection::Client;
use super::ending::{Ending, Reason};
use super::plan::Route;
use super::queue::Ticket;
use super::socket::{self, Socket};
use super::worker::Turn;

/// How long a backend whose connect failed comes last. It is then given one more client.
const AVOID: Duration = Duration::from_secs(2);
/// The pause when we lack a descriptor, or a Unix socket's backlog is full: neither raises an event.
const RETRY: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Dial {
    attempt: Option<Attempt>,
    /// The place in the queue, and when patience ends.
    waiting: Option<(Ticket, Instant)>,
    tried: Vec<Arc<Backend>>,
    error: Option<Errno>,
}

/// One backend's addresses, tried in turn.
struct Attempt {
    /// `None` on a transparent route.
    lease: Option<Lease>,
    addresses: Arc<[SocketAddrAny]>,
    index: usize,
    socket: Option<Socket>,
    deadline: Instant,
    not_before: Instant,
}

/// A backend that has accepted.
pub struct Upstream {
    pub socket: Socket,
    pub lease: Option<Lease>,
    pub address: Option<SocketAddr>,
}

impl Dial {
    pub fn socket(&mut self) -> Option<&mut Socket> {
        self.attempt.as_mut()?.socket.as_mut()
    }

    pub fn is_queued(&self) -> bool {
        self.waiting.is_some()
    }

    pub fn advance(
        &mut self,
        client: &mut Client,
        route: &Route,
        turn: &mut Turn<'_>,
    ) -> Result<Option<Upstream>, Ending> {
        loop {
            let attempt = match &mut self.attempt {
                Some(attempt) => attempt,
                None => match self.next_attempt(client, route, turn)? {
                    Some(attempt) => self.attempt.insert(attempt),
                    None => return Ok(None),
                },
            };
            match attempt.advance(route, turn) {
                Ok(upstream) => return Ok(upstream),
                Err(errno) => self.error = errno.or(self.error),
            }
            let Some(lease) = self.attempt.take().and_then(|attempt| attempt.lease) else {
                return Err(self.failure(Reason::ConnectFailed));
            };
            let backend = Arc::clone(lease.backend());
            backend.failures.fetch_add(1, Relaxed);
            backend.avoid(turn.now(), AVOID);
            self.tried.push(backend);
            drop(lease);
            route.queue.wake_first();
        }
    }

    fn failure(&self, reason: Reason) -> Ending {
        Ending { error: self.error, ..Ending::relay(reason) }
    }

    fn next_attempt(
        &mut self,
        client: &mut Client,
        route: &Route,
        turn: &mut Turn<'_>,
    ) -> Result<Option<Attempt>, Ending> {
        let (lease, addresses) = if let Some(balancer) = &route.balancer {
            let Some(lease) = self.lease(balancer, client, route, turn)? else { return Ok(None) };
            let addresses = lease.backend().addresses();
            (Some(lease), addresses)
        } else {
            let original = client.socket.original_destination();
            let original = original.ok_or(Ending::relay(Reason::NotRedirected))?;
            client.destination.get_or_insert(original);
            (None, [original.into()].into())
        };
        self.waiting = None;
        let (not_before, deadline) = (turn.now(), turn.now() + route.timeouts.connect);
        Ok(Some(Attempt { lease, addresses, index: 0, socket: None, deadline, not_before }))
    }

    /// A slot of some backend, or `None` while the client waits in the queue.
    fn lease(
        &mut self,
        balancer: &Balancer,
        client: &Client,
        route: &Route,
        turn: &Turn<'_>,
    ) -> Result<Option<Lease>, Ending> {
        loop {
            let is_next = match &self.waiting {
                Some((ticket, _)) => ticket.is_first(),
                None => route.queue.len() == 0,
            };
            let ip = client.address.map(|address| address.ip());
            match is_next.then(|| balancer.choose(ip, &self.tried, turn.now())) {
                Some(Choice::Backend(lease)) => return Ok(Some(lease)),
                Some(Choice::Nobody) if self.error.is_none() => {
                    return Err(self.failure(Reason::NoBackend));
                }
                Some(Choice::Nobody) => return Err(self.failure(Reason::ConnectFailed)),
                Some(Choice::Full) | None => {}
            }
            match self.waiting {
                Some((_, deadline)) if turn.now() < deadline => return Ok(None),
                Some(_) => return Err(self.failure(Reason::QueueTimeout)),
                None => {
                    let ticket = route.queue.join(turn.reactor, turn.token, route.queue_limit);
                    let ticket = ticket.ok_or(self.failure(Reason::QueueFull))?;
                    self.waiting = Some((ticket, turn.now() + route.timeouts.queue));
                }
            }
        }
    }
}

impl Attempt {
    /// Fails with the last address's error, or with none if the name has no address.
    fn advance(
        &mut self,
        route: &Route,
        turn: &mut Turn<'_>,
    ) -> Result<Option<Upstream>, Option<Errno>> {
        let mut error = None;
        while self.index < self.addresses.len() {
            match self.connect(route, turn) {
                Ok(socket) => return Ok(socket.map(|socket| self.succeed(socket))),
                Err(errno) => error = Some(errno),
            }
            (self.index, self.socket) = (self.index + 1, None);
            (self.not_before, self.deadline) = (turn.now(), turn.now() + route.timeouts.connect);
        }
        Err(error)
    }

    fn connect(&mut self, route: &Route, turn: &mut Turn<'_>) -> Result<Option<Socket>, Errno> {
        match &self.socket {
            Some(socket) if socket.has_connected() => return Ok(self.socket.take()),
            Some(Socket { error: Some(errno), .. }) => return Err(*errno),
            _ if turn.now() >= self.deadline => return Err(Errno::TIMEDOUT),
            None if turn.now() >= self.not_before => {}
            _ => return Ok(None),
        }
        let token = turn.token.with_lane(End::Backend as u8);
        let started = Socket::connect(&self.addresses[self.index], route.mark).and_then(|socket| {
            turn.reactor.register(&socket, token).map_err(|error| socket::errno(&error))?;
            Ok(socket)
        });
        match started {
            Ok(socket) => self.socket = Some(socket),
            Err(errno) if errno == Errno::AGAIN || socket::is_shortage(errno) => {
                if errno != Errno::AGAIN && !Pipe::shed() {
                    turn.tools.mirrors.shed();
                }
                self.not_before = turn.now() + RETRY;
                turn.reactor.wake_at(self.not_before, turn.token);
            }
            Err(errno) => return Err(errno),
        }
        Ok(None)
    }

    fn succeed(&mut self, socket: Socket) -> Upstream {
        let address = &self.addresses[self.index];
        if let Some(backend) = self.lease.as_ref().map(Lease::backend) {
            backend.connections.fetch_add(1, Relaxed);
            if self.index > 0 {
                backend.prefer(address);
            }
        }
        Upstream { socket, lease: self.lease.take(), address: address.clone().try_into().ok() }
    }
}
