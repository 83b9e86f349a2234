//! What a client would know about a connection, kept without any of the server's code.

use std::collections::BTreeMap;

use pagepass_http::Request;
use pagepass_http::http2::limits;

#[derive(Debug, Clone, PartialEq)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frame {
    pub fn to_bytes(&self) -> Vec<u8> {
        let (len, stream) = ((self.payload.len() as u32).to_be_bytes(), self.stream.to_be_bytes());
        [&len[1..], &[self.kind, self.flags], &stream, &self.payload].concat()
    }

    pub fn take(bytes: &mut &[u8]) -> Self {
        let header = bytes.split_off(..9).expect("a whole header");
        let payload = bytes.split_off(..number(&header[..3]) as usize).expect("a whole payload");
        let stream = number(&header[5..]) as u32;
        Self { kind: header[3], flags: header[4], stream, payload: payload.to_vec() }
    }

    /// The payload of `DATA` or `HEADERS` without padding and priority. Empty if it is malformed.
    fn content(&self) -> &[u8] {
        let padding = self.payload.first().filter(|_| self.flags & 8 != 0).map(|&len| len.into());
        let start = usize::from(padding.is_some())
            + if self.kind == 1 && self.flags & 0x20 != 0 { 5 } else { 0 };
        let end = self.payload.len().saturating_sub(padding.unwrap_or(0));
        self.payload.get(start..end).unwrap_or_default()
    }
}

fn number(bytes: &[u8]) -> i64 {
    bytes.iter().take(4).fold(0, |number, &byte| number << 8 | i64::from(byte))
}

pub fn body_len(stream: u32) -> usize {
    [10, 0, 300, 17_000, 70_000][stream as usize / 2 % 5]
}

pub fn body_byte(stream: u32) -> u8 {
    stream as u8
}

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Default)]
struct Stream {
    window: i64,
    request_ended: bool,
    announced: Option<u64>,
    uploaded: u64,
    answered: bool,
    downloaded: usize,
    reply_ended: bool,
}

pub struct Ledger {
    /// Accepted, and reset by neither side.
    streams: BTreeMap<u32, Stream>,
    newest: u32,
    window: i64,
    initial_window: i64,
    max_frame: usize,
    /// What the client may still upload on the connection.
    credit: i64,
    goaway: Option<u32>,
    /// The frame being answered. `None` for raw bytes, which the ledger does not follow.
    current: Option<Frame>,
    owed: Option<Frame>,
    block: Vec<u8>,
    block_ends_stream: bool,
    decoder: loona_hpack::Decoder<'static>,
    /// The block is whole and not decoded yet. That is slow, and needless if the server gives up.
    block_is_due: bool,
    fatal: bool,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            streams: BTreeMap::new(),
            newest: 0,
            window: 65_535,
            initial_window: 65_535,
            max_frame: 16_384,
            credit: 65_535,
            goaway: None,
            current: None,
            owed: None,
            block: Vec::new(),
            block_ends_stream: false,
            decoder: loona_hpack::Decoder::new(),
            block_is_due: false,
            fatal: false,
        }
    }
}

impl Ledger {
    /// Takes every frame at face value: after a bad one the server may send nothing but `GOAWAY`.
    pub fn client_sends(&mut self, frame: &Frame) {
        let is_ack = frame.flags & 1 != 0;
        match frame.kind {
            0 => self.credit -= frame.payload.len() as i64,
            1 | 9 => self.extend_block(frame),
            3 => drop(self.streams.remove(&frame.stream)),
            4 if !is_ack => {
                frame.payload.chunks_exact(6).for_each(|entry| self.apply_setting(entry));
                self.owed = Some(Frame { kind: 4, flags: 1, stream: 0, payload: Vec::new() });
            }
            6 if !is_ack => self.owed = Some(Frame { flags: 1, ..frame.clone() }),
            8 => {
                let increment = number(&frame.payload) & 0x7fff_ffff;
                match self.streams.get_mut(&frame.stream) {
                    Some(stream) => stream.window += increment,
                    None if frame.stream == 0 => self.window += increment,
                    None => {}
                }
            }
            _ => {}
        }
        self.current = Some(frame.clone());
    }

    fn extend_block(&mut self, frame: &Frame) {
        if frame.kind == 1 {
            (self.block, self.block_ends_stream) = (frame.content().to_vec(), frame.flags & 1 != 0);
        } else {
            self.block.extend(&frame.payload);
        }
        self.block_is_due = frame.flags & 4 != 0;
    }

    fn decode_block(&mut self) -> Option<Fields> {
        std::mem::take(&mut self.block_is_due).then(|| self.decoder.decode(&self.block).ok())?
    }

    fn apply_setting(&mut self, entry: &[u8]) {
        match (number(&entry[..2]), number(&entry[2..])) {
            (4, window) => {
                let change = window - std::mem::replace(&mut self.initial_window, window);
                self.streams.values_mut().for_each(|stream| stream.window += change);
            }
            (5, len) => self.max_frame = len as usize,
            _ => {}
        }
    }

    /// `request` is what the handler would see.
    pub fn server_accepts(&mut self, id: u32, request: &Request<'_>) {
        let Some(frame) = &self.current else { return };
        assert!(id == frame.stream && id % 2 == 1 && id > self.newest);
        assert!(self.goaway.is_none_or(|last| id <= last), "accepted after GOAWAY");
        self.newest = id;
        let fields = self.decode_block().expect("the block is valid HPACK");
        let announced = super::request::check(request, &fields);
        let (window, request_ended) = (self.initial_window, self.block_ends_stream);
        self.streams.insert(id, Stream { window, request_ended, announced, ..Stream::default() });
    }

    pub fn server_reads(&mut self, id: u32, bytes: &[u8], last: bool) {
        let Some(frame) = &self.current else { return };
        let sent = match frame.kind {
            0 => (frame.stream, frame.content(), frame.flags & 1 != 0),
            _ => (frame.stream, &[][..], self.block_ends_stream),
        };
        assert_eq!((id, bytes, last), sent);
        let stream = self.streams.get_mut(&id).expect("an open stream");
        assert!(!std::mem::replace(&mut stream.request_ended, last), "body after the end");
        stream.uploaded += bytes.len() as u64;
        let fits = |len| stream.uploaded == len || stream.uploaded < len && !last;
        assert!(stream.announced.is_none_or(fits), "the body contradicts its length");
    }

    pub fn server_sends(&mut self, frame: &Frame) {
        assert!(!self.fatal, "a frame after a fatal GOAWAY");
        assert!(frame.payload.len() <= self.max_frame.max(16_384));
        match frame.kind {
            0 | 1 => self.receive_reply(frame),
            3 => drop(self.streams.remove(&frame.stream)),
            4 | 6 if frame.flags == 1 => assert_eq!(self.owed.take().as_ref(), Some(frame)),
            4 | 6 => assert_eq!(frame.stream, 0),
            7 => {
                let last = number(&frame.payload) as u32;
                assert!(last >= self.newest && self.goaway.is_none_or(|earlier| last <= earlier));
                (self.goaway, self.fatal) = (Some(last), number(&frame.payload[4..]) != 0);
            }
            8 => {
                assert!(number(&frame.payload) > 0);
                self.credit += if frame.stream == 0 { number(&frame.payload) } else { 0 };
                assert!(self.credit <= limits::RECEIVE_WINDOW.into());
            }
            kind => panic!("a frame of kind {kind}"),
        }
    }

    fn receive_reply(&mut self, frame: &Frame) {
        let stream = self.streams.get_mut(&frame.stream).expect("a reply on an open stream");
        assert!(!stream.reply_ended);
        assert_eq!(std::mem::replace(&mut stream.answered, true), frame.kind == 0, "headers first");
        if frame.kind == 0 {
            let len = frame.payload.len();
            assert!(frame.payload == vec![body_byte(frame.stream); len]);
            stream.downloaded += len;
            stream.window -= len as i64;
            self.window -= len as i64;
            assert!(stream.window >= 0 && self.window >= 0, "a window was overrun");
        }
        stream.reply_ended = frame.flags & 1 != 0;
        assert_eq!(stream.reply_ended, stream.downloaded == body_len(frame.stream));
    }

    /// The server has done all that it will for the current frame.
    pub fn settle(&mut self, failed: bool) {
        assert_eq!(failed, self.fatal, "an error comes with a GOAWAY");
        self.current = None;
        if failed {
            return;
        }
        self.decode_block();
        assert_eq!(self.owed, None, "not acknowledged");
        assert!(self.credit >= 0 && self.window < 1 << 31);
        let unfinished = || self.streams.values().filter(|stream| !stream.reply_ended);
        assert!(unfinished().count() <= limits::STREAMS);
        for stream in unfinished().filter(|stream| stream.answered) {
            assert!(stream.window <= 0 || self.window <= 0, "stalled with open windows");
        }
    }
}
