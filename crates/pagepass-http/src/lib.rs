//! HTTP for pagepass, with no sockets, no clock and no `unsafe`. Internal: the API may change in
//! any release.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod body;
pub mod caching;
pub mod chunked;
pub mod coding;
pub mod conditional;
pub mod field;
mod grammar;
pub mod hop;
pub mod http1;
pub mod http2;
pub mod mime;
pub mod path;
pub mod preamble;
pub mod range;
mod request;
pub mod response;
mod status;

pub use request::{Field, Known, Method, OwnedRequest, Request, Version};
pub use status::Status;
