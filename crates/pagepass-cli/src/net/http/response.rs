//! A response: its head, and its body as a reader.

use std::io::{self, Read};
use std::net::TcpStream;
use std::time::{Duration, UNIX_EPOCH};

use pagepass_http::chunked::{Decoder, Next};
use pagepass_http::field;

use super::connection::{Connection, hung_up};
use super::{Busy, invalid};

const MAX_HEAD: usize = 256 << 10;
const MAX_FIELDS: usize = 1000;
/// How many responses of the 100s may come before the real one.
const MAX_INTERIM: usize = 16;

pub struct Response {
    pub status: u16,
    reason: String,
    fields: Vec<(String, Vec<u8>)>,
    connection: Connection,
    framing: Framing,
    /// The bytes that follow with no framing among them.
    span: u64,
    keeps_alive: bool,
}

enum Framing {
    /// `span` is all that is left.
    Length,
    Chunked(Decoder),
    UntilClose,
}

impl Response {
    pub(super) fn read(mut connection: Connection, method: &str) -> io::Result<Self> {
        for _ in 0..MAX_INTERIM {
            let mut response = Self::read_head(connection)?;
            if response.status >= 200 {
                let tunnel = method == "CONNECT" && response.status < 300;
                if !(method == "HEAD" || tunnel || matches!(response.status, 204 | 304)) {
                    response.find_framing()?;
                }
                return Ok(response);
            }
            connection = response.connection;
        }
        Err(invalid("the server sends nothing but interim responses"))
    }

    fn read_head(mut connection: Connection) -> io::Result<Self> {
        loop {
            let mut fields = vec![httparse::EMPTY_HEADER; MAX_FIELDS];
            let mut head = httparse::Response::new(&mut fields);
            let parsed = httparse::ParserConfig::default()
                .allow_obsolete_multiline_headers_in_responses(true)
                .allow_spaces_after_header_name_in_responses(true)
                .allow_multiple_spaces_in_response_status_delimiters(true)
                .ignore_invalid_headers_in_responses(true)
                .parse_response(&mut head, &connection.ahead)
                .map_err(|error| invalid(format!("the server's answer is not HTTP/1: {error}")))?;
            let httparse::Status::Complete(len) = parsed else {
                if connection.ahead.len() > MAX_HEAD {
                    return Err(invalid("the head of the server's answer is over 256 KiB"));
                }
                connection.read_ahead()?;
                continue;
            };
            let owned = |field: &httparse::Header| (field.name.to_owned(), field.value.to_vec());
            let fields = head.headers.iter().map(owned).collect();
            let (status, keeps_alive) = (head.code.unwrap_or_default(), head.version == Some(1));
            let reason = head.reason.unwrap_or_default().to_owned();
            connection.ahead.drain(..len);
            let framing = Framing::Length;
            return Ok(Self { status, reason, fields, connection, framing, span: 0, keeps_alive });
        }
    }

    /// RFC 9112, section 6.3.
    fn find_framing(&mut self) -> io::Result<()> {
        let is_coding = |name: &&[u8]| !name.eq_ignore_ascii_case(b"identity");
        let codings: Vec<_> = self.members("Transfer-Encoding").filter(is_coding).collect();
        let lengths: Vec<_> = self.members("Content-Length").map(field::number).collect();
        (self.framing, self.span) = match (&codings[..], &lengths[..]) {
            ([coding], _) if coding.eq_ignore_ascii_case(b"chunked") => {
                (Framing::Chunked(Decoder::for_response()), 0)
            }
            ([_, ..], _) => return Err(invalid("the server uses an unknown transfer coding")),
            ([], []) => (Framing::UntilClose, u64::MAX),
            ([], &[Some(len @ ..0x8000_0000_0000_0000), ref more @ ..])
                if more.iter().all(|&other| other == Some(len)) =>
            {
                (Framing::Length, len)
            }
            _ => return Err(invalid("the server's Content-Length is not one number")),
        };
        Ok(())
    }

    /// Such as `404 Not Found`.
    pub fn status_line(&self) -> String {
        format!("{} {}", self.status, self.reason).trim_end().to_owned()
    }

    /// The first field of this name, as it came.
    pub fn bytes(&self, name: &str) -> Option<&[u8]> {
        self.all(name).next()
    }

    /// The first field of this name, if it is text that could be sent back.
    pub fn field(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.bytes(name)?).ok().filter(|text| !text.contains(char::is_control))
    }

    pub(super) fn all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        let named = self.fields.iter().filter(move |(found, _)| found.eq_ignore_ascii_case(name));
        named.map(|(_, value)| value.trim_ascii())
    }

    fn members(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.all(name).flat_map(field::members)
    }

    /// What `Retry-After` says.
    pub fn retry_after(&self) -> Option<Duration> {
        let value = self.bytes("Retry-After")?;
        let seconds =
            field::number(value).or_else(|| Some(self.seconds_until(field::date(value)?)));
        seconds.map(Duration::from_secs)
    }

    /// By the server's clock if it tells the time, since ours may differ.
    fn seconds_until(&self, time: u64) -> u64 {
        let ours = || UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        time.saturating_sub(self.bytes("Date").and_then(field::date).unwrap_or_else(ours))
    }

    /// How long until a used-up quota is renewed.
    fn rate_limit_reset(&self) -> Option<Duration> {
        /// A larger number is a time since 1970, as GitHub sends it.
        const LONGEST_DELAY: u64 = 1_000_000_000;
        // The IETF's draft and Hugging Face: `"name";r=0;t=20` for each quota.
        let quota = |member: &[u8]| {
            let parameters = || member.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
            let get = |name| parameters().find_map(|text| field::number(field::after(name, text)?));
            Some((get("r=").unwrap_or(0) == 0, get("t=").or_else(|| get("reset="))?))
        };
        let listed = self.members("RateLimit").filter_map(quota).max().map(|(_, seconds)| seconds);
        let single = |name| field::number(self.bytes(name)?);
        let reset =
            listed.or_else(|| single("RateLimit-Reset")).or_else(|| single("X-RateLimit-Reset"))?;
        let seconds = if reset > LONGEST_DELAY { self.seconds_until(reset) } else { reset };
        Some(Duration::from_secs(seconds))
    }

    /// `Some` if this says to try again later. `who` sent it.
    pub fn busy(&self, who: &str) -> Option<Busy> {
        let is_used_up = self.bytes("X-RateLimit-Remaining") == Some(b"0");
        let wait = match self.status {
            429 => self.retry_after().or_else(|| self.rate_limit_reset()),
            408 | 425 | 500 | 502..=504 | 520..=524 => self.retry_after(),
            // GitHub's way to say 429.
            403 => Some(self.retry_after().or(self.rate_limit_reset().filter(|_| is_used_up))?),
            _ => return None,
        };
        Some(Busy { message: format!("{who} answered {}", self.status_line()), wait })
    }

    /// What is left of the body, if the server has said how long it is.
    pub fn remaining(&self) -> Option<u64> {
        matches!(self.framing, Framing::Length).then_some(self.span)
    }

    /// The whole body, which may have at most `limit` bytes.
    pub fn body(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        self.take(limit as u64 + 1).read_to_end(&mut body)?;
        if body.len() > limit { Err(invalid("the server's answer is too long")) } else { Ok(body) }
    }

    /// The socket and a count, if that many bytes of the body can be spliced from it now. Report
    /// what was taken to [`spliced`](Self::spliced).
    pub fn spliceable(&self) -> Option<(&TcpStream, u64)> {
        let known = self.span > 0 && !matches!(self.framing, Framing::UntilClose);
        Some((self.connection.bare().filter(|_| known)?, self.span))
    }

    /// Unless `len` bytes of the body are here, waits briefly for them and more. A reader that
    /// keeps up with its link would otherwise wake, and write, for every few packets.
    pub fn gather(&self, len: u64) {
        const MOST: u64 = 1 << 20;
        /// More than TLS can have taken from the socket and not yet handed over.
        const TAKEN: u64 = 256 << 10;
        let socket = self.connection.socket();
        let is_promised = !matches!(self.framing, Framing::UntilClose) && self.span > TAKEN;
        if is_promised && rustix::io::ioctl_fionread(socket).is_ok_and(|held| held < len) {
            crate::net::gather(socket, (self.span - TAKEN).min(MOST));
        }
    }

    pub fn spliced(&mut self, len: u64) {
        self.span -= len;
    }

    /// Puts an error of the [`spliceable`](Self::spliceable) socket into the words of `read`.
    pub fn explain(&self, error: io::Error) -> io::Error {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => hung_up(),
            _ => self.connection.timed(error),
        }
    }

    /// The connection, if the body has been read and another request may follow.
    pub fn into_idle(self) -> Option<Connection> {
        let closes = self.members("Connection").any(|word| word.eq_ignore_ascii_case(b"close"));
        let is_over = self.remaining() == Some(0) && self.connection.ahead.is_empty();
        (self.keeps_alive && !closes && is_over).then_some(self.connection)
    }

    /// The connection, if this says yes to a CONNECT.
    pub(super) fn into_tunnel(self) -> Option<Connection> {
        (self.status < 300 && self.connection.ahead.is_empty()).then_some(self.connection)
    }

    /// Consumes chunk framing until data follows or the body has ended.
    fn find_span(&mut self) -> io::Result<()> {
        while let (0, Framing::Chunked(decoder)) = (self.span, &mut self.framing) {
            if self.connection.ahead.is_empty() {
                self.connection.read_ahead()?;
            }
            let mut rest = self.connection.ahead.as_slice();
            let next = decoder.decode(&mut rest);
            let used = self.connection.ahead.len() - rest.len();
            self.connection.ahead.drain(..used);
            match next.map_err(|_| invalid("the server's chunked encoding is malformed"))? {
                Next::NeedMore => {}
                Next::Data(len) => self.span = len,
                Next::End => self.framing = Framing::Length,
            }
        }
        Ok(())
    }
}

impl Read for Response {
    /// Returns 0 only at the true end: a body that is cut short is an error.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.find_span()?;
        let len = self.span.min(buffer.len() as u64) as usize;
        if len == 0 {
            return Ok(0);
        }
        let read = self.connection.read(&mut buffer[..len])?;
        if read == 0 && !matches!(self.framing, Framing::UntilClose) {
            return Err(hung_up());
        }
        self.span -= read as u64;
        Ok(read)
    }
}
