use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::duplex::Direction;
use super::send::FileSend;
use super::{Socket, disk, receive};
use crate::copy::Copied;
use crate::guard::{Guard, Tail, Version};
use crate::{Error, Method, Side};

/// The calls of this module with byte counts that can be read while they run, and after they were
/// cancelled. Clones share the counts, which add up over all calls.
///
/// ```
/// use pagepass::Method;
/// use pagepass::tokio::Transfer;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// # let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let mut socket = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
/// let transfer = Transfer::new().starting_at(Method::ReadWrite);
/// let watcher = transfer.clone();
/// transfer.send_file(std::fs::File::open("Cargo.toml")?, &mut socket, ..9).await?;
/// assert_eq!(watcher.forward().bytes_by(Method::ReadWrite), 9);
/// assert_eq!(watcher.backward().bytes(), 0);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Transfer {
    method: Option<Method>,
    is_immutable: bool,
    #[cfg_attr(not(zero_copy), expect(dead_code))]
    peer_reads: bool,
    counts: [Arc<Counts>; 2],
}

/// Bytes by method.
#[derive(Debug, Default)]
pub(super) struct Counts([AtomicU64; Method::ALL.len()]);

impl Counts {
    pub fn add(&self, method: Method, bytes: u64) {
        if bytes > 0 {
            self.0[method as usize].fetch_add(bytes, Relaxed);
        }
    }

    fn read(&self) -> Copied {
        let mut copied = Copied::default();
        Method::ALL.iter().for_each(|&by| copied.add(by, self.0[by as usize].load(Relaxed)));
        copied
    }
}

impl Transfer {
    /// Counts from 0, and chooses the cheapest method.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `method` for every size or, where it does not apply, the next that does.
    #[must_use]
    pub fn starting_at(self, method: Method) -> Self {
        Self { method: Some(method), ..self }
    }

    /// Promises that a file does not change until the peer has it. Nothing is then copied or checked.
    #[must_use]
    pub fn immutable(self) -> Self {
        Self { is_immutable: true, ..self }
    }

    /// Promises that the peer reads while a file is sent, so that the call may wait for it. Only a
    /// [short tail](Tail::Short) is then copied.
    #[must_use]
    pub fn peer_reads(self) -> Self {
        Self { peer_reads: true, ..self }
    }

    /// What has moved so far from source to sink, or from `a` to `b`.
    pub fn forward(&self) -> Copied {
        self.counts[0].read()
    }

    /// What has moved so far from `b` to `a`.
    pub fn backward(&self) -> Copied {
        self.counts[1].read()
    }

    /// See [`send_file`](super::send_file), also for errors and cancelling.
    pub async fn send_file(
        &self,
        source: impl Into<Arc<File>>,
        sink: &mut impl Socket,
        range: impl RangeBounds<u64>,
    ) -> Result<Copied, Error> {
        let (file, (offset, len)) = (source.into(), offset_and_len(range)?);
        let of_source = |error| Error::new(Side::Source, error);
        let metadata = disk::any_metadata(&file).await.map_err(of_source)?;
        let len = match len {
            Some(len) => len,
            None => {
                let size = disk::regular(metadata.clone()).map_err(of_source)?.len();
                size.checked_sub(offset).ok_or_else(Error::shrank)?
            }
        };
        #[cfg(zero_copy)]
        let tail = if self.peer_reads { Tail::Short } else { Tail::for_sink(sink.fd()) };
        #[cfg(not(zero_copy))]
        let tail = Tail::ALL;
        let range = std::iter::once(offset..offset + len);
        let guard = match self.is_immutable || !metadata.is_file() {
            true => Guard::immutable(range, tail),
            false => Guard::new(Version::from(metadata), range, tail),
        };
        let (mut send, mut copied) = (FileSend::new(file, guard, self.method), Copied::default());
        while send.remaining() > 0 {
            let result = poll_fn(|context| send.poll(context, sink, u64::MAX)).await;
            let (before, bytes) =
                (copied.bytes(), result.as_ref().map_or_else(Error::moved, |&bytes| bytes));
            self.counts[0].add(send.method(), bytes);
            copied.add(send.method(), bytes);
            result.map_err(|error| error.after(before))?;
        }
        Ok(copied)
    }

    /// See [`receive_file`](super::receive_file), also for errors and cancelling.
    pub async fn receive_file(
        &self,
        source: &mut impl Socket,
        sink: impl Into<Arc<File>>,
        range: impl RangeBounds<u64>,
    ) -> Result<Copied, Error> {
        let (offset, len) = offset_and_len(range)?;
        let writer =
            receive::Writer::new(sink.into(), offset, self.method, Arc::clone(&self.counts[0]));
        receive::run(source, writer, len).await
    }

    /// See [`copy_bidirectional`](super::copy_bidirectional), also for errors and cancelling.
    pub async fn copy_bidirectional<A: Socket, B: Socket>(
        &self,
        a: &mut A,
        b: &mut B,
    ) -> io::Result<(u64, u64)> {
        let (mut forward, mut backward) =
            (Direction::new(self.method), Direction::new(self.method));
        poll_fn(|context| {
            let forward = forward.poll(context, a, b, &self.counts[0])?;
            let backward = backward.poll(context, b, a, &self.counts[1])?;
            let forward = std::task::ready!(forward);
            backward.map(|backward| Ok((forward, backward)))
        })
        .await
    }
}

fn offset_and_len(range: impl RangeBounds<u64>) -> Result<(u64, Option<u64>), Error> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => return Ok((start, None)),
    };
    let backwards =
        || io::Error::new(io::ErrorKind::InvalidInput, "the range ends before it starts");
    let len = end.checked_sub(start).ok_or_else(|| Error::new(Side::Source, backwards()))?;
    Ok((start, Some(len)))
}
