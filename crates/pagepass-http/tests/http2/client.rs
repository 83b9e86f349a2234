//! A scripted client joined to a connection. Its HPACK is an independent implementation.

use std::time::Instant;

use pagepass_http::http2::{Connection, Event, HEADER_LEN, Head, PREFACE, StreamId, Violation};

pub use pagepass_testkit::http2::*;

pub const GET: [(&str, &str); 4] =
    [(":method", "GET"), (":scheme", "http"), (":path", "/"), (":authority", "a")];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: StreamId,
    pub payload: Vec<u8>,
}

pub fn frame(kind: u8, flags: u8, stream: StreamId, payload: &[u8]) -> Frame {
    Frame { kind, flags, stream, payload: payload.to_vec() }
}

/// A frame whose payload is one number: an error code or an increment.
pub fn number(kind: u8, stream: StreamId, value: u32) -> Frame {
    frame(kind, 0, stream, &value.to_be_bytes())
}

pub fn setting(id: u16, value: u32) -> Frame {
    frame(SETTINGS, 0, 0, &[&id.to_be_bytes()[..], &value.to_be_bytes()].concat())
}

/// An [`Event`] that owns its bytes.
#[derive(Debug, PartialEq, Eq)]
pub enum Seen {
    Request(StreamId),
    Body(Vec<u8>, bool),
    Reset(StreamId),
}

pub struct Client {
    /// Each stream's state is its own number.
    pub server: Connection<StreamId>,
    pub head: Head,
    pub out: Vec<u8>,
    pub now: Instant,
    encoder: loona_hpack::Encoder<'static>,
}

impl Client {
    /// Before the preface.
    pub fn silent() -> Self {
        let (now, mut out) = (Instant::now(), Vec::new());
        let server = Connection::new(now, &mut out);
        Self { server, head: Head::default(), out, now, encoder: loona_hpack::Encoder::new() }
    }

    /// After the exchange of settings.
    pub fn new() -> Self {
        let mut client = Self::silent();
        client.send_bytes(PREFACE).unwrap();
        client.send(frame(SETTINGS, 0, 0, b"")).unwrap();
        client.frames();
        client
    }

    /// With windows that never get in the way.
    pub fn wide_open() -> Self {
        let mut client = Self::new();
        client.send(setting(INITIAL_WINDOW_SIZE, 1 << 30)).unwrap();
        client.send(number(WINDOW_UPDATE, 0, 1 << 30)).unwrap();
        client.frames();
        client
    }

    pub fn send_bytes(&mut self, mut input: &[u8]) -> Result<Vec<Seen>, Violation> {
        let mut seen = Vec::new();
        while let Some(event) =
            self.server.receive(&mut input, &mut self.head, self.now, &mut self.out)?
        {
            seen.push(match event {
                Event::Request { stream, .. } => {
                    self.server.attach(stream, stream);
                    Seen::Request(stream)
                }
                Event::Body { bytes, last, .. } => Seen::Body(bytes.to_vec(), last),
                Event::Reset(stream) => Seen::Reset(stream),
            });
        }
        Ok(seen)
    }

    pub fn send(&mut self, frame: Frame) -> Result<Vec<Seen>, Violation> {
        let len = (frame.payload.len() as u32).to_be_bytes();
        let stream = frame.stream.to_be_bytes();
        self.send_bytes(&[&len[1..], &[frame.kind, frame.flags], &stream, &frame.payload].concat())
    }

    pub fn encode(&mut self, fields: &[(&str, &str)]) -> Vec<u8> {
        self.encoder.encode(fields.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())))
    }

    /// Sends a block in as many frames as it needs.
    pub fn headers(
        &mut self,
        stream: StreamId,
        flags: u8,
        fields: &[(&str, &str)],
    ) -> Result<Vec<Seen>, Violation> {
        let block = self.encode(fields);
        let (mut fragments, mut first) = (block.chunks(16_384), Some((HEADERS, flags)));
        loop {
            let fragment = fragments.next().unwrap_or_default();
            let (kind, flags) = first.take().unwrap_or((CONTINUATION, 0));
            if fragments.len() == 0 {
                return self.send(frame(kind, flags | END_HEADERS, stream, fragment));
            }
            self.send(frame(kind, flags, stream, fragment))?;
        }
    }

    pub fn get(&mut self, stream: StreamId, more: &[(&str, &str)]) -> Vec<Seen> {
        self.headers(stream, END_STREAM, &[&GET, more].concat()).unwrap()
    }

    /// Opens a request whose body is to follow.
    pub fn upload(&mut self, stream: StreamId, more: &[(&str, &str)]) {
        assert_eq!(
            self.headers(stream, 0, &[&GET, more].concat()),
            Ok(vec![Seen::Request(stream)])
        );
    }

    /// Requests something, and has the server offer a body of `len` bytes.
    pub fn download(&mut self, stream: StreamId, priority: Option<&str>, len: u64) {
        let priority = priority.map(|value| ("priority", value));
        assert_eq!(self.get(stream, priority.as_slice()), [Seen::Request(stream)]);
        self.server.respond(stream, 200, false, &mut self.out, |_| {});
        self.server.offer(stream, len, true);
    }

    /// Has the server answer with headers alone.
    pub fn answer(&mut self, stream: StreamId) {
        assert_eq!(self.server.respond(stream, 204, true, &mut self.out, |_| {}), Some(stream));
    }

    /// Lets the server send one run. Returns its stream and the length of each frame.
    pub fn turn(&mut self) -> Option<(StreamId, Vec<usize>)> {
        let (run, &mut stream) = self.server.schedule(usize::MAX)?;
        self.server.commit(run, &mut self.out);
        Some((stream, run.frames().map(|(_, len)| len).collect()))
    }

    /// The streams that the next `count` turns go to.
    pub fn turns(&mut self, count: usize) -> Vec<StreamId> {
        std::iter::from_fn(|| Some(self.turn()?.0)).take(count).collect()
    }

    /// Lets the server send all that it may. Returns the length of each frame.
    pub fn read_all(&mut self) -> Vec<usize> {
        std::iter::from_fn(|| self.turn()).flat_map(|(_, lengths)| lengths).collect()
    }

    /// The frames other than `DATA` that the server has sent since the last call.
    pub fn frames(&mut self) -> Vec<Frame> {
        let (out, mut frames) = (std::mem::take(&mut self.out), Vec::new());
        let mut rest = &out[..];
        while let Some(&[l0, l1, l2, kind, flags, stream @ ..]) = rest.first_chunk::<HEADER_LEN>() {
            let payload;
            (payload, rest) =
                rest[HEADER_LEN..].split_at(u32::from_be_bytes([0, l0, l1, l2]) as usize);
            frames.push(frame(kind, flags, u32::from_be_bytes(stream), payload));
        }
        frames
    }
}
