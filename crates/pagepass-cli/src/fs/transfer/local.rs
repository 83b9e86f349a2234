//! A copy within this machine: the walk's findings go straight to the target.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use pagepass::Method;
use rustix::fs::{CWD, OFlags};

use super::data::{Engine, Mover, Source, TINY};
use super::entry::{Entry, FileId, Meta, c_string};
use super::fault::{Blame, Fault, Result};
use super::landing::{Landing, open_directory, slash_notice};
use super::ledger::Ledger;
use super::mirror::Listing;
use super::operands::Operands;
use super::options::Follow;
use super::report::{Console, Way};
use super::target::{Dir, Origin, Slot, Target};
use super::total::while_adding;
use super::walk::{Exclude, Folder, Sink, Threads, Walk, is_one_file};
use crate::base::failure::Failure;

struct Local<'a> {
    engine: &'a Engine,
    /// The destination directory and all above it. Copying one of them would never end.
    enclosing: Vec<FileId>,
    root: &'a Dir,
    ledger: Ledger,
}

pub fn copy(
    operands: &Operands,
    engine: &Engine,
    exclude: &Exclude,
    console: &Console,
) -> std::result::Result<(), Failure> {
    let (Engine { options, report, .. }, sources) = (engine, &operands.sources);
    let landing = match &options.mirror {
        Some(_) => {
            Landing::for_mirror(&operands.destination, is_one_file(sources, options), options)
        }
        None => Landing::find(&operands.destination, operands.aim),
    }?;
    let rename = landing.rename.clone();
    let notice = slash_notice(sources, &landing.path, rename.as_deref());
    notice.into_iter().filter(|_| options.recursive).for_each(|notice| report.notice(notice));
    // A source is removed only once its copy is on the disk.
    let removes = options.mirror.as_ref().is_some_and(|rules| rules.removes_sources);
    let origin = if removes { Origin::Remote } else { Origin::Local };
    let root = Target::open(landing, sources, origin, options.clone(), report.clone())?;
    if options.mirror.is_some() {
        root.target.spare(sources.iter().flat_map(|source| ids_on_the_way(source)));
    }
    let sink =
        Local { engine, enclosing: enclosing(root.fd()), root: &root, ledger: Ledger::default() };
    let walk = Walk {
        sink: &sink,
        options,
        exclude,
        report,
        threads: Threads::for_jobs(options.jobs_are_fixed.then_some(options.jobs)),
    };
    let work = || {
        walk.run(sources, rename.as_deref(), || Arc::clone(&root), &root.place);
        root.target.finish();
        if removes {
            sink.ledger.remove(&root.target.take_held(), options, report);
        }
    };
    let found = console.is_watched().then_some(|total| console.set_total(total));
    while_adding(sources, options, exclude, found, || {
        console.watch(&report.counts, || report.counts.position(), work)
    });
    Ok(())
}

/// The ids of a source and of the directories above it, which may lie in the destination.
fn ids_on_the_way(source: &Path) -> Vec<FileId> {
    let real = source.canonicalize().unwrap_or_default();
    real.ancestors()
        .filter_map(|path| Some(Meta::at(CWD, &c_string(path), true).ok()?.id))
        .collect()
}

fn enclosing(dir: BorrowedFd<'_>) -> Vec<FileId> {
    let up = |dir: &OwnedFd| open_directory(dir, c"..", OFlags::PATH).ok();
    let dirs = std::iter::successors(dir.try_clone_to_owned().ok(), up);
    let mut ids = Vec::new();
    for meta in dirs.map_while(|dir| Meta::of(dir).ok()) {
        if ids.last() == Some(&meta.id) {
            break;
        }
        ids.push(meta.id);
    }
    ids
}

impl Local<'_> {
    fn count_whole(&self, bytes: &[u8]) {
        let way = Way::By(Method::ReadWrite);
        self.engine.report.counts.add_files(way, (!bytes.is_empty()).into());
        self.engine.moved(way, bytes.len() as u64);
    }

    /// Leaves a copy that an interrupted run finished. Gives the slot back if it fails `--verify`.
    fn keep(&self, mover: &mut Mover, slot: Slot, source: &Source) -> Result<Option<Slot>> {
        let mut hash = None;
        if self.engine.options.hashes() {
            let old = slot.open_old()?;
            let copy = (old.as_fd(), self.engine.bypass_cache(old.as_fd()));
            hash = mover.compare(self.engine, source, None, copy, source.meta.size)?;
            if hash.is_none() {
                return Ok(Some(slot));
            }
        }
        slot.keep_finished(hash);
        Ok(None)
    }
}

impl Sink for Local<'_> {
    type Dir = Arc<Dir>;
    type State = Mover;
    const READS: bool = true;

    fn directory(&self, at: &Folder<Arc<Dir>>, entry: &Entry) -> Result<Arc<Dir>> {
        let (id, options) = (entry.meta.id, &self.engine.options);
        if options.mirror.is_some() {
            let why = Fault::source("copy", "it is the destination").remedy("exclude it");
            return if at.dir.lies_in(id) { Err(why) } else { at.dir.directory(entry) };
        }
        // With -x, the walk would stop at the destination's mount point.
        let stops_short = options.one_file_system && id.0 != at.dir.device();
        let is_linked_to =
            options.follow == Follow::Always && at.dir.lineage().any(|dir| dir == id);
        let is_left_empty = options.one_file_system && at.is_mount_point(entry);
        if (self.enclosing.contains(&id) || is_linked_to) && !stops_short && !is_left_empty {
            return Err(Fault::source("copy", "the destination is this directory, or inside it"));
        }
        at.dir.directory(entry)
    }

    fn file(
        &self,
        mover: &mut Mover,
        at: &Arc<Folder<Arc<Dir>>>,
        entry: &Entry,
        opened: Option<OwnedFd>,
    ) -> Result<()> {
        let mut meta = entry.meta;
        if let Some(fd) = opened.as_ref().filter(|_| meta.size <= TINY && at.dir.takes_whole(entry))
        {
            if let Some(bytes) = mover.read_tiny(self.engine, fd.as_fd(), &meta, at.dir.device()) {
                return at.dir.write_whole(entry, bytes).map(|()| self.count_whole(bytes));
            }
            // It may just have been rewritten, and must not be cut to its old length.
            meta = Meta { mode: meta.mode, owner: meta.owner, ..Meta::of(fd).or_source("read")? };
        }
        let entry = if meta == entry.meta { entry } else { &Entry { meta, ..entry.clone() } };
        let Some(mut slot) = mover.admit(self.engine, &at.dir, entry)? else { return Ok(()) };
        // Opening a FIFO would wait for its writer.
        if self.engine.options.dry_run && !meta.kind().is_file() {
            slot.pretend();
            return Ok(());
        }
        let fd = opened.map_or_else(|| at.open(&entry.name, meta.kind()), Ok)?;
        if slot.takes_whole()
            && let Some(bytes) = mover.read_tiny(self.engine, fd.as_fd(), &meta, slot.dir.device())
        {
            return slot.write_whole(bytes).map(|()| self.count_whole(bytes));
        }
        let source = Source::new(fd, meta, self.engine);
        if source.len.is_some() && slot.was_finished() {
            let Some(differing) = self.keep(mover, slot, &source)? else { return Ok(()) };
            slot = differing;
        }
        if slot.is_doubtful()
            && source.len.is_some()
            && mover.is_same(self.engine, &source, &slot)?
        {
            let Some(unlinked) = slot.keep_current() else { return Ok(()) };
            slot = unlinked;
        }
        let options = &self.engine.options;
        if options.dry_run {
            slot.pretend();
            return Ok(());
        }
        if slot.is_in_place()
            && source.len.is_some()
            && options.mirror.as_ref().is_some_and(|rules| !rules.whole_file)
        {
            let incoming = slot.create_from_old()?;
            return mover
                .patch(self.engine, &source, &incoming)
                .and_then(|()| incoming.publish(None));
        }
        let resumable = source.len.is_some() && !Mover::hashes_in_flight(self.engine, &source);
        let incoming = slot.create(resumable)?;
        let hash = mover.copy(self.engine, &source, &incoming)?;
        incoming.publish(hash)
    }

    fn node(&self, at: &Folder<Arc<Dir>>, entry: &Entry, text: &CStr) -> Result<()> {
        at.dir.node(entry, text)
    }

    fn adapt(&self, entry: &mut Entry) {
        self.root.target.adapt(entry);
    }

    fn sifts(&self, dir: &Arc<Dir>) -> bool {
        dir.sifts()
    }

    fn sift(&self, at: &Arc<Folder<Arc<Dir>>>, listing: Listing) -> Result<Vec<bool>> {
        at.dir.sift(&listing)
    }

    fn ledger(&self) -> Option<&Ledger> {
        Some(&self.ledger)
    }
}
