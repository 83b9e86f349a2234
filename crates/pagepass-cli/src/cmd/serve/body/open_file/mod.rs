//! A file that is being sent, and the checks that go before each piece of it.

mod joined;
mod snapshot;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use pagepass::guard::{Guard, Next, Tail, Version};
use pagepass::internal::{QueuedFile, page_cache};
use rustix::fs::{Advice, AtFlags, StatxFlags, fadvise, statx};
use rustix::time::{ClockId, clock_gettime};

use self::joined::Joined;
use self::snapshot::Demand;
pub use self::snapshot::sweep_snapshots;
use super::Identity;
use crate::cmd::serve::root::Storage;
use crate::daemon::reactor::Pool;

/// How far ahead the page cache is probed, and how much one job loads.
const STRETCH: u64 = 2 << 20;
/// How much one job reads from FUSE. The connection holds it until it is sent.
const FUSE_READ: u64 = 512 << 10;
/// How long pages that were seen in the cache are taken to be there still.
const TRUST: Duration = Duration::from_secs(1);

/// Drops a value on another thread, where closing it may wait for a remote server or free a deleted
/// file's blocks.
pub fn dispose(value: impl Send + 'static) {
    static CLOSER: LazyLock<Pool> = LazyLock::new(|| Pool::new("close", 8));
    CLOSER.run(move || drop(value));
}

/// Shared by the cache and every transfer, so that eviction never cuts one.
pub struct OpenFile {
    /// `None` only while dropping.
    file: Option<OwnedFd>,
    storage: Storage,
    identity: Identity,
    /// Taken for the first guarded transfer. `None` if the file had changed by then.
    version: OnceLock<Option<Arc<Version>>>,
    demand: Demand,
    /// Only a snapshot has one.
    joined: Option<Box<Mutex<Joined>>>,
    /// It is written while it is sent, so `identity` has no size.
    grows: bool,
    is_withdrawn: AtomicBool,
    /// Seldom contended: most files belong to one worker, and only visit the pool.
    seen: Mutex<Seen>,
}

#[derive(Debug, Default)]
struct Seen {
    /// Ranges lately found in the page cache; several, for readers at different offsets.
    spans: [Span; 8],
    /// When the file was last found unchanged.
    checked: Duration,
    rewritten: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Span {
    start: u64,
    end: u64,
    until: Duration,
}

/// What [`OpenFile::fetch`] did.
pub enum Fetched {
    /// The first bytes are in the page cache now.
    Loaded,
    /// These are the first bytes.
    Read(Arc<[u8]>),
}

impl OpenFile {
    pub fn new(file: OwnedFd, storage: Storage, identity: Identity) -> Self {
        if identity.size > STRETCH {
            // Doubles the kernel's read-ahead. Only advice.
            let _ = fadvise(&file, 0, None, Advice::Sequential);
        }
        Self {
            file: Some(file),
            storage,
            identity,
            version: OnceLock::new(),
            demand: Demand::default(),
            joined: None,
            grows: false,
            is_withdrawn: AtomicBool::new(false),
            seen: Mutex::default(),
        }
    }

    /// A file that we are writing ourselves, which therefore needs no guard. Blocks.
    pub fn growing(file: OwnedFd) -> io::Result<Self> {
        let (storage, mut identity) =
            (Storage::learn(&file), Identity::of(&rustix::fs::fstat(&file)?));
        identity.size = 0;
        let mut file = Self::new(file, storage, identity);
        file.grows = true;
        Ok(file)
    }

    /// It has left a stream's window. Whoever still has it queued is cut, which frees its blocks.
    pub fn withdraw(&self) {
        self.is_withdrawn.store(true, Relaxed);
    }

    /// Why such a reader is cut.
    pub fn withdrawn() -> io::Error {
        io::Error::other("a reader fell out of a stream's window")
    }

    pub fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Relaxed)
    }

    pub fn size(&self) -> u64 {
        self.identity.size
    }

    /// The version that was opened, or a longer one if the file is growing. Blocks if it is remote.
    pub(super) fn version(&self) -> io::Result<Arc<Version>> {
        let version = self.version.get_or_init(|| {
            let version = Version::of(self).ok()?;
            let found = Identity::from(version.metadata());
            (found == self.identity || (version.is_live() && found.size > self.size()))
                .then(|| version.into())
        });
        version.clone().ok_or_else(changed)
    }

    /// Whether the file is still as it was opened. Blocks if it is remote.
    pub(super) fn is_unchanged(&self) -> io::Result<bool> {
        Ok(Identity::of(&rustix::fs::fstat(self)?) == self.identity)
    }

    /// The same, for a file that a guard lets grow.
    pub(super) fn is_unchanged_if_live(&self) -> io::Result<bool> {
        let is_live =
            self.version.get().and_then(Option::as_ref).is_some_and(|version| version.is_live());
        Ok(!is_live || self.is_unchanged()?)
    }

    /// Makes the start of a range [available](QueuedFile::available). Blocks.
    pub fn fetch(&self, offset: u64, len: u64) -> io::Result<Fetched> {
        if self.storage == Storage::Fuse {
            let mut bytes = vec![0; len.min(FUSE_READ) as usize];
            return match rustix::io::pread(self, &mut bytes, offset)? {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                count => Ok(Fetched::Read(bytes[..count].into())),
            };
        }
        self.load(offset, len).map(|()| Fetched::Loaded)
    }

    /// Brings the start of a range into the page cache, and asks for what follows. Blocks.
    fn load(&self, offset: u64, len: u64) -> io::Result<()> {
        let loaded = len.min(STRETCH);
        page_cache::load_ahead(self, offset, loaded, len - loaded)?;
        if self.storage == Storage::Remote {
            // NFS reads zeros past the end of a file that another machine has cut, until it next
            // asks for the size. So ask now.
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
            if statx(self, c"", flags, StatxFlags::SIZE)?.stx_size < self.size() {
                return Err(changed());
            }
        }
        self.seen().remember(offset, offset + loaded, now());
        Ok(())
    }

    /// All the bytes of the version that was opened; an error if it has changed since. Blocks.
    pub fn read_whole(&self) -> io::Result<Vec<u8>> {
        let mut guard = Guard::new(self.version()?, Some(0..self.size()), Tail::ALL);
        let mut bytes = Vec::with_capacity(self.size() as usize);
        loop {
            match guard.next(self)? {
                Next::Write(chunk) => bytes.extend_from_slice(&chunk),
                Next::Sleep(time) => std::thread::sleep(time),
                _ => return if self.is_unchanged()? { Ok(bytes) } else { Err(changed()) },
            }
        }
    }

    /// Whether a transfer has found the file changed under it.
    pub fn is_rewritten(&self) -> bool {
        self.seen().rewritten || matches!(self.version.get(), Some(None))
    }

    /// Ends a transfer as soon as it is known that its guard will fail it.
    pub fn check(&self) -> io::Result<()> {
        if self.is_withdrawn() {
            return Err(Self::withdrawn());
        }
        let (mut seen, now) = (self.seen(), now());
        // The clock is coarse, so this is one look every few milliseconds.
        if let Some(Some(version)) = self.version.get()
            && std::mem::replace(&mut seen.checked, now) != now
        {
            seen.rewritten |= version.glance(self).is_err();
        }
        if seen.rewritten { Err(changed()) } else { Ok(()) }
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl QueuedFile for OpenFile {
    fn available(&self, offset: u64, len: u64) -> io::Result<u64> {
        if self.storage == Storage::Memory {
            return Ok(len);
        }
        let (mut seen, now) = (self.seen(), now());
        let holds = |span: &&Span| now < span.until && (span.start..span.end).contains(&offset);
        let known = match (self.storage, seen.spans.iter().find(holds)) {
            (Storage::Fuse, _) => 0,
            (_, Some(span)) => span.end - offset,
            // Only `load` can vouch for these pages.
            (Storage::Remote, None) => 0,
            (_, None) => {
                let ahead = self.identity.size.saturating_sub(offset).max(len).min(STRETCH);
                let cached = |&len: &u64| page_cache::is_cached(self, offset, len) == Some(true);
                let found = [ahead, len.min(ahead)].into_iter().find(cached).unwrap_or(0);
                seen.remember(offset, offset + found, now);
                found
            }
        };
        Ok(known.min(len))
    }
}

impl Seen {
    fn remember(&mut self, start: u64, end: u64, now: Duration) {
        // Joined spans keep the earlier expiry, so each must have a while to go.
        let joins = |span: &&mut Span| {
            span.until > now + TRUST / 2 && span.start <= end && start <= span.end
        };
        if let Some(span) = self.spans.iter_mut().find(joins) {
            (span.start, span.end) = (span.start.min(start), span.end.max(end));
        } else if let Some(oldest) = self.spans.iter_mut().min_by_key(|span| span.until) {
            *oldest = Span { start, end, until: now + TRUST };
        }
    }
}

impl AsFd for OpenFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_ref().expect("present until drop").as_fd()
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        let deleted = || rustix::fs::fstat(&*self).is_ok_and(|status| status.st_nlink == 0);
        if !self.storage.is_local() || ((self.grows || self.identity.size > STRETCH) && deleted()) {
            dispose(self.file.take());
        }
    }
}

fn changed() -> io::Error {
    io::Error::other("a file changed during the transfer")
}

fn now() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}
