//! What every protocol needs of a connection: input, a send queue with its budget and rate limit,
//! and a timeout.

mod splice;

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pagepass::guard::poll_interval;
use pagepass::internal::{PieceRef, queued};
use pagepass::{Error, Progress, Side, Stop};

use super::admission::Presence;
use super::body::{Fetched, Queue, Then, holds_withdrawn};
use super::context::{Context, Done, Local};
use super::stream::{Stream, Waiting, report_cut};
use super::transport::Transport;
use crate::base::rate::Limiter;
use crate::daemon::reactor::{Readiness, Token};
use crate::daemon::socket::keep_alive;
use crate::sys::socket::{set_option, unacknowledged};

/// A queue this long is sent corked, in full segments only, which spares both ends the short
/// segment and its acknowledgement at the end of each call: 5 to 7% of the server's CPU time, and
/// 10 to 20% of the machine's.
const CORK_FROM: u64 = 512 << 10;
/// `TCP_NOTSENT_LOWAT` under a cork. Half of it must be more than the largest segment, or the part
/// of one that is held back would keep the socket from becoming writable.
const CORKED_UNSENT: i32 = 128 << 10;

/// A way to send up to a budget of bytes from a queue.
type Way = fn(&mut Transport, &mut Queue, u64, &Local) -> Result<Progress, Error>;

fn has_file(queue: &Queue) -> bool {
    queue.pieces().any(|piece| matches!(piece, PieceRef::File(..)))
}

/// What becomes of a connection after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Stay,
    /// All is sent. End our side, and wait for the client's: closing with input unread would reset
    /// the connection and destroy what is still on its way.
    Linger,
    Close,
}

pub struct Downstream {
    pub transport: Transport,
    pub token: Token,
    /// From the socket or its PROXY header; `None` on a Unix socket.
    pub peer: Option<IpAddr>,
    /// The bytes that have left the queue since the connection opened.
    pub sent: u64,
    /// There may be something to read. It is cleared by a read that comes up short.
    pub readable: bool,
    /// Everything that the client will ever send has been read.
    pub at_end: bool,
    pub wait: Wait,
    /// When the wait began, or last saw progress.
    pub since: Instant,
    /// It has brought a PUT or DELETE, so what it has sent is worth reading even if it breaks.
    pub has_written: bool,
    /// It has broken. Requests are still read and carried out, and their responses dropped.
    is_orphaned: bool,
    /// Made for the first job.
    presence: Option<Arc<Presence>>,
    /// Borrowed from the worker while there is something to send.
    queue: Option<Box<Queue>>,
    limiter: Option<Box<Limiter>>,
    writable: bool,
    /// The end of input is queued behind any data, and will raise no edge of its own.
    pub read_closed: bool,
    pause: Pause,
    corked: bool,
    /// It has carried a [live](Stream::is_live) body.
    pub is_live: bool,
    /// The socket's unacknowledged bytes at the last tick.
    unacknowledged: u64,
}

/// What a connection is waiting for, which chooses its timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The next request.
    Idle,
    /// The rest of a request's head. Trickling it does not extend the time.
    Head,
    /// The client to take or send more of a body.
    Progress,
    /// Our own disk or threads, or an upstream, which is not the client's fault.
    Job,
    /// Either peer of a tunnel to say something.
    Tunnel,
    /// The client to close its side.
    Linger,
}

/// Why the queue is not being sent, though the socket may have room.
#[derive(Clone, Copy, PartialEq)]
enum Pause {
    None,
    /// A wake-up is due, at the next turn or when the rate limit allows.
    Until(Instant),
    Fetching,
}

impl Downstream {
    pub fn new(
        transport: Transport,
        peer: Option<IpAddr>,
        now: Instant,
        rate: Option<u64>,
    ) -> Self {
        Self {
            transport,
            token: Token::fixed(0),
            peer,
            sent: 0,
            readable: true,
            at_end: false,
            wait: Wait::Head,
            since: now,
            has_written: false,
            is_orphaned: false,
            presence: None,
            queue: None,
            limiter: rate.map(|rate| Box::new(Limiter::new(rate))),
            writable: true,
            read_closed: false,
            pause: Pause::None,
            corked: false,
            is_live: false,
            unacknowledged: 0,
        }
    }

    pub fn note(&mut self, readiness: Readiness) {
        self.readable |= readiness.readable;
        self.writable |= readiness.writable;
        self.read_closed |= readiness.read_closed;
        self.presence
            .iter()
            .filter(|_| self.read_closed)
            .for_each(|presence| presence.note_finished());
    }

    /// What this connection's jobs can learn of it.
    pub fn presence(&mut self) -> Arc<Presence> {
        let presence = self.presence.get_or_insert_default();
        if self.read_closed || self.at_end {
            presence.note_finished();
        }
        Arc::clone(presence)
    }

    /// Whether its requests wait for a budget that its own unread responses hold.
    pub fn is_in_its_own_way(&self) -> bool {
        self.presence.as_ref().is_some_and(|presence| presence.share.is_in_its_own_way())
    }

    /// The socket has failed. Returns whether the connection goes on, to store what has arrived:
    /// some uploaders close without reading a reply, which resets it.
    pub fn orphan(&mut self) -> bool {
        self.is_orphaned = self.has_written;
        self.note(Readiness { readable: true, read_closed: true, ..Readiness::default() });
        self.is_orphaned
    }

    pub fn is_orphaned(&self) -> bool {
        self.is_orphaned
    }

    /// Whether a read could give anything.
    pub fn can_read(&self) -> bool {
        !self.at_end && (self.readable || self.transport.has_input())
    }

    /// Reads once. 0 means nothing for now, or [`at_end`](Self::at_end).
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = match self.transport.read(buffer) {
            Ok(count) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.readable = false;
                return Ok(0);
            }
            // The kernel reports a reset only after the bytes that came before it.
            Err(_) if self.orphan() => 0,
            Err(error) => return Err(error),
        };
        // A short read emptied the socket, which saves the call that would end in EAGAIN.
        self.readable = count == buffer.len() || self.read_closed;
        self.at_end = count == 0;
        Ok(count)
    }

    /// The send queue.
    pub fn queue(&mut self, context: &mut Context<'_>) -> &mut Queue {
        self.queue.get_or_insert_with(|| context.take_queue())
    }

    /// The bytes in the send queue.
    pub fn queued(&self) -> u64 {
        self.queue.as_ref().map_or(0, |queue| queue.len())
    }

    /// Whether the send queue holds bytes that have left a stream's window.
    pub fn has_fallen_behind(&self) -> bool {
        self.queue.as_deref().is_some_and(holds_withdrawn)
    }

    /// Whether the socket has taken everything.
    pub fn is_flushed(&self) -> bool {
        self.queued() == 0 && (self.is_orphaned || !self.transport.wants_write())
    }

    /// Sends what this turn allows. If anything is left, the connection will be driven again: by
    /// epoll, a timer, or the job that reads a cold range.
    pub fn flush(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        if let Some((file, ..)) = self.queue.as_ref().and_then(|queue| queue.front_file()) {
            file.check().inspect_err(|error| report_cut(error, context.stats()))?;
        }
        // Not under TLS: in Linux 6.1's kernel TLS, a limit on unsent bytes stalls the socket.
        let flows = self.limiter.is_none() && self.pause != Pause::Fetching;
        // The line that ends a live chunk would otherwise be a packet of its own.
        let is_chunk = self.is_live && self.queue.as_deref().is_some_and(has_file);
        if (self.queued() >= CORK_FROM || is_chunk) && flows && self.transport.is_plain() {
            self.cork(true);
        }
        self.flush_by(context, |transport, queue, budget, _| transport.send(queue, budget))?;
        if self.is_flushed() || self.pause == Pause::Fetching {
            self.cork(false);
        }
        Ok(())
    }

    /// Unix sockets refuse both options, and need neither.
    fn cork(&mut self, corked: bool) {
        if std::mem::replace(&mut self.corked, corked) != corked {
            let set = |name, value| set_option(&self.transport, libc::IPPROTO_TCP, name, value);
            let raised = if corked { set(libc::TCP_NOTSENT_LOWAT, CORKED_UNSENT) } else { Ok(()) };
            let _ = raised.and_then(|()| set(libc::TCP_CORK, corked.into()));
        }
    }

    /// As [`flush`](Self::flush), with `way` in the place of [`Transport::send`], and no cork.
    pub fn flush_by(&mut self, context: &mut Context<'_>, way: Way) -> io::Result<()> {
        let now = context.now();
        let paused = match self.pause {
            Pause::None => false,
            Pause::Until(when) => now < when,
            Pause::Fetching => true,
        };
        if !paused && self.writable && !self.is_flushed() && !self.is_orphaned {
            self.pause = Pause::None;
            if self.wait != Wait::Progress && self.queued() < CORK_FROM {
                context.reactor.note_small_message();
            }
            // A little over the budget is cheaper than a turn for the last few bytes.
            let budget = match context.reactor.budget() {
                budget if self.queued() <= budget + budget / 4 => budget + budget / 4,
                budget => budget,
            };
            match self.limiter.as_ref().map_or(Ok(budget), |limiter| limiter.allowance(now)) {
                Ok(allowed) => self.send(allowed.min(budget), way, context)?,
                Err(when) => self.pause_until(when, context),
            }
        }
        if let Some(queue) = self.queue.take_if(|queue| queue.is_empty() || self.is_orphaned) {
            context.return_queue(queue);
        }
        Ok(())
    }

    fn send(&mut self, budget: u64, way: Way, context: &mut Context<'_>) -> io::Result<()> {
        let queue = self.queue.get_or_insert_with(|| context.take_queue());
        let before = queue.len();
        let result = way(&mut self.transport, queue, budget, context.local);
        let (sent, now) = (before - queue.len(), context.now());
        context.stats().count_sent(queue.take_tally());
        if sent > 0 {
            (self.sent, self.wait, self.since) = (self.sent + sent, Wait::Progress, now);
            self.limiter.iter_mut().for_each(|limiter| _ = limiter.spend(now, sent));
        }
        let stop = match result {
            Ok(progress) => progress.stop,
            Err(error) if error.side() == Side::Source => {
                return Err(io::Error::from(error))
                    .inspect_err(|error| report_cut(error, context.stats()));
            }
            Err(error) => return if self.orphan() { Ok(()) } else { Err(error.into()) },
        };
        match (stop, queue.front_file()) {
            (Stop::SinkFull, _) => self.writable = false,
            (Stop::BudgetSpent, _) => {
                // Past this turn's clock, so a second event in the turn earns no second budget.
                self.pause_until(now + Duration::from_nanos(1), context);
            }
            (Stop::SourceEmpty, Some((file, offset, len))) => {
                let file = Arc::clone(file);
                self.pause = Pause::Fetching;
                context.on_disk(self.token, 0, move || Done::Fetched(file.fetch(offset, len)));
            }
            _ => {}
        }
        Ok(())
    }

    fn pause_until(&mut self, when: Instant, context: &mut Context<'_>) {
        self.pause = Pause::Until(when);
        context.reactor.wake_at(when, self.token);
    }

    /// Whether the next part of `stream` may be made, once the last is all in the connection's queue. If not,
    /// the connection will be driven again.
    pub fn is_ready_for(&mut self, stream: &mut Stream, context: &mut Context<'_>) -> bool {
        if !self.is_live && stream.is_live() {
            // Nothing else would show that a waiting reader's machine has gone.
            self.is_live = true;
            let idle = context.local.settings.timeouts.stall.max(Duration::from_secs(1));
            keep_alive(self.transport.as_fd(), idle);
        }
        let (now, end) = (context.now(), self.sent + self.queued());
        let wait = stream.wait.get_or_insert(Waiting { since: now, end, until: now, queued: 0 });
        let pause = match stream.then {
            _ if self.is_orphaned() || now < wait.until => return false,
            Then::More | Then::End => return true,
            Then::Await => return stream.has_news(&|| context.reactor.waker(self.token)),
            Then::Sleep(time) => time.saturating_sub(now - wait.since),
            Then::Drain(_) if self.sent < wait.end => return false,
            // TLS has copied whatever left the queue.
            Then::Drain(_) if !self.transport.is_plain() => return true,
            Then::Drain(slack) => match queued(&self.transport) {
                queued if queued <= slack + (self.sent - wait.end) => return true,
                queued => {
                    if std::mem::replace(&mut wait.queued, queued) != queued {
                        self.since = now;
                    }
                    poll_interval(now - wait.since)
                }
            },
        };
        if pause > Duration::ZERO {
            wait.until = now + pause;
            context.reactor.wake_at(wait.until, self.token);
        }
        pause.is_zero()
    }

    /// Takes the result of the job that [`flush`](Self::flush) started.
    pub fn fetched(&mut self, fetched: Fetched) {
        self.pause = Pause::None;
        if let (Fetched::Read(bytes), Some(queue), false) =
            (fetched, &mut self.queue, self.is_orphaned)
        {
            queue.supply_front(bytes);
        }
    }

    /// Starts the clock of `wait`, unless it is running already.
    pub fn wait_for(&mut self, wait: Wait, now: Instant) {
        if std::mem::replace(&mut self.wait, wait) != wait {
            self.since = now;
        }
    }

    /// Whether the client is acknowledging bytes. A slow reader can take longer than any timeout
    /// to make room for the next write; only one that takes nothing has stalled.
    pub fn is_moving(&mut self) -> bool {
        let left = unacknowledged(&self.transport);
        self.pause != Pause::None || std::mem::replace(&mut self.unacknowledged, left) != left
    }

    /// Whether the client had acknowledged everything when [`is_moving`](Self::is_moving) looked.
    pub fn is_acknowledged(&self) -> bool {
        self.unacknowledged == 0
    }
}

impl Drop for Downstream {
    fn drop(&mut self) {
        self.presence.iter().for_each(|presence| presence.note_closed());
    }
}
