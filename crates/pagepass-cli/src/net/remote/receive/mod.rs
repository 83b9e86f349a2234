//! The end that has the destination. It believes nothing that the sender says about names.
//!
//! Every name is one component, made in a directory that this end holds open, and no link is
//! followed. The operands' own names come from the command, not from the sender.

mod basis;
mod direct_file;
mod file;
mod follower;
mod mirror;
mod worker;

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::fs::{FileType, major};
use serde_json::Value;

use self::file::IncomingFile;
use self::mirror::Top;
use self::worker::Worker;
use super::frames::{self, MAX_FIELDS, MAX_OFFERS, ROOT};
use super::listing::Owners;
use super::session::{Session, spawn, totals};
use super::{Connections, TransferError};
use crate::base::failure::Failure;
use crate::fs::transfer::data::{Engine, Mover};
use crate::fs::transfer::entry::{Entry, Name, nanos, now};
use crate::fs::transfer::fault::Fault;
use crate::fs::transfer::landing::{Landing, rounds};
use crate::fs::transfer::names::is_work_name;
use crate::fs::transfer::target::{Dir, Origin, Slot, Target};
use crate::fs::transfer::walk::MAX_DEPTH;
use crate::net::wire::{Decoder, Error, Frame, Malformed, Reader};

pub struct Receiver<'a> {
    session: &'a Session,
    engine: &'a Engine,
    root: Arc<Dir>,
    /// By the path that was typed.
    operands: HashMap<CString, Name>,
    /// What a sync has in their place.
    top: Option<Top>,
    files: Mutex<foldhash::HashMap<u64, Arc<IncomingFile>>>,
}

/// What only the control connection's thread needs.
#[derive(Default)]
struct Tree {
    /// With their depths. `None` for one that could not be made, whose contents are passed over.
    dirs: HashMap<u64, Option<(Arc<Dir>, usize)>>,
    /// At least how far the sender's clock is behind, in nanoseconds.
    skew: i128,
    mover: Mover,
    owners: Owners,
}

impl<'a> Receiver<'a> {
    pub fn new(
        session: &'a Session,
        engine: &'a Engine,
        landing: Landing,
        sources: &[PathBuf],
    ) -> Result<Self, Failure> {
        let names = rounds(sources, landing.rename.as_deref()).concat();
        let operands = names.into_iter().map(|name| (name.from().to_owned(), name)).collect();
        let (options, report) = (engine.options.clone(), engine.report.clone());
        let top = options.mirror.as_ref().map(|rules| Top::new(sources, rules, &landing));
        let root = Target::open(landing, sources, Origin::Remote, options, report)?;
        Ok(Self { session, engine, root, operands, top, files: Mutex::default() })
    }

    /// Receives everything and syncs it, and returns the sender's totals.
    pub fn run(self, Connections { mut control, streams }: Connections) -> Result<Value, Error> {
        let (session, target) = (self.session, &self.root.target);
        let mut tree = Tree::default();
        tree.dirs.insert(ROOT, Some((Arc::clone(&self.root), 0)));
        let mut answer = std::thread::scope(|scope| {
            for stream in streams {
                let this = &self;
                spawn(scope, session, move || Worker::new(this).run(stream));
            }
            session.check(self.listen(&mut control, &mut tree))
        });
        let unsettled = std::mem::take(&mut *self.files.lock().unwrap());
        if !unsettled.is_empty() {
            session.check::<()>(Err(Error::Malformed));
        }
        if session.is_broken() {
            target.interrupt();
        }
        drop((unsettled, tree));
        let has = |key| answer.as_ref().is_none_or(|totals| totals[key] != 0);
        target.hear_of_source(has("source_errors"), has("empty_sources"));
        target.finish();
        let removes =
            self.engine.options.mirror.as_ref().is_some_and(|rules| rules.removes_sources);
        if removes {
            session.check(self.release_sources());
        }
        session.check(session.send_totals(frames::FINISHED, &self.engine.report));
        if removes {
            answer = session.check(self.await_removal(&mut control));
        }
        session.outcome(answer)
    }

    fn listen(&self, reader: &mut Reader, tree: &mut Tree) -> Result<Value, Error> {
        let mut worker = Worker::new(self);
        loop {
            let frame = worker.next_frame(reader)?;
            self.session.heard.fetch_add(1, Relaxed);
            let first = Decoder::new(&frame.head).u64();
            match frame.kind {
                frames::CLOCK => tree.skew = now() - i128::from(first?),
                frames::DIRECTORY | frames::NODE | frames::OFFER => {
                    self.entry(&frame, reader, tree)?
                }
                frames::LEAVE => drop(tree.dirs.remove(&first?).ok_or(Malformed)?),
                frames::FINISH => return totals(reader),
                frames::LISTING => self.sift(&frame, reader, tree)?,
                frames::OWNER => {
                    let mut head = Decoder::new(&frame.head);
                    tree.owners.learn(head.u64()?, head.u64()?, reader.payload(4096)?)?;
                }
                frames::REUSE..=frames::CANCEL => worker.handle(&frame, reader, None)?,
                _ => self.session.relay(&frame, reader)?,
            }
        }
    }

    fn entry(&self, frame: &Frame, reader: &mut Reader, tree: &mut Tree) -> Result<(), Error> {
        let (mut head, mut fields) =
            (Decoder::new(&frame.head), Decoder::new(reader.payload(MAX_FIELDS)?));
        let (id, parent) = (head.u64()?, head.u64()?);
        let parent = tree.dirs.get(&parent).ok_or(Malformed)?.as_ref();
        let depth = parent.map_or(MAX_DEPTH, |(_, depth)| *depth);
        let mut entry = self.vet(frames::get_entry(&mut fields)?, frame.kind, depth)?;
        self.adapt(&mut entry, tree);
        let report = |dir: &Dir, fault| self.engine.report.fault(&dir.place, &entry.name, fault);
        match (frame.kind, parent) {
            (frames::DIRECTORY, _) => {
                if parent.is_some_and(|(_, depth)| *depth >= MAX_DEPTH)
                    || tree.dirs.contains_key(&id)
                {
                    return Err(Error::Malformed);
                }
                let made = parent.and_then(|(dir, depth)| {
                    Some((
                        dir.directory(&entry).map_err(|fault| report(dir, fault)).ok()?,
                        depth + 1,
                    ))
                });
                tree.dirs.insert(id, made);
            }
            (frames::NODE, Some((dir, _))) => {
                dir.node(&entry, &frames::get_name(&mut fields)?)
                    .unwrap_or_else(|fault| report(dir, fault));
            }
            (frames::OFFER, _) => {
                if !entry.meta.kind().is_file() {
                    self.session.reads_stream.store(true, Relaxed);
                }
                let admit = |(dir, _): &(Arc<Dir>, _)| {
                    tree.mover.admit(self.engine, dir, &entry).map_err(|f| report(dir, f)).ok()?
                };
                match parent.and_then(admit) {
                    Some(slot) => self.answer(id, slot, tree.skew)?,
                    None => self.session.send(frames::SETTLED, [id], &[])?,
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Refuses an entry that the command cannot have led to.
    fn vet(&self, mut entry: Entry, frame: u8, depth: usize) -> Result<Entry, Malformed> {
        let options = &self.engine.options;
        if let Some(top) = &self.top {
            top.vet(&entry, depth)?;
        } else if depth == 0 {
            entry.name = self.operands.get(&entry.name.to).ok_or(Malformed)?.clone();
        } else if !is_name(&entry.name.to) {
            return Err(Malformed);
        }
        let expected = match entry.meta.kind() {
            FileType::RegularFile => frames::OFFER,
            FileType::Symlink => frames::NODE,
            FileType::Directory if options.recursive => frames::DIRECTORY,
            FileType::Directory | FileType::Unknown => return Err(Malformed),
            _ if options.recursive => frames::NODE,
            _ => frames::OFFER,
        };
        if frame == expected { Ok(entry) } else { Err(Malformed) }
    }

    /// Decides whether a file is up to date, may be, or is not.
    fn answer(&self, id: u64, slot: Slot, skew: i128) -> Result<(), Error> {
        let (is_candidate, is_current) = match self.top {
            Some(_) => (slot.is_doubtful(), slot.was_finished()),
            None => (slot.has_namesake(), slot.has_namesake() && is_unchanged(&slot, skew)),
        };
        if is_current && !self.engine.options.hashes() {
            if slot.was_finished() {
                slot.keep_finished(None)
            } else {
                slot.keep_unchanged(None)
            }
            return self.session.send(frames::SETTLED, [id], &[]);
        }
        if self.engine.options.dry_run && !is_candidate {
            slot.pretend();
            return self.session.send(frames::SETTLED, [id], &[]);
        }
        let file = Arc::new(IncomingFile::new(id, slot));
        let mut files = self.files.lock().unwrap();
        if files.len() > MAX_OFFERS || files.contains_key(&id) {
            // Dropping the slot must not count as a failure of the file.
            self.root.target.interrupt();
            return Err(Error::Malformed);
        }
        files.insert(id, Arc::clone(&file));
        drop(files);
        match is_candidate {
            true => self.session.send(frames::COMPARE, [id], &[]),
            false => self.settle_on_fault(&file, file.ask(self.engine, self.session)),
        }
    }

    /// Reports a file's failure and gives it up. A failure of the session is passed on.
    fn settle_on_fault(
        &self,
        file: &IncomingFile,
        result: Result<(), TransferError>,
    ) -> Result<(), Error> {
        match result {
            Ok(()) => Ok(()),
            Err(TransferError::Connection(error)) => Err(error),
            Err(TransferError::File(fault)) => self.settle(file, Some(fault)),
        }
    }

    /// Forgets a file, and removes what there is of it unless it was published.
    fn settle(&self, file: &IncomingFile, fault: Option<Fault>) -> Result<(), Error> {
        if self.files.lock().unwrap().remove(&file.id).is_none() {
            return Ok(());
        }
        file.close(self.engine, fault);
        self.session.send(frames::SETTLED, [file.id], &[])
    }
}

/// Whether it is one component, and none of ours.
fn is_name(name: &CStr) -> bool {
    let bytes = name.to_bytes();
    !matches!(bytes, b"" | b"." | b"..") && !bytes.contains(&b'/') && !is_work_name(name)
}

/// Whether the old file, which has the right size, can be taken for the source without reading
/// either. Beyond rsync's test of the mtime, the source's ctime must be older than the copy's, so
/// a change under a pinned mtime is seen.
fn is_unchanged(slot: &Slot, skew: i128) -> bool {
    let (Some(old), new) = (&slot.old, &slot.entry.meta) else { return false };
    let preserve = slot.dir.target.options.preserve;
    // In /proc and the like, times say nothing.
    let may_be_virtual = major(new.id.0) == 0 && new.blocks == 0;
    let is_alike = old.modified == new.modified
        && nanos(new.changed) + skew < nanos(old.changed)
        && (!preserve.mode || old.mode == new.mode)
        && (!preserve.owner || old.owner == new.owner || !rustix::process::geteuid().is_root());
    slot.was_finished() || (is_alike && !may_be_virtual)
}
