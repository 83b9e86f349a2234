//! Moves bytes between files, sockets and pipes by the cheapest way that is correct, and says
//! which way that was.
//!
//! ```
//! let (source, sink) = (std::fs::File::open("Cargo.toml")?, tempfile::tempfile()?);
//! let copied = pagepass::copy::copy(&source, &sink)?;
//! println!("{} bytes by {:?}", copied.bytes(), copied.method());
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! | To | Use | Systems |
//! |---|---|---|
//! | Copy between any two descriptors, blocking | [`copy`] | all |
//! | Send or receive a file, or join two sockets, in async code | `tokio` (a feature) | all |
//! | Send large buffers from memory | [`BufferSender`] | all |
//! | Drive a transfer from your own event loop | `FileSender` with [`guard`], `relay` | Linux |
//!
//! On systems other than Linux the same calls give the same bytes by copying. For hyper and axum,
//! see the `pagepass-hyper` crate.
//!
//! A transfer from a file that ends without an error has delivered one version of it, even if the
//! file is written meanwhile. [`guard`] says how, and offers that check to event loops.

#![warn(missing_docs, missing_debug_implementations, unnameable_types)]

pub mod copy;
mod error;
pub mod guard;
mod memory;
mod method;
mod positioned;
mod sys;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use error::{Error, Side};
pub use memory::BufferSender;
pub use method::{Method, ParseMethodError};

#[cfg(zero_copy)]
mod buffer;
#[cfg(zero_copy)]
mod pipe;
#[cfg(zero_copy)]
mod progress;
#[cfg(zero_copy)]
mod queue;
#[cfg(zero_copy)]
pub mod relay;
#[cfg(zero_copy)]
mod send;

#[cfg(zero_copy)]
pub use {
    progress::{Progress, Stop},
    send::FileSender,
};

#[cfg(zero_copy)]
use {buffer::Buffer, pipe::Pipe};

#[doc(hidden)]
pub mod internal;
