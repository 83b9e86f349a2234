//! What went wrong with one file. Its path is added where it is reported.

use std::io;
use std::path::Path;

use pagepass::Side;
use rustix::io::Errno;

use crate::base::failure::Failure;

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Debug)]
pub struct Fault {
    /// Whose path the message names.
    pub side: Side,
    /// Completes "cannot ... PATH".
    action: &'static str,
    cause: io::Error,
    remedy: Option<&'static str>,
}

impl Fault {
    pub fn source(action: &'static str, why: impl Into<String>) -> Self {
        Self::new(Side::Source, action, io::Error::other(why.into()))
    }

    pub fn sink(action: &'static str, why: impl Into<String>) -> Self {
        Self::new(Side::Sink, action, io::Error::other(why.into()))
    }

    pub fn new(side: Side, action: &'static str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let remedy = match Errno::from_io_error(&cause) {
            Some(Errno::MFILE) => Some("raise `ulimit -Hn`: each level of a tree takes two"),
            Some(Errno::NOSPC | Errno::DQUOT) => Some("make room there"),
            _ => None,
        };
        Self { side, action, cause, remedy }
    }

    pub fn changed() -> Self {
        Self::source("copy", "it changed while it was read")
            .remedy("try again, or use --allow-changing")
    }

    #[must_use]
    pub fn remedy(self, remedy: &'static str) -> Self {
        Self { remedy: Some(remedy), ..self }
    }

    /// Adds `remedy` only if the cause is one of `errnos`.
    #[must_use]
    pub fn remedy_for(self, errnos: &[Errno], remedy: &'static str) -> Self {
        if errnos.iter().any(|&errno| self.is(errno)) { self.remedy(remedy) } else { self }
    }

    pub fn is(&self, errno: Errno) -> bool {
        Errno::from_io_error(&self.cause) == Some(errno)
    }

    /// Whether the file system does not do such a thing, or not for this user.
    pub fn is_refusal(&self) -> bool {
        [Errno::PERM, Errno::ACCESS, Errno::OPNOTSUPP, Errno::NOSYS, Errno::INVAL]
            .into_iter()
            .any(|errno| self.is(errno))
    }

    pub fn at(self, path: &Path) -> Failure {
        let action = format_args!("{} '{}'", self.action, path.display());
        let failure = Failure::cannot(action, self.cause);
        match self.remedy {
            Some(remedy) => failure.remedy(remedy),
            None => failure,
        }
    }
}

impl From<pagepass::Error> for Fault {
    fn from(error: pagepass::Error) -> Self {
        match error.side() {
            _ if error.cause().kind() == io::ErrorKind::UnexpectedEof => Self::changed(),
            Side::Source => Self::new(Side::Source, "read", error),
            Side::Sink => Self::new(Side::Sink, "write", error),
        }
    }
}

/// Turns a failed call into a [`Fault`] of one side.
pub trait Blame<T> {
    fn or_source(self, action: &'static str) -> Result<T>;
    fn or_sink(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> Blame<T> for std::result::Result<T, E> {
    fn or_source(self, action: &'static str) -> Result<T> {
        self.map_err(|error| Fault::new(Side::Source, action, error))
    }

    fn or_sink(self, action: &'static str) -> Result<T> {
        self.map_err(|error| Fault::new(Side::Sink, action, error))
    }
}
