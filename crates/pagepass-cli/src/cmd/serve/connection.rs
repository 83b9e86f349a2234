//! A connection's life: the PROXY header if one is due, the limits, HTTP, and the lingering close.

use std::io::{self, ErrorKind};
use std::time::Duration;

use pagepass::internal::Buffer;
use pagepass_http::Status;
use pagepass_http::preamble::proxy;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv};

use super::body::OpenFile;
use super::clients::{ClientSlot, is_trusted};
use super::context::{Context, Done};
use super::downstream::{Downstream, Next, Wait};
use super::protocol::Protocol;
use super::stream::report_cut;
use crate::base::failure::reason;
use crate::daemon::log::errors;

/// How long a client may take to close its side, once it has acknowledged everything.
const LINGER: Duration = Duration::from_secs(5);
/// During a drain, how long an idle client may take to send a request that is perhaps on its way.
pub const DRAIN_GRACE: Duration = Duration::from_millis(250);

pub struct Connection {
    pub client: Downstream,
    protocol: Protocol,
    /// Received and not yet consumed. It has no memory when it is empty.
    input: Vec<u8>,
    phase: Phase,
    /// Done only once it has to wait: a connection with one small request never does.
    registered: bool,
    /// Bytes wait for the second half of the turn. No more are read until then, or a splice from
    /// the socket could overtake them.
    has_read: bool,
    /// An upstream's event has put it in the worker's list for this turn.
    pub is_listed: bool,
    _slot: Option<ClientSlot>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Arriving,
    Open,
    /// Our side is being ended.
    Finishing,
    Lingering,
}

impl Connection {
    pub fn new(client: Downstream) -> Self {
        Self {
            client,
            protocol: Protocol::new(),
            input: Vec::new(),
            phase: Phase::Arriving,
            registered: false,
            has_read: false,
            is_listed: false,
            _slot: None,
        }
    }

    /// The first half of a turn: reads what the protocol has use for.
    pub fn receive(&mut self, buffer: &mut [u8], context: &mut Context<'_>) -> io::Result<usize> {
        if self.phase == Phase::Arriving {
            self.arrive(context)?;
        }
        let len = self.appetite().min(buffer.len());
        if len == 0 || self.has_read {
            return Ok(0);
        }
        let count = self.client.read(&mut buffer[..len]).inspect_err(|error| self.report(error))?;
        self.has_read = count > 0;
        Ok(count)
    }

    /// The second half, with the bytes that the first read. False if the connection has ended.
    pub fn drive(&mut self, fresh: &[u8], context: &mut Context<'_>) -> io::Result<bool> {
        self.has_read = false;
        if self.phase == Phase::Open {
            match self.drive_protocol(fresh, context)? {
                Next::Stay => {}
                Next::Linger => self.begin_closing(context),
                Next::Close => return Ok(false),
            }
        }
        if matches!(self.phase, Phase::Finishing | Phase::Lingering) && !self.linger(context)? {
            return Ok(false);
        }
        if !std::mem::replace(&mut self.registered, true) {
            context.reactor.register(&self.client.transport, self.client.token)?;
        }
        if self.appetite() > 0 {
            context.reactor.again(self.client.token);
        }
        Ok(true)
    }

    pub fn done(&mut self, stream: u32, done: Done, context: &mut Context<'_>) -> io::Result<()> {
        match done {
            Done::Fetched(fetched) if stream == 0 => self
                .client
                .fetched(fetched.inspect_err(|error| report_cut(error, context.stats()))?),
            done => self.protocol.done(&mut self.client, stream, done, &mut self.input, context)?,
        }
        Ok(())
    }

    /// Looks at the clock. False if the connection has ended.
    pub fn tick(&mut self, context: &mut Context<'_>) -> bool {
        let (client, now, timeouts) =
            (&mut self.client, context.now(), context.local.settings.timeouts);
        // An upstream's timeouts are looked at in a turn.
        if self.protocol.is_forwarding() {
            context.reactor.again(client.token);
        }
        if client.is_live && client.has_fallen_behind() {
            report_cut(&OpenFile::withdrawn(), context.stats());
            return false;
        } else if let (true, Protocol::Http2(http)) = (client.is_live, &mut self.protocol) {
            http.cut_stragglers(client, context);
        }
        if matches!(client.wait, Wait::Progress | Wait::Linger) && client.is_moving() {
            client.since = now;
        }
        let limit = match client.wait {
            Wait::Job if client.is_in_its_own_way() => timeouts.stall,
            Wait::Job => return true,
            Wait::Idle if context.local.draining => DRAIN_GRACE,
            Wait::Head if context.local.draining && self.input.is_empty() => 4 * DRAIN_GRACE,
            Wait::Idle => timeouts.idle,
            Wait::Head => timeouts.head,
            Wait::Tunnel => timeouts.tunnel,
            Wait::Linger if client.is_acknowledged() => {
                if context.local.draining {
                    DRAIN_GRACE
                } else {
                    LINGER
                }
            }
            Wait::Progress | Wait::Linger => timeouts.stall,
        };
        if now - client.since < limit {
            return true;
        }
        if matches!(client.wait, Wait::Head | Wait::Progress) {
            context.stats().timeouts.add(1);
        }
        if client.wait == Wait::Progress {
            errors::report(
                "client",
                format_args!("a transfer stood still for {limit:?}"),
                |line| {
                    client.peer.iter().for_each(|&peer| _ = line.ip("client", peer));
                },
            );
        }
        let stays =
            self.phase == Phase::Open && self.protocol.time_out(client, &self.input, context);
        if stays {
            context.reactor.again(client.token);
        } else if client.wait == Wait::Idle && client.is_flushed() && !client.transport.is_plain() {
            // For close_notify. The connection goes whether or not that can be sent.
            let _ = client.transport.finish();
        }
        stays
    }

    pub fn abandon(&mut self, context: &mut Context<'_>) {
        let client = &self.client;
        if client.wait == Wait::Progress && client.read_closed && self.phase == Phase::Open {
            errors::report("client", "a client left during a transfer", |line| {
                client.peer.iter().for_each(|&peer| _ = line.ip("client", peer));
                line.number("sent", client.sent);
            });
        }
        self.protocol.abandon(&self.client, context);
    }

    fn appetite(&self) -> usize {
        let is_open = self.client.can_read() && self.phase == Phase::Open;
        if is_open { self.protocol.appetite(&self.client) } else { 0 }
    }

    /// Tells the operator of a failed handshake. A peer that only connects and leaves is a check.
    fn report(&self, error: &io::Error) {
        let is_wordless =
            matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset);
        if self.client.transport.is_shaking_hands() && !is_wordless {
            errors::report("tls", format_args!("a handshake failed: {}", reason(error)), |line| {
                self.client.peer.iter().for_each(|&peer| _ = line.ip("client", peer));
            });
        }
    }

    fn drive_protocol(&mut self, fresh: &[u8], context: &mut Context<'_>) -> io::Result<Next> {
        if self.input.is_empty() {
            let mut rest = fresh;
            let next = self.protocol.drive(&mut self.client, &mut rest, context);
            self.input = rest.to_vec();
            return next;
        }
        self.input.extend_from_slice(fresh);
        let mut rest = &self.input[..];
        let next = self.protocol.drive(&mut self.client, &mut rest, context);
        match rest.len() {
            0 => self.input = Vec::new(),
            left => drop(self.input.drain(..self.input.len() - left)),
        }
        next
    }

    /// Learns who the client is, and opens the connection or turns it away.
    fn arrive(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        let settings = &context.local.settings;
        if settings.proxy_protocol
            && is_trusted(&settings.trusted, self.client.peer)
            && !self.take_proxy_header()?
        {
            return Ok(());
        }
        let peer = self.client.peer.filter(|_| !is_trusted(&settings.trusted, self.client.peer));
        let limit = peer.zip(settings.max_connections_per_client);
        self._slot = limit.and_then(|(peer, limit)| ClientSlot::take(peer, limit));
        if context.reactor.total_connections() >= settings.max_connections {
            self.refuse(Status::SERVICE_UNAVAILABLE, context);
        } else if limit.is_some() && self._slot.is_none() {
            self.refuse(Status::TOO_MANY_REQUESTS, context);
        } else {
            self.phase = Phase::Open;
        }
        Ok(())
    }

    /// Peeks, and takes the header alone, so that what follows is left for TLS or HTTP.
    fn take_proxy_header(&mut self) -> io::Result<bool> {
        let mut buffer = Buffer::take();
        let len = match recv(&self.client.transport, &mut buffer[..proxy::MAX_LEN], RecvFlags::PEEK)
        {
            Err(Errno::AGAIN) => 0,
            peeked => peeked?.0,
        };
        match proxy::parse(&buffer[..len]).map_err(io::Error::other)? {
            None if self.client.read_closed => Err(ErrorKind::UnexpectedEof.into()),
            None => Ok(false),
            Some(header) => {
                recv(&self.client.transport, &mut buffer[..header.len], RecvFlags::empty())?;
                let named = header.addresses.map(|addresses| addresses.source.ip().to_canonical());
                self.client.peer = named.or(self.client.peer);
                Ok(true)
            }
        }
    }

    /// Under TLS the client is told nothing: a handshake is the cost that a limit is there to save.
    fn refuse(&mut self, status: Status, context: &mut Context<'_>) {
        context.stats().refused.add(1);
        if self.client.transport.is_plain() {
            let mut head = Vec::new();
            status.push_line(&mut head);
            head.extend(b"Retry-After: 1\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
            // A new socket has room; if it has failed, lingering finds that out.
            let _ = rustix::net::send(&self.client.transport, &head, SendFlags::NOSIGNAL);
        }
        self.begin_closing(context);
        // It counts against the limit until it closes, so let it linger for a second only.
        self.client.since =
            context.now().checked_sub(LINGER - Duration::from_secs(1)).unwrap_or(self.client.since);
    }

    fn begin_closing(&mut self, context: &mut Context<'_>) {
        (self.phase, self.input) = (Phase::Finishing, Vec::new());
        self.client.wait_for(Wait::Linger, context.now());
    }

    /// Ends our side and discards input. False once the client has ended its own.
    fn linger(&mut self, context: &mut Context<'_>) -> io::Result<bool> {
        if self.phase == Phase::Finishing {
            match self.client.transport.finish() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
                finished => finished?,
            }
            self.phase = Phase::Lingering;
        }
        match recv(&self.client.transport, &mut Buffer::take()[..], RecvFlags::empty()) {
            Err(Errno::AGAIN) => Ok(true),
            Ok((0, _)) | Err(_) => Ok(false),
            Ok(_) => {
                context.reactor.again(self.client.token);
                Ok(true)
            }
        }
    }
}
