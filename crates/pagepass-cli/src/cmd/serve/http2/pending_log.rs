//! Responses that are queued and not yet logged, and where their bodies lie in the connection's
//! bytes, so that the log gives what the socket really took.

use std::cell::Cell;
use std::collections::VecDeque;

use pagepass_http::Status;
use pagepass_http::http2::{HEADER_LEN, Run, StreamId};

use crate::cmd::serve::access_log::Note;
use crate::cmd::serve::context::Context;

thread_local! {
    /// Passed between connections, so that a request does not allocate and an idle one holds nothing.
    static SPARE: Cell<Option<Box<Pages>>> = const { Cell::new(None) };
}

/// Empty while the log is off.
#[derive(Default)]
pub struct PendingLog(Option<Box<Pages>>);

#[derive(Default)]
struct Pages {
    /// Each with the place of its first byte.
    runs: VecDeque<(Run, u64)>,
    entries: VecDeque<Entry>,
}

struct Entry {
    stream: StreamId,
    note: Note,
    status: Status,
    /// The body bytes that were queued.
    framed: u64,
    /// The place by which all of them have left.
    end: u64,
}

impl PendingLog {
    pub fn note_run(&mut self, run: Run, start: u64) {
        self.pages().runs.push_back((run, start));
    }

    pub fn close(&mut self, stream: StreamId, note: Note, status: Status, framed: u64, end: u64) {
        self.pages().entries.push_back(Entry { stream, note, status, framed, end });
    }

    /// Logs the responses that lie within the first `sent` bytes.
    pub fn settle(&mut self, sent: u64, context: &mut Context<'_>) {
        let Some(pages) = &mut self.0 else { return };
        let gone = pages.runs.iter().take_while(|(run, start)| unsent(run, *start, sent) == 0);
        pages.runs.drain(..gone.count());
        let finished = pages.entries.iter().take_while(|entry| entry.end <= sent).count();
        for entry in pages.entries.drain(..finished) {
            context.log(entry.note, entry.status, entry.framed);
        }
        if pages.runs.is_empty() && pages.entries.is_empty() {
            SPARE.set(self.0.take());
        }
    }

    /// Logs every response, with as much of its body as was sent.
    pub fn abandon(&mut self, sent: u64, context: &mut Context<'_>) {
        let Some(pages) = self.0.take() else { return };
        for entry in pages.entries {
            let own = pages.runs.iter().filter(|(run, _)| run.stream() == entry.stream);
            let lost: u64 = own.map(|(run, start)| unsent(run, *start, sent)).sum();
            context.log(entry.note, entry.status, entry.framed - lost);
        }
    }

    fn pages(&mut self) -> &mut Pages {
        self.0.get_or_insert_with(|| SPARE.take().unwrap_or_default())
    }
}

/// The body bytes of a run that begins at `start` which lie beyond the first `sent` bytes.
fn unsent(run: &Run, start: u64, sent: u64) -> u64 {
    let mut end = start;
    let beyond = run.frames().map(|(_, len)| {
        end += (HEADER_LEN + len) as u64;
        end.saturating_sub(sent).min(len as u64)
    });
    beyond.sum()
}
