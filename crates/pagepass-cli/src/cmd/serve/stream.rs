//! A body that is made a part at a time, and what it waits for between parts.

use std::io;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use pagepass::guard::poll_interval;
use pagepass::internal::queued;

use super::context::Context;
use super::files::Patience;
use super::link::Link;
use super::response::{Producer, Queue, Then};
use crate::base::failure::say;
use crate::daemon::reactor::Pool;

/// Notices that may wait for a stderr that nobody reads. The metrics count them all.
const MOST_NOTICES: usize = 64;

/// The next part of a body, and its stream if more follow.
pub type Part = (Box<Queue>, Option<Stream>);

pub struct Stream {
    producer: Box<dyn Producer>,
    then: Then,
    /// From the moment that the last part was all in the connection's queue.
    wait: Option<Waiting>,
}

struct Waiting {
    since: Instant,
    /// Where that part ends in the connection's bytes.
    end: u64,
    /// When a wake-up is due.
    until: Instant,
    /// The socket's backlog at the last look.
    queued: u64,
}

impl Stream {
    pub fn new(producer: Box<dyn Producer>) -> Self {
        Self { producer, then: Then::More, wait: None }
    }

    /// Whether the next part may be made, once the last is all in the connection's queue. If not,
    /// the connection will be driven again.
    pub fn is_due(&mut self, link: &mut Link, context: &mut Context<'_>) -> bool {
        let (now, end) = (context.now(), link.sent + link.queued());
        let wait = self.wait.get_or_insert(Waiting { since: now, end, until: now, queued: 0 });
        let pause = match self.then {
            _ if link.is_orphaned() || now < wait.until => return false,
            Then::More | Then::End => return true,
            Then::Sleep(time) => time.saturating_sub(now - wait.since),
            Then::Drain(_) if link.sent < wait.end => return false,
            // TLS has copied whatever left the queue.
            Then::Drain(_) if !link.transport.is_plain() => return true,
            Then::Drain(slack) => match queued(&link.transport) {
                queued if queued <= slack + (link.sent - wait.end) => return true,
                queued => {
                    if std::mem::replace(&mut wait.queued, queued) != queued {
                        link.since = now;
                    }
                    poll_interval(now - wait.since)
                }
            },
        };
        if pause > Duration::ZERO {
            wait.until = now + pause;
            context.reactor.wake_at(wait.until, link.token);
        }
        pause.is_zero()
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
pub fn report_cut(error: &io::Error, context: &Context<'_>) {
    static NOTICES: LazyLock<Pool> = LazyLock::new(|| Pool::new("notice", 1));
    context.stats().cut.add(1);
    if NOTICES.backlog() < MOST_NOTICES {
        let notice = format!("cut a response short: {error}");
        NOTICES.run(move || say(notice));
    }
}
