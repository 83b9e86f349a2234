//! File calls that run in place when the kernel promises not to wait, and else on the blocking pool.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use ::tokio::task::spawn_blocking;

/// The metadata of a regular file.
pub async fn metadata(file: &Arc<File>) -> io::Result<Metadata> {
    regular(any_metadata(file).await?)
}

pub(super) async fn any_metadata(file: &Arc<File>) -> io::Result<Metadata> {
    if in_place::is_local(file) {
        return file.metadata();
    }
    let file = Arc::clone(file);
    let learn = move || file.metadata().inspect(|metadata| in_place::learn(&file, metadata));
    spawn_blocking(learn).await?
}

/// Opens a regular file. A directory gives `IsADirectory`, and a FIFO or a device `InvalidInput`.
pub async fn open(path: &Path) -> io::Result<(File, Metadata)> {
    if let Some(opened) = in_place::open(path) {
        return opened.and_then(|(file, metadata)| Ok((file, regular(metadata)?)));
    }
    let path = path.to_owned();
    let open = move || {
        // Windows cannot open a directory, and opening a FIFO would wait for a writer.
        regular(fs::metadata(&path)?)?;
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, libc::O_NONBLOCK);
        let file = options.read(true).open(path)?;
        let metadata = regular(file.metadata()?)?;
        in_place::learn(&file, &metadata);
        Ok((file, metadata))
    };
    spawn_blocking(open).await?
}

pub(super) fn regular(metadata: Metadata) -> io::Result<Metadata> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(metadata),
        kind if kind.is_dir() => Err(ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
    }
}

#[cfg(zero_copy)]
mod in_place {
    use std::fs::{File, Metadata};
    use std::io;
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

    use rustix::fs::{
        AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags, makedev, openat2, statx,
    };
    use rustix::io::Errno;

    use crate::guard::storage::{Patience, Storage};

    /// Off for good once the kernel refuses the call (before 5.12), or a remote file is met: its
    /// open waits for a server even when the name is cached.
    static IS_OFF: AtomicBool = AtomicBool::new(false);
    /// The device last seen to be local. While it is 0, nothing is known and the pool opens.
    static LOCAL: AtomicU64 = AtomicU64::new(0);

    pub fn open(path: &Path) -> Option<io::Result<(File, Metadata)>> {
        if IS_OFF.load(Relaxed) || LOCAL.load(Relaxed) == 0 {
            return None;
        }
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        match openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED).map(File::from) {
            Ok(file) => Some(file.metadata().map(|metadata| {
                learn(&file, &metadata);
                (file, metadata)
            })),
            Err(errno @ (Errno::NOENT | Errno::NOTDIR)) => Some(Err(errno.into())),
            Err(errno) => {
                IS_OFF.fetch_or(matches!(errno, Errno::NOSYS | Errno::INVAL), Relaxed);
                None
            }
        }
    }

    pub fn learn(file: &File, metadata: &Metadata) {
        if metadata.dev() == LOCAL.load(Relaxed) || IS_OFF.load(Relaxed) {
            return;
        }
        match Storage::of(file, metadata, Patience::Wait) {
            Ok(Storage::Remote) | Err(_) => IS_OFF.store(true, Relaxed),
            Ok(_) => LOCAL.store(metadata.dev(), Relaxed),
        }
    }

    /// Whether the file is known to be on a local device. Never waits.
    pub fn is_local(file: &File) -> bool {
        let status =
            statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        status.is_ok_and(|status| {
            makedev(status.stx_dev_major, status.stx_dev_minor) == LOCAL.load(Relaxed)
        })
    }
}

#[cfg(not(zero_copy))]
mod in_place {
    use std::fs::{File, Metadata};

    pub fn open(_: &std::path::Path) -> Option<std::io::Result<(File, Metadata)>> {
        None
    }

    pub fn learn(_: &File, _: &Metadata) {}

    pub fn is_local(_: &File) -> bool {
        false
    }
}
