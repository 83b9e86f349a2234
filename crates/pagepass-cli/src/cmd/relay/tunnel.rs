//! The last stage of a connection: two directions, each a pump, that end on their own.
//!
//! A peer's end of stream is passed on as one. A peer's reset is passed on as one too, but only
//! after the other peer has acknowledged everything that came before it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pagepass::relay::{Chunk, Pump};
use pagepass::{Method, Side, Stop};
use pagepass_http::preamble::proxy::Addresses;
use rustix::io::Errno;

use super::End;
use super::capture::Flow;
use super::client::Client;
use super::context::{Context, Local};
use super::ending::{Ending, Reason};
use super::plan::Route;
use super::values::ProxyVersion;
use crate::daemon::reactor::Token;
use crate::daemon::socket::{self, Socket};
use crate::daemon::upstream::Connected;

/// No event says that a send queue has emptied, so a pending reset looks, less and less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const RAREST_LOOK: Duration = Duration::from_millis(200);

pub struct Tunnel {
    pub upstream: Connected,
    /// By the end that they read from.
    pumps: [Pump; 2],
    ended: [bool; 2],
    /// The first peer to close or, once one has failed, that one.
    ending: Option<Ending>,
    taps: Taps,
    /// Our own PROXY header, which is not the client's traffic.
    header_len: u8,
    last_progress: Instant,
    /// The sockets' send queues when they were last looked at.
    unacknowledged: u64,
    next_look: Instant,
    has_keepalive: bool,
    /// A turn has been asked for, so events need not start another.
    pub is_scheduled: bool,
}

/// Who else gets the bytes.
struct Taps {
    mirror: Option<Token>,
    /// Whether the backend has spoken since the client last did.
    has_reply: bool,
    flow: Option<Box<Flow>>,
}

impl Taps {
    fn show(&mut self, from: End, chunk: &mut Chunk<'_>, turn: &mut Context<'_>) {
        let follows_reply = std::mem::replace(&mut self.has_reply, from == End::Backend);
        if let (End::Client, Some(token)) = (from, self.mirror)
            && !turn.local.mirrors.send(turn.reactor, token, chunk, follows_reply)
        {
            self.mirror = None;
        }
        if let (Some(flow), Some(recorder)) = (&mut self.flow, &mut turn.local.recorder) {
            recorder.data(flow, from, chunk);
        }
    }
}

impl Tunnel {
    pub fn new(
        client: &mut Client,
        upstream: Connected,
        route: &Arc<Route>,
        turn: &mut Context<'_>,
    ) -> Self {
        let destination = || client.destination.or_else(|| client.socket.local_address());
        let addresses = route
            .send_proxy
            .and_then(|_| Some(Addresses { source: client.address?, destination: destination()? }));
        let header = ProxyVersion::header(route.send_proxy, addresses);
        let flow = turn.local.recorder.as_mut().map(|recorder| {
            let mut flow =
                Box::new(Flow::new(client.address, upstream.address.or_else(destination)));
            recorder.open(&mut flow);
            flow
        });
        let mirror =
            turn.local.mirrors.open(turn.reactor, route, &header, turn.local.plan.descriptors);
        let (mut taps, early) =
            (Taps { mirror, has_reply: false, flow }, std::mem::take(&mut client.early));
        if !early.is_empty() {
            taps.show(End::Client, &mut early[..].into(), turn);
        }
        let mut pumps = [route.mode.pump(), route.mode.pump()];
        // Only a pump that holds a pipe can fail to take them.
        let _ = pumps[End::Client].push(&[&header[..], &early].concat());
        client.socket.writable = true;
        Self {
            upstream,
            pumps,
            ended: [false; 2],
            ending: None,
            taps,
            header_len: header.len() as u8,
            last_progress: turn.now(),
            unacknowledged: 0,
            next_look: turn.now(),
            has_keepalive: false,
            is_scheduled: false,
        }
    }

    /// The bytes from `end` that the other has been given: by splice, and by copying.
    pub fn moved(&self, end: End) -> [u64; 2] {
        let ours = if end == End::Client { self.header_len.into() } else { 0 };
        let pump = &self.pumps[end];
        [pump.moved_by(Method::Splice), pump.moved_by(Method::ReadWrite).saturating_sub(ours)]
    }

    /// Gives each direction a turn. `Err` ends the connection.
    pub fn advance(
        &mut self,
        client: &mut Socket,
        route: &Route,
        turn: &mut Context<'_>,
    ) -> Result<(), Ending> {
        let mut has_more = false;
        for from in End::BOTH {
            let before = self.moved(from);
            has_more |= self.flow(from, client, turn);
            let after = self.moved(from);
            if after != before {
                self.last_progress = turn.now();
                let counters = &route.counters.of(turn.reactor.index()).bytes[from];
                (0..2).for_each(|method| counters[method].add(after[method] - before[method]));
            }
        }
        // A connection that has only asked so far may yet get a large reply.
        if self.pumps[End::Backend].moved() > 0
            && self.pumps.iter().all(|pump| pump.method() == Method::ReadWrite)
        {
            turn.reactor.note_small_message();
        }
        let errors = [client.error, self.upstream.socket.error];
        if let Some(failed) = End::BOTH.into_iter().find(|&end| errors[end].is_some()) {
            has_more |= self.wind_down(failed, client, turn)?;
        } else if let (Some(ending), [true, true]) = (self.ending, self.ended) {
            return Err(ending);
        }
        if has_more {
            self.is_scheduled = true;
            turn.reactor.again(turn.token);
        }
        Ok(())
    }

    /// Moves bytes from one end. Returns whether the budget ran out first.
    fn flow(&mut self, from: End, client: &mut Socket, turn: &mut Context<'_>) -> bool {
        let (source, sink) = from.first_of(client, &mut self.upstream.socket);
        let pump = &mut self.pumps[from];
        let is_ready = if pump.pending() > 0 { sink.writable } else { source.readable };
        if self.ended[from] || sink.error.is_some() || !is_ready {
            return false;
        }
        pump.trust_short_reads(!source.stops_short);
        let budget = turn.reactor.budget();
        let tap = |chunk: &mut Chunk<'_>| self.taps.show(from, chunk, turn);
        match pump.run_tapped(&*source, &*sink, budget, tap).map(|progress| progress.stop) {
            Ok(Stop::BudgetSpent) => return true,
            Ok(Stop::SourceEmpty) => source.readable = false,
            Ok(Stop::SinkFull) => sink.writable = false,
            Ok(Stop::Done) => {
                self.ended[from] = true;
                // EPIPE is the kernel's word for a reset that came after the end of the stream.
                if matches!(source.error, None | Some(Errno::PIPE)) {
                    // When both have ended, closing says it.
                    if self.ended != [true, true] || source.error.is_some() {
                        sink.finish();
                    }
                    self.note_end_of_stream(from, turn);
                }
            }
            Err(error) if error.side() == Side::Source => {
                source.error.get_or_insert(socket::errno(error.cause()));
                self.ended[from] = true;
            }
            Err(error) => sink.error = Some(socket::errno(error.cause())),
        }
        false
    }

    fn note_end_of_stream(&mut self, from: End, turn: &mut Context<'_>) {
        self.last_progress = turn.now();
        self.ending.get_or_insert(Ending::of(from, None));
        if let Some(token) = self.taps.mirror.take_if(|_| from == End::Client) {
            turn.local.mirrors.finish(turn.reactor, token);
        }
        if let (Some(flow), Some(recorder)) = (&mut self.taps.flow, &mut turn.local.recorder) {
            recorder.finish(flow, from);
        }
    }

    /// After one peer has failed: ends once the other has all that it sent. Returns whether there
    /// is more to discard.
    fn wind_down(
        &mut self,
        failed: End,
        client: &mut Socket,
        turn: &mut Context<'_>,
    ) -> Result<bool, Ending> {
        let (broken, other) = failed.first_of(client, &mut self.upstream.socket);
        let ending = match self.ending {
            Some(ending) if ending.reason != Reason::Closed => ending,
            _ => *self.ending.insert(Ending::of(failed, broken.error)),
        };
        // A peer that writes before it reads would otherwise never get to its reply.
        if other.readable {
            other.discard();
        }
        if other.error.is_some() || self.ended[failed] && other.unacknowledged() == 0 {
            return Err(ending);
        }
        if self.ended[failed] && turn.now() >= self.next_look {
            let waited = turn.now() - self.last_progress;
            self.next_look = turn.now() + waited.clamp(FIRST_LOOK, RAREST_LOOK);
            turn.reactor.wake_at(self.next_look, turn.token);
        }
        Ok(other.readable)
    }

    /// Applies the timeouts. Keepalive is set here too, so a short connection never pays for it.
    pub fn tick(&mut self, client: &Socket, route: &Route, now: Instant) -> Result<(), Ending> {
        let backend = self.upstream.lease.as_ref().filter(|_| route.closes_on_down.is_some());
        if backend.is_some_and(|lease| !route.upstream.balancer.is_up(lease.backend())) {
            return Err(Ending::relay(Reason::BackendDown));
        }
        let sockets = [client, &self.upstream.socket];
        if let Some(idle) = route.keepalive.filter(|_| !self.has_keepalive) {
            sockets.iter().for_each(|socket| socket.keep_alive(idle));
            self.has_keepalive = true;
        }
        let (limit, reason) = match self.ending {
            None => (route.timeouts.idle, Reason::IdleTimeout),
            Some(_) => (route.timeouts.half_closed, Reason::HalfClosedTimeout),
        };
        if now - self.last_progress < limit {
            return Ok(());
        }
        // A slow reader can take long to make room for another write, yet it is not idle.
        let unacknowledged = sockets.iter().map(|socket| socket.unacknowledged()).sum();
        if std::mem::replace(&mut self.unacknowledged, unacknowledged) == unacknowledged {
            return Err(Ending::relay(reason));
        }
        self.last_progress = now;
        Ok(())
    }

    /// Passes an unclean ending on to the backend, the mirror and the capture.
    pub fn abort(&mut self, ending: Ending, local: &mut Local) {
        self.upstream.socket.reset_on_close();
        if let Some(token) = self.taps.mirror {
            local.mirrors.abort(token);
        }
        if let (Some(flow), Some(recorder)) = (&mut self.taps.flow, &mut local.recorder) {
            recorder.reset(flow, ending.by.unwrap_or(End::Backend));
        }
    }
}
