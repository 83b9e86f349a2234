//! What tells one version of a file from another.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pagepass_http::coding::Coding;
use rustix::fs::Stat;

use crate::base::machine::unix_time;

/// What ETags are made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EtagSource {
    /// The file's inode, size and both times, which no change leaves the same
    #[default]
    Inode,
    /// Its size and modification time, which copies on other machines can share
    Mtime,
}

/// For the whole process, so that a tag that one site gave is known to another that takes uploads.
static IS_PORTABLE: AtomicBool = AtomicBool::new(false);

impl EtagSource {
    /// Call it before any file is served.
    pub fn choose(self) {
        IS_PORTABLE.store(self == Self::Mtime, Relaxed);
    }
}

/// One version of one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity {
    pub size: u64,
    pub modified: (i64, u32),
    /// Unlike the mtime it cannot be set, so a file swapped for a look-alike still differs.
    changed: (i64, u32),
    inode: u64,
}

impl Identity {
    // The fields' types differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    pub fn of(status: &Stat) -> Self {
        Self {
            size: status.st_size as u64,
            modified: (status.st_mtime as i64, status.st_mtime_nsec as u32),
            changed: (status.st_ctime as i64, status.st_ctime_nsec as u32),
            inode: status.st_ino as u64,
        }
    }

    /// A hash, so that it gives no inode number away. Clients store it, so it must never change.
    pub fn etag(&self, coding: Option<Coding>) -> [u8; 18] {
        let nanos = |(seconds, nanos): (i64, u32)| {
            (seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(nanos.into())
        };
        let coding = coding.map_or(0, |coding| coding as u64 + 1);
        let [inode, changed] =
            if IS_PORTABLE.load(Relaxed) { [0, 0] } else { [self.inode, nanos(self.changed)] };
        let words = [inode, self.size, nanos(self.modified), changed, coding];
        // Each step is a bijection, so versions that differ in one word never share a tag.
        let hash = words.into_iter().fold(0_u64, |hash, word| {
            let mixed = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            mixed ^ mixed >> 32
        });
        std::array::from_fn(|at| match at {
            0 | 17 => b'"',
            _ => b"0123456789abcdef"[(hash >> (4 * (16 - at))) as usize & 15],
        })
    }

    /// Whether the file changed so lately that a write may be under way, or may come and leave its
    /// times as they are.
    pub fn is_new(&self) -> bool {
        self.modified.0.abs_diff(unix_time() as i64) <= 2
    }

    /// For `Last-Modified`, which may not lie in the future (RFC 9110, 8.8.2.1).
    pub fn last_modified(&self) -> u64 {
        u64::try_from(self.modified.0).unwrap_or(0).min(unix_time())
    }
}

impl From<&std::fs::Metadata> for Identity {
    fn from(metadata: &std::fs::Metadata) -> Self {
        Self {
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
            changed: (metadata.ctime(), metadata.ctime_nsec() as u32),
            inode: metadata.ino(),
        }
    }
}
