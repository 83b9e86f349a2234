//! The names that rotation gives to a log, and the directories in which they are looked up.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::file::{self, is_absent};

/// File times tick in steps of up to 10 ms, so a directory that changed more recently than this
/// can change again without showing it.
const TICK_NANOS: u64 = 20_000_000;

const COMPRESSED: [&str; 6] = [".gz", ".xz", ".zst", ".bz2", ".lz4", ".zip"];

/// Sorts the older first: higher numbers, and earlier dates.
pub type Age = (Reverse<u32>, Vec<u8>);

/// A name such as `app.log.1`, `app.log-20250131` or `app.log.2.gz`, taken apart.
#[derive(Debug, PartialEq, Eq)]
pub struct Rotated<'a> {
    pub base: &'a OsStr,
    pub age: Age,
    pub compression: Option<&'static str>,
}

impl<'a> Rotated<'a> {
    /// A number has up to three digits and a date at least eight, which leaves out process ids.
    pub fn parse(name: &'a OsStr) -> Option<Self> {
        let name = name.as_bytes();
        let compression = COMPRESSED.into_iter().find(|end| name.ends_with(end.as_bytes()));
        let name = &name[..name.len() - compression.map_or(0, str::len)];
        (1..name.len()).find_map(|at| {
            let (base, separator, suffix) = (&name[..at], name[at], &name[at + 1..]);
            let digits = suffix.iter().filter(|byte| byte.is_ascii_digit()).count();
            let age = if separator == b'.' && digits == suffix.len() && (1..=3).contains(&digits) {
                (Reverse(str::from_utf8(suffix).ok()?.parse().ok()?), Vec::new())
            } else if b".-_".contains(&separator) && digits >= 8 && is_date(suffix) {
                (Reverse(0), suffix.to_vec())
            } else {
                return None;
            };
            Some(Self { base: OsStr::from_bytes(base), age, compression })
        })
    }
}

/// A year or a Unix time, and then anything that a time can be written with.
fn is_date(text: &[u8]) -> bool {
    let is_year = matches!(text, [b'1' | b'2', b'0'..=b'9', b'0'..=b'9', b'0'..=b'9', ..]);
    is_year && text.iter().all(|byte| byte.is_ascii_digit() || b"-_.:TZ".contains(byte))
}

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
        let stem = Path::new(name).file_stem().unwrap_or(name).as_bytes();
        b"-._".iter().flat_map(move |&separator| {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str) -> Option<Rotated<'_>> {
        Rotated::parse(OsStr::new(name))
    }

    #[test]
    fn rotated_names_lead_to_their_log() {
        for name in [
            "app.log.1",
            "app.log.12.gz",
            "app.log-20250131",
            "app.log-20250131-1738281600.zst",
            "app.log.2025-01-31",
            "app.log.2025-01-31_23-59-59",
            "app.log.20250131-235959",
        ] {
            let base = parse(name).map(|rotated| rotated.base);
            assert!(
                base.is_some_and(|base| base == "app.log"),
                "{name} was taken for a rotation of {base:?}"
            );
        }
    }

    #[test]
    fn other_names_are_logs_of_their_own() {
        for name in ["app.log", "app.log.31337", "node-1", "app.log.gz", ".1", "app.1.log"] {
            assert_eq!(parse(name), None, "{name}");
        }
    }

    #[test]
    fn the_older_sorts_first() {
        let age = |name| parse(name).unwrap().age;
        assert!(age("a.10") < age("a.9") && age("a-20250131") < age("a-20250201"));
    }
}
