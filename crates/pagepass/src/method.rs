use std::fmt;
use std::str::FromStr;

/// A way to move bytes: one rung of a ladder, listed here from cheapest to most general.
///
/// ```
/// use pagepass::Method;
///
/// assert_eq!("sendfile".parse(), Ok(Method::Sendfile));
/// assert_eq!(Method::ReadWrite.to_string(), "read-write");
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Method {
    /// The sink shares the source's disk blocks (`FICLONE`); no byte moves.
    Reflink,
    /// `copy_file_range`: the kernel or the file server copies from file to file.
    CopyFileRange,
    /// `sendfile`: the sink takes references to the source's page cache.
    Sendfile,
    /// `splice`: page references pass through a pipe.
    Splice,
    /// The source is mapped and written from the mapping: one copy.
    Mmap,
    /// Read into a buffer, then write: two copies, and it works on everything.
    ReadWrite,
}

impl Method {
    /// Every method, cheapest first.
    pub const ALL: &'static [Self] = &[
        Self::Reflink,
        Self::CopyFileRange,
        Self::Sendfile,
        Self::Splice,
        Self::Mmap,
        Self::ReadWrite,
    ];

    /// The name used on command lines, in logs and in metrics.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Reflink => "reflink",
            Self::CopyFileRange => "copy-file-range",
            Self::Sendfile => "sendfile",
            Self::Splice => "splice",
            Self::Mmap => "mmap",
            Self::ReadWrite => "read-write",
        }
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Method {
    type Err = ParseMethodError;

    /// Accepts [`name`](Self::name) in any letter case and with `_` for `-`, and `copy` or `read`
    /// for [`ReadWrite`](Self::ReadWrite).
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        if matches!(name.as_str(), "copy" | "read" | "readwrite") {
            return Ok(Self::ReadWrite);
        }
        let found = Self::ALL.iter().find(|method| method.name() == name);
        found.copied().ok_or_else(|| ParseMethodError(text.to_owned()))
    }
}

/// The text named no [`Method`].
///
/// ```
/// let error = "teleport".parse::<pagepass::Method>().unwrap_err();
/// assert!(error.to_string().contains("sendfile"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseMethodError(String);

impl fmt::Display for ParseMethodError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = Method::ALL.iter().map(|method| method.name()).collect();
        write!(f, "{:?} is not a method (use one of {})", self.0, names.join(", "))
    }
}

impl std::error::Error for ParseMethodError {}
