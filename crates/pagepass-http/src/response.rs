//! The head of an HTTP/1 response, read as strictly as an intermediary must (RFC 9112, section 6.3).
//!
//! The connection is used again for other clients, so a response whose end is in any doubt is
//! refused.

use std::mem::MaybeUninit;

use crate::body::Reader;
use crate::{Field, Status, field, hop};

/// The most bytes in a head. Applications set long cookies and security policies.
pub const MAX_HEAD: usize = 64 << 10;
/// The most header lines.
pub const MAX_FIELDS: usize = 256;

/// Room for a response's header lines, to keep on the stack.
pub type Slots<'a> = [MaybeUninit<Field<'a>>; MAX_FIELDS];

/// Fresh [`Slots`].
pub const fn slots<'a>() -> Slots<'a> {
    [const { MaybeUninit::uninit() }; MAX_FIELDS]
}

/// A whole, valid head.
#[derive(Debug)]
pub struct Head<'a> {
    /// From 100 to 999.
    pub status: Status,
    /// Every header line, in order.
    pub fields: &'a [Field<'a>],
    /// The bytes of input that the head took.
    pub len: usize,
    /// The value of `Content-Length`. After HEAD it describes a body that is not sent.
    pub content_length: Option<u64>,
    /// What follows the head.
    pub body: Reader,
    /// Whether another request may be sent once the body has ended.
    pub keep_alive: bool,
}

const LONG_HEAD: &str = "its head is over 64 KiB or 256 fields";

/// Parses the head at the start of `input`. `None` means that more bytes are needed.
///
/// # Errors
///
/// What is wrong with the response, as the end of a sentence.
pub fn parse<'s, 'a: 's>(
    input: &'a [u8],
    answers_head: bool,
    slots: &'s mut Slots<'a>,
) -> Result<Option<Head<'s>>, &'static str> {
    let (mut raw, config) = (httparse::Response::new(&mut []), httparse::ParserConfig::default());
    let start = &input[..input.len().min(MAX_HEAD)];
    let len = match config.parse_response_with_uninit_headers(&mut raw, start, slots) {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(httparse::Status::Partial) if input.len() < MAX_HEAD => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Err(LONG_HEAD);
        }
        Err(_) if matches!(input, [0x15 | 0x16, 3, ..]) => return Err("it is TLS (use https://)"),
        Err(_) if matches!(input, [0, _, _, 4 | 7, ..]) => return Err("it is HTTP/2 (use h2c://)"),
        Err(httparse::Error::Version | httparse::Error::Status) => return Err("it is not HTTP/1"),
        Err(_) => return Err("a header line is malformed"),
    };
    let status =
        raw.code.filter(|&code| code >= 100).map(Status).ok_or("its status is below 100")?;
    let (fields, is_new) = (&*raw.headers, raw.version == Some(1));
    let (content_length, is_chunked) = framing(fields, is_new)?;
    let says =
        |word: &[u8]| hop::list(fields, "connection").any(|it| it.eq_ignore_ascii_case(word));
    let has_body = status.has_content() && !answers_head;
    let body = match content_length {
        _ if !has_body => Reader::of_length(0),
        Some(len) => Reader::of_length(len),
        None if is_chunked => Reader::chunked(),
        None => Reader::until_close(),
    };
    // Many an application sends the body that it describes, even where there must be none. Its
    // bytes would pass for the next client's response.
    let may_send_body = !has_body && (is_chunked || content_length.map_or(answers_head, |n| n > 0));
    let persists = !says(b"close") && (is_new || says(b"keep-alive"));
    let keep_alive = persists && !may_send_body && !body.ends_with_close();
    Ok(Some(Head { status, fields, len, content_length, body, keep_alive }))
}

/// The declared length, and whether the body is chunked.
fn framing(fields: &[Field<'_>], is_new: bool) -> Result<(Option<u64>, bool), &'static str> {
    let (mut length, mut is_chunked) = (None, false);
    for Field { name, value } in fields {
        if name.eq_ignore_ascii_case("content-length") {
            let len = field::number(value).filter(|&len| i64::try_from(len).is_ok());
            if len.is_none() || length.is_some_and(|known| Some(known) != len) {
                return Err("its Content-Length is not one number");
            }
            length = len;
        } else if name.eq_ignore_ascii_case("transfer-encoding")
            && (std::mem::replace(&mut is_chunked, true) || !value.eq_ignore_ascii_case(b"chunked"))
        {
            return Err("its Transfer-Encoding is not one chunked");
        }
    }
    if is_chunked && (length.is_some() || !is_new) {
        return Err("it has Transfer-Encoding with Content-Length, or with HTTP/1.0");
    }
    Ok((length, is_chunked))
}
