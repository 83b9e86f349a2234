//! The client's side of HTTP/2, for a gateway: one request after another on a connection.
//!
//! With one stream at a time, no client of the gateway can hold up another or be given its bytes,
//! and a caller that stops reading the socket is all the flow control that responses need.

use super::connection::{PartialBlock, PeerTable};
use super::flow::{INITIAL_WINDOW, SendWindow};
use super::frame::{self, BlockStart, DEFAULT_MAX_PAYLOAD, Data, Frame, flag, kind, setting};
use super::head::is_valid_field;
use super::hpack::{self, FieldList};
use super::send::frame_block;
use super::{ErrorCode, HEADER_LEN, PREFACE, StreamId, Violation, limits};
use crate::{Status, field, response};

/// What the server may send ahead. It is given back when half is used.
const WINDOW: u32 = 16 << 20;
const LAST_STREAM: StreamId = i32::MAX as StreamId;

/// One connection to a server. Send what its calls append to `out`, in that order.
#[derive(Debug)]
pub struct Client {
    decoder: hpack::Decoder,
    block: Option<PartialBlock>,
    has_settings: bool,
    is_going_away: bool,
    table: PeerTable,
    initial_window: i32,
    window: SendWindow,
    /// Received on the connection since its window was last given back.
    used: u32,
    /// The latest request's, or 0.
    id: StreamId,
    /// `None` once its response has ended.
    stream: Option<Stream>,
}

#[derive(Debug)]
struct Stream {
    window: SendWindow,
    used: u32,
    answers_head: bool,
    has_head: bool,
    /// What is left of the response's `content-length`.
    expected: Option<u64>,
}

/// Part of a response.
#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// A head, whose fields are in the list after `:status`. Below 200, another follows.
    Head {
        /// Never 101.
        status: Status,
        /// A body of another length is an error.
        content_length: Option<u64>,
        /// Whether the response ends here.
        last: bool,
    },
    /// Part of the body.
    Body {
        /// May be empty.
        bytes: &'a [u8],
        /// Whether the response ends here.
        last: bool,
    },
    /// The end of the response, with fields in the list.
    Trailers,
}

/// Why there will be no more of the response. The connection must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The server promises that it has not acted on the request.
    Refused,
    /// It gave up, with this code.
    Reset(u32),
    /// Its frames are right, but are not a response (RFC 9113, section 8.1.1).
    Malformed,
    /// Its frames are wrong.
    Violation(Violation),
}

impl From<Violation> for Error {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

type Outcome<'a> = Result<Option<Event<'a>>, Error>;

impl Client {
    /// Starts a connection, and appends the client's preface to `out`.
    pub fn new(out: &mut Vec<u8>) -> Self {
        out.extend_from_slice(PREFACE);
        let settings = [
            (setting::ENABLE_PUSH, 0),
            (setting::INITIAL_WINDOW_SIZE, WINDOW as usize),
            (setting::MAX_HEADER_LIST_SIZE, response::MAX_HEAD),
        ];
        frame::write_settings(&settings, out);
        frame::write_window_update(0, WINDOW - INITIAL_WINDOW as u32, out);
        Self {
            decoder: hpack::Decoder::default(),
            block: None,
            has_settings: false,
            is_going_away: false,
            table: PeerTable::Untouched,
            initial_window: INITIAL_WINDOW,
            window: SendWindow(INITIAL_WINDOW),
            used: 0,
            id: 0,
            stream: None,
        }
    }

    /// Whether a request may be sent, provided that the last one was sent whole.
    pub fn is_ready(&self) -> bool {
        self.stream.is_none() && !self.is_going_away && self.id < LAST_STREAM
    }

    /// Appends a request's head, of the fields that `fields` appends by way of [`hpack`].
    pub fn request(
        &mut self,
        is_head: bool,
        has_body: bool,
        out: &mut Vec<u8>,
        fields: impl FnOnce(&mut Vec<u8>),
    ) {
        self.id = (self.id + 1) | 1;
        let (window, answers_head) = (SendWindow(self.initial_window), is_head);
        self.stream =
            Some(Stream { window, used: 0, answers_head, has_head: false, expected: None });
        let start = out.len();
        out.extend_from_slice(&[0; HEADER_LEN]);
        self.table.confirm(out);
        fields(out);
        let flags = if has_body { 0 } else { flag::END_STREAM };
        frame_block(self.id, flags, DEFAULT_MAX_PAYLOAD, start, out);
    }

    /// Appends the header of a frame for some of the `len` bytes of body that are ready, and returns
    /// how many must follow it. `None` while the windows are shut. `last` is whether no more come.
    pub fn frame_body(&mut self, len: u64, last: bool, out: &mut Vec<u8>) -> Option<usize> {
        let stream = self.stream.as_mut()?;
        let room = self.window.available().min(stream.window.available()).min(DEFAULT_MAX_PAYLOAD);
        let taken = len.min(room as u64) as usize;
        let ends = last && taken as u64 == len;
        (taken > 0 || ends).then(|| {
            self.window.spend(taken);
            stream.window.spend(taken);
            let flags = if ends { flag::END_STREAM } else { 0 };
            out.extend_from_slice(&frame::header(kind::DATA, flags, self.id, taken));
            taken
        })
    }

    /// Takes frames off the front of `input` up to the next event. `None` means that what is left
    /// is less than a frame.
    pub fn receive<'a>(
        &mut self,
        input: &mut &'a [u8],
        fields: &mut FieldList,
        out: &mut Vec<u8>,
    ) -> Outcome<'a> {
        if !self.has_settings && input.get(3).is_some_and(|&kind| kind != kind::SETTINGS) {
            return Err(Violation::BadPreface.into());
        }
        while let Some(frame) = Frame::take(input)? {
            if let Some(event) = self.on_frame(frame, fields, out)? {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    fn on_frame<'a>(
        &mut self,
        frame: Frame<'a>,
        fields: &mut FieldList,
        out: &mut Vec<u8>,
    ) -> Outcome<'a> {
        let (mut block, fragment, is_whole) = match (self.block.take(), frame) {
            (Some(block), Frame::Continuation { stream, fragment, end_headers })
                if stream == block.start.stream =>
            {
                (block, fragment, end_headers)
            }
            (Some(_), _) => return Err(Violation::InterruptedBlock.into()),
            (None, Frame::Headers { start, fragment, end_headers: true }) => {
                return self.on_block(start, fragment, fields);
            }
            (None, Frame::Headers { start, fragment, .. }) => {
                (PartialBlock { start, bytes: Vec::new(), continuations: 0 }, fragment, false)
            }
            (None, Frame::Data(data)) => return self.on_data(data, out),
            (None, frame) => return self.on_control(frame, out).map(|()| None),
        };
        block.bytes.extend_from_slice(fragment);
        block.continuations += 1;
        if block.continuations > limits::CONTINUATIONS || block.bytes.len() > response::MAX_HEAD {
            return Err(Violation::BlockTooLarge.into());
        } else if is_whole {
            return self.on_block(block.start, &block.bytes, fields);
        }
        self.block = Some(block);
        Ok(None)
    }

    fn on_control(&mut self, frame: Frame<'_>, out: &mut Vec<u8>) -> Result<(), Error> {
        let open = self.stream.as_mut();
        match frame {
            Frame::Continuation { .. } => return Err(Violation::StrayContinuation.into()),
            Frame::Settings { entries } => {
                for &[id0, id1, value @ ..] in entries {
                    self.apply_setting(u16::from_be_bytes([id0, id1]), u32::from_be_bytes(value))?;
                }
                self.has_settings = true;
                frame::write(kind::SETTINGS, flag::ACK, 0, &[], out);
            }
            Frame::Ping { payload, is_ack: false } => {
                frame::write(kind::PING, flag::ACK, 0, &payload, out);
            }
            Frame::WindowUpdate { stream, increment } => {
                let own = open.filter(|_| stream == self.id).map(|open| &mut open.window);
                if let Some(window) = own.or((stream == 0).then_some(&mut self.window)) {
                    window.adjust(increment as i32).ok_or(Violation::WindowOverflow)?;
                }
            }
            Frame::Reset { stream, code } if stream == self.id && open.is_some() => {
                let is_refused = code == ErrorCode::RefusedStream as u32;
                return Err(if is_refused { Error::Refused } else { Error::Reset(code) });
            }
            Frame::GoAway { last } if last < self.id && open.is_some() => {
                return Err(Error::Refused);
            }
            Frame::GoAway { .. } => self.is_going_away = true,
            _ => {}
        }
        Ok(())
    }

    fn apply_setting(&mut self, id: u16, value: u32) -> Result<(), Violation> {
        match (id, value as usize) {
            (setting::HEADER_TABLE_SIZE, ..hpack::TABLE_SIZE)
                if self.table == PeerTable::Untouched =>
            {
                self.table = PeerTable::Shrunk;
            }
            (setting::MAX_CONCURRENT_STREAMS, 0) => self.is_going_away = true,
            (setting::INITIAL_WINDOW_SIZE, _) => {
                let window = i32::try_from(value).map_err(|_| Violation::WindowOverflow)?;
                let change = window - std::mem::replace(&mut self.initial_window, window);
                if let Some(stream) = &mut self.stream {
                    stream.window.adjust(change).ok_or(Violation::WindowOverflow)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn on_block<'a>(
        &mut self,
        start: BlockStart,
        block: &[u8],
        list: &mut FieldList,
    ) -> Outcome<'a> {
        self.decoder.decode(block, response::MAX_HEAD, list).map_err(Violation::Hpack)?;
        let stream = self.stream.as_mut().filter(|_| start.stream == self.id);
        let (stream, last) = (stream.ok_or(Violation::IdleStream)?, start.end_stream);
        let mut fields = list.iter();
        let status = if stream.has_head { None } else { Some(status_of(fields.next())?) };
        let mut content_length = None;
        for (name, value) in fields {
            let is_length = name == b"content-length";
            let len = is_length.then(|| field::number(value)).flatten();
            let is_wrong = is_length && len.is_none_or(|len| content_length.replace(len).is_some());
            if is_wrong || !is_valid_field(name, value) {
                return Err(Error::Malformed);
            }
        }
        let event = match status {
            None if last => Event::Trailers,
            Some(status @ Status(..200)) if !last => Event::Head { status, content_length, last },
            Some(status @ Status(200..)) => {
                let has_body = status.has_content() && !stream.answers_head;
                stream.has_head = true;
                stream.expected = if has_body { content_length } else { Some(0) };
                Event::Head { status, content_length, last }
            }
            _ => return Err(Error::Malformed),
        };
        self.end_if(last).map(|()| Some(event))
    }

    fn on_data<'a>(&mut self, data: Data<'a>, out: &mut Vec<u8>) -> Outcome<'a> {
        let Data { stream: id, bytes, padded_len, end_stream: last } = data;
        let stream = self.stream.as_mut().filter(|_| id == self.id).ok_or(Violation::IdleStream)?;
        let left = stream.expected.map(|expected| expected.checked_sub(bytes.len() as u64));
        if !stream.has_head || left == Some(None) {
            return Err(Error::Malformed);
        }
        stream.expected = left.flatten();
        for (id, used) in [(0, &mut self.used), (id, &mut stream.used)] {
            *used += padded_len;
            if *used >= WINDOW / 2 && !(last && id != 0) {
                frame::write_window_update(id, std::mem::take(used), out);
            }
        }
        self.end_if(last).map(|()| Some(Event::Body { bytes, last }))
    }

    fn end_if(&mut self, last: bool) -> Result<(), Error> {
        match self.stream.take_if(|_| last).and_then(|stream| stream.expected) {
            Some(1..) => Err(Error::Malformed),
            _ => Ok(()),
        }
    }
}

fn status_of(first: Option<(&[u8], &[u8])>) -> Result<Status, Error> {
    let digits = first.filter(|(name, value)| *name == b":status" && value.len() == 3);
    match digits.and_then(|(_, digits)| field::number(digits)) {
        Some(code @ (100 | 102..)) => Ok(Status(code as u16)),
        _ => Err(Error::Malformed),
    }
}
