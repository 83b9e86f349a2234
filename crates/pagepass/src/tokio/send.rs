//! A file range on its way to a socket.

use std::fs::File;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::disk::FileReader;
use super::socket::poll_send;
use super::{Socket, give_way};
use crate::{Error, Method, Side};

/// Sent between two yields, and looked for in the page cache at a time.
const WINDOW: u64 = 2 << 20;

/// A file range on its way to a socket.
#[derive(Debug)]
pub struct FileSend {
    reader: FileReader,
    offset: u64,
    remaining: u64,
    since_yield: u64,
    /// Read from `offset` on, and sent up to `taken`.
    chunk: Vec<u8>,
    taken: usize,
    #[cfg(zero_copy)]
    kernel: Option<kernel::Sender>,
}

impl FileSend {
    /// `method` is where the ladder starts.
    #[cfg_attr(not(zero_copy), expect(unused_variables))]
    pub fn new(file: Arc<File>, offset: u64, len: u64, method: Option<Method>) -> Self {
        Self {
            reader: FileReader::new(file),
            offset,
            remaining: len,
            since_yield: 0,
            chunk: Vec::new(),
            taken: 0,
            #[cfg(zero_copy)]
            kernel: kernel::Sender::new(method.unwrap_or(Method::Sendfile)),
        }
    }

    /// The bytes still to be sent.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The method in use.
    pub fn method(&self) -> Method {
        #[cfg(zero_copy)]
        if let Some(kernel) = &self.kernel {
            return kernel.method();
        }
        Method::ReadWrite
    }

    /// Sends at least one byte of what remains, and returns how many.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        sink: &impl Socket,
    ) -> Poll<Result<u64, Error>> {
        let sent = if self.since_yield < WINDOW {
            self.poll_some(context, sink)
        } else {
            give_way(context)
        };
        match sent {
            Poll::Ready(Ok(len)) => {
                (self.offset, self.remaining) = (self.offset + len, self.remaining - len);
                self.since_yield += len;
            }
            _ => self.since_yield = 0,
        }
        sent
    }

    fn poll_some(
        &mut self,
        context: &mut Context<'_>,
        sink: &impl Socket,
    ) -> Poll<Result<u64, Error>> {
        #[cfg(zero_copy)]
        if let Some(kernel) = &mut self.kernel {
            let range = self.offset..self.offset.saturating_add(self.remaining);
            return kernel.poll(
                context,
                self.reader.file(),
                sink,
                range,
                WINDOW - self.since_yield,
            );
        }
        if self.taken == self.chunk.len() {
            self.chunk = ready!(self.reader.poll_read(context, self.offset, self.remaining))?;
            self.taken = 0;
        }
        let slices = [IoSlice::new(&self.chunk[self.taken..])];
        Poll::Ready(match ready!(poll_send(context, sink, &slices, false)) {
            Ok(0) => Err(Error::new(Side::Sink, io::ErrorKind::WriteZero)),
            Ok(len) => {
                self.taken += len;
                Ok(len as u64)
            }
            Err(error) => Err(Error::new(Side::Sink, error)),
        })
    }
}

#[cfg(zero_copy)]
mod kernel {
    use std::ops::Range;
    use std::pin::Pin;
    use std::time::{Duration, Instant};

    use ::tokio::io::Interest;
    use ::tokio::task::{JoinHandle, spawn_blocking};

    use super::*;
    use crate::sys::sigpipe::NoSigpipe;
    use crate::{FileSender, Stop, page_cache};

    /// How long pages that were seen in the cache are taken to stay there.
    const TRUST: Duration = Duration::from_secs(1);

    /// `sendfile` waits for the disk even on a non-blocking socket, so it is given only what is cached.
    #[derive(Debug)]
    pub struct Sender {
        sender: FileSender,
        /// Where the cached bytes end, and when they were seen.
        cached: Option<(u64, Instant)>,
        loading: Option<JoinHandle<io::Result<()>>>,
    }

    impl Sender {
        pub fn new(method: Method) -> Option<Self> {
            let sender = FileSender::starting_at(method);
            (sender.method() != Method::ReadWrite).then_some(Self {
                sender,
                cached: None,
                loading: None,
            })
        }

        pub fn method(&self) -> Method {
            self.sender.method()
        }

        /// Sends up to `budget` bytes from the start of `range`.
        pub fn poll(
            &mut self,
            context: &mut Context<'_>,
            file: &Arc<File>,
            sink: &impl Socket,
            range: Range<u64>,
            budget: u64,
        ) -> Poll<Result<u64, Error>> {
            loop {
                ready!(sink.poll_writable(context))
                    .map_err(|error| Error::new(Side::Sink, error))?;
                let end = ready!(self.poll_cached(context, file, range.clone()));
                let len = (end.map_err(|error| Error::new(Side::Source, error))? - range.start)
                    .min(budget);
                let mut sent = Ok(0);
                // The outcome is in `sent`; the error only tells tokio that the socket is full.
                let _ = sink.attempt(Interest::WRITABLE, || {
                    let _quiet = NoSigpipe::new();
                    let result = self.sender.send(file, sink.fd(), range.start, len);
                    let is_full =
                        result.as_ref().is_ok_and(|progress| progress.stop == Stop::SinkFull);
                    sent = result.map(|progress| progress.bytes);
                    if is_full { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
                });
                if !matches!(sent, Ok(0)) {
                    return Poll::Ready(sent);
                }
            }
        }

        /// Where the cached bytes at the start of `range` end, once there are some.
        fn poll_cached(
            &mut self,
            context: &mut Context<'_>,
            file: &Arc<File>,
            range: Range<u64>,
        ) -> Poll<io::Result<u64>> {
            match self.cached {
                Some((end, seen)) if end > range.start && seen.elapsed() < TRUST => {
                    return Poll::Ready(Ok(end));
                }
                // No file is this long.
                _ if range.is_empty() => {
                    return Poll::Ready(Err(io::ErrorKind::InvalidInput.into()));
                }
                _ => self.cached = None,
            }
            let (offset, len) = (range.start, (range.end - range.start).min(WINDOW));
            if self.loading.is_none() && page_cache::is_cached(file, offset, len) != Some(true) {
                let file = Arc::clone(file);
                self.loading = Some(spawn_blocking(move || page_cache::load(file, offset, len)));
            }
            if let Some(loading) = &mut self.loading {
                let loaded = ready!(Pin::new(loading).poll(context));
                self.loading = None;
                loaded??;
            }
            self.cached = Some((offset + len, Instant::now()));
            Poll::Ready(Ok(offset + len))
        }
    }
}
