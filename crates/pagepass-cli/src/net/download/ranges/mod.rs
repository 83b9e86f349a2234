//! Fetches the missing ranges of one version, a thread per connection.

mod stream;

use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use self::stream::{Live, Stream};
use super::error::DownloadError;
use super::plan::Plan;
use super::remote::{Reply, Version};
use super::transfer::Transfer;
use crate::fs::transfer::target::Incoming;
use crate::net::http::Url;

/// How often the download's speed is looked at.
const TICK: Duration = Duration::from_millis(100);
/// More connections are opened only if what is left would take longer than this.
const WORTH_MORE_STREAMS: Duration = Duration::from_secs(1);
/// How long until one more connection is tried, after the server has turned one away.
const RAISE_INTERVAL: Duration = Duration::from_secs(10);

pub struct Ranges<'a> {
    transfer: &'a Transfer<'a>,
    version: &'a Version,
    sink: &'a Incoming,
    /// Where the redirects ended at first.
    url: Url,
    /// The most connections at once.
    limit: usize,
    state: Mutex<State>,
    /// A stream has ended or given a piece back, or the download has failed.
    changed: Condvar,
}

struct State {
    plan: Plan,
    streams: usize,
    /// It falls when the server turns a connection away.
    most_streams: usize,
    /// The server has asked for no request before this.
    not_before: Instant,
    /// Why every stream should stop.
    failure: Option<DownloadError>,
}

impl<'a> Ranges<'a> {
    /// `first` is the response that told of the version. It is used for as much as it brings.
    pub fn fetch(
        transfer: &'a Transfer<'a>,
        version: &'a Version,
        sink: &'a Incoming,
        first: Reply,
    ) -> Result<(), DownloadError> {
        let limit = if sink.is_stream() { 1 } else { transfer.options.jobs };
        let (plan, not_before) = (Plan::new(&sink.missing()), Instant::now());
        let total = plan.remaining();
        (transfer.announce)(total);
        let state = State { plan, streams: 0, most_streams: limit, not_before, failure: None };
        let (url, state, changed) = (first.url.clone(), Mutex::new(state), Condvar::new());
        let ranges = Self { transfer, version, sink, url, limit, state, changed };
        let first = Live { range: first.range_of(version, false)?, response: first.response };
        thread::scope(|scope| {
            ranges.add_stream(scope, &mut ranges.lock(), Some(first));
            ranges.supervise(scope, total);
        });
        ranges.lock().failure.take().map_or(Ok(()), Err)
    }

    fn supervise<'s>(&'s self, scope: &'s Scope<'s, '_>, total: u64) {
        let (start, mut raised, mut left) = (Instant::now(), Instant::now(), total);
        loop {
            let waited =
                self.changed.wait_timeout_while(self.lock(), TICK, |state| state.streams > 0);
            let mut state = waited.expect("no stream panics").0;
            if state.streams == 0 || state.failure.is_some() {
                return;
            }
            // A server that sends nothing, or has asked us to wait, gets no more connections.
            if std::mem::replace(&mut left, state.plan.remaining()) == left
                || Instant::now() < state.not_before
            {
                continue;
            }
            let seconds_left = start.elapsed().as_secs_f64() * left as f64 / (total - left) as f64;
            if seconds_left > WORTH_MORE_STREAMS.as_secs_f64() {
                while state.streams < state.most_streams && state.plan.has_work() {
                    self.add_stream(scope, &mut state, None);
                }
            }
            if raised.elapsed() > RAISE_INTERVAL {
                (state.most_streams, raised) =
                    (self.limit.min(state.most_streams + 1), Instant::now());
            }
        }
    }

    fn add_stream<'s>(&'s self, scope: &'s Scope<'s, '_>, state: &mut State, live: Option<Live>) {
        state.streams += 1;
        let stream = Stream::new(self, live);
        scope.spawn(move || stream.run());
    }

    fn fail(&self, err: DownloadError) {
        self.lock().failure.get_or_insert(err);
        self.changed.notify_all();
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no stream panics")
    }
}
