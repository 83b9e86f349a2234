//! Giving a file its name only once it is whole and on the disk. Everything here blocks.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pagepass::copy::{Copier, Span};
use rustix::fs::{self, AtFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

const FLAGS: OFlags = OFlags::RDWR.union(OFlags::CLOEXEC).union(OFlags::NOFOLLOW);

/// A file that is being written aside. Dropping it leaves nothing behind.
pub struct Staged {
    pub file: File,
    directory: OwnedFd,
    /// What it is called in `directory` when it needs a name.
    name: Vec<u8>,
    /// While it has none, not even a kill can leave it behind.
    is_named: bool,
    /// Whether it stays when it is dropped unpublished.
    pub is_kept: bool,
}

impl Staged {
    /// Anything that is called `name` is taken for the leftover of a killed run.
    pub fn create(directory: OwnedFd, name: impl Into<Vec<u8>>, mode: u32) -> Result<Self> {
        match fs::openat(&directory, c".", FLAGS | OFlags::TMPFILE, Mode::from_raw_mode(mode)) {
            // NFS and FUSE have no unnamed files.
            Err(errno) if is_refusal(errno) || errno == Errno::ISDIR => {
                Self::create_named(directory, name.into(), mode)
            }
            file => Ok(Self {
                file: file?.into(),
                directory,
                name: name.into(),
                is_named: false,
                is_kept: false,
            }),
        }
    }

    /// The same, in the folder of `path`.
    pub fn beside(path: &Path, name: impl Into<Vec<u8>>, mode: u32) -> io::Result<Self> {
        let folder =
            path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        Ok(Self::create(File::open(folder)?.into(), name, mode)?)
    }

    /// Takes over a file that is called `name`, and keeps it until it is published.
    pub fn adopt(file: OwnedFd, directory: OwnedFd, name: impl Into<Vec<u8>>) -> Self {
        Self { file: file.into(), directory, name: name.into(), is_named: true, is_kept: true }
    }

    fn create_named(directory: OwnedFd, name: Vec<u8>, mode: u32) -> Result<Self> {
        let _ = fs::unlinkat(&directory, &name, AtFlags::empty());
        let file = fs::openat(
            &directory,
            &name,
            FLAGS | OFlags::CREATE | OFlags::EXCL,
            Mode::from_raw_mode(mode),
        )?;
        Ok(Self { file: file.into(), directory, name, is_named: true, is_kept: false })
    }

    /// Does nothing on a file system that has no modes.
    pub fn set_mode(&self, mode: u32) -> Result<()> {
        unless_refused(fs::fchmod(&self.file, Mode::from_raw_mode(mode & 0o777)))
    }

    pub fn sync(&self) -> Result<()> {
        fs::fsync(&self.file)?;
        if self.is_kept { sync_directory(&self.directory) } else { Ok(()) }
    }

    /// Syncs it, puts it in the place of `path`, which it was made [beside](Self::beside), and syncs
    /// that name.
    pub fn replace(&mut self, path: &Path) -> io::Result<()> {
        let (directory, name) =
            (self.directory.try_clone()?, path.file_name().unwrap_or_default().as_bytes());
        self.sync()?;
        match self.rename(&directory, name, true) {
            Err(errno) if needs_copy(errno) => {
                self.copy_into(directory.try_clone()?)?.rename(&directory, name, true)?
            }
            renamed => renamed?,
        }
        Ok(sync_directory(directory)?)
    }

    /// Gives it its final name. Unless `replace`, EEXIST if that is taken. See also [`needs_copy`].
    pub fn rename(&mut self, directory: &OwnedFd, name: &[u8], replace: bool) -> Result<()> {
        if !self.is_named {
            if !replace {
                return self.link(directory, name);
            }
            let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
            self.link(&self.directory, &self.name)?;
            self.is_named = true;
        }
        rename((&self.directory, &self.name), (directory, name), replace)?;
        self.is_named = false;
        Ok(())
    }

    /// Turns into a synced copy that has a name in `directory`.
    pub fn copy_into(&mut self, directory: OwnedFd) -> Result<&mut Self> {
        let mode = fs::fstat(&self.file)?.st_mode;
        let copy =
            Self::create_named(directory, [&self.name[..], b"-copy"].concat(), mode & 0o777)?;
        copy.set_mode(mode)?;
        let copied =
            Copier::new().immutable().copy(&self.file, &copy.file, Span::all().source_offset(0));
        copied.map_err(|error| Errno::from_io_error(error.cause()).unwrap_or(Errno::IO))?;
        copy.sync()?;
        self.is_kept = false;
        *self = copy;
        Ok(self)
    }

    fn link(&self, directory: impl AsFd, name: &[u8]) -> Result<()> {
        match fs::linkat(&self.file, c"", &directory, name, AtFlags::EMPTY_PATH) {
            // That way needs a capability before Linux 6.10.
            Err(Errno::NOENT) => {
                let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
                fs::linkat(fs::CWD, own, directory, name, AtFlags::SYMLINK_FOLLOW)
            }
            linked => linked,
        }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if self.is_named && !self.is_kept {
            // If this fails, the next run finds it.
            let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
        }
    }
}

/// Replaces a file that only its owner may read, and returns the new one. `aside` is as for
/// [`Staged::create`].
pub fn replace_private(path: &Path, aside: impl Into<Vec<u8>>, bytes: &[u8]) -> io::Result<File> {
    let mut staged = Staged::beside(path, aside, 0o600)?;
    staged.file.write_all(bytes)?;
    staged.replace(path)?;
    staged.file.try_clone()
}

/// Each end is a directory and a name in it. Unless `replace`, EEXIST if the new name is taken.
pub fn rename(from: (impl AsFd, &[u8]), to: (impl AsFd, &[u8]), replace: bool) -> Result<()> {
    if !replace {
        match fs::renameat_with(&from.0, from.1, &to.0, to.1, RenameFlags::NOREPLACE) {
            // NFS and many FUSE file systems lack the flag.
            Err(Errno::INVAL | Errno::NOSYS)
                if fs::statat(&to.0, to.1, AtFlags::SYMLINK_NOFOLLOW).is_ok() =>
            {
                return Err(Errno::EXIST);
            }
            Err(Errno::INVAL | Errno::NOSYS) => {}
            renamed => return renamed,
        }
    }
    fs::renameat(from.0, from.1, to.0, to.1)
}

/// Whether a failed [`Staged::rename`] would work after [`Staged::copy_into`]. Some file systems
/// have no links, and Landlock allows none across folders before Linux 5.19.
pub fn needs_copy(errno: Errno) -> bool {
    errno == Errno::XDEV || is_refusal(errno)
}

/// Makes a directory's names durable. CIFS and others that do so by themselves refuse the call.
pub fn sync_directory(directory: impl AsFd) -> Result<()> {
    unless_refused(fs::fsync(directory))
}

/// Whether the error says that the file system has no such operation.
fn is_refusal(errno: Errno) -> bool {
    matches!(errno, Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL | Errno::PERM)
}

fn unless_refused(result: Result<()>) -> Result<()> {
    result.or_else(|errno| if is_refusal(errno) { Ok(()) } else { Err(errno) })
}
