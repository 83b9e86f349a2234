//! The transport between two pagepass processes, whatever their job: a handshake that proves a
//! shared token, TLS or not, and frames whose payload leaves by sendfile and arrives by splice.
//! docs/wire.md has the format.
//!
//! Every call blocks, so a connection belongs to a thread, or each of its halves to one.

mod channel;
mod codec;
mod error;
mod handshake;
mod journal;
pub mod logs;
mod reader;
pub mod tail;
#[cfg(test)]
mod tests;
mod token;
mod writer;

use std::fmt::Display;
use std::time::Duration;

pub use channel::{Channel, Closer};
pub use codec::{Decoder, Encoder, Malformed};
pub use error::Error;
pub use handshake::{Job, MAGIC, Security, Settings};
pub use journal::{Change, Journal};
pub use reader::{Frame, Reader};
pub use token::Token;
pub use writer::Writer;

/// The most bytes in a frame's head.
pub const MAX_HEAD: usize = u16::MAX as usize;
/// The most bytes in a frame's payload.
pub const MAX_PAYLOAD: u64 = 64 << 20;

/// A frame starts with its kind, a zero, the length of its head, and that of its payload.
const PREFIX: usize = 8;
/// The kind of frame that ends a connection with a reason. Every other kind is the job's.
const ABORT: u8 = 0;
/// How long a peer gets to notice an abort.
const ABORT_WAIT: Duration = Duration::from_secs(5);

/// Two halves that have passed the handshake.
pub struct Connection {
    pub reader: Reader,
    pub writer: Writer,
    pub job: Job,
    #[cfg(test)]
    security: Security,
}

impl Connection {
    /// Ends the connection and makes sure that the peer can read why: closing a socket with unread
    /// input would reset it, and take the reason along.
    pub fn abort(mut self, reason: impl Display) {
        self.writer.set_timeout(Some(ABORT_WAIT));
        if self.writer.abort(reason).is_ok() {
            self.reader.drain(ABORT_WAIT);
        }
    }
}
