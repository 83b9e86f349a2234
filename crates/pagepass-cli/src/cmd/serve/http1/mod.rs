//! HTTP/1 on one connection: requests in, responses out in the same order.

mod exchange;
mod forward;
mod pending_log;
mod upload;

use std::io;

use pagepass_http::http1::{self, Framing, Head, Refusal};
use pagepass_http::{Method, Status, Version};

use super::context::{Context, Done};
use super::deferred::{Answer, answer};
use super::downstream::{Downstream, Next, Wait};
use super::gateway::Tunnel;
use super::response::Response;
use super::stream::{Stream, report_cut};
use super::upload::{BodyReader, Receiver};
use exchange::{Exchange, SKIP_UP_TO, push_part, render_head};
use forward::Forwarded;
use pending_log::PendingLog;
use upload::Held;

/// Pipelined requests answered into one write. Each may hold a file open until it is sent.
const BATCH: usize = 64;
/// A batch also ends at this many queued bytes.
const BATCH_BYTES: u64 = 256 << 10;
/// When a client has said that it sends no more and has got no more than this, the socket is simply
/// closed. That saves a shutdown, a wake-up and a read on each short connection.
const CLOSE_AT_ONCE_UP_TO: u64 = 64 << 10;

pub struct Http1 {
    state: State,
    /// Whole requests may be waiting in the input.
    backlog: bool,
    pending_log: PendingLog,
    /// Once the client has sent an upload without waiting for the reply to the last.
    held: Option<Box<Held>>,
}

enum State {
    /// Between requests.
    Ready,
    /// Passing over the body of a request that has been answered.
    Skipping(Box<BodyReader>),
    /// A job is working on the answer, or on the upload.
    Waiting(Box<Exchange>),
    /// An upload wants more of its body.
    Receiving(Box<(Exchange, Box<Receiver>)>),
    /// A body is leaving in parts. Its stream is away while it makes the next.
    Streaming(Box<Exchange>, Option<Box<Stream>>),
    /// An upstream has the request.
    Forwarding(Box<Forwarded>),
    Tunnel(Box<Tunnel>),
    /// The last response is queued.
    Ending(Next),
}

impl Http1 {
    pub fn new() -> Self {
        Self { state: State::Ready, backlog: false, pending_log: PendingLog::default(), held: None }
    }

    /// How many bytes of input would be used now.
    pub fn appetite(&self, client: &Downstream) -> usize {
        let is_wanted = match &self.state {
            State::Ready => !self.backlog && self.is_clear(client),
            // Even while the answer waits: some clients read nothing until they have sent it all.
            State::Skipping(_) => true,
            State::Receiving(upload) => !upload.1.reads_socket(),
            State::Forwarding(forwarded) => return forwarded.appetite(),
            State::Tunnel(tunnel) => tunnel.wants_input(),
            _ => false,
        };
        if is_wanted { usize::MAX } else { 0 }
    }

    pub fn is_forwarding(&self) -> bool {
        matches!(self.state, State::Forwarding(_))
    }

    pub fn drive(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<Next> {
        self.consume(client, input, context)?;
        if let Some(next) = self.drive_tunnel(client, input, context) {
            return next;
        }
        let is_holding = self.keeps_holding(client, context);
        if !is_holding {
            client.flush(context)?;
        }
        self.pending_log.settle(client.sent, context);
        if client.is_orphaned() && matches!(self.state, State::Streaming(_, Some(_))) {
            (self.state, self.backlog) = (State::Ready, true);
        }
        let wait = match &mut self.state {
            State::Receiving(_) | State::Skipping(_) if client.at_end && client.is_flushed() => {
                return Ok(Next::Close);
            }
            _ if !client.is_flushed() && !is_holding => Wait::Progress,
            State::Ending(Next::Close)
                if !input.is_empty() || client.sent > CLOSE_AT_ONCE_UP_TO =>
            {
                return Ok(Next::Linger);
            }
            State::Ending(next) => {
                client.wait_for(Wait::Linger, context.now());
                return Ok(*next);
            }
            State::Ready if self.backlog => {
                context.reactor.again(client.token);
                Wait::Job
            }
            State::Ready if client.at_end => return Ok(Next::Linger),
            State::Ready if input.is_empty() && client.sent > 0 => Wait::Idle,
            State::Ready | State::Skipping(_) => Wait::Head,
            State::Receiving(_) => Wait::Progress,
            State::Waiting(_) => Wait::Job,
            State::Forwarding(forwarded) => forwarded.wait(),
            State::Tunnel(_) => Wait::Tunnel,
            State::Streaming(_, stream) => {
                if let Some(stream) = stream.take_if(|stream| client.is_ready_for(stream, context))
                {
                    context.produce(client.token, 0, *stream);
                }
                if client.read_closed && stream.as_deref().is_some_and(Stream::has_caught_up) {
                    return Ok(Next::Close);
                }
                // A client that has closed its side may have left, which only a write would show.
                let is_owed = |stream: &Stream| stream.is_awaiting() && !client.read_closed;
                if stream.as_deref().is_none_or(is_owed) { Wait::Job } else { Wait::Progress }
            }
        };
        client.wait_for(wait, context.now());
        Ok(Next::Stay)
    }

    fn consume(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        self.backlog = false;
        // A batch starts only on an empty queue, which bounds what one connection can hold.
        let mut allowance = if self.is_clear(client) { BATCH } else { 0 };
        loop {
            match &mut self.state {
                State::Ready if input.is_empty() => break,
                State::Ready if allowance == 0 || client.queued() >= BATCH_BYTES => {
                    self.backlog = true;
                    break;
                }
                State::Ready => match http1::parse(input, &mut http1::slots()) {
                    Ok(None) => break,
                    Ok(Some(head)) => {
                        *input = &input[head.len..];
                        allowance -= 1;
                        self.begin(&head, input, client, context);
                    }
                    Err(refusal) => self.refuse(refusal, client, context),
                },
                State::Skipping(body) => match body.skip(input) {
                    Ok(true) => self.state = State::Ready,
                    Ok(false) if body.at_least() <= SKIP_UP_TO => break,
                    _ => self.state = State::Ending(Next::Linger),
                },
                State::Receiving(_) => break self.receive(client, input, context),
                State::Forwarding(_) => {
                    if !self.forward(client, input, context)? {
                        break;
                    }
                }
                _ => break,
            }
        }
        Ok(())
    }

    fn begin(
        &mut self,
        head: &Head<'_>,
        rest: &[u8],
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        let body = (head.body != Framing::Length(0)).then(|| Box::new(BodyReader::new(head.body)));
        // Bad framing that is here already is refused rather than answered.
        if let Some(Err(refusal)) =
            body.as_ref().map(|_| BodyReader::new(head.body).skip(&mut { rest }))
        {
            return self.refuse(refusal, client, context);
        }
        let (answer, note) = answer(&head.request, client, 0, context);
        let exchange = Exchange {
            version: head.request.version,
            is_head: head.request.method == Method::Head,
            keep_alive: head.keep_alive,
            expects_continue: head.expects_continue,
            is_open_ended: false,
            body,
            note,
        };
        self.take_answer(answer, exchange, client, context);
    }

    #[inline]
    fn take_answer(
        &mut self,
        answer: Answer,
        exchange: Exchange,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        match answer {
            Answer::Forward(forward) => {
                self.state = State::Forwarding(Forwarded::new(exchange, *forward, client, context));
            }
            Answer::Ready => self.respond(exchange, client, context),
            Answer::Later(_) => self.state = State::Waiting(Box::new(exchange)),
        }
    }

    fn refuse(&mut self, refusal: Refusal, client: &mut Downstream, context: &mut Context<'_>) {
        let now = context.now();
        let note = context.local.log.as_mut().map(|log| log.begin(None, client.peer, now));
        let exchange = Exchange {
            version: Version::Http11,
            is_head: false,
            keep_alive: false,
            expects_continue: false,
            is_open_ended: false,
            body: None,
            note,
        };
        context.local.response = Response::explained(refusal.status, refusal.why);
        self.respond(exchange, client, context);
        self.state = State::Ending(Next::Linger);
    }

    /// Queues the worker's current response.
    fn respond(
        &mut self,
        mut exchange: Exchange,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        let sent = client.sent;
        let said_last =
            !exchange.keep_alive && exchange.body.is_none() && client.transport.is_plain();
        let queue = client.queue(context);
        let local = &mut *context.local;
        let response = &mut local.response;
        let len = response.body.len();
        exchange.is_open_ended = len.is_none();
        exchange.settle_keep_alive(local.draining);
        queue.push_with(|out| render_head(response, len, local.date.line(), &exchange, out));
        local.stats.count_response(response.status);

        let (body, start) = (std::mem::take(&mut response.body), sent + queue.len());
        let producer = if exchange.is_head { None } else { body.enqueue(queue) };
        let end = if producer.is_some() { u64::MAX } else { sent + queue.len() };
        self.pending_log.open(exchange.note.take(), response.status, start..end);
        self.state = match producer {
            Some(producer) => {
                if producer.is_live() {
                    // ffmpeg takes a close between chunks for the end. Set now, so that it holds
                    // even if this process is killed.
                    client.reset_on_close();
                }
                State::Streaming(Box::new(exchange), Some(Box::new(Stream::new(producer))))
            }
            None if said_last => State::Ending(Next::Close),
            None => exchange.afterwards(),
        };
    }

    pub fn done(
        &mut self,
        client: &mut Downstream,
        done: Done,
        input: &mut Vec<u8>,
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        self.held.iter_mut().for_each(|held| held.prolong(context.now()));
        match (std::mem::replace(&mut self.state, State::Ending(Next::Linger)), done) {
            (State::Waiting(exchange), Done::Response(response)) => {
                context.local.response = response;
                self.respond(*exchange, client, context);
            }
            (State::Waiting(exchange), Done::Forward(forward)) => {
                self.take_answer(Answer::Forward(forward), *exchange, client, context);
            }
            (State::Waiting(exchange), Done::Upload(upload)) => {
                self.begin_upload(*exchange, upload, client, context);
            }
            (State::Waiting(exchange), Done::Received(receiver)) => {
                self.take_received(*exchange, receiver, client, input, context);
            }
            (State::Streaming(exchange, _), Done::Produced(produced)) => {
                let is_chunked = exchange.is_open_ended && exchange.version == Version::Http11;
                let (mut part, stream) = produced.inspect_err(|error| {
                    report_cut(error, context.stats());
                    exchange.break_off(client);
                })?;
                push_part(&mut part, stream.is_none(), is_chunked, client.queue(context));
                context.return_queue(part);
                self.state = match stream {
                    Some(stream) => State::Streaming(exchange, Some(Box::new(stream))),
                    None => {
                        if client.is_live {
                            client.close_gently();
                        }
                        self.pending_log.end_stream(client.sent + client.queued());
                        exchange.afterwards()
                    }
                };
            }
            _ => return Err(io::Error::other("a job that nothing waits for")),
        }
        Ok(())
    }

    pub fn time_out(
        &mut self,
        client: &mut Downstream,
        input: &[u8],
        context: &mut Context<'_>,
    ) -> bool {
        let is_half_sent =
            matches!(self.state, State::Ready) && client.wait == Wait::Head && !input.is_empty();
        if is_half_sent {
            self.refuse(
                Refusal { status: Status::REQUEST_TIMEOUT, why: "the head came too slowly" },
                client,
                context,
            );
        }
        is_half_sent
    }

    pub fn abandon(&mut self, client: &Downstream, context: &mut Context<'_>) {
        let unanswered = match &mut self.state {
            State::Waiting(exchange) => exchange.note.take(),
            State::Receiving(upload) => upload.0.note.take(),
            State::Streaming(exchange, _) => {
                exchange.break_off(client);
                None
            }
            State::Forwarding(forwarded) => {
                if forwarded.has_head() {
                    forwarded.exchange.break_off(client);
                }
                forwarded.exchange.note.take()
            }
            _ => None,
        };
        self.pending_log.abandon(client.sent, unanswered, context);
    }
}

impl Exchange {
    /// The state once its response is queued.
    fn afterwards(self) -> State {
        match self.body {
            _ if !self.keep_alive => State::Ending(Next::Linger),
            Some(body) => State::Skipping(body),
            None => State::Ready,
        }
    }
}
