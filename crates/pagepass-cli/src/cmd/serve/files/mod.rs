//! From a URL path to a file: opening beneath the root, and the cache that spares doing so.

mod cache;
mod cold;
pub mod compressed;
pub mod directory;
mod document;
mod refusal;
mod siblings;
mod variant;
mod watch;

pub use cache::{Cache, CacheLimits};
pub use cold::Cold;
pub use document::{Document, Node, is_absence, push_confinement, status_of};
pub use variant::Variant;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::halt::{Lane, WouldBlock};
use super::root::Patience;
use super::site::Site;

/// How long a request waits for a descriptor to come free before it gets a 503.
const DESCRIPTOR_WAIT: Duration = Duration::from_secs(10);

/// The handler's view of the file system.
pub enum Files<'a> {
    Cached(&'a mut Cache, Instant),
    Blocking(Lane),
}

impl Files<'_> {
    /// Passes if this lane may do the work of `lane`.
    pub fn need(&self, lane: Lane) -> Result<(), WouldBlock> {
        match self {
            Self::Blocking(own) if *own >= lane => Ok(()),
            _ => Err(WouldBlock(lane)),
        }
    }

    pub fn patience(&self) -> Patience {
        if self.need(Lane::Disk).is_ok() { Patience::Wait } else { Patience::Never }
    }

    /// What is at `path`, a decoded URL path inside `site`. `cold` carries a lookup from a loop to
    /// [`Lane::Batch`].
    pub fn find(
        &mut self,
        site: &Arc<Site>,
        path: &[u8],
        cold: &mut Option<Box<Cold>>,
    ) -> Result<Node, WouldBlock> {
        match self {
            Self::Cached(cache, now) => cache.find(site, path, *now, cold),
            Self::Blocking(Lane::Batch) => {
                cold.take().and_then(|cold| cold.found(site, path)).ok_or(WouldBlock(Lane::Disk))
            }
            Self::Blocking(Lane::Login) => Err(WouldBlock(Lane::Disk)),
            Self::Blocking(_) => {
                let found = with_descriptors(|| {
                    Node::find(&site.root.open(Patience::Wait)?, site, path, Patience::Wait)
                });
                Ok(found.unwrap_or_else(|errno| Node::Absent(status_of(errno))))
            }
        }
    }
}

/// Repeats `open` while descriptors are short. Blocks.
pub fn with_descriptors<T>(mut open: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    let start = Instant::now();
    loop {
        match open() {
            Err(Errno::MFILE | Errno::NFILE) if start.elapsed() < DESCRIPTOR_WAIT => {
                std::thread::sleep(Duration::from_millis(20));
            }
            result => return result,
        }
    }
}
