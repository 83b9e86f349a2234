//! The response: its heads, and its body as far as the owner keeps up.

use std::io::ErrorKind;
use std::time::Duration;

use pagepass::internal::Buffer;
use pagepass_http::Status;

use super::parse::{Head, Spooling, lost, with_input};
use super::{Exchange, Failed};
use crate::cmd::serve::origin::connection::Connection;
use crate::cmd::serve::origin::{BULK, Backlog, Fault, Host};

/// Reads in one call, after which others have their turn.
const READS: usize = 8;
/// Where long data is expected: what is read to find a head. What it holds of the data is copied.
const HEAD_READ: usize = 512;
/// How many responses of the 100s may come before the real one.
const MOST_INTERIM: u8 = 16;
/// A response that is still held up by its reader at this age goes to the spool.
const PATIENCE: Duration = Duration::from_millis(250);
/// Nothing is read while this much is unsent, since HTTP/2 answers some of what it reads.
const MOST_UNSENT: u64 = 1 << 20;

impl Exchange {
    /// What has arrived of the response's body.
    pub fn backlog(&mut self) -> &mut Backlog {
        &mut self.receiving.backlog
    }

    /// Once the backlog has been emptied for good: the trailers as lines, or why the body was cut.
    pub fn end(&self) -> Option<Result<&[u8], &Fault>> {
        let super::Receiving { end, backlog, trailers, .. } = &self.receiving;
        Some(end.as_ref().filter(|_| backlog.is_empty())?.as_ref().map(|()| &trailers[..]))
    }

    /// Whether all of the body has come, though some may be in the backlog.
    pub fn has_arrived(&self) -> bool {
        matches!(self.receiving.end, Some(Ok(())))
    }

    /// Whether only the end of the connection tells the end of the body.
    pub fn ends_with_close(&self) -> bool {
        self.receiving.reader.as_ref().is_some_and(|reader| reader.ends_with_close())
    }

    /// How much of the body has not been read, if its length is known.
    pub fn remaining(&self) -> Option<u64> {
        self.receiving.reader.as_ref()?.remaining()
    }

    /// Whether [`fill`](Self::fill) would get further without a new event.
    pub fn can_fill(&self) -> bool {
        self.receiving.wants_more() && self.connection.as_ref().is_some_and(|it| may_read(it))
    }

    /// The response is a stream of events: it may pause for long, and is never spooled.
    pub fn set_stream(&mut self) {
        self.request.is_stream = true;
    }

    /// The body will be encrypted, so it is read in long runs and none of it is left for a pipe.
    pub fn set_encrypted(&mut self) {
        self.is_encrypted = true;
    }

    /// Reads the body while the backlog has room: into a pipe, if the owner `takes_pipes`.
    pub fn fill(&mut self, takes_pipes: bool, host: &mut impl Host) {
        if let Err(fault) = self.try_fill(takes_pipes, host) {
            self.receiving.end = Some(Err(fault));
            self.release(false, host);
        }
    }

    /// Says that the owner cannot take what is in the backlog. If that lasts, the rest is spooled,
    /// so that the backend is free for other work.
    pub fn hold_up(&mut self, host: &mut impl Host) {
        let receiving = &mut self.receiving;
        let (Some(head), Some(reader), None) = (receiving.head, &receiving.reader, &receiving.end)
        else {
            return;
        };
        // Spooling only part of a body would free nothing.
        let share = host.pool().spool.as_ref().map_or(0, |settings| settings.share());
        let fits = reader.remaining().unwrap_or(0) + receiving.backlog.piped() < share;
        if receiving.spooling == Spooling::Decided || self.request.is_stream || !fits {
            return;
        } else if host.reactor().now() >= head + PATIENCE {
            receiving.spooling = Spooling::Decided;
            receiving.backlog.start_spool(host);
            return host.reactor().again(self.owner);
        }
        if std::mem::replace(&mut receiving.spooling, Spooling::Awaited) == Spooling::Undecided {
            host.reactor().wake_at(head + PATIENCE, self.owner);
        }
    }

    fn try_fill(&mut self, takes_pipes: bool, host: &mut impl Host) -> Result<(), Fault> {
        let (owner, now) = (self.owner, host.reactor().now());
        let tend = |backlog: &mut Backlog, host: &mut _| {
            backlog.tend(owner, host).map_err(|error| Fault::of("read the spool", &error))
        };
        tend(&mut self.receiving.backlog, host)?;
        if let Some(connection) = &mut self.connection {
            connection.refresh();
            for _ in 0..READS {
                if !self.receiving.wants_more() || !may_read(connection) {
                    break;
                }
                self.since = now;
                self.receiving.read_body(connection, takes_pipes)?;
            }
            self.send(host)?;
            self.release_if_ended(host);
            tend(&mut self.receiving.backlog, host)?;
        }
        if self.can_fill() && (self.receiving.backlog.is_empty() || self.backlog().is_spooling()) {
            host.reactor().again(owner);
        }
        self.check_clock(now)
    }

    fn release_if_ended(&mut self, host: &mut impl Host) {
        if let Some(end) = &self.receiving.end {
            let is_flushed = |it: &mut Box<Connection>| it.is_flushed() || it.http2.is_some();
            let is_clean = end.is_ok() && self.receiving.keeps_alive;
            let is_clean = is_clean && self.connection.as_mut().is_some_and(is_flushed);
            self.release(is_clean, host);
        }
    }

    pub(super) fn read_head(
        &mut self,
        host: &mut impl Host,
        field: &mut impl FnMut(&[u8], &[u8]),
    ) -> Result<Option<Head>, Failed> {
        let Some(connection) = &mut self.connection else { return Ok(None) };
        let (receiving, request, now) = (&mut self.receiving, &self.request, host.reactor().now());
        receiving.backlog.shares = self.is_encrypted;
        let mut parse = |connection: &mut Connection, input: &mut &[u8]| match connection.http2 {
            Some(_) => receiving.parse_frames(connection, input, Some(field)),
            None => Ok(receiving.parse_head(input, request.is_head, request.upgrades, field)?),
        };
        // An interim head may have left the next one behind.
        let mut head = with_input(connection, &[], &mut parse)?;
        let (mut buffer, mut reads) = (None, 0);
        while head.is_none() && may_read(connection) {
            if reads == READS {
                host.reactor().again(self.owner);
                break;
            }
            let size = match connection.is_bulk && connection.input.is_empty() {
                _ if self.is_encrypted => Buffer::SIZE,
                true => HEAD_READ,
                false => BULK as usize,
            };
            let buffer = buffer.get_or_insert_with(Buffer::take);
            let buffer = &mut buffer[..size];
            match connection.read(buffer).map_err(|error| lost(&error))? {
                Some(0) => return Err(lost(&ErrorKind::UnexpectedEof.into()).into()),
                Some(len) => head = with_input(connection, &buffer[..len], &mut parse)?,
                None => {}
            }
            reads += 1;
        }
        let Some(head) = head else { return Ok(None) };
        self.since = now;
        if head.status >= Status::OK {
            receiving.head = Some(now);
            connection.is_bulk &= head.len.is_none_or(|len| len >= BULK);
            self.release_if_ended(host);
        } else if receiving.interim == MOST_INTERIM {
            return Err(Fault::broken("it sends nothing but interim responses").into());
        } else {
            receiving.interim += 1;
        }
        Ok(Some(head))
    }
}

fn may_read(connection: &Connection) -> bool {
    connection.can_read() && connection.out.len() < MOST_UNSENT
}
