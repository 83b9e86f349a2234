//! HTTP for pagepass, with no sockets, no clock and no `unsafe`. Internal: the API may change in
//! any release.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod http2;
pub mod preamble;
