//! A connection's state, and its life from the first `SETTINGS` to the last `GOAWAY`. What comes in
//! is handled in `receive`, and what goes out in `send`.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::flow::{INITIAL_WINDOW, ReceiveWindow, SendWindow};
use super::frame::{self, BlockStart, DEFAULT_MAX_PAYLOAD, kind, setting};
use super::limits::{self, Meter};
use super::priority::Priority;
use super::stream::{Stream, Streams};
use super::{ErrorCode, StreamId, hpack};

/// The server's side of one connection. `T` is what the caller keeps for each stream.
///
/// A call that names a stream which has gone meanwhile does nothing.
#[derive(Debug)]
pub struct Connection<T> {
    pub(super) expecting: Expecting,
    pub(super) phase: Phase,
    pub(super) decoder: hpack::Decoder,
    pub(super) streams: Streams<T>,
    pub(super) history: History,
    /// A `PRIORITY_UPDATE` that overtook its request. Only the latest is kept.
    pub(super) early_priority: Option<(StreamId, Priority)>,
    pub(super) send: SendWindow,
    pub(super) receive: ReceiveWindow,
    pub(super) peer: PeerSettings,
    pub(super) meter: Meter,
    /// The last place in line that was handed out.
    pub(super) ticket: u64,
    /// Body bytes sent by priority since a turn last went to the stream that had waited longest.
    pub(super) sent_by_priority: usize,
}

#[derive(Debug)]
pub(super) enum Expecting {
    Preface,
    FirstSettings,
    AnyFrame,
    Continuation(Box<PartialBlock>),
}

#[derive(Debug)]
pub(super) struct PartialBlock {
    pub start: BlockStart,
    pub bytes: Vec<u8>,
    pub continuations: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// The client was told to open no more streams, and those in flight are still accepted.
    Warned,
    /// Streams after `last` are ignored.
    Closing {
        last: StreamId,
    },
    Failed,
}

#[derive(Debug)]
pub(super) struct PeerSettings {
    pub initial_window: i32,
    pub max_payload: usize,
    pub table: PeerTable,
}

/// We never use the client's dynamic table. But if the client shrinks it, the next block must
/// confirm that (RFC 7541, section 4.2); confirming a size of zero settles it for good.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum PeerTable {
    Untouched,
    Shrunk,
    Emptied,
}

impl PeerTable {
    /// Appends what must open the next block.
    pub fn confirm(&mut self, out: &mut Vec<u8>) {
        if *self == Self::Shrunk {
            *self = Self::Emptied;
            out.push(0x20);
        }
    }
}

/// Enough about streams that are gone to judge a frame which names one.
#[derive(Debug, Default)]
pub(super) struct History {
    /// The highest stream that the client has opened.
    pub newest: StreamId,
    /// The numbers that it last jumped over.
    pub skipped: Range<StreamId>,
    /// The latest streams that we reset while the client could still be sending on them.
    pub reset: VecDeque<StreamId>,
}

/// Room for streams, which one worker's connections pass among themselves, so that a request does
/// not allocate and an idle connection holds none.
#[derive(Debug)]
pub struct Spare<T>(Vec<VecDeque<Stream<T>>>);

impl<T> Default for Spare<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

/// The `PING` whose answer shows that the client has seen the first `GOAWAY`.
pub(super) const DRAIN_PING: [u8; 8] = *b"draining";

impl<T> Connection<T> {
    /// Starts a connection, and appends the server's preface to `out`.
    pub fn new(now: Instant, out: &mut Vec<u8>) -> Self {
        let settings = [
            (setting::MAX_CONCURRENT_STREAMS, limits::STREAMS),
            (setting::MAX_HEADER_LIST_SIZE, limits::HEADER_LIST),
            (setting::NO_RFC7540_PRIORITIES, 1),
        ];
        frame::write_settings(&settings, out);
        Self {
            expecting: Expecting::Preface,
            phase: Phase::Open,
            decoder: hpack::Decoder::default(),
            streams: Streams(VecDeque::new()),
            history: History::default(),
            early_priority: None,
            send: SendWindow(INITIAL_WINDOW),
            receive: ReceiveWindow::INITIAL,
            peer: PeerSettings {
                initial_window: INITIAL_WINDOW,
                max_payload: DEFAULT_MAX_PAYLOAD,
                table: PeerTable::Untouched,
            },
            meter: Meter::new(now),
            ticket: 0,
            sent_by_priority: 0,
        }
    }

    /// Keeps `state` with the stream. It comes back when the reply ends or the stream is reset.
    pub fn attach(&mut self, stream: StreamId, state: T) {
        if let Some(stream) = self.streams.get(stream).filter(|stream| stream.is_replying()) {
            stream.state = Some(state);
        }
    }

    /// What was attached to the stream.
    pub fn state(&mut self, stream: StreamId) -> Option<&mut T> {
        self.streams.get(stream)?.state.as_mut()
    }

    /// What is attached to each stream.
    pub fn states(&mut self) -> impl Iterator<Item = &mut T> {
        self.streams.0.iter_mut().filter_map(|stream| stream.state.as_mut())
    }

    /// Ends the connection, and yields what was attached to each unfinished stream.
    pub fn abandon(&mut self) -> impl Iterator<Item = T> {
        self.phase = Phase::Failed;
        self.streams.0.drain(..).filter_map(|stream| stream.state)
    }

    /// Whether no request awaits any part of its reply.
    pub fn is_idle(&self) -> bool {
        !self.streams.0.iter().any(Stream::is_replying)
    }

    /// How many streams are open.
    pub fn open_streams(&self) -> usize {
        self.streams.0.len()
    }

    /// Whether the client has begun something that it must finish soon: the preface, or a block.
    pub fn is_mid_head(&self) -> bool {
        !matches!(self.expecting, Expecting::AnyFrame)
    }

    /// Whether the connection should be closed once its output has left.
    pub fn is_finished(&self) -> bool {
        match self.phase {
            Phase::Open | Phase::Warned => false,
            Phase::Closing { .. } => self.is_idle(),
            Phase::Failed => true,
        }
    }

    /// Begins a shutdown that loses no request (RFC 9113, section 6.8): the client is told to open
    /// no more streams, and a round trip later the connection [closes](Self::close). Call that
    /// yourself if the client does not answer.
    pub fn drain(&mut self, out: &mut Vec<u8>) {
        if self.phase == Phase::Open {
            self.phase = Phase::Warned;
            frame::write_goaway(i32::MAX as StreamId, ErrorCode::NoError, "", out);
            frame::write(kind::PING, 0, 0, &DRAIN_PING, out);
        }
    }

    /// Tells the client which of its streams will still be answered, and ignores later ones.
    pub fn close(&mut self, out: &mut Vec<u8>) {
        if matches!(self.phase, Phase::Open | Phase::Warned) {
            self.phase = Phase::Closing { last: self.history.newest };
            frame::write_goaway(self.history.newest, ErrorCode::NoError, "", out);
        }
    }

    /// Takes room for streams from `spare`, if the connection has none.
    pub fn borrow_room(&mut self, spare: &mut Spare<T>) {
        if self.streams.0.capacity() == 0 {
            self.streams.0 = spare.0.pop().unwrap_or_default();
        }
    }

    /// Gives that room back, if no stream is open.
    pub fn return_room(&mut self, spare: &mut Spare<T>) {
        /// As many as a busy worker has connections that go idle and wake again within a turn.
        const KEPT: usize = 64;
        if self.streams.0.is_empty() && self.streams.0.capacity() > 0 {
            let room = std::mem::take(&mut self.streams.0);
            if spare.0.len() < KEPT {
                spare.0.push(room);
            }
        }
    }

    /// Ends a stream at once, and returns what was attached to it.
    pub fn reset(&mut self, stream: StreamId, code: ErrorCode, out: &mut Vec<u8>) -> Option<T> {
        let index = self.streams.position(stream)?;
        self.write_reset(stream, code, self.streams.0[index].request_open, out);
        self.remove(index, out)
    }

    pub(super) fn write_reset(
        &mut self,
        stream: StreamId,
        code: ErrorCode,
        request_open: bool,
        out: &mut Vec<u8>,
    ) {
        frame::write_reset(stream, code, out);
        if request_open {
            if self.history.reset.len() == limits::STREAMS {
                self.history.reset.pop_front();
            }
            self.history.reset.push_back(stream);
        }
    }

    pub(super) fn remove(&mut self, index: usize, out: &mut Vec<u8>) -> Option<T> {
        let stream = self.streams.0.remove(index)?;
        self.release_shared(stream.receive.held, out);
        stream.state
    }

    /// Says that `len` bytes of the stream's request body are consumed, so the client may send more.
    pub fn release(&mut self, stream: StreamId, len: usize, out: &mut Vec<u8>) {
        let Some(stream) = self.streams.get(stream) else { return };
        let len = len.min(stream.receive.held as usize) as u32;
        if let Some(increment) = stream.receive.release(len).filter(|_| stream.request_open) {
            frame::write_window_update(stream.id, increment, out);
        }
        self.release_shared(len, out);
    }

    /// Releases bytes from the connection's window alone.
    pub(super) fn release_shared(&mut self, len: u32, out: &mut Vec<u8>) {
        if let Some(increment) = self.receive.release(len) {
            frame::write_window_update(0, increment, out);
        }
    }
}
