//! Extended attributes, of open files and of links and devices that cannot be opened.

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, CWD};
use rustix::io::{Errno, Result};

use super::entry::{Xattrs, path};

pub const ACCESS_ACL: &CStr = c"system.posix_acl_access";
pub const DEFAULT_ACL: &CStr = c"system.posix_acl_default";

/// ACLs are stored as attributes, but count as part of the mode.
pub fn is_acl(name: &CStr) -> bool {
    [ACCESS_ACL, DEFAULT_ACL].contains(&name)
}

/// Whether a copy that keeps all attributes should lose this one if its source lacks it. The others
/// belong to the destination's system, as an SELinux label does.
pub fn follows_source(name: &CStr) -> bool {
    let prefixes: [&[u8]; 3] = [b"user.", b"trusted.", b"security.capability"];
    prefixes.iter().any(|prefix| name.to_bytes().starts_with(prefix))
}

/// A short path to `name` in `dir`, however deep that is, for calls that have no `at` form.
pub fn path_through(dir: BorrowedFd<'_>, name: &CStr) -> PathBuf {
    if dir.as_raw_fd() == CWD.as_raw_fd() {
        return path(name).to_owned();
    }
    path_of(dir).join(path(name))
}

pub fn path_of(fd: BorrowedFd<'_>) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

/// Whose attributes to read.
#[derive(Clone, Copy)]
pub enum Holder<'a> {
    Open(BorrowedFd<'a>),
    Path(&'a Path),
    /// A path that is not followed.
    Link(&'a Path),
}

impl Holder<'_> {
    /// The attributes whose names are `wanted`.
    pub fn read(self, wanted: impl Fn(&CStr) -> bool) -> Result<Xattrs> {
        let names = match sized(|buffer| self.list(buffer)) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::NOENT) => return Ok(Vec::new()),
            names => names?,
        };
        let names = names.split(|&byte| byte == 0).filter_map(|name| CString::new(name).ok());
        let mut xattrs = Vec::new();
        for name in names.filter(|name| !name.is_empty() && wanted(name)) {
            match sized(|buffer| self.get(&name, buffer)) {
                Err(Errno::NODATA) => {}
                value => xattrs.push((name, value?)),
            }
        }
        Ok(xattrs)
    }

    fn list(self, buffer: &mut [u8]) -> Result<usize> {
        match self {
            Self::Open(fd) => fs::flistxattr(fd, buffer),
            Self::Path(path) => fs::listxattr(path, buffer),
            Self::Link(path) => fs::llistxattr(path, buffer),
        }
    }

    fn get(self, name: &CStr, buffer: &mut [u8]) -> Result<usize> {
        match self {
            Self::Open(fd) => fs::fgetxattr(fd, name, buffer),
            Self::Path(path) => fs::getxattr(path, name, buffer),
            Self::Link(path) => fs::lgetxattr(path, name, buffer),
        }
    }
}

/// Asks with a small buffer first, since the kernel allocates as much; then with its limit.
fn sized(call: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let ask = |buffer: &mut [u8]| call(buffer).map(|len| buffer[..len].to_vec());
    match ask(&mut [0; 256]) {
        Err(Errno::RANGE) => ask(&mut vec![0; 64 << 10]),
        result => result,
    }
}
