//! The body of a response: memory, ranges of a file, or parts that are made as they are sent.

mod follow;
mod identity;
mod open_file;
mod transfer;

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use pagepass::internal::{PieceRef, SendQueue};

pub use self::follow::{Follow, GrowingFile};
pub use self::identity::{EtagSource, Identity};
pub use self::open_file::{Fetched, OpenFile, dispose, sweep_snapshots};
pub use self::transfer::{Segment, Transfer};
use super::root::Patience;
use crate::fs::growing::Waker;

pub type Queue = SendQueue<Arc<[u8]>, Arc<OpenFile>>;

/// Up to this size a body is copied in behind its head: one slice costs the kernel less than two.
const COPY_UP_TO: usize = 2 << 10;

#[derive(Default)]
pub enum Body {
    #[default]
    Empty,
    Memory(Arc<[u8]>, Range<usize>),
    /// An offset and a length, in a file that cannot change.
    File(Arc<OpenFile>, u64, u64),
    Pieces(Box<Queue>),
    Stream(Box<dyn Producer>),
}

/// Makes a body a part at a time.
pub trait Producer: Send {
    /// The body's length before the first part, if that is known.
    fn len(&self) -> Option<u64> {
        None
    }

    /// Appends the next part. `None` if it has appended nothing, because it would have to wait.
    fn produce(&mut self, out: &mut Queue, patience: Patience) -> io::Result<Option<Then>>;

    /// After [`Then::Await`]: whether to produce again. If not, it calls a waker once that is so.
    fn has_news(&mut self, _waker: &dyn Fn() -> Waker) -> bool {
        true
    }

    /// Whether it may wait for ever, so that a client which closes its side is taken to have left.
    fn is_live(&self) -> bool {
        false
    }
}

/// What comes after a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    More,
    /// More, once at most this many of the bytes so far have yet to reach the client.
    Drain(u64),
    Sleep(Duration),
    /// More, once the producer [has news](Producer::has_news). No timeout runs meanwhile.
    Await,
    End,
}

/// The bytes of a file, or the file itself.
#[derive(Clone)]
pub enum Content {
    Memory(Arc<[u8]>),
    File(Arc<OpenFile>),
}

impl Content {
    /// A body that nothing guards.
    pub fn body(&self, offset: u64, len: u64) -> Body {
        match self {
            Self::Memory(bytes) => {
                Body::Memory(Arc::clone(bytes), offset as usize..(offset + len) as usize)
            }
            Self::File(file) => Body::File(Arc::clone(file), offset, len),
        }
    }

    /// Reads it from the start, which blocks. Ask [`is_unchanged`](Self::is_unchanged) afterwards.
    pub fn reader(&self) -> Box<dyn Read + '_> {
        struct At<'a>(&'a OpenFile, u64);
        impl Read for At<'_> {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                let len = rustix::io::pread(self.0, buffer, self.1)?;
                self.1 += len as u64;
                Ok(len)
            }
        }
        match self {
            Self::Memory(bytes) => Box::new(&bytes[..]),
            Self::File(file) => Box::new(At(file, 0)),
        }
    }

    pub fn is_unchanged(&self) -> io::Result<bool> {
        if let Self::File(file) = self { file.is_unchanged() } else { Ok(true) }
    }
}

impl Body {
    /// `None` for a stream that does not know.
    pub fn len(&self) -> Option<u64> {
        match self {
            Self::Empty => Some(0),
            Self::Memory(_, range) => Some(range.len() as u64),
            Self::File(_, _, len) => Some(*len),
            Self::Pieces(pieces) => Some(pieces.len()),
            Self::Stream(producer) => producer.len(),
        }
    }

    /// Appends the body to `queue`; or, for a stream, returns what produces it.
    pub fn enqueue(self, queue: &mut Queue) -> Option<Box<dyn Producer>> {
        match self {
            Self::Empty => {}
            Self::Memory(bytes, range) => enqueue_memory(queue, &bytes, range),
            Self::File(file, offset, len) => enqueue_file(queue, file, offset, len),
            Self::Pieces(mut pieces) => pieces.move_to(queue, u64::MAX),
            Self::Stream(producer) => return Some(producer),
        }
        None
    }
}

/// Whether `queue` holds a file that has [left its window](OpenFile::withdraw).
pub fn holds_withdrawn(queue: &Queue) -> bool {
    queue.pieces().any(|piece| matches!(piece, PieceRef::File(file, ..) if file.is_withdrawn()))
}

fn enqueue_file(queue: &mut Queue, file: Arc<OpenFile>, offset: u64, len: u64) {
    match queue.as_bytes().filter(|_| len == file.size()).and_then(|head| file.behind(head)) {
        Some(both) => {
            let len = both.size();
            queue.clear();
            queue.push_file(both, 0, len);
        }
        None => queue.push_file(file, offset, len),
    }
}

pub fn enqueue_memory(queue: &mut Queue, bytes: &Arc<[u8]>, range: Range<usize>) {
    match range.len() {
        ..=COPY_UP_TO => queue.push_bytes(&bytes[range]),
        _ => queue.push_shared(Arc::clone(bytes), range),
    }
}
