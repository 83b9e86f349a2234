//! The part in which a copy is built, and the lock that says who is building.
//!
//! A name's part is always called the same, so the next run finds what a killed one left. Its
//! builder holds `flock` on it; a part that nobody holds is a leftover.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{self, AtFlags, FlockOperation, Mode, OFlags};
use rustix::io::Errno;

pub use super::waiting::ME;
use super::waiting::Waiting;
use crate::fs::publish::rename;
use crate::fs::transfer::entry::Meta;
use crate::fs::transfer::fault::{Blame, Fault, Result};
pub use crate::fs::transfer::names::{journal_name, part_name};
use crate::fs::transfer::xattr::path_through;

/// How long to wait for another builder, which may be a killed one on its way out.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(10);

/// Whether a leftover can be believed. In a shared directory anyone could have put it there,
/// whereas the directory's owner could replace the finished copy anyway.
pub fn is_ours(leftover: &Meta, dir: &Meta) -> bool {
    [ME.0, dir.owner.0].contains(&leftover.owner.0)
}

/// Locks `part`, and returns its state if it still goes by `name`: the last holder may have
/// published or removed it meanwhile.
pub fn lock(dir: BorrowedFd<'_>, name: &CStr, part: &OwnedFd) -> Result<Option<Meta>> {
    let (mut waited, mut waiting) = (Duration::ZERO, None);
    // Other errors mean a file system without locks, which must do without.
    while fs::flock(part, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
        if waited >= PATIENCE {
            return Err(Fault::sink("write", "another copy is writing it").remedy("wait for that"));
        }
        waiting.get_or_insert_with(Waiting::new).announce();
        std::thread::sleep(RETRY);
        waited += RETRY;
    }
    let meta = Meta::of(part).or_sink("create")?;
    Ok(Meta::at(dir, name, false).is_ok_and(|named| named.id == meta.id).then_some(meta))
}

/// Creates and locks the file `part`. A leftover is taken over if `adopt` agrees, else removed.
pub fn claim_file(
    dir: BorrowedFd<'_>,
    part: &CStr,
    mode: Mode,
    mut adopt: impl FnMut(&Meta) -> bool,
) -> Result<OwnedFd> {
    let open = |flags| fs::openat(dir, part, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, mode);
    loop {
        match open(OFlags::RDWR | OFlags::CREATE | OFlags::EXCL) {
            Err(Errno::EXIST) => {}
            created => match created.or_sink("create")? {
                file if lock(dir, part, &file)?.is_some() => return Ok(file),
                _ => continue,
            },
        }
        let is_file = Meta::at(dir, part, false).is_ok_and(|meta| meta.kind().is_file());
        let writable = is_file.then(|| open(OFlags::RDWR).ok()).flatten();
        let can_write = writable.is_some();
        let leftover = writable.or_else(|| is_file.then(|| open(OFlags::RDONLY).ok()).flatten());
        let _held = match leftover {
            Some(file) => match lock(dir, part, &file)? {
                Some(meta) if can_write && adopt(&meta) => return Ok(file),
                Some(_) => Some(file),
                None => continue,
            },
            None => None,
        };
        remove(dir, part).or_sink("clear an earlier attempt at")?;
    }
}

/// Removes whatever is called `name`, if anything, following no link.
pub fn remove(dir: BorrowedFd<'_>, name: &CStr) -> std::io::Result<()> {
    match fs::unlinkat(dir, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => std::fs::remove_dir_all(path_through(dir, name)),
        Err(errno) => Err(errno.into()),
    }
}

/// Gives `part` its name in one step. Without `replace`, an existing name gives `EEXIST`.
pub fn publish(dir: impl AsFd, part: &CStr, name: &CStr, replace: bool) -> Result<()> {
    let result = rename((&dir, part.to_bytes()), (&dir, name.to_bytes()), replace);
    let remedy = "it is a mount point or protected; --inplace writes into it";
    result.or_sink("replace").map_err(|fault| fault.remedy_for(&[Errno::BUSY, Errno::PERM], remedy))
}
