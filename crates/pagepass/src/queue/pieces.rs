//! A look inside a [`SendQueue`], for a caller that has a way of its own to send it.

use std::ops::Range;

use super::{Piece, QueuedFile, SendQueue};

/// One piece of a [`SendQueue`]. It is never empty.
#[derive(Debug)]
#[non_exhaustive]
pub enum PieceRef<'a, M, F> {
    /// Bytes that the queue holds a copy of.
    Copied(&'a [u8]),
    /// A range of shared memory.
    Shared(&'a M, Range<usize>),
    /// A file, an offset and a length.
    File(&'a F, u64, u64),
}

impl<M, F> PieceRef<'_, M, F> {
    /// The bytes in the piece.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        match self {
            Self::Copied(bytes) => bytes.len() as u64,
            Self::Shared(_, range) => range.len() as u64,
            Self::File(_, _, len) => *len,
        }
    }
}

impl<M: AsRef<[u8]>, F: QueuedFile> SendQueue<M, F> {
    /// What is waiting, in order. [`skip`](Self::skip) what you have sent of it.
    ///
    /// ```
    /// use pagepass::internal::{PieceRef, SendQueue};
    ///
    /// let mut queue: SendQueue = SendQueue::new();
    /// queue.push_bytes(b"head ");
    /// queue.push_shared(b"body".as_slice().into(), 0..4);
    /// queue.skip(2);
    /// let pieces: Vec<_> = queue.pieces().collect();
    /// assert!(matches!(pieces[..], [PieceRef::Copied(b"ad "), PieceRef::Shared(..)]));
    /// ```
    pub fn pieces(&self) -> impl Iterator<Item = PieceRef<'_, M, F>> {
        let mut copied = &self.copied[self.copied_start..];
        self.pieces.iter().map(move |piece| match piece {
            Piece::Copied(len) => {
                PieceRef::Copied(copied.split_off(..*len).expect("copied holds its pieces"))
            }
            Piece::Shared(memory, range) => PieceRef::Shared(memory, range.clone()),
            Piece::File(range) => PieceRef::File(&range.file, range.offset, range.len),
        })
    }

    /// Gives `take` the first `len` bytes where they lie, and then drops them, if they are all in
    /// a few pieces of memory. That saves a sink that transforms them the copy of [`Self::read`].
    pub fn take_memory<T>(&mut self, len: u64, take: impl FnOnce(&[&[u8]]) -> T) -> Option<T> {
        let len = len.min(self.len);
        let (mut slices, mut count, mut left) = ([&[][..]; 32], 0, len as usize);
        let mut pieces = self.pieces();
        while left > 0 {
            let bytes = match pieces.next()? {
                PieceRef::Copied(bytes) => bytes,
                PieceRef::Shared(memory, range) => &memory.as_ref()[range],
                PieceRef::File(..) => return None,
            };
            *slices.get_mut(count)? = &bytes[..left.min(bytes.len())];
            (left, count) = (left - slices[count].len(), count + 1);
        }
        let taken = take(&slices[..count]);
        drop(pieces);
        self.tally.memory += len;
        self.advance(len);
        Some(taken)
    }

    /// Drops the first `len` bytes, or all if there are fewer. They are in no [`Tally`](super::Tally).
    pub fn skip(&mut self, len: u64) {
        self.advance(len.min(self.len));
    }
}
