//! One connection's work on the plan.
//!
//! A link may expire or work only once, so **a live response is never given up for one that may be
//! refused.** A stream keeps its response until the next has been accepted, or until nothing that
//! it brings is missing. If the server refuses, the stream reads on through what it has.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use pagepass::Side;

use super::{Ranges, State, TICK};
use crate::net::download::body::Mover;
use crate::net::download::error::DownloadError;
use crate::net::download::plan::Share;
use crate::net::download::remote::Want;
use crate::net::http::{Connection, Response, Url};
use crate::net::retry::Retries;

/// Reading past this much is no slower than another request.
const WORTH_SKIPPING: u64 = 256 << 10;

/// An accepted response, and the bytes of the file that it has yet to bring.
pub struct Live {
    pub response: Response,
    pub range: Range<u64>,
}

pub struct Stream<'a> {
    ranges: &'a Ranges<'a>,
    mover: Mover<'a>,
    retries: Retries,
    /// Where the redirects ended.
    url: Url,
    live: Option<Live>,
    idle: Option<Connection>,
    /// The server has turned it away, so it asks again only if no other stream is left.
    is_refused: bool,
}

impl<'a> Stream<'a> {
    pub fn new(ranges: &'a Ranges<'a>, live: Option<Live>) -> Self {
        Self {
            ranges,
            mover: Mover::new(ranges.transfer, ranges.sink),
            retries: Retries::new(ranges.transfer.retry),
            url: ranges.url.clone(),
            live,
            idle: None,
            is_refused: false,
        }
    }

    pub fn run(mut self) {
        while let Some(share) = self.next_share() {
            let before = self.rest(&share).start;
            let result = self.fetch(&share);
            let mut state = self.ranges.lock();
            let progressed = state.plan.rest(&share).start > before;
            state.plan.give_back(share);
            self.ranges.changed.notify_all();
            if progressed {
                self.retries.progressed();
            }
            match result {
                Ok(()) => {}
                Err(err) if is_for_all(&err) => {
                    drop(state);
                    self.ranges.fail(err);
                }
                // A failure that comes too late to matter.
                Err(_) if state.plan.remaining() == 0 => {}
                // Many servers limit the connections of one client. The others will do our share.
                Err(_) if !progressed && state.streams > 1 => {
                    state.most_streams = state.most_streams.min(state.streams - 1);
                    self.is_refused = true;
                }
                Err(err) => {
                    drop(state);
                    self.recover(err);
                }
            }
        }
    }

    /// `None` once the stream has left. The last one leaves only if nothing more can be done.
    fn next_share(&mut self) -> Option<Share> {
        let mut state = self.ranges.lock();
        while state.failure.is_none() && state.plan.remaining() > 0 {
            let (is_last, may_ask) = (state.streams == 1, self.may_ask(&state));
            // A server may count it against the connections that it allows.
            self.live.take_if(|live| !state.plan.has_missing_within(&live.range));
            let (plan, ahead) = (&mut state.plan, self.live.as_ref().map(|live| &live.range));
            let share = (ahead.and_then(|ahead| plan.take_at(ahead.start)))
                .or_else(|| if may_ask { plan.take() } else { plan.take_within(ahead?) });
            if share.is_some() {
                return share;
            }
            if !is_last && ahead.is_none() {
                break;
            }
            state = self.ranges.changed.wait_timeout(state, TICK).expect("no stream panics").0;
        }
        state.streams -= 1;
        self.ranges.changed.notify_all();
        None
    }

    fn may_ask(&self, state: &State) -> bool {
        (!self.is_refused || state.streams == 1) && Instant::now() >= state.not_before
    }

    fn rest(&self, share: &Share) -> Range<u64> {
        self.ranges.lock().plan.rest(share)
    }

    /// Returns when it is time to try again.
    fn recover(&mut self, err: DownloadError) {
        let (pause, why) = match err.retry(&mut self.retries) {
            Ok(retry) => retry,
            Err(err) => return self.ranges.fail(err),
        };
        self.ranges.transfer.notice(&why);
        // It could not bring the share, so the download depends on a new request either way.
        self.live = None;
        let is_wanted = |state: &mut State| state.failure.is_none() && state.plan.remaining() > 0;
        drop(self.ranges.changed.wait_timeout_while(self.ranges.lock(), pause, is_wanted));
    }

    /// Moves what one response brings of the share.
    fn fetch(&mut self, share: &Share) -> Result<(), DownloadError> {
        let rest = self.rest(share);
        if rest.is_empty() {
            return Ok(());
        }
        let state = self.ranges.lock();
        // How much the live response would have to skip, where none of that is missing.
        let distance = (self.live.as_ref().map(|live| &live.range))
            .filter(|ahead| ahead.contains(&rest.start))
            .filter(|ahead| !state.plan.has_missing_within(&(ahead.start..rest.start)))
            .map(|ahead| rest.start - ahead.start);
        let may_ask = self.may_ask(&state);
        drop(state);
        if distance.is_none_or(|distance| distance > WORTH_SKIPPING && may_ask) {
            match self.ask(&rest) {
                Ok(live) => self.live = Some(live),
                Err(err) if distance.is_none() || is_for_all(&err) => return Err(err),
                Err(_) => self.is_refused = true,
            }
        }
        let mut live = self.live.take().expect("it had one, or has been given one");
        self.move_range(&mut live, share)?;
        match live.range.is_empty() {
            true => self.idle = live.response.into_idle(),
            false => self.live = Some(live),
        }
        Ok(())
    }

    /// Returns when the share or the response is over.
    fn move_range(&mut self, live: &mut Live, share: &Share) -> Result<(), DownloadError> {
        let cut_short =
            || DownloadError::Transient(io::Error::other("the server cut a range short"));
        loop {
            let mut state = self.ranges.lock();
            let (rest, offset) = (state.plan.rest(share), live.range.start);
            if state.failure.is_some() || rest.is_empty() || live.range.is_empty() {
                return Ok(());
            }
            if offset < rest.start {
                drop(state);
                let skipped = self.mover.skip(&mut live.response, rest.start - offset)?;
                live.range.start += Some(skipped).filter(|&len| len > 0).ok_or_else(cut_short)?;
                continue;
            }
            let claim = state.plan.claim(share, self.mover.slice().min(live.range.end - offset));
            drop(state);
            let (moved, result) =
                self.mover.move_range(&mut live.response, offset, claim.end - offset);
            self.ranges.lock().plan.commit(share, moved);
            if moved > 0 {
                self.ranges.sink.note_written(offset..offset + moved)?;
            }
            live.range.start += moved;
            result?;
            if live.range.start < claim.end {
                return Err(cut_short());
            }
        }
    }

    fn ask(&mut self, range: &Range<u64>) -> Result<Live, DownloadError> {
        let Ranges { transfer, version, .. } = self.ranges;
        let (remote, want) = (&transfer.remote, Want::Part(range, version));
        // A signed URL expires and a mirror goes down, and the first server knows others. So after
        // any failure the next request goes there: at once, unless we were asked to wait.
        let url = std::mem::replace(&mut self.url, remote.url.clone());
        let reply = match remote.get(&url, want, self.idle.take()) {
            Err(err) if url != self.url && err.asked_wait().is_none() => {
                remote.get(remote.url, want, None)
            }
            reply => reply,
        };
        let reply = reply.inspect_err(|err| {
            let until = Instant::now() + err.asked_wait().unwrap_or_default();
            let mut state = self.ranges.lock();
            state.not_before = state.not_before.max(until);
        })?;
        let brought = match reply.range_of(version, remote.is_checked) {
            // Another mirror has tags of its own, which says nothing about the first one's file.
            Err(DownloadError::Changed) if !reply.url.same_origin(&self.ranges.url) => {
                Err(DownloadError::OtherMirror)
            }
            Ok(brought) if brought.start != range.start => Err(DownloadError::NoRanges),
            brought => brought,
        }?;
        if !reply.version.as_ref().is_some_and(|found| version.is_same_as(found)) {
            transfer.may_be_mixed.store(true, Relaxed);
        }
        self.url = reply.url;
        Ok(Live { response: reply.response, range: brought })
    }
}

/// Whether no stream can go on: the destination has failed, or the file has changed under them.
fn is_for_all(err: &DownloadError) -> bool {
    match err {
        DownloadError::Fatal(fault) => fault.side == Side::Sink,
        err => matches!(err, DownloadError::Changed),
    }
}
