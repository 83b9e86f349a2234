//! hyper does not promise to pass buffers on uncopied, so the hyper in this program is asked: one
//! request in memory, once.

use std::io::{self, Cursor, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::serve::Listener;
use axum::{Router, routing};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OnceCell, mpsc};

use super::markers::{is_marker, marker};

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n";
/// Short, because small buffers are the likeliest to be copied, and a range can be one byte.
const LEN: usize = 1;

pub(super) async fn markers_keep_their_address() -> bool {
    static VERDICT: OnceCell<bool> = OnceCell::const_new();
    *VERDICT.get_or_init(|| run(true)).await
}

async fn run(is_vectored: bool) -> bool {
    let (seen, mut sightings) = mpsc::unbounded_channel();
    let probe = Probe { request: Cursor::new(REQUEST), seen, is_vectored };
    let app = Router::new().route("/", routing::get(async || marker(LEN)));
    let mut server = axum::serve(Once(Some(probe)), app).into_future();
    // The channel closes when hyper drops the connection.
    std::future::poll_fn(|context| {
        let _ = Pin::new(&mut server).poll(context);
        sightings.poll_recv(context).map(|len| len == Some(LEN))
    })
    .await
}

struct Once(Option<Probe>);

impl Listener for Once {
    type Io = Probe;
    type Addr = ();

    async fn accept(&mut self) -> (Probe, ()) {
        match self.0.take() {
            Some(probe) => (probe, ()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<()> {
        Ok(())
    }
}

/// Gives one request, and reports the length of each marker that is written.
struct Probe {
    request: Cursor<&'static [u8]>,
    seen: mpsc::UnboundedSender<usize>,
    is_vectored: bool,
}

impl AsyncRead for Probe {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Silence, not an end, which hyper would take for a client that has gone.
        if self.request.position() == REQUEST.len() as u64 {
            return Poll::Pending;
        }
        Pin::new(&mut self.request).poll_read(context, buffer)
    }
}

impl AsyncWrite for Probe {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        for slice in slices.iter().filter(|slice| is_marker(slice)) {
            let _ = self.seen.send(slice.len());
        }
        Poll::Ready(Ok(slices.iter().map(|slice| slice.len()).sum()))
    }

    fn is_write_vectored(&self) -> bool {
        self.is_vectored
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
#[tokio::test]
async fn the_test_passes_and_fails_when_hyper_copies() {
    assert!(run(true).await);
    assert!(!run(false).await);
}
