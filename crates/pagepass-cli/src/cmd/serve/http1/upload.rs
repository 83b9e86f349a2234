//! An upload's body on its way to a job, and the replies that wait while more uploads follow.

use std::time::{Duration, Instant};

use pagepass_http::http1::Framing;
use rustix::io::ioctl_fionread;

use super::{Exchange, Http1, State};
use crate::cmd::serve::context::{Context, Done};
use crate::cmd::serve::downstream::{Downstream, Next};
use crate::cmd::serve::upload::{BodyReader, Receiver, Upload};

/// Replies to pipelined uploads wait until the client has paused this long, or this many bytes do.
const HOLD_TIME: Duration = Duration::from_millis(50);
const HOLD_BYTES: u64 = 256 << 10;

/// Replies that are queued and not sent yet. A client that does not wait for replies may never read
/// them, as ffmpeg does not. One that reached it would turn its close into a reset, which destroys
/// the uploads that are still in its send buffer.
pub struct Held {
    len: u64,
    until: Instant,
}

impl Held {
    pub fn prolong(&mut self, now: Instant) {
        self.until = now + HOLD_TIME;
    }
}

impl Http1 {
    /// Whether nothing waits to be sent.
    pub(super) fn is_clear(&self, client: &Downstream) -> bool {
        client.queued() == self.held.as_ref().map_or(0, |held| held.len)
    }

    pub(super) fn keeps_holding(&mut self, client: &Downstream, context: &mut Context<'_>) -> bool {
        let may_hold =
            self.is_clear(client) && !client.at_end && !matches!(self.state, State::Ending(_));
        let Some(held) = self.held.as_mut().filter(|held| held.len > 0) else { return false };
        let is_busy = matches!(self.state, State::Waiting(_));
        if !may_hold || held.len > HOLD_BYTES || !(is_busy || context.now() < held.until) {
            held.len = 0;
        } else if !is_busy {
            context.reactor.wake_at(held.until, client.token);
        }
        held.len > 0
    }

    /// The handler has taken the upload on, and wants its body.
    pub(super) fn begin_upload(
        &mut self,
        mut exchange: Exchange,
        upload: Box<Upload>,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        if std::mem::take(&mut exchange.expects_continue) {
            client.queue(context).push_bytes(b"HTTP/1.1 100 Continue\r\n\r\n");
        }
        let body = exchange.body.take().map_or(BodyReader::new(Framing::Length(0)), |body| *body);
        let receiver = Receiver::new(upload, body, &client.transport);
        self.state = State::Receiving(Box::new((exchange, Box::new(receiver))));
    }

    /// Hands what there is of an upload's body to a job.
    pub(super) fn receive(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) {
        let State::Receiving(upload) = &self.state else { return };
        let from_socket = upload.1.reads_socket() && client.readable;
        if !from_socket && input.is_empty() && !upload.1.is_whole() {
            return;
        }
        let State::Receiving(upload) = std::mem::replace(&mut self.state, State::Ready) else {
            return;
        };
        let (exchange, mut receiver) = *upload;
        receiver.input.extend_from_slice(std::mem::take(input));
        // The job reads until EAGAIN, so any edge from now on is news.
        client.readable &= !receiver.reads_socket();
        self.state = State::Waiting(Box::new(exchange));
        context.on_upload(client.token, 0, move || {
            receiver.advance();
            Done::Received(receiver)
        });
    }

    /// Takes the receiver back from that job, and queues its response if it has one.
    pub(super) fn take_received(
        &mut self,
        mut exchange: Exchange,
        mut receiver: Box<Receiver>,
        client: &mut Downstream,
        input: &mut Vec<u8>,
        context: &mut Context<'_>,
    ) {
        client.readable |= receiver.socket_may_hold_more();
        receiver.count(context.stats());
        let Some(response) = receiver.response.take() else {
            self.state = State::Receiving(Box::new((exchange, receiver)));
            return;
        };
        input.append(&mut receiver.input);
        exchange.keep_alive &= receiver.is_whole();
        context.local.response = response;
        let is_pipelined =
            || !input.is_empty() || ioctl_fionread(&client.transport).is_ok_and(|len| len > 0);
        let holds = self.is_clear(client) && (self.held.is_some() || is_pipelined());
        self.respond(exchange, client, context);
        if holds {
            let until = context.now() + HOLD_TIME;
            self.held = Some(Box::new(Held { len: client.queued(), until }));
        }
        if !receiver.is_whole() {
            self.state = State::Ending(Next::Linger);
        }
    }
}
