use std::{fmt, io};

use crate::Method;
use crate::copy::Reason;

/// A failed transfer: the cause, the end that failed, and the bytes that had moved by then.
///
/// ```
/// use pagepass::Side;
/// use pagepass::copy::{Copier, Span};
///
/// let (empty, sink) = (tempfile::tempfile()?, tempfile::tempfile()?);
/// let error = Copier::new().copy(&empty, &sink, Span::exactly(1)).unwrap_err();
/// assert_eq!((error.side(), error.moved()), (Side::Source, 0));
/// assert_eq!(error.cause().kind(), std::io::ErrorKind::UnexpectedEof);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Error {
    side: Side,
    moved: u64,
    cause: io::Error,
    reason: Option<Reason>,
}

/// One end of a transfer.
///
/// ```
/// let read_only = std::fs::File::open("Cargo.toml")?;
/// let error = pagepass::copy::copy(std::fs::File::open("Cargo.toml")?, read_only).unwrap_err();
/// assert_eq!(error.side(), pagepass::Side::Sink);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// Where the bytes come from.
    Source,
    /// Where they go.
    Sink,
}

impl Error {
    /// A failure of `side` before any byte moved.
    pub fn new(side: Side, cause: impl Into<io::Error>) -> Self {
        Self { side, moved: 0, cause: cause.into(), reason: None }
    }

    /// No method that was allowed applies. `last` is the last that was tried, if any was.
    pub(crate) fn unsupported(last: Option<(Method, Reason)>) -> Self {
        let message = match last {
            Some((method, reason)) => format!("{method} is not possible: {reason}"),
            None => "every method was turned off".to_owned(),
        };
        let reason = Some(last.map_or(Reason::Excluded, |(_, reason)| reason));
        Self {
            reason,
            ..Self::new(Side::Sink, io::Error::new(io::ErrorKind::Unsupported, message))
        }
    }

    /// The source ended before the bytes that were promised.
    pub(crate) fn shrank() -> Self {
        let cause = io::Error::new(io::ErrorKind::UnexpectedEof, "it shrank during the transfer");
        Self::new(Side::Source, cause)
    }

    /// The source was written while its bytes were on their way.
    pub(crate) fn changed() -> Self {
        let cause = io::Error::new(io::ErrorKind::InvalidData, "it changed during the transfer");
        Self::new(Side::Source, cause)
    }

    /// A stream ended before the bytes that were promised.
    #[cfg(any(zero_copy, feature = "tokio"))]
    pub(crate) fn ended_early() -> Self {
        let why = "it ended before the promised length";
        Self::new(Side::Source, io::Error::new(io::ErrorKind::UnexpectedEof, why))
    }

    /// A failure of a call that touches both ends at once, where only the errno tells them apart.
    #[cfg(zero_copy)]
    pub(crate) fn of_either(errno: rustix::io::Errno) -> Self {
        use rustix::io::Errno;
        let reading = matches!(errno, Errno::IO | Errno::ISDIR | Errno::STALE | Errno::OVERFLOW);
        Self::new(if reading { Side::Source } else { Side::Sink }, errno)
    }

    /// Counts `bytes` more as having moved before the failure.
    #[must_use]
    pub fn after(self, bytes: u64) -> Self {
        Self { moved: self.moved + bytes, ..self }
    }

    /// The end that failed.
    pub fn side(&self) -> Side {
        self.side
    }

    /// The bytes that the sink took during the failed call.
    pub fn moved(&self) -> u64 {
        self.moved
    }

    /// Why the last method that was allowed did not apply, if that is what failed the copy.
    ///
    /// ```
    /// use pagepass::Method;
    /// use pagepass::copy::{Copier, Reason, Span};
    ///
    /// let (source, sink) = (std::fs::File::open("Cargo.toml")?, tempfile::tempfile()?);
    /// let mut copier = Copier::new().only(Method::Mmap).without(Method::Mmap);
    /// let error = copier.copy(source, sink, Span::all()).unwrap_err();
    /// assert_eq!(error.reason(), Some(Reason::Excluded));
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// The cause, with its errno. A file that shrank gives [`io::ErrorKind::UnexpectedEof`], and one
    /// that was changed in another way [`io::ErrorKind::InvalidData`].
    pub fn cause(&self) -> &io::Error {
        &self.cause
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.side {
            Side::Source => write!(f, "cannot read the source: {}", self.cause),
            Side::Sink => write!(f, "cannot write to the sink: {}", self.cause),
        }
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    /// Keeps the cause and its errno; drops the side and the count.
    fn from(error: Error) -> Self {
        error.cause
    }
}
