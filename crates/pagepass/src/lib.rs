//! Moves bytes between files, sockets and pipes by the cheapest way that is correct, and says
//! which way that was.

#![warn(missing_docs)]

pub mod copy;
mod method;
pub mod relay;
mod sys;

pub use method::{Method, ParseMethodError};
