//! Writes records in the form that their reader wants.

use std::time::Duration;

use super::records::{Grammar, Record};
use super::syslog::{Syslog, cut};
use crate::base::failure::printable;
use crate::base::json;
use crate::daemon::log::Clock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// The lines as they are
    Raw,
    /// Each line after the name of its log, safe for a terminal
    Prefix,
    /// An object on each line, with time, host, file and message
    #[value(aliases = ["jsonl", "ndjson"])]
    Json,
    /// RFC 5424
    #[value(alias = "rfc5424")]
    Syslog,
}

/// Where some lines were written.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub host: &'a str,
    pub file: &'a [u8],
}

#[derive(Clone)]
pub struct Renderer {
    pub(super) grammar: Grammar,
    pub(super) format: Format,
    pub(super) syslog: Syslog,
    /// The most bytes in a syslog message or a line of JSON.
    pub(super) size: usize,
    /// How long a log must be quiet before its last record counts as finished.
    pub patience: Duration,
}

impl Renderer {
    /// Whether lines leave as they came, so that nothing need read them.
    pub fn is_untouched(&self) -> bool {
        self.format == Format::Raw && !self.grammar.joins()
    }

    /// Appends the finished records of `lines`, and returns how many bytes they took. The rest
    /// waits for more lines, or for `is_over`.
    pub fn render(&self, origin: Origin, lines: &[u8], is_over: bool, out: &mut Vec<u8>) -> usize {
        let (label, mut now) = (self.label(origin), Vec::new());
        Clock::default().rfc3339(&mut now);
        let now = String::from_utf8_lossy(&now);
        self.grammar.scan(lines, is_over, out, |record, out| {
            let time = if record.time.is_empty() { &now } else { record.time };
            match self.format {
                Format::Raw => {
                    out.extend_from_slice(&record.text);
                    out.push(b'\n');
                }
                Format::Prefix => write_prefixed(&label, record, out),
                Format::Json => write_json(&label, time, record, self.size, out),
                Format::Syslog => self.syslog.write(&label, time, record, self.size, out),
            }
        })
    }

    /// The part that all records of a log share.
    fn label(&self, Origin { host, file }: Origin) -> Vec<u8> {
        match self.format {
            Format::Raw => Vec::new(),
            Format::Prefix => {
                printable(format_args!("{host}{}: ", String::from_utf8_lossy(file))).into_bytes()
            }
            Format::Json => {
                let mut label = br#"","host":""#.to_vec();
                json::escape(&mut label, host.as_bytes());
                label.extend(br#"","file":""#);
                json::escape(&mut label, file);
                label
            }
            Format::Syslog => Syslog::label(host, file),
        }
    }
}

/// A record that does not fit in `size` becomes several objects, all but the last marked partial.
fn write_json(label: &[u8], time: &str, record: &Record, size: usize, out: &mut Vec<u8>) {
    const PARTIAL: &[u8] = b"\",\"partial\":true}\n";
    let mut text = &*record.text;
    loop {
        let start = out.len();
        out.extend_from_slice(br#"{"time":""#);
        out.extend_from_slice(time.as_bytes());
        out.extend_from_slice(label);
        if !record.stream.is_empty() {
            out.extend_from_slice(br#"","stream":""#);
            out.extend_from_slice(record.stream.as_bytes());
        }
        out.extend_from_slice(br#"","message":""#);
        // However long the path is, some text goes with it.
        let room = size.saturating_sub(out.len() - start + PARTIAL.len()).max(256);
        let (start, mut len) = (out.len(), cut(text, room));
        json::escape(out, &text[..len]);
        while out.len() - start > room {
            len = cut(text, len * room / (out.len() - start));
            out.truncate(start);
            json::escape(out, &text[..len]);
        }
        text = &text[len..];
        if text.is_empty() {
            return out.extend_from_slice(b"\"}\n");
        }
        out.extend_from_slice(PARTIAL);
    }
}

/// Of the control characters, only tabs get through: the others could drive the terminal.
fn write_prefixed(label: &[u8], record: &Record, out: &mut Vec<u8>) {
    for line in record.text.split(|&byte| byte == b'\n') {
        out.extend_from_slice(label);
        if line.iter().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~' | b'\t')) {
            out.extend_from_slice(line);
        } else {
            let fields: Vec<_> = String::from_utf8_lossy(line).split('\t').map(printable).collect();
            out.extend_from_slice(fields.join("\t").as_bytes());
        }
        out.push(b'\n');
    }
}
