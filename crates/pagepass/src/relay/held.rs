//! Bytes that have left a source and not yet reached a sink.

use std::io;

use rustix::buffer::spare_capacity;
use rustix::io::retry_on_intr;

use crate::Pipe;

#[derive(Debug, Default)]
pub(super) enum Held {
    #[default]
    Nothing,
    Pipe(Pipe),
    /// The bytes from `start` on are still to be written.
    Memory {
        bytes: Vec<u8>,
        start: usize,
    },
}

impl Held {
    pub fn memory(bytes: Vec<u8>) -> Self {
        if bytes.is_empty() { Self::Nothing } else { Self::Memory { bytes, start: 0 } }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Pipe(pipe) => pipe.len(),
            Self::Memory { bytes, start } => bytes.len() - start,
        }
    }

    /// The bytes, moved to memory first if they are in a pipe.
    pub fn spill(&mut self) -> io::Result<&[u8]> {
        if let Self::Pipe(pipe) = self {
            *self = Self::memory(empty(pipe)?);
        }
        Ok(match self {
            Self::Memory { bytes, start } => &bytes[*start..],
            _ => &[],
        })
    }
}

/// Reads all that `pipe` holds.
pub(crate) fn empty(pipe: &mut Pipe) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(pipe.len());
    while !pipe.is_empty() {
        let len = retry_on_intr(|| rustix::io::read(pipe.reader(), spare_capacity(&mut bytes)))?;
        pipe.drained(len);
    }
    Ok(bytes)
}

/// Bytes that a [`Pump`](super::Pump) has just read, in memory or in a pipe. Give them to a
/// [`Tee`](super::Tee), or look at them.
///
/// ```
/// use pagepass::relay::Chunk;
///
/// let mut chunk = Chunk::from(&b"abc"[..]);
/// assert_eq!(chunk.len(), 3);
/// assert_eq!(chunk.bytes()?, b"abc");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct Chunk<'a>(pub(super) Place<'a>);

#[derive(Debug)]
pub(super) enum Place<'a> {
    Memory(&'a [u8]),
    Held(&'a mut Held),
}

impl Chunk<'_> {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        match &self.0 {
            Place::Memory(bytes) => bytes.len(),
            Place::Held(held) => held.len(),
        }
    }

    /// Whether there are none. A pump never offers such a chunk.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes. If they are in a pipe they are copied out, and reach the sink by a copy too.
    ///
    /// # Errors
    ///
    /// Only if the pipe cannot be read, as when it refers to a file that the disk fails to give.
    pub fn bytes(&mut self) -> io::Result<&[u8]> {
        match &mut self.0 {
            Place::Memory(bytes) => Ok(bytes),
            Place::Held(held) => held.spill(),
        }
    }

    pub(super) fn pipe(&self) -> Option<&Pipe> {
        match &self.0 {
            Place::Held(Held::Pipe(pipe)) => Some(pipe),
            _ => None,
        }
    }
}

impl<'a> From<&'a [u8]> for Chunk<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(Place::Memory(bytes))
    }
}
