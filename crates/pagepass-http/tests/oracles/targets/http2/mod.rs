//! A whole HTTP/2 connection under arbitrary frames, audited by a [`Ledger`] of what the client
//! allowed. It is run twice, with frames whole and in pieces, and both runs must agree.
//!
//! So that mutations reach past the frame header, the input is a list of short records: kind,
//! flags, stream, length, payload, the first four of one byte each.

mod ledger;
mod request;

use std::time::Instant;

use ledger::{Frame, Ledger, body_byte};
use pagepass_http::http2::{Connection, ErrorCode, Event, Head, PREFACE, StreamId};

/// Records of these kinds are not frames but things that the server does, or bytes sent as they are.
const DRAIN: u8 = 0xf0;
const RESET: u8 = 0xf1;
const RAW: u8 = 0xf2;

pub fn check(input: &[u8]) -> bool {
    let (whole, healthy) = run(input, usize::MAX);
    assert_eq!(run(input, 1 + input.len() % 11), (whole, healthy));
    healthy
}

/// Returns what the server sent, and whether the connection survived.
fn run(mut input: &[u8], piece: usize) -> (Vec<u8>, bool) {
    let mut server = Server::new();
    server.feed(PREFACE, piece);
    server.exchange(&Frame { kind: 4, flags: 0, stream: 0, payload: Vec::new() }, piece);
    while let Some((&[kind, flags, stream, len], rest)) = input.split_first_chunk() {
        let payload;
        (payload, input) = rest.split_at(rest.len().min(usize::from(len & 0x7f)));
        // The length's top bit stretches the payload, up to just past the largest frame.
        let payload = if len < 0x80 { payload.to_vec() } else { payload.repeat(130) };
        match kind {
            DRAIN => server.connection.drain(&mut server.out),
            RESET => server.reset(stream.into()),
            RAW => {
                server.feed(&[&payload, input].concat(), piece);
                break;
            }
            _ => server.exchange(&Frame { kind, flags, stream: stream.into(), payload }, piece),
        }
        if server.failed {
            break;
        }
    }
    let abandoned = server.connection.abandon().count();
    assert_eq!(abandoned, server.attached, "every stream's state comes back once");
    (server.out, !server.failed)
}

struct Server {
    connection: Connection<Reply>,
    head: Head,
    now: Instant,
    unread: Vec<u8>,
    out: Vec<u8>,
    audited: usize,
    ledger: Ledger,
    attached: usize,
    failed: bool,
}

struct Reply {
    sent: usize,
}

impl Server {
    fn new() -> Self {
        let (now, mut out) = (Instant::now(), Vec::new());
        Self {
            connection: Connection::new(now, &mut out),
            head: Head::default(),
            now,
            unread: Vec::new(),
            out,
            audited: 0,
            ledger: Ledger::default(),
            attached: 0,
            failed: false,
        }
    }

    /// Sends a frame, lets the server do all that it can, and audits the result.
    fn exchange(&mut self, frame: &Frame, piece: usize) {
        self.audit();
        self.ledger.client_sends(frame);
        // Long frames are cut more coarsely, to keep the run quick.
        self.feed(&frame.to_bytes(), piece.max(frame.payload.len() / 8));
        self.send_bodies();
        self.audit();
        self.ledger.settle(self.failed);
    }

    fn audit(&mut self) {
        let mut fresh = &self.out[self.audited..];
        while !fresh.is_empty() {
            self.ledger.server_sends(&Frame::take(&mut fresh));
        }
        self.audited = self.out.len();
    }

    fn feed(&mut self, bytes: &[u8], piece: usize) {
        for piece in bytes.chunks(piece) {
            let unread = [&self.unread, piece].concat();
            let mut input = &unread[..];
            loop {
                match self.connection.receive(&mut input, &mut self.head, self.now, &mut self.out) {
                    Ok(Some(event)) => self.handle(event),
                    Ok(None) => break,
                    Err(_) => self.failed = true,
                }
            }
            self.unread = input.to_vec();
        }
    }

    /// The stream's number decides how it is treated.
    fn handle(&mut self, event: Event<'_, Reply>) {
        match event {
            Event::Request { stream, has_body } => {
                self.head.with_request(|request| self.ledger.server_accepts(stream, request));
                self.connection.attach(stream, Reply { sent: 0 });
                self.attached += 1;
                if !has_body || stream % 4 == 3 {
                    self.reply(stream);
                }
            }
            Event::Body { stream, bytes, last } => {
                self.ledger.server_reads(stream, bytes, last);
                if stream % 8 == 1 {
                    self.connection.release(stream, bytes.len(), &mut self.out);
                }
                if last && stream % 4 != 3 {
                    self.reply(stream);
                }
            }
            Event::Reset(_) => self.attached -= 1,
        }
    }

    fn reply(&mut self, stream: StreamId) {
        let len = ledger::body_len(stream);
        let ended = self.connection.respond(stream, 200, len == 0, &mut self.out, |_| {});
        self.attached -= usize::from(ended.is_some());
        self.connection.offer(stream, len as u64, true);
    }

    fn reset(&mut self, stream: StreamId) {
        let state = self.connection.reset(stream, ErrorCode::Internal, &mut self.out);
        self.attached -= usize::from(state.is_some());
    }

    fn send_bodies(&mut self) {
        while let Some((run, reply)) = self.connection.schedule(20_000) {
            for (header, len) in run.frames() {
                self.out.extend(header);
                self.out.resize(self.out.len() + len, body_byte(run.stream()));
                reply.sent += len;
            }
            if let Some(reply) = self.connection.commit(run, &mut self.out) {
                assert_eq!(reply.sent, ledger::body_len(run.stream()));
                self.attached -= 1;
            }
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let session = |records: &[(u8, u8, u8, &[u8])]| {
        let record = |&(kind, flags, stream, payload): &(u8, u8, u8, &[u8])| {
            [&[kind, flags, stream, payload.len() as u8], payload].concat()
        };
        records.iter().flat_map(record).collect()
    };
    let (get, put) = (b"\x82\x86\x84\x41\x01a", b"\x42\x03PUT\x86\x84\x5c\x014");
    vec![
        session(&[(1, 5, 1, get), (1, 5, 3, b"\x82\x87\x85\xbe"), (6, 0, 0, b"12345678")]),
        session(&[(1, 4, 1, put), (0, 8, 1, b"\x01ab\0"), (0, 0, 1, b"cd"), (1, 5, 1, b"\x90")]),
        session(&[(1, 4, 3, put), (0, 1, 3, b"abcd"), (1, 4, 5, get), (3, 0, 5, b"\0\0\0\x08")]),
        session(&[(1, 0x21, 1, b"\0\0\0\0\x10\x82"), (9, 0, 1, b"\x86"), (9, 4, 1, b"\x84")]),
        session(&[
            (4, 0, 0, b"\0\x04\0\0\0\x07\0\x05\0\0\x50\0\0\x01\0\0\0\0"),
            (1, 5, 7, b"\x82\x86\x84\x00\x08priority\x06u=1, i"),
            (1, 5, 9, get),
            (0x10, 0, 0, b"\0\0\0\x09u=0"),
            (8, 0, 9, b"\0\x01\0\0"),
            (8, 0, 0, b"\0\0\x10\0"),
            (4, 0, 0, b"\0\x04\0\x02\0\0"),
        ]),
        session(&[(DRAIN, 0, 0, b""), (1, 4, 1, get), (6, 1, 0, b"draining"), (1, 5, 3, get)]),
        session(&[
            (1, 4, 5, get),
            (RESET, 0, 5, b""),
            (0, 0, 5, b"late"),
            (2, 0, 7, b"\0\0\0\0\0"),
        ]),
        session(&[(RAW, 0, 0, b"\0\0\x03\x01\x05\0\0\0\x01\x82\x86\x84")]),
    ]
}
