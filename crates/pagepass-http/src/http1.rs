//! The head of an HTTP/1 request, and how its body is framed (RFC 9112).
//!
//! Anything that two parsers might frame differently is refused, so that no proxy in front can
//! be made to disagree with us about where a request ends.

use std::mem::MaybeUninit;

pub use crate::grammar::is_authority;
use crate::{Field, Known, Request, Status, Version, field};

/// The most bytes in a head. Browsers' cookies reach 8 to 16 KiB.
pub const MAX_HEAD: usize = 32 << 10;
/// The most bytes in a target: a path of 4,096 bytes, each escaped, and a query.
pub const MAX_TARGET: usize = 16 << 10;
/// The most header lines.
pub const MAX_FIELDS: usize = 128;

/// Room for a request's header lines, to keep on the stack.
pub type Slots<'a> = [MaybeUninit<Field<'a>>; MAX_FIELDS];

/// Fresh [`Slots`].
pub const fn slots<'a>() -> Slots<'a> {
    [const { MaybeUninit::uninit() }; MAX_FIELDS]
}

/// A whole, valid head.
#[derive(Debug)]
pub struct Head<'a> {
    /// What was asked.
    pub request: Request<'a>,
    /// The bytes of input that the head took.
    pub len: usize,
    /// What follows it.
    pub body: Framing,
    /// Whether the client may send another request on this connection.
    pub keep_alive: bool,
    /// Whether the client waits for `100 Continue` before it sends the body.
    pub expects_continue: bool,
}

/// Where a request's body ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// After this many bytes; 0 if there is no body.
    Length(u64),
    /// After the last chunk.
    Chunked,
}

/// Why a request is refused. The connection cannot be used further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The status to answer with.
    pub status: Status,
    /// What is wrong, for the response's text.
    pub why: &'static str,
}

pub(crate) const fn bad(why: &'static str) -> Refusal {
    Refusal { status: Status::BAD_REQUEST, why }
}

const LONG_TARGET: Refusal =
    Refusal { status: Status::URI_TOO_LONG, why: "the target is over 16 KiB" };
const LONG_HEAD: Refusal =
    Refusal { status: Status::FIELDS_TOO_LARGE, why: "the head is over 32 KiB or 128 fields" };

/// Parses the head at the start of `input`. `None` means that more bytes are needed.
pub fn parse<'s, 'a: 's>(
    input: &'a [u8],
    slots: &'s mut Slots<'a>,
) -> Result<Option<Head<'s>>, Refusal> {
    let mut raw = httparse::Request::new(&mut []);
    let len = match raw.parse_with_uninit_headers(&input[..input.len().min(MAX_HEAD)], slots) {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(httparse::Status::Partial) if input.len() < MAX_HEAD => return Ok(None),
        Ok(httparse::Status::Partial) if raw.method.is_some() && raw.path.is_none() => {
            return Err(LONG_TARGET);
        }
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Err(LONG_HEAD);
        }
        Err(httparse::Error::Version) => {
            return unknown_version(input, raw.path.unwrap_or_default());
        }
        Err(_) if input.starts_with(b"\x16\x03") => {
            return Err(bad("this port speaks plain HTTP; use http://"));
        }
        Err(_) => return Err(bad("the request line or a header line is malformed")),
    };
    let (method, target) =
        (raw.method.unwrap_or_default(), raw.path.unwrap_or_default().as_bytes());
    if target.len() > MAX_TARGET {
        return Err(LONG_TARGET);
    }
    let (authority, target) = split_target(method, target)?;
    let version = if raw.version == Some(0) { Version::Http10 } else { Version::Http11 };
    let request = Request::new(method, target, authority, version, raw.headers);
    check_host(&request)?;
    let (body, keep_alive) = (framing(&request)?, keeps_alive(&request));
    Ok(Some(Head { request, len, body, keep_alive, expects_continue: expects_continue(&request)? }))
}

/// 505 for a well-formed version that is not ours, 400 for anything else.
fn unknown_version<T>(input: &[u8], target: &str) -> Result<Option<T>, Refusal> {
    let start = (target.as_ptr().addr() + target.len() + 1).wrapping_sub(input.as_ptr().addr());
    let version = input.get(start..).unwrap_or(b"?");
    let fits =
        |(got, want): (&u8, &u8)| if *want == b'0' { got.is_ascii_digit() } else { got == want };
    match version.iter().zip(b"HTTP/0.0").all(fits) {
        true if version.len() < 8 => Ok(None),
        true => Err(Refusal { status: Status::VERSION_NOT_SUPPORTED, why: "use HTTP/1.1" }),
        false => Err(bad("the request line does not end in HTTP/1.1")),
    }
}

/// The authority, if the target is a whole URL (RFC 9112, 3.2.2), and the path and query.
fn split_target<'a>(method: &str, target: &'a [u8]) -> Result<(&'a [u8], &'a [u8]), Refusal> {
    if target.starts_with(b"/") || (target == b"*" && method == "OPTIONS") || method == "CONNECT" {
        return Ok((b"", target));
    }
    let url = field::after("http://", target).or_else(|| field::after("https://", target));
    let url = url.ok_or(bad("the target is neither a path nor a URL"))?;
    match url.split_at(url.iter().position(|byte| b"/?".contains(byte)).unwrap_or(url.len())) {
        (b"", _) => Err(bad("the URL has no host")),
        (authority, b"") => Ok((authority, b"/")),
        parts => Ok(parts),
    }
}

fn check_host(request: &Request<'_>) -> Result<(), Refusal> {
    match request.value(Known::Host) {
        Some(host) if !is_authority(host) => Err(bad("Host is not a host name")),
        None if request.has(Known::Host) || request.version == Version::Http11 => {
            Err(bad("send exactly one Host field"))
        }
        _ if !is_authority(request.authority) => Err(bad("the URL's host is not a host name")),
        _ => Ok(()),
    }
}

/// RFC 9112, 6.3.
fn framing(request: &Request<'_>) -> Result<Framing, Refusal> {
    if request.has(Known::TransferEncoding) {
        if request.has(Known::ContentLength) || request.version == Version::Http10 {
            return Err(bad("Transfer-Encoding needs HTTP/1.1 and no Content-Length"));
        }
        let is_chunked = |coding: &[u8]| coding.eq_ignore_ascii_case(b"chunked");
        let mut codings = request.list(Known::TransferEncoding).rev();
        return match (codings.next(), codings.next()) {
            (Some(last), None) if is_chunked(last) => Ok(Framing::Chunked),
            (Some(last), Some(other)) if is_chunked(last) && !is_chunked(other) => Err(Refusal {
                status: Status::NOT_IMPLEMENTED,
                why: "the only transfer coding is chunked",
            }),
            _ => Err(bad("Transfer-Encoding must end in one chunked")),
        };
    }
    if !request.has(Known::ContentLength) {
        return Ok(Framing::Length(0));
    }
    let length = request.value(Known::ContentLength).and_then(field::number);
    let length = length.filter(|&length| i64::try_from(length).is_ok());
    length.map(Framing::Length).ok_or(bad("Content-Length must be one number"))
}

fn keeps_alive(request: &Request<'_>) -> bool {
    let says = |word: &[u8]| {
        request.list(Known::Connection).any(|option| option.eq_ignore_ascii_case(word))
    };
    let persistent = request.version == Version::Http11 || says(b"keep-alive");
    // What follows a CONNECT may be tunnelled bytes rather than a request.
    persistent && !says(b"close") && request.method_name != "CONNECT"
}

fn expects_continue(request: &Request<'_>) -> Result<bool, Refusal> {
    if request.list(Known::Expect).any(|what| !what.eq_ignore_ascii_case(b"100-continue")) {
        return Err(Refusal {
            status: Status::EXPECTATION_FAILED,
            why: "only 100-continue can be met",
        });
    }
    Ok(request.has(Known::Expect) && request.version == Version::Http11)
}
