//! What is left of a response's body, and whether the next part of it may be promised.
//!
//! A frame's header promises its payload. So a file is looked at first: if it is cold or has shrunk,
//! only its own stream waits or ends.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use pagepass::internal::{PieceRef, QueuedFile};

use super::wire::size_of_file;
use crate::cmd::serve::body::{Body, Fetched, OpenFile, Queue, enqueue_memory, holds_withdrawn};
use crate::cmd::serve::stream::Stream;

#[derive(Default)]
pub struct Source {
    /// Never [`Body::Stream`].
    body: Body,
    /// Of the parts that follow `body`. It is away while it makes one.
    stream: Option<Box<Stream>>,
    /// The turn in which a [`Body::File`] was last known to be whole: by the cache, or by asking.
    checked: Option<Instant>,
}

pub enum Readiness {
    /// This many bytes can be sent without waiting.
    Ready(usize),
    Cold(Fetch),
    /// The file no longer holds the bytes that the response's head described.
    Spoilt(io::Error),
}

/// A range to bring in from the disk.
pub struct Fetch(Arc<OpenFile>, u64, u64);

impl Fetch {
    /// Blocks.
    pub fn run(self) -> io::Result<Fetched> {
        self.0.fetch(self.1, self.2)
    }
}

impl Source {
    pub fn new(body: Body, now: Instant) -> Self {
        match body {
            Body::Stream(producer) => {
                Self { stream: Some(Box::new(Stream::new(producer))), ..Self::default() }
            }
            body => Self { body, stream: None, checked: Some(now) },
        }
    }

    pub fn streamed(part: Box<Queue>, stream: Option<Stream>) -> Self {
        Self { body: Body::Pieces(part), stream: stream.map(Box::new), checked: None }
    }

    pub fn len(&self) -> u64 {
        self.body.len().unwrap_or(0)
    }

    /// Takes up to `most` more bytes of a body that comes from an upstream, and returns how many.
    pub fn append(&mut self, more: &mut Queue, most: u64) -> u64 {
        let len = more.len().min(most);
        match &mut self.body {
            _ if len == 0 => {}
            // Changing places saves copying what is in memory.
            Body::Pieces(pieces) if pieces.is_empty() && len == more.len() => {
                std::mem::swap(&mut **pieces, more);
            }
            Body::Pieces(pieces) => more.move_to(pieces, len),
            _ => {
                self.body = Body::Pieces(Box::default());
                return self.append(more, most);
            }
        }
        len
    }

    /// Whether its part is used up, and another is to be made.
    pub fn needs_part(&self) -> bool {
        self.stream.is_some() && self.body.len() == Some(0)
    }

    pub fn is_awaiting(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_awaiting())
    }

    pub fn has_caught_up(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.has_caught_up())
    }

    /// Whether it holds bytes that have left a stream's window.
    pub fn has_fallen_behind(&self) -> bool {
        matches!(&self.body, Body::Pieces(pieces) if holds_withdrawn(pieces))
    }

    pub fn take_stream_if(&mut self, is_due: impl FnOnce(&mut Stream) -> bool) -> Option<Stream> {
        self.stream.take_if(|stream| is_due(stream)).map(|stream| *stream)
    }

    /// Looks at the next `wanted` bytes.
    pub fn readiness(&mut self, wanted: usize, now: Instant) -> Readiness {
        let pieces = match &self.body {
            Body::File(file, offset, len) => {
                let is_due = self.checked.replace(now) != Some(now);
                return match is_due && has_shrunk(file) {
                    true => shrank(),
                    false => file_readiness(file, *offset, *len, wanted),
                };
            }
            Body::Pieces(pieces) => pieces.pieces(),
            _ => return Readiness::Ready(wanted),
        };
        let mut ready = 0;
        for piece in pieces {
            let len = piece.len().min((wanted - ready) as u64) as usize;
            let found = match piece {
                PieceRef::File(file, ..) if has_shrunk(file) => shrank(),
                PieceRef::File(file, offset, whole) => file_readiness(file, offset, whole, len),
                _ => Readiness::Ready(len),
            };
            match found {
                Readiness::Ready(found) if found == len && ready + len < wanted => ready += len,
                Readiness::Ready(found) => return Readiness::Ready(ready + found),
                obstacle if ready == 0 => return obstacle,
                _ => break,
            }
        }
        Readiness::Ready(ready)
    }

    /// Takes the result of a [`Fetch`].
    pub fn fetched(&mut self, fetched: Fetched) {
        let Fetched::Read(bytes) = fetched else { return };
        let mut pieces = Box::<Queue>::default();
        std::mem::take(&mut self.body).enqueue(&mut pieces);
        pieces.supply_front(bytes);
        self.body = Body::Pieces(pieces);
    }

    /// Moves the next `len` bytes, which are ready, to the back of `queue`.
    pub fn move_to(&mut self, queue: &mut Queue, len: usize) {
        match &mut self.body {
            Body::Memory(bytes, range) => {
                enqueue_memory(queue, bytes, range.start..range.start + len);
                range.start += len;
            }
            Body::File(file, offset, left) => {
                queue.push_file(Arc::clone(file), *offset, len as u64);
                (*offset, *left) = (*offset + len as u64, *left - len as u64);
            }
            Body::Pieces(pieces) => pieces.move_to(queue, len as u64),
            Body::Empty | Body::Stream(_) => {}
        }
    }
}

fn shrank() -> Readiness {
    Readiness::Spoilt(io::Error::other("a file shrank during the transfer"))
}

/// [`OpenFile::check`] notices this too, but only at the next tick of its clock.
fn has_shrunk(file: &OpenFile) -> bool {
    size_of_file(file).is_some_and(|size| size < file.size())
}

/// Looks at the first `wanted` of the `len` bytes at `offset`.
fn file_readiness(file: &Arc<OpenFile>, offset: u64, len: u64, wanted: usize) -> Readiness {
    match file.check().and_then(|()| file.available(offset, wanted as u64)) {
        Err(error) => Readiness::Spoilt(error),
        Ok(0) => Readiness::Cold(Fetch(Arc::clone(file), offset, len)),
        Ok(ready) => Readiness::Ready(ready as usize),
    }
}
