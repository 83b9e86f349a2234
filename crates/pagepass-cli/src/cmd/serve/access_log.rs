//! The access log. A line is written when its response has left or failed, with the body bytes
//! that the socket really took.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use pagepass_http::{Known, Request, Status};

use super::clients::{push_address, push_request_id};
use super::stats::{Stats, StoreResult};
use crate::daemon::log::{self, Log, Record, Writer, escape_text};
use crate::daemon::metrics::Handle;
use crate::daemon::upstream::Backend;
use crate::net::link;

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
    /// key=value pairs
    Text,
}

macro_rules! fields {
    ($($variant:ident $key:literal)*) => {
        /// What a line can have beside its time.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
        pub enum Field {
            $(#[value(name = $key)] #[serde(rename = $key)] $variant,)*
        }

        impl Field {
            const ALL: &[Self] = &[$(Self::$variant,)*];

            fn key(self) -> &'static str {
                [$($key,)*][self as usize]
            }
        }
    };
}

fields! {
    Client "client" Host "host" Method "method" Target "target" Protocol "protocol"
    Status "status" Bytes "bytes" Seconds "seconds" Referer "referer" UserAgent "user_agent"
    User "user" Destination "destination" RequestId "request_id" Upstream "upstream" UpstreamStatus "upstream_status"
    ConnectSeconds "connect_seconds" UpstreamSeconds "upstream_seconds" Store "store"
}

#[derive(Clone)]
pub struct Layout {
    pub format: Format,
    fields: Vec<Field>,
}

impl Layout {
    pub fn new(format: Format, chosen: &[Field]) -> Self {
        let has_all = chosen.is_empty() && format != Format::Combined;
        Self { format, fields: if has_all { Field::ALL } else { chosen }.into() }
    }
}

impl From<Format> for log::Format {
    fn from(format: Format) -> Self {
        if format == Format::Json { Self::Json } else { Self::Text }
    }
}

/// One worker's end of the log, and of the metrics that are about whole requests.
pub struct AccessLog {
    /// `None` if only the metrics are on.
    output: Option<(Writer, Layout)>,
    stats: Handle<Stats>,
    spares: Vec<Vec<u8>>,
}

/// What is kept of a request until its response has left.
pub struct Note {
    /// The method, target, host, referrer, user agent and id, end to end.
    text: Vec<u8>,
    ends: [u32; 6],
    protocol: &'static str,
    client: Option<IpAddr>,
    start: Instant,
    facts: Facts,
    /// They overrule the others, if they have come.
    late: Option<LateFacts>,
    pub upstream: Option<Box<UpstreamNote>>,
}

/// What the handler has found out.
#[derive(Clone, Default)]
pub struct Facts {
    /// The site's slot in the metrics.
    pub site: u16,
    /// Only a name that has been verified.
    pub user: Option<Box<[u8]>>,
    /// The new path of a MOVE.
    pub destination: Option<Box<[u8]>>,
    pub store: Option<StoreResult>,
}

/// From a handler on another thread.
pub type LateFacts = Arc<OnceLock<Facts>>;

/// How the last upstream did. The times count from the moment that it was needed.
pub struct UpstreamNote {
    pub backend: Option<Arc<Backend>>,
    pub status: Option<Status>,
    pub connect: Option<Duration>,
    pub head: Duration,
}

impl Note {
    pub fn learn(&mut self, facts: Facts) {
        (self.facts, self.late) = (facts, None);
    }

    pub fn learn_later(&mut self, so_far: Facts) -> LateFacts {
        self.facts = so_far;
        Arc::clone(self.late.insert(Arc::default()))
    }

    /// Whether it will become a line.
    pub fn is_written(&self) -> bool {
        !self.text.is_empty()
    }

    fn facts(&self) -> &Facts {
        self.late.as_ref().and_then(|late| late.get()).unwrap_or(&self.facts)
    }

    fn parts(&self) -> [&[u8]; 6] {
        let mut start = 0;
        self.ends.map(|end| &self.text[std::mem::replace(&mut start, end as usize)..end as usize])
    }

    /// Adds `fields` to a line, leaving out those about a user or an upstream that it lacks.
    fn push(&self, fields: &[Field], (status, bytes, time): Outcome, line: &mut Record<'_>) {
        let [method, target, host, referrer, agent, id] = self.parts();
        let upstream = self.upstream.as_deref();
        for &field in fields {
            let key = field.key();
            let _ = match field {
                Field::Client => Some(match self.client {
                    Some(client) => line.ip(key, client),
                    None => line.text(key, ""),
                }),
                Field::Host => Some(line.text(key, host)),
                Field::Method => Some(line.text(key, method)),
                Field::Target => Some(line.text(key, target)),
                Field::Protocol => Some(line.text(key, self.protocol)),
                Field::Status => Some(line.number(key, status.0)),
                Field::Bytes => Some(line.number(key, bytes)),
                Field::Seconds => Some(line.seconds(key, time)),
                Field::Referer => Some(line.text(key, referrer)),
                Field::UserAgent => Some(line.text(key, agent)),
                Field::User => self.facts().user.as_ref().map(|user| line.text(key, user)),
                Field::Destination => {
                    self.facts().destination.as_ref().map(|to| line.text(key, to))
                }
                Field::RequestId => Some(line.text(key, id)),
                Field::Upstream => {
                    upstream.and_then(|it| it.backend.as_ref()).map(|it| line.text(key, &it.label))
                }
                Field::UpstreamStatus => {
                    upstream.and_then(|it| it.status).map(|it| line.number(key, it.0))
                }
                Field::ConnectSeconds => {
                    upstream.and_then(|it| it.connect).map(|it| line.seconds(key, it))
                }
                Field::Store => self.facts().store.map(|it| line.text(key, it.name())),
                Field::UpstreamSeconds => upstream.map(|it| line.seconds(key, it.head)),
            };
        }
    }
}

/// The status, the body's bytes, and the time taken.
type Outcome = (Status, u64, Duration);

impl AccessLog {
    pub fn new(log: Option<&(Log, Layout)>, stats: Handle<Stats>) -> Self {
        let output = log.map(|(log, layout)| (log.writer(), layout.clone()));
        Self { output, stats, spares: Vec::new() }
    }

    /// `request` comes with its id, and is `None` for one that could not be parsed.
    pub fn begin(
        &mut self,
        request: Option<(&Request<'_>, &mut u64)>,
        client: Option<IpAddr>,
        now: Instant,
    ) -> Note {
        let (mut text, mut ends, mut protocol) = (Vec::new(), [0; 6], "");
        if let Some(((request, id), (_, layout))) = request.zip(self.output.as_ref()) {
            text = self.spares.pop().unwrap_or_default();
            let first = |known| request.values(known).next().unwrap_or_default();
            let (method, referrer) = (request.method_name.as_bytes(), first(Known::Referer));
            let parts =
                [method, request.target, request.authority, referrer, first(Known::UserAgent)];
            for (part, end) in parts.into_iter().zip(&mut ends) {
                link::push_redacted(part, &mut text);
                *end = text.len() as u32;
            }
            if layout.fields.contains(&Field::RequestId) {
                push_request_id(request, id, &mut text);
            }
            (ends[5], protocol) = (text.len() as u32, request.version.name());
        }
        let (facts, late, upstream) = Default::default();
        Note { text, ends, protocol, client, start: now, facts, late, upstream }
    }

    pub fn finish(&mut self, mut note: Note, status: Status, bytes: u64, now: Instant) {
        let outcome = (status, bytes, now - note.start);
        self.stats.count_request(note.facts().site, outcome);
        note.facts().store.iter().for_each(|&result| self.stats.count_stored(result, bytes));
        let Some((writer, Layout { format, fields })) = &mut self.output else { return };
        match format {
            Format::Json | Format::Text => writer.record(|line| note.push(fields, outcome, line)),
            Format::Combined => writer.line(|line, clock| {
                let [method, target, _, referrer, agent, _] = note.parts();
                match note.client {
                    Some(client) => push_address(line, client),
                    None => line.push(b'-'),
                }
                line.extend_from_slice(b" - ");
                let start = line.len();
                push_or_dash(line, note.facts().user.as_deref().unwrap_or_default());
                // This column has no quotes.
                line[start..]
                    .iter_mut()
                    .filter(|byte| **byte == b' ')
                    .for_each(|byte| *byte = b'+');
                line.extend_from_slice(b" [");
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
                if !fields.is_empty() {
                    note.push(fields, outcome, &mut Record::after(line));
                } else if note.facts().destination.is_some() {
                    note.push(&[Field::Destination], outcome, &mut Record::after(line));
                }
            }),
        }
        if self.spares.len() < SPARES && note.text.capacity() <= 4096 {
            note.text.clear();
            self.spares.push(note.text);
        }
    }

    pub fn flush(&mut self) {
        self.output.iter_mut().for_each(|(writer, _)| writer.flush());
    }
}

fn push_or_dash(line: &mut Vec<u8>, value: &[u8]) {
    escape_text(line, if value.is_empty() { b"-" } else { value });
}
