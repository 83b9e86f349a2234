//! What a directory holds, as clients may see it. Everything here blocks.

use rustix::fs::{AtFlags, Dir, FileType, Stat, statat};
use rustix::io::{Errno, Result};

use super::with_descriptors;
use crate::cmd::serve::root::{OpenRoot, Patience};
use crate::cmd::serve::site::Site;

/// The most entries of one directory that are listed or archived.
pub const MOST_ENTRIES: usize = 1_000_000;

/// A regular file or a directory. A symlink counts as what it leads to.
pub struct Entry {
    pub name: Vec<u8>,
    /// `None` for a directory.
    pub size: Option<u64>,
    /// In seconds since 1970.
    pub modified: u64,
    pub mode: u32,
    /// The device and inode.
    pub id: (u64, u64),
}

impl Entry {
    // The fields' types differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    fn new(name: &[u8], status: &Stat) -> Option<Self> {
        let size = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => Some(status.st_size as u64),
            FileType::Directory => None,
            _ => return None,
        };
        let (modified, id) =
            (status.st_mtime.try_into().unwrap_or(0), (status.st_dev as u64, status.st_ino as u64));
        Some(Self { name: name.into(), size, modified, mode: status.st_mode & 0o777, id })
    }
}

/// The entries at `path`, a URL path that ends in `/`, by name. It leaves out whatever a GET would
/// not find: hidden names, links that lead outside, and places that another site has taken over.
/// E2BIG beyond `most`.
pub fn entries(root: &OpenRoot, site: &Site, path: &[u8], most: usize) -> Result<Vec<Entry>> {
    let mut directory = Dir::new(with_descriptors(|| root.directory(site.inside(path)))?)?;
    let mut entries = Vec::new();
    while let Some(found) = directory.read().transpose()? {
        let name = found.file_name().to_bytes();
        let is_taken = || site.nested.iter().any(|prefix| prefix.strip_prefix(path) == Some(name));
        if matches!(name, b"." | b"..") || site.hides(name) || is_taken() {
            continue;
        }
        let status = statat(directory.fd()?, name, AtFlags::SYMLINK_NOFOLLOW).and_then(|status| {
            let is_link = FileType::from_raw_mode(status.st_mode).is_symlink();
            if is_link {
                // A link into a folder that may not be searched is as good as broken.
                with_descriptors(|| root.status(&[site.inside(path), name].concat()))
                    .map_err(|errno| if errno == Errno::ACCESS { Errno::NOENT } else { errno })
            } else {
                Ok(status)
            }
        });
        match status {
            Ok(_) if entries.len() == most => return Err(Errno::TOOBIG),
            Ok(status) => entries.extend(Entry::new(name, &status)),
            Err(errno) if is_gone(errno) => {}
            Err(errno) => return Err(errno),
        }
    }
    entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

/// Whether the error means that nothing is there, rather than that it cannot be had.
pub fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::NXIO)
}

/// Goes through a tree, each directory before what it holds.
pub struct Walk {
    pub root: OpenRoot,
    /// The directories being gone through.
    levels: Vec<Level>,
}

type Found = (Vec<u8>, Entry);

struct Level {
    path: Vec<u8>,
    id: (u64, u64),
    rest: std::vec::IntoIter<Entry>,
    /// The memory that its entries took.
    bytes: u64,
}

impl Level {
    fn read(root: &OpenRoot, site: &Site, path: &[u8], id: (u64, u64)) -> Result<Self> {
        let entries = entries(root, site, path, MOST_ENTRIES)?;
        let bytes =
            entries.iter().map(|entry| (size_of::<Entry>() + entry.name.len()) as u64).sum();
        Ok(Self { path: path.into(), id, rest: entries.into_iter(), bytes })
    }
}

impl Walk {
    /// Starts below `path`, a URL path that ends in `/`.
    pub fn new(site: &Site, path: &[u8]) -> Result<Self> {
        let root = with_descriptors(|| site.root.open(Patience::Wait))?;
        let top = Entry::new(b"", &root.status(site.inside(path))?).ok_or(Errno::NOTDIR)?;
        Ok(Self { levels: vec![Level::read(&root, site, path, top.id)?], root })
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> u64 {
        self.levels.iter().map(|level| level.bytes).sum()
    }

    /// The next entry and its URL path, which for a directory ends in `/`. An error names its path.
    pub fn next(&mut self, site: &Site) -> std::result::Result<Option<Found>, (Vec<u8>, Errno)> {
        while let Some(level) = self.levels.last_mut() {
            let Some(entry) = level.rest.next() else {
                self.levels.pop();
                continue;
            };
            let mut path = [&level.path[..], &entry.name].concat();
            if entry.size.is_none() {
                path.push(b'/');
                // A link to a directory above would never end.
                if self.levels.iter().any(|level| level.id == entry.id) {
                    continue;
                }
                match Level::read(&self.root, site, &path, entry.id) {
                    Ok(level) => self.levels.push(level),
                    Err(errno) if is_gone(errno) => continue,
                    Err(errno) => return Err((path, errno)),
                }
            }
            return Ok(Some((path, entry)));
        }
        Ok(None)
    }
}
