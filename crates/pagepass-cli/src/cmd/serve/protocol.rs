//! The version of HTTP that a connection speaks.

use std::io;

use pagepass_http::http2::PREFACE;

use super::context::{Context, Done};
use super::downstream::{Downstream, Next};
use super::http1::Http1;
use super::http2::Http2;

/// No method of HTTP/1 starts like HTTP/2's preface for this long.
const TELLING: usize = 4;

pub enum Protocol {
    /// Too little has arrived to tell. Meanwhile it waits, and times out, as HTTP/1 would.
    Undecided(Http1),
    Http1(Http1),
    Http2(Box<Http2>),
}

impl Protocol {
    pub fn new() -> Self {
        Self::Undecided(Http1::new())
    }

    /// How many bytes of input would be used now. The rest waits in the socket.
    pub fn appetite(&self, client: &Downstream) -> usize {
        match self {
            Self::Undecided(http) | Self::Http1(http) => http.appetite(client),
            Self::Http2(http) if http.wants_input() => usize::MAX,
            Self::Http2(_) => 0,
        }
    }

    /// Whether an upstream has one of its requests.
    pub fn is_forwarding(&self) -> bool {
        match self {
            Self::Undecided(http) | Self::Http1(http) => http.is_forwarding(),
            Self::Http2(http) => http.is_forwarding(),
        }
    }

    /// Consumes what it can from the front of `input`, sends, and sets the connection's wait. What is
    /// left of `input` comes again, ahead of new bytes. An error closes the connection.
    pub fn drive(
        &mut self,
        client: &mut Downstream,
        input: &mut &[u8],
        context: &mut Context<'_>,
    ) -> io::Result<Next> {
        if let Self::Undecided(_) = self {
            match speaks_http2(client, input) {
                Some(true) => *self = Self::Http2(Box::new(Http2::new(client, context))),
                Some(false) => *self = Self::Http1(Http1::new()),
                None => {}
            }
        }
        match self {
            Self::Undecided(http) | Self::Http1(http) => http.drive(client, input, context),
            Self::Http2(http) => http.drive(client, input, context),
        }
    }

    /// Takes a job's result; [`drive`](Self::drive) follows. Bytes that the job read from the
    /// socket and did not use go into `input`.
    pub fn done(
        &mut self,
        client: &mut Downstream,
        stream: u32,
        done: Done,
        input: &mut Vec<u8>,
        context: &mut Context<'_>,
    ) -> io::Result<()> {
        match self {
            Self::Undecided(http) | Self::Http1(http) => http.done(client, done, input, context)?,
            Self::Http2(http) => http.done(client, stream, done, context),
        }
        Ok(())
    }

    /// The connection's wait has run out. True if a last word was queued, to be driven out.
    pub fn time_out(
        &mut self,
        client: &mut Downstream,
        input: &[u8],
        context: &mut Context<'_>,
    ) -> bool {
        if let Self::Undecided(_) = self {
            *self = Self::Http1(Http1::new());
        }
        match self {
            Self::Undecided(http) | Self::Http1(http) => http.time_out(client, input, context),
            Self::Http2(http) => http.time_out(client, context),
        }
    }

    /// The connection is closing: logs what was unfinished.
    pub fn abandon(&mut self, client: &Downstream, context: &mut Context<'_>) {
        match self {
            Self::Undecided(http) | Self::Http1(http) => http.abandon(client, context),
            Self::Http2(http) => http.abandon(client, context),
        }
    }
}

/// By ALPN under TLS, else by the client's first bytes (RFC 9113, section 3). `None` until they tell.
fn speaks_http2(client: &Downstream, input: &[u8]) -> Option<bool> {
    if !client.transport.is_plain() {
        return (!input.is_empty()).then(|| client.transport.alpn() == Some(b"h2"));
    }
    match input.get(..TELLING) {
        Some(start) => Some(PREFACE.starts_with(start)),
        None => (!PREFACE.starts_with(input)).then_some(false),
    }
}
