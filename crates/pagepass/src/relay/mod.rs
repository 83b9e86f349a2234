//! Streams between any two descriptors: a [`Pump`] moves one direction, so a relay is two of
//! them, and a [`Tee`] gives further sinks the same bytes. Linux only.
//!
//! Splicing to a closed socket or pipe raises `SIGPIPE`, which Rust programs ignore by default.

pub(crate) mod ends;
pub(crate) mod held;
mod moved;
mod pump;
mod tee;

pub use held::Chunk;
pub use pump::Pump;
pub use tee::Tee;
