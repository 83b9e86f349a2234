//! Bringing the bytes of a [`Claim`] from the origin into the object's file, for no client in
//! particular. They come by splice where they can, and are written on the disk threads.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pagepass::internal::Pipe;
use pagepass_http::Status;

use super::Store;
use super::fetch::{self, Fetch, Source};
use super::object::{Claim, FIRST_SLICE, Object, Version};
use crate::base::backoff::Backoff;
use crate::base::machine::unix_time;
use crate::cmd::serve::origin::{Exchange, Fault, Head, Host, Job, spill};
use crate::daemon::reactor::Token;

/// The most that one request by range asks for.
const LARGEST_SLICE: u64 = 256 << 20;
/// The most pipes in one job, and as many as a worker keeps. Each job costs several wake-ups.
const PIPES: usize = 4;
/// Requests in a row that may bring nothing. With their pauses they span about six seconds.
const ATTEMPTS: u8 = 7;
/// How much of its work a kill can cost a fill.
const CHECKPOINTS: Duration = Duration::from_secs(5);
/// How long one reader may keep others from bytes that the disk has refused: if it can have them
/// fetched again, and if not.
const PATIENCE: Duration = Duration::from_secs(1);
const LAST_PATIENCE: Duration = Duration::from_secs(60);

pub struct Fill {
    store: &'static Store,
    source: Arc<Source>,
    claim: Claim,
    /// It goes on to the end of the object, whether or not anybody reads it.
    wants_all: bool,
    fetch: Option<Fetch>,
    /// Once the head has come: the offsets that the rest of the body has.
    coming: Option<std::ops::Range<u64>>,
    job: Option<Job<Written>>,
    slice: u64,
    /// The disk takes no more of this object.
    is_refused: bool,
    /// When its readers were last offered bytes that the disk refused.
    offered: Option<Instant>,
    failures: u8,
    backoff: Backoff,
    not_before: Option<Instant>,
    checkpoint: Option<Instant>,
}

/// What one job writes: bytes in memory, or else in pipes.
struct Batch {
    bytes: Vec<u8>,
    pipes: Vec<Pipe>,
}

struct Written {
    len: u64,
    /// What follows, and was not written.
    refused: io::Result<Vec<u8>>,
    /// They come back for the worker's pool.
    _pipes: Vec<Pipe>,
}

enum Step {
    Again,
    Wait,
    Done,
}

impl Fill {
    pub fn new(store: &'static Store, source: Arc<Source>, claim: Claim, wants_all: bool) -> Self {
        Self {
            store,
            source,
            claim,
            wants_all,
            fetch: None,
            coming: None,
            job: None,
            slice: FIRST_SLICE,
            is_refused: false,
            offered: None,
            failures: 0,
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(4), 2),
            not_before: None,
            checkpoint: None,
        }
    }

    /// Takes over a fetch whose head has come, and whose body has the offsets `coming`.
    pub fn adopt(&mut self, fetch: Fetch, coming: std::ops::Range<u64>) {
        (self.fetch, self.coming) = (Some(fetch), Some(coming));
    }

    pub fn set_owner(&mut self, owner: Token) {
        self.fetch.iter_mut().for_each(|fetch| fetch.set_owner(owner));
    }

    /// Gets as far as it can, and returns whether there is more to do. If the worker `is_crowded`, a
    /// fill that nobody reads ends.
    pub fn drive(&mut self, owner: Token, is_crowded: bool, host: &mut impl Host) -> bool {
        loop {
            match self.step(owner, is_crowded, host) {
                Step::Again => {}
                Step::Wait => return true,
                Step::Done => return self.finish(),
            }
        }
    }

    fn object(&self) -> &Arc<Object> {
        &self.claim.object
    }

    fn step(&mut self, owner: Token, is_crowded: bool, host: &mut impl Host) -> Step {
        if let Some(job) = &self.job {
            let Some(written) = job.take() else { return Step::Wait };
            self.job = None;
            if let Err(error) = self.take_written(written, owner, host) {
                return self.spoil(&format!("cannot read a pipe: {error}"));
            }
        }
        let now = host.reactor().now();
        let patience = if self.object().version.is_some() { PATIENCE } else { LAST_PATIENCE };
        if self.claim.is_held_up(self.offered.is_some_and(|since| now - since >= patience)) {
            return Step::Wait;
        }
        let is_unwanted = (self.is_refused || is_crowded) && !self.object().has_readers();
        if is_unwanted || self.object().file.has_failed() {
            return Step::Done;
        }
        let left = self.claim.left();
        if left.is_empty() {
            self.slice = LARGEST_SLICE.min(2 * self.slice);
            if !self.claim.renew(self.slice, self.wants_all && !self.is_refused) {
                return Step::Done;
            }
            // A response that goes on to the new bytes is kept.
            let next = self.claim.left().start;
            if !self.coming.as_ref().is_some_and(|it| it.start == next && !it.is_empty()) {
                (self.fetch, self.coming) = (None, None);
            }
            return Step::Again;
        }
        let Some(fetch) = &mut self.fetch else {
            let Some(version) = &self.claim.object.version else { return Step::Done };
            if self.not_before.is_some_and(|when| now < when) {
                return Step::Wait;
            }
            let mut conditions = Vec::new();
            fetch::push_range(&mut conditions, &left, &version.validator);
            self.fetch = Some(Fetch::new(&self.source, conditions, false, owner, now));
            return Step::Again;
        };
        let Some(coming) = &mut self.coming else {
            return match fetch.head(host) {
                Ok(None) => Step::Wait,
                Ok(Some((head, _))) if head.status < Status::OK => Step::Again,
                Ok(Some((head, lines))) => self.check_head(&head, lines, owner, host),
                Err(fault) => self.retry(&fault, owner, host),
            };
        };
        let (exchange, unwanted) = (&mut fetch.exchange, left.start - coming.start);
        // Only with a stated length can a pipe not hold more than was promised.
        let is_bounded = exchange.remaining().is_some() || self.claim.object.size.is_none();
        let splices = self.source.splices && is_bounded && !self.is_refused && unwanted == 0;
        let mut batch = gather(exchange, splices, left.end - left.start, host);
        let len = batch.len();
        self.store.fetched.fetch_add(len, Relaxed);
        if len > coming.end - coming.start {
            return self.spoil("the origin sent more than it had stated");
        } else if len > 0 {
            coming.start += len;
            batch.bytes.drain(..unwanted.min(len) as usize);
            if len <= unwanted {
                host.reactor().again(owner);
            } else {
                let (store, object, writes) =
                    (self.store, Arc::clone(self.object()), !self.is_refused);
                let work = move || batch.write(store, &object, left.start, writes);
                self.job = Some(Job::start(host, owner, work));
            }
            return Step::Wait;
        }
        match exchange.end().map(|end| end.map(drop).map_err(Fault::clone)) {
            None => Step::Wait,
            Some(Ok(())) if self.object().size.is_none() => {
                self.object().file.finish(left.start);
                Step::Done
            }
            // An origin may answer with less than was asked for.
            Some(Ok(())) if self.coming.as_ref().is_some_and(|it| it.is_empty()) => {
                (self.fetch, self.coming) = (None, None);
                Step::Again
            }
            Some(Ok(())) => self.retry(&Fault::broken("its body was short"), owner, host),
            Some(Err(fault)) => self.retry(&fault, owner, host),
        }
    }

    fn take_written(
        &mut self,
        written: Written,
        owner: Token,
        host: &mut impl Host,
    ) -> io::Result<()> {
        let refused = Some(written.refused?).filter(|bytes| !bytes.is_empty());
        if refused.is_some() && !std::mem::replace(&mut self.is_refused, true) {
            self.store.remove(self.object().key, self.object().id);
        }
        let refused = refused.map(|bytes| (bytes.into(), host.reactor().waker(owner)));
        self.offered = refused.is_some().then(|| host.reactor().now());
        self.claim.advance(written.len, refused);
        self.failures = 0;
        self.backoff.reset();
        let now = host.reactor().now();
        if now >= *self.checkpoint.get_or_insert(now + CHECKPOINTS)
            && self.object().version.is_some()
        {
            self.checkpoint = None;
            self.store.checkpoint(self.object());
        }
        Ok(())
    }

    /// An origin may ignore `If-Range`, so only the response's own validator counts.
    fn check_head(
        &mut self,
        head: &Head,
        mut lines: Vec<u8>,
        owner: Token,
        host: &mut impl Host,
    ) -> Step {
        const CHANGED: &str = "the object changed at the origin while it was fetched";
        match head.status.0 {
            200 | 206 => {}
            404 | 410 | 412 | 416 => return self.spoil(CHANGED),
            status => {
                return self.retry(
                    &Fault::broken(format_args!("it answered a range with {status}")),
                    owner,
                    host,
                );
            }
        }
        fetch::date(&mut lines, unix_time());
        let Some((coming, size)) = fetch::extent(head, &lines) else {
            return self.spoil("the origin's Content-Range is invalid");
        };
        if Version::of(&lines, size) != self.object().version {
            return self.spoil(CHANGED);
        } else if !coming.contains(&self.claim.left().start) {
            return self.spoil("the origin answered with another range");
        } else if head.status == Status::OK {
            self.claim.widen();
        }
        self.coming = Some(coming);
        Step::Again
    }

    fn retry(&mut self, fault: &Fault, owner: Token, host: &mut impl Host) -> Step {
        self.fetch.take().into_iter().for_each(|fetch| fetch.exchange.report(fault, |_| {}));
        (self.coming, self.failures) = (None, self.failures + 1);
        let why = format!("the origin failed: {}", fault.cause);
        if self.object().version.is_none() {
            return self.spoil(&why);
        } else if self.failures >= ATTEMPTS {
            self.claim.give_up(&why);
            return Step::Done;
        }
        let when = host.reactor().now() + self.backoff.take();
        self.not_before = Some(when);
        host.reactor().wake_at(when, owner);
        Step::Wait
    }

    /// The object can never be completed.
    fn spoil(&self, why: &str) -> Step {
        self.store.remove(self.object().key, self.object().id);
        self.object().file.fail(why);
        Step::Done
    }

    fn finish(&self) -> bool {
        match self.object().version.is_some() || self.object().is_complete() {
            true => self.store.checkpoint(self.object()),
            false if self.claim.left().is_empty() => {}
            false => _ = self.spoil("the fetch was given up"),
        }
        false
    }
}

/// Reads what has come of a body, until it has `enough`.
fn gather(exchange: &mut Exchange, splices: bool, enough: u64, host: &mut impl Host) -> Batch {
    exchange.fill(splices, host);
    let (bytes, pipe) = exchange.backlog().take_front();
    let mut batch = Batch { bytes, pipes: pipe.into_iter().collect() };
    while (1..PIPES).contains(&batch.pipes.len()) && batch.len() < enough {
        exchange.fill(splices, host);
        let backlog = exchange.backlog();
        let Some(pipe) = backlog.ready().is_empty().then(|| backlog.take_front().1).flatten()
        else {
            break;
        };
        batch.pipes.push(pipe);
    }
    batch
}

impl Batch {
    fn len(&self) -> u64 {
        (self.bytes.len() + self.pipes.iter().map(Pipe::len).sum::<usize>()) as u64
    }

    fn spill(&mut self) -> io::Result<()> {
        self.pipes.iter_mut().try_for_each(|pipe| spill(pipe, &mut self.bytes))
    }

    /// Blocks.
    fn write(mut self, store: &Store, object: &Object, offset: u64, writes: bool) -> Written {
        let len = self.len();
        if writes && store.charge(object, len) {
            // Some file systems take no splice. Any other fault shows again in the write.
            let _ = object.file.splice(offset, &mut self.pipes);
            let next = offset + len - self.len();
            match self.spill().and_then(|()| object.file.write(next, &self.bytes)) {
                Ok(()) => self.bytes.clear(),
                Err(error) => store.report("write an object", error),
            }
        }
        let len = len - self.len();
        Written { len, refused: self.spill().map(|()| self.bytes), _pipes: self.pipes }
    }
}
