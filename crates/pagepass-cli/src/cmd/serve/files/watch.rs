//! Knowing that a path still means what it did.
//!
//! The meaning of a path rests on [`Fact`]s: one per name looked up on the way, symlinks included,
//! and one for the file at the end. Each is watched *before* it is relied on, and inotify queues an
//! event before the call that causes it returns. So after [`Watcher::catch_up`], a fact that
//! still holds was not touched by any call that had returned by then.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;
use std::hash::{BuildHasher, Hasher};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::{Rc, Weak};

use foldhash::HashMap;
use pagepass_http::coding::Coding;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::cmd::serve::root::Storage;

/// The kernel's own limit on symlinks in one path.
const MOST_LINKS: usize = 40;
/// The key of the fact about a watched file itself.
const ITSELF: u64 = 0;
/// The key of the fact that no precompressed file has come or gone in a directory. Names' are odd.
const SIBLINGS: u64 = 2;

const OF_ANY: WatchFlags = WatchFlags::ATTRIB
    .union(WatchFlags::DELETE_SELF)
    .union(WatchFlags::MOVE_SELF)
    .union(WatchFlags::DONT_FOLLOW);
const OF_FILE: WatchFlags = OF_ANY.union(WatchFlags::MODIFY).union(WatchFlags::CLOSE_WRITE);
const OF_DIRECTORY: WatchFlags =
    OF_ANY.union(WatchFlags::CREATE).union(WatchFlags::DELETE).union(WatchFlags::MOVE);

/// One worker's inotify instance.
pub struct Watcher(Rc<Instance>);

struct Instance {
    inotify: OwnedFd,
    watches: RefCell<HashMap<i32, Weak<Watch>>>,
    limit: usize,
    /// Rises whenever a fact is broken, so that while it stands still none needs looking at.
    epoch: Cell<u64>,
    names: foldhash::fast::RandomState,
}

/// Removed from the kernel when its last fact goes.
struct Watch {
    instance: Rc<Instance>,
    descriptor: i32,
    /// Those that still hold.
    facts: RefCell<HashMap<u64, Weak<Fact>>>,
}

/// That a name in a directory, or a file, has not changed.
pub struct Fact {
    watch: Rc<Watch>,
    key: u64,
    holds: Cell<bool>,
}

/// Where a walk has got to, and what that rests on.
#[derive(Clone, Default)]
pub struct Trail {
    /// Without symlinks.
    place: PathBuf,
    pub facts: Vec<Rc<Fact>>,
}

impl Fact {
    pub fn all_hold(facts: &[Rc<Self>]) -> bool {
        facts.iter().all(|fact| fact.holds.get())
    }
}

impl Watcher {
    /// Holds at most `limit` watches.
    pub fn new(limit: usize) -> Result<Self> {
        let inotify = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        let (watches, epoch, names) = Default::default();
        Ok(Self(Rc::new(Instance { inotify, watches, limit, epoch, names })))
    }

    pub fn epoch(&self) -> u64 {
        self.0.epoch.get()
    }

    pub fn watches(&self) -> usize {
        self.0.watches.borrow().len()
    }

    /// Takes in every queued event. With none, that is one cheap syscall.
    pub fn catch_up(&self) {
        if rustix::io::ioctl_fionread(&self.0.inotify) == Ok(0) {
            return;
        }
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let mut events = inotify::Reader::new(&self.0.inotify, &mut buffer);
        // Bounded, so that a storm of changes cannot hold the loop; what is left is distrusted.
        for _ in 0..16_384 {
            match events.next() {
                Ok(event) if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => self.break_all(),
                Ok(event) => self.apply(event.wd(), event.file_name().map(|name| name.to_bytes())),
                Err(Errno::AGAIN) => return,
                Err(_) => break,
            }
        }
        self.break_all();
    }

    fn apply(&self, descriptor: i32, name: Option<&[u8]>) {
        let Some(watch) = self.0.watches.borrow().get(&descriptor).and_then(Weak::upgrade) else {
            return;
        };
        let Some(name) = name else { return watch.break_all() };
        // A file's name stands for its precompressed siblings too.
        let of_sibling = without_coding(name).map(|base| [self.key(base), SIBLINGS]);
        for key in of_sibling.into_iter().flatten().chain([self.key(name)]) {
            let fact = watch.facts.borrow_mut().remove(&key);
            fact.iter().for_each(|fact| watch.break_one(fact));
        }
    }

    fn break_all(&self) {
        let watches: Vec<_> = self.0.watches.borrow().values().filter_map(Weak::upgrade).collect();
        watches.iter().for_each(|watch| watch.break_all());
    }

    /// Follows `path` from the trail's place as the kernel would, watching each step, and then
    /// what it ends at. A missing name ends the walk early: its absence is the last fact.
    ///
    /// The path must have just been resolved from the kernel's caches, or this may wait.
    pub fn follow(&self, trail: &mut Trail, path: &Path) -> Result<()> {
        match self.walk(trail, path, &mut 0).and_then(|()| self.fact(&trail.place, ITSELF)) {
            Ok(fact) => trail.facts.push(fact),
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(errno) => return Err(errno),
        }
        Ok(())
    }

    /// Like [`follow`](Self::follow) to a directory, and watches it for any precompressed file.
    /// Returns its real path.
    pub fn follow_siblings(&self, trail: &mut Trail, path: &Path) -> Result<PathBuf> {
        self.walk(trail, path, &mut 0)?;
        trail.facts.push(self.fact(&trail.place, SIBLINGS)?);
        Ok(trail.place.clone())
    }

    fn walk(&self, trail: &mut Trail, path: &Path, links: &mut usize) -> Result<()> {
        for component in path.components() {
            match component {
                Component::RootDir => trail.place = "/".into(),
                Component::ParentDir => drop(trail.place.pop()),
                Component::Normal(name) => self.step(trail, name, links)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn step(&self, trail: &mut Trail, name: &OsStr, links: &mut usize) -> Result<()> {
        trail.facts.push(self.fact(&trail.place, self.key(name.as_bytes()))?);
        trail.place.push(name);
        match rustix::fs::readlink(&trail.place, Vec::new()) {
            Err(Errno::INVAL) => Ok(()),
            Err(errno) => Err(errno),
            Ok(_) if *links == MOST_LINKS => Err(Errno::LOOP),
            Ok(target) => {
                *links += 1;
                trail.place.pop();
                self.walk(trail, Path::new(OsStr::from_bytes(target.as_bytes())), links)
            }
        }
    }

    fn fact(&self, place: &Path, key: u64) -> Result<Rc<Fact>> {
        let watch = self.watch(place)?;
        let known = watch.facts.borrow().get(&key).and_then(Weak::upgrade);
        Ok(known.unwrap_or_else(|| {
            let fact = Rc::new(Fact { watch: Rc::clone(&watch), key, holds: Cell::new(true) });
            watch.facts.borrow_mut().insert(key, Rc::downgrade(&fact));
            fact
        }))
    }

    fn watch(&self, place: &Path) -> Result<Rc<Watch>> {
        let handle = rustix::fs::open(
            place,
            OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        if !Storage::learn(&handle).is_local() {
            return Err(Errno::REMOTE);
        }
        let is_directory = FileType::from_raw_mode(rustix::fs::fstat(handle)?.st_mode).is_dir();
        let events = if is_directory { OF_DIRECTORY } else { OF_FILE };
        // Added to what is watched already, in case the name has just passed to another file.
        let descriptor = inotify::add_watch(&self.0.inotify, place, events | WatchFlags::MASK_ADD)?;
        if let Some(watch) = self.0.watches.borrow().get(&descriptor).and_then(Weak::upgrade) {
            return Ok(watch);
        }
        let watch =
            Rc::new(Watch { instance: Rc::clone(&self.0), descriptor, facts: RefCell::default() });
        self.0.watches.borrow_mut().insert(descriptor, Rc::downgrade(&watch));
        if self.watches() > self.0.limit { Err(Errno::NOSPC) } else { Ok(watch) }
    }

    /// Names that collide are only distrusted together. Some directories ignore letter case.
    fn key(&self, name: &[u8]) -> u64 {
        let mut hasher = self.0.names.build_hasher();
        name.iter().for_each(|byte| hasher.write_u8(byte.to_ascii_lowercase()));
        hasher.finish() | 1
    }
}

/// The name of the file whose precompressed sibling `name` would be.
pub fn without_coding(name: &[u8]) -> Option<&[u8]> {
    Coding::ALL.iter().find_map(|coding| name.strip_suffix(coding.suffix().as_bytes()))
}

impl Watch {
    fn break_all(&self) {
        self.facts.take().values().for_each(|fact| self.break_one(fact));
    }

    fn break_one(&self, fact: &Weak<Fact>) {
        if let Some(fact) = fact.upgrade() {
            fact.holds.set(false);
            self.instance.epoch.set(self.instance.epoch.get() + 1);
        }
    }
}

impl Drop for Fact {
    fn drop(&mut self) {
        if self.holds.get() {
            self.watch.facts.borrow_mut().remove(&self.key);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.instance.watches.borrow_mut().remove(&self.descriptor);
        // EINVAL if the file is gone, and the watch with it.
        let _ = inotify::remove_watch(&self.instance.inotify, self.descriptor);
    }
}
