//! Keeps a connection to the receiver, and feeds it what the tracker plans.

use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::shared::Shared;
use super::track::{Chunk, Next, Rules, SourceId, Tracker};
use crate::base::backoff::Backoff;
use crate::base::failure::{Failure, say};
use crate::base::rate::Limiter;
use crate::net::wire;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(5), 2);

/// A connection to a receiver of either kind.
pub trait Sink {
    /// How bytes travel, for the log.
    fn describe(&self) -> String;

    fn rules(&self) -> Rules;

    /// Asks where these sources stand. Only a receiver that keeps cursors is asked.
    fn open(&mut self, _sources: &[(SourceId, PathBuf)]) -> Result<(), wire::Error> {
        Ok(())
    }

    fn close(&mut self, _sources: &[SourceId]) -> Result<(), wire::Error> {
        Ok(())
    }

    /// Sends a chunk, or hands it back to the tracker. Returns the bytes that it put on the wire.
    fn ship(&mut self, chunk: &Chunk) -> Result<u64, wire::Error>;

    /// Sends what is held back, and returns at `until`, when there is news, or sooner.
    fn wait(&mut self, until: Option<Instant>) -> Result<(), wire::Error>;

    /// Waits until all that was sent is delivered.
    fn finish(&mut self) -> Result<(), wire::Error>;
}

pub struct Shipper<'a> {
    pub shared: &'a Shared,
    pub limiter: Option<Limiter>,
    /// End when all that is there has been delivered.
    pub is_once: bool,
    /// Whether a receiver that has gone can come back.
    pub reconnects: bool,
}

impl Shipper<'_> {
    /// Ships until told to stop. A refusal that only a person can mend ends it, unless the
    /// receiver has accepted us before: then somebody is at work on it, and logs should resume.
    pub fn run<S: Sink>(
        &mut self,
        receiver: impl Display,
        mut connect: impl FnMut() -> Result<S, wire::Error>,
    ) -> Result<(), Failure> {
        let (traffic, mut backoff, mut said) = (&self.shared.traffic, BACKOFF, String::new());
        while !self.shared.is_stopping() {
            let mut connected_at = None;
            let result = connect().and_then(|mut sink| {
                say(format_args!("shipping to {receiver} ({})", sink.describe()));
                connected_at = Some(Instant::now());
                traffic.connections.add(1);
                traffic.is_connected.store(true, Relaxed);
                self.feed(&mut sink)
            });
            traffic.is_connected.store(false, Relaxed);
            let Err(error) = result else { break };
            let failure = Failure::new(format_args!("cannot ship to {receiver}: {error}"));
            if !self.reconnects || (error.is_permanent() && traffic.connections.get() == 0) {
                return Err(failure);
            }
            if connected_at.is_some() || failure.to_string() != said {
                said = failure.to_string();
                say(format_args!("{failure}; trying again"));
            }
            if connected_at.is_some_and(|since| since.elapsed() > backoff.peek() * 4) {
                backoff.reset();
            }
            self.shared.track(Tracker::rewind);
            // Spread out, so that a collector that comes back is not met by everyone at once.
            self.shared.pause(Instant::now() + backoff.take().mul_f64(0.5 + fastrand::f64() / 2.0));
        }
        Ok(())
    }

    fn feed(&mut self, sink: &mut impl Sink) -> Result<(), wire::Error> {
        let mut rules = sink.rules();
        if let Some(slice) = self.limiter.as_ref().map(Limiter::slice) {
            rules.size = rules.size.min(slice);
            rules.append_only_size = rules.append_only_size.min(slice);
        }
        while !self.shared.is_stopping() {
            match self.shared.track(|tracker| tracker.next(rules)) {
                Next::Ship(chunk) => {
                    let len = sink.ship(&chunk)?;
                    self.pay(sink, len)?;
                }
                Next::Open(sources) => sink.open(&sources)?,
                Next::Close(sources) => sink.close(&sources)?,
                Next::Record => self.shared.try_checkpoint(),
                Next::Wait(None) if self.is_once => break,
                Next::Wait(until) => sink.wait(until)?,
            }
        }
        sink.finish()
    }

    fn pay(&mut self, sink: &mut impl Sink, len: u64) -> Result<(), wire::Error> {
        let Some(limiter) = &mut self.limiter else { return Ok(()) };
        let paid_at = limiter.spend(Instant::now(), len);
        loop {
            sink.wait(Some(paid_at))?;
            if self.shared.is_stopping() || Instant::now() >= paid_at {
                return Ok(());
            }
        }
    }
}
