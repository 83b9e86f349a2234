//! Blocking copies between any two descriptors: files, pipes, sockets and devices.
//!
//! [`copy`] tries each [`Method`](crate::Method) in turn and steps down only when the kernel says
//! that one does not apply. A [`Copier`] adds a [`Span`], progress, cancellation and a choice of
//! methods. On Linux, `PipeWriter` lends memory to a pipe.
//!
//! A copy from a regular file delivers one version of it, up to the end that it had when the call
//! began, or fails: see [`guard`](crate::guard). Holes are copied as zeros unless the file system
//! clones them. Writing to a closed pipe or socket raises `SIGPIPE`, which
//! Rust programs ignore by default.

mod copier;
mod descriptor;
#[cfg(zero_copy)]
mod ends;
mod guarded;
mod outcome;
#[cfg(zero_copy)]
mod pages;
#[cfg(not(zero_copy))]
mod portable;
#[cfg(zero_copy)]
mod rungs;
mod span;

#[cfg(not(zero_copy))]
use portable::{Ends, step};
#[cfg(zero_copy)]
use {ends::Ends, rungs::step};

pub use copier::Copier;
pub use descriptor::Descriptor;
pub(crate) use descriptor::Handle;
pub use outcome::{Copied, Reason, Step};
#[cfg(zero_copy)]
pub use pages::{Pages, PipeWriter, SealedPages};
pub use span::Span;

use crate::Error;

/// Copies from the source's position to its end, by the cheapest method that works. Blocks, also
/// on non-blocking descriptors.
///
/// ```
/// use std::fs::File;
///
/// let (source, sink) = (File::open("Cargo.toml")?, tempfile::tempfile()?);
/// let copied = pagepass::copy::copy(&source, &sink)?;
/// assert_eq!(copied.bytes(), sink.metadata()?.len());
/// for (method, reason) in copied.skipped() {
///     println!("not by {method}: {reason}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn copy(source: impl Descriptor, sink: impl Descriptor) -> Result<Copied, Error> {
    Copier::new().copy(source, sink, Span::all())
}
