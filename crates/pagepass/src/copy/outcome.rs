use std::{fmt, io};

use crate::{Error, Method};

/// One value for each method, indexed by `method as usize`.
pub(super) type PerMethod<T> = [T; Method::ALL.len()];

/// What a copy did: how many bytes moved by which method, and why cheaper ones did not run.
///
/// ```
/// use pagepass::Method;
/// use pagepass::copy::{Copier, Span};
///
/// let (source, sink) = (std::fs::File::open("Cargo.toml")?, tempfile::tempfile()?);
/// let copied = Copier::new().only(Method::ReadWrite).copy(source, sink, Span::exactly(9))?;
/// assert_eq!((copied.bytes(), copied.method()), (9, Some(Method::ReadWrite)));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Copied {
    bytes: PerMethod<u64>,
    pub(super) skipped: PerMethod<Option<Reason>>,
    pub(super) cancelled: bool,
}

impl Copied {
    pub(crate) fn add(&mut self, method: Method, bytes: u64) {
        self.bytes[method as usize] += bytes;
    }

    /// The bytes that the sink took.
    pub fn bytes(&self) -> u64 {
        self.bytes.iter().sum()
    }

    /// The bytes that moved by `method`.
    pub fn bytes_by(&self, method: Method) -> u64 {
        self.bytes[method as usize]
    }

    /// The method that moved the most, or `None` if there was nothing to move.
    pub fn method(&self) -> Option<Method> {
        let used = Method::ALL.iter().copied().filter(|&method| self.bytes_by(method) > 0);
        used.max_by_key(|&method| self.bytes_by(method))
    }

    /// The methods that were passed over by a [`Copier`](super::Copier), cheapest first, and why.
    pub fn skipped(&self) -> impl Iterator<Item = (Method, Reason)> {
        Method::ALL.iter().zip(self.skipped).filter_map(|(&method, why)| Some((method, why?)))
    }

    /// Whether the progress callback stopped the copy before the end was seen.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }
}

/// What a progress callback is told.
///
/// ```
/// use pagepass::Method;
/// use pagepass::copy::{Copier, Span};
///
/// let (source, sink) = (std::fs::File::open("Cargo.toml")?, tempfile::tempfile()?);
/// let mut steps = Vec::new();
/// Copier::new().only(Method::ReadWrite).step(5).copy_with(source, sink, Span::exactly(9), |step| {
///     steps.push(step.bytes);
///     std::ops::ControlFlow::Continue(())
/// })?;
/// assert_eq!(steps, [5, 4]);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The bytes that moved since the last call. It is 0 while the copy waits for an end.
    pub bytes: u64,
    /// The method that moved them, or that is waiting.
    pub method: Method,
}

/// Why a method did not run.
///
/// ```
/// use pagepass::Method;
/// use pagepass::copy::{Copier, Reason, Span};
///
/// let (source, sink) = (std::fs::File::open("Cargo.toml")?, tempfile::tempfile()?);
/// let copied = Copier::new().without(Method::Reflink).copy(source, sink, Span::all())?;
/// assert_eq!(copied.skipped().next(), Some((Method::Reflink, Reason::Excluded)));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The caller ruled it out.
    Excluded,
    /// The kernel refused it for these ends, with this errno.
    Refused(i32),
    /// It needs a regular file as the source.
    NotAFile,
    /// It writes only at the sink's own position, and the span has a sink offset.
    SinkOffset,
    /// It needs a pipe in between, and none was to be had.
    NoPipe,
    /// The source is a file that was written a moment ago, or that is short enough to wait in the
    /// sink unread. Only a copy is safe from its next change.
    MayChange,
    /// It is used only on Linux.
    NotLinux,
}

#[cfg(zero_copy)]
impl Reason {
    pub(super) fn refused(errno: rustix::io::Errno) -> Self {
        Self::Refused(errno.raw_os_error())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Excluded => "it was turned off",
            Self::NotAFile => "the source is not a regular file",
            Self::SinkOffset => "it cannot write at an offset",
            Self::NotLinux => "it is used only on Linux",
            Self::MayChange => "the source could change before it is read",
            Self::NoPipe => "no pipe was available",
            Self::Refused(libc::EXDEV) => "the ends are on different file systems",
            Self::Refused(libc::EOPNOTSUPP | libc::ENOTTY | libc::ENODEV) => {
                "the file system does not support it"
            }
            Self::Refused(libc::EINVAL | libc::EBADF) => "it does not apply to these ends",
            Self::Refused(libc::ENOSYS) => "the kernel does not have it",
            Self::Refused(errno) => return io::Error::from_raw_os_error(errno).fmt(f),
        })
    }
}

/// Why a step did not simply move bytes.
pub(super) enum Halt {
    /// The source gave nothing.
    End,
    NotReady,
    Interrupted,
    Unsupported(Reason),
    Failed(Error),
}

impl From<Error> for Halt {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
