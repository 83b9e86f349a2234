//! The version of HTTP that a connection speaks.

use std::io;

use super::context::{Context, Done};
use super::http1::Http1;
use super::link::Link;

pub enum Protocol {
    Http1(Http1),
}

/// What becomes of a connection after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Stay,
    /// All is sent. End our side, and wait for the client's: closing with input unread would reset
    /// the connection and destroy what is still on its way.
    Linger,
    Close,
}

impl Protocol {
    pub fn new() -> Self {
        Self::Http1(Http1::new())
    }

    /// Whether more input would be used now. If not, it waits in the socket.
    pub fn wants_input(&self, link: &Link) -> bool {
        match self {
            Self::Http1(http) => http.wants_input(link),
        }
    }

    /// Consumes what it can from the front of `input`, sends, and sets the link's wait. What is
    /// left of `input` comes again, ahead of new bytes. An error closes the connection.
    pub fn drive(
        &mut self,
        link: &mut Link,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<Next> {
        match self {
            Self::Http1(http) => http.drive(link, input, context),
        }
    }

    /// Takes a job's result; [`drive`](Self::drive) follows. Bytes that the job read from the
    /// socket and did not use go into `input`.
    pub fn done(
        &mut self,
        link: &mut Link,
        _stream: u32,
        done: Done,
        input: &mut Vec<u8>,
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        match self {
            Self::Http1(http) => http.done(link, done, input, context),
        }
    }

    /// The link's wait has run out. True if a last word was queued, to be driven out.
    pub fn time_out(&mut self, link: &mut Link, input: &[u8], context: &mut Context<'_>) -> bool {
        match self {
            Self::Http1(http) => http.time_out(link, input, context),
        }
    }

    /// The connection is closing: logs what was unfinished.
    pub fn abandon(&mut self, link: &Link, context: &mut Context<'_>) {
        match self {
            Self::Http1(http) => http.abandon(link, context),
        }
    }
}
