//! What the other pagepass crates need of this one. It may change in any release.

#[cfg(zero_copy)]
pub mod page_cache;

#[cfg(zero_copy)]
pub use crate::{
    buffer::Buffer,
    guard::{backlog::queued, version::Events, watch::Watch as EventWatch},
    pipe::Pipe,
    queue::{PieceRef, QueuedFile, SendQueue, Tally},
    sys::socket::{set_option, unacknowledged},
};

/// For `pagepass-hyper`.
#[cfg(feature = "tokio")]
pub mod tokio {
    pub use crate::tokio::disk::{metadata, open};
    pub use crate::tokio::send::FileSend;
    pub use crate::tokio::socket::{poll_send, tune};
    pub use crate::tokio::steps::Steps;
}

/// Whether this build has the kernel's methods.
pub const ZERO_COPY: bool = cfg!(zero_copy);
