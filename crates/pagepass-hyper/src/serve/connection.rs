use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pagepass::Error;
use pagepass::internal::tokio::poll_send;
use pagepass::tokio::Socket;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::markers::{Jobs, is_marker};

/// The longest head that waits to share a packet with its file. Bytes that wait count as unsent,
/// and near `TCP_NOTSENT_LOWAT` they would keep the socket from ever being writable.
const HELD_BACK: usize = 4 << 10;

/// An accepted socket, as [`serve`](crate::serve) gives it to hyper.
#[derive(Debug)]
pub struct Connection<S> {
    socket: S,
    /// `None` where markers are not used.
    jobs: Option<Jobs>,
}

impl<S> Connection<S> {
    pub(super) fn new(socket: S, jobs: Option<Jobs>) -> Self {
        Self { socket, jobs }
    }

    pub(super) fn jobs(&self) -> Option<&Jobs> {
        self.jobs.as_ref()
    }

    pub(super) fn get_ref(&self) -> &S {
        &self.socket
    }
}

impl<S: Socket> AsyncRead for Connection<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl<S: Socket> AsyncWrite for Connection<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut jobs = self.jobs.as_ref().map(Jobs::lock);
        let job = jobs.as_mut().and_then(|jobs| jobs.front_mut());
        // hyper offers all that it holds. So while a job waits, its marker must be among the
        // slices, with the job's length. If hyper had copied or cut it, we stop before any of it
        // is written.
        let (at, job) = match (slices.iter().position(|slice| is_marker(slice)), job) {
            (None, None) => return poll_send(context, &self.socket, slices, false),
            (Some(at), Some(job)) if slices[at].len() as u64 == job.remaining => (at, job),
            _ => return Poll::Ready(Err(io::Error::other("hyper has changed a file's marker"))),
        };
        let before: usize = slices[..at].iter().map(|slice| slice.len()).sum();
        if before > 0 {
            return poll_send(context, &self.socket, &slices[..at], before <= HELD_BACK);
        }
        let mut send = crate::lock(&job.send);
        let sent = ready!(send.poll(context, &self.socket, job.remaining));
        let moved = sent.as_ref().map_or_else(Error::moved, |&len| len);
        job.reporter.add(send.method(), moved);
        drop(send);
        job.remaining -= moved;
        if job.remaining == 0 {
            jobs.as_mut().and_then(|jobs| jobs.pop_front());
        }
        Poll::Ready(Ok(sent? as usize))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(all(test, unix))]
#[tokio::test]
async fn a_marker_that_was_copied_or_cut_is_never_written() {
    use pagepass::guard::{Guard, Tail};
    use pagepass::internal::tokio::FileSend;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::markers::{Job, marker};

    let (socket, mut peer) = tokio::net::UnixStream::pair().unwrap();
    let mut connection = Connection::new(socket, Some(Jobs::default()));
    assert!(connection.write(&marker(9)).await.is_err(), "it has no job");

    let guard = Guard::immutable(Some(0..9), Tail::Short);
    let send = FileSend::new(std::fs::File::open("Cargo.toml").unwrap().into(), guard, None);
    let reporter = crate::report::Reporter::new(9, None).into();
    connection.jobs().unwrap().lock().push_back(Job {
        send: std::sync::Mutex::new(send).into(),
        remaining: 9,
        reporter,
    });
    assert!(connection.write(&[&b"head"[..], &marker(9)].concat()).await.is_err());
    assert!(connection.write(&marker(8)).await.is_err());
    connection.write_all(&marker(9)).await.unwrap();

    drop(connection);
    let mut arrived = String::new();
    peer.read_to_string(&mut arrived).await.unwrap();
    assert_eq!(arrived, "[package]");
}
