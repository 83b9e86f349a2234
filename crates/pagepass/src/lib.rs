//! Moves bytes between files, sockets and pipes by the cheapest way that is correct, and says
//! which way that was.
//!
//! The core calls take any descriptor and never wait on a non-blocking one: they return a
//! [`Progress`], the bytes moved and why they stopped.
//!
//! **Zero-copy sends a reference, not a snapshot.** Bytes that `sendfile` or `splice` has queued
//! are still the file's own pages, so overwriting or partly truncating the file changes what the
//! peer receives. Replace files by renaming over them, or choose [`Method::ReadWrite`].

#![warn(missing_docs)]

mod buffer;
pub mod copy;
mod error;
mod method;
pub mod page_cache;
mod pipe;
mod progress;
mod queue;
pub mod relay;
mod send;
mod sys;

pub use buffer::Buffer;
pub use error::{Error, Side};
pub use method::{Method, ParseMethodError};
pub use pipe::Pipe;
pub use progress::{Progress, Stop};
pub use queue::{PieceRef, QueuedFile, SendQueue, Tally};
pub use send::FileSender;
