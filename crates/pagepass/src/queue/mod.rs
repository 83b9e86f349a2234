//! The send queue: what it holds is here, and how it leaves is in `drain`.

mod drain;
mod pieces;

use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, io, ops::Range};

use crate::{FileSender, Method};
pub use pieces::PieceRef;

/// Memory pieces and file ranges on their way to a socket, in order.
///
/// Neighbouring memory leaves in one call, and a header shares a packet with the file after it.
/// Any short write leaves the queue at exactly the next byte. `M` is shared memory and `F` a shared
/// file; a queue that is reused does not allocate.
///
/// ```
/// use std::{fs::File, io::Read, os::unix::net::UnixStream, sync::Arc};
/// use pagepass::internal::SendQueue;
/// use pagepass::Stop;
///
/// let (socket, mut peer) = UnixStream::pair()?;
/// let mut queue: SendQueue = SendQueue::new();
/// queue.push_bytes(b"header ");
/// queue.push_file(Arc::new(File::open("Cargo.toml")?), 0, 9);
/// assert_eq!(queue.send(&socket, u64::MAX)?.stop, Stop::Done);
/// peer.read_exact(&mut [0; 16])?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct SendQueue<M = Arc<[u8]>, F = Arc<File>> {
    /// No piece is empty.
    pieces: VecDeque<Piece<M, F>>,
    /// From `copied_start` on: the bytes of every `Piece::Copied`, in queue order.
    copied: Vec<u8>,
    copied_start: usize,
    len: u64,
    /// The rung that each new file range starts on.
    sender: FileSender,
    tally: Tally,
}

enum Piece<M, F> {
    Copied(usize),
    Shared(M, Range<usize>),
    File(FileRange<F>),
}

struct FileRange<F> {
    file: F,
    offset: u64,
    len: u64,
    sender: FileSender,
}

/// A file that a [`SendQueue`] can hold.
pub trait QueuedFile: AsFd {
    /// How many of the `len` bytes at `offset` may be read now. With 0 the queue stops at
    /// [`Stop::SourceEmpty`](crate::Stop::SourceEmpty), so that an event loop can fetch
    /// [`SendQueue::front_file`] on another thread. An error fails the transfer.
    fn available(&self, offset: u64, len: u64) -> io::Result<u64> {
        let _ = offset;
        Ok(len)
    }
}

impl QueuedFile for File {}
impl QueuedFile for BorrowedFd<'_> {}

macro_rules! forward_queued_file {
    ($($pointer:ty),*) => {$(
        impl<T: QueuedFile> QueuedFile for $pointer {
            fn available(&self, offset: u64, len: u64) -> io::Result<u64> {
                (**self).available(offset, len)
            }
        }
    )*};
}
forward_queued_file!(&T, Rc<T>, Arc<T>);

/// The bytes that left a [`SendQueue`], by the way they left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// From memory pieces.
    pub memory: u64,
    /// From files by [`Method::Sendfile`].
    pub sendfile: u64,
    /// From files by [`Method::Mmap`].
    pub mmap: u64,
    /// From files by [`Method::ReadWrite`], or by [`SendQueue::read`].
    pub read_write: u64,
}

impl<M: AsRef<[u8]>, F: QueuedFile> SendQueue<M, F> {
    /// An empty queue, which has not allocated yet.
    pub const fn new() -> Self {
        Self {
            pieces: VecDeque::new(),
            copied: Vec::new(),
            copied_start: 0,
            len: 0,
            sender: FileSender::new(),
            tally: Tally { memory: 0, sendfile: 0, mmap: 0, read_write: 0 },
        }
    }

    /// Makes file ranges pushed from now on start at `method`: see [`FileSender::starting_at`].
    pub fn set_method(&mut self, method: Method) {
        self.sender = FileSender::starting_at(method);
    }

    /// The bytes waiting.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether nothing is waiting.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Appends a copy of `bytes`.
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.push_with(|out| out.extend_from_slice(bytes));
    }

    /// Appends what `render` appends to the vector that it is given.
    ///
    /// # Panics
    ///
    /// If `render` shortens the vector, which holds earlier pieces.
    pub fn push_with(&mut self, render: impl FnOnce(&mut Vec<u8>)) {
        let before = self.copied.len();
        render(&mut self.copied);
        let added = self.copied.len().checked_sub(before).expect("render only appends");
        self.len += added as u64;
        match self.pieces.back_mut() {
            Some(Piece::Copied(len)) => *len += added,
            _ if added > 0 => self.pieces.push_back(Piece::Copied(added)),
            _ => {}
        }
    }

    /// Appends `range` of `memory` without copying it.
    ///
    /// # Panics
    ///
    /// If the range is not inside `memory`.
    pub fn push_shared(&mut self, memory: M, range: Range<usize>) {
        let len = memory.as_ref()[range.clone()].len();
        if len > 0 {
            self.len += len as u64;
            self.pieces.push_back(Piece::Shared(memory, range));
        }
    }

    /// Appends `len` bytes of `file` from `offset`. They are read when they are sent.
    pub fn push_file(&mut self, file: F, offset: u64, len: u64) {
        if len > 0 {
            self.len += len;
            self.pieces.push_back(Piece::File(FileRange {
                file,
                offset,
                len,
                sender: self.sender,
            }));
        }
    }

    /// Moves the first `len` bytes, or all if there are fewer, to the back of `other`. File ranges
    /// take on `other`'s method. This is how a framing protocol cuts a body into frames.
    pub fn move_to(&mut self, other: &mut Self, len: u64)
    where
        M: Clone,
        F: Clone,
    {
        let mut remaining = len;
        while let Some(front) = self.pieces.front().filter(|_| remaining > 0) {
            let len = front.len().min(remaining);
            match front {
                Piece::Copied(_) => {
                    other.push_bytes(&self.copied[self.copied_start..][..len as usize])
                }
                Piece::Shared(memory, range) => {
                    other.push_shared(memory.clone(), range.start..range.start + len as usize);
                }
                Piece::File(range) => other.push_file(range.file.clone(), range.offset, len),
            }
            self.advance(len);
            remaining -= len;
        }
    }

    /// What is waiting, if that is some bytes that were copied in and nothing else.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        let bytes = &self.copied[self.copied_start..];
        (self.len > 0 && self.len == bytes.len() as u64).then_some(bytes)
    }

    /// The file, offset and length of the range at the front, if a file range is at the front.
    pub fn front_file(&self) -> Option<(&F, u64, u64)> {
        match self.pieces.front()? {
            Piece::File(range) => Some((&range.file, range.offset, range.len)),
            _ => None,
        }
    }

    /// Replaces the first bytes of [`front_file`](Self::front_file) with `memory`, into which the
    /// caller has read them.
    ///
    /// # Panics
    ///
    /// If no file range of at least that length is at the front.
    pub fn supply_front(&mut self, memory: M) {
        let len = memory.as_ref().len();
        assert!(self.front_file().is_some_and(|(.., wanted)| wanted >= len as u64));
        if len > 0 {
            self.advance(len as u64);
            self.len += len as u64;
            self.pieces.push_front(Piece::Shared(memory, 0..len));
        }
    }

    /// What has left since the last call.
    pub fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.tally)
    }

    /// Drops everything that is waiting, and keeps the queue's memory for reuse.
    pub fn clear(&mut self) {
        self.advance(self.len);
    }

    /// The heap memory that the queue itself holds, to decide whether it is worth keeping.
    pub fn capacity(&self) -> usize {
        self.copied.capacity() + self.pieces.capacity() * size_of::<Piece<M, F>>()
    }

    /// Drops the first `len` bytes. Every way out of the queue ends here.
    fn advance(&mut self, mut len: u64) {
        self.len -= len;
        while len > 0 {
            let front = self.pieces.front_mut().expect("`len` is the sum of the pieces");
            let step = front.len().min(len);
            match front {
                Piece::Copied(left) => {
                    *left -= step as usize;
                    self.copied_start += step as usize;
                }
                Piece::Shared(_, range) => range.start += step as usize,
                Piece::File(range) => {
                    range.offset = range.offset.saturating_add(step);
                    range.len -= step;
                }
            }
            if front.len() == 0 {
                self.pieces.pop_front();
            }
            len -= step;
        }
        // Once the sent part is the larger, so that a queue that never empties stays bounded.
        if self.copied_start * 2 >= self.copied.len() {
            self.copied.drain(..self.copied_start);
            self.copied_start = 0;
        }
    }
}

impl<M, F> Piece<M, F> {
    fn len(&self) -> u64 {
        match self {
            Self::Copied(len) => *len as u64,
            Self::Shared(_, range) => range.len() as u64,
            Self::File(range) => range.len,
        }
    }
}

impl<M: AsRef<[u8]>, F: QueuedFile> Default for SendQueue<M, F> {
    fn default() -> Self {
        Self::new()
    }
}

impl<M, F> fmt::Debug for SendQueue<M, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("SendQueue");
        fields.field("len", &self.len).field("pieces", &self.pieces.len()).finish_non_exhaustive()
    }
}
