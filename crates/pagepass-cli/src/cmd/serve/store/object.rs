//! A body that is not all on the disk: who fetches which part of it, and who waits for what.
//!
//! Each fetch holds a [`Claim`] on a run of missing bytes, so none is fetched twice. If the disk
//! refuses some, they pass to the readers through the claim instead, one piece at a time.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagepass_http::{caching, field};
use slab::Slab;

use super::index::{BodyId, Key};
use crate::cmd::serve::body::GrowingFile;
use crate::daemon::reactor::Waker;

/// A reader that is no further ahead of a fetch than this waits for it.
const NEAR: u64 = 1 << 20;
/// A fetch for a reader covers whole blocks of this size, which keeps the ranges few.
const BLOCK: u64 = 64 << 10;
/// What the first request of a fetch by ranges asks for. Each next one asks for twice as much. A
/// client that opens more connections then finds little claimed, and so little is cut off.
pub const FIRST_SLICE: u64 = 4 << 20;

/// What proves that two responses are of the same bytes (RFC 9110, section 8.8.1).
#[derive(Clone, Debug, PartialEq)]
pub struct Version {
    /// A strong `ETag`, or else a strong `Last-Modified`.
    pub validator: Vec<u8>,
    coding: Option<Vec<u8>>,
    pub size: u64,
}

pub struct Object {
    pub key: Key,
    pub id: BodyId,
    pub file: Arc<GrowingFile>,
    /// As the origin stated it.
    pub size: Option<u64>,
    /// Without one, it must come from one response.
    pub version: Option<Version>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    claims: Slab<Claimed>,
    readers: Slab<Wish>,
    takes_ranges: bool,
    /// What a power cut would leave.
    synced: Vec<Range<u64>>,
}

struct Claimed {
    /// Readers from here on are served by this claim.
    first: u64,
    left: Range<u64>,
    /// The bytes just before `left` that the disk has refused, and whom to tell when they are read.
    overflow: Option<(Arc<[u8]>, Waker)>,
}

struct Wish {
    left: Range<u64>,
    failure: Option<Arc<str>>,
}

/// The duty to fetch a run of bytes. A reader further on may shorten it at any time.
pub struct Claim {
    pub object: Arc<Object>,
    slot: usize,
}

/// A reader's entry among those that the object's fetches look after.
pub struct Interest {
    pub object: Arc<Object>,
    slot: usize,
}

/// How a reader gets the byte that the file lacks.
pub enum Supply {
    Coming,
    Memory(Arc<[u8]>, Range<usize>),
    /// It must have this fetched.
    Fetch(Claim),
    Failed(Arc<str>),
}

impl Version {
    pub fn of(lines: &[u8], size: Option<u64>) -> Option<Self> {
        let date = |name| caching::value(lines, name).and_then(field::date);
        let validator = match caching::value(lines, "etag") {
            Some(etag) => Some(etag).filter(|it| !it.is_empty() && !it.starts_with(b"W/"))?,
            // Within its second, the file could change again.
            None if date("last-modified")? < date("date")? => {
                caching::value(lines, "last-modified")?
            }
            None => return None,
        };
        let coding = caching::value(lines, "content-encoding").map(Into::into);
        Some(Self { validator: validator.into(), coding, size: size? })
    }
}

impl Object {
    /// What `file` has published counts as synced.
    pub fn new(
        key: Key,
        id: BodyId,
        file: Arc<GrowingFile>,
        size: Option<u64>,
        lines: &[u8],
    ) -> Arc<Self> {
        let takes_ranges = caching::value(lines, "accept-ranges") == Some(b"bytes");
        let state = Mutex::new(State { synced: file.ranges(), takes_ranges, ..State::default() });
        Arc::new(Self { key, id, file, size, version: Version::of(lines, size), state })
    }

    pub fn size(&self) -> Option<u64> {
        self.size.or_else(|| self.file.final_len())
    }

    pub fn is_complete(&self) -> bool {
        self.size().is_some_and(|size| self.file.first_gap(0..size).is_none())
    }

    pub fn is_being_fetched(&self) -> bool {
        !self.lock().claims.is_empty()
    }

    pub fn has_readers(&self) -> bool {
        !self.lock().readers.is_empty()
    }

    /// Whether a reader at `offset` would need no fetch of its own.
    pub fn is_coming(&self, offset: u64) -> bool {
        let state = self.lock();
        state.claims.iter().any(|(_, claim)| self.reaches(&state, claim, offset))
    }

    /// Whether the origin would have the byte at `offset` much sooner, in a part that cannot be kept.
    pub fn is_out_of_reach(&self, offset: u64) -> bool {
        self.version.is_none() && self.lock().takes_ranges && offset > self.file.held() + NEAR
    }

    /// Says whether the origin answers ranges.
    pub fn set_takes_ranges(&self, takes_ranges: bool) {
        self.lock().takes_ranges = takes_ranges;
    }

    pub fn synced(&self) -> Vec<Range<u64>> {
        self.lock().synced.clone()
    }

    /// Makes what has been written durable. Blocks.
    pub fn sync(&self) -> std::io::Result<()> {
        let ranges = self.file.ranges();
        rustix::fs::fdatasync(self.file.file())?;
        let held = |ranges: &[Range<u64>]| ranges.iter().map(|it| it.end - it.start).sum::<u64>();
        let mut state = self.lock();
        if held(&ranges) > held(&state.synced) {
            state.synced = ranges;
        }
        Ok(())
    }

    /// Claims as much of the start of `range` as is missing and unclaimed.
    pub fn claim(self: &Arc<Self>, range: Range<u64>) -> Option<Claim> {
        let mut state = self.lock();
        let run =
            self.first_unclaimed(&state, range.clone()).filter(|it| it.start == range.start)?;
        Some(self.enter(&mut state, run))
    }

    pub fn interest(self: &Arc<Self>, left: Range<u64>) -> Interest {
        let slot = self.lock().readers.insert(Wish { left, failure: None });
        Interest { object: Arc::clone(self), slot }
    }

    fn enter(self: &Arc<Self>, state: &mut State, left: Range<u64>) -> Claim {
        let slot = state.claims.insert(Claimed { first: left.start, left, overflow: None });
        Claim { object: Arc::clone(self), slot }
    }

    fn reaches(&self, state: &State, claim: &Claimed, offset: u64) -> bool {
        let may_split = state.takes_ranges && self.version.is_some();
        claim.left.contains(&offset) && (offset - claim.left.start <= NEAR || !may_split)
    }

    fn first_unclaimed(&self, state: &State, mut within: Range<u64>) -> Option<Range<u64>> {
        let claims =
            || state.claims.iter().map(|(_, claim)| &claim.left).filter(|it| !it.is_empty());
        loop {
            let gap = self.file.first_gap(within.clone())?;
            let Some(claimed) = claims().find(|claim| claim.contains(&gap.start)) else {
                let later = claims().map(|claim| claim.start).filter(|start| *start > gap.start);
                return Some(gap.start..later.fold(gap.end, u64::min));
            };
            within.start = claimed.end;
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Claimed {
    fn overflowed(&self) -> Range<u64> {
        let len = self.overflow.as_ref().map_or(0, |(bytes, _)| bytes.len() as u64);
        self.left.start - len..self.left.start
    }
}

impl State {
    fn wake_overflowing(&self) {
        self.claims.iter().filter_map(|(_, it)| it.overflow.as_ref()).for_each(|(_, wake)| wake());
    }
}

impl Claim {
    /// Empty once it is done.
    pub fn left(&self) -> Range<u64> {
        self.object.lock().claims[self.slot].left.clone()
    }

    /// Counts `len` bytes as written, and offers the readers the `refused` ones that follow them.
    pub fn advance(&self, len: u64, refused: Option<(Arc<[u8]>, Waker)>) {
        let mut state = self.object.lock();
        let (claim, overflows) = (&mut state.claims[self.slot], refused.is_some());
        claim.left.start += len + refused.as_ref().map_or(0, |(bytes, _)| bytes.len() as u64);
        claim.overflow = refused;
        drop(state);
        if overflows {
            self.object.file.nudge();
        }
    }

    /// Whether a reader has yet to take the refused bytes. If none has, they are dropped. Once it
    /// `is_late`, a reader that keeps another waiting is left behind.
    pub fn is_held_up(&self, is_late: bool) -> bool {
        let State { claims, readers, .. } = &mut *self.object.lock();
        let claim = &mut claims[self.slot];
        let (bytes, wishes) = (claim.overflowed(), || readers.iter().map(|(_, wish)| &wish.left));
        if bytes.is_empty() {
            return false;
        } else if is_late && wishes().any(|it| it.start == bytes.end && !it.is_empty()) {
            claim.first = bytes.end;
        }
        let is_held = wishes().any(|it| {
            (claim.first..bytes.end).contains(&it.start) && it.end > bytes.start && !it.is_empty()
        });
        claim.overflow.take_if(|_| !is_held);
        is_held
    }

    /// Moves on to at most `len` more bytes: to any that are missing if it `wants_all`, and otherwise
    /// to the next ones if a reader wants those. False if there are none.
    pub fn renew(&self, len: u64, wants_all: bool) -> bool {
        let (object, mut state) = (&self.object, self.object.lock());
        let (next, size) = (state.claims[self.slot].left.start, object.size.unwrap_or(0));
        let wishes = state.readers.iter().map(|(_, wish)| &wish.left);
        let wished = wishes.filter(|it| it.contains(&next)).map(|it| it.end).max().unwrap_or(0);
        let run = match wants_all {
            true => object.first_unclaimed(&state, 0..size),
            false if wished == 0 => None,
            false => object
                .first_unclaimed(&state, next..wished.next_multiple_of(BLOCK).min(size))
                .filter(|run| run.start == next),
        };
        let Some(run) = run.filter(|_| object.version.is_some()) else { return false };
        let claim = &mut state.claims[self.slot];
        claim.first = if run.start == next { claim.first } else { run.start };
        claim.left = run.start..run.end.min(run.start.saturating_add(len));
        true
    }

    /// The origin has sent the whole for a range, so this fetch had better take all that it can.
    pub fn widen(&self) {
        let (object, mut state) = (&self.object, self.object.lock());
        let end = state.claims[self.slot].left.end;
        let run = object.first_unclaimed(&state, end..object.size.unwrap_or(0));
        state.claims[self.slot].left.end =
            run.filter(|it| it.start == end).map_or(end, |it| it.end);
        state.takes_ranges = false;
    }

    /// Fails the readers that wait for it. The object stays good for others.
    pub fn give_up(&self, why: &str) {
        let State { claims, readers, .. } = &mut *self.object.lock();
        let (claim, why) = (&claims[self.slot], Arc::<str>::from(why));
        for (_, wish) in readers {
            if (claim.first..claim.left.end).contains(&wish.left.start) {
                wish.failure = Some(Arc::clone(&why));
            }
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.object.lock().claims.remove(self.slot);
        self.object.file.nudge();
    }
}

impl Interest {
    /// Says that the reader has queued everything before `offset`.
    pub fn reach(&self, offset: u64) {
        let mut state = self.object.lock();
        if std::mem::replace(&mut state.readers[self.slot].left.start, offset) != offset {
            state.wake_overflowing();
        }
    }

    /// Finds a way to the reader's next byte, which the file did not have.
    pub fn supply(&self) -> Supply {
        let (object, state) = (&self.object, &mut *self.object.lock());
        let Wish { left, failure } = &state.readers[self.slot];
        let Range { start: offset, end } = *left;
        for (_, claim) in &state.claims {
            let held = claim.overflowed();
            if let Some((bytes, _)) = claim.overflow.as_ref().filter(|_| held.contains(&offset)) {
                let range =
                    (offset - held.start) as usize..(end.min(held.end) - held.start) as usize;
                return Supply::Memory(Arc::clone(bytes), range);
            }
        }
        let has_come = object.file.first_gap(offset..offset + 1).is_none();
        let is_over = object.file.final_len().is_some() || object.file.has_failed();
        if has_come
            || is_over
            || state.claims.iter().any(|(_, it)| object.reaches(state, it, offset))
        {
            return Supply::Coming;
        } else if let Some(why) = failure {
            return Supply::Failed(Arc::clone(why));
        }
        let Some(version) = &object.version else {
            return Supply::Failed("the origin's response cannot be resumed".into());
        };
        let mut start = offset - offset % BLOCK;
        for (_, claim) in state.claims.iter_mut().filter(|(_, it)| it.left.contains(&offset)) {
            claim.left.end = start;
        }
        let end = end.min(offset + FIRST_SLICE).next_multiple_of(BLOCK).min(version.size);
        while let Some(run) = object.first_unclaimed(state, start..end) {
            if run.contains(&offset) {
                return Supply::Fetch(object.enter(state, run));
            }
            start = run.end;
        }
        Supply::Coming
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        let mut state = self.object.lock();
        state.readers.remove(self.slot);
        state.wake_overflowing();
    }
}
