//! An open log file: what tells it from other files, and where its lines and holes are.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use crate::net::wire::{Decoder, Encoder, Malformed};

/// What is read at a time in a search, and the smallest hole that a file system makes.
const BLOCK: u64 = 4096;

/// Tells a file from all others while it is open: the device and the inode.
pub type Key = (u64, u64);

pub fn key(metadata: &Metadata) -> Key {
    (metadata.dev(), metadata.ino())
}

/// The time of the last write, in nanoseconds since 1970.
pub fn modified(metadata: &Metadata) -> u64 {
    metadata.modified().map_or(0, nanos)
}

pub fn nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

/// No file that is written from now on gets an earlier time than this. Files are stamped by a clock
/// that lags the precise one by up to a tick of the kernel's timer.
pub fn earliest_stamp() -> u64 {
    let now = clock_gettime(ClockId::RealtimeCoarse);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// A time that parts the files written before this call from those written after it. Waits for up
/// to a tick.
pub fn dividing_stamp() -> u64 {
    let now = nanos(SystemTime::now());
    // Bounded, in case the clock is set back meanwhile.
    for _ in 0..50 {
        if earliest_stamp() < now {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    now.min(earliest_stamp())
}

/// Tells a file from others across restarts. Device numbers can change at a reboot, and inode
/// numbers are reused, but not with the same time of birth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub inode: u64,
    /// 0 where the file system keeps none.
    pub born: u64,
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        Self { inode: metadata.ino(), born: metadata.created().map_or(0, nanos) }
    }

    pub fn encode(self, out: &mut Encoder) {
        out.u64(self.inode).u64(self.born);
    }

    pub fn decode(fields: &mut Decoder) -> Result<Self, Malformed> {
        Ok(Self { inode: fields.u64()?, born: fields.u64()? })
    }
}

/// A regular file, open for reading.
#[derive(Debug)]
pub struct LogFile {
    pub file: File,
    pub key: Key,
    pub identity: Identity,
    /// For the unpacked form of a compressed file, when that was last written.
    pub packed_at: Option<u64>,
}

impl LogFile {
    /// `None` if there is no regular file at `path`.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        // Opening a device can have effects, so look first. A FIFO that is swapped in between the
        // two calls must not block.
        if regular(path)?.is_none() {
            return Ok(None);
        }
        match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Ok(file) if file.metadata()?.is_file() => Self::new(file).map(Some),
            Err(error) if !is_absent(&error) => Err(error),
            _ => Ok(None),
        }
    }

    pub fn new(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { file, key: key(&metadata), identity: Identity::of(&metadata), packed_at: None })
    }

    /// The position after the last byte in `range` that `find` picks.
    pub fn search_back(&self, range: Range<u64>, find: Find) -> io::Result<Option<u64>> {
        let (mut block, mut end) = ([0; BLOCK as usize], range.end);
        while end > range.start {
            let start = end.saturating_sub(BLOCK).max(range.start);
            let block = &mut block[..(end - start) as usize];
            self.file.read_exact_at(block, start)?;
            let found = match find {
                Find::Newline => memchr::memrchr(b'\n', block),
                Find::NotNul => block.iter().rposition(|&byte| byte != 0),
            };
            if let Some(at) = found {
                return Ok(Some(start + at as u64 + 1));
            }
            end = start;
        }
        Ok(None)
    }

    /// The position of the first byte in `range` that `find` picks.
    pub fn search(&self, range: Range<u64>, find: Find) -> io::Result<Option<u64>> {
        let (mut block, mut start) = ([0; BLOCK as usize], range.start);
        while start < range.end {
            if find == Find::NotNul {
                start = self.next_data(start).unwrap_or(range.end).min(range.end);
            }
            let block = &mut block[..(range.end - start).min(BLOCK) as usize];
            self.file.read_exact_at(block, start)?;
            let found = match find {
                Find::Newline => memchr::memchr(b'\n', block),
                Find::NotNul => block.iter().position(|&byte| byte != 0),
            };
            if let Some(at) = found {
                return Ok(Some(start + at as u64));
            }
            start += block.len() as u64;
        }
        Ok(None)
    }

    /// Where the first hole in `range` starts.
    pub fn hole_in(&self, range: Range<u64>) -> io::Result<Option<u64>> {
        if range.end - range.start < BLOCK {
            return Ok(None);
        }
        // The search runs to the end of a file without holes, on tmpfs page by page. A file that
        // has all its blocks is spared it, unless it is small: there the blocks that hold
        // metadata, or that are reserved past the end, can hide a hole.
        let metadata = self.file.metadata()?;
        if metadata.blocks() * 512 >= metadata.len()
            && metadata.len() - range.start.min(metadata.len()) > 64 << 20
        {
            return Ok(None);
        }
        Ok(seek(&self.file, SeekFrom::Hole(range.start)).ok().filter(|&hole| hole < range.end))
    }

    /// The first position from `offset` on that is not in a hole.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        match seek(&self.file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => None,
            found => Some(found.unwrap_or(offset)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Find {
    Newline,
    NotNul,
}

/// The metadata of the regular file at `path`, if there is one.
pub fn regular(path: &Path) -> io::Result<Option<Metadata>> {
    match path.metadata() {
        Ok(metadata) => Ok(Some(metadata).filter(Metadata::is_file)),
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn is_absent(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP))
}

/// Turns "the file ended early", which means that it is being truncated, into `None`.
pub fn unless_shrunk<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        other => other.map(Some),
    }
}
