//! Messages of RFC 5424, framed for a stream as in RFC 6587.

use std::io::Write;

use super::records::Record;

pub const FACILITIES: [&str; 24] = [
    "kern", "user", "mail", "daemon", "auth", "syslog", "lpr", "news", "uucp", "cron", "authpriv",
    "ftp", "ntp", "audit", "alert", "clock", "local0", "local1", "local2", "local3", "local4",
    "local5", "local6", "local7",
];
/// Room for the longest header and some text. RFC 5425 has every receiver take this much.
pub const LEAST_SIZE: u64 = 2048;
/// The bytes of a path that a header names.
const MAX_PATH: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Framing {
    /// A newline ends each message
    Newline,
    /// Each message starts with its length
    #[value(aliases = ["octet-counted", "octet-counting"])]
    Counted,
}

#[derive(Clone, Copy, Debug)]
pub struct Syslog {
    pub facility: u8,
    pub framing: Framing,
}

impl Syslog {
    /// What follows the time in each header, up to the inside of its structured data. 32473 is the
    /// enterprise number that RFC 5612 gives to nobody.
    pub fn label(host: &str, file: &[u8]) -> Vec<u8> {
        let word = |text: &[u8], limit| -> String {
            let plain = |&byte: &u8| if byte.is_ascii_graphic() { char::from(byte) } else { '_' };
            if text.is_empty() { "-".into() } else { text.iter().take(limit).map(plain).collect() }
        };
        let name = file.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        let mut label =
            format!(" {} {} - - [log@32473 file=\"", word(host.as_bytes(), 255), word(name, 48));
        let file = String::from_utf8_lossy(file);
        let start = (file.len().saturating_sub(MAX_PATH)..).find(|&at| file.is_char_boundary(at));
        for c in file[start.unwrap_or(0)..].chars() {
            label.extend(matches!(c, '"' | '\\' | ']').then_some('\\'));
            label.push(if c.is_control() { '_' } else { c });
        }
        (label + "\"").into_bytes()
    }

    /// Appends a record as messages of at most `size` bytes. A receiver would cut a longer one, or
    /// take its rest for a message with a header of its own.
    pub fn write(self, label: &[u8], time: &str, record: &Record, size: usize, out: &mut Vec<u8>) {
        let escaped;
        let mut text = &*record.text;
        if self.framing == Framing::Newline && memchr::memchr2(b'\n', 0, text).is_some() {
            escaped = escape(text);
            text = &escaped;
        }
        // A header's time has at most six digits after the point.
        let (time, zone) = time.split_at(time.len() - if time.ends_with('Z') { 1 } else { 6 });
        let time = &time[..time.len().min(26)];
        let priority = self.facility * 8 + if record.stream == "stderr" { 3 } else { 6 };
        let (mut digits, stream) = (itoa::Buffer::new(), record.stream);
        let (before, after) = if stream.is_empty() { ("", "] ") } else { (" stream=\"", "\"] ") };
        let start = ["<", digits.format(priority), ">1 ", time, zone].map(str::as_bytes);
        let end = [label, before.as_bytes(), stream.as_bytes(), after.as_bytes()];
        let header_len: usize = start.iter().chain(&end).map(|part| part.len()).sum();
        loop {
            let piece;
            (piece, text) = text.split_at(cut(text, size - header_len));
            if self.framing == Framing::Counted {
                let _ = write!(out, "{} ", header_len + piece.len());
            }
            start.iter().chain(&end).chain([&piece]).for_each(|part| out.extend_from_slice(part));
            out.extend((self.framing == Framing::Newline).then_some(b'\n'));
            if text.is_empty() {
                return;
            }
        }
    }
}

/// The bytes that end a message for some receiver, as rsyslog itself writes them.
fn escape(text: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(text.len());
    for &byte in text {
        match byte {
            b'\n' => escaped.extend(b"#012"),
            0 => escaped.extend(b"#000"),
            _ => escaped.push(byte),
        }
    }
    escaped
}

/// Where the first piece of `text` ends: within `room`, and not inside a character.
pub fn cut(text: &[u8], room: usize) -> usize {
    if text.len() <= room {
        return text.len();
    }
    (room - 3..=room).rev().find(|&at| text[at] & 0xc0 != 0x80).unwrap_or(room)
}
