//! The open streams of a connection, and the choice of which one sends next.

use std::collections::VecDeque;

use super::StreamId;
use super::flow::{ReceiveWindow, SendWindow};
use super::priority::Priority;

#[derive(Debug)]
pub(super) struct Stream<T> {
    pub id: StreamId,
    pub priority: Priority,
    pub send: SendWindow,
    pub receive: ReceiveWindow,
    /// Whether the client has yet to end its request.
    pub request_open: bool,
    /// What is left of the request's `content-length`.
    pub expected: Option<u64>,
    pub reply: Reply,
    /// Body bytes that were offered and not yet sent.
    pub offered: u64,
    /// Whether the caller cannot produce them right now.
    pub paused: bool,
    /// Its place in line: the lowest has waited longest.
    pub ticket: u64,
    pub state: Option<T>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Reply {
    /// More body may be offered.
    Growing,
    /// What is offered is the last.
    Ending,
    /// All sent, before the request ended. The rest of its body is discarded.
    Done,
}

impl<T> Stream<T> {
    pub(super) fn is_replying(&self) -> bool {
        self.reply != Reply::Done
    }

    /// An empty frame that ends the stream needs no window.
    fn can_send(&self, connection_has_window: bool) -> bool {
        match self.offered {
            _ if self.paused => false,
            0 => self.reply == Reply::Ending,
            _ => connection_has_window && self.send.available() > 0,
        }
    }
}

/// In the order of their ids. Streams mostly come at the back and go at the front.
#[derive(Debug)]
pub(super) struct Streams<T>(pub VecDeque<Stream<T>>);

impl<T> Streams<T> {
    pub(super) fn position(&self, id: StreamId) -> Option<usize> {
        match self.0.back() {
            Some(newest) if newest.id == id => Some(self.0.len() - 1),
            _ => self.0.binary_search_by_key(&id, |stream| stream.id).ok(),
        }
    }

    pub(super) fn get(&mut self, id: StreamId) -> Option<&mut Stream<T>> {
        self.position(id).map(|index| &mut self.0[index])
    }

    /// The position of the stream to send next, by RFC 9218, section 10: the most urgent, and among
    /// those the one that has waited longest. Of the non-incremental streams of one urgency only
    /// the oldest stands in line, so they finish one by one.
    pub(super) fn most_urgent(&self, connection_has_window: bool) -> Option<usize> {
        let mut has_sequential = [false; 8];
        let in_line = self.ready(connection_has_window).filter(|(_, stream)| {
            let Priority { urgency, incremental } = stream.priority;
            incremental || !std::mem::replace(&mut has_sequential[usize::from(urgency)], true)
        });
        in_line.min_by_key(|(_, stream)| (stream.priority.urgency, stream.ticket)).map(|(at, _)| at)
    }

    /// The position of the stream that has waited longest, whatever its priority.
    pub(super) fn longest_waiting(&self, connection_has_window: bool) -> Option<usize> {
        self.ready(connection_has_window).min_by_key(|(_, stream)| stream.ticket).map(|(at, _)| at)
    }

    fn ready(&self, connection_has_window: bool) -> impl Iterator<Item = (usize, &Stream<T>)> {
        self.0.iter().enumerate().filter(move |(_, stream)| stream.can_send(connection_has_window))
    }
}
