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
use pagepass::tokio::internal::FileReader;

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
    reader: FileReader,
    pieces: VecDeque<Piece>,
    len: u64,
    reporter: Arc<Reporter>,
}

impl Content {
    pub fn new(file: Arc<File>, pieces: Vec<Piece>, callback: Option<Callback>) -> Self {
        let len = pieces.iter().map(Piece::len).sum();
        let from_file = pieces.iter().filter(|piece| matches!(piece, Piece::File(_)));
        let reporter = Arc::new(Reporter::new(from_file.map(Piece::len).sum(), callback));
        Self { reader: FileReader::new(file), pieces: pieces.into(), len, reporter }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn file(&self) -> &Arc<File> {
        self.reader.file()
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
        let Some(Piece::File(range)) = self.pieces.front() else {
            let Some(Piece::Text(bytes)) = self.next(0) else { return Poll::Ready(None) };
            return Poll::Ready(Some(Ok(bytes)));
        };
        let read = ready!(self.reader.poll_read(context, range.start, range.end - range.start));
        Poll::Ready(Some(read.map_err(io::Error::from).map(|bytes| {
            self.next(bytes.len() as u64);
            self.reporter.add(Method::ReadWrite, bytes.len() as u64);
            bytes.into()
        })))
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
