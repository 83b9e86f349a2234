//! One request and its response, from the handler's answer to the line in the log.

use std::io;

use pagepass_http::http2::hpack::{self, Effort};
use pagepass_http::http2::{ErrorCode, Head, Run, StreamId};
use pagepass_http::{Method, Status};

use super::pending_log::PendingLog;
use super::source::Source;
use super::upload::RequestBody;
use super::{Http2, write};
use crate::cmd::serve::access_log::{CLIENT_LEFT, Note};
use crate::cmd::serve::body::{Body, OpenFile, Queue};
use crate::cmd::serve::context::{Context, Done};
use crate::cmd::serve::deferred::{Answer, Recall, answer};
use crate::cmd::serve::downstream::Downstream;
use crate::cmd::serve::response::Response;
use crate::cmd::serve::stream::report_cut;

/// A body of one frame, with no other stream to choose from, is framed behind its head while the
/// batch has room. A burst of small requests then never builds a line to be searched.
const AT_ONCE: u64 = 16 << 10;

/// What is kept with a stream.
pub struct Exchange {
    pub stream: StreamId,
    pub source: Source,
    /// Only while something may take the body.
    pub request_body: Option<Box<RequestBody>>,
    pub is_head: bool,
    pub status: Status,
    /// Body bytes that have been queued.
    framed: u64,
    pub note: Option<Note>,
    /// If the request had to wait for another thread.
    recall: Option<Recall>,
}

impl Exchange {
    /// Queues the frames of `run`.
    pub fn frame(&mut self, run: &Run, queue: &mut Queue) {
        for (header, len) in run.frames() {
            queue.push_bytes(&header);
            self.source.move_to(queue, len);
        }
        self.framed += run.body_len() as u64;
    }

    pub fn is_logged(&self) -> bool {
        self.note.is_some()
    }

    /// Enters the exchange in the pending_log, once no more of it will be queued.
    pub fn log(self, client: &Downstream, pending_log: &mut PendingLog) {
        if let Some(note) = self.note {
            pending_log.close(
                self.stream,
                note,
                self.status,
                self.framed,
                client.sent + client.queued(),
            );
        }
    }
}

impl Http2 {
    pub(super) fn begin(
        &mut self,
        stream: StreamId,
        has_body: bool,
        head: &Head,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        let (method, (answer, note)) = head.with_request(|request| {
            let Some(refusal) = head.refusal() else {
                return (request.method, answer(request, client, stream, context));
            };
            let now = context.now();
            let note = context.local.log.as_mut().map(|log| log.begin(None, client.peer, now));
            context.local.response = Response::explained(refusal.status, refusal.why);
            (request.method, (Answer::Ready, note))
        });
        let may_upload = !matches!(answer, Answer::Ready) && (has_body || method == Method::Put);
        let exchange = Exchange {
            stream,
            source: Source::default(),
            request_body: may_upload.then(|| RequestBody::new(has_body, head.expects_continue())),
            is_head: method == Method::Head,
            status: CLIENT_LEFT,
            framed: 0,
            note,
            recall: None,
        };
        self.session.attach(stream, exchange);
        self.take_answer(stream, answer, client, context);
    }

    #[inline]
    pub(super) fn take_answer(
        &mut self,
        stream: StreamId,
        answer: Answer,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        match answer {
            Answer::Forward(forward) => self.begin_call(stream, *forward, client, context),
            Answer::Ready => self.respond(stream, client, context),
            Answer::Later(recall) => {
                self.jobs += 1;
                if let Some(exchange) = self.session.state(stream) {
                    exchange.recall = Some(recall);
                }
            }
        }
    }

    /// Sends the head of the worker's current response, and leaves its body with the stream.
    fn respond(&mut self, stream: StreamId, client: &mut Downstream, context: &mut Context<'_>) {
        let Some(exchange) = self.session.state(stream) else { return };
        let (now, queue) = (context.now(), client.queue(context));
        let local = &mut *context.local;
        let (status, response) = (local.response.status, &mut local.response);
        local.stats.count_response(status);
        let body = std::mem::take(&mut response.body);
        let len = body.len();
        let is_bodiless = exchange.is_head || len == Some(0);
        exchange.source = Source::new(if is_bodiless { Body::Empty } else { body }, now);
        exchange.status = status;
        let was_uploading = exchange.request_body.take().is_some();
        let needs_part = exchange.source.needs_part();

        let (session, mut ended) = (&mut self.session, None);
        queue.push_with(|out| {
            ended = session.respond(stream, status.0, is_bodiless, out, |out| {
                encode_fields(response, local.date.line(), len, out);
            });
            if was_uploading {
                session.release(stream, usize::MAX, out);
            }
        });
        if let Some(exchange) = ended {
            self.end(exchange, client);
        } else if needs_part {
            self.between_parts.push(stream);
        } else {
            let len = len.unwrap_or(0);
            self.session.offer(stream, len, true);
            if len <= AT_ONCE && self.session.open_streams() == 1 && client.queued() < self.batch {
                self.frame_bodies(len, client, context);
            }
        }
    }

    /// Takes the result of a job. Its stream may be gone.
    pub fn done(
        &mut self,
        client: &mut Downstream,
        stream: StreamId,
        done: Done,
        context: &mut Context<'_>,
    ) {
        (self.jobs, self.progress) = (self.jobs - 1, context.now());
        let Some(exchange) = self.session.state(stream) else { return };
        let outcome = match done {
            Done::Response(response) => {
                context.local.response = response;
                return self.respond(stream, client, context);
            }
            Done::Forward(forward) => return self.begin_call(stream, *forward, client, context),
            Done::Upload(upload) => return self.resume_upload(stream, upload, client, context),
            Done::Fetched(fetched) => fetched.map(|fetched| {
                exchange.source.fetched(fetched);
                None
            }),
            Done::Produced(produced) => produced.map(|(part, producer)| {
                let offer = (part.len(), producer.is_none());
                exchange.source = Source::streamed(part, producer);
                Some(offer)
            }),
            Done::Received(_) => Err(io::Error::other("a job that nothing waits for")),
        };
        let offer = match outcome {
            Ok(offer) => offer,
            Err(error) => return self.cut(stream, &error, client, context),
        };
        // A producer may make an empty part, and then no frame will ask for the next.
        if exchange.source.needs_part() {
            self.between_parts.push(stream);
        }
        match offer {
            Some((len, is_last)) => self.session.offer(stream, len, is_last),
            None => self.session.resume(stream),
        }
    }

    /// Has the next part made for each stream that is ready for one.
    pub(super) fn start_parts(&mut self, client: &mut Downstream, context: &mut Context<'_>) {
        self.between_parts.retain(|&id| {
            let Some(exchange) = self.session.state(id) else { return false };
            let Some(stream) =
                exchange.source.take_stream_if(|stream| client.is_ready_for(stream, context))
            else {
                return true;
            };
            self.jobs += 1;
            context.produce(client.token, id, stream);
            false
        });
    }

    /// Whether some stream waits for its body to grow.
    pub(super) fn awaits_part(&mut self) -> bool {
        let mut streams = self.between_parts.iter();
        streams.any(|&id| self.session.state(id).is_some_and(|it| it.source.is_awaiting()))
    }

    /// Whether the streams between parts all wait for live bodies, as they may for ever.
    pub(super) fn has_caught_up(&mut self) -> bool {
        let mut streams = self.between_parts.iter();
        streams.all(|&id| self.session.state(id).is_none_or(|it| it.source.has_caught_up()))
    }

    /// Ends the streams that have fallen out of a window while their client gave them no room.
    pub fn cut_stragglers(&mut self, client: &mut Downstream, context: &mut Context<'_>) {
        let behind = self.session.states().filter(|it| it.source.has_fallen_behind());
        for stream in behind.map(|it| it.stream).collect::<Vec<_>>() {
            self.cut(stream, &OpenFile::withdrawn(), client, context);
            context.reactor.again(client.token);
        }
    }

    /// Ends a stream whose body cannot be finished.
    pub(super) fn cut(
        &mut self,
        stream: StreamId,
        error: &io::Error,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        report_cut(error, context.stats());
        let code = ErrorCode::Internal;
        if let Some(exchange) = write(client, context, |out| self.session.reset(stream, code, out))
        {
            self.end(exchange, client);
        }
    }

    pub(super) fn end(&mut self, exchange: Exchange, client: &Downstream) {
        exchange.recall.iter().for_each(Recall::withdraw);
        exchange.log(client, &mut self.pending_log);
    }
}

fn encode_fields(response: &Response, date_line: &[u8], len: Option<u64>, out: &mut Vec<u8>) {
    let date = date_line.strip_prefix(b"Date: ").unwrap_or_default().trim_ascii_end();
    let len = len.filter(|_| response.status.has_content());
    match response.has_date {
        true => len.into_iter().for_each(|len| hpack::encode_length(len, out)),
        false => hpack::encode_date_and_length(date, len, out),
    }
    if let Some(fields) = &response.fields {
        out.extend_from_slice(fields.hpack.get_or_init(|| {
            let mut block = Vec::new();
            hpack::encode_lines(&fields.text, Effort::Compact, &mut block);
            block.into()
        }));
    }
    if !response.extra.is_empty() {
        hpack::encode_lines(&response.extra, Effort::Quick, out);
    }
}
