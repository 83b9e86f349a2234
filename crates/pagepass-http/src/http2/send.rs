//! Responses: their header blocks, and the sharing of the connection among their bodies.

use super::connection::{Connection, Phase};
use super::frame::{self, HEADER_LEN, flag, kind};
use super::stream::Reply;
use super::{StreamId, hpack};

/// What a stream sends before the next one has its turn, unless one frame holds more.
const TURN: usize = 128 << 10;

/// The longest frame that we send to a client that allows longer ones. A frame cannot be
/// interrupted, and one call to sendfile is nearly as cheap per byte at this size as at any.
const LONGEST_PAYLOAD: usize = 256 << 10;

/// After this many bytes sent by priority, one turn goes to the stream that has waited longest. A
/// browser gives a download that began as a navigation the top urgency; it must not stop the rest.
const STARVATION_BYTES: usize = 2 << 20;

/// The last window that a request's body gets after an early reply. Only a client that uses it up is
/// reset, since some lose the reply when that happens (curl 7.88); most stop by themselves.
const LAST_WINDOW: u32 = 1 << 20;

/// Consecutive `DATA` frames of one stream, which the windows allow.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    index: usize,
    stream: StreamId,
    len: usize,
    max_payload: usize,
    ends_stream: bool,
}

impl Run {
    /// The stream that sends.
    pub fn stream(&self) -> StreamId {
        self.stream
    }

    /// The body bytes in all frames together.
    pub fn body_len(&self) -> usize {
        self.len
    }

    /// The payload of each frame but the last.
    pub fn max_payload(&self) -> usize {
        self.max_payload
    }

    /// Shortens the run to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        if len < self.len {
            (self.len, self.ends_stream) = (len, false);
        }
    }

    /// Each frame's header, and how many body bytes must follow it.
    pub fn frames(&self) -> impl ExactSizeIterator<Item = ([u8; HEADER_LEN], usize)> + use<> {
        let Self { stream, len, max_payload, ends_stream, .. } = *self;
        let count = self.frame_count();
        (0..count).map(move |place| {
            let len = max_payload.min(len - place * max_payload);
            let flags = if ends_stream && place + 1 == count { flag::END_STREAM } else { 0 };
            (frame::header(kind::DATA, flags, stream, len), len)
        })
    }

    fn frame_count(&self) -> usize {
        match self.len {
            0 => usize::from(self.ends_stream),
            len if len <= self.max_payload => 1,
            len => len.div_ceil(self.max_payload),
        }
    }
}

impl<T> Connection<T> {
    /// Appends a response's header block: the status, then what `fields` appends by way of
    /// [`hpack`]. A status below 200 may precede the final one.
    ///
    /// With `ends_stream` there is no body, and what was attached to the stream is returned.
    pub fn respond(
        &mut self,
        stream: StreamId,
        status: u16,
        ends_stream: bool,
        out: &mut Vec<u8>,
        fields: impl FnOnce(&mut Vec<u8>),
    ) -> Option<T> {
        self.send_block(stream, ends_stream, out, |out| {
            hpack::encode_status(status, out);
            fields(out);
        })
    }

    /// Ends a reply with the trailers that `fields` appends. All that was offered must have been
    /// committed, and none of it as the last. Returns what was attached to the stream.
    pub fn send_trailers(
        &mut self,
        stream: StreamId,
        out: &mut Vec<u8>,
        fields: impl FnOnce(&mut Vec<u8>),
    ) -> Option<T> {
        self.send_block(stream, true, out, fields)
    }

    fn send_block(
        &mut self,
        stream: StreamId,
        ends_stream: bool,
        out: &mut Vec<u8>,
        fields: impl FnOnce(&mut Vec<u8>),
    ) -> Option<T> {
        let index = self.streams.position(stream)?;
        if self.phase == Phase::Failed || !self.streams.0[index].is_replying() {
            return None;
        }
        let start = out.len();
        out.extend_from_slice(&[0; HEADER_LEN]);
        self.peer.table.confirm(out);
        fields(out);
        let flags = if ends_stream { flag::END_STREAM } else { 0 };
        frame_block(stream, flags, self.peer.max_payload, start, out);
        self.meter.earn(1);
        if ends_stream { self.finish_reply(index, out) } else { None }
    }

    /// Says that `len` more bytes of the stream's body are ready, and whether they are the last.
    pub fn offer(&mut self, stream: StreamId, len: u64, last: bool) {
        let Some(stream) = self.streams.get(stream) else { return };
        if stream.reply != Reply::Growing {
            return;
        }
        if stream.offered == 0 {
            self.ticket += 1;
            stream.ticket = self.ticket;
        }
        stream.offered += len;
        if last {
            stream.reply = Reply::Ending;
        }
    }

    /// Passes a stream over until it is [resumed](Self::resume), as while a disk is read for it.
    pub fn pause(&mut self, stream: StreamId) {
        self.streams.get(stream).into_iter().for_each(|stream| stream.paused = true);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, stream: StreamId) {
        self.streams.get(stream).into_iter().for_each(|stream| stream.paused = false);
    }

    /// Chooses what to send next, at most `budget` bytes, with the state attached to that stream.
    /// Nothing changes until the run is [committed](Self::commit), so the caller may shorten it, or
    /// pause or reset the stream instead.
    ///
    /// # Panics
    ///
    /// If a body was offered on a stream with nothing attached.
    pub fn schedule(&mut self, budget: usize) -> Option<(Run, &mut T)> {
        let shared = self.send.available().min(budget);
        let index = match self.sent_by_priority {
            _ if self.phase == Phase::Failed => None,
            ..STARVATION_BYTES => self.streams.most_urgent(shared > 0),
            _ => self.streams.longest_waiting(shared > 0),
        }?;
        let stream = &mut self.streams.0[index];
        let max_payload = self.peer.max_payload.min(LONGEST_PAYLOAD);
        let allowed = shared.min(stream.send.available()).min(TURN.max(max_payload));
        let len = stream.offered.min(allowed as u64);
        let ends_stream = stream.reply == Reply::Ending && len == stream.offered;
        let run = Run { index, stream: stream.id, len: len as usize, max_payload, ends_stream };
        Some((run, stream.state.as_mut().expect("a stream with a body has state attached")))
    }

    /// Records that the frames of the run just scheduled were queued. If that ended the reply, what
    /// was attached to the stream is returned.
    pub fn commit(&mut self, run: Run, out: &mut Vec<u8>) -> Option<T> {
        let stream = &mut self.streams.0[run.index];
        assert_eq!(stream.id, run.stream, "nothing may come between schedule and commit");
        stream.offered -= run.len as u64;
        stream.send.spend(run.len);
        self.send.spend(run.len);
        self.ticket += 1;
        stream.ticket = self.ticket;
        self.sent_by_priority = match self.sent_by_priority {
            sent @ ..STARVATION_BYTES => sent + run.len,
            _ => 0,
        };
        // A client may answer each part of a long frame as it would a short one.
        self.meter.earn(run.len.div_ceil(frame::DEFAULT_MAX_PAYLOAD));
        if run.ends_stream { self.finish_reply(run.index, out) } else { None }
    }

    fn finish_reply(&mut self, index: usize, out: &mut Vec<u8>) -> Option<T> {
        let stream = &mut self.streams.0[index];
        if !stream.request_open {
            return self.remove(index, out);
        }
        if let Some(increment @ 1..) = LAST_WINDOW.checked_sub(stream.receive.open) {
            stream.receive.open = LAST_WINDOW;
            frame::write_window_update(stream.id, increment, out);
        }
        (stream.reply, stream.offered) = (Reply::Done, 0);
        let (state, held) = (stream.state.take(), std::mem::take(&mut stream.receive.held));
        self.release_shared(held, out);
        state
    }
}

/// Turns the block that follows a blank frame header at `start` into one or more frames.
pub(super) fn frame_block(
    stream: StreamId,
    flags: u8,
    max_payload: usize,
    start: usize,
    out: &mut Vec<u8>,
) {
    let block_start = start + HEADER_LEN;
    let len = out.len() - block_start;
    let flags = if len <= max_payload { flags | flag::END_HEADERS } else { flags };
    let header = frame::header(kind::HEADERS, flags, stream, len.min(max_payload));
    out[start..block_start].copy_from_slice(&header);
    if len > max_payload {
        let rest = out.split_off(block_start + max_payload);
        let mut fragments = rest.chunks(max_payload);
        while let Some(fragment) = fragments.next() {
            let flags = if fragments.len() == 0 { flag::END_HEADERS } else { 0 };
            frame::write(kind::CONTINUATION, flags, stream, fragment, out);
        }
    }
}
