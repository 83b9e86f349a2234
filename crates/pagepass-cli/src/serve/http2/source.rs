//! What is left of a response's body, and whether the next part of it may be promised.
//!
//! A frame's header promises its payload. So a file is looked at first: if it is cold or has shrunk,
//! only its own stream waits or ends.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use pagepass::{PieceRef, QueuedFile};

use super::wire::size_of_file;
use crate::serve::files::{Fetched, OpenFile};
use crate::serve::response::{Body, Producer, Queue, enqueue_memory};

#[derive(Default)]
pub struct Source {
    /// Never [`Body::Stream`].
    body: Body,
    /// Of the parts that follow `body`. It is away while it makes one.
    producer: Option<Box<dyn Producer>>,
    /// The turn in which a [`Body::File`] was last known to be whole: by the cache, or by asking.
    checked: Option<Instant>,
}

pub enum Readiness {
    /// This many bytes can be sent without waiting.
    Ready(usize),
    Cold(Fetch),
    /// The file no longer holds the bytes that the response's head described.
    Spoilt,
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
            Body::Stream(producer) => Self { producer: Some(producer), ..Self::default() },
            body => Self { body, producer: None, checked: Some(now) },
        }
    }

    pub fn streamed(part: Box<Queue>, producer: Option<Box<dyn Producer>>) -> Self {
        Self { body: Body::Pieces(part), producer, checked: None }
    }

    /// The producer, once its last part is used up.
    pub fn take_due_producer(&mut self) -> Option<Box<dyn Producer>> {
        self.producer.take_if(|_| self.body.len() == Some(0))
    }

    /// Looks at the next `wanted` bytes.
    pub fn readiness(&mut self, wanted: usize, now: Instant) -> Readiness {
        let pieces = match &self.body {
            Body::File(file, offset, len) => {
                let is_due = self.checked.replace(now) != Some(now);
                return match is_due && has_shrunk(file, offset + len) {
                    true => Readiness::Spoilt,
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
                PieceRef::File(file, offset, whole) if has_shrunk(file, offset + whole) => {
                    Readiness::Spoilt
                }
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

/// [`QueuedFile::available`] notices this too, but only at the next tick of its clock.
fn has_shrunk(file: &OpenFile, end: u64) -> bool {
    size_of_file(file).is_some_and(|size| size < end)
}

/// Looks at the first `wanted` of the `len` bytes at `offset`.
fn file_readiness(file: &Arc<OpenFile>, offset: u64, len: u64, wanted: usize) -> Readiness {
    match file.available(offset, wanted as u64) {
        Err(_) => Readiness::Spoilt,
        Ok(0) => Readiness::Cold(Fetch(Arc::clone(file), offset, len)),
        Ok(ready) => Readiness::Ready(ready as usize),
    }
}
