//! The request: its head, and its body as the owner supplies it.

use std::io;
use std::sync::Arc;

use pagepass::Stop;
use pagepass::internal::{Buffer, Pipe};
use pagepass_http::chunked::Encoder;
use pagepass_http::field;
use pagepass_http::http2::hpack::{self, Effort};

use super::Exchange;
use crate::cmd::serve::body::Fetched;
use crate::cmd::serve::origin::connection::Connection;
use crate::cmd::serve::origin::job::Job;
use crate::cmd::serve::origin::{Backlog, BodyLength, Fault, Hold, Host, Origin, Request};

/// A body up to this size is kept until the response comes, so that it can be sent again.
const REPEATABLE: usize = 64 << 10;
/// Body bytes framed at a time.
const BATCH: u64 = 256 << 10;

#[derive(Default)]
pub struct Sending {
    backlog: Backlog,
    /// The bytes supplied so far.
    len: u64,
    /// They are all.
    is_whole: bool,
    /// Some have left the backlog.
    has_begun: bool,
    /// The end is in the connection's queue.
    is_framed: bool,
    /// The backend takes no more, so the rest is thrown away.
    is_unwanted: bool,
    chunks: Option<Encoder>,
    /// All that was supplied, while it is small and may be needed again.
    copy: Option<Vec<u8>>,
    /// Brings part of the spool back from the disk.
    fetch: Option<Job<io::Result<Fetched>>>,
}

impl Sending {
    pub fn new(request: &Request, origin: &Origin) -> Self {
        let is_whole = request.body == BodyLength::None;
        // HTTP/2 can tell that a request was not seen, whatever its method.
        let keeps = is_whole || request.is_idempotent || origin.is_http2;
        Self { is_whole, copy: keeps.then(Vec::new), ..Self::default() }
    }

    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub fn is_sent(&self) -> bool {
        self.is_framed && !self.is_unwanted
    }

    /// Whether [`rewind`](Self::rewind) will work, however far the request gets.
    pub fn stays_repeatable(&self) -> bool {
        self.is_whole && self.copy.is_some()
    }

    /// Goes back to the start of the body, if it can.
    pub fn rewind(&mut self) -> bool {
        if self.has_begun {
            let Some(copy) = &self.copy else { return false };
            self.backlog = Backlog::default();
            self.backlog.push(copy);
        }
        (self.has_begun, self.is_framed, self.is_unwanted) = (false, false, false);
        true
    }

    pub fn discard(&mut self) {
        self.has_begun |= self.len > 0;
        (self.backlog, self.is_unwanted) = (Backlog::default(), true);
    }
}

impl Exchange {
    /// Whether more of the request's body would be taken now.
    pub fn wants_body(&self) -> bool {
        !self.sending.is_whole && self.sending.backlog.has_room()
    }

    /// Whether the body may be supplied in pipes.
    pub fn takes_pipes(&self) -> bool {
        self.origin.0.tls.is_none() && !self.origin.0.is_http2 && self.request.hold != Hold::Memory
    }

    pub fn push_body(&mut self, bytes: &[u8]) {
        let sending = &mut self.sending;
        sending.len += bytes.len() as u64;
        sending.copy.take_if(|copy| copy.len() + bytes.len() > REPEATABLE);
        sending.copy.iter_mut().for_each(|copy| copy.extend_from_slice(bytes));
        sending.has_begun |= sending.is_unwanted;
        if !sending.is_unwanted {
            sending.backlog.push(bytes);
        }
    }

    /// Only while it [wants body](Self::wants_body).
    pub fn push_pipe(&mut self, pipe: Pipe) {
        let sending = &mut self.sending;
        (sending.len, sending.copy) = (sending.len + pipe.len() as u64, None);
        sending.has_begun |= sending.is_unwanted;
        if !sending.is_unwanted {
            sending.backlog.push_pipe(pipe);
        }
    }

    pub fn end_body(&mut self) {
        self.sending.is_whole = true;
    }

    /// The bytes of the body that have been supplied.
    pub fn body_len(&self) -> u64 {
        self.sending.len
    }

    /// Whether the request still waits for its body. It leaves early if there is no room for that.
    pub(super) fn is_held(&mut self, host: &mut impl Host) -> Result<bool, Fault> {
        let Sending { backlog, is_whole, len, .. } = &mut self.sending;
        if self.request.hold == Hold::Nowhere {
            return Ok(false);
        } else if self.request.hold == Hold::Spool && !*is_whole && !backlog.has_room() {
            backlog.start_spool(host);
            self.request.hold = Hold::Spooling;
        }
        backlog.tend(self.owner, host).map_err(|error| Fault::of("read the spool", &error))?;
        let is_held = match *is_whole {
            true => backlog.is_spooling() && !backlog.is_settled(),
            false => backlog.has_room() || backlog.is_spooling(),
        };
        if !is_held {
            self.request.hold = Hold::Nowhere;
            if *is_whole && self.request.body == BodyLength::Unknown {
                self.request.body = BodyLength::Known(*len);
            }
        }
        Ok(is_held)
    }

    pub(super) fn queue_head(&mut self) {
        let (Some(connection), Some(backend)) = (&mut self.connection, &self.backend) else {
            return;
        };
        let (request, origin) = (&self.request, &self.origin.0);
        let host = (!request.has_host).then(|| origin.authority_of(backend));
        let Connection { out, http2, .. } = &mut **connection;
        self.sending.is_framed = request.body == BodyLength::None;
        self.sending.chunks = (request.body == BodyLength::Unknown).then(Encoder::default);
        out.push_with(|out| match http2 {
            None => render_head(request, host, out),
            Some(client) => {
                let has_body = request.body != BodyLength::None;
                let fields = |out: &mut _| encode_head(request, host, origin.tls.is_some(), out);
                client.request(request.is_head, has_body, out, fields);
            }
        });
    }

    /// Sends what this turn allows. A backend that stops reading may still have answered, so that
    /// is no failure here.
    pub(super) fn send(&mut self, host: &mut impl Host) -> Result<(), Fault> {
        let Some(connection) = self.connection.as_mut().filter(|_| !self.sending.is_unwanted)
        else {
            return Ok(());
        };
        let sending = &mut self.sending;
        if sending.is_framed && connection.is_flushed() {
            return Ok(());
        }
        let unreadable = |error| Fault::of("read the spool", &error);
        sending.backlog.tend(self.owner, host).map_err(unreadable)?;
        if let Some(job) = &sending.fetch {
            let Some(fetched) = job.take() else { return Ok(()) };
            if let Fetched::Read(bytes) = fetched.map_err(unreadable)? {
                connection.out.supply_front(bytes);
            }
            sending.fetch = None;
        }
        match sending.step(connection) {
            Err(_) => sending.discard(),
            Ok((0, Stop::Done | Stop::SinkFull)) => {}
            Ok((_, Stop::SourceEmpty)) => {
                let cold =
                    connection.out.front_file().map(|(it, at, len)| (Arc::clone(it), at, len));
                sending.fetch = cold.map(|(file, at, len)| {
                    Job::start(host, self.owner, move || file.fetch(at, len))
                });
            }
            Ok((_, stop)) => {
                self.since = host.reactor().now();
                if stop == Stop::BudgetSpent || (stop == Stop::Done && !sending.backlog.is_empty())
                {
                    host.reactor().again(self.owner);
                }
            }
        }
        Ok(())
    }
}

impl Sending {
    /// Frames and sends a batch. Returns how many bytes left, and why no more did.
    fn step(&mut self, connection: &mut Connection) -> io::Result<(u64, Stop)> {
        let before = self.backlog.ready().len();
        if connection.out.len() < Buffer::SIZE as u64 && !self.is_framed {
            self.frame(connection);
        }
        self.has_begun |= self.backlog.ready().len() < before;
        let mut queued = connection.out.len();
        let spliced = self.backlog.drain_pipe(|pipe| {
            if let Some(chunks) = &mut self.chunks {
                connection.out.push_with(|out| _ = chunks.open(pipe.len() as u64, out));
                queued = connection.out.len();
            }
            self.has_begun = true;
            connection.drain(pipe)
        })?;
        let mut sent = queued - connection.out.len();
        if let Some(len) = spliced {
            self.chunks
                .iter_mut()
                .for_each(|it| connection.out.push_with(|out| it.advance(len, out)));
            self.frame(connection);
            sent += len;
        }
        let queued = connection.out.len();
        let stop = connection.flush()?;
        let stop = if connection.stream.socket.writable { stop } else { Stop::SinkFull };
        Ok((sent + queued - connection.out.len(), stop))
    }

    fn frame(&mut self, Connection { out, http2, .. }: &mut Connection) {
        let Some(client) = http2 else {
            self.backlog.move_to(out, BATCH, self.chunks.as_mut());
            self.is_framed = self.is_whole && self.backlog.is_empty();
            let last = self.chunks.as_ref().filter(|_| self.is_framed);
            return last
                .into_iter()
                .for_each(|chunks| out.push_with(|out| chunks.finish(b"", out)));
        };
        let is_last = self.is_whole && self.backlog.is_settled();
        while out.len() < BATCH && !self.is_framed {
            let (ready, mut taken) = (self.backlog.ready(), None);
            out.push_with(|out| taken = client.frame_body(ready.len(), is_last, out));
            let Some(taken) = taken else { return };
            ready.move_to(out, taken as u64);
            self.is_framed = is_last && ready.is_empty();
        }
    }
}

fn render_head(request: &Request, host: Option<String>, out: &mut Vec<u8>) {
    out.extend_from_slice(&request.head);
    host.into_iter().for_each(|host| field::push(out, "Host", host));
    match request.body {
        BodyLength::None => {}
        BodyLength::Known(len) => field::push_number(out, "Content-Length", len),
        BodyLength::Unknown => field::push(out, "Transfer-Encoding", "chunked"),
    }
    out.extend_from_slice(b"\r\n");
}

fn encode_head(request: &Request, host: Option<String>, is_secure: bool, out: &mut Vec<u8>) {
    let mut field =
        |name: &[u8], value: &[u8]| hpack::encode_field(name, value, Effort::Quick, out);
    let (line, lines) = request.head.split_at(memchr::memchr(b'\n', &request.head).unwrap_or(0));
    let mut words = line.split(|&byte| byte == b' ');
    let is_host = |name: &[u8]| name.eq_ignore_ascii_case(b"host");
    let own = field::lines(lines).find(|(name, _)| is_host(name)).map(|(_, value)| value);
    field(b":method", words.next().unwrap_or_default());
    field(b":scheme", if is_secure { b"https" } else { b"http" });
    field(b":path", words.next().unwrap_or_default());
    field(b":authority", own.or(host.as_ref().map(String::as_bytes)).unwrap_or_default());
    for (name, value) in field::lines(lines) {
        if !is_host(name) && !name.eq_ignore_ascii_case(b"connection") {
            field(name, value);
        }
    }
    if let BodyLength::Known(len) = request.body {
        field(b"content-length", itoa::Buffer::new().format(len).as_bytes());
    }
}
