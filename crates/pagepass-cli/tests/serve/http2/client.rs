//! An HTTP/2 client that sends exactly the frames that it is told to.

use std::collections::HashMap;
use std::io::Read;

use pagepass_http::http2::PREFACE;
use pagepass_http::http2::hpack::{Decoder, Effort, FieldList, encode_field};

use crate::support::{Client, Reply, Server};

pub use pagepass_testkit::http2::*;

/// A window that never gets in the way.
pub const WIDE: u32 = 1 << 30;

#[derive(Debug)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

impl Frame {
    /// The 32-bit number at `offset` of the payload.
    pub fn number(&self, offset: usize) -> u32 {
        u32::from_be_bytes(*self.payload[offset..].first_chunk().unwrap())
    }
}

pub fn encode(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let len = (payload.len() as u32).to_be_bytes();
    [&len[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// `fields` are written as in HTTP/1.
pub fn block(method: &str, path: &str, fields: &[&str]) -> Vec<u8> {
    let pseudo =
        [(":method", method), (":scheme", "http"), (":authority", "test"), (":path", path)];
    let fields = fields.iter().map(|field| field.split_once(": ").unwrap());
    let mut block = Vec::new();
    for (name, value) in pseudo.into_iter().chain(fields) {
        encode_field(name.as_bytes(), value.as_bytes(), Effort::Compact, &mut block);
    }
    block
}

pub struct Http2 {
    pub socket: Client,
    /// What has come so far on each stream.
    pub replies: HashMap<u32, Reply>,
    /// The streams that have ended well, in that order.
    pub ended: Vec<u32>,
    next_stream: u32,
    decoder: Decoder,
}

impl Http2 {
    pub fn connect(server: &Server) -> Self {
        Self::open(server.connect(), &[(INITIAL_WINDOW_SIZE, WIDE)])
    }

    /// Returns once the server has acknowledged the settings. The connection's window is wide.
    pub fn open(mut socket: Client, settings: &[(u16, u32)]) -> Self {
        socket.send(PREFACE);
        let (replies, ended, decoder) = Default::default();
        let mut client = Self { socket, replies, ended, next_stream: 1, decoder };
        client.set(settings);
        client.grant(0, WIDE);
        assert_eq!([(); 2].map(|()| client.until(SETTINGS).flags), [0, ACK]);
        client
    }

    pub fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.socket.send(encode(kind, flags, stream, payload));
    }

    pub fn set(&mut self, settings: &[(u16, u32)]) {
        let entry =
            |&(id, value): &(u16, u32)| [&id.to_be_bytes()[..], &value.to_be_bytes()].concat();
        self.send(SETTINGS, 0, 0, &settings.iter().flat_map(entry).collect::<Vec<_>>());
    }

    pub fn grant(&mut self, stream: u32, len: u32) {
        self.send(WINDOW_UPDATE, 0, stream, &len.to_be_bytes());
    }

    pub fn cancel(&mut self, stream: u32) {
        self.send(RST_STREAM, 0, stream, &8_u32.to_be_bytes());
    }

    /// Sends a request's head, and returns its stream.
    pub fn begin(&mut self, method: &str, path: &str, fields: &[&str], flags: u8) -> u32 {
        let (stream, block) = (self.next_stream, block(method, path, fields));
        self.next_stream += 2;
        let (mut fragments, mut first) = (block.chunks(16_384), Some((HEADERS, flags)));
        while let Some(fragment) = fragments.next() {
            let (kind, flags) = first.take().unwrap_or((CONTINUATION, 0));
            let last = if fragments.len() == 0 { END_HEADERS } else { 0 };
            self.send(kind, flags | last, stream, fragment);
        }
        stream
    }

    pub fn request(&mut self, path: &str, fields: &[&str]) -> u32 {
        self.begin("GET", path, fields, END_STREAM)
    }

    /// `body` must fit in one frame.
    pub fn ask(&mut self, method: &str, path: &str, fields: &[&str], body: &[u8]) -> Reply {
        let stream = self.begin(method, path, fields, if body.is_empty() { END_STREAM } else { 0 });
        if !body.is_empty() {
            self.send(DATA, END_STREAM, stream, body);
        }
        self.reply(stream)
    }

    pub fn get(&mut self, path: &str) -> Reply {
        self.ask("GET", path, &[], b"")
    }

    /// Reads until the stream has ended.
    pub fn reply(&mut self, stream: u32) -> Reply {
        while !self.ended.contains(&stream) {
            let frame = self.frame().expect("the connection ended");
            assert!((frame.kind, frame.stream) != (RST_STREAM, stream), "{frame:?}");
        }
        self.replies.remove(&stream).unwrap()
    }

    /// Reads up to the next frame of this kind.
    pub fn until(&mut self, kind: u8) -> Frame {
        let mut frames = std::iter::from_fn(|| self.frame());
        frames.find(|frame| frame.kind == kind).expect("the connection ended")
    }

    /// The body bytes that have come on a stream.
    pub fn received(&self, stream: u32) -> &[u8] {
        self.replies.get(&stream).map_or(&[], |reply| &reply.body)
    }

    /// Reads until the connection ends, and returns the frames.
    pub fn rest(&mut self) -> Vec<Frame> {
        std::iter::from_fn(|| self.frame()).collect()
    }

    /// `None` once the connection has ended, even inside a frame.
    pub fn frame(&mut self) -> Option<Frame> {
        let [l0, l1, l2, kind, flags, stream @ ..]: [u8; 9] = self.read(9)?.try_into().unwrap();
        let payload = self.read(u32::from_be_bytes([0, l0, l1, l2]) as usize)?;
        let stream = u32::from_be_bytes(stream);
        match kind {
            HEADERS => self.note_head(stream, &payload),
            DATA => self.replies.get_mut(&stream).unwrap().body.extend_from_slice(&payload),
            _ => {}
        }
        if matches!(kind, HEADERS | DATA) && flags & END_STREAM != 0 {
            self.ended.push(stream);
        }
        Some(Frame { kind, flags, stream, payload })
    }

    fn read(&mut self, len: usize) -> Option<Vec<u8>> {
        use std::io::ErrorKind::{ConnectionReset, UnexpectedEof};
        let mut bytes = vec![0; len];
        match self.socket.0.read_exact(&mut bytes) {
            Err(error) if matches!(error.kind(), UnexpectedEof | ConnectionReset) => None,
            result => result.map(|()| Some(bytes)).unwrap(),
        }
    }

    fn note_head(&mut self, stream: u32, block: &[u8]) {
        let mut list = FieldList::default();
        self.decoder.decode(block, usize::MAX, &mut list).unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut fields: Vec<_> =
            list.iter().map(|(name, value)| (text(name), text(value))).collect();
        let status = fields.remove(0).1.parse().unwrap();
        self.replies.insert(stream, Reply { status, fields, body: Vec::new() });
    }
}
