//! Knowing that a directory has no precompressed files at all.
//!
//! Looking for three siblings that are not there is over a third of a cache miss. So a directory
//! that has many misses is read once, off the loop, and watched for such names from then on.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::watch::{Fact, Trail, Watcher, without_coding};
use crate::daemon::reactor::Pool;

/// Directories remembered per worker and site.
const MOST_DIRECTORIES: usize = 1024;
/// Misses in a directory before it is worth reading.
const MISSES: u32 = 64;
/// The least time between two readings of one directory.
const REST: Duration = Duration::from_secs(10);

static READER: LazyLock<Pool> = LazyLock::new(|| Pool::new("survey", 1));

/// One site's directories, by their path inside it.
#[derive(Default)]
pub struct Surveys(HashMap<Box<[u8]>, Directory>);

enum Directory {
    Counting(u32),
    Surveyed(Survey),
}

struct Survey {
    facts: Vec<Rc<Fact>>,
    /// Set once the directory has been read and no such name was found.
    has_none: Arc<OnceLock<()>>,
    begun: Instant,
}

impl Surveys {
    /// Whether the file `name` is known to have no sibling. The watcher must have caught up.
    pub fn rule_out(&self, name: &[u8]) -> bool {
        matches!(self.0.get(directory_of(name)), Some(Directory::Surveyed(survey))
            if survey.has_none.get().is_some() && Fact::all_hold(&survey.facts))
    }

    /// Counts a miss for the file `name`, whose directory is in the kernel's caches.
    pub fn count(&mut self, name: &[u8], watcher: &Watcher, root: &Trail, now: Instant) {
        let path = directory_of(name);
        let Some(directory) = self.0.get_mut(path) else {
            if self.0.len() >= MOST_DIRECTORIES {
                self.0.retain(|_, directory| matches!(directory, Directory::Surveyed(survey) if now - survey.begun < REST));
            }
            if self.0.len() < MOST_DIRECTORIES {
                self.0.insert(path.into(), Directory::Counting(1));
            }
            return;
        };
        match directory {
            Directory::Counting(misses @ ..MISSES) => *misses += 1,
            Directory::Surveyed(survey)
                if now - survey.begun < REST || Fact::all_hold(&survey.facts) => {}
            _ => *directory = Directory::Surveyed(Survey::begin(path, watcher, root.clone(), now)),
        }
    }
}

impl Survey {
    fn begin(path: &[u8], watcher: &Watcher, mut trail: Trail, now: Instant) -> Self {
        let has_none = Arc::<OnceLock<()>>::default();
        if let Ok(real) = watcher.follow_siblings(&mut trail, Path::new(OsStr::from_bytes(path))) {
            let has_none = Arc::clone(&has_none);
            READER.run(move || {
                let is_plain = |entry: std::fs::DirEntry| {
                    without_coding(entry.file_name().as_bytes()).is_none()
                };
                if real
                    .read_dir()
                    .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_plain)))
                {
                    has_none.get_or_init(|| ());
                }
            });
        }
        Self { facts: trail.facts, has_none, begun: now }
    }
}

pub fn directory_of(name: &[u8]) -> &[u8] {
    &name[..memchr::memrchr(b'/', name).unwrap_or(0)]
}
