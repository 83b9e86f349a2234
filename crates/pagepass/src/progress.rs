/// What one call moved, and why it returned.
///
/// ```
/// use pagepass::{FileSender, Stop};
///
/// let (socket, _peer) = std::os::unix::net::UnixStream::pair()?;
/// socket.set_nonblocking(true)?;
/// let file = tempfile::tempfile()?;
/// file.set_len(1 << 30)?;
/// let progress = FileSender::new().send(&file, &socket, 0, 1 << 30)?;
/// assert!(progress.bytes < 1 << 30 && progress.stop != Stop::Done);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Progress {
    /// The bytes that the sink took.
    pub bytes: u64,
    /// Why no more moved.
    pub stop: Stop,
}

impl Progress {
    /// `bytes` moved before `stop`.
    pub const fn new(bytes: u64, stop: Stop) -> Self {
        Self { bytes, stop }
    }
}

/// Why a call returned, which is also what to wait for before the next.
///
/// An event loop must handle each of these, so the list is closed.
///
/// ```
/// use pagepass::{FileSender, Stop};
///
/// let (socket, _peer) = std::os::unix::net::UnixStream::pair()?;
/// socket.set_nonblocking(true)?;
/// let file = tempfile::tempfile()?;
/// file.set_len(1 << 30)?;
/// let progress = FileSender::new().send(&file, &socket, 0, 1 << 30)?;
/// assert_eq!(progress.stop, Stop::SinkFull);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// Everything has moved.
    Done,
    /// The source has nothing ready. Call again when it has.
    SourceEmpty,
    /// The sink takes no more. Call again when it is writable.
    SinkFull,
    /// More could move. Give others a turn, then call again without waiting.
    BudgetSpent,
}
