//! Which fields an intermediary passes on (RFC 9110, section 7.6.1).

use crate::{Field, field};

/// Whether a field of this name means the same on the next hop. `Content-Length` is framing, which
/// each hop writes for itself.
pub fn is_end_to_end(name: &[u8]) -> bool {
    let is = |own: &str| name.eq_ignore_ascii_case(own.as_bytes());
    !match name.len() {
        2 => is("te"),
        7 => is("upgrade"),
        10 => is("connection") || is("keep-alive"),
        14 => is("content-length") || is("http2-settings"),
        16 => is("proxy-connection"),
        17 => is("transfer-encoding"),
        18 => is("proxy-authenticate"),
        19 => is("proxy-authorization"),
        _ => false,
    }
}

/// The members of every line of the list `name`.
pub fn list<'a>(fields: &'a [Field<'a>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let lines = fields.iter().filter(move |field| field.name.eq_ignore_ascii_case(name));
    lines.flat_map(|field| field::members(field.value))
}

/// The fields to pass on: neither those of one hop, nor those that `Connection` names.
pub fn end_to_end<'a>(fields: &'a [Field<'a>]) -> impl Iterator<Item = &'a Field<'a>> {
    // Nearly always empty, and then it is never allocated.
    let named: Vec<_> = list(fields, "connection").filter(|name| is_end_to_end(name)).collect();
    fields.iter().filter(move |field| {
        let name = field.name.as_bytes();
        is_end_to_end(name) && !named.iter().any(|named| named.eq_ignore_ascii_case(name))
    })
}
