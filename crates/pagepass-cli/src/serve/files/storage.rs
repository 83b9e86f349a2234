//! What kind of file system a file is on, which decides what a loop may do with it.

use std::os::fd::AsFd;
use std::sync::{PoisonError, RwLock};

use rustix::fs::{AtFlags, StatxFlags, fstatfs, statx};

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
            let Ok(status) = fstatfs(&file) else { return Self::Remote };
            let storage = Self::from_magic(status.f_type as u32);
            let mut mounts = MOUNTS.write().unwrap_or_else(PoisonError::into_inner);
            if mounts.len() >= MOST_MOUNTS {
                mounts.clear();
            }
            mounts.extend(mount_of(&file).map(|mount| (mount, storage)));
            storage
        })
    }

    /// The numbers of `linux/magic.h`.
    fn from_magic(magic: u32) -> Self {
        const TMPFS_RAMFS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
        const OVERLAY_ZFS: [u32; 2] = [0x794c_7630, 0x2fc1_2fc1];
        // ext2 to 4, XFS, btrfs, F2FS, bcachefs, squashfs, EROFS, ISO 9660
        const LOCAL: [u32; 8] = [
            0xef53,
            0x5846_5342,
            0x9123_683e,
            0xf2f5_2010,
            0xca45_1a4e,
            0x7371_7368,
            0xe0f5_e1e2,
            0x9660,
        ];
        match magic {
            0x6573_5546 => Self::Fuse,
            _ if TMPFS_RAMFS.contains(&magic) => Self::Memory,
            _ if OVERLAY_ZFS.contains(&magic) => Self::Layered,
            _ if LOCAL.contains(&magic) => Self::Disk,
            _ => Self::Remote,
        }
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
