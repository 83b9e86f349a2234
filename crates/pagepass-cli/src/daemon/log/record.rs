//! The fields of one line. Whatever a value holds, it stays one value on one line.

use std::fmt::{self, Display};
use std::io::Write;
use std::net::IpAddr;
use std::time::Duration;

use super::{Clock, Format};

use crate::base::json;

/// A line being written. Keys are the program's own and are not escaped.
pub struct Record<'a> {
    line: &'a mut Vec<u8>,
    format: Format,
}

impl<'a> Record<'a> {
    pub(super) fn start(line: &'a mut Vec<u8>, format: Format, clock: &mut Clock) -> Self {
        if format == Format::Json {
            line.extend_from_slice(b"{\"time\":\"");
        }
        clock.rfc3339(line);
        if format == Format::Json {
            line.push(b'"');
        }
        Self { line, format }
    }

    /// For key=value pairs at the end of a line of another shape.
    pub fn after(line: &'a mut Vec<u8>) -> Self {
        Self { line, format: Format::Text }
    }

    pub(super) fn end(self) {
        if self.format == Format::Json {
            self.line.push(b'}');
        }
    }

    /// Text, which need not be UTF-8.
    pub fn text(&mut self, key: &str, value: impl AsRef<[u8]>) -> &mut Self {
        let value = value.as_ref();
        self.key(key);
        if self.format == Format::Text && is_bare(value) {
            self.line.extend_from_slice(value);
            return self;
        }
        self.line.push(b'"');
        match self.format {
            Format::Text => escape_text(self.line, value),
            Format::Json => json::escape(self.line, value),
        }
        self.line.push(b'"');
        self
    }

    /// Text from `Display`; slower than the other kinds. It is cut at 512 bytes.
    pub fn display(&mut self, key: &str, value: impl Display) -> &mut Self {
        let mut text = [0; 512];
        let len = print(&mut text, format_args!("{value}"));
        self.text(key, &text[..len])
    }

    /// An IP address.
    pub fn ip(&mut self, key: &str, value: IpAddr) -> &mut Self {
        let IpAddr::V4(value) = value.to_canonical() else { return self.display(key, value) };
        let (mut text, mut len) = ([b'.'; 16], 0);
        for octet in value.octets() {
            let mut digits = itoa::Buffer::new();
            let digits = digits.format(octet).as_bytes();
            text[len..len + digits.len()].copy_from_slice(digits);
            len += digits.len() + 1;
        }
        self.text(key, &text[..len - 1])
    }

    /// A whole number.
    pub fn number(&mut self, key: &str, value: impl itoa::Integer) -> &mut Self {
        self.key(key);
        self.line.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
        self
    }

    /// A time in seconds, to the millisecond.
    pub fn seconds(&mut self, key: &str, value: Duration) -> &mut Self {
        self.number(key, value.as_secs());
        push_millis(self.line, value.subsec_millis());
        self
    }

    fn key(&mut self, key: &str) {
        let (before, after): (&[u8], &[u8]) = match self.format {
            Format::Text => (b" ", b"="),
            Format::Json => (b",\"", b"\":"),
        };
        self.line.extend_from_slice(before);
        self.line.extend_from_slice(key.as_bytes());
        self.line.extend_from_slice(after);
    }
}

pub(super) fn push_millis(line: &mut Vec<u8>, millis: u32) {
    let digit = |place: u32| b'0' + (millis / place % 10) as u8;
    line.extend_from_slice(&[b'.', digit(100), digit(10), digit(1)]);
}

/// Formats into `buffer` what fits, and returns its length.
fn print(buffer: &mut [u8], text: fmt::Arguments<'_>) -> usize {
    let size = buffer.len();
    let mut rest = buffer;
    let _ = rest.write_fmt(text);
    size - rest.len()
}

fn is_plain(byte: u8) -> bool {
    matches!(byte, b' '..=b'~') & (byte != b'"') & (byte != b'\\')
}

// These two fold where they could stop early, so that they compile to vector code.
fn all_plain(value: &[u8]) -> bool {
    value.iter().fold(true, |plain, &byte| plain & is_plain(byte))
}

fn is_bare(value: &[u8]) -> bool {
    value.iter().fold(!value.is_empty(), |bare, &byte| bare & is_plain(byte) & (byte != b' '))
}

/// Appends `value` with quotes, backslashes and all but printable ASCII as `\xHH`, as nginx does.
pub fn escape_text(line: &mut Vec<u8>, value: &[u8]) {
    if all_plain(value) {
        return line.extend_from_slice(value);
    }
    for &byte in value {
        if is_plain(byte) {
            line.push(byte);
        } else {
            let _ = write!(line, "\\x{byte:02X}");
        }
    }
}
