//! Turning what a backend sends into a head and a backlog, for both versions of HTTP.

use std::io::{self, ErrorKind};
use std::time::Instant;

use pagepass::internal::Buffer;
use pagepass_http::body::Reader;
use pagepass_http::http2::client::{Error, Event};
use pagepass_http::http2::hpack::FieldList;
use pagepass_http::{Status, field, hop, response};

use super::Failed;
use crate::cmd::serve::origin::connection::Connection;
use crate::cmd::serve::origin::{BULK, Backlog, FRAMING_READ, Fault, Spliced};

pub struct Head {
    pub status: Status,
    /// `None` if only its end will tell. After HEAD, it describes a body that is not sent.
    pub len: Option<u64>,
    pub has_body: bool,
}

#[derive(Default)]
pub struct Receiving {
    pub backlog: Backlog,
    has_begun: bool,
    pub interim: u8,
    /// When the final head came.
    pub head: Option<Instant>,
    /// For HTTP/1.
    pub reader: Option<Reader>,
    pub keeps_alive: bool,
    /// Whether the body came whole, once no more of it will.
    pub end: Option<Result<(), Fault>>,
    pub trailers: Vec<u8>,
    pub spooling: Spooling,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Spooling {
    #[default]
    Undecided,
    /// A wake-up is due to decide it.
    Awaited,
    Decided,
}

impl Receiving {
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }

    pub fn has_head(&self) -> bool {
        self.head.is_some()
    }

    pub fn wants_more(&self) -> bool {
        self.end.is_none() && self.backlog.has_room()
    }

    /// HTTP/1. After a final head, it takes what `input` has of the body too.
    pub(super) fn parse_head(
        &mut self,
        input: &mut &[u8],
        answers_head: bool,
        may_upgrade: bool,
        field: &mut impl FnMut(&[u8], &[u8]),
    ) -> Result<Option<Head>, Fault> {
        if input.is_empty() {
            return Ok(None);
        }
        self.has_begun = true;
        let mut slots = response::slots();
        let parsed = response::parse(input, answers_head, &mut slots).map_err(malformed)?;
        let Some(head) = parsed else { return Ok(None) };
        *input = &input[head.len..];
        if head.status == Status::SWITCHING_PROTOCOLS {
            let mut protocols = hop::list(head.fields, "upgrade").peekable();
            if !may_upgrade || protocols.peek().is_none() {
                return Err(malformed("it switches to a protocol that was not asked for"));
            }
            protocols.for_each(|protocol| field(b"Upgrade", protocol));
        }
        hop::end_to_end(head.fields).for_each(|it| field(it.name.as_bytes(), it.value));
        let has_body = !head.body.is_whole();
        if head.status >= Status::OK {
            (self.reader, self.keeps_alive) = (Some(head.body), head.keep_alive);
            // What came before a fault is still passed on, and the body is cut there.
            self.end = self.parse_body(input).err().map(Err).or(self.end.take());
        }
        Ok(Some(Head { status: head.status, len: head.content_length, has_body }))
    }

    fn parse_body(&mut self, input: &mut &[u8]) -> Result<(), Fault> {
        let Some(reader) = &mut self.reader else { return Ok(()) };
        while let data @ [_, ..] = reader.next(input).map_err(|refusal| malformed(refusal.why))? {
            self.backlog.push(data);
        }
        if reader.is_whole() {
            reader.push_trailers(&mut self.trailers);
            self.end = Some(Ok(()));
        }
        Ok(())
    }

    /// HTTP/2. With `field` it looks for a head, and stops after one that is interim.
    pub(super) fn parse_frames(
        &mut self,
        Connection { http2, out, .. }: &mut Connection,
        input: &mut &[u8],
        mut field: Option<&mut impl FnMut(&[u8], &[u8])>,
    ) -> Result<Option<Head>, Failed> {
        let (Some(client), mut list, mut head) = (http2, FieldList::default(), None) else {
            return Ok(None);
        };
        while self.end.is_none() {
            let mut event = Ok(None);
            out.push_with(|out| event = client.receive(input, &mut list, out));
            let passed = list.iter().filter(|(name, _)| name[..] != *b":status");
            let passed = passed.filter(|(name, _)| hop::is_end_to_end(name));
            let is_last = match event {
                Ok(None) => break,
                Ok(Some(Event::Head { status, content_length, last })) => {
                    self.has_begun = true;
                    field.iter_mut().zip([passed]).for_each(|(field, passed)| {
                        passed.for_each(|(name, value)| field(name, value));
                    });
                    head = Some(Head { status, len: content_length, has_body: !last });
                    if status < Status::OK {
                        break;
                    }
                    last
                }
                Ok(Some(Event::Body { bytes, last })) => {
                    self.backlog.push(bytes);
                    last
                }
                Ok(Some(Event::Trailers)) => {
                    passed.for_each(|(name, value)| {
                        field::push_bytes(&mut self.trailers, name, value)
                    });
                    true
                }
                Err(error) if head.is_none() => return Err(failed(error)),
                Err(error) => {
                    self.end = Some(Err(failed(error).fault));
                    break;
                }
            };
            (self.end, self.keeps_alive) = (is_last.then_some(Ok(())), true);
        }
        Ok(head)
    }

    /// Reads once.
    pub(super) fn read_body(
        &mut self,
        connection: &mut Connection,
        takes_pipes: bool,
    ) -> Result<(), Fault> {
        let splices = takes_pipes && connection.stream.is_plain();
        let mut size = Buffer::SIZE;
        if let Some(reader) = self.reader.as_mut().filter(|_| splices) {
            let is_long =
                reader.span() >= BULK && (connection.is_bulk || !reader.ends_with_close());
            match is_long.then(|| connection.splice(reader.span())).transpose() {
                Ok(Some(Spliced::Nothing)) => return Ok(()),
                Ok(Some(Spliced::Pipe(pipe))) => {
                    reader.skip(pipe.len() as u64);
                    connection.is_bulk = pipe.len() as u64 >= BULK || !reader.ends_with_close();
                    self.backlog.push_pipe(pipe);
                    return self.parse_body(&mut &[][..]);
                }
                Ok(Some(Spliced::Unsure)) => {}
                Ok(None) if connection.is_bulk && reader.remaining().is_none() => {
                    // One short chunk ends the run.
                    size = reader.span() as usize + FRAMING_READ;
                    connection.is_bulk = false;
                }
                Ok(None) => size = BULK as usize,
                Err(error) => return Err(lost(&error)),
            }
        }
        let ends_with_close = self.reader.as_ref().is_some_and(Reader::ends_with_close);
        let mut buffer = Buffer::take();
        let bytes = match connection.read(&mut buffer[..size]).map_err(|error| lost(&error))? {
            None => return Ok(()),
            Some(0) if ends_with_close => {
                self.end = Some(Ok(()));
                return Ok(());
            }
            Some(0) => return Err(lost(&ErrorKind::UnexpectedEof.into())),
            Some(len) => &buffer[..len],
        };
        connection.is_bulk |= splices && ends_with_close && bytes.len() == size;
        with_input(connection, bytes, |connection, input| match connection.http2 {
            None => self.parse_body(input),
            Some(_) => {
                let parsed = self.parse_frames(connection, input, None::<&mut fn(&[u8], &[u8])>);
                parsed.map(drop).map_err(|failed| failed.fault)
            }
        })
    }
}

/// Gives `parse` the connection's input with `fresh` behind it, and keeps what it leaves.
pub fn with_input<T>(
    connection: &mut Connection,
    fresh: &[u8],
    parse: impl FnOnce(&mut Connection, &mut &[u8]) -> T,
) -> T {
    let mut held = std::mem::take(&mut connection.input);
    if !held.is_empty() {
        held.extend_from_slice(fresh);
    }
    let mut rest = if held.is_empty() { fresh } else { &held };
    let parsed = parse(connection, &mut rest);
    connection.input = rest.to_vec();
    parsed
}

pub fn lost(error: &io::Error) -> Fault {
    match error.kind() {
        ErrorKind::UnexpectedEof => Fault::broken("it closed the connection early"),
        _ => Fault::of("read the response", error),
    }
}

fn malformed(why: &str) -> Fault {
    Fault::broken(format_args!("the response is invalid: {why}"))
}

fn failed(error: Error) -> Failed {
    let fault = match error {
        Error::Refused => Fault::broken("it refused the stream"),
        Error::Reset(code) => Fault::broken(format_args!("it reset the stream with code {code}")),
        Error::Malformed => malformed("it breaks the rules of HTTP/2 for fields or lengths"),
        Error::Violation(why) => Fault::broken(format_args!("it does not speak HTTP/2: {why}")),
    };
    let is_refused = error == Error::Refused;
    Failed { fault, is_unseen: is_refused, is_orderly: is_refused }
}
