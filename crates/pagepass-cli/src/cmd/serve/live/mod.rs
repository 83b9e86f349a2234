//! Files that are read while they grow: uploads as they arrive, and files that others append to.

mod feed;
mod feeds;
mod mark;
mod order;
mod reader;
mod watch;
mod watcher;

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagepass_http::Status;
use rustix::fs::{FileType, fstat};

pub use self::feed::{Feed, Form};
pub use self::feeds::{Broadcast, arriving, cut_back, sweep};
pub use self::order::{Turn, take_ticket};
pub use self::reader::Reader;
use super::body::Queue;
use super::files::with_descriptors;
use super::halt::Halt;
use super::root::Patience;
use super::site::Site;
use crate::fs::growing::Growing;

/// The most that one reader holds of a source whose bytes must be copied.
const COPY: u64 = 128 << 10;
const STOPPING: &str = "the server is stopping";

/// What a [`Reader`] reads.
pub trait Source: Send + Sync {
    /// How far it has got, and how it has ended.
    fn progress(&self) -> &Arc<Growing<()>>;

    /// Queues the start of a published range, and returns its length. `None` if that would wait.
    fn read(&self, range: Range<u64>, out: &mut Queue, _: Patience) -> io::Result<Option<u64>>;

    /// The last check before a reader is told that it has everything. Never waits.
    fn confirm(&self) -> io::Result<()> {
        Ok(())
    }

    fn extent(&self) -> Extent;

    /// The entity tag with which a reader may come back.
    fn tag(&self) -> String;

    /// Whether a reader that was given `tag` can go on here at `offset`. Only an upload that is
    /// arriving answers without blocking.
    fn continues(&self, tag: &[u8], offset: u64) -> bool;
}

/// The offsets of a source at one moment.
pub struct Extent {
    /// The first byte that is still there.
    pub oldest: u64,
    /// Where to begin without being overtaken at once by the window's edge.
    pub start: u64,
    pub end: u64,
}

pub struct Opened {
    pub source: Arc<dyn Source>,
    /// Whether clients could have written it.
    pub is_upload: bool,
}

/// The regular file at a URL path, to be followed. `None` if there is none that opens. Blocks.
pub fn open(site: &Site, path: &[u8]) -> Result<Option<Opened>, Halt> {
    let opened = with_descriptors(|| {
        let root = site.root.open(Patience::Wait)?;
        let (file, storage) = root.open(site.inside(path), Patience::Wait)?;
        Ok((fstat(&file)?, file, storage, root.holds_upload(site.inside(path), Patience::Wait)))
    });
    let Ok((status, file, storage, is_upload)) = opened else { return Ok(None) };
    if !FileType::from_raw_mode(status.st_mode).is_file() {
        return Ok(None);
    }
    let source: io::Result<Arc<dyn Source>> = match feeds::finished_as(&status) {
        Some(id) => Feed::finished(id, file, &status).map(|feed| feed as _),
        None => watcher::join(site, path, (file, storage), &status)?.map(|watch| watch as _),
    };
    match source {
        Ok(source) => Ok(Some(Opened { source, is_upload })),
        Err(error) if error.raw_os_error().is_some() => {
            Err(Halt::Refuse(Status::INTERNAL_SERVER_ERROR, "the file cannot be read"))
        }
        Err(_) => {
            Err(Halt::Refuse(Status::SERVICE_UNAVAILABLE, "the file is being rewritten; try again"))
        }
    }
}

/// Cuts whatever has no end of its own, so that a drain does not wait for it.
pub fn drain() {
    feeds::drain();
    watcher::drain();
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A copy of `range`. An error if the file ends before it does. Blocks.
fn copy(file: impl AsFd, range: Range<u64>) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; (range.end - range.start) as usize], 0);
    while filled < bytes.len() {
        match rustix::io::pread(&file, &mut bytes[filled..], range.start + filled as u64)? {
            0 => return Err(io::Error::other("a followed file was truncated")),
            count => filled += count,
        }
    }
    Ok(bytes)
}
