//! A request's decoded fields, and the rules that they must keep (RFC 9113, sections 8.2 and 8.3).
//!
//! A field is held to HTTP/1's grammar too, so the handler sees nothing here that it would not see
//! there.

use super::hpack::FieldList;
use super::limits;
use super::priority::Priority;
use crate::grammar::{is_authority, is_lower_token, is_target, is_token, is_value};
use crate::http1::{MAX_TARGET, Refusal};
use crate::{Field, Request, Status, Version, field};

/// The head of the latest request. A worker needs one for all its connections.
#[derive(Debug, Default)]
pub struct Head {
    pub(super) fields: FieldList,
    shape: Shape,
}

/// What checking a request found out.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Shape {
    /// The places in the list of `:method`, `:scheme`, `:authority` and `:path`.
    pseudo: [Option<u8>; 4],
    pseudo_count: usize,
    has_host: bool,
    expects_continue: bool,
    expects_other: bool,
    pub content_length: Option<u64>,
    pub priority: Option<Priority>,
}

const METHOD: usize = 0;
const SCHEME: usize = 1;
const AUTHORITY: usize = 2;
const PATH: usize = 3;

/// Browsers send about 20 fields, and one more for each cookie.
const FIELDS_ON_STACK: usize = 40;

impl Head {
    /// Calls `handle` with the request.
    pub fn with_request<R>(&self, handle: impl FnOnce(&Request<'_>) -> R) -> R {
        // Names and the method were checked to be ASCII.
        let text = |bytes| str::from_utf8(bytes).unwrap_or_default();
        let regular = self.fields.iter().skip(self.shape.pseudo_count);
        let regular = regular.map(|(name, value)| Field { name: text(name), value });
        let (mut few, many): ([_; FIELDS_ON_STACK], Vec<_>);
        let fields = match regular.len() {
            len @ ..=FIELDS_ON_STACK => {
                few = [httparse::EMPTY_HEADER; FIELDS_ON_STACK];
                few.iter_mut().zip(regular).for_each(|(slot, field)| *slot = field);
                &few[..len]
            }
            _ => {
                many = regular.collect();
                &many[..]
            }
        };
        let authority = self.pseudo(AUTHORITY).unwrap_or_default();
        let method = text(self.pseudo(METHOD).unwrap_or_default());
        let target = self.pseudo(PATH).unwrap_or(authority);
        handle(&Request::new(method, target, authority, Version::Http2, fields))
    }

    /// Why the request must be answered with an error and not handled. The connection goes on.
    pub fn refusal(&self) -> Option<Refusal> {
        let (status, why) = if self.pseudo(PATH).is_some_and(|path| path.len() > MAX_TARGET) {
            (Status::URI_TOO_LONG, "the target is over 16 KiB")
        } else if self.fields.size() > limits::HEADER_LIST {
            (Status::FIELDS_TOO_LARGE, "the header fields are over 32 KiB")
        } else if self.shape.expects_other {
            (Status::EXPECTATION_FAILED, "only 100-continue can be met")
        } else {
            return None;
        };
        Some(Refusal { status, why })
    }

    /// The announced length of the body. The connection resets a stream that brings another.
    pub fn content_length(&self) -> Option<u64> {
        self.shape.content_length
    }

    /// Whether the client waits for status 100 before it sends the body.
    pub fn expects_continue(&self) -> bool {
        self.shape.expects_continue
    }

    fn pseudo(&self, which: usize) -> Option<&[u8]> {
        self.shape.pseudo[which].map(|place| self.fields.get(place.into()).1)
    }

    /// `None` if the fields are not a well-formed request.
    pub(super) fn check_request(&mut self) -> Option<Shape> {
        self.shape = Shape::default();
        for (place, (name, value)) in self.fields.iter().enumerate() {
            let which = match name {
                b":method" => METHOD,
                b":scheme" => SCHEME,
                b":authority" => AUTHORITY,
                b":path" => PATH,
                _ => {
                    let authority = self.shape.pseudo[AUTHORITY];
                    let authority = authority.map(|place| self.fields.get(place.into()).1);
                    self.shape.note(name, value, authority)?;
                    continue;
                }
            };
            let follows_regular = place > self.shape.pseudo_count;
            if follows_regular || self.shape.pseudo[which].replace(place as u8).is_some() {
                return None;
            }
            self.shape.pseudo_count += 1;
        }
        self.has_valid_pseudo_fields().then_some(self.shape)
    }

    fn has_valid_pseudo_fields(&self) -> bool {
        let (Some(method), authority) = (self.pseudo(METHOD), self.pseudo(AUTHORITY)) else {
            return false;
        };
        let has_target = match (method, self.pseudo(SCHEME), self.pseudo(PATH)) {
            (b"CONNECT", scheme, path) => scheme.or(path).is_none() && authority.is_some(),
            (b"OPTIONS", Some(scheme), Some(b"*")) => is_token(scheme),
            (_, Some(scheme), Some(path @ [b'/', ..])) => is_token(scheme) && is_target(path),
            _ => false,
        };
        has_target && is_token(method) && authority.is_none_or(is_authority)
    }

    pub(super) fn is_valid_trailer(&self) -> bool {
        self.fields.iter().all(|(name, value)| is_valid_field(name, value))
    }
}

impl Shape {
    /// Takes note of a regular field. `None` if it makes the request malformed.
    fn note(&mut self, name: &[u8], value: &[u8], authority: Option<&[u8]>) -> Option<()> {
        let is_allowed = match name {
            b"host" => {
                let agrees =
                    authority.is_none_or(|authority| authority.eq_ignore_ascii_case(value));
                agrees && is_authority(value) && !std::mem::replace(&mut self.has_host, true)
            }
            b"content-length" => {
                let len = field::number(value).filter(|&len| i64::try_from(len).is_ok())?;
                self.content_length.replace(len).is_none()
            }
            b"te" => value.eq_ignore_ascii_case(b"trailers"),
            b"priority" => {
                self.priority = Some(self.priority.unwrap_or(Priority::DEFAULT).updated(value));
                true
            }
            b"expect" => {
                for what in field::members(value) {
                    let is_continue = what.eq_ignore_ascii_case(b"100-continue");
                    self.expects_continue |= is_continue;
                    self.expects_other |= !is_continue;
                }
                true
            }
            _ => true,
        };
        (is_allowed && is_valid_field(name, value)).then_some(())
    }
}

/// The fields that belong to one HTTP/1 connection, and so must not appear in HTTP/2.
pub(super) const CONNECTION_SPECIFIC: [&[u8]; 5] =
    [b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"];

pub(super) fn is_valid_field(name: &[u8], value: &[u8]) -> bool {
    is_lower_token(name) && !CONNECTION_SPECIFIC.contains(&name) && is_value(value)
}
