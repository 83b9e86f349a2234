//! The server's side of HTTP/2 (RFC 9113), which never touches a response body. The gateway's side
//! is in [`client`].
//!
//! A [`Connection`] decides which stream sends how many bytes next and supplies the frame headers.
//! The caller puts the payloads between them, so they can stay file ranges.
//!
//! ```
//! use std::time::Instant;
//! use pagepass_http::http2::{Connection, Event, Head, PREFACE};
//!
//! let settings = b"\0\0\0\x04\0\0\0\0\0";
//! let get = b"\0\0\x03\x01\x05\0\0\0\x01\x82\x86\x84";
//! let input = [PREFACE, settings, get].concat();
//!
//! let (now, mut head, mut out) = (Instant::now(), Head::default(), Vec::new());
//! let mut connection = Connection::new(now, &mut out);
//! let event = connection.receive(&mut &input[..], &mut head, now, &mut out)?;
//! let Some(Event::Request { stream, .. }) = event else { panic!() };
//!
//! connection.attach(stream, b"hello".as_slice());
//! connection.respond(stream, 200, false, &mut out, |_more_fields| {});
//! connection.offer(stream, 5, true);
//! while let Some((run, body)) = connection.schedule(usize::MAX) {
//!     for (header, len) in run.frames() {
//!         out.extend(header);
//!         out.extend(body.split_off(..len).unwrap());
//!     }
//!     connection.commit(run, &mut out);
//! }
//! assert!(out.ends_with(b"\0\0\x05\0\x01\0\0\0\x01hello"));
//! # Ok::<(), pagepass_http::http2::Violation>(())
//! ```
//!
//! # The caller's duties
//!
//! - Send everything that is appended to `out`, and the frames of each [`Run`], in that order.
//! - Keep the input that [`Connection::receive`] leaves, and pass it again with more behind it. That
//!   takes a buffer of [`MAX_FRAME_LEN`] bytes.
//! - Stop passing input while much output is unsent: a request can be answered by headers alone,
//!   which no window limits.
//! - Time out a connection that makes no progress.

pub mod client;
mod connection;
mod error;
mod flow;
mod frame;
mod head;
pub mod hpack;
pub mod limits;
mod priority;
mod receive;
mod send;
mod stream;

pub use connection::{Connection, Spare};
pub use error::{ErrorCode, Violation};
pub use frame::{DEFAULT_MAX_PAYLOAD, HEADER_LEN};
pub use head::Head;
pub use receive::Event;
pub use send::Run;

/// A stream's number. 0 is the connection itself.
pub type StreamId = u32;

/// What a client sends first.
pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The length of the longest frame that a client may send, with its header.
pub const MAX_FRAME_LEN: usize = HEADER_LEN + DEFAULT_MAX_PAYLOAD;
