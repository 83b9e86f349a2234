//! A request that is with an upstream: its body goes up and its response comes down, spliced where
//! both ends allow it.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use pagepass_http::body::Reader;
use pagepass_http::chunked::Encoder;
use pagepass_http::http1::Framing;
use pagepass_http::{Status, Version};

use super::{Exchange, Http1, State, render_head};
use crate::cmd::serve::context::Context;
use crate::cmd::serve::downstream::{Downstream, Next, Wait};
use crate::cmd::serve::gateway::{Call, Step, Tunnel};
use crate::cmd::serve::handler::Forward;
use crate::cmd::serve::origin::{BULK, BodyLength, FRAMING_READ, Head, Spliced, fill_pipe};
use crate::cmd::serve::response::Response;
use crate::cmd::serve::upload::BodyReader;

/// Body bytes that may wait in the client's queue.
const QUEUED: u64 = 256 << 10;
/// Fills of the backlog in one turn, however little each brings.
const ROUNDS: usize = 16;
/// A client that has stopped sending may have left, or may be waiting. Its upstream gets this long.
const BENEFIT_OF_DOUBT: Duration = Duration::from_secs(1);

pub struct Forwarded {
    pub exchange: Exchange,
    call: Call,
    /// The request's body, while more of it is to come.
    body: Option<Reader>,
    /// The last of it was spliced.
    is_bulk: bool,
    /// Only a read can tell what comes next.
    must_read: bool,
    /// The response's head is queued.
    has_head: bool,
    /// The client gets a body. After HEAD it does not, even where `forward-auth` has sent one.
    has_body: bool,
    /// The client has no room for what has arrived of the response.
    is_held: bool,
    chunks: Option<Encoder>,
}

impl Forwarded {
    pub fn new(
        mut exchange: Exchange,
        forward: Forward,
        client: &Downstream,
        context: &Context<'_>,
    ) -> Box<Self> {
        let reader = match forward.request.body {
            BodyLength::Known(len) if forward.has_length => Reader::of_length(len),
            _ => Reader::chunked(),
        };
        let call = Call::new(forward, exchange.body.is_some(), client, context.now());
        let body = (call.takes_body() && exchange.body.is_some()).then_some(reader);
        if body.is_some() {
            // Until its end has come, what is left is too much to pass over.
            exchange.body = Some(Box::new(BodyReader::new(Framing::Length(u64::MAX))));
        }
        let (is_bulk, must_read, has_head, has_body, is_held) = Default::default();
        Box::new(Self {
            exchange,
            call,
            body,
            is_bulk,
            must_read,
            has_head,
            has_body,
            is_held,
            chunks: None,
        })
    }

    /// How many bytes the connection should read for it.
    pub fn appetite(&self) -> usize {
        match self.body.as_ref().filter(|_| self.call.exchange.wants_body()) {
            None => 0,
            Some(_) if !self.is_bulk || self.must_read => usize::MAX,
            Some(body) if body.span() >= BULK => 0,
            Some(body) => body.span() as usize + FRAMING_READ,
        }
    }

    pub fn wait(&self) -> Wait {
        if self.is_held || !self.call.exchange.waits_for_backend() {
            Wait::Progress
        } else {
            Wait::Job
        }
    }

    pub fn has_head(&self) -> bool {
        self.has_head
    }

    /// Passes on what has come of the request's body.
    fn feed(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        let Some(body) = &mut self.body else { return Ok(()) };
        let (upstream, before) = (&mut self.call.exchange, input.len());
        let (fed, mut spliced) = (upstream.body_len(), 0);
        self.must_read &= input.is_empty();
        loop {
            match body.next(input) {
                Ok([]) => break,
                Ok(data) => upstream.push_body(data),
                Err(refusal) => {
                    self.body = None;
                    self.call.refuse(refusal.status, refusal.why);
                    return Ok(());
                }
            }
        }
        if input.len() < before || body.span() >= BULK {
            self.is_bulk =
                body.span() >= BULK && upstream.takes_pipes() && client.may_splice(context);
        }
        let is_due = self.is_bulk && body.span() >= BULK && !self.must_read;
        if is_due && client.readable && upstream.wants_body() {
            match fill_pipe(client.transport.as_fd(), body.span())? {
                Spliced::Nothing => client.readable = false,
                Spliced::Unsure => self.must_read = true,
                Spliced::Pipe(pipe) => {
                    spliced = pipe.len() as u64;
                    body.skip(spliced);
                    upstream.push_pipe(pipe);
                }
            }
        }
        if upstream.body_len() > fed {
            client.since = context.now();
            context.stats().count_forwarded(upstream.body_len() - fed, spliced);
        }
        let is_whole = body.is_whole();
        self.call.count_body(is_whole);
        if is_whole {
            (self.body, self.exchange.body) = (None, None);
        }
        Ok(())
    }

    /// Moves the response's body for a turn.
    fn pass_body(&mut self, client: &mut Downstream, context: &mut Context<'_>) -> io::Result<()> {
        let (upstream, splices) = (&mut self.call.exchange, client.may_splice(context));
        let end = client.sent + context.reactor.budget();
        for _ in 0..ROUNDS {
            upstream.fill(splices, context);
            let remaining = upstream.remaining().unwrap_or(0);
            let (backlog, room) = (upstream.backlog(), QUEUED.saturating_sub(client.queued()));
            backlog.move_to(client.queue(context), room, self.chunks.as_mut());
            let spliced = backlog.drain_pipe(|pipe| {
                if let Some(chunks) = &mut self.chunks {
                    client.queue(context).push_with(|out| _ = chunks.open(pipe.len() as u64, out));
                }
                client.expect(remaining);
                client.splice(pipe, context)
            })?;
            if let Some((len, chunks)) = spliced.zip(self.chunks.as_mut()) {
                client.queue(context).push_with(|out| chunks.advance(len, out));
            }
            if upstream.end().is_some() {
                return Ok(());
            }
            if !client.is_flushed() {
                client.flush(context)?;
            }
            let backlog = upstream.backlog();
            self.is_held = !client.is_flushed() || (spliced.is_some() && !backlog.is_empty());
            if self.is_held {
                upstream.hold_up(context);
                return Ok(());
            } else if !backlog.has_front() && !upstream.can_fill() {
                return Ok(());
            } else if client.sent >= end {
                break;
            }
        }
        context.reactor.again(client.token);
        Ok(())
    }

    /// Whether the client has given up. An error closes its connection, and so the upstream's.
    fn check_presence(&self, client: &Downstream, context: &Context<'_>) -> io::Result<()> {
        let is_overdue =
            client.wait == Wait::Job && context.now() - client.since > BENEFIT_OF_DOUBT;
        let has_left = match self.body {
            Some(_) if !self.has_head => client.at_end,
            _ => client.read_closed && is_overdue,
        };
        if has_left || client.is_orphaned() || (self.has_head && self.call.is_refused()) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(())
    }
}

impl Http1 {
    /// Gives the forwarded request a turn. Returns whether that has changed the state.
    pub(super) fn forward(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<bool> {
        let State::Forwarding(forwarded) = &mut self.state else { return Ok(true) };
        forwarded.feed(client, input, context)?;
        while !forwarded.has_head {
            let Forwarded { call, exchange, .. } = &mut **forwarded;
            match call.advance(client, 0, exchange.note.as_mut(), context) {
                Step::Wait => break,
                Step::Interim if exchange.version == Version::Http10 => {}
                Step::Interim => push_interim(client, context),
                Step::Head(head) => {
                    let start = forwarded.push_head(&head, client, context);
                    self.pending_log.open(
                        forwarded.exchange.note.take(),
                        head.status,
                        start..u64::MAX,
                    );
                }
                step => return self.leave_call(step, client, context).map(|()| true),
            }
        }
        if forwarded.has_body {
            forwarded.pass_body(client, context)?;
        }
        let end =
            if forwarded.has_body { forwarded.call.exchange.end() } else { Some(Ok(&[][..])) };
        let Some(end) = end.filter(|_| forwarded.has_head) else {
            let wants_more = forwarded.body.is_some() && forwarded.call.exchange.wants_body();
            if wants_more && client.readable && forwarded.appetite() == 0 {
                context.reactor.again(client.token);
            }
            return forwarded.check_presence(client, context).map(|()| false);
        };
        match (end, &forwarded.chunks) {
            (Ok(trailers), Some(chunks)) => {
                client.queue(context).push_with(|out| chunks.finish(trailers, out))
            }
            (Ok(_), None) => {}
            (Err(fault), _) => {
                forwarded.call.report(fault, context);
                context.stats().cut.add(1);
                forwarded.exchange.keep_alive = false;
                if forwarded.exchange.ends_with_close() {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
            }
        }
        self.pending_log.end_stream(client.sent + client.queued());
        if let State::Forwarding(forwarded) = std::mem::replace(&mut self.state, State::Ready) {
            self.state = forwarded.exchange.afterwards();
        }
        Ok(true)
    }

    /// The call has ended without a response to pass on.
    fn leave_call(
        &mut self,
        step: Step,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        let State::Forwarding(forwarded) = std::mem::replace(&mut self.state, State::Ready) else {
            return Ok(());
        };
        let Forwarded { mut exchange, call, .. } = *forwarded;
        if let Step::Answered(answer) = step {
            drop(call);
            self.take_answer(answer, exchange, client, context);
            return Ok(());
        }
        context.local.response.field("Connection", "Upgrade");
        push_interim(client, context);
        let start = client.sent + client.queued();
        self.pending_log.open(exchange.note.take(), Status::SWITCHING_PROTOCOLS, start..u64::MAX);
        self.pending_log.shrink();
        let upstream = call.exchange.into_upgraded().ok_or(io::ErrorKind::NotConnected)?;
        self.state = State::Tunnel(Box::new(Tunnel::new(upstream, client, context)));
        Ok(())
    }

    /// `None` unless the connection has become a tunnel.
    pub(super) fn drive_tunnel(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> Option<io::Result<Next>> {
        let State::Tunnel(tunnel) = &mut self.state else { return None };
        let next = tunnel.drive(client, input, context);
        self.pending_log.settle(client.sent, context);
        if !matches!(next, Ok(Next::Stay)) {
            self.state = State::Ending(Next::Linger);
        }
        Some(next)
    }
}

impl Forwarded {
    /// Returns where in the connection's bytes the body starts.
    fn push_head(
        &mut self,
        head: &Head,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) -> u64 {
        let exchange = &mut self.exchange;
        let has_body = head.has_body && head.status.has_content() && !exchange.is_head;
        let len = if has_body || exchange.is_head { head.len } else { Some(0) };
        exchange.is_open_ended = has_body && len.is_none();
        self.chunks =
            (exchange.is_open_ended && exchange.version == Version::Http11).then(Encoder::default);
        exchange.settle_keep_alive(context.local.draining);
        let len = len.or((!head.status.has_content()).then_some(0));
        let queue = client.queue(context);
        queue.push_with(|out| render_head(&context.local.response, len, b"", exchange, out));
        (self.has_head, self.has_body) = (true, has_body);
        client.sent + client.queued()
    }
}

fn push_interim(client: &mut Downstream, context: &mut Context<'_>) {
    let queue = client.queue(context);
    let Response { status, extra, .. } = &context.local.response;
    queue.push_with(|out| {
        status.push_line(out);
        out.extend(extra.iter().chain(b"\r\n"));
    });
}
