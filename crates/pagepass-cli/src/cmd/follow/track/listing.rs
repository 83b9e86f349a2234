//! The directories in which rotated files are looked up.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::file::{self, is_absent};
use super::names::{SEPARATORS, split_extension};

/// File times tick in steps of up to 10 ms, so a directory that changed more recently than this
/// can change again without showing it.
const TICK_NANOS: u64 = 20_000_000;

/// The names in a directory, sorted, with their inode numbers.
#[derive(Debug, Default)]
pub struct Listing {
    entries: Vec<(OsString, u64)>,
    /// When the directory had last changed.
    stamp: Option<u64>,
    is_reusable: bool,
}

impl Listing {
    pub fn contains(&self, name: &OsStr) -> bool {
        self.entries.binary_search_by(|(entry, _)| entry.as_os_str().cmp(name)).is_ok()
    }

    pub fn with_inode(&self, inode: u64) -> impl Iterator<Item = &OsStr> {
        self.entries.iter().filter(move |entry| entry.1 == inode).map(|entry| &*entry.0)
    }

    /// For `app.log`, the other entries that start with `app.`, `app-` or `app_`.
    pub fn related<'a>(&'a self, name: &'a OsStr) -> impl Iterator<Item = &'a (OsString, u64)> {
        let (stem, _) = split_extension(name.as_bytes());
        SEPARATORS.iter().flat_map(move |&separator| {
            let prefix = [stem, &[separator]].concat();
            let first = self.entries.partition_point(|entry| entry.0.as_bytes() < &prefix[..]);
            self.entries[first..]
                .iter()
                .take_while(move |entry| entry.0.as_bytes().starts_with(&prefix))
                .filter(move |entry| entry.0 != name)
        })
    }
}

/// Keeps listings, so that thousands of files in one directory do not each read it.
#[derive(Debug, Default)]
pub struct Listings(HashMap<PathBuf, Arc<Listing>>);

impl Listings {
    /// A directory that is missing or closed to us is empty.
    pub fn get(&mut self, directory: &Path) -> io::Result<Arc<Listing>> {
        let (now, stamp) = (file::nanos(SystemTime::now()), stamp(directory));
        let known = self.0.get(directory).filter(|known| known.is_reusable && known.stamp == stamp);
        if let Some(known) = known {
            return Ok(Arc::clone(known));
        }
        let mut entries = Vec::new();
        match directory.read_dir() {
            Ok(found) => entries.extend(found.flatten().map(|e| (e.file_name(), e.ino()))),
            Err(e) if is_absent(&e) || e.kind() == io::ErrorKind::PermissionDenied => {}
            Err(error) => return Err(error),
        }
        entries.sort_unstable();
        // A stamp in whole seconds comes from a file system that ticks in seconds.
        let tick = |stamp| if stamp % 1_000_000_000 == 0 { 2_000_000_000 } else { TICK_NANOS };
        let is_reusable = stamp.is_some_and(|stamp| now > stamp + tick(stamp));
        let listing = Arc::new(Listing { entries, stamp, is_reusable });
        self.0.insert(directory.to_owned(), Arc::clone(&listing));
        Ok(listing)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

fn stamp(directory: &Path) -> Option<u64> {
    directory.metadata().ok().as_ref().map(file::modified)
}
