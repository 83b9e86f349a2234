//! Opening paths so that they stay beneath the root.

mod storage;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat, openat2};
use rustix::io::{Errno, Result};

pub use self::storage::Storage;
use super::glob::Paths;

/// `NONBLOCK` so that a FIFO opens at once, to be refused by its type.
const READ: OFlags =
    OFlags::RDONLY.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
const PLACE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// `RESOLVE_CACHED`, if the kernel has it (Linux 5.12). Without it a loop may wait for metadata.
static CACHED: LazyLock<ResolveFlags> = LazyLock::new(|| {
    let works = openat2(CWD, c"/", PLACE, Mode::empty(), ResolveFlags::CACHED).is_ok();
    if works { ResolveFlags::CACHED } else { ResolveFlags::empty() }
});

/// A served directory. It is named by its path, which is followed anew whenever it may have
/// changed, so swapping a symlink swaps the site.
#[derive(Clone, Debug)]
pub struct Root {
    /// Absolute, with its symlinks unresolved.
    pub path: PathBuf,
    /// Whether symlinks may lead out of it.
    pub open_ended: bool,
    pub fences: Arc<[Fence]>,
    /// The folders beneath it that take uploads, as relative paths.
    pub uploads: Arc<[PathBuf]>,
}

/// The root of a site, whose rules hold for whatever a symlink reaches there.
#[derive(Debug)]
pub struct Fence {
    pub root: PathBuf,
    pub bars_reads: bool,
    pub bars_writes: bool,
    pub holds_uploads: bool,
    /// Around the site's own root, if it has rules by path: its prefix, and the globs of its readers.
    pub rules: Option<(Vec<u8>, Vec<Paths>)>,
}

/// Whether a call may wait for a disk. If not, it fails with EAGAIN where it would have to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    Never,
    /// As `Never`, but the file was read a moment ago. Where the kernel cannot say whether its
    /// pages are cached, as on overlayfs, they are taken to be.
    Warm,
    Wait,
}

/// What a [`Root`] named when it was opened.
#[derive(Debug)]
pub struct OpenRoot {
    root: Root,
    directory: OwnedFd,
    storage: Storage,
    writes: bool,
}

impl Root {
    pub fn open(&self, patience: Patience) -> Result<OpenRoot> {
        let flags = PLACE | OFlags::DIRECTORY;
        let (directory, storage) = if patience == Patience::Wait {
            let directory = openat(CWD, &self.path, flags, Mode::empty())?;
            let storage = Storage::learn(&directory);
            (directory, storage)
        } else {
            let directory =
                openat2(CWD, &self.path, flags, Mode::empty(), *CACHED).map_err(undecided)?;
            let storage = Storage::recall(&directory).filter(|storage| storage.is_local());
            (directory, storage.ok_or(Errno::AGAIN)?)
        };
        Ok(OpenRoot { root: self.clone(), directory, storage, writes: false })
    }

    /// For changing what is beneath it. Blocks.
    pub fn open_to_write(&self) -> Result<OpenRoot> {
        Ok(OpenRoot { writes: true, ..self.open(Patience::Wait)? })
    }
}

impl OpenRoot {
    /// Opens a file or directory for reading. `path` is relative, and has no `..`.
    pub fn open(&self, path: &[u8], patience: Patience) -> Result<(OwnedFd, Storage)> {
        let path = if path.is_empty() { b"." } else { path };
        if patience != Patience::Wait {
            return self.open_now(path).map_err(undecided);
        }
        let file = self.open_as(path, READ)?;
        let storage = Storage::learn(&file);
        Ok((file, storage))
    }

    /// Whether `path` is a directory on the root's own mount that can be reached without waiting.
    pub fn is_at_hand(&self, path: &[u8]) -> bool {
        let how = *CACHED | ResolveFlags::NO_XDEV;
        path.is_empty() || self.resolve(path, PLACE | OFlags::DIRECTORY, how).is_ok()
    }

    /// As [`open`](Self::open), but only on the root's own mount, and by the quick way. Blocks.
    pub fn open_nearby(&self, path: &[u8]) -> Result<(OwnedFd, Storage)> {
        Ok((self.resolve(path, READ, ResolveFlags::NO_XDEV)?, self.storage))
    }

    /// Opens a directory to list or change. Blocks.
    pub fn directory(&self, path: &[u8]) -> Result<OwnedFd> {
        self.open_as(if path.is_empty() { b"." } else { path }, READ | OFlags::DIRECTORY)
    }

    /// The status of what `path` leads to, without opening it. Blocks.
    pub fn status(&self, path: &[u8]) -> Result<rustix::fs::Stat> {
        rustix::fs::fstat(self.open_as(if path.is_empty() { b"." } else { path }, PLACE)?)
    }

    /// The status of a path that was resolved a moment ago, and is still in the kernel's caches.
    /// It is not kept beneath the root, so it is only good for comparing.
    pub fn glance(&self, path: &[u8]) -> Result<rustix::fs::Stat> {
        rustix::fs::statat(&self.directory, path, rustix::fs::AtFlags::STATX_DONT_SYNC)
    }

    /// Whether the file that was just opened at `path` lies where clients can write.
    pub fn holds_upload(&self, path: &[u8], patience: Patience) -> bool {
        let (path, root) = (Path::new(OsStr::from_bytes(path)), &self.root);
        // With fences, only a lookup that may wait follows a symlink.
        let by_link = || {
            let mut fences = root.fences.iter().filter(|fence| fence.holds_uploads).peekable();
            let target = fences.peek().and_then(|_| root.path.join(path).canonicalize().ok());
            target.is_some_and(|target| fences.any(|fence| fence.holds(&target)))
        };
        root.uploads.iter().any(|folder| path.starts_with(folder))
            || (patience == Patience::Wait && by_link())
    }

    /// Whether `path` leads through a symlink in a site with rules by path, so that what it holds may
    /// be under other rules than its names say. Blocks.
    pub fn is_ruled_by_another_name(&self, path: &[u8]) -> bool {
        let path = OsStr::from_bytes(path);
        self.rules().is_some()
            && self.root.path.canonicalize().map(|root| root.join(path)).ok()
                != self.root.path.join(path).canonicalize().ok()
    }

    fn rules(&self) -> Option<&(Vec<u8>, Vec<Paths>)> {
        self.root.fences.iter().find_map(|fence| fence.rules.as_ref())
    }

    /// Whether a symlink gives `target` a name that other rules cover.
    fn changes_rules(&self, root: &Path, named: &Path, target: &Path) -> bool {
        let Some((prefix, globs)) = self.rules() else { return false };
        let url = |path: &Path| {
            Some([prefix, path.strip_prefix(root).ok()?.as_os_str().as_bytes()].join(&b'/'))
        };
        match url(named).zip(url(target)) {
            Some((named, target)) => globs.iter().any(|it| it.cover(&named) != it.cover(&target)),
            // It may have stepped out into the enclosing site, which these rules came from.
            None => self.root.fences.iter().any(|fence| fence.bars_reads && fence.holds(target)),
        }
    }

    fn open_now(&self, path: &[u8]) -> Result<(OwnedFd, Storage)> {
        // tmpfs keeps no record of missing names, so there `CACHED` could never say "no such file".
        let cached =
            |storage| if storage == Storage::Memory { ResolveFlags::empty() } else { *CACHED };
        match self.resolve(path, READ, cached(self.storage) | ResolveFlags::NO_XDEV) {
            // With `CACHED`, crossing a mount gives EAGAIN too.
            Err(Errno::XDEV | Errno::AGAIN) => {}
            opened => return Ok((opened?, self.storage)),
        }
        // Perhaps another mount. A real open would wait for a remote server even if the path is cached.
        let local = |path, how| {
            let storage = Storage::recall(self.resolve(path, PLACE, how)?);
            storage.filter(|storage| storage.is_local()).ok_or(Errno::AGAIN)
        };
        let storage = match (local(path, *CACHED), memchr::memrchr(b'/', path)) {
            (Err(Errno::AGAIN), Some(slash)) => {
                local(path, cached(local(&path[..slash], *CACHED)?))?
            }
            (storage, _) => storage?,
        };
        Ok((self.resolve(path, READ, cached(storage))?, storage))
    }

    fn open_as(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        match self.resolve(path, flags, ResolveFlags::empty()) {
            Err(errno) if undecided(errno) == Errno::AGAIN => self.open_stepwise(path, flags),
            opened => opened,
        }
    }

    fn resolve(&self, path: &[u8], flags: OFlags, mut how: ResolveFlags) -> Result<OwnedFd> {
        how.set(ResolveFlags::BENEATH, !self.root.open_ended);
        how.set(ResolveFlags::NO_SYMLINKS, !self.root.fences.is_empty());
        match openat2(
            &self.directory,
            path,
            flags,
            Mode::empty(),
            how | ResolveFlags::NO_MAGICLINKS,
        ) {
            // The slower way looks at where the link leads.
            Err(Errno::LOOP) if !self.root.fences.is_empty() => Err(Errno::XDEV),
            opened => opened,
        }
    }

    /// For a kernel without `openat2`, and for symlinks that are absolute or step outside but end
    /// beneath the root, which it refuses, or that may cross a fence. The real path is worked out
    /// and then walked without following links, so a link swapped in meanwhile leads nowhere.
    fn open_stepwise(&self, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
        if self.root.open_ended && self.root.fences.is_empty() {
            return openat(&self.directory, path, flags, Mode::empty());
        }
        let real = |path: &Path| path.canonicalize().map_err(errno_of);
        let root = real(&self.root.path)?;
        // Whatever the reason, a link that leads outside must not tell what is there.
        let named = root.join(OsStr::from_bytes(path));
        let target = real(&named)
            .map_err(|errno| if errno == Errno::NAMETOOLONG { errno } else { Errno::NOENT })?;
        let is_barred =
            |fence: &Fence| if self.writes { fence.bars_writes } else { fence.bars_reads };
        // A fence that the path is inside of by name was not crossed by a link.
        let is_crossed = |fence: &&Fence| fence.holds(&target) && !fence.holds(&named);
        if self.root.fences.iter().filter(is_crossed).any(is_barred) {
            return Err(Errno::XDEV);
        }
        // A write may make or move any name in its directory, so no one path can vouch for that.
        let is_written_in =
            self.writes && flags.contains(OFlags::DIRECTORY) && self.rules().is_some();
        if target != named && (is_written_in || self.changes_rules(&root, &named, &target)) {
            return Err(Errno::XDEV);
        }
        let inside = match target.strip_prefix(&root) {
            Err(_) if self.root.open_ended => &target,
            inside => inside.map_err(|_| Errno::XDEV)?,
        };
        let step = |from: BorrowedFd<'_>, name, flags| {
            openat(from, name, flags | OFlags::NOFOLLOW, Mode::empty())
        };
        let mut directory = step(self.directory.as_fd(), OsStr::new("."), PLACE)?;
        for name in inside.parent().into_iter().flatten() {
            directory = step(directory.as_fd(), name, PLACE | OFlags::DIRECTORY)?;
        }
        step(directory.as_fd(), inside.file_name().unwrap_or(OsStr::new(".")), flags)
    }
}

impl Fence {
    /// Blocks.
    fn holds(&self, path: &Path) -> bool {
        self.root.canonicalize().is_ok_and(|root| path.starts_with(root))
    }
}

/// Turns the errors that say nothing about the file into EAGAIN: a slower way must decide.
/// Seccomp filters refuse `openat2` with ENOSYS or EPERM.
fn undecided(errno: Errno) -> Errno {
    if matches!(errno, Errno::XDEV | Errno::NOSYS | Errno::PERM) { Errno::AGAIN } else { errno }
}

pub fn errno_of(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}
