//! A file range on its way to a socket.

use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use super::socket::poll_send;
use super::steps::Steps;
use super::{Socket, give_way};
use crate::guard::{Guard, Next, Tail};
use crate::{Error, Method, Side};

/// Sent between two yields, and looked for in the page cache at a time.
const WINDOW: u64 = 2 << 20;

/// Ranges of a file on their way to a socket.
#[derive(Debug)]
pub struct FileSend {
    steps: Steps,
    task: Task,
    remaining: u64,
    since_yield: u64,
    /// Of the last bytes that were sent.
    method: Method,
    #[cfg(zero_copy)]
    kernel: kernel::Sender,
}

/// What the guard last asked for, as far as it is not done.
#[derive(Debug)]
#[cfg_attr(not(zero_copy), expect(dead_code))]
enum Task {
    None,
    Lend(Range<u64>),
    /// Sent up to this index.
    Write(Arc<[u8]>, usize),
    Drain(u64, Instant),
}

impl FileSend {
    /// Lent ranges try `method` first.
    pub fn new(file: Arc<File>, guard: Guard, method: Option<Method>) -> Self {
        let copies = !cfg!(zero_copy) || method == Some(Method::ReadWrite);
        Self {
            remaining: guard.remaining(),
            steps: Steps::new(file, if copies { guard.with_tail(Tail::ALL) } else { guard }),
            task: Task::None,
            since_yield: 0,
            method: Method::ReadWrite,
            #[cfg(zero_copy)]
            kernel: kernel::Sender::new(method.unwrap_or(Method::Sendfile)),
        }
    }

    /// The bytes still to be sent.
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// The method by which the last bytes were sent.
    pub fn method(&self) -> Method {
        self.method
    }

    /// Sends from one to `limit` bytes of what remains, and returns how many.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        sink: &impl Socket,
        limit: u64,
    ) -> Poll<Result<u64, Error>> {
        let sent = if self.since_yield < WINDOW {
            self.poll_some(context, sink, limit.min(WINDOW - self.since_yield))
        } else {
            give_way(context)
        };
        match sent {
            Poll::Ready(Ok(len)) => {
                self.remaining -= len;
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
        limit: u64,
    ) -> Poll<Result<u64, Error>> {
        loop {
            self.task = match &mut self.task {
                #[cfg(zero_copy)]
                Task::Lend(range) if !range.is_empty() => {
                    self.steps.glance()?;
                    let sent = ready!(self.kernel.poll(
                        context,
                        self.steps.file(),
                        sink,
                        range.clone(),
                        limit
                    ));
                    range.start += sent.as_ref().map_or(0, |&len| len);
                    self.method = self.kernel.method();
                    return Poll::Ready(sent);
                }
                Task::Write(bytes, taken) if *taken < bytes.len() => {
                    let len = (bytes.len() - *taken).min(limit as usize);
                    let sent = match ready!(poll_send(
                        context,
                        sink,
                        &[IoSlice::new(&bytes[*taken..][..len])],
                        false
                    )) {
                        Ok(0) => Err(io::ErrorKind::WriteZero.into()),
                        sent => sent,
                    };
                    let sent = sent.map_err(|error| Error::new(Side::Sink, error))?;
                    (*taken, self.method) = (*taken + sent, Method::ReadWrite);
                    return Poll::Ready(Ok(sent as u64));
                }
                #[cfg(zero_copy)]
                Task::Drain(len, since) if !crate::guard::has_drained(sink.fd(), *len) => {
                    super::timer::wake_after(crate::guard::poll_interval(since.elapsed()), context);
                    return Poll::Pending;
                }
                task => {
                    *task = Task::None;
                    match ready!(self.steps.poll_next(context))? {
                        Next::Lend { offset, len } => Task::Lend(offset..offset + len),
                        Next::Write(bytes) => Task::Write(bytes, 0),
                        Next::Drain(len) => Task::Drain(len, Instant::now()),
                        Next::Sleep(_) | Next::Done => return Poll::Ready(Ok(0)),
                    }
                }
            };
        }
    }
}

#[cfg(zero_copy)]
mod kernel {
    use std::pin::Pin;
    use std::time::Duration;

    use ::tokio::io::Interest;
    use ::tokio::task::{JoinHandle, spawn_blocking};

    use super::*;
    use crate::internal::page_cache;
    use crate::sys::sigpipe::NoSigpipe;
    use crate::{FileSender, Stop};

    /// How long pages that were seen in the cache are taken to stay there.
    const TRUST: Duration = Duration::from_secs(1);

    /// `sendfile` waits for the disk even on a non-blocking socket, so it is given only what is cached.
    #[derive(Debug)]
    pub struct Sender {
        sender: FileSender,
        /// The bytes that were seen in the cache, and when.
        cached: Option<(Range<u64>, Instant)>,
        loading: Option<JoinHandle<io::Result<()>>>,
    }

    impl Sender {
        pub fn new(method: Method) -> Self {
            Self { sender: FileSender::starting_at(method), cached: None, loading: None }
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
            match &self.cached {
                Some((cached, seen)) if cached.contains(&range.start) && seen.elapsed() < TRUST => {
                    return Poll::Ready(Ok(cached.end.min(range.end)));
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
            self.cached = Some((offset..offset + len, Instant::now()));
            Poll::Ready(Ok(offset + len))
        }
    }
}
