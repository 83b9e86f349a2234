//! A body that is made a part at a time, and what it waits for between parts.

use std::io;
use std::time::Instant;

use super::body::{Producer, Queue, Then};
use super::root::Patience;
use super::stats::Stats;
use crate::daemon::log::errors;
use crate::daemon::reactor::Waker;

/// The next part of a body, and its stream if more follow.
pub type Part = (Box<Queue>, Option<Stream>);

pub struct Stream {
    producer: Box<dyn Producer>,
    pub then: Then,
    /// From the moment that the last part was all in the connection's queue.
    pub wait: Option<Waiting>,
}

pub struct Waiting {
    pub since: Instant,
    /// Where that part ends in the connection's bytes.
    pub end: u64,
    /// When a wake-up is due.
    pub until: Instant,
    /// The socket's backlog at the last look.
    pub queued: u64,
}

impl Stream {
    pub fn new(producer: Box<dyn Producer>) -> Self {
        Self { producer, then: Then::More, wait: None }
    }

    /// Whether it waits for its producer, which is not the client's fault.
    pub fn is_awaiting(&self) -> bool {
        self.then == Then::Await || (matches!(self.then, Then::Sleep(_)) && self.is_live())
    }

    pub fn is_live(&self) -> bool {
        self.producer.is_live()
    }

    /// Whether it has sent all that there is of something that may never go on.
    pub fn has_caught_up(&self) -> bool {
        self.then == Then::Await && self.is_live()
    }

    pub fn has_news(&mut self, waker: &dyn Fn() -> Waker) -> bool {
        self.producer.has_news(waker)
    }

    /// Makes the next part. `Err` gives the stream back if that would have to wait.
    pub fn produce(
        mut self,
        mut part: Box<Queue>,
        patience: Patience,
    ) -> Result<io::Result<Part>, Self> {
        match self.producer.produce(&mut part, patience) {
            Ok(None) => Err(self),
            Ok(Some(Then::End)) => Ok(Ok((part, None))),
            Ok(Some(then)) => Ok(Ok((part, Some(Self { then, wait: None, ..self })))),
            Err(error) => Ok(Err(error)),
        }
    }
}

/// Tells the operator why a response was cut short.
pub fn report_cut(error: &io::Error, stats: &Stats) {
    stats.cut.add(1);
    errors::report("file", format_args!("cut a response short: {error}"), |_| {});
}
