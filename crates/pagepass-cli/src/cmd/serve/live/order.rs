//! Which of two overlapping uploads to one name stays.
//!
//! An encoder puts each new manifest on a new connection and waits for no response, so the older may
//! be the last to be synced. The one that began last stays, as if they had come one after the other.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use quick_cache::sync::Cache;

use crate::cmd::serve::site::Site;

static NEXT: AtomicU64 = AtomicU64::new(1);
/// The newest ticket that was stored under each of the latest names.
static STORED: LazyLock<Cache<blake3::Hash, u64>> = LazyLock::new(|| Cache::new(10_000));

/// Call it on the loop that has read a PUT's head, before threads can reorder it.
pub fn take_ticket() -> u64 {
    NEXT.fetch_add(1, Relaxed)
}

/// One upload's place among those to its name. Use it under the lock of names.
pub struct Turn {
    name: blake3::Hash,
    ticket: u64,
}

impl Turn {
    /// `None` unless the site is live.
    pub fn new(site: &Site, path: &[u8], ticket: u64) -> Option<Self> {
        let name = || blake3::hash(&[site.name.as_bytes(), b"\0", path].concat());
        site.live.as_ref().map(|_| Self { name: name(), ticket })
    }

    pub fn is_overtaken(&self) -> bool {
        STORED.get(&self.name).is_some_and(|stored| stored > self.ticket)
    }

    pub fn note_stored(&self) {
        STORED.insert(self.name, self.ticket);
    }
}
