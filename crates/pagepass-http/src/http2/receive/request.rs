//! The frames that make up a request: header blocks and body (RFC 9113, sections 5.1 and 8.1).

use super::{Context, Event, Outcome};
use crate::http2::connection::{Connection, Expecting, PartialBlock, Phase};
use crate::http2::flow::{ReceiveWindow, SendWindow};
use crate::http2::frame::{BlockStart, DEFAULT_MAX_PAYLOAD, Data};
use crate::http2::limits::{self, Cost};
use crate::http2::priority::Priority;
use crate::http2::stream::{Reply, Stream};
use crate::http2::{ErrorCode, StreamId, Violation};

impl<T> Connection<T> {
    pub(super) fn on_headers<'a>(
        &mut self,
        start: BlockStart,
        fragment: &[u8],
        end_headers: bool,
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        if end_headers {
            return self.on_block(start, fragment, cx);
        }
        let block = PartialBlock { start, bytes: fragment.to_vec(), continuations: 0 };
        self.expecting = Expecting::Continuation(Box::new(block));
        Ok(None)
    }

    pub(super) fn on_continuation<'a>(
        &mut self,
        stream: StreamId,
        fragment: &[u8],
        end_headers: bool,
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        let expecting = std::mem::replace(&mut self.expecting, Expecting::AnyFrame);
        let Expecting::Continuation(mut block) = expecting else {
            return Err(Violation::StrayContinuation);
        };
        block.continuations += 1;
        if block.start.stream != stream {
            return Err(Violation::InterruptedBlock);
        } else if block.continuations > limits::CONTINUATIONS {
            return Err(Violation::TooManyContinuations);
        } else if block.bytes.len() + fragment.len() > limits::HEADER_BLOCK {
            return Err(Violation::BlockTooLarge);
        }
        block.bytes.extend_from_slice(fragment);
        if end_headers {
            return self.on_block(block.start, &block.bytes, cx);
        }
        self.expecting = Expecting::Continuation(block);
        Ok(None)
    }

    /// Even a block that nobody wants is decoded, since later ones build on it.
    fn on_block<'a>(
        &mut self,
        start: BlockStart,
        block: &[u8],
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        let id = start.stream;
        if id.is_multiple_of(2) || self.history.skipped.contains(&id) {
            return Err(Violation::StreamOutOfOrder);
        }
        let decoded = self.decoder.decode(block, limits::HEADER_BLOCK, &mut cx.head.fields);
        decoded.map_err(Violation::Hpack)?;
        if id > self.history.newest {
            return self.open_stream(start, cx);
        }
        match self.streams.position(id) {
            Some(index) => self.on_trailers(index, start, cx),
            None if self.is_ignored(id) => self.meter.charge(Cost::Empty, cx.now).map(|()| None),
            None => Err(Violation::StreamReused),
        }
    }

    fn open_stream<'a>(&mut self, start: BlockStart, cx: &mut Context<'_>) -> Outcome<'a, T> {
        let (id, has_body) = (start.stream, !start.end_stream);
        let next = (self.history.newest + 1) | 1;
        if id > next {
            self.history.skipped = next..id;
        }
        self.history.newest = id;
        if let Phase::Closing { .. } = self.phase {
            return self.meter.charge(Cost::Reset, cx.now).map(|()| None);
        }
        let shape = cx.head.check_request().filter(|shape| {
            !start.depends_on_itself && (has_body || shape.content_length.unwrap_or(0) == 0)
        });
        let Some(shape) = shape else {
            return self.refuse(id, ErrorCode::Protocol, has_body, cx);
        };
        if self.streams.0.len() >= limits::STREAMS {
            return self.refuse(id, ErrorCode::RefusedStream, has_body, cx);
        }
        let early = self.early_priority.take_if(|(stream, _)| *stream == id);
        let stated = early.map(|(_, priority)| priority).or(shape.priority);
        self.streams.0.push_back(Stream {
            id,
            priority: stated.unwrap_or(Priority::UNSTATED),
            send: SendWindow(self.peer.initial_window),
            receive: ReceiveWindow::INITIAL,
            request_open: has_body,
            expected: shape.content_length,
            reply: Reply::Growing,
            offered: 0,
            paused: false,
            ticket: 0,
            state: None,
        });
        Ok(Some(Event::Request { stream: id, has_body }))
    }

    /// Trailers are checked and dropped: they only end the body.
    fn on_trailers<'a>(
        &mut self,
        index: usize,
        start: BlockStart,
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        if !self.streams.0[index].request_open {
            return self.stream_error(start.stream, ErrorCode::StreamClosed, cx);
        }
        if !start.end_stream || start.depends_on_itself || !cx.head.is_valid_trailer() {
            return self.stream_error(start.stream, ErrorCode::Protocol, cx);
        }
        self.deliver(index, &[], true, cx)
    }

    pub(super) fn on_data<'a>(&mut self, data: Data<'a>, cx: &mut Context<'_>) -> Outcome<'a, T> {
        let Data { stream: id, bytes, padded_len, end_stream } = data;
        let index = self.locate(id)?;
        self.receive.admit(padded_len).ok_or(Violation::WindowExceeded)?;
        let admitted = index.filter(|&index| {
            let stream = &mut self.streams.0[index];
            stream.request_open && stream.receive.admit(padded_len).is_some()
        });
        let Some(index) = admitted else {
            self.release_shared(padded_len, cx.out);
            return self.on_unwanted_data(id, cx);
        };
        match bytes {
            [] if !end_stream => self.meter.charge(Cost::Empty, cx.now)?,
            _ => self.meter.earn(1),
        }
        match &mut self.streams.0[index] {
            Stream { reply: Reply::Done, receive, .. } => {
                receive.held = 0;
                self.release_shared(padded_len, cx.out);
            }
            _ => self.release(id, padded_len as usize - bytes.len(), cx.out),
        }
        self.deliver(index, bytes, end_stream, cx)
    }

    fn on_unwanted_data<'a>(&mut self, id: StreamId, cx: &mut Context<'_>) -> Outcome<'a, T> {
        match self.streams.get(id).map(|stream| stream.request_open) {
            Some(true) => self.stream_error(id, ErrorCode::FlowControl, cx),
            Some(false) => self.stream_error(id, ErrorCode::StreamClosed, cx),
            None if self.is_ignored(id) => self.meter.charge(Cost::Empty, cx.now).map(|()| None),
            None => self.refuse(id, ErrorCode::StreamClosed, true, cx),
        }
    }

    /// Passes on body bytes that flow control has admitted.
    fn deliver<'a>(
        &mut self,
        index: usize,
        bytes: &'a [u8],
        last: bool,
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        let stream = &mut self.streams.0[index];
        let id = stream.id;
        stream.request_open = !last;
        if let Some(expected) = &mut stream.expected {
            match expected.checked_sub(bytes.len() as u64) {
                Some(left) if left == 0 || !last => *expected = left,
                _ => return self.stream_error(id, ErrorCode::Protocol, cx),
            }
        }
        match stream.reply {
            Reply::Done if last => drop(self.remove(index, cx.out)),
            Reply::Done if (stream.receive.open as usize) < DEFAULT_MAX_PAYLOAD => {
                self.reset(id, ErrorCode::NoError, cx.out);
            }
            Reply::Growing | Reply::Ending if last || !bytes.is_empty() => {
                return Ok(Some(Event::Body { stream: id, bytes, last }));
            }
            _ => {}
        }
        Ok(None)
    }

    /// Resets a stream that is not open.
    fn refuse<'a>(
        &mut self,
        id: StreamId,
        code: ErrorCode,
        more_may_come: bool,
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        self.meter.charge(Cost::Reset, cx.now)?;
        self.write_reset(id, code, more_may_come, cx.out);
        Ok(None)
    }

    /// Whether the client may have sent a frame on this closed stream in good faith.
    fn is_ignored(&self, id: StreamId) -> bool {
        matches!(self.phase, Phase::Closing { last } if id > last)
            || self.history.reset.contains(&id)
    }
}
