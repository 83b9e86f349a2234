//! Descriptors passed by a supervisor.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const FIRST: RawFd = 3;

/// Takes the descriptors that `LISTEN_FDS` announces to this very process; a second call finds none.
/// It must come before the process opens any descriptor that it keeps.
pub fn take_passed() -> io::Result<Vec<OwnedFd>> {
    static TAKEN: AtomicBool = AtomicBool::new(false);
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    if number("LISTEN_PID") != Some(std::process::id()) || TAKEN.swap(true, Relaxed) {
        return Ok(Vec::new());
    }
    let passed = (FIRST..).take(number("LISTEN_FDS").unwrap_or(0) as usize).map(|fd| {
        // SAFETY: setting a flag touches no memory, and fails if `fd` is not open.
        if unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: it is open, it was inherited rather than opened here, and it is taken only once.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    });
    passed.collect()
}
