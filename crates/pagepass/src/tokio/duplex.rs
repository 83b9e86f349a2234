//! One direction of `copy_bidirectional`.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::Socket;
use super::transfer::Counts;
use crate::Method;

pub(super) struct Direction {
    mover: Mover,
    has_ended: bool,
    is_shut_down: bool,
}

impl Direction {
    pub fn new(method: Option<Method>) -> Self {
        Self { mover: Mover::new(method), has_ended: false, is_shut_down: false }
    }

    /// Ready, with the bytes moved, once the end of the stream has been passed on.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        source: &impl Socket,
        sink: &mut impl Socket,
        counts: &Counts,
    ) -> Poll<io::Result<u64>> {
        if !self.has_ended {
            ready!(self.mover.poll(context, source, sink, counts))?;
            self.has_ended = true;
        }
        if !self.is_shut_down {
            ready!(Pin::new(sink).poll_shutdown(context))?;
            self.is_shut_down = true;
        }
        Poll::Ready(Ok(self.mover.moved()))
    }
}

#[cfg(zero_copy)]
use kernel::Mover;
#[cfg(not(zero_copy))]
use portable::Mover;

#[cfg(zero_copy)]
mod kernel {
    use ::tokio::io::Interest;

    use super::*;
    use crate::Stop;
    use crate::relay::Pump;
    use crate::tokio::give_way;

    /// Read between two yields: one pipeful.
    const BUDGET: u64 = 256 << 10;

    pub struct Mover(Pump);

    impl Mover {
        pub fn new(method: Option<Method>) -> Self {
            Self(method.map_or_else(Pump::new, Pump::starting_at).for_tokio())
        }

        pub fn moved(&self) -> u64 {
            self.0.moved()
        }

        pub fn poll(
            &mut self,
            context: &mut Context<'_>,
            source: &impl Socket,
            sink: &impl Socket,
            counts: &Counts,
        ) -> Poll<io::Result<()>> {
            loop {
                // Each stops being ready only when the pump has stopped at it.
                ready!(source.poll_readable(context))?;
                ready!(sink.poll_writable(context))?;
                let before =
                    [Method::Splice, Method::ReadWrite].map(|by| (by, self.0.moved_by(by)));
                let stop = self.run(source, sink);
                before
                    .into_iter()
                    .for_each(|(by, before)| counts.add(by, self.0.moved_by(by) - before));
                match stop? {
                    Stop::Done => return Poll::Ready(Ok(())),
                    Stop::BudgetSpent => return give_way(context),
                    Stop::SourceEmpty | Stop::SinkFull => {}
                }
            }
        }

        /// Runs the pump, and tells tokio which socket it has to wait for.
        fn run(&mut self, source: &impl Socket, sink: &impl Socket) -> io::Result<Stop> {
            let mut stop = Ok(Stop::SourceEmpty);
            let blocked_if = |is_blocked| {
                if is_blocked { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(()) }
            };
            let _ = source.attempt(Interest::READABLE, || {
                stop = Ok(Stop::SinkFull);
                let _ = sink.attempt(Interest::WRITABLE, || {
                    stop = self.0.run(source.fd(), sink.fd(), BUDGET).map(|progress| progress.stop);
                    blocked_if(matches!(stop, Ok(Stop::SinkFull)))
                });
                blocked_if(matches!(stop, Ok(Stop::SourceEmpty)))
            });
            Ok(stop?)
        }
    }
}

#[cfg(not(zero_copy))]
mod portable {
    use super::*;
    use crate::tokio::socket::{poll_receive, poll_send};

    /// tokio's own budget makes a task yield after 128 calls, so after at most 2 MiB.
    const BUFFER: usize = 32 << 10;

    #[derive(Default)]
    pub struct Mover {
        /// Empty while the source is.
        buffer: Vec<u8>,
        unsent: std::ops::Range<usize>,
        moved: u64,
    }

    impl Mover {
        pub fn new(_: Option<Method>) -> Self {
            Self::default()
        }

        pub fn moved(&self) -> u64 {
            self.moved
        }

        pub fn poll(
            &mut self,
            context: &mut Context<'_>,
            source: &impl Socket,
            sink: &impl Socket,
            counts: &Counts,
        ) -> Poll<io::Result<()>> {
            loop {
                if self.unsent.is_empty() {
                    let mut buffer = std::mem::take(&mut self.buffer);
                    ready!(source.poll_readable(context))?;
                    buffer.resize(BUFFER, 0);
                    match ready!(poll_receive(context, source, &mut buffer))? {
                        0 => return Poll::Ready(Ok(())),
                        len => (self.buffer, self.unsent) = (buffer, 0..len),
                    }
                }
                let slices = [io::IoSlice::new(&self.buffer[self.unsent.clone()])];
                let len = ready!(poll_send(context, sink, &slices, false))?;
                if len == 0 {
                    return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
                }
                self.unsent.start += len;
                self.moved += len as u64;
                counts.add(Method::ReadWrite, len as u64);
            }
        }
    }
}
