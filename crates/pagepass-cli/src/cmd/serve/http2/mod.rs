//! HTTP/2 on one connection: requests to the handler, and frames to the send queue.
//!
//! A body waits with its stream, and only as much is cut into frames as the socket is likely to
//! take. What is in the connection's queue can no longer be overtaken or cancelled.

mod exchange;
mod forward;
mod pending_log;
mod source;
mod upload;
mod wire;

use std::cell::RefCell;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use pagepass_http::http2::{Connection, Event, Head, Spare, StreamId};

use super::context::{Context, Done};
use super::downstream::{Downstream, Next, Wait};
use super::settings::Settings;
use exchange::Exchange;
use forward::Forwarded;
use pending_log::PendingLog;
use source::Readiness;
pub use wire::sweep;

/// Body bytes framed at a time. The batch grows while the socket takes it whole, and shrinks when it
/// does not, so that on a slow path little stands ahead of an urgent response.
const SMALLEST_BATCH: u64 = 64 << 10;
const LARGEST_BATCH: u64 = 512 << 10;
/// After this many bytes, other connections have their turn.
const BUDGET: u64 = 1 << 20;
/// Input waits while this much is queued: no window limits responses that have no body.
const QUEUE_LIMIT: u64 = LARGEST_BATCH + (64 << 10);
/// Input also waits at this many unfinished jobs. A cancelled stream's job counts until it is back.
const JOB_LIMIT: u32 = 256;
/// How long after the first GOAWAY the last one is sent, if the client does not answer the PING.
const GOAWAY_PATIENCE: Duration = Duration::from_secs(2);

thread_local! {
    /// What a worker's connections share, so that a request does not allocate.
    static SHARED: RefCell<(Head, Spare<Exchange>)> = RefCell::default();
}

pub struct Http2 {
    session: Connection<Exchange>,
    pending_log: PendingLog,
    /// The settings under which the connection opened. After a reload it is drained.
    settings: Weak<Settings>,
    /// When the first GOAWAY was queued.
    draining: Option<Instant>,
    /// When a request or a body last moved. Unlike `Downstream::since`, a PING does not restart it.
    progress: Instant,
    /// The place in the connection's bytes where the last frame of a body ends.
    body_end: u64,
    batch: u64,
    jobs: u32,
    /// Streams whose last part is all framed, and whose next is not being made yet.
    between_parts: Vec<StreamId>,
    #[allow(clippy::vec_box, reason = "they are large, and are moved about")]
    forwarded: Vec<Box<Forwarded>>,
    /// Whole frames may be waiting in the input.
    backlog: bool,
}

impl Http2 {
    pub fn new(client: &mut Downstream, context: &mut Context<'_>) -> Self {
        wire::tune(&client.transport);
        let now = context.now();
        Self {
            session: write(client, context, |out| Connection::new(now, out)),
            pending_log: PendingLog::default(),
            settings: Arc::downgrade(&context.local.settings),
            draining: None,
            progress: now,
            body_end: 0,
            batch: SMALLEST_BATCH,
            jobs: 0,
            between_parts: Vec::new(),
            forwarded: Vec::new(),
            backlog: false,
        }
    }

    pub fn wants_input(&self) -> bool {
        !self.backlog
    }

    pub fn drive(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<Next> {
        // `since` moves on while the client acknowledges what is in the socket.
        self.progress = self.progress.max(client.since);
        SHARED.with_borrow_mut(|(head, spare)| {
            self.session.borrow_room(spare);
            self.drain_if_due(client, context);
            let outcome = match self.consume(client, input, head, context) {
                Ok(()) => self.send(client, context).map(|more| self.settle(more, client, context)),
                Err(()) => self.fail(client, context),
            };
            self.session.return_room(spare);
            outcome
        })
    }

    fn drain_if_due(&mut self, client: &mut Downstream, context: &mut Context<'_>) {
        let (now, local) = (context.now(), &context.local);
        let is_due = local.draining || self.settings.as_ptr() != Arc::as_ptr(&local.settings);
        match self.draining {
            None if is_due => {
                (self.draining, self.progress) = (Some(now), now);
                context.reactor.wake_at(now + GOAWAY_PATIENCE, client.token);
                write(client, context, |out| self.session.drain(out));
            }
            Some(since) if now - since >= GOAWAY_PATIENCE => {
                write(client, context, |out| self.session.close(out));
            }
            _ => {}
        }
    }

    /// Fails if the client broke the protocol or a limit. The GOAWAY that says so is queued.
    fn consume(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        head: &mut Head,
        context: &mut Context<'_>,
    ) -> Result<(), ()> {
        let (now, mut has_uploads) = (context.now(), false);
        loop {
            self.backlog = self.is_congested(client);
            if self.backlog || input.is_empty() {
                break;
            }
            let event = write(client, context, |out| self.session.receive(input, head, now, out));
            match event.map_err(drop)? {
                None => break,
                Some(Event::Request { stream, has_body }) => {
                    self.begin(stream, has_body, head, client, context);
                }
                Some(Event::Body { stream, bytes, last }) => {
                    has_uploads |= self.take_body(stream, bytes, last, client, context);
                }
                Some(Event::Reset(exchange)) => self.end(exchange, client),
            }
            self.progress = now;
        }
        if has_uploads {
            self.start_writes(client, context);
        }
        Ok(())
    }

    fn is_congested(&self, client: &Downstream) -> bool {
        client.queued() > QUEUE_LIMIT || self.jobs >= JOB_LIMIT
    }

    /// Frames and sends, batch by batch. True if it stopped only to give others their turn.
    fn send(&mut self, client: &mut Downstream, context: &mut Context<'_>) -> io::Result<bool> {
        let start = client.sent;
        self.forward(client, context)?;
        loop {
            // What is left of an earlier batch leaves with the next, if the socket has room.
            let room = self.batch.saturating_sub(client.queued());
            let is_full = room < self.batch / 4 || self.frame_bodies(room, client, context);
            if self.is_forwarding() {
                self.end_calls(client, context);
            }
            let before = client.sent;
            self.flush(client, context)?;
            if !client.is_flushed() {
                if client.sent > before {
                    self.batch = (self.batch / 2).max(SMALLEST_BATCH);
                }
                return Ok(false);
            } else if !is_full || client.is_orphaned() {
                return Ok(false);
            }
            self.batch = (self.batch + SMALLEST_BATCH).min(LARGEST_BATCH);
            if client.sent - start >= BUDGET {
                return Ok(true);
            }
        }
    }

    fn flush(&mut self, client: &mut Downstream, context: &mut Context<'_>) -> io::Result<()> {
        let before = client.sent;
        client.flush_by(context, wire::send)?;
        if client.sent > before && before < self.body_end {
            self.progress = context.now();
        }
        Ok(())
    }

    /// Cuts about `room` bytes of bodies into frames. True if more might have been ready.
    fn frame_bodies(
        &mut self,
        room: u64,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) -> bool {
        let end = client.queued() + room;
        while client.queued() < end {
            // A run may overshoot by a frame, so that frames stay whole.
            let wanted = (end - client.queued()) as usize;
            let Some((mut run, exchange)) = self.session.schedule(usize::MAX) else { return false };
            run.truncate(wanted.next_multiple_of(run.max_payload()));
            let stream = run.stream();
            match exchange.source.readiness(run.body_len(), context.now()) {
                Readiness::Ready(len) => run.truncate(len),
                Readiness::Cold(fetch) => {
                    self.session.pause(stream);
                    self.jobs += 1;
                    context.on_disk(client.token, stream, move || Done::Fetched(fetch.run()));
                    continue;
                }
                Readiness::Spoilt(error) => {
                    self.cut(stream, &error, client, context);
                    continue;
                }
            }
            if exchange.is_logged() {
                self.pending_log.note_run(run, client.sent + client.queued());
            }
            exchange.frame(&run, client.queue(context));
            if exchange.source.needs_part() {
                self.between_parts.push(stream);
            }
            self.body_end = client.sent + client.queued();
            if let Some(exchange) = write(client, context, |out| self.session.commit(run, out)) {
                self.end(exchange, client);
            }
        }
        true
    }

    /// Decides what the connection waits for.
    fn settle(
        &mut self,
        has_more: bool,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) -> Next {
        self.pending_log.settle(client.sent, context);
        // A client that reads what is in its own socket's buffer is making progress too.
        let since = client.since;
        self.start_parts(client, context);
        if client.since != since {
            self.progress = client.since;
        }
        let (now, resumes) = (context.now(), self.backlog && !self.is_congested(client));
        let wait = if has_more || resumes || self.has_more_to_forward() {
            context.reactor.again(client.token);
            Wait::Job
        } else if !client.is_flushed() {
            client.wait_for(Wait::Progress, now);
            return Next::Stay;
        } else if self.session.is_finished() {
            return Next::Linger;
        } else if self.jobs > 0 {
            Wait::Job
        } else if client.at_end && (self.has_caught_up() || client.is_orphaned()) {
            return Next::Linger;
        } else if self.waits_for_upstream() || (!client.at_end && self.awaits_part()) {
            Wait::Job
        } else if !self.session.is_idle() {
            Wait::Progress
        } else if self.session.is_mid_head() {
            Wait::Head
        } else {
            Wait::Idle
        };
        (client.wait, client.since) = (wait, self.progress);
        Next::Stay
    }

    /// A client that is at fault is not waited for: the GOAWAY leaves now or never.
    fn fail(&mut self, client: &mut Downstream, context: &mut Context<'_>) -> io::Result<Next> {
        client.flush_by(context, wire::send)?;
        self.abandon(client, context);
        Ok(if client.is_flushed() { Next::Linger } else { Next::Close })
    }

    /// An idle client is told which of its requests were seen, so that it can repeat any other.
    pub fn time_out(&mut self, client: &mut Downstream, context: &mut Context<'_>) -> bool {
        let is_idle = client.is_flushed() && self.session.is_idle() && !self.session.is_finished();
        if is_idle {
            write(client, context, |out| self.session.close(out));
        }
        is_idle
    }

    pub fn abandon(&mut self, client: &Downstream, context: &mut Context<'_>) {
        self.forwarded.clear();
        for exchange in self.session.abandon() {
            exchange.log(client, &mut self.pending_log);
        }
        self.pending_log.abandon(client.sent, context);
    }
}

/// Lets the session append frames to the connection's queue.
fn write<T>(
    client: &mut Downstream,
    context: &mut Context<'_>,
    act: impl FnOnce(&mut Vec<u8>) -> T,
) -> T {
    let mut result = None;
    client.queue(context).push_with(|out| result = Some(act(out)));
    result.expect("`push_with` calls its argument")
}
