//! Responses that are queued and not yet logged, by their place in the connection's bytes.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;

use pagepass_http::Status;

use crate::cmd::serve::access_log::{CLIENT_LEFT, Note};
use crate::cmd::serve::context::Context;

thread_local! {
    /// Passed between connections, so that a request does not allocate and an idle one holds nothing.
    static SPARE: Cell<VecDeque<Entry>> = const { Cell::new(VecDeque::new()) };
}

#[derive(Default)]
pub struct PendingLog(VecDeque<Entry>);

struct Entry {
    note: Note,
    status: Status,
    body: Range<u64>,
}

impl PendingLog {
    /// Without a note the log is off, and nothing is kept.
    pub fn open(&mut self, note: Option<Note>, status: Status, body: Range<u64>) {
        let Some(note) = note else { return };
        if self.0.capacity() == 0 {
            self.0 = SPARE.take();
        }
        self.0.push_back(Entry { note, status, body });
    }

    /// Gives back the room that others have left, as this will be kept for long.
    pub fn shrink(&mut self) {
        self.0.shrink_to_fit();
    }

    /// Sets the end of the last body, now that it is known.
    pub fn end_stream(&mut self, end: u64) {
        if let Some(entry) = self.0.back_mut().filter(|entry| entry.body.end == u64::MAX) {
            entry.body.end = end;
        }
    }

    /// Logs the responses that lie within the first `sent` bytes.
    pub fn settle(&mut self, sent: u64, context: &mut Context<'_>) {
        let finished = self.0.iter().take_while(|entry| entry.body.end <= sent).count();
        self.log(finished, sent, context);
    }

    /// Logs every response, with as much of its body as was sent, and a request that got none.
    pub fn abandon(&mut self, sent: u64, unanswered: Option<Note>, context: &mut Context<'_>) {
        self.open(unanswered, CLIENT_LEFT, 0..0);
        self.log(self.0.len(), sent, context);
    }

    fn log(&mut self, count: usize, sent: u64, context: &mut Context<'_>) {
        if count == 0 {
            return;
        }
        for Entry { note, status, body } in self.0.drain(..count) {
            context.log(note, status, sent.min(body.end).saturating_sub(body.start));
        }
        if self.0.is_empty() {
            SPARE.set(std::mem::take(&mut self.0));
        }
    }
}
