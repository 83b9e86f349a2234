//! HPACK, the header compression of HTTP/2 (RFC 7541).
//!
//! The [`Decoder`] is complete. The encoder keeps no state on purpose: it refers only to the static
//! table, so a block encoded once is valid on every connection and a cache can hold it.

mod decoder;
mod encoder;
mod huffman;
mod table;

pub use decoder::{DecodeError, Decoder, FieldList};
pub use encoder::{
    Effort, encode_date_and_length, encode_field, encode_length, encode_lines, encode_status,
};

/// The size of the dynamic table that a client may use: the protocol's default, never changed.
pub const TABLE_SIZE: usize = 4096;

/// What a field counts for, beyond its name and value, in a table or a header list.
const FIELD_OVERHEAD: usize = 32;
