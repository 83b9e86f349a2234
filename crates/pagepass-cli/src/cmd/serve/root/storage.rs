//! What kind of file system a file is on, which decides what a loop may do with it.

use std::os::fd::AsFd;
use std::sync::{PoisonError, RwLock};

use rustix::fs::{AtFlags, StatxFlags, statx};

use crate::fs::kind::{Class, FileSystem};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// Nothing waits, and inotify sees every change.
    Memory,
    /// What is cached can be had without waiting, and inotify sees every change.
    Disk,
    /// As `Disk`, but the page cache does not tell the whole story: overlayfs and ZFS.
    Layered,
    /// NFS, or any type not known to be local: opening and closing may wait, and inotify is blind.
    Remote,
    /// As `Remote`, and a read may wait even for cached pages.
    Fuse,
}

/// Mounts seen so far. `statfs` itself waits on a remote file system, so loops look here.
static MOUNTS: RwLock<Vec<(u64, Storage)>> = RwLock::new(Vec::new());
/// More than this are forgotten and learned again, so that automounts cannot grow the list.
const MOST_MOUNTS: usize = 1024;

impl Storage {
    pub fn is_local(self) -> bool {
        matches!(self, Self::Memory | Self::Disk | Self::Layered)
    }

    /// Never waits; `None` for a mount that [`learn`](Self::learn) has not seen.
    pub fn recall(file: impl AsFd) -> Option<Self> {
        let mount = mount_of(file)?;
        let mounts = MOUNTS.read().unwrap_or_else(PoisonError::into_inner);
        mounts.iter().find(|(id, _)| *id == mount).map(|&(_, storage)| storage)
    }

    /// May wait, the first time that a mount is seen.
    pub fn learn(file: impl AsFd) -> Self {
        Self::recall(&file).unwrap_or_else(|| {
            let Some(file_system) = FileSystem::of(&file) else { return Self::Remote };
            let storage = match file_system.class() {
                Class::Memory => Self::Memory,
                Class::Disk => Self::Disk,
                Class::Layered => Self::Layered,
                Class::Fuse => Self::Fuse,
                Class::Network | Class::Control | Class::Unknown => Self::Remote,
            };
            let mut mounts = MOUNTS.write().unwrap_or_else(PoisonError::into_inner);
            if mounts.len() >= MOST_MOUNTS {
                mounts.clear();
            }
            mounts.extend(mount_of(&file).map(|mount| (mount, storage)));
            storage
        })
    }
}

/// An id that is never reused, from Linux 6.8. Before that, the device number, which can be: the
/// cache's one-second expiry then bounds the harm.
fn mount_of(file: impl AsFd) -> Option<u64> {
    let unique = StatxFlags::from_bits_retain(libc::STATX_MNT_ID_UNIQUE);
    let status = statx(file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, unique).ok()?;
    let device = 1 << 63 | u64::from(status.stx_dev_major) << 32 | u64::from(status.stx_dev_minor);
    Some(if status.stx_mask & unique.bits() != 0 { status.stx_mnt_id } else { device })
}
