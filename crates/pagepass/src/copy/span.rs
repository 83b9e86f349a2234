/// Which bytes to copy, and where to.
///
/// An end without an offset is read or written at its own position, which advances. An end with
/// one keeps its position, so threads can share it.
///
/// ```
/// use std::io::Write;
/// use pagepass::copy::{Copier, Span};
///
/// let (mut source, sink) = (tempfile::tempfile()?, tempfile::tempfile()?);
/// source.write_all(b"0123456789")?;
/// Copier::new().copy(&source, &sink, Span::exactly(4).source_offset(6).sink_offset(100))?;
/// assert_eq!(sink.metadata()?.len(), 104);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub(super) len: u64,
    pub(super) exact: bool,
    pub(super) source_offset: Option<u64>,
    pub(super) sink_offset: Option<u64>,
}

impl Span {
    /// Everything up to the source's end.
    pub const fn all() -> Self {
        Self::at_most(u64::MAX)
    }

    /// `len` bytes, or fewer if the source ends first.
    pub const fn at_most(len: u64) -> Self {
        Self { len, exact: false, source_offset: None, sink_offset: None }
    }

    /// `len` bytes. A source that ends first is an error.
    pub const fn exactly(len: u64) -> Self {
        Self { exact: true, ..Self::at_most(len) }
    }

    /// Reads from `offset`.
    #[must_use]
    pub const fn source_offset(self, offset: u64) -> Self {
        Self { source_offset: Some(offset), ..self }
    }

    /// Writes from `offset`, which rules out `sendfile` and `mmap`.
    #[must_use]
    pub const fn sink_offset(self, offset: u64) -> Self {
        Self { sink_offset: Some(offset), ..self }
    }
}
