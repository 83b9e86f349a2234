//! The first messages of a mirrored connection, which are sent in turn.
//!
//! A protocol's handshake may forbid sending ahead: PostgreSQL drops a client whose second message
//! arrives before its first is answered. So where the client waited for the backend's reply, the
//! mirror's copy waits for the mirror's.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// PostgreSQL needs up to three: its requests for GSS and for TLS, and its start-up message.
const TURNS: u8 = 4;
/// A mirror that has not replied after this long, or with this much waiting, is taken for one that
/// never does.
const PATIENCE: Duration = Duration::from_secs(1);
const MOST_BYTES: usize = 256 << 10;

pub struct Opening {
    /// What the client sent after each of the backend's replies.
    held: VecDeque<Vec<u8>>,
    turns_left: u8,
    has_reply: bool,
    waiting_since: Instant,
}

impl Opening {
    pub fn new(now: Instant) -> Self {
        Self { held: VecDeque::new(), turns_left: TURNS, has_reply: false, waiting_since: now }
    }

    pub fn len(&self) -> usize {
        self.held.iter().map(Vec::len).sum()
    }

    /// Where the client's next bytes wait, if they must.
    pub fn queue(&mut self, follows_reply: bool, now: Instant) -> Option<&mut Vec<u8>> {
        if follows_reply && self.turns_left > 0 {
            if self.held.is_empty() {
                self.waiting_since = now;
            }
            self.turns_left -= 1;
            self.held.push_back(Vec::new());
        }
        self.held.back_mut()
    }

    pub fn note_reply(&mut self) {
        self.has_reply = true;
    }

    /// The bytes whose turn has come.
    pub fn release(&mut self, now: Instant) -> Option<Vec<u8>> {
        if self.held.is_empty() {
            None
        } else if now - self.waiting_since >= PATIENCE || self.len() > MOST_BYTES {
            self.turns_left = 0;
            Some(std::mem::take(&mut self.held).into_iter().flatten().collect())
        } else if std::mem::take(&mut self.has_reply) {
            self.waiting_since = now;
            self.held.pop_front()
        } else {
            None
        }
    }
}
