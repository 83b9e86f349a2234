//! One request and its response: finding a connection, trying again where that is safe, and the
//! clock. The request leaves in `send`, and the response arrives in `receive`.

mod parse;
mod receive;
mod send;

use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pagepass_http::http2::client::Client;
use pagepass_http::{Status, field};

pub use self::parse::Head;
use self::parse::Receiving;
use self::send::Sending;
use super::connection::{Connection, Slot};
use super::{Fault, Host, Origin, Request};
use crate::daemon::log::{Record, errors};
use crate::daemon::reactor::Token;
use crate::daemon::upstream::{Backend, Dial, DialError, Lease};

/// How often a request is sent, so that one that crashes its backend does not crash them all.
const ATTEMPTS: u8 = 3;

pub struct Exchange {
    request: Request,
    owner: Token,
    dial: Dial,
    /// Of the socket that is connecting.
    slot: Option<Rc<Slot>>,
    connection: Option<Box<Connection>>,
    lease: Option<Lease>,
    /// The one that was tried last.
    backend: Option<Arc<Backend>>,
    sending: Sending,
    receiving: Receiving,
    /// The owner encrypts the body.
    is_encrypted: bool,
    attempts: u8,
    /// Why the last attempt failed.
    failure: Option<Fault>,
    /// When the backend last did something, or was last not waited for.
    since: Instant,
    /// When the request could be sent.
    pub connected: Option<Instant>,
    /// Last, so that it is dropped after the lease and the place in the queue.
    origin: InUse,
}

/// When it goes, the first in the origin's queue looks for the slot that has come free.
struct InUse(Arc<Origin>);

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.upstream.queue.wake_first();
    }
}

/// A connection that has switched protocols. It keeps its backend's slot.
pub struct Upgraded {
    pub connection: Box<Connection>,
    _lease: Option<Lease>,
    _origin: InUse,
}

/// Why an attempt has ended.
struct Failed {
    fault: Fault,
    /// The backend is known not to have acted on the request.
    is_unseen: bool,
    /// It has declined in good order, as it does when it replaces a connection.
    is_orderly: bool,
}

impl From<Fault> for Failed {
    fn from(fault: Fault) -> Self {
        Self { fault, is_unseen: false, is_orderly: false }
    }
}

impl Exchange {
    /// `owner` is woken whenever a call could get further.
    pub fn new(
        origin: Arc<Origin>,
        request: Request,
        owner: Token,
        dial: Dial,
        now: Instant,
    ) -> Self {
        Self {
            sending: Sending::new(&request, &origin),
            receiving: Receiving::default(),
            request,
            owner,
            dial,
            slot: None,
            connection: None,
            lease: None,
            backend: None,
            is_encrypted: false,
            attempts: 0,
            failure: None,
            since: now,
            connected: None,
            origin: InUse(origin),
        }
    }

    /// Hands it to another owner on the same worker.
    pub fn set_owner(&mut self, owner: Token) {
        self.owner = owner;
        let of_connection = self.connection.as_ref().map(|connection| &connection.slot);
        self.slot.iter().chain(of_connection).for_each(|slot| slot.owner.set(Some(owner)));
        self.dial.set_token(owner);
    }

    pub fn backend(&self) -> Option<&Arc<Backend>> {
        self.backend.as_ref()
    }

    /// Gets as far as the next head, and shows `field` each field of it that is to be passed on.
    /// After the final head, go on with [`fill`](Self::fill). Call both at each tick too, for the
    /// timeouts.
    pub fn head(
        &mut self,
        host: &mut impl Host,
        field: &mut impl FnMut(&[u8], &[u8]),
    ) -> Result<Option<Head>, Fault> {
        if self.is_held(host)? {
            return Ok(None);
        }
        loop {
            match self.attempt(host, field) {
                Ok(None) => return self.check_clock(host.reactor().now()).map(|()| None),
                Ok(head) => return Ok(head),
                Err(failed) => self.retry(failed, host)?,
            }
        }
    }

    /// After a head with status 101.
    pub fn into_upgraded(self) -> Option<Upgraded> {
        Some(Upgraded { connection: self.connection?, _lease: self.lease, _origin: self.origin })
    }

    fn attempt(
        &mut self,
        host: &mut impl Host,
        field: &mut impl FnMut(&[u8], &[u8]),
    ) -> Result<Option<Head>, Failed> {
        if self.connected.is_none() {
            let unseen = |fault| Failed { fault, is_unseen: true, is_orderly: false };
            if !self.connect(host).map_err(unseen)? {
                return Ok(None);
            }
            let now = host.reactor().now();
            (self.connected, self.since) = (Some(now), now);
            self.backend.iter().for_each(|backend| _ = backend.requests.fetch_add(1, Relaxed));
            self.queue_head();
        }
        self.connection.iter_mut().for_each(|connection| connection.refresh());
        self.send(host)?;
        let head = self.read_head(host, field)?;
        // HTTP/2 may have opened a window, or be owed an answer.
        if self.origin.0.is_http2 {
            self.send(host)?;
        }
        Ok(head)
    }

    /// Whether there is a connection that the request can be sent on.
    fn connect(&mut self, host: &mut impl Host) -> Result<bool, Fault> {
        if self.connection.is_none() && !self.dial(host)? {
            return Ok(false);
        }
        let Some(connection) = &mut self.connection else { return Ok(false) };
        let origin = &self.origin.0;
        if let Some(tls) = connection.stream.tls.as_mut().filter(|tls| !tls.is_established()) {
            let is_late =
                host.reactor().now() - connection.opened >= origin.upstream.connect_timeout;
            let shaken = match tls.handshake(&connection.stream.socket) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
                Err(_) if is_late => Err(ErrorKind::TimedOut.into()),
                Err(_) => return Ok(false),
                Ok(()) if origin.is_http2 && tls.alpn() != Some(b"h2") => {
                    Err(io::Error::other("it does not offer HTTP/2 (use https://)"))
                }
                Ok(()) => Ok(()),
            };
            shaken.map_err(|error| Fault::of("agree on TLS", &error))?;
        }
        if origin.is_http2 && connection.http2.is_none() {
            connection.out.push_with(|out| connection.http2 = Some(Box::new(Client::new(out))));
        }
        Ok(true)
    }

    /// Takes an idle connection or makes one. False while it waits.
    fn dial(&mut self, host: &mut impl Host) -> Result<bool, Fault> {
        let (origin, (reactor, pool)) = (&self.origin.0, host.parts());
        let (upstream, now) = (&*origin.upstream, reactor.now());
        loop {
            if !self.dial.is_connecting() {
                let leased =
                    self.dial.lease(upstream, reactor).map_err(|why| self.undialed(why))?;
                let Some(lease) = leased else { return Ok(false) };
                let key = (origin.id, Arc::as_ptr(lease.backend()).addr());
                self.backend = Some(Arc::clone(lease.backend()));
                // After one stale connection, the others are suspect too.
                let may_repeat = self.request.is_idempotent && self.sending.stays_repeatable();
                self.connection = (self.attempts == 0)
                    .then(|| pool.take(key, may_repeat, self.owner, now))
                    .flatten();
                if self.connection.is_some() {
                    self.lease = Some(lease);
                    return Ok(true);
                }
                let (slot, token) = pool.open(key, self.owner);
                self.slot = Some(slot);
                self.dial.begin(lease, token, upstream, now);
            }
            let events = self.slot.as_ref().map(|slot| slot.events.take()).unwrap_or_default();
            self.dial.socket().into_iter().for_each(|socket| socket.note(events));
            let connected = self.dial.connect(upstream, reactor, || _ = pool.shed());
            let Some((connected, slot)) = connected.and_then(|it| Some((it, self.slot.take()?)))
            else {
                if self.dial.is_connecting() {
                    return Ok(false);
                }
                self.note_refusal();
                continue;
            };
            let mut connection = Box::new(Connection::new(connected.socket, slot, now));
            if let Some((tls, backend)) = origin.tls.as_ref().zip(self.backend.as_ref()) {
                let session =
                    tls.connect(backend).map_err(|error| Fault::of("start TLS", &error))?;
                connection.stream.tls = Some(Box::new(session));
            }
            (self.connection, self.lease) = (Some(connection), connected.lease);
            return Ok(true);
        }
    }

    /// A backend did not accept. Another may, and then nobody else would tell of it.
    fn note_refusal(&self) {
        if self.origin.0.upstream.balancer.backends().nth(1).is_some() {
            self.report(&self.undialed(DialError::ConnectFailed), |_| {});
        }
    }

    /// Writes `fault` to the error log, with what `more` adds.
    pub fn report(&self, fault: &Fault, more: impl FnOnce(&mut Record<'_>)) {
        let (name, cause) = (&self.origin.0.upstream.name, &fault.cause);
        let message = match &self.backend {
            Some(backend) => format!("{name}: backend {}: {cause}", backend.label),
            None => format!("{name}: {cause}"),
        };
        errors::report("upstream", message, |line| {
            let head = &self.request.head;
            let (first, lines) = head.split_at(memchr::memchr(b'\r', head).unwrap_or(0));
            line.text("request", first.strip_suffix(b" HTTP/1.1").unwrap_or(first));
            let id = field::lines(lines).find(|(name, _)| *name == b"X-Request-Id");
            id.into_iter().for_each(|(_, id)| _ = line.text("request_id", id));
            more(line);
        });
    }

    fn undialed(&self, why: DialError) -> Fault {
        let unavailable =
            |why: &str| Fault { status: Status::SERVICE_UNAVAILABLE, cause: why.into() };
        match (why, self.dial.last_error(), &self.failure) {
            (DialError::ConnectFailed, Some(errno), _) => Fault::of("connect", &errno.into()),
            (DialError::NoBackend, _, Some(fault)) => fault.clone(),
            (DialError::QueueFull, ..) => unavailable("too many requests wait for a backend"),
            (DialError::QueueTimeout, ..) => unavailable("no backend had room in time"),
            _ => unavailable("every backend is down, or has a name that does not resolve"),
        }
    }

    /// Prepares another attempt, or gives up with the fault.
    fn retry(&mut self, failed: Failed, host: &mut impl Host) -> Result<(), Fault> {
        let Some(connection) = self.connection.take() else { return Err(failed.fault) };
        (self.lease, self.connected, self.attempts) = (None, None, self.attempts + 1);
        self.origin.0.upstream.queue.wake_first();
        let is_safe =
            failed.is_unseen || (self.request.is_idempotent && !self.receiving.has_begun());
        if !is_safe || self.attempts >= ATTEMPTS || !self.sending.rewind() {
            return Err(failed.fault);
        }
        // A connection that the backend closed while it was idle says nothing about the backend.
        let is_at_fault = connection.rested.is_none() && !failed.is_orderly;
        if let Some(backend) = self.backend.as_ref().filter(|_| is_at_fault) {
            if self.origin.0.upstream.balancer.backends().nth(1).is_some() {
                self.report(&failed.fault, |_| {});
            }
            self.dial.give_up_on(backend, host.reactor().now());
        }
        host.pool().stats.retries.add(1);
        (self.failure, self.receiving) = (Some(failed.fault), Receiving::default());
        Ok(())
    }

    /// Lets go of the backend, once the response has arrived or failed.
    fn release(&mut self, is_clean: bool, host: &mut impl Host) {
        let is_reusable = is_clean && self.sending.is_sent() && !self.request.taints;
        let (reactor, pool) = host.parts();
        if let Some(connection) = self.connection.take().filter(|_| is_reusable) {
            pool.put(connection, reactor.now());
        }
        self.sending.discard();
        self.lease = None;
        self.origin.0.upstream.queue.wake_first();
    }

    /// Whether it is the backend's turn, or our own disk's, and not the owner's.
    pub fn waits_for_backend(&self) -> bool {
        let is_owed =
            self.sending.is_whole() || self.request.is_stream || self.receiving.has_head();
        self.receiving.wants_more() && (is_owed || !self.wants_body())
    }

    fn check_clock(&mut self, now: Instant) -> Result<(), Fault> {
        if self.connected.is_none() || !self.waits_for_backend() {
            self.since = now;
        }
        let origin = &self.origin.0;
        let limit = if self.request.is_stream { origin.stream_timeout } else { origin.timeout };
        if now - self.since < limit {
            return Ok(());
        }
        Err(silent(limit))
    }
}

fn silent(limit: Duration) -> Fault {
    Fault { status: Status::GATEWAY_TIMEOUT, cause: format!("it was silent for {limit:?}") }
}
