//! HTTP/2 on one connection: requests to the handler, and frames to the send queue.
//!
//! A body waits with its stream, and only as much is cut into frames as the socket is likely to
//! take. What is in the connection's queue can no longer be overtaken or cancelled.

mod exchange;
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
use super::link::{Link, Wait};
use super::protocol::Next;
use super::settings::Settings;
use exchange::Exchange;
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
/// Input also waits at this many unfinished jobs. A cancelled stream frees its place but not its job.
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
    /// When a request or a body last moved. Unlike the link's clock, a PING does not restart it.
    progress: Instant,
    /// The place in the connection's bytes where the last frame of a body ends.
    body_end: u64,
    batch: u64,
    jobs: u32,
    /// Streams whose last part is all framed, and whose next is not being made yet.
    between_parts: Vec<StreamId>,
    /// Whole frames may be waiting in the input.
    backlog: bool,
}

impl Http2 {
    pub fn new(link: &mut Link, context: &mut Context<'_>) -> Self {
        wire::tune(&link.transport);
        let now = context.now();
        Self {
            session: write(link, context, |out| Connection::new(now, out)),
            pending_log: PendingLog::default(),
            settings: Arc::downgrade(&context.local.settings),
            draining: None,
            progress: now,
            body_end: 0,
            batch: SMALLEST_BATCH,
            jobs: 0,
            between_parts: Vec::new(),
            backlog: false,
        }
    }

    pub fn wants_input(&self) -> bool {
        !self.backlog
    }

    pub fn drive(
        &mut self,
        link: &mut Link,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<Next> {
        // The link's clock moves on while the client acknowledges what is in the socket.
        self.progress = self.progress.max(link.since);
        SHARED.with_borrow_mut(|(head, spare)| {
            self.session.borrow_room(spare);
            self.drain_if_due(link, context);
            let outcome = match self.consume(link, input, head, context) {
                Ok(()) => self.send(link, context).map(|more| self.settle(more, link, context)),
                Err(()) => self.fail(link, context),
            };
            self.session.return_room(spare);
            outcome
        })
    }

    fn drain_if_due(&mut self, link: &mut Link, context: &mut Context<'_>) {
        let (now, local) = (context.now(), &context.local);
        let is_due = local.draining || self.settings.as_ptr() != Arc::as_ptr(&local.settings);
        match self.draining {
            None if is_due => {
                (self.draining, self.progress) = (Some(now), now);
                context.reactor.wake_at(now + GOAWAY_PATIENCE, link.token);
                write(link, context, |out| self.session.drain(out));
            }
            Some(since) if now - since >= GOAWAY_PATIENCE => {
                write(link, context, |out| self.session.close(out));
            }
            _ => {}
        }
    }

    /// Fails if the client broke the protocol or a limit. The GOAWAY that says so is queued.
    fn consume(
        &mut self,
        link: &mut Link,
        input: &mut &[u8],
        head: &mut Head,
        context: &mut Context<'_>,
    ) -> Result<(), ()> {
        let (now, mut has_uploads) = (context.now(), false);
        loop {
            self.backlog = self.is_congested(link);
            if self.backlog || input.is_empty() {
                break;
            }
            let event = write(link, context, |out| self.session.receive(input, head, now, out));
            match event.map_err(drop)? {
                None => break,
                Some(Event::Request { stream, has_body }) => {
                    self.begin(stream, has_body, head, link, context);
                }
                Some(Event::Body { stream, bytes, last }) => {
                    has_uploads |= self.take_body(stream, bytes, last, link, context);
                }
                Some(Event::Reset(exchange)) => self.end(exchange, link),
            }
            self.progress = now;
        }
        if has_uploads {
            self.start_writes(link, context);
        }
        Ok(())
    }

    fn is_congested(&self, link: &Link) -> bool {
        link.queued() > QUEUE_LIMIT || self.jobs >= JOB_LIMIT
    }

    /// Frames and sends, batch by batch. True if it stopped only to give others their turn.
    fn send(&mut self, link: &mut Link, context: &mut Context<'_>) -> io::Result<bool> {
        let start = link.sent;
        loop {
            // What is left of an earlier batch leaves with the next, if the socket has room.
            let room = self.batch.saturating_sub(link.queued());
            let is_full = room < self.batch / 4 || self.frame_bodies(room, link, context);
            let before = link.sent;
            link.flush_by(context, wire::send)?;
            if link.sent > before && before < self.body_end {
                self.progress = context.now();
            }
            if !link.is_flushed() {
                if link.sent > before {
                    self.batch = (self.batch / 2).max(SMALLEST_BATCH);
                }
                return Ok(false);
            } else if !is_full || link.is_orphaned() {
                return Ok(false);
            }
            self.batch = (self.batch + SMALLEST_BATCH).min(LARGEST_BATCH);
            if link.sent - start >= BUDGET {
                return Ok(true);
            }
        }
    }

    /// Cuts about `room` bytes of bodies into frames. True if more might have been ready.
    fn frame_bodies(&mut self, room: u64, link: &mut Link, context: &mut Context<'_>) -> bool {
        let end = link.queued() + room;
        while link.queued() < end {
            // A run may overshoot by a frame, so that frames stay whole.
            let wanted = (end - link.queued()) as usize;
            let Some((mut run, exchange)) = self.session.schedule(usize::MAX) else { return false };
            run.truncate(wanted.next_multiple_of(run.max_payload()));
            let stream = run.stream();
            match exchange.source.readiness(run.body_len(), context.now()) {
                Readiness::Ready(len) => run.truncate(len),
                Readiness::Cold(fetch) => {
                    self.session.pause(stream);
                    self.jobs += 1;
                    context.on_disk(link.token, stream, move || Done::Fetched(fetch.run()));
                    continue;
                }
                Readiness::Spoilt(error) => {
                    self.cut(stream, &error, link, context);
                    continue;
                }
            }
            if exchange.is_logged() {
                self.pending_log.note_run(run, link.sent + link.queued());
            }
            exchange.frame(&run, link.queue(context));
            if exchange.source.needs_part() {
                self.between_parts.push(stream);
            }
            self.body_end = link.sent + link.queued();
            if let Some(exchange) = write(link, context, |out| self.session.commit(run, out)) {
                self.end(exchange, link);
            }
        }
        true
    }

    /// Decides what the connection waits for.
    fn settle(&mut self, has_more: bool, link: &mut Link, context: &mut Context<'_>) -> Next {
        self.pending_log.settle(link.sent, context);
        // A client that reads what is in its own socket's buffer is making progress too.
        let since = link.since;
        self.start_parts(link, context);
        if link.since != since {
            self.progress = link.since;
        }
        let (now, resumes) = (context.now(), self.backlog && !self.is_congested(link));
        let wait = if has_more || resumes {
            context.reactor.again(link.token);
            Wait::Job
        } else if !link.is_flushed() {
            link.wait_for(Wait::Progress, now);
            return Next::Stay;
        } else if self.session.is_finished() {
            return Next::Linger;
        } else if self.jobs > 0 {
            Wait::Job
        } else if link.at_end && (self.between_parts.is_empty() || link.is_orphaned()) {
            return Next::Linger;
        } else if !self.session.is_idle() {
            Wait::Progress
        } else if self.session.is_mid_head() {
            Wait::Head
        } else {
            Wait::Idle
        };
        (link.wait, link.since) = (wait, self.progress);
        Next::Stay
    }

    /// A client that is at fault is not waited for: the GOAWAY leaves now or never.
    fn fail(&mut self, link: &mut Link, context: &mut Context<'_>) -> io::Result<Next> {
        link.flush_by(context, wire::send)?;
        self.abandon(link, context);
        Ok(if link.is_flushed() { Next::Linger } else { Next::Close })
    }

    /// An idle client is told which of its requests were seen, so that it can repeat any other.
    pub fn time_out(&mut self, link: &mut Link, context: &mut Context<'_>) -> bool {
        let is_idle = link.is_flushed() && self.session.is_idle() && !self.session.is_finished();
        if is_idle {
            write(link, context, |out| self.session.close(out));
        }
        is_idle
    }

    pub fn abandon(&mut self, link: &Link, context: &mut Context<'_>) {
        for exchange in self.session.abandon() {
            exchange.log(link, &mut self.pending_log);
        }
        self.pending_log.abandon(link.sent, context);
    }
}

/// Lets the session append frames to the connection's queue.
fn write<T>(link: &mut Link, context: &mut Context<'_>, act: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let mut result = None;
    link.queue(context).push_with(|out| result = Some(act(out)));
    result.expect("`push_with` calls its argument")
}
