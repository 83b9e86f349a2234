//! What a copy knows about one file, directory or link, and where it is.

use std::ffi::{CStr, CString, OsStr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Stat, fstat, statat};
use rustix::io::Result;

/// Seconds and nanoseconds since 1970.
pub type Time = (i64, u32);

pub fn nanos((seconds, nanos): Time) -> i128 {
    i128::from(seconds) * 1_000_000_000 + i128::from(nanos)
}

/// In nanoseconds since 1970.
pub fn now() -> i128 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as i128)
}

/// A device and an inode.
pub type FileId = (u64, u64);

/// Extended attributes, ACLs among them: names and values.
pub type Xattrs = Vec<(CString, Vec<u8>)>;

/// A source, as far as it must be described to make its copy.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: Name,
    pub meta: Meta,
    /// Only those that are to be preserved.
    pub xattrs: Xattrs,
}

impl Entry {
    /// The top of a sync, where no source directory stands for the destination itself.
    pub fn placeholder() -> Self {
        let meta = Meta { mode: FileType::Directory.as_raw_mode() | 0o777, ..Meta::default() };
        Self { name: Name::new(c".".into()), meta, xattrs: Vec::new() }
    }

    pub fn is_placeholder(&self) -> bool {
        self.meta.kind().is_dir() && (self.meta.id, self.meta.links) == ((0, 0), 0)
    }
}

/// What `stat` says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Meta {
    pub id: FileId,
    /// The type and the permissions.
    pub mode: u32,
    pub links: u64,
    pub owner: (u32, u32),
    pub size: u64,
    /// Of 512 bytes.
    pub blocks: u64,
    /// What a device file stands for.
    pub device: u64,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
}

impl Meta {
    pub fn of(fd: impl AsFd) -> Result<Self> {
        fstat(fd).map(Self::from)
    }

    pub fn at(dir: impl AsFd, name: &CStr, follow: bool) -> Result<Self> {
        let flags = if follow { AtFlags::empty() } else { AtFlags::SYMLINK_NOFOLLOW };
        statat(dir, name, flags).map(Self::from)
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn has_holes(&self) -> bool {
        self.blocks.saturating_mul(512) < self.size
    }

    /// Differs for any other file, and for any other state of this one: no call sets a ctime back.
    pub fn fingerprint(&self) -> [u8; 48] {
        let nanos = u64::from(self.modified.1) << 32 | u64::from(self.changed.1);
        let (modified, changed) = (self.modified.0 as u64, self.changed.0 as u64);
        let words = [self.id.0, self.id.1, self.size, modified, changed, nanos];
        let bytes = words.map(u64::to_le_bytes);
        bytes.as_flattened().try_into().expect("six words")
    }

    /// Whether the bytes may differ from when `earlier` was taken. Gaining or losing a name moves
    /// the ctime too, but leaves the bytes of an open file alone.
    pub fn changed_since(&self, earlier: &Self) -> bool {
        (self.id, self.size, self.modified) != (earlier.id, earlier.size, earlier.modified)
            || (self.changed != earlier.changed && self.links == earlier.links)
    }

    /// Whether this is the same regular file as `earlier`, and longer.
    pub fn grew_since(&self, earlier: &Self) -> bool {
        self.id == earlier.id && self.kind().is_file() && self.size > earlier.size
    }
}

impl From<Stat> for Meta {
    // The fields' types differ between architectures.
    #[allow(clippy::unnecessary_cast)]
    fn from(stat: Stat) -> Self {
        Self {
            id: (stat.st_dev as u64, stat.st_ino as u64),
            mode: stat.st_mode as u32,
            links: stat.st_nlink as u64,
            owner: (stat.st_uid, stat.st_gid),
            size: stat.st_size as u64,
            blocks: stat.st_blocks as u64,
            device: stat.st_rdev as u64,
            accessed: (stat.st_atime as i64, stat.st_atime_nsec as u32),
            modified: (stat.st_mtime as i64, stat.st_mtime_nsec as u32),
            changed: (stat.st_ctime as i64, stat.st_ctime_nsec as u32),
        }
    }
}

/// An entry's name on both sides. They differ only for an operand.
#[derive(Clone, Debug)]
pub struct Name {
    /// One component, in the destination directory.
    pub to: CString,
    /// The path that was typed.
    pub operand: Option<CString>,
}

impl Name {
    pub fn new(to: CString) -> Self {
        Self { to, operand: None }
    }

    /// What opens the source, from its directory.
    pub fn from(&self) -> &CStr {
        self.operand.as_deref().unwrap_or(&self.to)
    }
}

/// A directory as a chain of names. All work goes by descriptors, so a path, which may be longer
/// than `PATH_MAX`, is spelled out only for messages.
#[derive(Debug)]
pub struct Place {
    pub parent: Option<Arc<Place>>,
    /// For a root, `to` is the destination directory's whole path.
    pub name: Name,
    /// For a root at the destination, a descriptor to find the rest from.
    pub anchor: Option<OwnedFd>,
}

impl Place {
    pub fn root(destination: &Path, anchor: Option<OwnedFd>) -> Arc<Self> {
        Arc::new(Self { parent: None, name: Name::new(c_string(destination)), anchor })
    }

    pub fn child(self: &Arc<Self>, name: &Name) -> Arc<Self> {
        Arc::new(Self { parent: Some(Arc::clone(self)), name: name.clone(), anchor: None })
    }

    /// From the root down to this place.
    pub fn chain(&self) -> Vec<&Self> {
        let mut chain: Vec<_> =
            std::iter::successors(Some(self), |p| p.parent.as_deref()).collect();
        chain.reverse();
        chain
    }

    pub fn source(&self, name: &Name) -> PathBuf {
        if let Some(operand) = &name.operand {
            return path(operand).to_owned();
        }
        let chain = self.chain();
        let start = chain.iter().rposition(|place| place.name.operand.is_some()).unwrap_or(1);
        let names = chain.into_iter().skip(start).map(|place| &place.name);
        names.chain([name]).map(|name| path(name.from())).collect()
    }

    /// In a sync, this directory's path from the top, with a slash after each name.
    pub fn prefix(&self) -> Vec<u8> {
        let names = self.chain().into_iter().skip(2).map(|place| place.name.to.to_bytes());
        names.flat_map(|name| [name, b"/"]).flatten().copied().collect()
    }

    /// In a sync, the path of `name` from the top. It is the same at both ends, since a file that
    /// is renamed goes by its source's name.
    pub fn relative(&self, name: &Name) -> Vec<u8> {
        // The end of a URL is encoded.
        let is_url = name.from().to_bytes().windows(3).any(|window| window == b"://");
        let own = path(name.from()).file_name().filter(|_| !is_url);
        let own = own.map_or(name.to.to_bytes(), OsStr::as_bytes);
        if self.parent.is_none() { b".".to_vec() } else { [&self.prefix(), own].concat() }
    }

    pub fn destination(&self, name: &Name) -> PathBuf {
        let names = self.chain().into_iter().map(|place| &place.name).chain([name]);
        let mut names = names.map(|name| path(&name.to));
        let root = names.next().into_iter();
        root.chain(names.filter(|&name| name != Path::new("."))).collect()
    }
}

pub fn path(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// For paths from the command line or the kernel, which hold no NUL. One that does is cut there.
pub fn c_string(path: impl AsRef<OsStr>) -> CString {
    let bytes = path.as_ref().as_bytes().split(|&byte| byte == 0).next().unwrap_or_default();
    CString::new(bytes).expect("cut at the first NUL")
}
