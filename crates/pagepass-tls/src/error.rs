use std::fmt::{self, Display};
use std::io;

/// A certificate, key or name cannot be used. The message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetupError(String);

impl SetupError {
    pub(crate) fn new(message: impl Display) -> Self {
        Self(message.to_string())
    }
}

impl Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for SetupError {}

/// The peer's first bytes were HTTP in the clear.
#[derive(Debug)]
pub(crate) struct PlainHttp;

impl Display for PlainHttp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the peer speaks plain HTTP, not TLS")
    }
}

impl std::error::Error for PlainHttp {}

/// Whether a handshake failed because the peer spoke plain HTTP. No alert was sent to it, so a
/// server can still answer in the clear.
pub fn is_plain_http(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<PlainHttp>())
}

/// The peer broke the protocol, or refused us.
pub(crate) fn invalid(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
