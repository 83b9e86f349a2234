//! Frames from the client. Those about the whole connection are handled here, and those that make
//! up a request in `request`.

mod request;

use std::time::Instant;

use super::connection::{Connection, DRAIN_PING, Expecting, PeerTable, Phase};
use super::frame::{self, Frame, flag, kind, setting};
use super::limits::{self, Cost};
use super::priority::Priority;
use super::{ErrorCode, Head, PREFACE, StreamId, Violation, hpack};

/// What the caller must act on.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a, T> {
    /// A new request, which is now in the [`Head`].
    Request {
        /// The stream to answer on.
        stream: StreamId,
        /// Whether [`Event::Body`] will follow.
        has_body: bool,
    },
    /// Part of a request's body. [Release](Connection::release) it when it is consumed.
    Body {
        /// The request's stream.
        stream: StreamId,
        /// Empty only at the end.
        bytes: &'a [u8],
        /// Whether the body is now whole, and as long as was announced.
        last: bool,
    },
    /// A stream was reset before its reply ended. This was attached to it.
    Reset(T),
}

type Outcome<'a, T> = Result<Option<Event<'a, T>>, Violation>;

/// What handling a frame needs besides the connection.
struct Context<'a> {
    head: &'a mut Head,
    now: Instant,
    out: &'a mut Vec<u8>,
}

impl<T> Connection<T> {
    /// Takes frames off the front of `input` up to the next event. `None` means that what is left,
    /// if anything, is less than a frame. Answers to control frames are appended to `out`.
    ///
    /// # Errors
    ///
    /// The connection is then [finished](Self::is_finished), and `out` ends with the `GOAWAY` that
    /// says why. Later input is discarded.
    pub fn receive<'a>(
        &mut self,
        input: &mut &'a [u8],
        head: &mut Head,
        now: Instant,
        out: &mut Vec<u8>,
    ) -> Result<Option<Event<'a, T>>, Violation> {
        if self.phase == Phase::Failed {
            *input = &[];
            return Ok(None);
        }
        self.next_event(input, &mut Context { head, now, out }).inspect_err(|violation| {
            let last = match self.phase {
                Phase::Closing { last } => last,
                _ => self.history.newest,
            };
            let (code, reason) = violation.describe();
            frame::write_goaway(last, code, reason, out);
            self.phase = Phase::Failed;
        })
    }

    fn next_event<'a>(&mut self, input: &mut &'a [u8], cx: &mut Context<'_>) -> Outcome<'a, T> {
        if let Expecting::Preface = self.expecting {
            match input.strip_prefix(PREFACE) {
                Some(rest) => (*input, self.expecting) = (rest, Expecting::FirstSettings),
                None if PREFACE.starts_with(input) => return Ok(None),
                None => return Err(Violation::BadPreface),
            }
        }
        while let Some(frame) = Frame::take(input)? {
            if let Some(event) = self.on_frame(frame, cx)? {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn on_frame<'a>(&mut self, frame: Frame<'a>, cx: &mut Context<'_>) -> Outcome<'a, T> {
        match (&self.expecting, &frame) {
            (Expecting::AnyFrame, _) | (Expecting::Continuation(_), Frame::Continuation { .. }) => {
            }
            (Expecting::Continuation(_), _) => return Err(Violation::InterruptedBlock),
            (_, Frame::Settings { .. }) => self.expecting = Expecting::AnyFrame,
            _ => return Err(Violation::BadPreface),
        }
        match frame {
            Frame::Data(data) => return self.on_data(data, cx),
            Frame::Headers { start, fragment, end_headers } => {
                return self.on_headers(start, fragment, end_headers, cx);
            }
            Frame::Continuation { stream, fragment, end_headers } => {
                return self.on_continuation(stream, fragment, end_headers, cx);
            }
            Frame::Reset { stream, .. } => return self.on_reset(stream, cx),
            Frame::WindowUpdate { stream, increment } => {
                return self.on_window_update(stream, increment, cx);
            }
            Frame::Settings { entries } => self.on_settings(entries, cx)?,
            Frame::Ping { payload, is_ack } => self.on_ping(payload, is_ack, cx)?,
            Frame::PriorityUpdate { stream, field } => self.on_priority(stream, field, cx)?,
            // Our settings take nothing away, so it does not matter when they are acknowledged.
            Frame::SettingsAck | Frame::GoAway { .. } | Frame::Ignored => {
                self.meter.charge(Cost::Empty, cx.now)?;
            }
        }
        Ok(None)
    }

    fn on_settings(&mut self, entries: &[[u8; 6]], cx: &mut Context<'_>) -> Result<(), Violation> {
        self.meter.charge(Cost::Settings, cx.now)?;
        if entries.len() > limits::SETTINGS_ENTRIES {
            return Err(Violation::TooManySettings);
        }
        for &[id0, id1, value @ ..] in entries {
            self.apply_setting(u16::from_be_bytes([id0, id1]), u32::from_be_bytes(value))?;
        }
        frame::write(kind::SETTINGS, flag::ACK, 0, &[], cx.out);
        Ok(())
    }

    fn apply_setting(&mut self, id: u16, value: u32) -> Result<(), Violation> {
        match (id, value as usize) {
            (setting::HEADER_TABLE_SIZE, ..hpack::TABLE_SIZE)
                if self.peer.table == PeerTable::Untouched =>
            {
                self.peer.table = PeerTable::Shrunk;
            }
            (setting::INITIAL_WINDOW_SIZE, _) => {
                let window = i32::try_from(value).map_err(|_| Violation::WindowOverflow)?;
                let change = window - std::mem::replace(&mut self.peer.initial_window, window);
                for stream in &mut self.streams.0 {
                    stream.send.adjust(change).ok_or(Violation::WindowOverflow)?;
                }
            }
            (setting::MAX_FRAME_SIZE, len @ frame::DEFAULT_MAX_PAYLOAD..0x100_0000) => {
                self.peer.max_payload = len;
            }
            (setting::MAX_FRAME_SIZE, _)
            | (setting::ENABLE_PUSH | setting::NO_RFC7540_PRIORITIES, 2..) => {
                return Err(Violation::BadSetting);
            }
            _ => {}
        }
        Ok(())
    }

    fn on_ping(
        &mut self,
        payload: [u8; 8],
        is_ack: bool,
        cx: &mut Context<'_>,
    ) -> Result<(), Violation> {
        self.meter.charge(Cost::Ping, cx.now)?;
        if !is_ack {
            frame::write(kind::PING, flag::ACK, 0, &payload, cx.out);
        } else if payload == DRAIN_PING && self.phase == Phase::Warned {
            self.close(cx.out);
        }
        Ok(())
    }

    fn on_priority(
        &mut self,
        id: StreamId,
        field: &[u8],
        cx: &mut Context<'_>,
    ) -> Result<(), Violation> {
        self.meter.charge(Cost::Empty, cx.now)?;
        match self.streams.get(id) {
            Some(stream) => stream.priority = Priority::DEFAULT.updated(field),
            None if id.is_multiple_of(2) => return Err(Violation::WrongStream),
            None if id > self.history.newest => {
                self.early_priority = Some((id, Priority::DEFAULT.updated(field)));
            }
            None => {}
        }
        Ok(())
    }

    fn on_window_update<'a>(
        &mut self,
        id: StreamId,
        increment: u32,
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        self.meter.charge(Cost::Empty, cx.now)?;
        if id == 0 {
            if increment == 0 {
                return Err(Violation::ZeroIncrement);
            }
            self.send.adjust(increment as i32).ok_or(Violation::WindowOverflow)?;
            return Ok(None);
        }
        let Some(index) = self.locate(id)? else { return Ok(None) };
        match self.streams.0[index].send.adjust(increment as i32) {
            _ if increment == 0 => self.stream_error(id, ErrorCode::Protocol, cx),
            None => self.stream_error(id, ErrorCode::FlowControl, cx),
            Some(()) => Ok(None),
        }
    }

    fn on_reset<'a>(&mut self, id: StreamId, cx: &mut Context<'_>) -> Outcome<'a, T> {
        let index = self.locate(id)?;
        let wastes_work = index.is_some_and(|index| self.streams.0[index].is_replying());
        self.meter.charge(if wastes_work { Cost::Reset } else { Cost::Empty }, cx.now)?;
        Ok(index.and_then(|index| self.remove(index, cx.out)).map(Event::Reset))
    }

    /// The position of a stream that a frame names, or `None` if it is closed.
    fn locate(&self, id: StreamId) -> Result<Option<usize>, Violation> {
        if id.is_multiple_of(2) || id > self.history.newest {
            return Err(Violation::IdleStream);
        }
        Ok(self.streams.position(id))
    }

    /// Resets an open stream for a fault of the client's. That counts like a reset of its own, or it
    /// could get around the limit by making us do the resetting.
    fn stream_error<'a>(
        &mut self,
        id: StreamId,
        code: ErrorCode,
        cx: &mut Context<'_>,
    ) -> Outcome<'a, T> {
        self.meter.charge(Cost::Reset, cx.now)?;
        Ok(self.reset(id, code, cx.out).map(Event::Reset))
    }
}
