use std::{fmt, io};

use rustix::io::Errno;

use crate::Method;

/// One value for each method, indexed by `method as usize`.
pub(super) type PerMethod<T> = [T; Method::ALL.len()];

/// What a copy did: how many bytes moved by which method, and why cheaper ones did not run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Copied {
    pub(super) bytes: PerMethod<u64>,
    pub(super) skipped: PerMethod<Option<Reason>>,
    pub(super) cancelled: bool,
}

impl Copied {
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

    /// The methods that were passed over, cheapest first, and why.
    pub fn skipped(&self) -> impl Iterator<Item = (Method, Reason)> {
        Method::ALL.iter().zip(self.skipped).filter_map(|(&method, why)| Some((method, why?)))
    }

    /// Whether the progress callback stopped the copy before the end was seen.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }
}

/// What a progress callback is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The bytes that moved since the last call. It is 0 while the copy waits for an end.
    pub bytes: u64,
    /// The method that moved them, or that is waiting.
    pub method: Method,
}

/// Why a method did not run.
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
}

impl Reason {
    pub(super) fn refused(errno: Errno) -> Self {
        Self::Refused(errno.raw_os_error())
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::Excluded => "it was turned off",
            Self::NotAFile => "the source is not a regular file",
            Self::SinkOffset => "it cannot write at an offset",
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
