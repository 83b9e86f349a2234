//! What kind of file system a file is on, and reading from it with or without waiting.

use std::cell::RefCell;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use super::CHUNK;
use crate::positioned::read_at;
use crate::{Error, Side};

/// Whether a call may wait for a disk. If not, it fails with `WouldBlock` where it would have to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Patience {
    Never,
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(zero_copy), expect(dead_code))]
pub(crate) enum Storage {
    /// Nothing waits.
    Memory,
    /// Only reads that miss the page cache wait.
    Disk,
    /// Any call may wait, and other machines write there. So is every unknown kind.
    Remote,
    /// Its files are made up as they are read, so their sizes and times mean nothing.
    Virtual,
}

impl Storage {
    /// All of `range`, which is at most a chunk.
    pub(super) fn read(
        self,
        file: &File,
        range: Range<u64>,
        patience: Patience,
    ) -> Result<Arc<[u8]>, Error> {
        let mut shared = chunk((range.end - range.start) as usize);
        let mut rest = Arc::get_mut(&mut shared).expect("nobody else has it");
        while !rest.is_empty() {
            let offset = range.end - rest.len() as u64;
            let result = match (patience, self) {
                (Patience::Wait, _) | (_, Self::Memory) => read_at(file, rest, offset),
                (_, Self::Disk) => {
                    read_cached(file, rest, offset).ok_or(ErrorKind::WouldBlock.into())
                }
                _ => Err(ErrorKind::WouldBlock.into()),
            };
            match result {
                Ok(0) => return Err(Error::shrank()),
                Ok(len) => rest = &mut rest[len..],
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(Error::new(Side::Source, error)),
            }
        }
        // The pool is gone if the thread is ending.
        let _ = RECENT.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            if shared.len() == CHUNK && recent.len() < MOST_RECENT {
                recent.push(Arc::clone(&shared));
            }
        });
        Ok(shared)
    }
}

/// Whole chunks that this thread has read into. One is used again once its caller has dropped it:
/// the allocator would return it to the kernel, and fault it in again for a tenth of a send's time.
const MOST_RECENT: usize = 16;

thread_local! {
    static RECENT: RefCell<Vec<Arc<[u8]>>> = const { RefCell::new(Vec::new()) };
}

/// `len` bytes of no particular value, which nobody else has.
fn chunk(len: usize) -> Arc<[u8]> {
    // Copying zeros is the one way to make such a slice without a loop or a second allocation.
    static ZEROS: [u8; CHUNK] = [0; CHUNK];
    let spare = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        let is_free = |chunk: &mut Arc<[u8]>| chunk.len() == len && Arc::get_mut(chunk).is_some();
        recent.iter_mut().rposition(is_free).map(|index| recent.remove(index))
    });
    spare.ok().flatten().unwrap_or_else(|| ZEROS[..len].into())
}

#[cfg(zero_copy)]
mod system {
    use std::os::unix::fs::MetadataExt;
    use std::sync::{PoisonError, RwLock};

    use rustix::io::{ReadWriteFlags, preadv2};

    use super::*;

    /// From `linux/magic.h`: tmpfs and ramfs.
    const MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    /// ext4, XFS, btrfs, F2FS, bcachefs, squashfs, EROFS, ISO 9660, FAT, exFAT, overlayfs and ZFS.
    const DISK: [u32; 12] = [
        0xef53,
        0x5846_5342,
        0x9123_683e,
        0xf2f5_2010,
        0xca45_1a4e,
        0x7371_7368,
        0xe0f5_e1e2,
        0x9660,
        0x4d44,
        0x2011_bab0,
        0x794c_7630,
        0x2fc1_2fc1,
    ];
    /// procfs, sysfs, both kinds of cgroup, debugfs, tracefs, configfs and securityfs.
    const VIRTUAL: [u32; 8] = [
        0x9fa0,
        0x6265_6572,
        0x0027_e0eb,
        0x6367_7270,
        0x6462_6720,
        0x7472_6163,
        0x6265_6570,
        0x7363_6673,
    ];
    /// More devices than this are forgotten and learned again.
    const MOST_DEVICES: usize = 256;

    /// `statfs` itself waits on a remote file system, so a caller that may not wait looks here.
    static DEVICES: RwLock<Vec<(u64, Storage)>> = RwLock::new(Vec::new());

    impl Storage {
        pub(crate) fn of(file: &File, metadata: &Metadata, patience: Patience) -> io::Result<Self> {
            let devices = DEVICES.read().unwrap_or_else(PoisonError::into_inner);
            let known =
                devices.iter().find(|(device, _)| *device == metadata.dev()).map(|known| known.1);
            drop(devices);
            if patience == Patience::Never {
                return known.ok_or(ErrorKind::WouldBlock.into());
            }
            let storage = match rustix::fs::fstatfs(file).map(|status| status.f_type as u32) {
                Ok(magic) if MEMORY.contains(&magic) => Self::Memory,
                Ok(magic) if DISK.contains(&magic) => Self::Disk,
                Ok(magic) if VIRTUAL.contains(&magic) => Self::Virtual,
                _ => Self::Remote,
            };
            if known != Some(storage) {
                let mut devices = DEVICES.write().unwrap_or_else(PoisonError::into_inner);
                let is_full = devices.len() >= MOST_DEVICES;
                devices.retain(|(device, _)| !is_full && *device != metadata.dev());
                devices.push((metadata.dev(), storage));
            }
            Ok(storage)
        }
    }

    /// `None` unless some bytes are cached. A 0 is not believed: Linux 5.9 and 5.10 give it for a miss.
    pub(super) fn read_cached(file: &File, buffer: &mut [u8], offset: u64) -> Option<usize> {
        // To preadv2, an offset of -1 means the file's position.
        i64::try_from(offset).ok()?;
        let read =
            preadv2(file, &mut [io::IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT);
        read.ok().filter(|&len| len > 0)
    }
}

#[cfg(not(zero_copy))]
mod system {
    use super::*;

    impl Storage {
        pub(crate) fn of(_: &File, _: &Metadata, _: Patience) -> io::Result<Self> {
            Ok(Self::Remote)
        }
    }

    pub(super) fn read_cached(_: &File, _: &mut [u8], _: u64) -> Option<usize> {
        None
    }
}

use system::read_cached;
