//! What the handler gives back, in a form that either version of HTTP can send.

use std::sync::{Arc, OnceLock};

use pagepass_http::{Status, field};

use super::body::Body;
use crate::base::machine::unix_time;

/// The protocol adds `Date` and the framing, and leaves the body out for HEAD. A worker reuses one
/// of these, so that a hot request allocates nothing.
pub struct Response {
    pub status: Status,
    /// Fields that were rendered once.
    pub fields: Option<Arc<Fields>>,
    /// Fields of this response alone, as `Name: value` lines.
    pub extra: Vec<u8>,
    pub body: Body,
    /// Its fields have a `Date` already.
    pub has_date: bool,
}

/// A block of `Name: value` lines.
pub struct Fields {
    pub text: Vec<u8>,
    /// The same for HTTP/2, once it has been needed.
    pub hpack: OnceLock<Box<[u8]>>,
}

impl Response {
    pub const fn new(status: Status) -> Self {
        Self { status, fields: None, extra: Vec::new(), body: Body::Empty, has_date: false }
    }

    /// A response that says in a line of text what its status means here.
    pub fn explained(status: Status, why: &str) -> Self {
        let mut response = Self::new(status);
        response.explain(status, why);
        response
    }

    pub fn reset(&mut self) {
        (self.status, self.fields, self.body) = (Status::OK, None, Body::Empty);
        self.has_date = false;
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
