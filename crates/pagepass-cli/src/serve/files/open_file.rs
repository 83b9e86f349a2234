//! A file that is being sent, and the checks that go before each piece of it.

use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pagepass::{QueuedFile, page_cache};
use rustix::fs::{Advice, AtFlags, StatxFlags, fadvise, statx};
use rustix::time::{ClockId, clock_gettime};

use super::storage::Storage;
use super::variant::Identity;
use crate::reactor::Pool;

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
#[derive(Debug)]
pub struct OpenFile {
    /// `None` only while dropping.
    file: Option<OwnedFd>,
    storage: Storage,
    identity: Identity,
    /// Never contended: a file belongs to one worker, and only visits the pool.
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
        Self { file: Some(file), storage, identity, seen: Mutex::default() }
    }

    /// Makes the start of a range [available](QueuedFile::available). Blocks.
    pub fn fetch(&self, offset: u64, len: u64) -> io::Result<Fetched> {
        if self.storage == Storage::Fuse {
            let mut bytes = vec![0; len.min(FUSE_READ) as usize];
            return match rustix::io::pread(self, &mut bytes, offset)? {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                count => self
                    .check(&mut self.seen(), now())
                    .map(|()| Fetched::Read(bytes[..count].into())),
            };
        }
        self.load(offset, len).map(|()| Fetched::Loaded)
    }

    /// Brings the start of a range into the page cache, and asks for what follows. Blocks.
    pub fn load(&self, offset: u64, len: u64) -> io::Result<()> {
        let loaded = len.min(STRETCH);
        page_cache::load(self, offset, loaded)?;
        if self.storage == Storage::Remote {
            // NFS reads zeros past the end of a file that another machine has cut, until it next
            // asks for the size. So ask now, and let the next `check` see the answer.
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
            statx(self, c"", flags, StatxFlags::MTIME | StatxFlags::SIZE)?;
            self.seen().checked = Duration::ZERO;
        }
        if let Some(ahead) = NonZeroU64::new((len - loaded).min(2 * STRETCH)) {
            let _ = fadvise(self, offset + loaded, Some(ahead), Advice::WillNeed);
        }
        self.seen().remember(offset, offset + loaded, now());
        Ok(())
    }

    /// All the bytes of the version that was opened; an error if it has changed since. Blocks.
    pub fn read_whole(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.identity.size as usize];
        File::from(self.as_fd().try_clone_to_owned()?).read_exact_at(&mut bytes, 0)?;
        let unchanged = Identity::of(&rustix::fs::fstat(self)?) == self.identity;
        if unchanged { Ok(bytes) } else { Err(io::Error::other("the file changed")) }
    }

    /// Whether a transfer has found the file changed under it.
    pub(super) fn is_rewritten(&self) -> bool {
        self.seen().rewritten
    }

    /// Fails once the file has been written without growing: a client would get a mix of two
    /// versions under one ETag. Growth is taken for appending, which leaves the range as it was.
    fn check(&self, seen: &mut Seen, now: Duration) -> io::Result<()> {
        // The clock is coarse, so this is one call every few milliseconds.
        if std::mem::replace(&mut seen.checked, now) != now {
            let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
            seen.rewritten |= statx(self, c"", flags, StatxFlags::MTIME | StatxFlags::SIZE)
                .is_ok_and(|status| {
                    let modified = (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec);
                    modified != self.identity.modified && status.stx_size <= self.identity.size
                });
        }
        if seen.rewritten { Err(io::Error::other("the file was rewritten")) } else { Ok(()) }
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl QueuedFile for OpenFile {
    fn available(&self, offset: u64, len: u64) -> io::Result<u64> {
        let (mut seen, now) = (self.seen(), now());
        self.check(&mut seen, now)?;
        let holds = |span: &&Span| now < span.until && (span.start..span.end).contains(&offset);
        let known = match (self.storage, seen.spans.iter().find(holds)) {
            (Storage::Memory, _) => len,
            (Storage::Fuse, _) => 0,
            (_, Some(span)) => span.end - offset,
            // Only `load` can vouch for these pages.
            (Storage::Remote, None) => 0,
            (_, None) => {
                let ahead = self.identity.size.saturating_sub(offset).min(STRETCH);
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
        if !self.storage.is_local() || (self.identity.size > STRETCH && deleted()) {
            dispose(self.file.take());
        }
    }
}

fn now() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}
