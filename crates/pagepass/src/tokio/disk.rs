//! File calls that run in place when the kernel promises not to wait, and else on the blocking pool.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use ::tokio::task::{JoinHandle, coop, spawn_blocking};

use crate::positioned::read_at;
use crate::{Error, Side};

/// The most that one read gives.
const CHUNK: u64 = 128 << 10;

/// Reads one file a chunk at a time.
#[derive(Debug)]
pub struct FileReader {
    file: Arc<File>,
    job: Option<JoinHandle<io::Result<Vec<u8>>>>,
}

impl FileReader {
    /// Reads nothing yet.
    pub fn new(file: Arc<File>) -> Self {
        Self { file, job: None }
    }

    /// The file.
    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// At least one of the `len` bytes at `offset`. After `Pending`, ask for the same again.
    pub fn poll_read(
        &mut self,
        context: &mut Context<'_>,
        offset: u64,
        len: u64,
    ) -> Poll<Result<Vec<u8>, Error>> {
        let job = match &mut self.job {
            Some(job) => job,
            none => {
                ready!(coop::poll_proceed(context)).made_progress();
                let mut bytes = vec![0; len.min(CHUNK) as usize];
                if let Some(len) = in_place::read(&self.file, &mut bytes, offset) {
                    bytes.truncate(len);
                    return Poll::Ready(Ok(bytes));
                }
                let file = Arc::clone(&self.file);
                none.insert(spawn_blocking(move || {
                    let len = read_at(&file, &mut bytes, offset)?;
                    bytes.truncate(len);
                    Ok(bytes)
                }))
            }
        };
        let result = ready!(Pin::new(job).poll(context)).unwrap_or_else(|error| Err(error.into()));
        self.job = None;
        Poll::Ready(match result {
            Ok(bytes) if bytes.is_empty() => Err(Error::shrank()),
            result => result.map_err(|error| Error::new(Side::Source, error)),
        })
    }
}

/// The metadata of a regular file.
pub async fn metadata(file: &Arc<File>) -> io::Result<Metadata> {
    let file = Arc::clone(file);
    regular(spawn_blocking(move || file.metadata()).await??)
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

fn regular(metadata: Metadata) -> io::Result<Metadata> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(metadata),
        kind if kind.is_dir() => Err(ErrorKind::IsADirectory.into()),
        _ => Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file")),
    }
}

#[cfg(zero_copy)]
mod in_place {
    use std::fs::{File, Metadata};
    use std::io::{self, IoSliceMut};
    use std::os::unix::fs::MetadataExt;
    use std::path::Path;
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

    use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, fstatfs, openat2};
    use rustix::io::{Errno, ReadWriteFlags, preadv2};

    /// NFS, FUSE, three kinds of SMB, 9P, Ceph, AFS and Lustre. Their opens wait for a server even
    /// when the name is cached, which `RESOLVE_CACHED` does not prevent.
    const REMOTE: [u32; 9] = [
        0x6969,
        0x6573_5546,
        0x517b,
        0xff53_4d42,
        0xfe53_4d42,
        0x0102_1997,
        0x00c3_6400,
        0x6b41_4653,
        0x0bd0_0bd0,
    ];

    /// Off for good once a remote file is met, or the kernel refuses the call (before 5.12).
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
        match fstatfs(file) {
            Ok(system) if !REMOTE.contains(&(system.f_type as u32)) => {
                LOCAL.store(metadata.dev(), Relaxed)
            }
            _ => IS_OFF.store(true, Relaxed),
        }
    }

    /// `None` unless some bytes are cached. A 0 is not believed: Linux 5.9 and 5.10 give it for a miss.
    pub fn read(file: &File, buffer: &mut [u8], offset: u64) -> Option<usize> {
        // To preadv2, an offset of -1 means the file's position.
        i64::try_from(offset).ok()?;
        let read = preadv2(file, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT);
        read.ok().filter(|&len| len > 0)
    }
}

#[cfg(not(zero_copy))]
mod in_place {
    use std::fs::{File, Metadata};

    pub fn open(_: &std::path::Path) -> Option<std::io::Result<(File, Metadata)>> {
        None
    }

    pub fn learn(_: &File, _: &Metadata) {}

    pub fn read(_: &File, _: &mut [u8], _: u64) -> Option<usize> {
        None
    }
}
