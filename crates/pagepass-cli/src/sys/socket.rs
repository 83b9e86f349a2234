//! The socket options and queries that rustix lacks.

use std::os::fd::{AsFd, AsRawFd};

pub use pagepass::set_option;

/// The bytes written to a TCP socket that its peer has not acknowledged (`SIOCOUTQ`).
pub fn unacknowledged(socket: impl AsFd) -> u64 {
    let mut count: libc::c_int = 0;
    // SAFETY: the kernel writes one `int` to `count`, or fails and leaves it 0.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count.try_into().unwrap_or(0)
}
