//! Sending one version of a file: all of it as it was at one instant, or an error.
//!
//! `sendfile` and `splice` queue references to a file's pages, so a write to the file changes bytes
//! that were already sent. [`copy`](crate::copy) and the tokio calls guard against that by
//! themselves. With an event loop of your own, send what a [`Guard`] tells you to:
//!
//! ```
//! # #[cfg(zero_copy)] {
//! use std::io::Write;
//! use pagepass::FileSender;
//! use pagepass::guard::{Guard, Next, Tail, Version, has_drained};
//!
//! let (mut socket, _peer) = std::os::unix::net::UnixStream::pair()?;
//! let file = std::fs::File::open("Cargo.toml")?;
//! let version = Version::of(&file)?;
//! let whole = 0..version.metadata().len();
//! let mut guard = Guard::new(version, [whole], Tail::for_sink(&socket));
//! loop {
//!     match guard.next(&file)? {
//!         Next::Lend { offset, len } => _ = FileSender::new().send(&file, &socket, offset, len)?,
//!         Next::Write(bytes) => socket.write_all(&bytes)?,
//!         Next::Drain(len) => while !has_drained(&socket, len) { std::thread::yield_now() },
//!         Next::Sleep(time) => std::thread::sleep(time),
//!         Next::Done => break,
//!     }
//! }
//! # }
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A guard works in one of two ways, and either way it fails before the last byte is sent.
//! - A file that has been left alone is lent, except for a [`Tail`] that is copied. Once the lent
//!   bytes have left the sink's queue, the guard checks that the file was not written.
//! - A file that is being written, such as a log, is hashed first and then copied. The two reads
//!   must agree, so appending to it cuts nothing.

#[cfg(zero_copy)]
pub(crate) mod backlog;
mod ranges;
pub(crate) mod storage;
pub(crate) mod version;
#[cfg(zero_copy)]
pub(crate) mod watch;

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::copy::Descriptor;
use crate::sys::borrowed::as_file;
use crate::{Error, Side};
use ranges::Ranges;
use storage::{Patience, Storage};
use version::Verdict;
pub use version::Version;

/// The most that one [`Next::Write`] holds.
pub const CHUNK: usize = 128 << 10;
/// The chunks that one step hashes, before it lets its caller do something else.
const CHUNKS_PER_STEP: usize = 16;
/// inotify reports a write when the call ends, but the file's time moves when it begins. So where
/// only the times have changed, a write under way gets this long to show itself.
const GRACE: Duration = Duration::from_millis(100);
/// What a reader that splices may still hold after taking it from the sink: eight full pipes.
const ONWARD: u64 = 8 << 20;
/// Two of the largest TCP segments. A peer may put off acknowledging less than that.
const UNACKNOWLEDGED: u64 = 128 << 10;

/// Tells its caller how to send ranges of a file so that they are all of one [`Version`].
///
/// The [module's documentation](self) has an example.
#[derive(Debug)]
pub struct Guard {
    /// `None` if the file was promised never to change.
    version: Option<Arc<Version>>,
    /// What has not been handed to the caller yet.
    ranges: Ranges,
    tail: Tail,
    state: State,
}

/// What to do before asking a [`Guard`] again. Neither kind of bytes ever spans two ranges.
///
/// The [module's documentation](self) has an example.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Next {
    /// Send these bytes of the file, by any method.
    Lend {
        /// Where they start.
        offset: u64,
        /// How many they are.
        len: u64,
    },
    /// Send these bytes, which the guard has read.
    Write(Arc<[u8]>),
    /// Wait until at most this many of the bytes that were sent are queued: see [`has_drained`].
    Drain(u64),
    /// Wait this long. Zero only offers the chance to do other work.
    Sleep(Duration),
    /// Everything was sent, and it was one version.
    Done,
}

/// How much of the end of a transfer is copied, which depends on the sink.
///
/// ```
/// use pagepass::guard::Tail;
///
/// assert_eq!(Tail::for_sink(tempfile::tempfile()?), Tail::None);
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tail {
    /// For a sink that keeps no references, such as a file. The check comes after the last byte.
    None,
    /// For a sink that keeps no references, but whose reader counts the bytes, such as TLS.
    LastByte,
    /// For a reader that is sure to read, such as an HTTP client. A sixteenth is copied, from
    /// 256 KiB to 8 MiB, and the last byte waits for the reader.
    Short,
    /// This many bytes. If that is more than the sink can hold, nothing waits for the reader.
    Len(u64),
}

#[derive(Debug)]
enum State {
    New,
    /// The first of two reads.
    Hashing {
        unread: Ranges,
        digest: u64,
        since: Instant,
    },
    /// The second.
    Comparing {
        expected: u64,
        digest: u64,
    },
    Lending {
        has_lent: bool,
    },
    /// No reference is left, and the last bytes wait for the check.
    Checking {
        last: Option<Arc<[u8]>>,
        has_waited: bool,
    },
    Done,
}

impl Tail {
    /// Nothing is lent.
    pub const ALL: Self = Self::Len(u64::MAX);

    /// A tail that is right for any reader of `sink`, even one that reads only after the transfer
    /// has ended: 8 MiB more than a pipe or socket can hold.
    pub fn for_sink(sink: impl Descriptor) -> Self {
        #[cfg(zero_copy)]
        return backlog::capacity(sink.handle()).map_or(Self::None, |len| Self::Len(ONWARD + len));
        #[cfg(not(zero_copy))]
        return (sink.handle(), Self::ALL).1;
    }

    /// The bytes to copy of a transfer of `total`.
    fn len(self, total: u64) -> u64 {
        match self {
            Self::None => 0,
            Self::LastByte => 1,
            // Whole chunks, and the byte that is held back.
            Self::Short => {
                (total / 16).clamp(2 * UNACKNOWLEDGED, ONWARD) / CHUNK as u64 * CHUNK as u64 + 1
            }
            Self::Len(len) => len.max(1),
        }
    }

    /// The bytes that may still be queued at the check. A short tail must be half gone, since a
    /// reader in a container acknowledges bytes that it has not read.
    fn slack(self) -> u64 {
        if self == Self::Short { UNACKNOWLEDGED } else { self.len(0).saturating_sub(1) }
    }
}

/// Whether at most `len` of the bytes written to `sink` have yet to reach its reader. That counts a
/// pipe's contents, what a peer has not acknowledged, and what a peer on this host has not read.
/// Never blocks, and no event tells when the answer changes: ask again after [`poll_interval`].
///
/// ```
/// use std::io::Write;
///
/// let (_reader, mut writer) = std::io::pipe()?;
/// writer.write_all(b"unread")?;
/// assert!(pagepass::guard::has_drained(&writer, 6));
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn has_drained(sink: impl Descriptor, len: u64) -> bool {
    #[cfg(zero_copy)]
    return backlog::queued(sink.handle()) <= len;
    #[cfg(not(zero_copy))]
    return (sink.handle(), len, true).2;
}

/// How long to sleep before asking [`has_drained`] again, having waited this long already.
///
/// ```
/// use std::time::Duration;
///
/// assert_eq!(pagepass::guard::poll_interval(Duration::ZERO), Duration::from_millis(1));
/// ```
pub fn poll_interval(waited: Duration) -> Duration {
    (waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(200))
}

impl Guard {
    /// Guards `ranges` of the file that `version` was taken of. Reads nothing yet.
    pub fn new(
        version: impl Into<Arc<Version>>,
        ranges: impl IntoIterator<Item = Range<u64>>,
        tail: Tail,
    ) -> Self {
        Self { version: Some(version.into()), ..Self::immutable(ranges, tail) }
    }

    /// Checks nothing, for a file that is promised never to change. Everything is lent, unless
    /// `tail` is [`Tail::ALL`].
    pub fn immutable(ranges: impl IntoIterator<Item = Range<u64>>, tail: Tail) -> Self {
        Self { version: None, ranges: Ranges::new(ranges), tail, state: State::New }
    }

    /// For a caller that may not copy: all that is left is to look at the file afterwards.
    pub(crate) fn lending_only(version: Arc<Version>, range: Range<u64>) -> Self {
        Self {
            state: State::Lending { has_lent: false },
            ..Self::new(version, [range], Tail::None)
        }
    }

    /// Changes the tail of a guard that has not been asked yet.
    #[must_use]
    pub fn with_tail(self, tail: Tail) -> Self {
        Self { tail, ..self }
    }

    /// The bytes that it has not asked to be sent yet.
    pub fn remaining(&self) -> u64 {
        let held = match &self.state {
            State::Checking { last: Some(last), .. } => last.len() as u64,
            _ => 0,
        };
        self.ranges.remaining() + held
    }

    /// The next thing to do. It may wait for the disk, but never for the sink.
    ///
    /// # Errors
    ///
    /// The file cannot be read, or has changed. Close the sink without sending more, so that its
    /// reader is at least one byte short.
    pub fn next(&mut self, file: impl Descriptor) -> Result<Next, Error> {
        Ok(self.step(file, Patience::Wait)?.expect("a step that may wait gives an answer"))
    }

    /// As [`next`](Self::next), but `None` where that would wait for a disk or a file server. Call
    /// `next` on another thread then.
    pub fn try_next(&mut self, file: impl Descriptor) -> Result<Option<Next>, Error> {
        self.step(file, Patience::Never)
    }

    /// Fails if the file is already known to have changed, so that a long [`Next::Lend`] can end
    /// early. Never blocks.
    pub fn glance(&self, file: impl Descriptor) -> Result<(), Error> {
        match (&self.version, &self.state) {
            (Some(version), State::Lending { .. }) => version.glance(file),
            _ => Ok(()),
        }
    }

    fn step(&mut self, file: impl Descriptor, patience: Patience) -> Result<Option<Next>, Error> {
        let file = as_file(file.handle()).map_err(|error| Error::new(Side::Source, error))?;
        match self.advance(&file, patience) {
            Err(error) if error.cause().kind() == std::io::ErrorKind::WouldBlock => {
                match patience {
                    Patience::Never => Ok(None),
                    Patience::Wait => Err(error),
                }
            }
            next => next.map(Some),
        }
    }

    /// `WouldBlock` leaves the guard where it can go on from.
    fn advance(&mut self, file: &File, patience: Patience) -> Result<Next, Error> {
        let Some(version) = self.version.clone() else { return self.unchecked(file, patience) };
        let storage = version.prepare(file, patience)?;
        let read = |range| storage.read(file, range, patience);
        loop {
            match &mut self.state {
                State::New if storage == Storage::Virtual => {
                    self.version = None;
                    return self.unchecked(file, patience);
                }
                State::New if self.ranges.remaining() == 0 => self.state = State::Done,
                State::New if version.is_live() => {
                    let (unread, since) = (self.ranges.clone(), Instant::now());
                    self.state = State::Hashing { unread, digest: 0, since };
                }
                State::New => self.state = State::Lending { has_lent: false },
                State::Hashing { unread, digest, since } => {
                    // A huge file has come to rest by the time that part of it is hashed.
                    if since.elapsed() > version::SETTLING && version.is_same(file, patience)? {
                        self.state = State::Lending { has_lent: false };
                        continue;
                    }
                    for _ in 0..CHUNKS_PER_STEP {
                        let Some(range) = unread.peek(CHUNK as u64) else { break };
                        *digest = xxh3_64_with_seed(&read(range.clone())?, *digest);
                        unread.skip(range);
                    }
                    if unread.remaining() > 0 {
                        return Ok(Next::Sleep(Duration::ZERO));
                    }
                    version.refuse_overwritten(file)?;
                    self.state = State::Comparing { expected: *digest, digest: 0 };
                }
                State::Comparing { expected, digest } => {
                    let range =
                        self.ranges.peek(CHUNK as u64).expect("the last chunk ends this state");
                    let bytes = read(range.clone())?;
                    *digest = xxh3_64_with_seed(&bytes, *digest);
                    self.ranges.skip(range);
                    version.refuse_remote_shrink(file)?;
                    if self.ranges.remaining() == 0 {
                        if digest != expected {
                            return Err(Error::changed());
                        }
                        self.state = State::Done;
                    }
                    return Ok(Next::Write(bytes));
                }
                State::Lending { has_lent } => {
                    let (remaining, tail) =
                        (self.ranges.remaining(), self.tail.len(self.ranges.total()));
                    if let Some(range) = self.ranges.peek(remaining.saturating_sub(tail)) {
                        version.glance(file)?;
                        *has_lent = true;
                        return Ok(self.lend(range));
                    }
                    // With no references to wait for, the whole last chunk can be held back.
                    let held = u64::from(*has_lent && remaining > 1);
                    let range = self.ranges.peek((remaining - held).min(CHUNK as u64));
                    let bytes = range.clone().map(read).transpose()?;
                    range.into_iter().for_each(|range| self.ranges.skip(range));
                    if let Some(bytes) = bytes.clone().filter(|_| self.ranges.remaining() > 0) {
                        version.glance(file)?;
                        return Ok(Next::Write(bytes));
                    }
                    let must_drain = *has_lent && tail > 0;
                    self.state = State::Checking { last: bytes, has_waited: false };
                    if must_drain {
                        return Ok(Next::Drain(self.tail.slack()));
                    }
                }
                State::Checking { last, has_waited } => {
                    let verdict = version.verdict(file, patience)?;
                    if verdict != Verdict::Same && version.is_watched() && !*has_waited {
                        *has_waited = true;
                        return Ok(Next::Sleep(GRACE));
                    } else if verdict == Verdict::Unexplained {
                        return Err(Error::changed());
                    }
                    let next = last.take().map_or(Next::Done, Next::Write);
                    self.state = State::Done;
                    return Ok(next);
                }
                State::Done => return Ok(Next::Done),
            }
        }
    }

    fn unchecked(&mut self, file: &File, patience: Patience) -> Result<Next, Error> {
        let copies = self.tail == Tail::ALL;
        let Some(range) = self.ranges.peek(if copies { CHUNK as u64 } else { u64::MAX }) else {
            return Ok(Next::Done);
        };
        if !copies {
            return Ok(self.lend(range));
        }
        let bytes = Storage::Disk.read(file, range.clone(), patience)?;
        self.ranges.skip(range);
        Ok(Next::Write(bytes))
    }

    fn lend(&mut self, range: Range<u64>) -> Next {
        self.ranges.skip(range.clone());
        Next::Lend { offset: range.start, len: range.end - range.start }
    }
}
