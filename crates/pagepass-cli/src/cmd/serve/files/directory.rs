//! What a directory holds, as clients may see it. Everything here blocks.

use std::cmp::Ordering;

use rustix::fs::{AtFlags, Dir, FileType, Stat, statat};
use rustix::io::{Errno, Result};

use super::with_descriptors;
use crate::cmd::serve::root::{OpenRoot, Patience};
use crate::cmd::serve::site::{Site, Visitor};
use crate::net::link::Right;

/// The most entries of one directory that are listed or archived.
pub const MOST_ENTRIES: usize = 1_000_000;

/// A regular file or a directory. A symlink counts as what it leads to.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    /// `None` for a directory.
    pub size: Option<u64>,
    /// In seconds since 1970.
    pub modified: u64,
    pub mode: u32,
}

impl Entry {
    fn new(status: &Stat) -> Option<Self> {
        let size = match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => Some(status.st_size as u64),
            FileType::Directory => None,
            _ => return None,
        };
        let modified = status.st_mtime.try_into().unwrap_or(0);
        Some(Self { size, modified, mode: status.st_mode & 0o777 })
    }
}

/// Named entries, packed so that each takes 24 bytes beside its name.
#[derive(Default)]
pub struct Entries {
    names: Vec<u8>,
    packed: Vec<Packed>,
}

struct Packed {
    /// `u64::MAX` for a directory.
    size: u64,
    modified: u64,
    start: u32,
    len: u16,
    mode: u16,
}

/// An entry with its name.
pub type Named<'a> = (&'a [u8], Entry);

impl Packed {
    fn unpack<'a>(&self, names: &'a [u8]) -> Named<'a> {
        let size = Some(self.size).filter(|&size| size != u64::MAX);
        let name = &names[self.start as usize..][..self.len.into()];
        (name, Entry { size, modified: self.modified, mode: self.mode.into() })
    }
}

impl Entries {
    /// Those at `path`, a URL path that ends in `/`, in no order. It leaves out whatever a GET would
    /// not find: hidden names, links that lead outside, places that another site has taken over, and
    /// what `visitor` may not read. E2BIG beyond `most`.
    pub fn read(
        root: &OpenRoot,
        site: &Site,
        path: &[u8],
        visitor: Option<&Visitor>,
        most: usize,
    ) -> Result<Self> {
        let mut directory = Dir::new(with_descriptors(|| root.directory(site.inside(path)))?)?;
        let visitor = visitor.filter(|_| site.has_rules_by_path());
        let is_aliased = root.is_ruled_by_another_name(site.inside(path));
        let (mut entries, mut seen) = (Self::default(), 0);
        while let Some(found) = directory.read().transpose()? {
            let name = found.file_name().to_bytes();
            if matches!(name, b"." | b"..") || site.hides(name) || site.has_mount(path, name) {
                continue;
            } else if seen == most {
                return Err(Errno::TOOBIG);
            }
            seen += 1;
            let status =
                statat(directory.fd()?, name, AtFlags::SYMLINK_NOFOLLOW).and_then(|status| {
                    if is_aliased || FileType::from_raw_mode(status.st_mode).is_symlink() {
                        // A link into a folder that may not be searched is as good as broken.
                        with_descriptors(|| root.status(&[site.inside(path), name].concat()))
                            .map_err(
                                |errno| if errno == Errno::ACCESS { Errno::NOENT } else { errno },
                            )
                    } else {
                        Ok(status)
                    }
                });
            let is_shown = |entry: &Entry| {
                let slash: &[u8] = if entry.size.is_none() { b"/" } else { b"" };
                visitor.is_none_or(|it| {
                    site.permits_indirectly(it, Right::Read, &[path, name, slash].concat())
                })
            };
            match status.map(|status| Entry::new(&status).filter(is_shown)) {
                Ok(Some(entry)) => entries.push(name, entry),
                Err(errno) if !is_gone(errno) => return Err(errno),
                _ => {}
            }
        }
        entries.names.shrink_to_fit();
        entries.packed.shrink_to_fit();
        Ok(entries)
    }

    pub fn push(&mut self, name: &[u8], Entry { size, modified, mode }: Entry) {
        let (start, len) = (self.names.len() as u32, name.len() as u16);
        let size = size.unwrap_or(u64::MAX);
        self.packed.push(Packed { size, modified, start, len, mode: mode as u16 });
        self.names.extend_from_slice(name);
    }

    pub fn len(&self) -> usize {
        self.packed.len()
    }

    pub fn get(&self, index: usize) -> Option<Named<'_>> {
        Some(self.packed.get(index)?.unpack(&self.names))
    }

    pub fn iter(&self) -> impl Iterator<Item = Named<'_>> {
        self.packed.iter().map(|packed| packed.unpack(&self.names))
    }

    pub fn sort_by(&mut self, order: impl Fn(Named<'_>, Named<'_>) -> Ordering) {
        self.packed.sort_unstable_by(|a, b| order(a.unpack(&self.names), b.unpack(&self.names)));
    }

    /// Asks about each name once, in order.
    pub fn retain(&mut self, mut keeps: impl FnMut(&[u8]) -> bool) {
        self.packed.retain(|packed| keeps(packed.unpack(&self.names).0));
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> u64 {
        (self.names.capacity() + self.packed.capacity() * size_of::<Packed>()) as u64
    }
}

/// Whether the error means that nothing is there, rather than that it cannot be had.
pub fn is_gone(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::XDEV | Errno::NXIO)
}

/// Goes through a tree by name, each directory before what it holds.
pub struct Walk {
    pub root: OpenRoot,
    /// With none, no rule hides anything.
    visitor: Option<Visitor>,
    /// The directories being gone through.
    levels: Vec<Level>,
}

type Found = (Vec<u8>, Entry);

struct Level {
    path: Vec<u8>,
    /// The device and inode.
    id: (u64, u64),
    entries: Entries,
    next: usize,
}

impl Walk {
    /// Starts below `path`, a URL path that ends in `/`: with the `chosen` entries there, or all.
    pub fn new(
        site: &Site,
        path: &[u8],
        visitor: Option<Visitor>,
        chosen: Option<Entries>,
    ) -> Result<Self> {
        let root = with_descriptors(|| site.root.open(Patience::Wait))?;
        let mut walk = Self { root, visitor, levels: Vec::new() };
        walk.enter(site, path, chosen).map(|()| walk)
    }

    /// ELOOP for a link to a directory above, which would never end.
    fn enter(&mut self, site: &Site, path: &[u8], chosen: Option<Entries>) -> Result<()> {
        let status = with_descriptors(|| self.root.status(site.inside(path)))?;
        #[allow(clippy::unnecessary_cast, reason = "the types differ between architectures")]
        let id = (status.st_dev as u64, status.st_ino as u64);
        if self.levels.iter().any(|level| level.id == id) {
            return Err(Errno::LOOP);
        }
        let all = || Entries::read(&self.root, site, path, self.visitor.as_ref(), MOST_ENTRIES);
        let mut entries = chosen.map_or_else(all, Ok)?;
        entries.retain(|name| !site.has_mount(path, name));
        entries.sort_by(|a, b| a.0.cmp(b.0));
        self.levels.push(Level { path: path.into(), id, entries, next: 0 });
        Ok(())
    }

    /// The memory that it holds.
    pub fn bytes(&self) -> u64 {
        self.levels.iter().map(|level| level.entries.bytes()).sum()
    }

    /// The next entry and its URL path, which for a directory ends in `/`. An error names its path.
    pub fn next(&mut self, site: &Site) -> std::result::Result<Option<Found>, (Vec<u8>, Errno)> {
        while let Some(level) = self.levels.last_mut() {
            let Some((name, entry)) = level.entries.get(level.next) else {
                self.levels.pop();
                continue;
            };
            let mut path = [&level.path[..], name].concat();
            level.next += 1;
            if entry.size.is_none() {
                path.push(b'/');
                match self.enter(site, &path, None) {
                    Ok(()) => {}
                    Err(errno) if is_gone(errno) => continue,
                    Err(errno) => return Err((path, errno)),
                }
            }
            return Ok(Some((path, entry)));
        }
        Ok(None)
    }
}
