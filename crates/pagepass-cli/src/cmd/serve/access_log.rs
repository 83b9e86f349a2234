//! The access log. A line is written when its response has left or failed, with the body bytes
//! that the socket really took.

use std::io::Write;
use std::net::IpAddr;
use std::time::Instant;

use pagepass_http::{Known, Request, Status};

use crate::daemon::log::{self, Log, Writer, escape_text};

/// What nginx logs for a client that left before it was answered.
pub const CLIENT_LEFT: Status = Status(499);

/// Spare notes kept per worker.
const SPARES: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    /// The format of Apache and nginx
    #[default]
    Combined,
    /// One JSON object a line
    Json,
}

impl From<Format> for log::Format {
    fn from(format: Format) -> Self {
        if format == Format::Json { Self::Json } else { Self::Text }
    }
}

/// One worker's end of the log.
pub struct AccessLog {
    writer: Writer,
    format: Format,
    spares: Vec<Vec<u8>>,
}

/// What the log keeps of a request until its response has left.
pub struct Note {
    /// The method, target, host, referrer and user agent, end to end.
    text: Vec<u8>,
    ends: [u32; 5],
    protocol: &'static str,
    client: Option<IpAddr>,
    start: Instant,
}

impl AccessLog {
    pub fn new(log: &Log, format: Format) -> Self {
        Self { writer: log.writer(), format, spares: Vec::new() }
    }

    /// `request` is `None` for one that could not be parsed.
    pub fn begin(
        &mut self,
        request: Option<&Request<'_>>,
        client: Option<IpAddr>,
        now: Instant,
    ) -> Note {
        let mut text = self.spares.pop().unwrap_or_default();
        let parts = request.map_or([&[][..]; 5], |request| {
            let first = |known| request.values(known).next().unwrap_or_default();
            [
                request.method_name.as_bytes(),
                request.target,
                request.authority,
                first(Known::Referer),
                first(Known::UserAgent),
            ]
        });
        let ends = parts.map(|part| {
            text.extend_from_slice(part);
            text.len() as u32
        });
        Note {
            text,
            ends,
            protocol: request.map_or("", |request| request.version.name()),
            client,
            start: now,
        }
    }

    pub fn finish(&mut self, mut note: Note, status: Status, bytes: u64, now: Instant) {
        let mut start = 0;
        let [method, target, host, referrer, agent] = note
            .ends
            .map(|end| &note.text[std::mem::replace(&mut start, end as usize)..end as usize]);
        match self.format {
            Format::Json => self.writer.record(|record| {
                match note.client {
                    Some(client) => record.ip("client", client),
                    None => record.text("client", ""),
                };
                record
                    .text("host", host)
                    .text("method", method)
                    .text("target", target)
                    .text("protocol", note.protocol);
                record
                    .number("status", status.0)
                    .number("bytes", bytes)
                    .seconds("seconds", now - note.start);
                record.text("referer", referrer).text("user_agent", agent);
            }),
            Format::Combined => self.writer.line(|line, clock| {
                push_client(line, note.client);
                line.extend_from_slice(b" - - [");
                clock.common(line);
                line.extend_from_slice(b"] \"");
                push_or_dash(line, method);
                if !method.is_empty() {
                    line.push(b' ');
                    escape_text(line, target);
                    line.push(b' ');
                    line.extend_from_slice(note.protocol.as_bytes());
                }
                line.push(b'"');
                for number in [status.0.into(), bytes] {
                    line.push(b' ');
                    line.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
                }
                for value in [referrer, agent] {
                    line.extend_from_slice(b" \"");
                    push_or_dash(line, value);
                    line.push(b'"');
                }
            }),
        }
        if self.spares.len() < SPARES && note.text.capacity() <= 4096 {
            note.text.clear();
            self.spares.push(note.text);
        }
    }

    pub fn flush(&mut self) {
        self.writer.flush();
    }
}

fn push_or_dash(line: &mut Vec<u8>, value: &[u8]) {
    escape_text(line, if value.is_empty() { b"-" } else { value });
}

fn push_client(line: &mut Vec<u8>, client: Option<IpAddr>) {
    match client {
        None => line.push(b'-'),
        // By hand: `Display` would cost as much as the rest of the line.
        Some(IpAddr::V4(client)) => {
            for octet in client.octets() {
                line.extend_from_slice(itoa::Buffer::new().format(octet).as_bytes());
                line.push(b'.');
            }
            line.pop();
        }
        Some(client) => drop(write!(line, "{client}")),
    }
}
