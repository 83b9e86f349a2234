//! Failures of a request that a caller may want to tell apart. Each is inside an `io::Error`.

use std::time::Duration;
use std::{fmt, io};

#[derive(Debug)]
pub struct Untrusted;

/// The server, or a proxy, has answered that it cannot now but may later.
#[derive(Debug)]
pub struct Busy {
    pub message: String,
    /// How long it asks us to wait.
    pub wait: Option<Duration>,
}

/// The `T` inside `error`, if that is what it holds.
pub fn cause<T: std::error::Error + 'static>(error: &io::Error) -> Option<&T> {
    error.get_ref()?.downcast_ref()
}

impl fmt::Display for Untrusted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no trusted authority has signed the server's certificate")
    }
}

impl fmt::Display for Busy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Untrusted {}
impl std::error::Error for Busy {}
