//! The ordinary body of a file response, which reads the file.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use axum::body::Bytes;
use http_body::{Frame, SizeHint};
use pagepass::guard::{Guard, Next, Tail, Version};
use pagepass::internal::tokio::{FileSend, Steps};

use crate::report::{Callback, Reporter};
use crate::{Method, lock};

/// Part of a body. None is empty.
pub(crate) enum Piece {
    /// The framing between the parts of a multipart body.
    Text(Bytes),
    File(Range<u64>),
}

impl Piece {
    pub fn len(&self) -> u64 {
        match self {
            Self::Text(bytes) => bytes.len() as u64,
            Self::File(range) => range.end - range.start,
        }
    }
}

/// What is left of a body.
pub(crate) struct Content {
    file: Arc<File>,
    /// `None` if the file was promised never to change.
    version: Option<Arc<Version>>,
    /// Made by the first read.
    steps: Option<Steps>,
    pieces: VecDeque<Piece>,
    len: u64,
    reporter: Arc<Reporter>,
}

impl Content {
    pub fn new(
        file: Arc<File>,
        version: Option<Arc<Version>>,
        pieces: Vec<Piece>,
        callback: Option<Callback>,
    ) -> Self {
        let len = pieces.iter().map(Piece::len).sum();
        let from_file = pieces.iter().filter(|piece| matches!(piece, Piece::File(_)));
        let reporter = Arc::new(Reporter::new(from_file.map(Piece::len).sum(), callback));
        Self { file, version, steps: None, pieces: pieces.into(), len, reporter }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// What sends every file range to a socket, unless some were read already.
    pub fn sender(&self) -> Option<FileSend> {
        self.steps
            .is_none()
            .then(|| FileSend::new(Arc::clone(&self.file), self.guard(Tail::Short), None))
    }

    fn guard(&self, tail: Tail) -> Guard {
        let ranges = self.pieces.iter().filter_map(|piece| match piece {
            Piece::File(range) => Some(range.clone()),
            Piece::Text(_) => None,
        });
        match &self.version {
            Some(version) => Guard::new(Arc::clone(version), ranges, tail),
            None => Guard::immutable(ranges, tail),
        }
    }

    pub fn reporter(&self) -> &Arc<Reporter> {
        &self.reporter
    }

    /// Takes the next piece off, or `limit` bytes of it if it is a longer file range.
    pub fn next(&mut self, limit: u64) -> Option<Piece> {
        let piece = match self.pieces.front_mut()? {
            Piece::File(range) if range.end - range.start > limit => {
                range.start += limit;
                Piece::File(range.start - limit..range.start)
            }
            _ => self.pieces.pop_front()?,
        };
        self.len -= piece.len();
        Some(piece)
    }

    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        let Some(Piece::File(_)) = self.pieces.front() else {
            let Some(Piece::Text(bytes)) = self.next(0) else { return Poll::Ready(None) };
            return Poll::Ready(Some(Ok(bytes)));
        };
        let steps = match self.steps.take() {
            Some(steps) => steps,
            None => Steps::new(Arc::clone(&self.file), self.guard(Tail::ALL)),
        };
        let Next::Write(bytes) =
            ready!(self.steps.insert(steps).poll_next(context)).map_err(io::Error::from)?
        else {
            unreachable!("a guard that lends nothing gives bytes until the ranges end");
        };
        self.next(bytes.len() as u64);
        self.reporter.add(Method::ReadWrite, bytes.len() as u64);
        Poll::Ready(Some(Ok(Bytes::from_owner(bytes))))
    }
}

/// Shared with the response's claim, by which `serve` takes the content out.
pub(crate) type Slot = Mutex<Option<Content>>;

pub(crate) struct FileBody(pub Arc<Slot>);

impl FileBody {
    fn len(&self) -> u64 {
        lock(&self.0).as_ref().map_or(0, Content::len)
    }
}

impl http_body::Body for FileBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let next =
            lock(&self.0).as_mut().map_or(Poll::Ready(None), |content| content.poll_read(context));
        next.map_ok(Frame::data)
    }

    fn is_end_stream(&self) -> bool {
        self.len() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.len())
    }
}
