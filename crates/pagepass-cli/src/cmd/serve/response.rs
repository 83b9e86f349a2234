//! What the handler gives back, in a form that either version of HTTP can send.

use std::io;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pagepass::internal::SendQueue;
use pagepass_http::{Status, field};
use rustix::time::{ClockId, clock_gettime};

use super::files::{OpenFile, Patience};

pub type Queue = SendQueue<Arc<[u8]>, Arc<OpenFile>>;

/// Up to this size a body is copied in behind its head: one slice costs the kernel less than two.
const COPY_UP_TO: usize = 2 << 10;

/// The protocol adds `Date` and the framing, and leaves the body out for HEAD. A worker reuses one
/// of these, so that a hot request allocates nothing.
pub struct Response {
    pub status: Status,
    /// Fields that were rendered once.
    pub fields: Option<Arc<Fields>>,
    /// Fields of this response alone, as `Name: value` lines.
    pub extra: Vec<u8>,
    pub body: Body,
}

/// A block of `Name: value` lines.
pub struct Fields {
    pub text: Vec<u8>,
    /// The same for HTTP/2, once it has been needed.
    pub hpack: OnceLock<Box<[u8]>>,
}

#[derive(Default)]
pub enum Body {
    #[default]
    Empty,
    Memory(Arc<[u8]>, Range<usize>),
    /// An offset and a length, in a file that cannot change.
    File(Arc<OpenFile>, u64, u64),
    Pieces(Box<Queue>),
    Stream(Box<dyn Producer>),
}

/// Makes a body a part at a time.
pub trait Producer: Send {
    /// The body's length before the first part, if that is known.
    fn len(&self) -> Option<u64> {
        None
    }

    /// Appends the next part. `None` if it has appended nothing, because it would have to wait.
    fn produce(&mut self, out: &mut Queue, patience: Patience) -> io::Result<Option<Then>>;
}

/// What comes after a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    More,
    /// More, once at most this many of the bytes so far have yet to reach the client.
    Drain(u64),
    Sleep(Duration),
    End,
}

impl Response {
    pub const fn new(status: Status) -> Self {
        Self { status, fields: None, extra: Vec::new(), body: Body::Empty }
    }

    /// A response that says in a line of text what its status means here.
    pub fn explained(status: Status, why: &str) -> Self {
        let mut response = Self::new(status);
        response.explain(status, why);
        response
    }

    pub fn reset(&mut self) {
        (self.status, self.fields, self.body) = (Status::OK, None, Body::Empty);
        self.extra.clear();
    }

    pub fn field(&mut self, name: &str, value: impl AsRef<[u8]>) {
        field::push(&mut self.extra, name, value);
    }

    pub fn content(&mut self, content_type: &str, bytes: impl Into<Arc<[u8]>>) {
        let bytes = bytes.into();
        self.field("Content-Type", content_type);
        self.body = Body::Memory(Arc::clone(&bytes), 0..bytes.len());
    }

    /// Sets the status, with a line of text as the body. `why` may be empty.
    pub fn explain(&mut self, status: Status, why: &str) {
        self.status = status;
        let colon = if why.is_empty() { "" } else { ": " };
        let text = format!("{} {}{colon}{why}\n", status.0, status.reason());
        self.content("text/plain; charset=utf-8", text.into_bytes());
    }
}

impl Fields {
    pub fn new(text: Vec<u8>) -> Self {
        Self { text, hpack: OnceLock::new() }
    }
}

impl Body {
    /// `None` for a stream that does not know.
    pub fn len(&self) -> Option<u64> {
        match self {
            Self::Empty => Some(0),
            Self::Memory(_, range) => Some(range.len() as u64),
            Self::File(_, _, len) => Some(*len),
            Self::Pieces(pieces) => Some(pieces.len()),
            Self::Stream(producer) => producer.len(),
        }
    }

    /// Appends the body to `queue`; or, for a stream, returns what produces it.
    pub fn enqueue(self, queue: &mut Queue) -> Option<Box<dyn Producer>> {
        match self {
            Self::Empty => {}
            Self::Memory(bytes, range) => enqueue_memory(queue, &bytes, range),
            Self::File(file, offset, len) => queue.push_file(file, offset, len),
            Self::Pieces(mut pieces) => pieces.move_to(queue, u64::MAX),
            Self::Stream(producer) => return Some(producer),
        }
        None
    }
}

pub fn enqueue_memory(queue: &mut Queue, bytes: &Arc<[u8]>, range: Range<usize>) {
    match range.len() {
        ..=COPY_UP_TO => queue.push_bytes(&bytes[range]),
        _ => queue.push_shared(Arc::clone(bytes), range),
    }
}

/// The `Date` field, rendered once a second.
#[derive(Default)]
pub struct Date {
    second: u64,
    line: Vec<u8>,
}

impl Date {
    /// `Date: ...` and CRLF.
    pub fn line(&mut self) -> &[u8] {
        let second = unix_time();
        if std::mem::replace(&mut self.second, second) != second {
            self.line.clear();
            field::push_date(&mut self.line, "Date", second);
        }
        &self.line
    }
}

/// Seconds since 1970, by a clock that costs a memory read.
pub fn unix_time() -> u64 {
    clock_gettime(ClockId::RealtimeCoarse).tv_sec.try_into().unwrap_or(0)
}
