//! Fetches the missing ranges of one edition, a thread per connection.

use std::io;
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use super::body::Mover;
use super::plan::{Plan, Share};
use super::remote::{Edition, Reply, Want};
use super::setback::{Retries, Setback};
use super::transfer::Transfer;
use crate::copy::target::Incoming;
use crate::web::{Connection, Url};

/// How often the download's speed is looked at.
const TICK: Duration = Duration::from_millis(100);
/// More connections are opened only if what is left would take longer than this.
const WORTH_MORE_STREAMS: Duration = Duration::from_secs(1);
/// How long until one more connection is tried, after the server has turned one away.
const RESPITE: Duration = Duration::from_secs(10);

pub struct Ranges<'a> {
    transfer: &'a Transfer<'a>,
    edition: &'a Edition,
    sink: &'a Incoming,
    /// The most connections at once.
    limit: usize,
    state: Mutex<State>,
    /// A stream has ended, or the download has failed.
    changed: Condvar,
}

struct State {
    plan: Plan,
    streams: usize,
    /// It falls when the server turns a connection away.
    most_streams: usize,
    /// Why every stream should stop.
    failure: Option<Setback>,
}

impl<'a> Ranges<'a> {
    pub fn new(transfer: &'a Transfer<'a>, edition: &'a Edition, sink: &'a Incoming) -> Self {
        let limit = if sink.is_stream() { 1 } else { transfer.options.jobs };
        let plan = Plan::new(&sink.missing());
        let state = Mutex::new(State { plan, streams: 0, most_streams: limit, failure: None });
        Self { transfer, edition, sink, limit, state, changed: Condvar::new() }
    }

    /// `first` brings the start of the file, which an earlier run may have fetched already.
    pub fn fetch(self, first: Reply) -> Result<(), Setback> {
        let total = self.lock().plan.remaining();
        (self.transfer.announce)(total);
        let url = first.url.clone();
        let first = self.sink.missing().first().is_some_and(|gap| gap.start == 0).then_some(first);
        thread::scope(|scope| {
            self.add_stream(scope, &mut self.lock(), &url, first);
            self.supervise(scope, &url, total);
        });
        self.lock().failure.take().map_or(Ok(()), Err)
    }

    fn supervise<'s>(&'s self, scope: &'s Scope<'s, '_>, url: &Url, total: u64) {
        let (start, mut raised, mut left) = (Instant::now(), Instant::now(), total);
        loop {
            let waited =
                self.changed.wait_timeout_while(self.lock(), TICK, |state| state.streams > 0);
            let mut state = waited.expect("no stream panics").0;
            if state.streams == 0 || state.failure.is_some() {
                return;
            }
            // A server that sends nothing, or has asked us to wait, gets no more connections.
            if std::mem::replace(&mut left, state.plan.remaining()) == left {
                continue;
            }
            let seconds_left = start.elapsed().as_secs_f64() * left as f64 / (total - left) as f64;
            if seconds_left > WORTH_MORE_STREAMS.as_secs_f64() {
                while state.streams < state.most_streams
                    && self.add_stream(scope, &mut state, url, None)
                {}
            }
            if raised.elapsed() > RESPITE {
                (state.most_streams, raised) =
                    (self.limit.min(state.most_streams + 1), Instant::now());
            }
        }
    }

    /// Returns whether there was work for another stream.
    fn add_stream<'s>(
        &'s self,
        scope: &'s Scope<'s, '_>,
        state: &mut State,
        url: &Url,
        reply: Option<Reply>,
    ) -> bool {
        let Some(share) = state.plan.take() else { return false };
        state.streams += 1;
        let stream = Stream {
            ranges: self,
            mover: Mover::new(self.transfer, self.sink),
            retries: Retries::new(self.transfer.args.retries),
            url: url.clone(),
            reply,
            idle: None,
        };
        scope.spawn(move || stream.run(share));
        true
    }

    fn fail(&self, setback: Setback) {
        self.lock().failure.get_or_insert(setback);
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no stream panics")
    }
}

/// One connection's work.
struct Stream<'a> {
    ranges: &'a Ranges<'a>,
    mover: Mover<'a>,
    retries: Retries,
    /// Where the redirects ended.
    url: Url,
    /// Already here for the first share.
    reply: Option<Reply>,
    idle: Option<Connection>,
}

impl Stream<'_> {
    fn run(mut self, mut share: Share) {
        loop {
            let before = self.ranges.lock().plan.rest(&share).start;
            let result = self.fetch(&share);
            let mut state = self.ranges.lock();
            let progressed = state.plan.rest(&share).start > before;
            state.plan.give_back(share);
            if progressed {
                self.retries.progressed();
            }
            match result {
                Ok(()) => {}
                // Many servers limit the connections of one client. The others will do our share.
                Err(Setback::Passing(..) | Setback::Final(_))
                    if !progressed && state.streams > 1 && !is_ours(&result) =>
                {
                    state.most_streams = state.streams - 1;
                    return self.leave(state);
                }
                Err(setback) => {
                    drop(state);
                    self.recover(setback).unwrap_or_else(|setback| self.ranges.fail(setback));
                    state = self.ranges.lock();
                }
            }
            // Taking and leaving under one lock, the last stream leaves nothing behind.
            match state.plan.take().filter(|_| state.failure.is_none()) {
                Some(next) => share = next,
                None => return self.leave(state),
            }
        }
    }

    fn leave(&self, mut state: MutexGuard<'_, State>) {
        state.streams -= 1;
        self.ranges.changed.notify_all();
    }

    /// Returns when it is time to try again.
    fn recover(&mut self, setback: Setback) -> Result<(), Setback> {
        let Setback::Passing(error, wait) = setback else { return Err(setback) };
        let (pause, why) = self.retries.after(error, wait)?;
        self.ranges.transfer.notice(&why);
        let is_wanted = |state: &mut State| state.failure.is_none() && state.plan.remaining() > 0;
        drop(self.ranges.changed.wait_timeout_while(self.ranges.lock(), pause, is_wanted));
        Ok(())
    }

    /// Moves what one response brings of the share.
    fn fetch(&mut self, share: &Share) -> Result<(), Setback> {
        let rest = self.ranges.lock().plan.rest(share);
        let mut reply = self.reply.take().map_or_else(|| self.ask(&rest), Ok)?;
        reply.expect(self.ranges.edition, rest.start)?;
        let (mut offset, end) = (rest.start, reply.range.as_ref().map_or(0, |range| range.end));
        while self.ranges.lock().failure.is_none() {
            let claim = self.ranges.lock().plan.claim(share, self.mover.slice().min(end - offset));
            if claim.is_empty() {
                break;
            }
            let (moved, result) = self.mover.pour(&mut reply.response, offset, claim.end - offset);
            self.ranges.lock().plan.commit(share, moved);
            if moved > 0 {
                self.ranges.sink.note_written(offset..offset + moved)?;
            }
            offset += moved;
            result?;
            if offset < claim.end {
                return Err(Setback::Passing(
                    io::Error::other("the server cut a range short"),
                    None,
                ));
            }
        }
        self.idle = reply.response.into_idle();
        Ok(())
    }

    fn ask(&mut self, range: &Range<u64>) -> Result<Reply, Setback> {
        let (remote, want) = (&self.ranges.transfer.remote, Want::Part(range, self.ranges.edition));
        let mut reply = remote.get(&self.url, want, self.idle.take());
        // A signed URL expires and a mirror goes down, and the first server knows others.
        if reply.is_err() && self.url != *remote.url {
            reply = remote.get(remote.url, want, None);
        }
        reply.inspect(|reply| self.url = reply.url.clone())
    }
}

/// Whether the destination failed, which no other stream would do better.
fn is_ours(result: &Result<(), Setback>) -> bool {
    matches!(result, Err(Setback::Final(fault)) if fault.side == pagepass::Side::Sink)
}
