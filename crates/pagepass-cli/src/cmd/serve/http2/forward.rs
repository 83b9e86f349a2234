//! Streams whose requests are with an upstream. Their bodies are copied, as frames must be.

use std::io;

use pagepass_http::http2::hpack::{self, Effort};
use pagepass_http::http2::{ErrorCode, StreamId};

use super::{Http2, write};
use crate::cmd::serve::context::Context;
use crate::cmd::serve::downstream::Downstream;
use crate::cmd::serve::gateway::{Call, Step};
use crate::cmd::serve::handler::Forward;
use crate::cmd::serve::origin::Head;

/// More of a response is taken while less than this waits with its stream.
const LOW: u64 = 64 << 10;
/// The most that is taken at a time.
const TAKEN: u64 = 256 << 10;

pub struct Forwarded {
    stream: StreamId,
    call: Call,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Head,
    Body,
    /// All is with the stream. The call stays, since its spool still counts.
    Offered,
}

impl Http2 {
    pub fn is_forwarding(&self) -> bool {
        !self.forwarded.is_empty()
    }

    pub(super) fn begin_call(
        &mut self,
        stream: StreamId,
        forward: Forward,
        client: &Downstream,
        context: &Context<'_>,
    ) {
        let has_body = self.request_body(stream).is_some_and(|body| body.is_present);
        let call = Call::new(forward, has_body, client, context.now());
        self.forwarded.push(Box::new(Forwarded { stream, call, stage: Stage::Head }));
    }

    /// Gives every call a turn, and drops those whose stream is gone.
    pub(super) fn forward(
        &mut self,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        let (mut at, mut gathered) = (0, 0);
        // A turn may begin another call, which then has its own.
        while at < self.forwarded.len() {
            let mut forwarded = self.forwarded.swap_remove(at);
            if self.turn(&mut forwarded, client, context) {
                gathered += self.session.state(forwarded.stream).map_or(0, |it| it.source.len());
                self.forwarded.push(forwarded);
                let last = self.forwarded.len() - 1;
                self.forwarded.swap(at, last);
                at += 1;
            }
            // What was read leaves while it is still in the CPU's cache.
            if gathered >= LOW && client.queued() < LOW {
                self.frame_bodies(std::mem::take(&mut gathered).min(self.batch), client, context);
                self.flush(client, context)?;
            }
        }
        Ok(())
    }

    /// After bodies were framed: ends the streams that had only their trailers or their cut left.
    pub(super) fn end_calls(&mut self, client: &mut Downstream, context: &mut Context<'_>) {
        let mut calls = std::mem::take(&mut self.forwarded);
        calls.retain(|forwarded| {
            let Forwarded { stream, call, stage } = &**forwarded;
            let Some(exchange) = self.session.state(*stream) else { return false };
            let is_due = *stage == Stage::Body && exchange.source.len() == 0;
            let Some(end) = call.exchange.end().filter(|_| is_due) else { return true };
            if let Err(fault) = end {
                call.report(fault, context);
                context.stats().cut.add(1);
            }
            let ended = write(client, context, |out| match end {
                Err(_) => self.session.reset(*stream, ErrorCode::Internal, out),
                Ok(trailers) => self.session.send_trailers(*stream, out, |out| {
                    hpack::encode_lines(trailers, Effort::Quick, out);
                }),
            });
            ended.into_iter().for_each(|exchange| self.end(exchange, client));
            false
        });
        self.forwarded = calls;
        if self.forwarded.is_empty() {
            self.forwarded = Vec::new();
        }
    }

    /// Whether a call has more for a stream that has room for it.
    pub(super) fn has_more_to_forward(&mut self) -> bool {
        self.forwarded.iter_mut().filter(|it| it.stage == Stage::Body).any(|forwarded| {
            let upstream = &mut forwarded.call.exchange;
            (upstream.can_fill() || upstream.backlog().has_front())
                && self.session.state(forwarded.stream).is_some_and(|it| it.source.len() < LOW)
        })
    }

    pub(super) fn waits_for_upstream(&self) -> bool {
        self.forwarded.iter().any(|forwarded| forwarded.call.exchange.waits_for_backend())
    }

    /// False once the call is over.
    fn turn(
        &mut self,
        forwarded: &mut Forwarded,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) -> bool {
        let Forwarded { stream, ref mut call, ref mut stage } = *forwarded;
        self.feed(stream, call, client, context);
        while *stage == Stage::Head {
            let Some(exchange) = self.session.state(stream) else { return false };
            match call.advance(client, stream, exchange.note.as_mut(), context) {
                Step::Wait => break,
                Step::Interim => self.push_head(stream, None, client, context),
                Step::Head(head) => {
                    *stage = Stage::Body;
                    self.push_head(stream, Some(head), client, context);
                }
                Step::Answered(answer) => {
                    self.take_answer(stream, answer, client, context);
                    return false;
                }
                Step::Switch => unreachable!("HTTP/2 cannot ask for it"),
            }
        }
        if *stage == Stage::Body && call.is_refused() {
            let ended =
                write(client, context, |out| self.session.reset(stream, ErrorCode::Cancel, out));
            ended.into_iter().for_each(|exchange| self.end(exchange, client));
        }
        let Some(exchange) = self.session.state(stream) else { return false };
        let upstream = &mut call.exchange;
        if *stage == Stage::Body {
            upstream.fill(false, context);
            if exchange.source.len() < LOW {
                let len = exchange.source.append(upstream.backlog().ready(), TAKEN);
                let is_last = matches!(upstream.end(), Some(Ok([])));
                *stage = if is_last { Stage::Offered } else { Stage::Body };
                self.session.offer(stream, len, is_last);
            } else {
                upstream.hold_up(context);
            }
        }
        // Sending may have made room for more.
        if upstream.wants_body()
            && self.request_body(stream).is_some_and(|it| it.has_news())
            && call.takes_body()
        {
            context.reactor.again(client.token);
        }
        true
    }

    /// Passes on what has gathered of the request's body, and lets the client send as much again.
    fn feed(
        &mut self,
        stream: StreamId,
        call: &mut Call,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        let is_wanted = call.takes_body() && call.exchange.wants_body() && !call.is_refused();
        let Some(body) = self.request_body(stream).filter(|body| is_wanted && body.has_news())
        else {
            return;
        };
        let (bytes, is_whole) = body.take();
        call.exchange.push_body(&bytes);
        call.count_body(is_whole);
        context.stats().count_forwarded(bytes.len() as u64, 0);
        self.progress = context.now();
        write(client, context, |out| self.session.release(stream, bytes.len(), out));
    }

    /// Sends the worker's current response as a head: the final one, or an interim one.
    fn push_head(
        &mut self,
        stream: StreamId,
        head: Option<Head>,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        let Some(exchange) = self.session.state(stream) else { return };
        let queue = client.queue(context);
        let response = &context.local.response;
        let has_content = response.status.has_content();
        let ends = head.as_ref().is_some_and(|it| !it.has_body || !has_content || exchange.is_head);
        if head.is_some() {
            exchange.status = response.status;
        }
        let (len, mut ended) = (head.and_then(|head| head.len).filter(|_| has_content), None);
        queue.push_with(|out| {
            ended = self.session.respond(stream, response.status.0, ends, out, |out| {
                if let Some(len) = len {
                    hpack::encode_length(len, out);
                }
                hpack::encode_lines(&response.extra, Effort::Quick, out);
            });
        });
        self.progress = context.now();
        ended.into_iter().for_each(|exchange| self.end(exchange, client));
    }
}
