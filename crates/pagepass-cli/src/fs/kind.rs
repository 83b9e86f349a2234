//! What kind of file system a file is on.

use std::fmt;
use std::os::fd::AsFd;

/// By its number in `linux/magic.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileSystem(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Memory,
    Disk,
    /// Local, but the page cache does not tell the whole story.
    Layered,
    /// Other machines write there, and raise no event here.
    Network,
    /// The same, and a read may wait even for cached pages.
    Fuse,
    /// Its files are the kernel's controls, and cannot be replaced.
    Control,
    /// Taken as remote: Lustre, GPFS and most others that are not listed here are.
    Unknown,
}

const KNOWN: &[(u32, &str, Class)] = &[
    (FileSystem::EXT4.0, "ext4", Class::Disk),
    (FileSystem::XFS.0, "XFS", Class::Disk),
    (0x9123_683e, "btrfs", Class::Disk),
    (0xf2f5_2010, "F2FS", Class::Disk),
    (0xca45_1a4e, "bcachefs", Class::Disk),
    (0x7371_7368, "squashfs", Class::Disk),
    (0xe0f5_e1e2, "EROFS", Class::Disk),
    (0x9660, "ISO 9660", Class::Disk),
    (0x4d44, "FAT", Class::Disk),
    (0x2011_bab0, "exFAT", Class::Disk),
    (0x0102_1994, "tmpfs", Class::Memory),
    (0x8584_58f6, "ramfs", Class::Memory),
    (0x794c_7630, "overlayfs", Class::Layered),
    (0x2fc1_2fc1, "ZFS", Class::Layered),
    (0x6969, "NFS", Class::Network),
    (0x517b, "SMB", Class::Network),
    (0xff53_4d42, "SMB", Class::Network),
    (0xfe53_4d42, "SMB", Class::Network),
    (0x0102_1997, "9P", Class::Network),
    (0x00c3_6400, "Ceph", Class::Network),
    (0x6573_5546, "FUSE", Class::Fuse),
    (0x9fa0, "procfs", Class::Control),
    (0x6265_6572, "sysfs", Class::Control),
    (0x6367_7270, "cgroup2", Class::Control),
];

impl FileSystem {
    /// Also ext2 and ext3.
    pub const EXT4: Self = Self(0xef53);
    pub const XFS: Self = Self(0x5846_5342);

    /// Waits for the server of a remote one.
    pub fn of(file: impl AsFd) -> Option<Self> {
        rustix::fs::fstatfs(file).ok().map(|status| Self(status.f_type as u32))
    }

    pub fn at(path: &std::path::Path) -> Option<Self> {
        rustix::fs::statfs(path).ok().map(|status| Self(status.f_type as u32))
    }

    pub fn class(self) -> Class {
        self.known().map_or(Class::Unknown, |&(_, _, class)| class)
    }

    /// Whether files there may change with no inotify event. That holds for every type that is not
    /// known to be local, since a wrong "local" loses changes and a wrong "remote" only costs time.
    pub fn is_remote(self) -> bool {
        !matches!(self.class(), Class::Memory | Class::Disk | Class::Layered)
    }

    fn known(self) -> Option<&'static (u32, &'static str, Class)> {
        KNOWN.iter().find(|(magic, ..)| *magic == self.0)
    }
}

impl fmt::Display for FileSystem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.known() {
            Some((_, name, _)) => f.write_str(name),
            None => write!(f, "type {:#x}", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_types_that_are_known_to_be_local_are_not_remote() {
        let (lustre, gpfs, nfs, procfs) = (0x0bd0_0bd0, 0x4750_4653, 0x6969, 0x9fa0);
        for magic in [lustre, gpfs, nfs, procfs, 0x1234_5678] {
            assert!(FileSystem(magic).is_remote(), "{magic:#x}");
        }
        let (tmpfs, overlayfs) = (FileSystem(0x0102_1994), FileSystem(0x794c_7630));
        for local in [FileSystem::EXT4, FileSystem::XFS, tmpfs, overlayfs] {
            assert!(!local.is_remote(), "{local}");
        }
    }
}
