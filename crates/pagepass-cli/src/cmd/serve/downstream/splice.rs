//! Bytes that pass between a client's socket and a pipe, beside its send queue.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use pagepass::internal::{PieceRef, Pipe};
use pagepass::relay::Pump;
use pagepass::{Method, Stop};
use rustix::io::Errno;
use rustix::net::{SendFlags, send, sockopt};

use super::{CORK_FROM, Downstream, Wait};
use crate::cmd::serve::context::Context;
use crate::daemon::socket::drain_pipe;

impl Downstream {
    /// Whether bytes may go past the send queue.
    pub fn may_splice(&self, context: &Context<'_>) -> bool {
        let is_allowed = context.local.settings.method != Method::ReadWrite;
        is_allowed && self.transport.is_plain() && self.limiter.is_none()
    }

    /// Until the next flush, sends only full segments, if `len` bytes to come are worth it.
    pub fn expect(&mut self, len: u64) {
        if len >= CORK_FROM {
            self.cork(true);
        }
    }

    /// Sends the queue, and then what the socket takes of `pipe`.
    pub fn splice(&mut self, pipe: &mut Pipe, context: &mut Context<'_>) -> io::Result<()> {
        // A head or a chunk's size shares its packet with the data.
        if let Some(queue) = self.queue.as_mut().filter(|_| self.writable)
            && let Some(PieceRef::Copied(bytes)) = { queue.pieces().next() }
            && bytes.len() as u64 == queue.len()
        {
            let sent = match send(&self.transport, bytes, SendFlags::NOSIGNAL | SendFlags::MORE) {
                Err(Errno::AGAIN) => 0,
                sent => sent? as u64,
            };
            queue.skip(sent);
            self.writable = queue.is_empty();
            self.count(sent, 0, context);
        }
        if !self.is_flushed() {
            self.flush(context)?;
        }
        if self.is_flushed() && self.writable {
            let before = pipe.len() as u64;
            drain_pipe(pipe, self.transport.as_fd())?;
            self.writable = pipe.is_empty();
            self.count(0, before - pipe.len() as u64, context);
        }
        Ok(())
    }

    /// Gives a turn to `pump`, from `source` to the client. The queue must be flushed.
    pub fn pump(
        &mut self,
        pump: &mut Pump,
        source: BorrowedFd<'_>,
        context: &mut Context<'_>,
    ) -> io::Result<Stop> {
        if !self.writable {
            return Ok(Stop::SinkFull);
        }
        let before = pump.moved_by(Method::Splice);
        let progress = pump.run(source, &self.transport, context.reactor.budget())?;
        let spliced = pump.moved_by(Method::Splice) - before;
        self.writable = progress.stop != Stop::SinkFull;
        self.count(progress.bytes - spliced, spliced, context);
        Ok(progress.stop)
    }

    /// Makes closing send a reset, which is the only sign of a cut where a close ends the body.
    pub fn reset_on_close(&self) {
        let _ = sockopt::set_socket_linger(&self.transport, Some(Duration::ZERO));
    }

    /// Undoes [`reset_on_close`](Self::reset_on_close).
    pub fn close_gently(&self) {
        let _ = sockopt::set_socket_linger(&self.transport, None);
    }

    fn count(&mut self, copied: u64, spliced: u64, context: &Context<'_>) {
        if copied + spliced > 0 {
            (self.wait, self.since) = (Wait::Progress, context.now());
            self.sent += copied + spliced;
            context.stats().sent_from_memory.add(copied);
            context.stats().sent_by(Method::Splice).add(spliced);
        }
    }
}
