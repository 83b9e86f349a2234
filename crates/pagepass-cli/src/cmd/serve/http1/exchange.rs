//! One request's framing, and that of its response.

use std::io::Write;

use pagepass_http::{Version, field};

use crate::cmd::serve::access_log::Note;
use crate::cmd::serve::body::Queue;
use crate::cmd::serve::downstream::Downstream;
use crate::cmd::serve::response::Response;
use crate::cmd::serve::upload::BodyReader;

/// An unwanted request body up to this size is skipped to keep the connection; a longer one ends it.
pub const SKIP_UP_TO: u64 = 64 << 10;

/// What must be remembered of a request to answer it.
pub struct Exchange {
    pub version: Version,
    pub is_head: bool,
    pub keep_alive: bool,
    pub expects_continue: bool,
    /// Its response does not say how long it is.
    pub is_open_ended: bool,
    /// The part of its body that has not been read; `None` if there is none.
    pub body: Option<Box<BodyReader>>,
    pub note: Option<Note>,
}

impl Exchange {
    /// Its body will not be finished. Where only a close ends the body, a reset must say so.
    pub fn break_off(&self, client: &Downstream) {
        if self.ends_with_close() {
            client.reset_on_close();
        }
    }

    pub fn ends_with_close(&self) -> bool {
        self.is_open_ended && self.version == Version::Http10
    }

    /// Decides whether another request may follow, as the response's head must say.
    pub fn settle_keep_alive(&mut self, is_draining: bool) {
        // After a refusal instead of `100 Continue`, nobody knows whether the body will come.
        let skippable = |body: &BodyReader| body.at_least() <= SKIP_UP_TO && !self.expects_continue;
        let is_clear = self.body.as_deref().is_none_or(skippable);
        self.keep_alive &= is_clear && !is_draining && !self.ends_with_close();
    }
}

pub fn render_head(
    response: &Response,
    len: Option<u64>,
    date: &[u8],
    exchange: &Exchange,
    out: &mut Vec<u8>,
) {
    response.status.push_line(out);
    if !response.has_date {
        out.extend_from_slice(date);
    }
    if let Some(fields) = &response.fields {
        out.extend_from_slice(&fields.text);
    }
    out.extend_from_slice(&response.extra);
    match len {
        Some(len) if response.status.has_content() => {
            field::push_number(out, "Content-Length", len)
        }
        None if exchange.version == Version::Http11 => {
            field::push(out, "Transfer-Encoding", "chunked")
        }
        _ => {}
    }
    if !exchange.keep_alive {
        field::push(out, "Connection", "close");
    } else if exchange.version == Version::Http10 {
        field::push(out, "Connection", "keep-alive");
    }
    out.extend_from_slice(b"\r\n");
}

pub fn push_part(part: &mut Queue, is_last: bool, is_chunked: bool, queue: &mut Queue) {
    if !is_chunked {
        return part.move_to(queue, u64::MAX);
    }
    if !part.is_empty() {
        queue.push_with(|out| drop(write!(out, "{:x}\r\n", part.len())));
        part.move_to(queue, u64::MAX);
        queue.push_bytes(b"\r\n");
    }
    if is_last {
        queue.push_bytes(b"0\r\n\r\n");
    }
}
