//! One file between its offer and its end. Several streams may bring its bytes at once.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use super::basis::Basis;
use super::direct_file::{DirectFile, MIN_DIRECT_LEN};
use super::follower::Follower;
use crate::fs::transfer::data::{Cache, Engine, Mover, Output};
use crate::fs::transfer::entry::{Name, Place};
use crate::fs::transfer::fault::{self, Blame, Fault};
use crate::fs::transfer::options::When;
use crate::fs::transfer::report::Count;
use crate::fs::transfer::target::{Incoming, RESUMABLE, Slot};
use crate::net::remote::session::Session;
use crate::net::remote::{TransferError, frames};
use crate::net::wire::Error;

pub struct IncomingFile {
    pub id: u64,
    pub size: u64,
    place: Arc<Place>,
    name: Name,
    stage: Mutex<Stage>,
    /// Of the ranges that were asked for.
    missing: AtomicU64,
    /// Of what this end has, if the sender asked for it ahead of its own.
    hash: Mutex<Option<blake3::Hash>>,
    pub is_counted: AtomicBool,
    /// Set if the file comes as a delta.
    pub basis: OnceLock<Basis>,
    follower: Mutex<Option<Follower>>,
}

enum Stage {
    /// No file has been made yet, so thousands can wait without a descriptor each.
    Offered(Box<Slot>),
    Open(Arc<Open>),
    Over,
}

pub struct Open {
    pub incoming: Incoming,
    cache: Cache,
    makes_holes: bool,
    /// The bytes that came as data, and the end of the last of them.
    pub received: AtomicU64,
    pub end: AtomicU64,
    resumed: u64,
    /// Held by a stream that splices a frame which has all arrived.
    pub turn: Mutex<()>,
    direct_file: OnceLock<DirectFile>,
}

impl Open {
    /// The first call reserves the file's blocks. Not sooner: thousands of files can be on offer,
    /// and the disk need not have room for them all beside those that they replace.
    pub fn direct_file(&self, engine: &Engine) -> &DirectFile {
        self.direct_file.get_or_init(|| {
            let meta = &self.incoming.slot().entry.meta;
            let is_reserved = !meta.has_holes() && engine.preallocate(&self.output(), meta.size);
            let is_left_to_us = engine.options.method.is_none() && self.cache == Cache::Use;
            match is_reserved && is_left_to_us && meta.size >= MIN_DIRECT_LEN {
                true => DirectFile::open(self.incoming.fd()),
                false => DirectFile::default(),
            }
        })
    }

    pub fn output(&self) -> Output<'_> {
        Output {
            fd: self.incoming.fd(),
            cache: self.cache,
            is_stream: false,
            makes_holes: self.makes_holes,
        }
    }
}

impl IncomingFile {
    pub fn new(id: u64, slot: Slot) -> Self {
        let size = slot.entry.meta.size;
        Self {
            id,
            size,
            place: Arc::clone(&slot.dir.place),
            name: slot.entry.name.clone(),
            stage: Mutex::new(Stage::Offered(Box::new(slot))),
            missing: size.into(),
            hash: Mutex::default(),
            is_counted: false.into(),
            basis: OnceLock::new(),
            follower: Mutex::default(),
        }
    }

    /// Asks for the bytes that are not here yet.
    pub fn ask(&self, engine: &Engine, session: &Session) -> Result<(), TransferError> {
        let signed = match &*self.stage.lock().unwrap() {
            Stage::Offered(slot) => Basis::sign(slot),
            _ => None,
        };
        if let Some((basis, signature)) = signed {
            self.basis.get_or_init(|| basis);
            let Some(open) = self.open(engine)? else { return Ok(()) };
            let start = open.incoming.missing().first().map_or(self.size, |gap| gap.start);
            let (is_in_place, sums) = (open.incoming.is_old_file(), signature.put());
            drop(open);
            engine.report.counts.add(Count::WireBytes, sums.len() as u64);
            session.send(frames::SIGNATURE, [self.id, start, is_in_place.into()], &sums)?;
            return Ok(session.flush()?);
        }
        let whole = (self.size > 0).then_some(0..self.size);
        let ranges = match self.size >= RESUMABLE {
            true => self.open(engine)?.map(|open| open.incoming.missing()).unwrap_or_default(),
            false => whole.into_iter().collect(),
        };
        self.missing.store(ranges.iter().map(|range| range.end - range.start).sum(), SeqCst);
        let kind = if ranges.is_empty() && self.size > 0 { frames::STORED } else { frames::WANT };
        Ok(session.send(kind, [self.id], &frames::put_ranges(&ranges))?)
    }

    /// The file to write to, made on first use. `None` if another stream has given it up.
    pub fn open(&self, engine: &Engine) -> fault::Result<Option<Arc<Open>>> {
        let mut stage = self.stage.lock().unwrap();
        let open = match std::mem::replace(&mut *stage, Stage::Over) {
            Stage::Over => return Ok(None),
            Stage::Open(open) => open,
            Stage::Offered(slot) => {
                let options = &engine.options;
                let (is_delta, has_holes) =
                    (self.basis.get().is_some(), slot.entry.meta.has_holes());
                let incoming = match is_delta {
                    true => slot.create_from_old(),
                    false => slot.create(!(options.verify && options.allow_changing)),
                }?;
                let Output { cache, mut makes_holes, .. } = engine.output(&incoming);
                if is_delta {
                    // In place, zeros must overwrite what is there.
                    makes_holes = (makes_holes || has_holes) && !incoming.is_old_file();
                }
                let wanted: u64 =
                    incoming.missing().iter().map(|range| range.end - range.start).sum();
                let resumed = self.size - wanted;
                Arc::new(Open {
                    incoming,
                    cache,
                    makes_holes,
                    received: 0.into(),
                    end: 0.into(),
                    resumed,
                    turn: Mutex::default(),
                    // Reserving blocks would be wasted on those that are cloned.
                    direct_file: if is_delta {
                        DirectFile::default().into()
                    } else {
                        OnceLock::new()
                    },
                })
            }
        };
        *stage = Stage::Open(Arc::clone(&open));
        Ok(Some(open))
    }

    /// Notes that a delta has been written up to `end`.
    pub fn follow(&self, open: &Open, end: u64) {
        let mut follower = self.follower.lock().unwrap();
        if follower.is_none() && end < self.size {
            *follower = open.incoming.fd().try_clone_to_owned().ok().and_then(Follower::start);
        }
        follower.iter().for_each(|follower| follower.advance(end));
    }

    /// Counts `len` more bytes as stored, and returns whether they were the last.
    pub fn count_stored(&self, len: u64) -> Result<bool, Error> {
        let before = self.missing.fetch_update(SeqCst, SeqCst, |missing| missing.checked_sub(len));
        Ok(before.map_err(|_| Error::Malformed)? == len)
    }

    /// Hashes the new file, or the old one if there is no new one yet.
    pub fn rehash(&self, engine: &Engine, mover: &mut Mover, len: u64) -> fault::Result<()> {
        let hash = match &*self.stage.lock().unwrap() {
            Stage::Over => return Ok(()),
            Stage::Open(open) => {
                open.output().set_len(len)?;
                Some(mover.hash(engine, open.incoming.fd(), open.cache, len).or_sink("read back")?)
            }
            // An old file that cannot be read can still be replaced.
            Stage::Offered(slot) => slot.open_old().ok().and_then(|old| {
                mover.hash(engine, old.as_fd(), engine.bypass_cache(old.as_fd()), len).ok()
            }),
        };
        *self.hash.lock().unwrap() = hash;
        Ok(())
    }

    fn take_hash(
        &self,
        engine: &Engine,
        mover: &mut Mover,
        len: u64,
    ) -> fault::Result<Option<blake3::Hash>> {
        if self.hash.lock().unwrap().is_none() {
            self.rehash(engine, mover, len)?;
        }
        Ok(self.hash.lock().unwrap().take())
    }

    /// Keeps the old file if it has the source's hash, and returns whether it did.
    pub fn keep_if(
        &self,
        engine: &Engine,
        mover: &mut Mover,
        hash: blake3::Hash,
    ) -> Result<bool, TransferError> {
        if self.take_hash(engine, mover, self.size)? != Some(hash) {
            return Ok(false);
        }
        let Stage::Offered(slot) = self.take_stage() else { return Err(Error::Malformed.into()) };
        engine.report.counts.add(Count::Verified, engine.options.verify.into());
        if engine.options.mirror.is_none() {
            slot.keep_unchanged(Some(hash));
        } else if let Some(unlinked) = slot.keep_current() {
            *self.stage.lock().unwrap() = Stage::Offered(Box::new(unlinked));
            return Ok(false);
        }
        Ok(true)
    }

    /// Gives the file its length of `len` and its name, if it has the `expected` hash. That is
    /// given with `--verify`, and for a source that `has_grown` while it was read.
    pub fn commit(
        &self,
        engine: &Engine,
        mover: &mut Mover,
        len: u64,
        expected: Option<blake3::Hash>,
        has_grown: bool,
    ) -> Result<(), TransferError> {
        let (options, counts) = (&engine.options, &engine.report.counts);
        let Some(open) = self.open(engine)? else { return Ok(()) };
        let is_delta = self.basis.get().is_some();
        if open.end.load(SeqCst) != len
            || is_delta
            || options.direct
            || options.sparse == When::Always
        {
            open.output().set_len(len)?;
        }
        counts.add(Count::HoleBytes, len.saturating_sub(open.received.load(SeqCst) + open.resumed));
        drop(open);
        if let Some(follower) = self.follower.lock().unwrap().take() {
            *self.hash.lock().unwrap() = follower.finish(len);
        }
        let needs_hash = options.hashes() || has_grown || is_delta;
        let hash = if needs_hash { self.take_hash(engine, mover, len)? } else { None };
        if has_grown && hash != expected {
            return Err(Fault::changed().into());
        }
        if is_delta && hash != expected {
            let fault = Fault::sink("rebuild", "the result differs from the source");
            return Err(fault
                .remedy("the old file may have changed meanwhile; run this again")
                .into());
        }
        if options.verify {
            if hash != expected {
                let fault = Fault::sink("verify", "it differs from its source");
                return Err(fault.remedy("check the network, the disks and the memory").into());
            }
            counts.add(Count::Verified, 1);
        }
        let Stage::Open(open) = self.take_stage() else { return Ok(()) };
        if has_grown {
            open.incoming.backdate()?;
        }
        // No stream is still writing, unless the sender commits what it was not told is stored.
        Ok(Arc::into_inner(open).ok_or(Error::Malformed)?.incoming.publish(hash)?)
    }

    /// In a dry run, lists the file as copied.
    pub fn pretend(&self) {
        if let Stage::Offered(slot) = self.take_stage() {
            slot.pretend();
        }
    }

    pub fn close(&self, engine: &Engine, fault: Option<Fault>) {
        drop(self.take_stage());
        if let Some(fault) = fault {
            engine.report.fault(&self.place, &self.name, fault);
        }
    }

    fn take_stage(&self) -> Stage {
        std::mem::replace(&mut self.stage.lock().unwrap(), Stage::Over)
    }
}
