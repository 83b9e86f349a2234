//! The body that stands in for a file, and the ranges that its markers mean.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::{Context, Poll};

use axum::body::{Body, Bytes};
use http_body::{Frame, SizeHint};
use pagepass::internal::tokio::FileSend;

use crate::body::{Content, Piece};
use crate::report::Reporter;

/// The most that one marker stands for. The buffer is never read, so it takes no memory.
const MARKER_LEN: usize = 8 << 20;

static MARKER: OnceLock<Box<[u8]>> = OnceLock::new();

pub(super) fn marker(len: usize) -> Bytes {
    Bytes::from_static(&MARKER.get_or_init(|| vec![0; MARKER_LEN].into())[..len])
}

pub(super) fn is_marker(bytes: &[u8]) -> bool {
    !bytes.is_empty()
        && MARKER.get().is_some_and(|marker| marker.as_ptr_range().contains(&bytes.as_ptr()))
}

/// What one marker stands for.
pub(super) struct Job {
    /// Shared by the markers of one body.
    pub send: Arc<Mutex<FileSend>>,
    pub remaining: u64,
    pub reporter: Arc<Reporter>,
}

/// One connection's jobs: one for each marker that hyper holds, in the same order.
#[derive(Clone, Default)]
pub(super) struct Jobs(Arc<Mutex<VecDeque<Job>>>);

impl Jobs {
    pub fn lock(&self) -> MutexGuard<'_, VecDeque<Job>> {
        crate::lock(&self.0)
    }
}

impl fmt::Debug for Jobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Jobs").finish_non_exhaustive()
    }
}

pub(super) struct MarkerBody {
    content: Content,
    send: Arc<Mutex<FileSend>>,
    jobs: Jobs,
    /// A transparent layer's body may hold a span or a permit for as long as the response lasts.
    _replaced: Body,
}

impl MarkerBody {
    pub fn new(content: Content, send: FileSend, jobs: Jobs, replaced: Body) -> Self {
        Self { content, send: Arc::new(Mutex::new(send)), jobs, _replaced: replaced }
    }
}

impl http_body::Body for MarkerBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let bytes = self.content.next(MARKER_LEN as u64).map(|piece| match piece {
            Piece::Text(bytes) => bytes,
            Piece::File(range) => {
                let (send, reporter) =
                    (Arc::clone(&self.send), Arc::clone(self.content.reporter()));
                let remaining = range.end - range.start;
                self.jobs.lock().push_back(Job { send, remaining, reporter });
                marker(remaining as usize)
            }
        });
        Poll::Ready(bytes.map(|bytes| Ok(Frame::data(bytes))))
    }

    fn is_end_stream(&self) -> bool {
        self.content.len() == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.content.len())
    }
}
