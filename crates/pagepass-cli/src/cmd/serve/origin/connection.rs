//! One connection to a backend, plain or under TLS.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Instant;

use pagepass::Stop;
use pagepass::internal::{Buffer, Pipe};
use pagepass_http::http2::client::Client;
use pagepass_http::http2::hpack::FieldList;

use super::backlog::{Spliced, fill_pipe};
use crate::cmd::serve::body::Queue;
use crate::daemon::reactor::{Readiness, Token};
use crate::daemon::socket::{Socket, drain_pipe};
use crate::net::Stream;

/// The bytes that one connection may send in one turn.
const BUDGET: u64 = 256 << 10;

/// An origin's id, and the address of one of its backends.
pub type Key = (u64, usize);

/// Where the loop leaves a connection's events. A socket is registered once, under its slot, so
/// that passing from one owner to the next costs no system call.
pub struct Slot {
    pub key: Key,
    /// `None` while it is idle.
    pub owner: Cell<Option<Token>>,
    pub events: Cell<Readiness>,
}

pub struct Connection {
    pub stream: Stream<Socket>,
    /// On its way to the backend.
    pub out: Queue,
    /// Read, and not parsed yet.
    pub input: Vec<u8>,
    pub(super) slot: Rc<Slot>,
    pub(super) http2: Option<Box<Client>>,
    pub(super) opened: Instant,
    /// When its last exchange ended.
    pub(super) rested: Option<Instant>,
    /// Its last run of data was long enough to splice, so the next one probably is.
    pub(super) is_bulk: bool,
    /// An end or an urgent mark lies ahead, so that a short read does not show that it is empty.
    has_mark: bool,
}

impl Connection {
    pub(super) fn new(socket: Socket, slot: Rc<Slot>, now: Instant) -> Self {
        Self {
            has_mark: socket.readable,
            stream: Stream::plain(socket),
            out: Queue::default(),
            input: Vec::new(),
            slot,
            http2: None,
            opened: now,
            rested: None,
            is_bulk: false,
        }
    }

    /// Takes in the events since the last call.
    pub fn refresh(&mut self) {
        let events = self.slot.events.take();
        self.has_mark |= events.read_closed | events.urgent;
        self.stream.socket.note(events);
    }

    /// Whether a read could give anything.
    pub fn can_read(&self) -> bool {
        self.stream.socket.readable || self.stream.tls.as_ref().is_some_and(|tls| tls.has_input())
    }

    /// Reads once. `None` is nothing for now, and 0 is a clean end.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        let read = match self.stream.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            // The kernel reports a reset only once, and that may have been to a write.
            Ok(0) => Some(self.stream.socket.error.map_or(Ok(0), Err)?),
            read => Some(read?),
        };
        self.stream.socket.readable = read.is_some_and(|len| len == buffer.len() || self.has_mark);
        Ok(read)
    }

    pub(super) fn splice(&mut self, len: u64) -> io::Result<Spliced> {
        match fill_pipe(self.stream.as_fd(), len)? {
            Spliced::Nothing if self.has_mark => Ok(Spliced::Unsure),
            Spliced::Nothing => {
                self.stream.socket.readable = false;
                Ok(Spliced::Nothing)
            }
            spliced => Ok(spliced),
        }
    }

    /// Whether the socket has taken everything.
    pub fn is_flushed(&self) -> bool {
        self.out.is_empty() && !self.stream.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Sends a turn's share of [`out`](Self::out).
    pub fn flush(&mut self) -> io::Result<Stop> {
        if self.is_flushed() {
            return Ok(Stop::Done);
        } else if !self.stream.socket.writable {
            return Ok(Stop::SinkFull);
        }
        let sent = self.stream.send(&mut self.out, BUDGET);
        let stop = sent.map_err(|error| self.remember(error.into()))?.stop;
        self.stream.socket.writable = stop != Stop::SinkFull;
        Ok(stop)
    }

    /// Sends what the socket takes of `pipe`, once all before it has left.
    pub(super) fn drain(&mut self, pipe: &mut Pipe) -> io::Result<()> {
        if self.flush()? == Stop::Done && self.stream.socket.writable {
            drain_pipe(pipe, self.stream.as_fd()).map_err(|errno| self.remember(errno.into()))?;
            self.stream.socket.writable = pipe.is_empty();
        }
        Ok(())
    }

    /// A write that meets a reset uses the error up, and a read must still learn of it.
    fn remember(&mut self, error: io::Error) -> io::Error {
        if error.kind() == ErrorKind::ConnectionReset {
            self.stream.socket.error = Some(rustix::io::Errno::CONNRESET);
        }
        self.stream.socket.readable = true;
        error
    }

    /// Between exchanges: whether the backend has neither closed nor sent what nobody asked for.
    /// With `look`, it asks the kernel even if no event has come.
    pub(super) fn is_reusable(&mut self, look: bool) -> bool {
        self.refresh();
        self.stream.socket.readable |= look;
        if self.can_read() {
            let mut buffer = Buffer::take();
            match self.read(&mut buffer) {
                Ok(None) => {}
                Ok(Some(len @ 1..)) if !self.can_read() => self.input.extend(&buffer[..len]),
                _ => return false,
            }
        }
        let Some(client) = &mut self.http2 else { return self.input.is_empty() };
        let (mut rest, mut is_quiet) = (&self.input[..], false);
        self.out.push_with(|out| {
            is_quiet = client.receive(&mut rest, &mut FieldList::default(), out) == Ok(None);
        });
        self.input = rest.to_vec();
        is_quiet && client.is_ready() && self.flush().is_ok_and(|stop| stop == Stop::Done)
    }
}
